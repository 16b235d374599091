"""`causal_forward` and its fused backward on our own shaders."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from convops.core import layout
from convops.core.family import CAUSAL, CAUSAL_BACKWARDS, Family, Launch
from convops.core.problem import Causal, CausalBackward, CausalBase, Spec
from convops.mps.launch import Kernel, prefers_channels_last, tensors_of, unsupported_dtype
from convops.mps.reduction import Partials, Parts, Reduction, plan_reduction
from convops.mps.tokens import TILE, Filter, Packing, Tiles, View

# The filter widths that the one-pass backward is built for. Its registers grow by six with each tap.
_FUSED_TAPS = (4, 8)
# Tokens that the weight gradient of a wider filter takes at a time, where they are not neighbours in memory.
_SEGMENT = 32


class Stream(NamedTuple):
    """The tokens, and how they form sequences."""

    input: View
    pre_gate: View
    initial_state: View
    seq_idx: View
    packing: Packing
    span: int


class ForwardArguments(NamedTuple):
    filter: Filter
    stream: Stream
    tokens: Tiles
    columns: Tiles
    post_gate: View
    residual: View
    output: View
    final_state: View


class BackwardArguments(NamedTuple):
    filter: Filter
    stream: Stream
    reduction: Reduction
    parts: Parts
    tokens: Tiles
    columns: Tiles
    post_gate: View
    grad_output: View
    grad_final_state: View
    grad_input: View
    grad_initial_state: View
    grad_pre_gate: View
    grad_post_gate: View
    grad_residual: View


class WideArguments(NamedTuple):
    backward: BackwardArguments
    taps: Tiles
    segments: Tiles
    segment_stride: int
    threads: int
    stored: View  # present in the launch that stores the pre-activation's gradient


def _stream(p: Causal | CausalBackward) -> Stream:
    input, pre_gate, initial_state = map(View.of, (p.input, p.pre_gate, p.initial_state))
    return Stream(input, pre_gate, initial_state, View.of(p.seq_idx, "row step"), Packing.of(p), p.span)


def _reach(p: CausalBase) -> int:
    return p.input.shape[2] + 2 * p.span + 2 * _SEGMENT * p.dilation


def _plan_forward(p: Causal) -> Launch:
    channels, channels_last = p.input.shape[1], prefers_channels_last(p.input, p.output)
    tokens = Tiles.of(p.input, channels, p.dilation, TILE, channels_last)
    columns = Tiles.of(p.final_state, channels, 1, 1, channels_last)
    views = map(View.of, (p.post_gate, p.residual, p.output, p.final_state))
    arguments = ForwardArguments(Filter.of(p), _stream(p), tokens, columns, *views)
    threads, constants = max(tokens.total, columns.total), {"TILE": TILE, "CHANNELS": 1, "GATED": p.gated}
    return Kernel("causal_forward", p.device, tensors_of(p), arguments, threads, _reach(p), **constants)


def _backward_arguments(
    p: CausalBackward, reduction: Reduction, parts: Parts, tokens: Tiles, columns: Tiles
) -> BackwardArguments:
    of_results = p.grad_output, p.grad_final_state
    of_operands = p.grad_input, p.grad_initial_state, p.grad_pre_gate, p.grad_post_gate, p.grad_residual
    views = map(View.of, (p.post_gate, *of_results, *of_operands))
    return BackwardArguments(Filter.of(p), _stream(p), reduction, parts, tokens, columns, *views)


def _fused_backward(p: CausalBackward, channels_last: bool) -> Launch:
    channels, width = p.weight.shape
    # The reduction gives a thread its channel, so these are the tiles of one.
    tokens, columns = (Tiles.of(spec, 1, p.dilation, TILE) for spec in (p.input, p.initial_state))
    reduction = plan_reduction(channels, tokens.total + columns.total, channels if channels_last else 1)
    partials = Partials(p, reduction)
    arguments = _backward_arguments(p, reduction, partials.parts, tokens, columns)
    threads, reach = reduction.threads, max(_reach(p), reduction.reach)
    constants = {"TILE": TILE, "TAPS": next(taps for taps in _FUSED_TAPS if taps >= width), "GATED": p.gated}
    kernel = Kernel("causal_backward", p.device, partials.tensors, arguments, threads, reach, **constants)
    return partials.summed(kernel)


def _wide_backward(p: CausalBackward, channels_last: bool) -> Launch:
    channels, width = p.weight.shape
    tokens, columns = (
        Tiles.of(spec, channels, p.dilation, TILE, channels_last) for spec in (p.input, p.initial_state)
    )
    taps = Tiles.of(p.weight._replace(shape=(1, channels, width)), channels, 1, TILE, channels_last)
    segments = Tiles.of(p.input, 1, p.dilation, _SEGMENT if channels_last else TILE)
    reduction = plan_reduction(taps.total, segments.total, channels if channels_last else 1)
    partials = Partials(p, reduction)
    reach = max(_reach(p), reduction.reach, max(tokens.total, columns.total) + reduction.threads)
    constants = {"TILE": TILE, "CHANNELS": 1, "GATED": p.gated}

    def kernel(grad_output: Spec, stored: Spec | None = None) -> Kernel:
        given = dataclasses.replace(p, grad_output=grad_output)
        backward = _backward_arguments(given, reduction, partials.parts, tokens, columns)
        stride = backward.grad_output.step * min(p.dilation, p.input.shape[2] - 1)
        arguments = WideArguments(backward, taps, segments, stride, reduction.threads, View.of(stored))
        tensors = {**partials.tensors, "grad_output": grad_output} | ({"partials": stored} if stored else {})
        threads = tokens.total if stored else reduction.threads
        return Kernel("causal_backward_wide", p.device, tensors, arguments, threads, reach, **constants)

    if not (p.activation or p.post_gate or p.grad_residual):
        return partials.summed(kernel(p.grad_output))
    grads = layout.dense(p.input.shape, torch.float32, channels_last)
    first, second = kernel(p.grad_output, grads), kernel(grads)

    def launch(grad_output: Tensor, *others: Tensor | None) -> None:
        stored = layout.allocate(grads, p.device)
        first(grad_output, *others[:-1], stored)
        second(stored, *others)

    return partials.summed(launch)


def _plan_backward(p: CausalBackward) -> Launch:
    plan = _fused_backward if p.weight.shape[1] <= _FUSED_TAPS[-1] else _wide_backward
    return plan(p, prefers_channels_last(p.input, p.grad_output))


FAMILIES = (
    Family("causal", (CAUSAL,), _plan_forward, unsupported_dtype),
    Family("causal", CAUSAL_BACKWARDS, _plan_backward, unsupported_dtype),
)
