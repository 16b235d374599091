"""The causal family as a plain depthwise convolution over a tape.

The tape holds each sequence after its own initial state:

    state 0 | sequence 0 | state 1 | sequence 1 | ...

so no window of a token reaches another sequence, and the final state is the end of a stretch. Its
length depends on shapes alone, and no index is read on the host. Indices are clamped, so that wrong
ones give wrong values and never a stray access.

A call without states has no tensor of the span's size, and neither may its tape: it leaves out the taps
that reach no token, and where the gaps would outweigh the tokens, it tells sequences apart by masks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import activations, family, geometry, layout
from convops.core.activations import DEFAULT_SLOPE
from convops.ops import shortcut
from convops.ops.formulas.conv import bias_gradient


def unpacked(cu_seqlens: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets; for each token, the number of its sequence; and whether it comes before their end."""
    bounds = cu_seqlens.long().clamp(0, length)
    starts = bounds[1:-1]
    started = bounds.new_zeros(length + 1).scatter_add(0, starts, torch.ones_like(starts))
    return bounds, started.cumsum(0)[:-1], torch.arange(length, device=bounds.device) < bounds[-1]


class _Tape:
    """Where tokens and states lie on the tape. Window j covers tape[j : j + span + 1]."""

    def __init__(self, input: Tensor, span: int, cu_seqlens: Tensor | None) -> None:
        self.span, self.length, self.packed = span, input.shape[2], cu_seqlens is not None
        self.channels_last = layout.is_channels_last(input)
        self.sequences = input.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        self.size = self.length + span
        if cu_seqlens is not None:
            self.size += geometry.at_least(self.sequences - 1, 0) * span
            bounds, numbers, self.live = unpacked(cu_seqlens, self.length)
            tokens, sequences, columns = (
                torch.arange(n, device=input.device) for n in (self.length, self.sequences, span)
            )
            self.windows = tokens + numbers * span  # the one that ends on each token
            self.initial = ((bounds[:-1] + sequences * span)[:, None] + columns).flatten()
            self.final = ((bounds[1:] + sequences * span)[:, None] + columns).flatten()

    def _blank(self, like: Tensor, size: int) -> Tensor:
        if self.channels_last:
            return like.new_zeros(like.shape[0], size, like.shape[1]).mT
        return like.new_zeros(*like.shape[:2], size)

    def _spread(self, per_token: Tensor, size: int, places: Tensor) -> Tensor:
        return self._blank(per_token, size).index_copy(2, places, per_token.where(self.live, 0))

    def _side_by_side(self, state: Tensor) -> Tensor:
        return state.transpose(0, 1).flatten(1)[None]

    def write(self, state: Tensor | None, tokens: Tensor) -> Tensor:
        if self.packed:
            tape = self._spread(tokens, self.size, self.windows + self.span)
            return tape if state is None else tape.index_copy(2, self.initial, self._side_by_side(state))
        state = self._blank(tokens, self.span) if state is None else state
        return torch.cat([state.mT, tokens.mT], 1).mT if self.channels_last else torch.cat([state, tokens], 2)

    def tokens(self, tape: Tensor) -> Tensor:
        return self.of_tokens(tape[..., self.span :])

    def state(self, tape: Tensor, final: bool) -> Tensor:
        if not self.packed:
            return tape.narrow(2, self.length if final else 0, self.span)
        columns = tape.index_select(2, self.final if final else self.initial)
        return columns[0].unflatten(1, (self.sequences, self.span)).transpose(0, 1)

    def plus_final_state(self, tape: Tensor, state: Tensor) -> Tensor:
        if self.packed:
            return tape.index_add(2, self.final, self._side_by_side(state))
        return tape + F.pad(state, (self.length, 0))

    def of_tokens(self, per_window: Tensor) -> Tensor:
        return per_window.index_select(2, self.windows).where(self.live, 0) if self.packed else per_window

    def of_windows(self, per_token: Tensor) -> Tensor:
        return self._spread(per_token, self.size - self.span, self.windows) if self.packed else per_token


class _Filter:
    """A depthwise filter over every window of a tape, and its two gradients."""

    def __init__(self, weight: Tensor, dilation: int, tape: _Tape) -> None:
        self.weight, self.tape = weight[:, None], tape
        self.shared = ((1,), (0,), (dilation,), weight.shape[0])

    def forward(self, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        size = (self.tape.size - self.tape.span,)
        epilogue = (self.tape.channels_last, activation, DEFAULT_SLOPE)
        return shortcut.call(family.FORWARD, (x, self.weight, bias, None), (size, *self.shared, *epilogue))

    def gradients(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the tape and the weight, and the part of `grad` that counts."""
        like_x = ((self.tape.size,), *self.shared, self.tape.channels_last, None, 0.0)
        like_weight = (self.weight.shape[2:], *self.shared, False, self.weight.dtype)
        grad_x = shortcut.call(family.ADJOINT, (grad, self.weight, None, None), like_x)
        return grad_x, shortcut.call(family.WEIGHT_GRAD, (x, grad), like_weight)[:, 0], grad


class _MaskedFilter:
    """The same under `seq_idx`. Whether a tap counts depends on the output token, so it goes tap by tap."""

    def __init__(self, weight: Tensor, dilation: int, tape: _Tape, seq_idx: Tensor) -> None:
        self.weight, self.tape = weight[:, :, None], tape
        self.starts = [k * dilation for k in range(weight.shape[1])]
        self.own = seq_idx[:, None]
        self.ids = torch.cat([self.own[..., :1].expand(-1, -1, tape.span if tape.length else 0), self.own], 2)
        self.live = self.own >= 0

    def _taps(self, x: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """For each tap: where it starts on the tape, its weights, where it counts, and its inputs."""
        for k, start in enumerate(self.starts):
            counts = (self.ids[..., start : start + self.tape.length] == self.own) & self.live
            inputs = x.narrow(2, start, self.tape.length).where(counts, 0)
            yield start, self.weight[:, k].to(x.dtype), counts, inputs

    def forward(self, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        taps, sums = self._taps(x), None
        for _, weights, _, inputs in itertools.islice(taps, len(self.starts) - 1):
            sums = inputs * weights if sums is None else sums.addcmul(inputs, weights)
        # The primitive takes the last tap, and brings the epilogue with its derivatives.
        _, weights, _, inputs = next(taps)
        pointwise = ((self.tape.length,), (1,), (0,), (1,), weights.shape[0])
        epilogue = (self.tape.channels_last, activation, DEFAULT_SLOPE)
        output = shortcut.call(family.FORWARD, (inputs, weights[:, None], bias, sums), pointwise + epilogue)
        return output.where(self.live, 0)

    def gradients(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad_x, grad_taps = x.new_zeros(1), []
        for start, weights, counts, inputs in self._taps(x):
            counted = grad.where(counts, 0)
            grad_x = grad_x + F.pad(counted * weights, (start, self.tape.span - start))
            grad_taps.append((counted * inputs).sum((0, 2)))
        return grad_x, torch.stack(grad_taps, 1), grad.where(self.live, 0)


def _set_up(
    input: Tensor,
    weight: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    dilation: int,
    has_final_state: bool,
    wide: bool = False,
) -> tuple[_Tape, _Filter | _MaskedFilter, Tensor]:
    length, span = input.shape[2], geometry.span(weight.shape[1], dilation)
    if state is None and not has_final_state and isinstance(span, int):
        if isinstance(length, int):
            weight = weight[:, -max(geometry.ceil_div(length, dilation), 1) :]
            span = geometry.span(weight.shape[1], dilation)
        if cu_seqlens is not None and not layout.certainly(2 * span * (cu_seqlens.shape[0] - 1) <= length):
            _, numbers, live = unpacked(cu_seqlens, length)
            cu_seqlens, seq_idx = None, numbers.where(live, -1)[None]
    tape = _Tape(input, span, cu_seqlens)
    dtype = input.dtype if state is None else torch.promote_types(input.dtype, state.dtype)
    if wide or seq_idx is not None:  # where a sum or a gradient is rounded more than once
        dtype = torch.promote_types(torch.promote_types(dtype, weight.dtype), torch.float32)
    x = tape.write(None if state is None else state.to(dtype), input.to(dtype))
    if seq_idx is None:
        return tape, _Filter(weight, dilation, tape), x
    return tape, _MaskedFilter(weight, dilation, tape, seq_idx), x


def _without_dead_tokens(cu_seqlens: Tensor | None, seq_idx: Tensor | None, *per_token: Any) -> list[Any]:
    """Zeros in their place, so that no product has a NaN of theirs, nor has any derivative of one."""
    if seq_idx is not None:
        live = seq_idx[:, None] >= 0
    elif cu_seqlens is not None:
        live = torch.arange(per_token[0].shape[2], device=cu_seqlens.device) < cu_seqlens[-1]
    else:
        return list(per_token)
    return [None if tensor is None else tensor.where(live, 0) for tensor in per_token]


def gated_input(input: Tensor, pre_gate: Tensor | None) -> Tensor:
    return input if pre_gate is None else (input * pre_gate).to(input.dtype)


def gated_output(activated: Tensor, post_gate: Tensor | None, residual: Tensor | None) -> Tensor:
    output = activated if post_gate is None else activated * post_gate
    return output if residual is None else output + residual


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    residual: Tensor | None,
    dilation: int,
    activation: str | None,
    return_final_state: bool,
) -> tuple[Tensor, Tensor | None]:
    packing, wide = (cu_seqlens, seq_idx), post_gate is not None or residual is not None
    if wide or pre_gate is not None:
        input, pre_gate, post_gate, residual = _without_dead_tokens(
            *packing, input, pre_gate, post_gate, residual
        )
    u = gated_input(input, pre_gate)
    tape, filter, x = _set_up(u, weight, initial_state, *packing, dilation, return_final_state, wide)
    activated = tape.of_tokens(filter.forward(x, bias, activations.canonical(activation)))
    final_state = tape.state(x, final=True) if return_final_state else None
    return gated_output(activated, post_gate, residual), final_state


def backward(
    grad_output: Tensor,
    grad_final_state: Tensor | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    dilation: int,
    activation: str | None,
    has_residual: bool = False,
) -> tuple[Tensor | None, ...]:
    name, packing = activations.canonical(activation), (cu_seqlens, seq_idx)
    has_gate = pre_gate is not None or post_gate is not None
    if has_gate or has_residual:
        grad_output, input, pre_gate, post_gate = _without_dead_tokens(
            *packing, grad_output, input, pre_gate, post_gate
        )
    u, has_final_state = gated_input(input, pre_gate), grad_final_state is not None
    wide = name is not None or has_gate
    tape, filter, x = _set_up(u, weight, initial_state, *packing, dilation, has_final_state, wide)
    grad, grad_post_gate = grad_output.to(x.dtype), None
    if name is not None or post_gate is not None:
        z = tape.of_tokens(filter.forward(x, bias, None))
    if post_gate is not None:
        grad_post_gate = grad * (z if name is None else activations.ACTIVATIONS[name].apply(z, DEFAULT_SLOPE))
        grad = (grad * post_gate).to(x.dtype)
    if name is not None:
        grad = activations.ACTIVATIONS[name].backward(grad, z, DEFAULT_SLOPE)
    grad_x, grad_weight, grad = filter.gradients(x, tape.of_windows(grad))
    if grad_final_state is not None:
        grad_x = tape.plus_final_state(grad_x, grad_final_state.to(x.dtype))
    grad_u = tape.tokens(grad_x)
    return (
        grad_u if pre_gate is None else grad_u * pre_gate,
        F.pad(grad_weight, (weight.shape[1] - grad_weight.shape[1], 0)),
        None if bias is None else bias_gradient(grad, bias.dtype),
        None if initial_state is None else tape.state(grad_x, final=False),
        None if pre_gate is None else grad_u * input,
        grad_post_gate,
        grad_output if has_residual else None,
    )
