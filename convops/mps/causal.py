"""The causal family on our own shaders: forward, fused backward and update."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from convops.core import layout
from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import CAUSAL, CAUSAL_BACKWARDS, CAUSAL_UPDATE, Family, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Causal, CausalBackward, CausalBase, CausalUpdate, Spec
from convops.mps.arguments import ACTIVATION_CODES, Cut, Digit, Offset, Tiling, digits
from convops.mps.launch import (
    THREADS,
    Kernel,
    prefers_channels_last,
    tensors_of,
    unsupported_dtype,
)
from convops.mps.reduction import Partials, Reduction, plan_reduction

# Tokens to a thread. A shorter tile would reload, and in the backward recompute, too much of its halo.
_TILE = 8
# The filter widths that the one-pass backward is built for. Its registers grow by six with each tap.
_FUSED_TAPS = (4, 8)
# Tokens that the weight gradient of a wider filter takes at a time, where they are not neighbours in memory.
_SEGMENT = 32
_INDICES = ("cu_seqlens", "seq_idx", "state_indices", "cache_seqlens")


class View(NamedTuple):
    """The strides of a tensor, as if it were (rows, channels, steps)."""

    present: int
    row: Offset = 0
    channel: Offset = 0
    step: int = 0


def _view(spec: Spec | None, dims: str = "row channel step") -> View:
    if spec is None:
        return View(present=False)
    return View(present=True, **dict(zip(dims.split(), spec.squeezed.strides, strict=True)))


class Filter(NamedTuple):
    weight: View
    bias: View
    taps: int
    dilation: int
    activation: int
    slope: float


class Stream(NamedTuple):
    """The tokens, and how they form sequences."""

    input: View
    initial_state: View
    cu_seqlens: View
    seq_idx: View
    sequences: int
    length: int
    span: int


class Tiles(NamedTuple):
    """The tiles of the tokens, of a state's columns, or of the weight's taps."""

    total: int
    row: Digit
    channel: Digit
    along: Tiling


class ForwardArguments(NamedTuple):
    filter: Filter
    stream: Stream
    tokens: Tiles
    columns: Tiles
    output: View
    final_state: View
    grad_output: View


class BackwardArguments(NamedTuple):
    filter: Filter
    stream: Stream
    reduction: Reduction
    tokens: Tiles
    columns: Tiles
    grad_output: View
    grad_final_state: View
    grad_input: View
    grad_initial_state: View


class WideArguments(NamedTuple):
    backward: BackwardArguments
    taps: Tiles
    segments: Tiles
    segment_stride: int
    threads: int


class UpdateArguments(NamedTuple):
    filter: Filter
    sample: Digit
    channel: Digit
    channels: int
    tokens: int
    rows: int
    columns: int
    input: View
    state: View
    state_indices: View
    cache_seqlens: View
    output: View


def _filter(p: CausalBase) -> Filter:
    views = _view(p.weight, "channel step"), _view(p.bias, "channel")
    return Filter(*views, p.weight.shape[1], p.dilation, ACTIVATION_CODES[p.activation], DEFAULT_SLOPE)


def _stream(p: Causal | CausalBackward) -> Stream:
    batch, _, length = p.input.shape
    sequences = p.cu_seqlens.shape[0] - 1 if p.cu_seqlens else batch
    indices = _view(p.cu_seqlens, "step"), _view(p.seq_idx, "row step")
    return Stream(_view(p.input), _view(p.initial_state), *indices, sequences, length, p.span)


def _tiles(spec: Spec | None, channels: int, step: int, length: int, channels_last: bool = False) -> Tiles:
    rows, _, size = spec.shape if spec else (1, 1, 1)
    cut, across = Cut(size, step, length), {"channel": channels}
    found, count = digits((across | cut.radices if channels_last else cut.radices | across) | {"row": rows})
    return Tiles(count if spec else 0, found["row"], found["channel"], cut.placed(found))


def _reach(p: CausalBase) -> int:
    return p.input.shape[2] + 2 * p.span + 2 * _SEGMENT * p.dilation


def _forward_kernel(p: Causal, grad_output: Spec | None = None) -> Kernel:
    channels, channels_last = p.input.shape[1], prefers_channels_last(p.input, p.output)
    tokens = _tiles(p.input, channels, p.dilation, _TILE, channels_last)
    columns = _tiles(p.final_state, channels, 1, 1, channels_last)
    views = map(_view, (p.output, p.final_state, grad_output))
    arguments = ForwardArguments(_filter(p), _stream(p), tokens, columns, *views)
    tensors = _tensors_of(p) | {"grad_output": grad_output or p.input.dtype}
    constants = {"TILE": _TILE, "CHANNELS": 1, "BACKWARD": int(grad_output is not None)}
    threads = max(tokens.total, columns.total)
    return Kernel("causal_forward", p.device, tensors, arguments, threads, _reach(p), **constants)


def _plan_forward(p: Causal) -> Launch:
    kernel = _forward_kernel(p)
    return lambda *tensors: kernel(*tensors[:6], *tensors[9:], None)


def _backward_arguments(
    p: CausalBackward, reduction: Reduction, tokens: Tiles, columns: Tiles
) -> BackwardArguments:
    views = map(_view, (p.grad_output, p.grad_final_state, p.grad_input, p.grad_initial_state))
    return BackwardArguments(_filter(p), _stream(p), reduction, tokens, columns, *views)


def _fused_backward(p: CausalBackward, channels_last: bool) -> tuple[Launch, Reduction]:
    channels, width = p.weight.shape
    # The reduction gives a thread its channel, so these are the tiles of one.
    tokens, columns = (_tiles(spec, 1, p.dilation, _TILE) for spec in (p.input, p.initial_state))
    reduction = plan_reduction(channels, tokens.total + columns.total, channels if channels_last else 1)
    arguments = _backward_arguments(p, reduction, tokens, columns)
    tensors, reach = _tensors_of(p), max(_reach(p), reduction.reach)
    constants = {"TILE": _TILE, "TAPS": next(taps for taps in _FUSED_TAPS if taps >= width)}
    kernel = Kernel("causal_backward", p.device, tensors, arguments, reduction.threads, reach, **constants)
    return kernel, reduction


def _wide_backward(p: CausalBackward, channels_last: bool) -> tuple[Launch, Reduction]:
    channels, width = p.weight.shape
    grads = layout.dense(p.input.shape, torch.float32, channels_last)
    primal = {name: getattr(p, name) for name in ("device", "dilation", "activation", *Causal.OPERANDS[:6])}
    through_activation = _forward_kernel(Causal(**primal, output=grads, final_state=None), p.grad_output)

    p = dataclasses.replace(p, grad_output=grads)
    tokens, columns = (
        _tiles(spec, channels, p.dilation, _TILE, channels_last) for spec in (p.input, p.initial_state)
    )
    taps = _tiles(p.weight._replace(shape=(1, channels, width)), channels, 1, _TILE, channels_last)
    segments = _tiles(p.input, 1, p.dilation, _SEGMENT if channels_last else _TILE)
    reduction = plan_reduction(taps.total, segments.total, channels if channels_last else 1)
    backward = _backward_arguments(p, reduction, tokens, columns)
    segment_stride = backward.grad_output.step * min(p.dilation, p.input.shape[2] - 1)
    arguments = WideArguments(backward, taps, segments, segment_stride, reduction.threads)
    tensors = _tensors_of(p)
    reach = max(_reach(p), reduction.reach, max(tokens.total, columns.total) + reduction.threads)
    kernel = Kernel(
        "causal_backward_wide", p.device, tensors, arguments, reduction.threads, reach, TILE=_TILE, CHANNELS=1
    )

    def launch(grad_output: Tensor, grad_final_state: Tensor | None, *others: Tensor | None) -> None:
        stored = layout.allocate(grads, p.device)
        through_activation(*others[:6], stored, None, grad_output)
        kernel(stored, grad_final_state, *others)

    return launch, reduction


def _plan_backward(p: CausalBackward) -> Launch:
    plan = _fused_backward if p.weight.shape[1] <= _FUSED_TAPS[-1] else _wide_backward
    gradients, reduction = plan(p, prefers_channels_last(p.input, p.grad_output))
    of_weight = Partials(reduction.parts, p.grad_weight, p.device)
    of_bias = Partials(reduction.parts, p.grad_bias, p.device) if p.grad_bias else None

    def launch(*tensors: Tensor | None) -> None:
        *operands, _, _, grad_input, grad_weight, grad_bias, grad_initial_state = tensors[:-3]
        weight_parts, bias_parts = of_weight.allocate(), of_bias.allocate() if of_bias else None
        gradients(*operands, grad_input, weight_parts, bias_parts, grad_initial_state)
        of_weight.add(weight_parts, grad_weight)
        if of_bias:
            of_bias.add(bias_parts, grad_bias)

    return launch


def _plan_update(p: CausalUpdate) -> Launch:
    (batch, channels, tokens), (rows, _, columns) = p.input.shape, p.state.shape
    found, threads = digits({"channel": ceil_div(channels, THREADS) * THREADS, "sample": batch})
    arguments = UpdateArguments(
        filter=_filter(p),
        sample=found["sample"],
        channel=found["channel"],
        channels=channels,
        tokens=tokens,
        rows=rows,
        columns=columns,
        input=_view(p.input),
        state=_view(p.state),
        state_indices=_view(p.state_indices, "step"),
        cache_seqlens=_view(p.cache_seqlens, "step"),
        output=_view(p.output),
    )
    kernel = Kernel("causal_update", p.device, _tensors_of(p), arguments, threads, tokens + 2 * columns)
    return lambda *tensors: kernel(*tensors[:6], tensors[-1])


def _tensors_of(p: CausalBase) -> dict[str, Spec | torch.dtype]:
    unserved = ("gate", "residual", *(p.OPERANDS[6:] if isinstance(p, CausalUpdate) else ()))
    return {name: spec for name, spec in tensors_of(p, _INDICES).items() if not name.endswith(unserved)}


def _declines(p: CausalBase) -> str | None:
    if p.gated or getattr(p, "serves", False):
        return "has no gates, and serves no pool"
    return unsupported_dtype(p)


FAMILIES = (
    Family("causal", (CAUSAL,), _plan_forward, _declines),
    Family("causal", CAUSAL_BACKWARDS, _plan_backward, _declines),
    Family("causal", (CAUSAL_UPDATE,), _plan_update, _declines),
)
