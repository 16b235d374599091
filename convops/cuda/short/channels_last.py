# mypy: ignore-errors
"""Short filters where channels are adjacent in memory.

Each row of the batch is cut into segments of `chunk` tokens, and a tile is (segments, channels). A
thread owns a vector of channels and walks down one segment with the filter and a rolling window in
registers, so it loads and widens each input once. It requests `depth` tokens at a time, which keeps
that many 128-bit loads in flight.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import decode, within
from convops.cuda.short import taps
from convops.cuda.short.taps import REPEATED, GateGradients, Lines


@dataclass(frozen=True)
class SegmentTile:
    along_tokens: ClassVar[bool] = False

    segments: int
    channels: int
    depth: int
    index: tl.dtype


class SegmentSizes(NamedTuple):
    channels: int
    input_length: int
    length: int
    segments: int
    per_row: int  # segments
    chunk: int


class Segments(NamedTuple):
    """Where each segment of a tile starts."""

    row: tl.tensor
    start: tl.tensor
    exists: tl.tensor
    channel: tl.tensor
    in_channels: tl.tensor


class Cursor(NamedTuple):
    """A token of each segment in one tensor. Accesses advance it. An absent tensor has an empty tuple."""

    pointer: tl.tensor
    token: tl.tensor
    stride: tl.tensor
    length: tl.tensor
    mask: tl.tensor


@triton.jit
def _cursor(tensor, line, place, length, FIRST: tl.constexpr):
    """FIRST tokens after the start of each segment."""
    if tensor is None:
        return ()
    else:
        batch_stride, stride = decode(line.strides, tl.int64)
        token, length = place.start + FIRST, tl.where(place.exists, length, 0)
        pointer = tensor + place.row * batch_stride + token * stride
        if line.access == REPEATED:
            return Cursor(pointer, token, stride, length, place.exists)
        else:
            return Cursor(pointer + place.channel, token, stride, length, place.in_channels)


@triton.jit
def _load(at, COUNT: tl.constexpr):
    """The next tokens, and whether each exists."""
    window, present = (), ()
    if len(at) > 0:
        pointer = at.pointer
        for i in tl.static_range(COUNT):
            present += (within(at.token + i, at.length),)
            window += (taps.widened(tl.load(pointer, at.mask & present[i], 0)),)
            pointer += at.stride
        at = Cursor(pointer, at.token + COUNT, at.stride, at.length, at.mask)
    return at, window, present


@triton.jit
def _store(at, window):
    if len(at) > 0:
        pointer = at.pointer
        for i in tl.static_range(len(window)):
            tl.store(pointer, window[i], at.mask & (at.token + i < at.length))
            pointer += at.stride
        at = Cursor(pointer, at.token + len(window), at.stride, at.length, at.mask)
    return at


@triton.jit
def _load_gated(tensors, at_input, at_gate, COUNT: tl.constexpr):
    """The next inputs, their gates, and what the filter sees of them."""
    at_input, inputs, _ = _load(at_input, COUNT)
    at_gate, gates, _ = _load(at_gate, COUNT)
    return at_input, at_gate, inputs, gates, taps.gated(inputs, gates, tensors.input, tensors.pre_gate)


@triton.jit
def _filter(tensors, lines, sizes, place, terms, slope, FILTER: tl.constexpr, TILE: tl.constexpr):
    at_input = _cursor(tensors.input, lines.input, place, sizes.input_length, -FILTER.offset)
    at_pre = _cursor(tensors.pre_gate, lines.pre_gate, place, sizes.input_length, -FILTER.offset)
    at_output = _cursor(tensors.result, lines.result, place, sizes.length, 0)
    at_post = _cursor(tensors.post_gate, lines.post_gate, place, sizes.length, 0)
    at_residual = _cursor(tensors.second, lines.second, place, sizes.length, 0)
    at_marks = _cursor(tensors.marks, lines.marks, place, sizes.length, 0)
    at_input, at_pre, _x, _g, history = _load_gated(tensors, at_input, at_pre, FILTER.span)
    for _step in range(0, sizes.chunk, TILE.depth):
        at_input, at_pre, _inputs, _gates, gated = _load_gated(tensors, at_input, at_pre, TILE.depth)
        at_post, post_gates, _new = _load(at_post, TILE.depth)
        at_residual, residuals, _new = _load(at_residual, TILE.depth)
        at_marks, marks, _new = _load(at_marks, TILE.depth)
        gated = history + gated
        at_output = _store(at_output, taps.outputs(gated, post_gates, residuals, marks, terms, slope, FILTER))
        history = gated[TILE.depth :]


@triton.jit
def filter_stretch(tensors, lines, sizes, filter, stretch, FILTER: tl.constexpr, TILE: tl.constexpr):
    """The outputs of a `sequences.Stretch`, which the segments share evenly."""
    weight, bias, filter_strides = filter
    channels = SegmentSizes(*decode(sizes, TILE.index)).channels
    first, last = stretch.first.to(TILE.index), stretch.last.to(TILE.index)
    channel = stretch.block.to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    terms = taps.load_filter(weight, bias, filter_strides, channel, channel < channels, FILTER)
    chunk = tl.cdiv(last - first, TILE.segments * TILE.depth) * TILE.depth
    start = first + tl.arange(0, TILE.segments)[:, None] * chunk
    place = Segments(stretch.row, start, start < last, channel, channel < channels)
    _filter(
        tensors,
        lines,
        SegmentSizes(channels, last, last, 0, 0, chunk),
        place,
        terms,
        taps.SLOPE,
        FILTER,
        TILE,
    )


@triton.jit
def _load_grads(at_grad, at_marks, COUNT: tl.constexpr, TILE: tl.constexpr):
    """The gradients of the next outputs, and their marks: without a cursor for those, whether they exist."""
    at_grad, grads, present = _load(at_grad, COUNT)
    at_marks, marks, _ = _load(at_marks, COUNT)
    grads = [tl.broadcast_to(grad, TILE.segments, TILE.channels) for grad in grads]
    return at_grad, at_marks, grads, taps.dead_unless(present, marks) if len(at_marks) > 0 else present


@triton.jit
def _back_from_outputs(at, grads, post_gates, gated, marks, terms, slope, FILTER: tl.constexpr):
    """The gradients of some pre-activations. Those of the post gates and the residuals go to two cursors."""
    at_post = _store(at[0], taps.post_gate_gradients(grads, gated, marks, terms, slope, FILTER))
    at_residual = _store(at[1], taps.unless_dead(grads, marks, FILTER))
    grads = taps.through_activation(grads, post_gates, gated, marks, terms, slope, FILTER)
    return (at_post, at_residual), grads


@triton.jit
def _gradients(
    tensors, others, lines, sizes, place, terms, slope, sums, FILTER: tl.constexpr, TILE: tl.constexpr
):
    """Walks down the inputs, with the outputs a span ahead. To recompute those, it reads the inputs ahead."""
    FIRST: tl.constexpr = FILTER.offset - FILTER.span
    LEAD: tl.constexpr = FILTER.lead
    at_input = _cursor(tensors.input, lines.input, place, sizes.input_length, -LEAD)
    at_pre = _cursor(tensors.pre_gate, lines.pre_gate, place, sizes.input_length, -LEAD)
    at_grad = _cursor(tensors.second, lines.second, place, sizes.length, FIRST)
    at_post = _cursor(tensors.post_gate, lines.post_gate, place, sizes.length, FIRST)
    at_marks = _cursor(tensors.marks, lines.marks, place, sizes.length, FIRST)
    to_input = _cursor(tensors.result, lines.result, place, sizes.input_length, 0)
    to_pre = _cursor(others.pre_gate, lines.result, place, sizes.input_length, 0)
    end = tl.minimum(place.start + sizes.chunk, sizes.length)  # later outputs are the next segment's
    to_post = _cursor(others.post_gate, lines.result, place, end, 0)
    to_outputs = (to_post, _cursor(others.residual, lines.result, place, end, 0))

    at_input, at_pre, inputs, pre_gates, gated = _load_gated(tensors, at_input, at_pre, 2 * LEAD)
    at_grad, at_marks, grads, marks = _load_grads(at_grad, at_marks, FILTER.span, TILE)
    at_post, first_gates, _present = _load(at_post, FILTER.span)
    to_outputs, grads = _back_from_outputs(to_outputs, grads, first_gates, gated, marks, terms, slope, FILTER)
    inputs, pre_gates, gated = inputs[LEAD:], pre_gates[LEAD:], gated[LEAD:]
    # Recomputing leaves no registers to hide the loads with, so they go ahead to shared memory.
    STAGES: tl.constexpr = 1 if FILTER.activation is None and not FILTER.post_gate else 3
    for _step in tl.range(0, sizes.chunk, TILE.depth, num_stages=STAGES):
        at_input, at_pre, new_inputs, new_gates, new_gated = _load_gated(
            tensors, at_input, at_pre, TILE.depth
        )
        at_grad, at_marks, new_grads, new_marks = _load_grads(at_grad, at_marks, TILE.depth, TILE)
        at_post, post_gates, _new = _load(at_post, TILE.depth)
        inputs, pre_gates = inputs + new_inputs, pre_gates + new_gates
        # Token by token, so that each register of the windows is free before its successor is computed.
        for i in tl.static_range(len(new_gated)):
            gated, marks = gated + new_gated[i : i + 1], marks + new_marks[i : i + 1]
            to_outputs, grad = _back_from_outputs(
                to_outputs,
                (new_grads[i],),
                post_gates[i : i + 1],
                gated,
                (new_marks[i],),
                terms,
                slope,
                FILTER,
            )
            grads += grad
            if tensors.result is not None:
                of_gated = taps.input_gradients(grads, marks, terms, FILTER)
                of_input, of_gate = taps.through_pre_gate(of_gated, inputs, pre_gates, marks, FILTER)
                to_input, to_pre = _store(to_input, of_input), _store(to_pre, of_gate)
            sums = taps.add_to_sums(sums, gated[:1], grads, marks, FILTER)
            inputs, pre_gates, gated, grads, marks = (
                inputs[1:],
                pre_gates[1:],
                gated[1:],
                grads[1:],
                marks[1:],
            )
    return sums


@triton.jit
def short_channels_last(
    input,
    weight,
    bias,
    second,
    marks,
    pre_gate,
    post_gate,
    result,
    grad_pre_gate,
    grad_post_gate,
    grad_residual,
    weight_parts,
    bias_parts,
    sizes,
    lines,
    filter_strides,
    slope,
    GRADIENTS: tl.constexpr,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    sizes = SegmentSizes(*decode(sizes, TILE.index))
    tensors = Lines(input, second, marks, result, pre_gate, post_gate)
    others = GateGradients(grad_pre_gate, grad_post_gate, grad_residual)
    channel = tl.program_id(0).to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    in_channels = channel < sizes.channels
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    sums = taps.zero_sums(TILE.segments, TILE.channels, FILTER) if GRADIENTS else ()
    group, groups = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for first in range(group * TILE.segments, sizes.segments, groups * TILE.segments):
        segment = first + tl.arange(0, TILE.segments)[:, None]
        row, start = segment // sizes.per_row, segment % sizes.per_row * sizes.chunk
        place = Segments(row, start, segment < sizes.segments, channel, in_channels)
        if GRADIENTS:
            sums = _gradients(tensors, others, lines, sizes, place, terms, slope, sums, FILTER, TILE)
        else:
            _filter(tensors, lines, sizes, place, terms, slope, FILTER, TILE)
    part = group.to(tl.int64) * sizes.channels + channel
    taps.store_sums(weight_parts, bias_parts, sums, part, in_channels, 0)
