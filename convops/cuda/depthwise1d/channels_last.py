# mypy: ignore-errors
"""Short filters where channels are adjacent in memory.

Each row of the batch is cut into segments of `chunk` tokens, and a tile is (segments, channels). A
thread owns a vector of channels and walks down one segment with the filter and a rolling window in
registers, so it loads and widens each input once. It requests `depth` tokens at a time, which keeps
that many 128-bit loads in flight.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from convops.cuda.depthwise1d import taps
from convops.cuda.scalars import revealed, within


@dataclass(frozen=True)
class Tile:
    segments: int
    channels: int
    depth: int
    vector: int  # divides the channels, and every stride of an operand that is not repeated
    repeated: tuple[bool, ...]  # for each tensor in `strides`, whether its channel stride is 0
    index: tl.dtype


@triton.jit
def _channels(sizes, TILE: tl.constexpr):
    (channels,) = revealed(sizes[:1], TILE.index, TILE.vector)
    channel = tl.program_id(0).to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    return channel, channel < channels


@triton.jit
def _place(first, channel, in_channels, sizes, TILE: tl.constexpr):
    """Where each segment of a tile starts, and whether it exists."""
    segments, per_row, chunk = revealed(sizes[3:], TILE.index)
    segment = first + tl.arange(0, TILE.segments)[:, None]
    return segment // per_row, segment % per_row * chunk, segment < segments, channel, in_channels


@triton.jit
def _cursor(tensor, strides, place, length, FIRST: tl.constexpr, WHICH: tl.constexpr, TILE: tl.constexpr):
    """A position in one tensor, FIRST tokens after the start of each segment. Accesses advance it."""
    row, start, exists, channel, in_channels = place
    REPEATED: tl.constexpr = TILE.repeated[WHICH]
    batch_stride, stride = revealed(strides[WHICH], tl.int64, 1 if REPEATED else TILE.vector)
    token, length = start + FIRST, tl.where(exists, length, 0)
    pointer = tensor + row * batch_stride + token * stride
    if REPEATED:
        return pointer, token, stride, length, exists
    else:
        return pointer + channel, token, stride, length, in_channels


@triton.jit
def _load(cursor, COUNT: tl.constexpr):
    """The next tokens, and whether each exists."""
    pointer, token, stride, length, mask = cursor
    window, present = (), ()
    for i in tl.static_range(COUNT):
        present += (within(token + i, length),)
        window += (taps.widened(tl.load(pointer, mask & present[i], 0)),)
        pointer += stride
    return (pointer, token + COUNT, stride, length, mask), window, present


@triton.jit
def _store(cursor, window):
    pointer, token, stride, length, mask = cursor
    for i in tl.static_range(len(window)):
        tl.store(pointer, window[i], mask & (token + i < length))
        pointer += stride
    return pointer, token + len(window), stride, length, mask


@triton.jit
def filter_channels_last(
    input,
    weight,
    bias,
    residual,
    marks,
    output,
    sizes,
    strides,
    filter_strides,
    slope,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    _, input_length, length, segments, _, chunk = revealed(sizes, TILE.index)
    channel, in_channels = _channels(sizes, TILE)
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    group, groups = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for first in range(group * TILE.segments, segments, groups * TILE.segments):
        place = _place(first, channel, in_channels, sizes, TILE)
        at_input = _cursor(input, strides, place, input_length, -FILTER.offset, 0, TILE)
        at_output = _cursor(output, strides, place, length, 0, 3, TILE)
        if residual is not None:
            at_residual = _cursor(residual, strides, place, length, 0, 1, TILE)
        if marks is not None:
            at_marks = _cursor(marks, strides, place, length, 0, 2, TILE)
        at_input, history, _present = _load(at_input, FILTER.span)
        for _step in range(0, chunk, TILE.depth):
            at_input, inputs, _new = _load(at_input, TILE.depth)
            residuals, token_marks = (), ()
            if residual is not None:
                at_residual, residuals, _new = _load(at_residual, TILE.depth)
            if marks is not None:
                at_marks, token_marks, _new = _load(at_marks, TILE.depth)
            inputs = history + inputs
            at_output = _store(at_output, taps.outputs(inputs, residuals, token_marks, terms, slope, FILTER))
            history = inputs[TILE.depth :]


@triton.jit
def _load_grads(at_grad, at_marks, COUNT: tl.constexpr, TILE: tl.constexpr):
    """The gradients of the next outputs, and their marks: without a cursor for those, whether they exist."""
    at_grad, loaded, token_marks = _load(at_grad, COUNT)
    if len(at_marks) > 0:
        at_marks, loaded_marks, _ = _load(at_marks, COUNT)
        token_marks = taps.dead_unless(token_marks, loaded_marks)
    grads = ()
    for i in tl.static_range(COUNT):
        grads += (tl.broadcast_to(loaded[i], TILE.segments, TILE.channels),)
    return at_grad, at_marks, grads, token_marks


@triton.jit
def gradients_channels_last(
    input,
    weight,
    bias,
    grad_output,
    marks,
    grad_input,
    weight_parts,
    bias_parts,
    sizes,
    strides,
    filter_strides,
    slope,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    """Walks down the inputs. To recompute an activation, it reads them a span ahead."""
    SPAN: tl.constexpr = FILTER.span
    LEAD: tl.constexpr = 0 if FILTER.activation is None else SPAN
    DEPTH: tl.constexpr = TILE.depth
    channels, input_length, length, segments, _, chunk = revealed(sizes, TILE.index)
    channel, in_channels = _channels(sizes, TILE)
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    sums = taps.zero_sums(TILE.segments, TILE.channels, FILTER)
    group, groups = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for first in range(group * TILE.segments, segments, groups * TILE.segments):
        place = _place(first, channel, in_channels, sizes, TILE)
        at_input = _cursor(input, strides, place, input_length, -LEAD, 0, TILE)
        at_grad, at_marks = _cursor(grad_output, strides, place, length, FILTER.offset - SPAN, 1, TILE), ()
        if marks is not None:
            at_marks = _cursor(marks, strides, place, length, FILTER.offset - SPAN, 2, TILE)
        if grad_input is not None:
            at_result = _cursor(grad_input, strides, place, input_length, 0, 3, TILE)
        at_input, inputs, _present = _load(at_input, 2 * LEAD)
        at_grad, at_marks, grads, token_marks = _load_grads(at_grad, at_marks, SPAN, TILE)
        grads = taps.through_activation(grads, inputs, token_marks, terms, slope, FILTER)
        inputs = inputs[LEAD:]
        # An activation leaves no registers to hide the loads with, so they go ahead to shared memory.
        for _step in tl.range(0, chunk, DEPTH, num_stages=1 if FILTER.activation is None else 3):
            at_input, new_inputs, _new = _load(at_input, DEPTH)
            at_grad, at_marks, new_grads, new_marks = _load_grads(at_grad, at_marks, DEPTH, TILE)
            # Token by token, so that each register of the windows is free before its successor is computed.
            for i in tl.static_range(DEPTH):
                inputs += (new_inputs[i],)
                token_marks += (new_marks[i],)
                grads += taps.through_activation(
                    (new_grads[i],), inputs, (new_marks[i],), terms, slope, FILTER
                )
                if grad_input is not None:
                    at_result = _store(at_result, taps.input_gradients(grads, token_marks, terms, FILTER))
                sums = taps.add_to_sums(sums, inputs[:1], grads, token_marks, FILTER, bias_parts is not None)
                inputs, grads, token_marks = inputs[1:], grads[1:], token_marks[1:]
    taps.store_sums(weight_parts, bias_parts, sums, group.to(tl.int64) * channels + channel, in_channels, 0)
