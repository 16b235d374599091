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


@dataclass(frozen=True)
class Tile:
    segments: int
    channels: int
    depth: int
    vector: int  # divides the channels, and every stride of an operand that is not repeated
    repeated: tuple[bool, ...]  # for each tensor in `strides`, whether its channel stride is 0
    index: tl.dtype


@triton.jit
def _place(sizes, TILE: tl.constexpr):
    """This program's channels, and their mask."""
    (channels,) = taps.revealed(sizes[:1], TILE.index, TILE.vector)
    channel = tl.program_id(0).to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    return channel, channel < channels


@triton.jit
def _line(tensor, strides, place, length, TILE: tl.constexpr, WHICH: tl.constexpr):
    """What `_load` and `_store` need to reach the tokens of one tensor."""
    row, channel, active, in_channels = place
    batch_stride, token_stride = taps.revealed(
        strides[WHICH], tl.int64, 1 if TILE.repeated[WHICH] else TILE.vector
    )
    if TILE.repeated[WHICH]:
        return tensor + row * batch_stride, token_stride, length, active
    else:
        return tensor + row * batch_stride + channel, token_stride, length, active & in_channels


@triton.jit
def _load(line, first, COUNT: tl.constexpr):
    pointer, stride, length, mask = line
    pointer += first * stride
    window = ()
    for i in tl.static_range(COUNT):
        value = tl.load(pointer, mask & taps.within(first + i, length), 0)
        window += (value.to(tl.float32) if value.dtype.is_floating() else value,)
        pointer += stride
    return window


@triton.jit
def _store(line, first, window):
    pointer, stride, length, mask = line
    pointer += first * stride
    for i in tl.static_range(len(window)):
        tl.store(pointer, window[i], mask & (first + i < length))
        pointer += stride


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
    input_length, length, segments, per_row, chunk = taps.revealed(sizes[1:], TILE.index)
    channel, in_channels = _place(sizes, TILE)
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    group, groups = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for first in range(group * TILE.segments, segments, groups * TILE.segments):
        segment = first + tl.arange(0, TILE.segments)[:, None]
        start = segment % per_row * chunk
        place = (segment // per_row, channel, segment < segments, in_channels)
        source = _line(input, strides, place, input_length, TILE, 0)
        history = _load(source, start - FILTER.offset, FILTER.span)
        for step in range(0, chunk, TILE.depth):
            token = start + step
            inputs = history + _load(source, token + (FILTER.span - FILTER.offset), TILE.depth)
            residuals, token_marks = (), ()
            if residual is not None:
                residuals = _load(_line(residual, strides, place, length, TILE, 1), token, TILE.depth)
            if marks is not None:
                token_marks = _load(_line(marks, strides, place, length, TILE, 2), token, TILE.depth)
            results = taps.outputs(inputs, residuals, token_marks, terms, slope, FILTER)
            _store(_line(output, strides, place, length, TILE, 3), token, results)
            history = inputs[TILE.depth :]


@triton.jit
def _load_grads(grad_output, marks, strides, place, length, first, COUNT: tl.constexpr, TILE: tl.constexpr):
    """The gradients of some outputs, and their marks. An output that does not exist is dead."""
    loaded, grads = _load(_line(grad_output, strides, place, length, TILE, 1), first, COUNT), ()
    for i in tl.static_range(COUNT):
        grads += (tl.broadcast_to(loaded[i], (TILE.segments, TILE.channels)),)
    if marks is None:
        token_marks = ()
        for i in tl.static_range(COUNT):
            token_marks += (place[2] & taps.within(first + i, length),)
    else:
        token_marks = _load(_line(marks, strides, place, length, TILE, 2), first, COUNT)
    return grads, token_marks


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
    """Walks down the inputs. The window of gradients trails them, and for an activation one of inputs leads."""
    SPAN: tl.constexpr = FILTER.span
    LEAD: tl.constexpr = 0 if FILTER.activation is None else SPAN
    channels, input_length, length, segments, per_row, chunk = taps.revealed(sizes, TILE.index)
    channel, in_channels = _place(sizes, TILE)
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    sums = taps.zero_sums((TILE.segments, TILE.channels), FILTER)
    group, groups = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for first in range(group * TILE.segments, segments, groups * TILE.segments):
        segment = first + tl.arange(0, TILE.segments)[:, None]
        start = segment % per_row * chunk
        place = (segment // per_row, channel, segment < segments, in_channels)
        source = _line(input, strides, place, input_length, TILE, 0)
        around = _load(source, start - LEAD, 2 * LEAD)
        old_grads, old_marks = _load_grads(
            grad_output, marks, strides, place, length, start + (FILTER.offset - SPAN), SPAN, TILE
        )
        if FILTER.activation is not None:
            old_grads = taps.through_activation(old_grads, around, old_marks, terms, slope, FILTER)
        ahead = around[LEAD:]
        for step in range(0, chunk, TILE.depth):
            token = start + step
            inputs = ahead + _load(source, token + LEAD, TILE.depth)
            grads, token_marks = _load_grads(
                grad_output, marks, strides, place, length, token + FILTER.offset, TILE.depth, TILE
            )
            if FILTER.activation is not None:
                grads = taps.through_activation(grads, inputs, token_marks, terms, slope, FILTER)
            grads, token_marks = old_grads + grads, old_marks + token_marks
            if grad_input is not None:
                results = taps.input_gradients(grads, token_marks, terms, FILTER)
                _store(_line(grad_input, strides, place, input_length, TILE, 3), token, results)
            sums = taps.add_to_sums(
                sums, inputs[: TILE.depth], grads, token_marks, FILTER, bias_parts is not None
            )
            ahead, old_grads, old_marks = inputs[TILE.depth :], grads[TILE.depth :], token_marks[TILE.depth :]
    taps.store_sums(weight_parts, bias_parts, sums, group.to(tl.int64) * channels + channel, in_channels, 0)
