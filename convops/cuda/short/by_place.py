# mypy: ignore-errors
"""The causal convolution and its gradients, place by place, for any width and any strides.

A tile is (places, channels), and each tap is a load from the input or from the initial state. The
places are either all the tokens, or with ENDS `span` for each sequence. These kernels take the filters
that are too long for the bulk, and the forward one also adds the states to the bulk's results.
"""

import triton
import triton.language as tl

from convops.cuda.epilogue import activate, activate_backward
from convops.cuda.indexing import decode
from convops.cuda.short import sequences, taps
from convops.cuda.short.sequences import Extents
from convops.cuda.short.taps import SLOPE, zeros

CLEARED = tl.constexpr(64)  # tokens at a time past the end of `cu_seqlens`: a cache line of each channel


@triton.jit
def _element(tensor, strides, row, channel, column):
    row_stride, channel_stride, column_stride = decode(strides, channel.dtype)
    return tensor + (row * row_stride + column * column_stride + channel * channel_stride)


@triton.jit
def token(tensor, strides, place, position):
    return _element(tensor, strides, place.row, place.channel, place.start + position)


@triton.jit
def column(state, strides, place, index):
    return _element(state, strides, place.sequence, place.channel, index)


@triton.jit
def read(pointer, place, mask):
    return tl.load(pointer, mask & place.in_channels, 0.0).to(tl.float32)


@triton.jit
def read_token(tensor, strides, place, position, mask):
    """As a window of one token, or of none if the tensor is absent."""
    window = ()
    if tensor is not None:
        window = (read(token(tensor, strides, place, position), place, mask),)
    return window


@triton.jit
def write_token(tensor, strides, place, position, value, mask):
    tl.store(token(tensor, strides, place, position), value, mask & place.in_channels)


@triton.jit
def _tap(weight, strides, place, k):
    return read(weight + (place.channel * strides.channel + k * strides.tap), place, True)


@triton.jit
def _input_at(input, pre_gate, state, strides, place, position, mask, span):
    """What the filter sees at a position: a gated input, or a column of the state."""
    inputs = read_token(input, strides.input, place, position, mask & (position >= 0))
    gates = read_token(pre_gate, strides.pre_gate, place, position, mask & (position >= 0))
    (value,) = taps.gated(inputs, gates, input, pre_gate)
    if state is not None:
        stored = column(state, strides.initial_state, place, position + span)
        value = tl.where(position < 0, read(stored, place, mask & (position < 0)), value)
    return value


@triton.jit
def plus_final(grad, grad_final_state, strides, place, position, span):
    """Add to the gradient of an input that of the column of the final state which copies it, if any does."""
    if grad_final_state is not None:
        index = position - (place.length - span)
        copied = place.mask & (index >= 0) & (index < span)
        grad += read(column(grad_final_state, strides.grad_final_state, place, index), place, copied)
    return grad


@triton.jit
def part_and_channels(extents, TILE: tl.constexpr):
    program, blocks = tl.program_id(0), tl.cdiv(extents.channels, TILE.channels).to(tl.int32)
    channel = (program % blocks).to(TILE.index) * TILE.channels + tl.arange(0, TILE.channels)[None, :]
    return (program // blocks).to(TILE.index), channel


@triton.jit
def _place(cu_seqlens, block, channel, extents, ENDS: tl.constexpr, TILE: tl.constexpr):
    index = block * TILE.places + tl.arange(0, TILE.places)[:, None]
    if ENDS:
        return sequences.place_in_sequence(cu_seqlens, index, channel, extents, tl.maximum(extents.span, 1))
    else:
        return sequences.place_of_token(cu_seqlens, index, channel, extents)


@triton.jit
def causal_by_place(
    input,
    weight,
    bias,
    initial_state,
    cu_seqlens,
    seq_idx,
    pre_gate,
    post_gate,
    residual,
    grad_output,
    output,
    final_state,
    grad_post_gate,
    grad_residual,
    extents,
    strides,
    filter_strides,
    ENDS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    """With ENDS, the places are a sequence's first outputs, and the columns of its final state.

    Given `grad_output`, it writes the pre-activations' gradients in place of the outputs, and the last two.
    """
    extents = Extents(*decode(extents, TILE.index))
    block, channel = part_and_channels(extents, TILE)
    place = _place(cu_seqlens, block, channel, extents, ENDS, TILE)
    position, mask, span = place.position, place.mask, extents.span

    if final_state is not None:
        source = place.length - span + position
        kept = _input_at(input, pre_gate, initial_state, strides, place, source, mask, span)
        tl.store(column(final_state, strides.final_state, place, position), kept, mask & place.in_channels)
    if output is not None:
        if ENDS:
            mask &= position < place.length
        z = zeros(TILE.places, TILE.channels)
        if bias is not None:
            z += read(bias + channel * filter_strides.bias, place, True)
        for back in tl.range(0, extents.taps, loop_unroll_factor=2):  # in the bulk's order, to round alike
            source = position - back * extents.dilation
            counts = sequences.tap_counts(seq_idx, strides, place, position, source)
            value = _input_at(input, pre_gate, initial_state, strides, place, source, counts, span)
            z += value * _tap(weight, filter_strides, place, extents.taps - 1 - back)
        alive = sequences.tap_counts(seq_idx, strides, place, position, position)
        gates = read_token(post_gate, strides.post_gate, place, position, mask)
        if grad_output is None:
            residuals = read_token(residual, strides.residual, place, position, mask)
            y = taps.after_activation(activate(z, ACTIVATION, SLOPE), gates, residuals)
        else:
            (grad,) = read_token(grad_output, strides.grad_output, place, position, mask)
            y = activate_backward(grad if post_gate is None else grad * gates[0], z, ACTIVATION, SLOPE)
            if grad_post_gate is not None:
                of_gate = tl.where(alive, grad * activate(z, ACTIVATION, SLOPE), 0.0)
                write_token(grad_post_gate, strides.grad_post_gate, place, position, of_gate, mask)
            if grad_residual is not None:
                write_token(
                    grad_residual, strides.grad_residual, place, position, tl.where(alive, grad, 0.0), mask
                )
        write_token(output, strides.output, place, position, tl.where(alive, y, 0.0), mask)

        if ENDS and cu_seqlens is not None:  # the bulk has filtered what lies past its end too
            end = sequences.packed_length(cu_seqlens, extents)
            for first in range(end + block * CLEARED, extents.length, extents.parts * CLEARED):
                unused = first + tl.arange(0, CLEARED)[:, None]
                pointer = _element(output, strides.output, 0, channel, unused)
                tl.store(pointer, 0.0, (unused < extents.length) & place.in_channels)


@triton.jit
def _add_to_part(pointer, terms, mask, round):
    total = tl.sum(terms, 0, keep_dims=True)
    if round > 0:
        total += tl.load(pointer, mask, 0.0)
        tl.debug_barrier()
    tl.store(pointer, total, mask)


@triton.jit
def causal_gradients_by_place(
    grad_output,
    grad_final_state,
    input,
    weight,
    initial_state,
    cu_seqlens,
    seq_idx,
    pre_gate,
    grad_input,
    grad_initial_state,
    grad_pre_gate,
    weight_parts,
    bias_parts,
    rounds,
    extents,
    strides,
    filter_strides,
    ENDS: tl.constexpr,
    TILE: tl.constexpr,
):
    """The gradients of the tokens, or with ENDS of the initial state. A program takes `rounds` blocks.

    A place gathers from the outputs whose windows hold it. `grad_output` is that of the pre-activations.
    """
    extents = Extents(*decode(extents, TILE.index))
    part, channel = part_and_channels(extents, TILE)
    sums, span = (extents.first_part + part).to(tl.int64) * extents.channels + channel, extents.span
    for round in range(rounds):
        place = _place(cu_seqlens, part * rounds + round, channel, extents, ENDS, TILE)
        if ENDS:
            position = place.position - span
            target = column(grad_initial_state, strides.grad_initial_state, place, place.position)
        else:
            position, target = place.position, token(grad_input, strides.grad_input, place, place.position)
        value = _input_at(input, pre_gate, initial_state, strides, place, position, place.mask, span)
        total = zeros(TILE.places, TILE.channels)
        grad = total
        for k in range(extents.taps):
            output = position + span - k * extents.dilation
            counts = sequences.tap_counts(seq_idx, strides, place, output, position)
            grad = read(token(grad_output, strides.grad_output, place, output), place, counts)
            total += grad * _tap(weight, filter_strides, place, k)
            products = tl.where(counts, grad * value, 0.0)
            _add_to_part(weight_parts + sums * extents.taps + k, products, place.in_channels, round)
        if bias_parts is not None:  # the last tap took the place's own output
            _add_to_part(bias_parts + sums, grad, place.in_channels, round)
        total = plus_final(total, grad_final_state, strides, place, position, span)
        if pre_gate is not None and not ENDS:
            alive = sequences.tap_counts(seq_idx, strides, place, position, position)
            (factor,) = read_token(input, strides.input, place, position, alive)
            write_token(grad_pre_gate, strides.grad_pre_gate, place, position, total * factor, place.mask)
            total *= read_token(pre_gate, strides.pre_gate, place, position, alive)[0]
        tl.store(target, total, place.mask & place.in_channels)
        tl.debug_barrier()  # the next round reads these sums
