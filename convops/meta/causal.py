"""The causal family."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from convops.core import family, geometry, layout
from convops.core.problem import GATES, Causal, CausalBackward, CausalUpdate, Spec
from convops.meta import checks, signature
from convops.meta.checks import check

_STATE = "sequences, channels, dilation * (width - 1)"


def _check_filters(op: str, input: Spec, weight: Spec) -> None:
    checks.check_sequences(op, input)
    channels = input.shape[1]

    def message() -> str:
        return f"weight has shape {weight.shape}, but must be ({channels}, width), with a width of 1 or more"

    check(op, len(weight.shape) == 2, message)
    check(op, (weight.shape[0] == channels) & (weight.shape[1] > 0), message)
    checks.check_sizes(op, input=input, weight=weight)


def _common(
    op: str,
    device: torch.device,
    input: Spec,
    weight: Spec,
    bias: Spec | None,
    dilation: int,
    activation: str | None,
) -> tuple[int, dict[str, Any]]:
    """The span, and the fields that every causal problem has."""
    _check_filters(op, input, weight)
    checks.check_dtypes(op, device, input, weight=weight, bias=bias)
    checks.check_shape(op, "bias", bias, input.shape[1:2], "one value per channel")
    checks.check_steps(op, "dilation", [dilation])
    span = geometry.span(weight.shape[1], dilation)
    checks.check_limit(op, "dilation * (width - 1)", span, checks.MAX_STEP)
    activation = checks.checked_activation(op, activation, input)
    fields = {"input": input, "weight": weight, "bias": bias, "dilation": dilation, "activation": activation}
    return span, {"device": device, **fields}


def _checked_gates(op: str, device: torch.device, input: Spec, *specs: Spec | None) -> dict[str, Any]:
    gates = dict(zip(GATES, specs, strict=False))
    checks.check_dtypes(op, device, input, **gates)
    for name, spec in gates.items():
        checks.check_shape(op, name, spec, input.shape, "the input's")
    return gates


def _check_indices(op: str, name: str, spec: Spec | None, shape: tuple[int, ...], meaning: str) -> None:
    if spec is not None:
        integral = spec.dtype in (torch.int32, torch.int64)
        check(op, integral, lambda: f"{name} has dtype {spec.dtype}, but must be int32 or int64")
        checks.check_shape(op, name, spec, shape, meaning)


def _check_state(op: str, name: str, state: Spec, rows: int | None, channels: int, span: int) -> None:
    def message() -> str:
        expected = f"({'rows' if rows is None else rows}, {channels}, {span} or more)"
        return f"{name} has shape {state.shape}, but must be {expected}: {_STATE}"

    check(op, len(state.shape) == 3, message)
    check(op, (state.shape[1] == channels) & (state.shape[2] >= span), message)
    if rows is not None:
        check(op, state.shape[0] == rows, message)


def _count_sequences(op: str, input: Spec, cu_seqlens: Spec | None) -> int:
    batch = input.shape[0]
    if cu_seqlens is None:
        return batch

    def message() -> str:
        return f"cu_seqlens has shape {cu_seqlens.shape}, but must be (sequences + 1,)"

    check(op, len(cu_seqlens.shape) == 1, message)
    check(op, cu_seqlens.shape[0] > 0, message)
    _check_indices(op, "cu_seqlens", cu_seqlens, cu_seqlens.shape, "")
    check(
        op,
        batch == 1,
        lambda: f"input has a batch of {batch}, but packed input (cu_seqlens) needs a batch of 1",
    )
    return cu_seqlens.shape[0] - 1


def forward(
    device: torch.device,
    input: Spec,
    weight: Spec,
    bias: Spec | None,
    initial_state: Spec | None,
    cu_seqlens: Spec | None,
    seq_idx: Spec | None,
    pre_gate: Spec | None,
    post_gate: Spec | None,
    residual: Spec | None,
    dilation: int,
    activation: str | None,
    return_final_state: bool,
    op: str = family.CAUSAL,
) -> Causal:
    span, common = _common(op, device, input, weight, bias, dilation, activation)
    batch, channels, length = input.shape
    state_shape = (_count_sequences(op, input, cu_seqlens), channels, span)
    _check_indices(op, "seq_idx", seq_idx, (batch, length), "one id per token")
    if seq_idx is not None:
        check(op, cu_seqlens is None, lambda: "seq_idx and cu_seqlens exclude each other")
        check(op, not return_final_state, lambda: "seq_idx excludes return_final_state; pack with cu_seqlens")
    checks.check_dtypes(op, device, input, initial_state=initial_state)
    checks.check_shape(op, "initial_state", initial_state, state_shape, _STATE)
    channels_last = layout.is_channels_last(input)
    final_state = layout.dense(state_shape, input.dtype, channels_last) if return_final_state else None
    checks.check_sizes(op, final_state=final_state)
    return Causal(
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        seq_idx=seq_idx,
        output=layout.like(input),
        final_state=final_state,
        **_checked_gates(op, device, input, pre_gate, post_gate, residual),
        **common,
    )


def backward(
    device: torch.device,
    grad_output: Spec,
    grad_final_state: Spec | None,
    *arguments: Any,
    op: str = family.CAUSAL_BACKWARD,
) -> CausalBackward:
    *primals, dilation, activation = arguments
    primal = forward(device, *primals, None, dilation, activation, grad_final_state is not None, op)  # type: ignore[call-arg, arg-type]
    checks.check_shape(op, "grad_output", grad_output, primal.output.shape, "the output's")
    checks.check_same_dtype(op, "grad_output", grad_output, primal.input)
    if primal.final_state is not None:
        checks.check_shape(
            op, "grad_final_state", grad_final_state, primal.final_state.shape, "the final state's"
        )
        checks.check_same_dtype(op, "grad_final_state", grad_final_state, primal.input)
    shared = {name: getattr(primal, name) for name in ("dilation", "activation", *Causal.OPERANDS[:-1])}
    grads: dict[str, Any] = {
        name: (spec := shared[name.removeprefix("grad_")]) and layout.like(spec)
        for name in CausalBackward.RESULTS[:-1]
    }
    return CausalBackward(
        device=device,
        returns=4,
        grad_output=grad_output,
        grad_final_state=grad_final_state,
        **shared,
        **grads,
    )


def gated_backward(device: torch.device, *arguments: Any) -> CausalBackward:
    *shared, has_residual = arguments
    p = backward(device, *shared, op=family.CAUSAL_GATED_BACKWARD)
    has_dead_tokens = p.cu_seqlens or p.seq_idx
    return dataclasses.replace(
        p, returns=None, grad_residual=p.grad_input if has_residual and has_dead_tokens else None
    )


def _overlaps_itself(spec: Spec) -> bool:
    """Whether, taken by rising stride, some dimension steps within those before it."""
    if 0 in spec.shape or not all(isinstance(n, int) for n in spec.shape + spec.strides):
        return False  # the call that runs checks the real strides
    reach = 0
    for stride, n in sorted(zip(spec.strides, spec.shape, strict=True)):
        if n > 1 and stride <= reach:
            return True
        reach += (n - 1) * stride
    return False


def update(
    device: torch.device,
    input: Spec,
    state: Spec,
    weight: Spec,
    bias: Spec | None,
    state_indices: Spec | None,
    cache_seqlens: Spec | None,
    pre_gate: Spec | None,
    post_gate: Spec | None,
    residual: Spec | None,
    cu_seqlens: Spec | None,
    has_initial_state: Spec | None,
    write_indices: Spec | None,
    rewind: Spec | None,
    parents: Spec | None,
    dilation: int,
    activation: str | None,
    op: str = family.CAUSAL_UPDATE,
) -> CausalUpdate:
    span, common = _common(op, device, input, weight, bias, dilation, activation)
    (_, channels, tokens), sequences = input.shape, _count_sequences(op, input, cu_seqlens)
    checks.check_dtypes(op, device, input, state=state)
    _check_state(op, "state", state, sequences if state_indices is None else None, channels, span)
    check(
        op,
        not _overlaps_itself(state),
        lambda: f"state has shape {state.shape} and strides {state.strides}, but must not overlap itself",
    )
    check(op, not (rewind and cache_seqlens), lambda: "rewind and cache_seqlens exclude each other")
    check(op, not (parents and cu_seqlens), lambda: "parents and cu_seqlens exclude each other")
    check(op, not (parents and write_indices), lambda: "parents excludes write_indices: a tree writes no row")
    one_each = "one per batch row" if cu_seqlens is None else "one per sequence"
    indices: dict[str, Any] = {
        "state_indices": state_indices,
        "cache_seqlens": cache_seqlens,
        "write_indices": write_indices,
        "rewind": rewind,
    }
    for name, spec in indices.items():
        _check_indices(op, name, spec, (sequences,), one_each)
    _check_indices(op, "parents", parents, (sequences, tokens), "one per token")
    if (flags := has_initial_state) is not None:
        is_bool = flags.dtype == torch.bool
        check(op, is_bool, lambda: f"has_initial_state has dtype {flags.dtype}, but must be bool")
        checks.check_shape(op, "has_initial_state", flags, (sequences,), one_each)
    return CausalUpdate(
        state=state,
        cu_seqlens=cu_seqlens,
        has_initial_state=has_initial_state,
        parents=parents,
        output=layout.like(input),
        **indices,
        **_checked_gates(op, device, input, pre_gate, post_gate, residual),
        **common,
    )


def _as_matrix(weight: Spec) -> Spec:
    """A Conv1d's (C, 1, K) weight as (C, K)."""
    if len(weight.shape) == 3 and weight.shape[1] == 1:
        return Spec(weight.shape[::2], weight.strides[::2], weight.dtype)
    return weight


@signature.memoized
def resolve_conv(tensors: signature.Signatures, dilation: int, activation: str | None, final: bool) -> Causal:
    """Check a call of the public op, which also takes a Conv1d's weight and a longer initial state."""
    op = "causal_conv1d"
    device, (input, weight, bias, state, cu_seqlens, *rest) = signature.specs(op, Causal.OPERANDS, tensors)
    weight = _as_matrix(weight)
    if state is not None:
        span, _ = _common(op, device, input, weight, bias, dilation, activation)
        _check_state(
            op, "initial_state", state, _count_sequences(op, input, cu_seqlens), input.shape[1], span
        )
        state = state._replace(shape=(*state.shape[:2], span))
    return forward(device, input, weight, bias, state, cu_seqlens, *rest, dilation, activation, final, op)  # type: ignore[call-arg, arg-type]


def resolve_update(tensors: signature.Signatures, dilation: int, activation: str | None) -> CausalUpdate:
    """Check a call of the public op, which also takes a Conv1d's weight and a single token."""
    op = "causal_conv1d_update"
    device, specs = signature.specs(op, CausalUpdate.OPERANDS, tensors)
    given = dict(zip(CausalUpdate.OPERANDS, specs, strict=True))
    input = given["input"]
    shape = input.shape
    check(
        op, len(shape) in (2, 3), lambda: f"input has shape {shape}, but must be (batch, channels[, tokens])"
    )
    if len(shape) == 2:
        per_token = {"input": input} | _checked_gates(op, device, input, *map(given.get, GATES))
        given |= {name: s and Spec((*s.shape, 1), (*s.strides, 1), s.dtype) for name, s in per_token.items()}
    given["weight"] = _as_matrix(given["weight"])
    return update(device, **given, dilation=dilation, activation=activation, op=op)
