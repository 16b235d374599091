# mypy: ignore-errors
"""The causal convolution and its gradients, place by place, for any width and any strides.

A tile is (places, channels), and each tap is a load from the input or from the initial state. The
places are either all the tokens, or with SEAMS only those near the ends of each sequence. So these
kernels both take the filters that are too long for depthwise1d, and add the states to its results.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from convops.activations import DEFAULT_SLOPE
from convops.cuda.causal import sequences
from convops.cuda.depthwise1d.taps import offset_of, revealed
from convops.cuda.epilogue import activate, activation_gradient

_SLOPE = tl.constexpr(DEFAULT_SLOPE)


@dataclass(frozen=True)
class Tile:
    places: int
    channels: int
    index: tl.dtype


@triton.jit
def _element(tensor, strides, row, channel, column):
    return tensor + (offset_of((row, column), (strides[0], strides[2])) + offset_of((channel,), strides[1:]))


@triton.jit
def _load_tap(weight, strides, channels, k):
    channel, in_channels = channels
    return tl.load(weight + offset_of((channel, k), strides), in_channels, 0.0).to(tl.float32)


@triton.jit
def _load_bias(bias, strides, channels):
    channel, in_channels = channels
    if bias is None:
        return tl.zeros(channel.shape, tl.float32)
    else:
        return tl.load(bias + offset_of((channel,), strides[2:]), in_channels, 0.0).to(tl.float32)


@triton.jit
def _tile(channel_count, TILE: tl.constexpr):
    """This program's block of places, their numbers, and its channels with their mask."""
    program, blocks = tl.program_id(0), tl.cdiv(channel_count, TILE.channels).to(tl.int32)
    block = (program // blocks).to(TILE.index)
    channel = (program % blocks).to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    return block, block * TILE.places + tl.arange(0, TILE.places)[:, None], (channel, channel < channel_count)


@triton.jit
def _input_at(input, state, strides, place, channels, position, mask, span):
    row, sequence, start, _, _, _ = place
    channel, in_channels = channels
    pointer = _element(input, strides.input, row, channel, start + position)
    value = tl.load(pointer, mask & (position >= 0) & in_channels, 0.0).to(tl.float32)
    if state is not None:
        pointer = _element(state, strides.initial_state, sequence, channel, position + span)
        stored = tl.load(pointer, mask & (position < 0) & in_channels, 0.0).to(tl.float32)
        value = tl.where(position < 0, stored, value)
    return value


@triton.jit
def _pre_activation(operands, strides, place, channels, output, filter, TILE: tl.constexpr):
    input, weight, bias, state, seq_idx = operands
    taps, dilation, span = filter
    z = tl.broadcast_to(_load_bias(bias, strides.filter, channels), (TILE.places, TILE.channels))
    for back in tl.range(0, taps, loop_unroll_factor=2):  # in depthwise1d's order, for the same rounding
        source = output - back * dilation
        counts = sequences.tap_counts(seq_idx, strides.seq_idx, place, output, source)
        value = _input_at(input, state, strides, place, channels, source, counts, span)
        z += value * _load_tap(weight, strides.filter, channels, taps - 1 - back)
    return z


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
    filter,
    strides,
    SEAMS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    """With SEAMS, a sequence has `span` places: its first outputs, and the columns of its final state.

    Given `grad_output`, it writes the gradients of the pre-activations in place of the outputs.
    """
    extents, filter = revealed(sizes[1:], TILE.index), revealed(filter, TILE.index)
    _, index, channels = _tile(revealed(sizes, TILE.index)[0], TILE)
    span = filter[2]
    if SEAMS:
        place = sequences.place_in_sequence(cu_seqlens, index, extents, span)
    else:
        place = sequences.place_of_token(cu_seqlens, index, extents)
    row, sequence, start, length, position, mask = place
    channel, in_channels = channels

    if final_state is not None:
        kept = _input_at(input, initial_state, strides, place, channels, length - span + position, mask, span)
        tl.store(
            _element(final_state, strides.final_state, sequence, channel, position), kept, mask & in_channels
        )
    if output is not None:
        if SEAMS:
            mask = sequences.owns(cu_seqlens, place, extents)
        operands = (input, weight, bias, initial_state, seq_idx)
        z = _pre_activation(operands, strides, place, channels, position, filter, TILE)
        if grad_output is None:
            y = activate(z, ACTIVATION, _SLOPE)
        else:
            pointer = _element(grad_output, strides.grad_output, row, channel, start + position)
            y = tl.load(pointer, mask & in_channels, 0.0) * activation_gradient(z, ACTIVATION, _SLOPE)
        y = tl.where(sequences.tap_counts(seq_idx, strides.seq_idx, place, position, position), y, 0.0)
        tl.store(_element(output, strides.result, row, channel, start + position), y, mask & in_channels)


@triton.jit
def _seam(cu_seqlens, index, extents, slots, span):
    """A sequence's initial state, its first `span` tokens and its last `span`, as far as `slots` go."""
    row, sequence, start, length, slot, mask = sequences.place_in_sequence(cu_seqlens, index, extents, slots)
    in_tail = slot >= 2 * span
    position = slot - span + tl.where(in_tail, length - 2 * span, 0)
    return (
        row,
        sequence,
        start,
        length,
        position,
        mask & tl.where(in_tail, position >= span, position < length),
    )


@triton.jit
def causal_gradients_by_place(
    grad_output,
    grad_final_state,
    input,
    weight,
    bias,
    initial_state,
    cu_seqlens,
    seq_idx,
    grad_input,
    grad_initial_state,
    weight_parts,
    bias_parts,
    sizes,
    filter,
    strides,
    SEAMS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    """A place is an input, and gathers from the outputs whose windows hold it.

    With SEAMS, the partial sums count only the first `span` outputs of a sequence, which see its state.
    An activation is recomputed for every tap, so a long filter should have it applied beforehand.
    """
    channel_count, slots, first_part = revealed(sizes[:3], TILE.index)
    extents, filter = revealed(sizes[3:], TILE.index), revealed(filter, TILE.index)
    taps, dilation, span = filter
    block, index, channels = _tile(channel_count, TILE)
    if SEAMS:
        place = _seam(cu_seqlens, index, extents, slots, span)
    else:
        place = sequences.place_of_token(cu_seqlens, index, extents)
    row, sequence, start, length, position, mask = place
    channel, in_channels = channels
    part = (first_part + block).to(tl.int64) * channel_count + channel

    value = _input_at(input, initial_state, strides, place, channels, position, mask, span)
    total = tl.zeros((TILE.places, TILE.channels), tl.float32)
    for k in range(taps):
        output = position + span - k * dilation
        counts = sequences.tap_counts(seq_idx, strides.seq_idx, place, output, position)
        pointer = _element(grad_output, strides.grad_output, row, channel, start + output)
        grad = tl.load(pointer, counts & in_channels, 0.0).to(tl.float32)
        if ACTIVATION is not None:
            operands = (input, weight, bias, initial_state, seq_idx)
            z = _pre_activation(operands, strides, place, channels, output, filter, TILE)
            grad *= activation_gradient(z, ACTIVATION, _SLOPE)
        total += tl.where(counts, grad * _load_tap(weight, strides.filter, channels, k), 0.0)
        if SEAMS:
            counts &= output < span
        if weight_parts is not None:
            products = tl.where(counts, grad * value, 0.0)
            tl.store(weight_parts + part * taps + k, tl.sum(products, 0, keep_dims=True), in_channels)
        if bias_parts is not None:  # noqa: SIM102 (Triton settles this test as it compiles, and not the next)
            if k == taps - 1:
                tl.store(
                    bias_parts + part, tl.sum(tl.where(counts, grad, 0.0), 0, keep_dims=True), in_channels
                )

    if grad_final_state is not None:
        column = position - (length - span)
        pointer = _element(grad_final_state, strides.final_state, sequence, channel, column)
        total += tl.load(pointer, mask & (column >= 0) & in_channels, 0.0)
    if grad_initial_state is not None:
        pointer = _element(grad_initial_state, strides.grad_initial_state, sequence, channel, position + span)
        tl.store(pointer, total, mask & (position < 0) & in_channels)
    if grad_input is not None:
        if SEAMS:
            mask = sequences.owns(cu_seqlens, place, extents)
        tl.store(
            _element(grad_input, strides.result, row, channel, start + position), total, mask & in_channels
        )
