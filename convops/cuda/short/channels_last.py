# mypy: ignore-errors
"""Short filters where channels are adjacent in memory.

Each row of the batch is cut into segments of `chunk` tokens, and a tile is (segments, channels). A
thread owns a vector of channels and walks down one segment with the filter and a rolling window in
registers, so it loads and widens each input once. It requests `depth` tokens at a time, which keeps
that many 128-bit loads in flight.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import decode, within
from convops.cuda.short import taps
from convops.cuda.short.taps import REPEATED, Lines


@dataclass(frozen=True)
class SegmentTile:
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
    pointer = at.pointer
    for i in tl.static_range(len(window)):
        tl.store(pointer, window[i], at.mask & (at.token + i < at.length))
        pointer += at.stride
    return Cursor(pointer, at.token + len(window), at.stride, at.length, at.mask)


@triton.jit
def _filter(tensors, lines, sizes, place, terms, slope, sums, FILTER: tl.constexpr, TILE: tl.constexpr):
    at_input = _cursor(tensors.input, lines.input, place, sizes.input_length, -FILTER.offset)
    at_output = _cursor(tensors.result, lines.result, place, sizes.length, 0)
    at_residual = _cursor(tensors.second, lines.second, place, sizes.length, 0)
    at_marks = _cursor(tensors.marks, lines.marks, place, sizes.length, 0)
    at_input, history, _present = _load(at_input, FILTER.span)
    for _step in range(0, sizes.chunk, TILE.depth):
        at_input, inputs, _new = _load(at_input, TILE.depth)
        at_residual, residuals, _new = _load(at_residual, TILE.depth)
        at_marks, marks, _new = _load(at_marks, TILE.depth)
        inputs = history + inputs
        at_output = _store(at_output, taps.outputs(inputs, residuals, marks, terms, slope, FILTER))
        history = inputs[TILE.depth :]
    return sums


@triton.jit
def _load_grads(at_grad, at_marks, COUNT: tl.constexpr, TILE: tl.constexpr):
    """The gradients of the next outputs, and their marks: without a cursor for those, whether they exist."""
    at_grad, grads, present = _load(at_grad, COUNT)
    at_marks, marks, _ = _load(at_marks, COUNT)
    grads = [tl.broadcast_to(grad, TILE.segments, TILE.channels) for grad in grads]
    return at_grad, at_marks, grads, taps.dead_unless(present, marks) if len(at_marks) > 0 else present


@triton.jit
def _gradients(tensors, lines, sizes, place, terms, slope, sums, FILTER: tl.constexpr, TILE: tl.constexpr):
    """Walks down the inputs. To recompute an activation, it reads them a span ahead."""
    at_input = _cursor(tensors.input, lines.input, place, sizes.input_length, -FILTER.lead)
    at_grad = _cursor(tensors.second, lines.second, place, sizes.length, FILTER.offset - FILTER.span)
    at_marks = _cursor(tensors.marks, lines.marks, place, sizes.length, FILTER.offset - FILTER.span)
    at_result = _cursor(tensors.result, lines.result, place, sizes.input_length, 0)
    at_input, inputs, _present = _load(at_input, 2 * FILTER.lead)
    at_grad, at_marks, grads, marks = _load_grads(at_grad, at_marks, FILTER.span, TILE)
    grads = taps.through_activation(grads, inputs, marks, terms, slope, FILTER)
    inputs = inputs[FILTER.lead :]
    # An activation leaves no registers to hide the loads with, so they go ahead to shared memory.
    for _step in tl.range(0, sizes.chunk, TILE.depth, num_stages=1 if FILTER.activation is None else 3):
        at_input, new_inputs, _new = _load(at_input, TILE.depth)
        at_grad, at_marks, new_grads, new_marks = _load_grads(at_grad, at_marks, TILE.depth, TILE)
        # Token by token, so that each register of the windows is free before its successor is computed.
        for i in tl.static_range(len(new_inputs)):
            inputs += (new_inputs[i],)
            marks += (new_marks[i],)
            grads += taps.through_activation((new_grads[i],), inputs, (new_marks[i],), terms, slope, FILTER)
            if tensors.result is not None:
                at_result = _store(at_result, taps.input_gradients(grads, marks, terms, FILTER))
            sums = taps.add_to_sums(sums, inputs[:1], grads, marks, FILTER)
            inputs, grads, marks = inputs[1:], grads[1:], marks[1:]
    return sums


@triton.jit
def short_channels_last(
    input,
    weight,
    bias,
    second,
    marks,
    result,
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
    COMPUTE: tl.constexpr = _gradients if GRADIENTS else _filter
    sizes, tensors = SegmentSizes(*decode(sizes, TILE.index)), Lines(input, second, marks, result)
    channel = tl.program_id(0).to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    in_channels = channel < sizes.channels
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    sums = taps.zero_sums(TILE.segments, TILE.channels, FILTER) if GRADIENTS else ()
    group, groups = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for first in range(group * TILE.segments, sizes.segments, groups * TILE.segments):
        segment = first + tl.arange(0, TILE.segments)[:, None]
        row, start = segment // sizes.per_row, segment % sizes.per_row * sizes.chunk
        place = Segments(row, start, segment < sizes.segments, channel, in_channels)
        sums = COMPUTE(tensors, lines, sizes, place, terms, slope, sums, FILTER, TILE)
    part = group.to(tl.int64) * sizes.channels + channel
    taps.store_sums(weight_parts, bias_parts, sums, part, in_channels, 0)
