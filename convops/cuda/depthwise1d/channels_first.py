# mypy: ignore-errors
"""Short filters where tokens are adjacent in memory.

A tile is (rows, runs): a thread computes the run of tokens that fills one aligned vector of the result.
It loads whole vectors only, the halo too, and shifts them in registers. An operand whose rows are
aligned otherwise than the result's needs a shift that is found at run time.

Unless every row is made of whole vectors, the runs cover only the body of a row, in which no load
can leave it. The few tokens at its edges go through the same arithmetic afterwards, one to a thread.
Each token of a thread has a mark of its own to test, so a tile in which all taps count skips the tests.

A program is one warp, so it has no barriers, and takes its share of a block of rows in some of the batch.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from convops.cuda.depthwise1d import runs, taps
from convops.cuda.scalars import log2, revealed, within

# How the rows of an operand lie, relative to those of the tensor whose vectors the runs follow.
IN_PHASE, SHIFTED, REPEATED = (tl.constexpr(access) for access in ("in phase", "shifted", "repeated"))


@dataclass(frozen=True)
class Tile:
    rows: int
    runs: int
    run: int  # tokens
    edge: int  # how many tokens of the edges are taken at a time; 0 if there are none
    access: tuple[str, ...]  # for each tensor in `strides`
    index: tl.dtype


@triton.jit
def _row_offset(strides, batch, channel):
    batch_stride, channel_stride = revealed(strides, tl.int64)
    return batch * batch_stride + channel * channel_stride


@triton.jit
def _aligned(offset, RUN: tl.constexpr):
    """The start of the vector that holds `offset`, in a form whose alignment Triton can see."""
    return (offset >> log2(RUN)) * RUN


@triton.jit
def _load_tokens(row, position, length, mask, COUNT: tl.constexpr, STRIDE: tl.constexpr):
    window, present = (), ()
    for i in tl.static_range(COUNT):
        present += (mask & within(position + i, length),)
        window += (tl.load(row + position * STRIDE + i * STRIDE, present[i], 0),)
    return window, present


@triton.jit
def _load_runs(
    tensor,
    offset,
    place,
    length,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    ACCESS: tl.constexpr,
    TILE: tl.constexpr,
):
    RUN: tl.constexpr = TILE.run
    _, _, start, step, mask = place
    # Vectors before the run's own, and tokens of the first one that are not wanted.
    BASE: tl.constexpr = FIRST if ACCESS == SHIFTED else FIRST // RUN * RUN
    SLACK: tl.constexpr = RUN - 1 if ACCESS == SHIFTED else FIRST - BASE
    offset += start + BASE
    phase = (offset & (RUN - 1)).to(tl.int32)
    pointer = (tensor + _aligned(offset, RUN) + step * RUN)[:, :, None] + tl.arange(0, RUN)
    window, present = (), ()
    for i in tl.static_range(0, SLACK + COUNT, RUN):
        wanted = mask
        if TILE.edge == 0:
            wanted &= within(step * RUN + (BASE + i), length)
        elif ACCESS == SHIFTED and i >= COUNT:
            wanted &= phase > i - COUNT
        window += runs.split(tl.load(pointer + i, wanted[:, :, None], 0))
        present += (wanted if TILE.edge == 0 else mask,) * RUN
    if ACCESS == SHIFTED:
        return runs.shifted(window, phase, RUN)[:COUNT], present[:COUNT]
    else:
        return window[SLACK : SLACK + COUNT], present[SLACK : SLACK + COUNT]


@triton.jit
def _load(
    tensor,
    strides,
    place,
    length,
    FIRST: tl.constexpr,
    HALO: tl.constexpr,
    WHICH: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
):
    """RUN + HALO tokens from FIRST after the start of each run, and whether each exists."""
    batch, channel, start, step, mask = place
    ACCESS: tl.constexpr = TILE.access[WHICH]
    offset = _row_offset(strides[WHICH], batch, channel)
    if RUN == 1 or ACCESS == REPEATED:
        position = start + step * RUN + FIRST
        raw, present = _load_tokens(
            tensor + offset, position, length, mask, RUN + HALO, int(ACCESS != REPEATED)
        )
    else:
        raw, present = _load_runs(tensor, offset, place, length, FIRST, RUN + HALO, ACCESS, TILE)
    window = ()
    for i in tl.static_range(RUN + HALO):
        window += (taps.widened(raw[i]),)
    return window, present


@triton.jit
def _store(tensor, strides, place, length, window):
    RUN: tl.constexpr = len(window)
    batch, channel, start, step, mask = place
    pointer = tensor + _aligned(_row_offset(strides, batch, channel) + start, RUN) + step * RUN
    mask &= start + step * RUN < length
    if RUN == 1:
        tl.store(pointer, window[0], mask)
    else:
        tl.store(pointer[:, :, None] + tl.arange(0, RUN), runs.join(window), mask[:, :, None])


@triton.jit
def _body(sizes, strides, batch, channel, TILE: tl.constexpr):
    """Where the runs of each row start, and how many there are."""
    low, high = revealed(sizes[4:6], TILE.index)
    start = tl.zeros(channel.shape, TILE.index)
    if TILE.edge > 0:
        start += low + (-(_row_offset(strides[3], batch, channel) + low) & (TILE.run - 1)).to(TILE.index)
    return start, tl.maximum(high - start, 0) // TILE.run


@triton.jit
def _edge(first, start, count, batch, channel, in_channels, TILE: tl.constexpr):
    """The place of some tokens that lie before and after the body."""
    token = first + tl.arange(0, TILE.edge)[None, :]
    token += tl.where(token < start, 0, count * TILE.run)
    return batch, channel, tl.zeros_like(start), token, tl.broadcast_to(in_channels, token.shape)


@triton.jit
def _filter(
    tensors,
    strides,
    lengths,
    place,
    terms,
    slope,
    RUN: tl.constexpr,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    input, residual, marks, output = tensors
    input_length, length = lengths
    inputs, _ = _load(input, strides, place, input_length, -FILTER.offset, FILTER.span, 0, RUN, TILE)
    residuals = ()
    if residual is not None:
        residuals, _ = _load(residual, strides, place, length, 0, 0, 1, RUN, TILE)
    if marks is None:
        results = taps.outputs(inputs, residuals, (), terms, slope, FILTER)
    else:
        token_marks, _ = _load(marks, strides, place, length, 0, 0, 2, RUN, TILE)
        if taps.all_count(token_marks):
            results = taps.outputs(inputs, residuals, (), terms, slope, FILTER)
        else:
            results = taps.outputs(inputs, residuals, token_marks, terms, slope, FILTER)
    _store(output, strides[3], place, length, results)


@triton.jit
def filter_channels_first(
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
    batches, channels, input_length, length, _, _, most, share, edges = revealed(sizes, TILE.index)
    lengths = (input_length, length)
    channel = tl.program_id(0).to(TILE.index) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    in_channels = channel < channels
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    part, parts = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for batch in range(tl.program_id(2), batches, tl.num_programs(2)):
        start, count = _body(sizes, strides, batch, channel, TILE)
        for first in range(part * share, tl.minimum((part + 1) * share, most), TILE.runs):
            step = first + tl.arange(0, TILE.runs)[None, :]
            place = (batch, channel, start, step, in_channels & (step < count))
            _filter(
                (input, residual, marks, output),
                strides,
                lengths,
                place,
                terms,
                slope,
                TILE.run,
                FILTER,
                TILE,
            )
        if TILE.edge > 0:
            for first in range(part * TILE.edge, edges, parts * TILE.edge):
                place = _edge(first, start, count, batch, channel, in_channels, TILE)
                _filter(
                    (input, residual, marks, output), strides, lengths, place, terms, slope, 1, FILTER, TILE
                )


@triton.jit
def _gradients(
    tensors,
    strides,
    lengths,
    place,
    terms,
    slope,
    sums,
    RUN: tl.constexpr,
    BIAS: tl.constexpr,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    SPAN: tl.constexpr = FILTER.span
    LEAD: tl.constexpr = 0 if FILTER.activation is None else SPAN
    input, grad_output, marks, grad_input = tensors
    input_length, length = lengths
    inputs, _ = _load(input, strides, place, input_length, -LEAD, 2 * LEAD, 0, RUN, TILE)
    grads, present = _load(grad_output, strides, place, length, FILTER.offset - SPAN, SPAN, 1, RUN, TILE)
    if marks is None:
        results, sums = taps.gradients(inputs, grads, present, terms, slope, sums, FILTER, BIAS)
    else:
        token_marks, _ = _load(marks, strides, place, length, FILTER.offset - SPAN, SPAN, 2, RUN, TILE)
        if taps.all_count(token_marks):
            results, sums = taps.gradients(inputs, grads, present, terms, slope, sums, FILTER, BIAS)
        else:
            token_marks = taps.dead_unless(present, token_marks)
            results, sums = taps.gradients(inputs, grads, token_marks, terms, slope, sums, FILTER, BIAS)
    if grad_input is not None:
        _store(grad_input, strides[3], place, input_length, results)
    return sums


@triton.jit
def gradients_channels_first(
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
    """Runs are of inputs. Each thread recomputes the activation for its halo too."""
    BIAS: tl.constexpr = bias_parts is not None
    batches, channels, input_length, length, _, _, most, share, edges = revealed(sizes, TILE.index)
    lengths = (input_length, length)
    channel = tl.program_id(0).to(TILE.index) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    in_channels = channel < channels
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    sums = taps.zero_sums(TILE.rows, TILE.runs, FILTER)
    part, parts = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for batch in range(tl.program_id(2), batches, tl.num_programs(2)):
        start, count = _body(sizes, strides, batch, channel, TILE)
        for first in range(part * share, tl.minimum((part + 1) * share, most), TILE.runs):
            step = first + tl.arange(0, TILE.runs)[None, :]
            place = (batch, channel, start, step, in_channels & (step < count))
            sums = _gradients(
                (input, grad_output, marks, grad_input),
                strides,
                lengths,
                place,
                terms,
                slope,
                sums,
                TILE.run,
                BIAS,
                FILTER,
                TILE,
            )
        if TILE.edge > 0:
            for first in range(part * TILE.edge, edges, parts * TILE.edge):
                place = _edge(first, start, count, batch, channel, in_channels, TILE)
                sums = _gradients(
                    (input, grad_output, marks, grad_input),
                    strides,
                    lengths,
                    place,
                    terms,
                    slope,
                    sums,
                    1,
                    BIAS,
                    FILTER,
                    TILE,
                )
    row = (tl.program_id(2).to(tl.int64) * parts + part) * channels + channel
    taps.store_sums(weight_parts, bias_parts, sums, row, in_channels, 1)
