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
from convops.cuda.short.by_place import column, part_and_channels, plus_final, read, read_token, write_token
from convops.cuda.short.sequences import Extents


@triton.jit
def _present(place, first, COUNT: tl.constexpr):
    """Whether each of some tokens of a sequence exists."""
    present = ()
    for i in tl.static_range(COUNT):
        present += (place.mask & within(first + i, place.length),)
    return present


@triton.jit
def _read(tensor, strides, place, first, present):
    window = ()
    for i in tl.static_range(len(present)):
        window += read_token(tensor, strides, place, first + i, present[i])
    return window


@triton.jit
def _write(tensor, strides, place, first, window, masks):
    if tensor is not None:
        for i in tl.static_range(len(window)):
            write_token(tensor, strides, place, first + i, window[i], masks[i])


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
    pre_gate,
    post_gate,
    grad_input,
    grad_initial_state,
    grad_pre_gate,
    grad_post_gate,
    grad_residual,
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
    zeros = (taps.zeros(TILE.places, TILE.channels),) * SPAN
    absent = (tl.zeros_like(mask),) * SPAN

    if initial_state is not None:
        first, state = tl.zeros_like(place.length), ()
        for i in tl.static_range(SPAN):
            state += (read(column(initial_state, strides.initial_state, place, i), place, mask),)
        present = _present(place, first, 2 * SPAN)
        inputs = _read(input, strides.input, place, first, present)
        pre_gates = _read(pre_gate, strides.pre_gate, place, first, present)
        grads = _read(grad_output, strides.grad_output, place, first, present)
        post_gates = _read(post_gate, strides.post_gate, place, first, present)
        gated, marks = state + taps.gated(inputs, pre_gates, input, pre_gate), present
        if seq_idx is not None:
            marks = sequences.marks_from(seq_idx, strides, place, first, -SPAN, 2 * SPAN, FILTER)
        of_gates = taps.post_gate_gradients(grads[:SPAN], gated, marks, terms, taps.SLOPE, FILTER)
        _write(grad_post_gate, strides.grad_post_gate, place, first, of_gates, present)
        of_residuals = taps.unless_dead(grads[:SPAN], marks, FILTER)
        _write(grad_residual, strides.grad_residual, place, first, of_residuals, present)

        grads = zeros + taps.through_activation(grads, post_gates, gated, marks, terms, taps.SLOPE, FILTER)
        results, of_gated = taps.input_gradients(grads, absent + marks, terms, FILTER), ()
        for i in tl.static_range(2 * SPAN):
            grad = plus_final(results[i], grad_final_state, strides, place, i - SPAN, SPAN)
            if i < SPAN:
                pointer = column(grad_initial_state, strides.grad_initial_state, place, i)
                tl.store(pointer, grad, mask & in_channels)
            else:
                of_gated += (grad,)
        of_inputs, of_gates = taps.through_pre_gate(of_gated, inputs, pre_gates, marks, FILTER)
        _write(grad_input, strides.grad_input, place, first, of_inputs, present)
        _write(grad_pre_gate, strides.grad_pre_gate, place, first, of_gates, present)

        # The bulk has summed every later output.
        sums, heads = taps.zero_sums(TILE.places, TILE.channels, FILTER), absent + marks[:SPAN] + absent
        sums = taps.add_to_sums(sums, gated[: 2 * SPAN], grads, heads, FILTER)
        row = (extents.first_part + part).to(tl.int64) * extents.channels + channel
        taps.store_sums(weight_parts, bias_parts, sums, row, in_channels, 0)

    if grad_final_state is not None:
        first, done = place.length - SPAN, 0 if initial_state is None else SPAN
        present = _present(place, first - SPAN, 2 * SPAN)
        inputs = _read(input, strides.input, place, first - SPAN, present)
        pre_gates = _read(pre_gate, strides.pre_gate, place, first - SPAN, present)
        gated, marks = taps.gated(inputs, pre_gates, input, pre_gate), present[SPAN:]
        grads = _read(grad_output, strides.grad_output, place, first, marks)
        post_gates = _read(post_gate, strides.post_gate, place, first, marks)
        grads = taps.through_activation(grads, post_gates, gated, marks, terms, taps.SLOPE, FILTER)
        results, of_gated, left = taps.input_gradients(grads + zeros, marks + absent, terms, FILTER), (), ()
        for i in tl.static_range(SPAN):
            copied = read(column(grad_final_state, strides.grad_final_state, place, i), place, mask)
            of_gated += (results[i] + copied,)
            left += (mask & (first + i >= done),)
        of_inputs, of_gates = taps.through_pre_gate(of_gated, inputs[SPAN:], pre_gates[SPAN:], marks, FILTER)
        _write(grad_input, strides.grad_input, place, first, of_inputs, left)
        _write(grad_pre_gate, strides.grad_pre_gate, place, first, of_gates, left)
