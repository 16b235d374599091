# mypy: ignore-errors
"""What the states add to the gradients of a short filter, after depthwise1d has done the bulk.

A thread takes one channel of one sequence, and holds each end of it in registers. At the head it has
the initial state and the first `span` tokens, and the partial sums of the outputs that see the state.
At the tail it has the last `span` tokens, which the final state copies. Their gradients are computed
afresh, not added to, so that they are rounded once.
"""

import triton
import triton.language as tl

from convops.cuda.causal import general, sequences
from convops.cuda.depthwise1d import taps
from convops.cuda.scalars import revealed, within


@triton.jit
def _tokens(tensor, strides, place, channels, first, COUNT: tl.constexpr):
    """A window of a sequence's tokens, and whether each exists."""
    _, _, _, length, _, mask = place
    window, present = (), ()
    for i in tl.static_range(COUNT):
        present += (mask & within(first + i, length),)
        window += (general.token_at(tensor, strides, place, channels, first + i, present[i]),)
    return window, present


@triton.jit
def causal_seam_gradients(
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
    strides,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    SPAN: tl.constexpr = FILTER.span
    channel_count, first_part = revealed(sizes[:2], TILE.index)
    extents = revealed(sizes[2:], TILE.index)
    block, index, channels = general.tile_of_program(channel_count, TILE)
    place = sequences.place_in_sequence(cu_seqlens, index, extents, 1)
    row, sequence, start, length, _, mask = place
    channel, in_channels = channels
    terms = taps.load_filter(weight, bias, revealed(strides.filter, tl.int64), channel, in_channels, FILTER)
    writes = sequences.owns_tokens(cu_seqlens, place, extents) & in_channels
    zeros = (taps.zeros(TILE.places, TILE.channels),) * SPAN
    absent = (tl.zeros_like(mask),) * SPAN

    if initial_state is not None:
        first, state = tl.zeros_like(length), ()
        for i in tl.static_range(SPAN):
            state += (general.column_at(initial_state, strides.initial_state, place, channels, i, mask),)
        inputs, _ = _tokens(input, strides.input, place, channels, first, 2 * SPAN)
        grads, marks = _tokens(grad_output, strides.grad_output, place, channels, first, 2 * SPAN)
        if seq_idx is not None:
            marks = sequences.marks_from(seq_idx, strides.seq_idx, place, first, -SPAN, 2 * SPAN, FILTER)
        grads = zeros + taps.through_activation(grads, state + inputs, marks, terms, general.SLOPE, FILTER)
        results = taps.input_gradients(grads, absent + marks, terms, FILTER)
        for i in tl.static_range(2 * SPAN):
            grad = general.plus_final(results[i], grad_final_state, strides, place, channels, i - SPAN, SPAN)
            if i < SPAN:
                pointer = general.element(
                    grad_initial_state, strides.grad_initial_state, sequence, channel, i
                )
                tl.store(pointer, grad, mask & in_channels)
            else:
                pointer = general.element(grad_input, strides.result, row, channel, start + (i - SPAN))
                tl.store(pointer, grad, writes & (i - SPAN < length))
        # The bulk has summed every later output.
        sums, heads = taps.zero_sums(TILE.places, TILE.channels, FILTER), absent + marks[:SPAN] + absent
        sums = taps.add_to_sums(sums, state + inputs[:SPAN], grads, heads, FILTER, bias_parts is not None)
        part = (first_part + block).to(tl.int64) * channel_count + channel
        taps.store_sums(weight_parts, bias_parts, sums, part, in_channels, 0)

    if grad_final_state is not None:
        first, done = length - SPAN, 0 if initial_state is None else SPAN
        inputs, _ = _tokens(input, strides.input, place, channels, first - SPAN, 2 * SPAN)
        grads, marks = _tokens(grad_output, strides.grad_output, place, channels, first, SPAN)
        grads = taps.through_activation(grads, inputs, marks, terms, general.SLOPE, FILTER)
        results = taps.input_gradients(grads + zeros, marks + absent, terms, FILTER)
        for i in tl.static_range(SPAN):
            grad = results[i] + general.column_at(
                grad_final_state, strides.final_state, place, channels, i, mask
            )
            pointer = general.element(grad_input, strides.result, row, channel, start + first + i)
            tl.store(pointer, grad, writes & (first + i >= done))
