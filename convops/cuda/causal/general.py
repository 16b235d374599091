# mypy: ignore-errors
"""The causal convolution and its gradients, place by place, for any width and any strides.

A tile is (places, channels), and each tap is a load from the input or from the initial state. The
places are either all the tokens, or with ENDS `span` for each sequence. These kernels take the filters
that are too long for depthwise1d, and the forward one also adds the states to depthwise1d's results.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from convops.core.activations import DEFAULT_SLOPE
from convops.cuda.causal import sequences
from convops.cuda.depthwise1d.taps import zeros
from convops.cuda.epilogue import activate, activate_backward
from convops.cuda.scalars import offset_of, revealed

SLOPE = tl.constexpr(DEFAULT_SLOPE)


@dataclass(frozen=True)
class Tile:
    places: int
    channels: int
    index: tl.dtype


@triton.jit
def element(tensor, strides, row, channel, column):
    return tensor + (offset_of((row, column), (strides[0], strides[2])) + offset_of((channel,), strides[1:]))


@triton.jit
def _load_tap(weight, strides, channels, k):
    channel, in_channels = channels
    return tl.load(weight + offset_of((channel, k), strides), in_channels, 0.0).to(tl.float32)


@triton.jit
def tile_of_program(channel_count, TILE: tl.constexpr):
    """This program's block of places, their numbers, and its channels with their mask."""
    program, blocks = tl.program_id(0), tl.cdiv(channel_count, TILE.channels).to(tl.int32)
    block = (program // blocks).to(TILE.index)
    channel = (program % blocks).to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    return block, block * TILE.places + tl.arange(0, TILE.places)[:, None], (channel, channel < channel_count)


@triton.jit
def token_at(tensor, strides, place, channels, position, mask):
    row, _, start, _, _, _ = place
    channel, in_channels = channels
    return tl.load(element(tensor, strides, row, channel, start + position), mask & in_channels, 0.0).to(
        tl.float32
    )


@triton.jit
def column_at(state, strides, place, channels, column, mask):
    channel, in_channels = channels
    return tl.load(element(state, strides, place[1], channel, column), mask & in_channels, 0.0).to(tl.float32)


@triton.jit
def _input_at(input, state, strides, place, channels, position, mask, span):
    value = token_at(input, strides.input, place, channels, position, mask & (position >= 0))
    if state is not None:
        stored = column_at(
            state, strides.initial_state, place, channels, position + span, mask & (position < 0)
        )
        value = tl.where(position < 0, stored, value)
    return value


@triton.jit
def plus_final(grad, grad_final_state, strides, place, channels, position, span):
    """Add to the gradient of an input that of the column of the final state which copies it, if any does."""
    _, _, _, length, _, mask = place
    if grad_final_state is not None:
        column = position - (length - span)
        copied = mask & (column >= 0) & (column < span)
        grad += column_at(grad_final_state, strides.final_state, place, channels, column, copied)
    return grad


@triton.jit
def _place(cu_seqlens, index, extents, span, ENDS: tl.constexpr):
    if ENDS:
        return sequences.place_in_sequence(cu_seqlens, index, extents, span)
    else:
        return sequences.place_of_token(cu_seqlens, index, extents)


@triton.jit
def causal_by_place(
    input,
    weight,
    bias,
    initial_state,
    cu_seqlens,
    seq_idx,
    grad_output,
    output,
    final_state,
    sizes,
    strides,
    filter,
    ENDS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    """With ENDS, the places are a sequence's first outputs, and the columns of its final state.

    Given `grad_output`, it writes the gradients of the pre-activations in place of the outputs.
    """
    extents = revealed(sizes[1:], TILE.index)
    taps, dilation, span = revealed(filter, TILE.index)
    _, index, channels = tile_of_program(revealed(sizes, TILE.index)[0], TILE)
    place = _place(cu_seqlens, index, extents, span, ENDS)
    row, sequence, start, length, position, mask = place
    channel, in_channels = channels

    if final_state is not None:
        kept = _input_at(input, initial_state, strides, place, channels, length - span + position, mask, span)
        tl.store(
            element(final_state, strides.final_state, sequence, channel, position), kept, mask & in_channels
        )
    if output is not None:
        if ENDS:
            mask = sequences.owns_tokens(cu_seqlens, place, extents) & (position < length)
        z = zeros(TILE.places, TILE.channels)
        if bias is not None:
            z += tl.load(bias + offset_of((channel,), strides.filter[2:]), in_channels, 0.0)
        for back in tl.range(0, taps, loop_unroll_factor=2):  # in depthwise1d's order, for the same rounding
            source = position - back * dilation
            counts = sequences.tap_counts(seq_idx, strides.seq_idx, place, position, source)
            value = _input_at(input, initial_state, strides, place, channels, source, counts, span)
            z += value * _load_tap(weight, strides.filter, channels, taps - 1 - back)
        if grad_output is None:
            y = activate(z, ACTIVATION, SLOPE)
        else:
            y = token_at(grad_output, strides.grad_output, place, channels, position, mask)
            y = activate_backward(y, z, ACTIVATION, SLOPE)
        y = tl.where(sequences.tap_counts(seq_idx, strides.seq_idx, place, position, position), y, 0.0)
        tl.store(element(output, strides.result, row, channel, start + position), y, mask & in_channels)


@triton.jit
def causal_gradients_by_place(
    grad_output,
    grad_final_state,
    input,
    weight,
    initial_state,
    cu_seqlens,
    seq_idx,
    result,
    weight_parts,
    bias_parts,
    sizes,
    strides,
    filter,
    ENDS: tl.constexpr,
    TILE: tl.constexpr,
):
    """A place is a token, or with ENDS a column of the initial state, and `result` has their gradients.

    It gathers from the outputs whose windows hold it. `grad_output` is that of the pre-activations.
    """
    channel_count, first_part = revealed(sizes[:2], TILE.index)
    extents = revealed(sizes[2:], TILE.index)
    taps, dilation, span = revealed(filter, TILE.index)
    block, index, channels = tile_of_program(channel_count, TILE)
    place = _place(cu_seqlens, index, extents, span, ENDS)
    row, sequence, start, _, position, mask = place
    channel, in_channels = channels
    if ENDS:
        target = element(result, strides.grad_initial_state, sequence, channel, position)
        position -= span
    else:
        target = element(result, strides.result, row, channel, start + position)

    part = (first_part + block).to(tl.int64) * channel_count + channel
    value = _input_at(input, initial_state, strides, place, channels, position, mask, span)
    total = zeros(TILE.places, TILE.channels)
    grad = total
    for k in range(taps):
        output = position + span - k * dilation
        counts = sequences.tap_counts(seq_idx, strides.seq_idx, place, output, position)
        grad = token_at(grad_output, strides.grad_output, place, channels, output, counts)
        total += grad * _load_tap(weight, strides.filter, channels, k)
        products = tl.where(counts, grad * value, 0.0)
        tl.store(weight_parts + part * taps + k, tl.sum(products, 0, keep_dims=True), in_channels)
    if bias_parts is not None:  # the last tap took the place's own output
        tl.store(bias_parts + part, tl.sum(grad, 0, keep_dims=True), in_channels)
    tl.store(
        target,
        plus_final(total, grad_final_state, strides, place, channels, position, span),
        mask & in_channels,
    )
