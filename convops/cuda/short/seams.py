# mypy: ignore-errors
"""What the states add to the gradients of a short filter, after the bulk.

A thread takes one channel of one sequence, and holds each end of it in registers. At the head it has
the initial state and the first `span` tokens, and the partial sums of the outputs that see the state.
At the tail it has the last `span` tokens, which the final state copies. Their gradients are computed
afresh, not added to, so that they are rounded once.
"""

import triton
import triton.language as tl

from convops.cuda.indexing import decode, within
from convops.cuda.short import sequences, taps
from convops.cuda.short.by_place import column, part_and_channels, plus_final, read, token
from convops.cuda.short.sequences import Extents


@triton.jit
def _tokens(tensor, strides, place, first, COUNT: tl.constexpr):
    """A window of a sequence's tokens, and whether each exists."""
    window, present = (), ()
    for i in tl.static_range(COUNT):
        present += (place.mask & within(first + i, place.length),)
        window += (read(token(tensor, strides, place, first + i), place, present[i]),)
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
    extents,
    strides,
    filter_strides,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    SPAN: tl.constexpr = FILTER.span
    extents = Extents(*decode(extents, TILE.index))
    part, channel = part_and_channels(extents, TILE)
    place = sequences.place_in_sequence(cu_seqlens, part + tl.arange(0, 1)[:, None], channel, extents, 1)
    mask, in_channels = place.mask, place.in_channels
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    writes = sequences.owns_tokens(cu_seqlens, place, extents) & in_channels
    zeros = (taps.zeros(TILE.places, TILE.channels),) * SPAN
    absent = (tl.zeros_like(mask),) * SPAN

    if initial_state is not None:
        first, state = tl.zeros_like(place.length), ()
        for i in tl.static_range(SPAN):
            state += (read(column(initial_state, strides.initial_state, place, i), place, mask),)
        inputs, _ = _tokens(input, strides.input, place, first, 2 * SPAN)
        grads, marks = _tokens(grad_output, strides.grad_output, place, first, 2 * SPAN)
        if seq_idx is not None:
            marks = sequences.marks_from(seq_idx, strides, place, first, -SPAN, 2 * SPAN, FILTER)
        grads = zeros + taps.through_activation(grads, state + inputs, marks, terms, taps.SLOPE, FILTER)
        results = taps.input_gradients(grads, absent + marks, terms, FILTER)
        for i in tl.static_range(2 * SPAN):
            grad = plus_final(results[i], grad_final_state, strides, place, i - SPAN, SPAN)
            if i < SPAN:
                pointer = column(grad_initial_state, strides.grad_initial_state, place, i)
                tl.store(pointer, grad, mask & in_channels)
            else:
                pointer = token(grad_input, strides.grad_input, place, i - SPAN)
                tl.store(pointer, grad, writes & (i - SPAN < place.length))
        # The bulk has summed every later output.
        sums, heads = taps.zero_sums(TILE.places, TILE.channels, FILTER), absent + marks[:SPAN] + absent
        sums = taps.add_to_sums(sums, state + inputs[:SPAN], grads, heads, FILTER)
        row = (extents.first_part + part).to(tl.int64) * extents.channels + channel
        taps.store_sums(weight_parts, bias_parts, sums, row, in_channels, 0)

    if grad_final_state is not None:
        first, done = place.length - SPAN, 0 if initial_state is None else SPAN
        inputs, _ = _tokens(input, strides.input, place, first - SPAN, 2 * SPAN)
        grads, marks = _tokens(grad_output, strides.grad_output, place, first, SPAN)
        grads = taps.through_activation(grads, inputs, marks, terms, taps.SLOPE, FILTER)
        results = taps.input_gradients(grads + zeros, marks + absent, terms, FILTER)
        for i in tl.static_range(SPAN):
            copied = read(column(grad_final_state, strides.grad_final_state, place, i), place, mask)
            pointer = token(grad_input, strides.grad_input, place, first + i)
            tl.store(pointer, results[i] + copied, writes & (first + i >= done))
