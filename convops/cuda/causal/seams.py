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


@triton.jit
def _gradients(operands, strides, place, channels, terms, first, COUNT: tl.constexpr, FILTER: tl.constexpr):
    """For COUNT positions from `first`: the inputs, their gradients, and the windows that gave those."""
    SPAN: tl.constexpr = FILTER.span
    grad_output, grad_final_state, input, initial_state, seq_idx = operands
    _, _, _, length, _, mask = place
    inputs, grads, marks = (), (), ()
    for i in tl.static_range(-SPAN, COUNT + SPAN):
        exists = mask & (first + i >= -SPAN) & (first + i < length)
        inputs += (general.input_at(input, initial_state, strides, place, channels, first + i, exists, SPAN),)
    for o in tl.static_range(COUNT + SPAN):
        exists = mask & taps.within(first + o, length)
        grads += (general.token_at(grad_output, strides.grad_output, place, channels, first + o, exists),)
        marks += (exists,)
    if seq_idx is not None:
        marks = sequences.marks_from(seq_idx, strides.seq_idx, place, first, -SPAN, COUNT + SPAN, FILTER)
    grads = taps.through_activation(grads, inputs, marks, terms, general.SLOPE, FILTER)
    totals, results = taps.input_gradients(grads, marks, terms, FILTER), ()
    for i in tl.static_range(COUNT):
        results += (
            general.plus_final(totals[i], grad_final_state, strides, place, channels, first + i, SPAN),
        )
    return inputs[SPAN:-SPAN], results, grads, marks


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
    channel_count, first_part = taps.revealed(sizes[:2], TILE.index)
    extents = taps.revealed(sizes[2:], TILE.index)
    block, index, channels = general.tile_of_program(channel_count, TILE)
    place = sequences.place_in_sequence(cu_seqlens, index, extents, 1)
    row, sequence, start, length, _, mask = place
    channel, in_channels = channels
    terms = taps.load_filter(
        weight, bias, taps.revealed(strides.filter, tl.int64), channel, in_channels, FILTER
    )
    operands = (grad_output, grad_final_state, input, initial_state, seq_idx)
    writes = sequences.owns_tokens(cu_seqlens, place, extents) & in_channels

    if initial_state is not None:
        first = tl.zeros_like(length) - SPAN
        inputs, results, grads, marks = _gradients(
            operands, strides, place, channels, terms, first, 2 * SPAN, FILTER
        )
        for i in tl.static_range(SPAN):
            pointer = general.element(grad_initial_state, strides.grad_initial_state, sequence, channel, i)
            tl.store(pointer, results[i], mask & in_channels)
            pointer = general.element(grad_input, strides.result, row, channel, start + i)
            tl.store(pointer, results[SPAN + i], writes & (i < length))
        marks = marks[: 2 * SPAN] + marks[:SPAN]  # the bulk has summed later outputs, so mark them as absent
        sums = taps.zero_sums((TILE.places, TILE.channels), FILTER)
        sums = taps.add_to_sums(sums, inputs, grads, marks, FILTER, bias_parts is not None)
        part = (first_part + block).to(tl.int64) * channel_count + channel
        taps.store_sums(weight_parts, bias_parts, sums, part, in_channels, 0)

    if grad_final_state is not None:
        first, done = length - SPAN, 0 if initial_state is None else SPAN
        _, results, _, _ = _gradients(operands, strides, place, channels, terms, first, SPAN, FILTER)
        for i in tl.static_range(SPAN):
            pointer = general.element(grad_input, strides.result, row, channel, start + first + i)
            tl.store(pointer, results[i], writes & (first + i >= done))
