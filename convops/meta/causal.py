"""The causal family, and the FFT convolution beside it."""

from __future__ import annotations

from typing import Any

import torch

from convops.core import family, geometry, layout
from convops.core.problem import Causal, CausalBackward, CausalUpdate, Spec
from convops.meta import checks, signature
from convops.meta.checks import check

_STATE = "sequences, channels, dilation * (width - 1)"


def _check_filters(op: str, input: Spec, weight: Spec) -> None:
    check(
        op,
        len(input.shape) == 3,
        lambda: f"input has shape {input.shape}, but must be (batch, channels, length)",
    )
    checks.check_real(op, input)
    channels = input.shape[1]
    check(op, channels > 0, lambda: f"input has shape {input.shape}, but must have at least one channel")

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
        **common,
    )


def backward(
    device: torch.device, grad_output: Spec, grad_final_state: Spec | None, *arguments: Any
) -> CausalBackward:
    op = family.CAUSAL_BACKWARD
    primal = forward(device, *arguments, grad_final_state is not None, op)  # type: ignore[call-arg, arg-type]
    checks.check_shape(op, "grad_output", grad_output, primal.output.shape, "the output's")
    checks.check_same_dtype(op, "grad_output", grad_output, primal.input)
    if primal.final_state is not None:
        checks.check_shape(
            op, "grad_final_state", grad_final_state, primal.final_state.shape, "the final state's"
        )
        checks.check_same_dtype(op, "grad_final_state", grad_final_state, primal.input)
    return CausalBackward(
        grad_output=grad_output,
        grad_final_state=grad_final_state,
        grad_input=layout.like(primal.input),
        grad_weight=layout.like(primal.weight),
        grad_bias=layout.like(primal.bias) if primal.bias else None,
        grad_initial_state=layout.like(primal.initial_state) if primal.initial_state else None,
        **{name: getattr(primal, name) for name in ("device", "dilation", "activation", *Causal.OPERANDS)},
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
    dilation: int,
    activation: str | None,
    op: str = family.CAUSAL_UPDATE,
) -> CausalUpdate:
    span, common = _common(op, device, input, weight, bias, dilation, activation)
    batch, channels, _ = input.shape
    checks.check_dtypes(op, device, input, state=state)
    _check_state(op, "state", state, batch if state_indices is None else None, channels, span)
    check(
        op,
        not _overlaps_itself(state),
        lambda: f"state has shape {state.shape} and strides {state.strides}, but must not overlap itself",
    )
    _check_indices(op, "state_indices", state_indices, (batch,), "one per batch row")
    _check_indices(op, "cache_seqlens", cache_seqlens, (batch,), "one per batch row")
    return CausalUpdate(
        state=state,
        state_indices=state_indices,
        cache_seqlens=cache_seqlens,
        output=layout.like(input),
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
    device, (input, weight, bias, state, cu_seqlens, seq_idx) = signature.specs(op, Causal.OPERANDS, tensors)
    weight = _as_matrix(weight)
    if state is not None:
        span, _ = _common(op, device, input, weight, bias, dilation, activation)
        _check_state(
            op, "initial_state", state, _count_sequences(op, input, cu_seqlens), input.shape[1], span
        )
        state = state._replace(shape=(*state.shape[:2], span))
    return forward(device, input, weight, bias, state, cu_seqlens, seq_idx, dilation, activation, final, op)


def resolve_update(tensors: signature.Signatures, dilation: int, activation: str | None) -> CausalUpdate:
    """Check a call of the public op, which also takes a Conv1d's weight and a single token."""
    op = "causal_conv1d_update"
    device, (input, state, weight, bias, indices, lengths) = signature.specs(
        op, CausalUpdate.OPERANDS, tensors
    )
    shape = input.shape
    check(
        op, len(shape) in (2, 3), lambda: f"input has shape {shape}, but must be (batch, channels[, tokens])"
    )
    if len(shape) == 2:
        input = Spec((*input.shape, 1), (*input.strides, 1), input.dtype)
    return update(device, input, state, _as_matrix(weight), bias, indices, lengths, dilation, activation, op)


@signature.memoized
def resolve_fft(tensors: signature.Signatures) -> None:
    op = "fft_conv1d"
    names = ("input", "weight", "pre_gate", "post_gate")
    device, (input, weight, pre_gate, post_gate) = signature.specs(op, names, tensors)
    _check_filters(op, input, weight)
    checks.check_dtypes(op, device, input, weight=weight, pre_gate=pre_gate, post_gate=post_gate)
    taps, length = weight.shape[1], input.shape[2]
    check(
        op,
        taps <= length,
        lambda: f"weight has {taps} taps, but must have at most the input's length, {length}",
    )
    checks.check_shape(op, "pre_gate", pre_gate, input.shape, "the input's")
    checks.check_shape(op, "post_gate", post_gate, input.shape, "the input's")
