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

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import decode, locate, stack, unstack, within
from convops.cuda.short import taps
from convops.cuda.short.taps import REPEATED, SHIFTED, GateGradients, Lines


@dataclass(frozen=True)
class RunTile:
    along_tokens: ClassVar[bool] = True

    rows: int
    runs: int
    run: int  # tokens
    edge: int  # how many tokens of the edges are taken at a time; 0 if there are none
    index: tl.dtype

    @property
    def singly(self) -> RunTile:
        """For the edges, where a run is one token."""
        return replace(self, run=1)


class RunSizes(NamedTuple):
    batch: int
    channels: int
    input_length: int
    length: int
    low: int  # the body of a row starts at the first vector from here on
    high: int  # and ends by here
    runs: int  # in the longest body
    share: int  # of those, for one program
    edges: int  # the most tokens that lie outside a body


class Runs(NamedTuple):
    """Run number `step`, counted from the token `start` of a row."""

    batch: tl.tensor
    channel: tl.tensor
    start: tl.tensor
    step: tl.tensor
    mask: tl.tensor


@triton.constexpr_function
def _log2(power_of_two):
    return power_of_two.bit_length() - 1


@triton.jit
def _aligned(offset, RUN: tl.constexpr):
    """The start of the vector that holds `offset`, in a form whose alignment Triton can see."""
    return (offset >> _log2(RUN)) * RUN


@triton.jit
def _shifted(window, phase, RUN: tl.constexpr):
    """`window[phase:]`, less RUN − 1 tokens in all, for a phase below RUN that is known only at run time.

    Registers cannot be indexed, so this is a barrel shifter. 16-bit tokens go through it in pairs, as they
    were loaded, and a funnel shift takes the last step.
    """
    DTYPE: tl.constexpr = window[0].dtype
    PER_WORD: tl.constexpr = 32 // DTYPE.primitive_bitwidth
    words = window
    if PER_WORD == 2:
        bits, words = [token.to(tl.uint16, bitcast=True).to(tl.uint32) for token in window], ()
        for i in tl.static_range(0, len(window), 2):
            words += (bits[i] | bits[i + 1] << 16,)
    for level in tl.static_range(1, _log2(RUN // PER_WORD) + 1):
        skips, kept = phase & (RUN >> level) != 0, ()
        for i in tl.static_range(len(words) - (RUN >> level) // PER_WORD):
            kept += (tl.where(skips, words[i + (RUN >> level) // PER_WORD], words[i]),)
        words = kept
    if PER_WORD == 2:
        distance, halves = (phase & 1).to(tl.uint64) * 16, ()
        for i in tl.static_range(len(words)):
            following = words[min(i + 1, len(words) - 1)]
            word = ((following.to(tl.uint64) << 32 | words[i]) >> distance).to(tl.uint32)
            halves += (word, word >> 16)
        words = [half.to(tl.uint16).to(DTYPE, bitcast=True) for half in halves[:-1]]
    return words


@triton.jit
def _load(tensor, line, place, length, FIRST: tl.constexpr, HALO: tl.constexpr, TILE: tl.constexpr):
    """A run and HALO more tokens, from FIRST after the start of each run, and whether each exists."""
    RUN: tl.constexpr = TILE.run
    COUNT: tl.constexpr = RUN + HALO
    offset = locate((place.batch, place.channel), decode(line.strides, tl.int64))
    window, present = (), ()
    if RUN == 1 or line.access == REPEATED:
        STRIDE: tl.constexpr = int(line.access != REPEATED)
        position = place.start + place.step * RUN + FIRST
        for i in tl.static_range(COUNT):
            present += (place.mask & within(position + i, length),)
            window += (tl.load(tensor + offset + position * STRIDE + i * STRIDE, present[i], 0),)
    else:
        # Vectors before the run's own, and tokens of the first one that are not wanted.
        BASE: tl.constexpr = FIRST if line.access == SHIFTED else FIRST // RUN * RUN
        SLACK: tl.constexpr = RUN - 1 if line.access == SHIFTED else FIRST - BASE
        offset += place.start + BASE
        phase = (offset & (RUN - 1)).to(tl.int32)
        pointer = (tensor + _aligned(offset, RUN) + place.step * RUN)[:, :, None] + tl.arange(0, RUN)
        for i in tl.static_range(0, SLACK + COUNT, RUN):
            wanted = place.mask
            if TILE.edge == 0:
                wanted &= within(place.step * RUN + (BASE + i), length)
            elif line.access == SHIFTED and i >= COUNT:
                wanted &= phase > i - COUNT
            tokens = unstack(tl.load(pointer + i, wanted[:, :, None], 0), 1)
            window += [tl.reshape(token, wanted.shape) for token in tokens]
            present += (wanted if TILE.edge == 0 else place.mask,) * RUN
        window = _shifted(window, phase, RUN) if line.access == SHIFTED else window[SLACK:]
        present = present if line.access == SHIFTED else present[SLACK:]
    return [taps.widened(token) for token in window[:COUNT]], present[:COUNT]


@triton.jit
def _window(tensor, line, place, length, FIRST: tl.constexpr, HALO: tl.constexpr, TILE: tl.constexpr):
    """Likewise, the tokens alone, of a tensor that may be absent."""
    window = ()
    if tensor is not None:
        window, _ = _load(tensor, line, place, length, FIRST, HALO, TILE)
    return window


@triton.jit
def _store(tensor, line, place, length, window):
    RUN: tl.constexpr = len(window)
    if tensor is not None:
        offset = locate((place.batch, place.channel), decode(line.strides, tl.int64))
        pointer = tensor + _aligned(offset + place.start, RUN) + place.step * RUN
        mask = place.mask & (place.start + place.step * RUN < length)
        if RUN == 1:
            tl.store(pointer, window[0], mask)
        else:
            tokens = stack([tl.reshape(token, (mask.shape[0], mask.shape[1], 1)) for token in window])
            tl.store(pointer[:, :, None] + tl.arange(0, RUN), tokens, mask[:, :, None])


@triton.jit
def _filter(tensors, lines, sizes, place, terms, slope, FILTER: tl.constexpr, TILE: tl.constexpr):
    FIRST: tl.constexpr = -FILTER.offset
    inputs = _window(tensors.input, lines.input, place, sizes.input_length, FIRST, FILTER.span, TILE)
    pre_gates = _window(tensors.pre_gate, lines.pre_gate, place, sizes.input_length, FIRST, FILTER.span, TILE)
    post_gates = _window(tensors.post_gate, lines.post_gate, place, sizes.length, 0, 0, TILE)
    residuals = _window(tensors.second, lines.second, place, sizes.length, 0, 0, TILE)
    marks = _window(tensors.marks, lines.marks, place, sizes.length, 0, 0, TILE)
    inputs = taps.gated(inputs, pre_gates, tensors.input, tensors.pre_gate)
    if tensors.marks is None or taps.all_count(marks):
        results = taps.outputs(inputs, post_gates, residuals, (), terms, slope, FILTER)
    else:
        results = taps.outputs(inputs, post_gates, residuals, marks, terms, slope, FILTER)
    _store(tensors.result, lines.result, place, sizes.length, results)


@triton.jit
def _gradients(
    tensors, others, lines, sizes, place, terms, slope, sums, FILTER: tl.constexpr, TILE: tl.constexpr
):
    """Runs are of inputs. Each thread recomputes the activation for its halo too."""
    FIRST: tl.constexpr = FILTER.offset - FILTER.span
    LEAD: tl.constexpr = FILTER.lead
    inputs = _window(tensors.input, lines.input, place, sizes.input_length, -LEAD, 2 * LEAD, TILE)
    pre_gates = _window(tensors.pre_gate, lines.pre_gate, place, sizes.input_length, -LEAD, 2 * LEAD, TILE)
    grads, present = _load(tensors.second, lines.second, place, sizes.length, FIRST, FILTER.span, TILE)
    post_gates = _window(tensors.post_gate, lines.post_gate, place, sizes.length, FIRST, FILTER.span, TILE)
    marks = _window(tensors.marks, lines.marks, place, sizes.length, FIRST, FILTER.span, TILE)
    gated = taps.gated(inputs, pre_gates, tensors.input, tensors.pre_gate)
    if tensors.marks is None or taps.all_count(marks):
        results, of_post, sums = taps.gradients(gated, grads, post_gates, present, terms, slope, sums, FILTER)
    else:
        marked = taps.dead_unless(present, marks)
        results, of_post, sums = taps.gradients(gated, grads, post_gates, marked, terms, slope, sums, FILTER)
    marks = present if tensors.marks is None else marks
    results, of_pre = taps.through_pre_gate(results, inputs[LEAD:], pre_gates[LEAD:], marks, FILTER)
    _store(tensors.result, lines.result, place, sizes.input_length, results)
    _store(others.pre_gate, lines.result, place, sizes.length, of_pre)
    _store(others.post_gate, lines.result, place, sizes.length, of_post)
    if others.residual is not None:
        of_residuals = taps.unless_dead(grads[: len(results)], marks, FILTER)
        _store(others.residual, lines.result, place, sizes.length, of_residuals)
    return sums


@triton.jit
def _compute(
    tensors, others, lines, sizes, place, terms, slope, sums, FILTER: tl.constexpr, TILE: tl.constexpr
):
    if len(sums) > 0:
        sums = _gradients(tensors, others, lines, sizes, place, terms, slope, sums, FILTER, TILE)
    else:
        _filter(tensors, lines, sizes, place, terms, slope, FILTER, TILE)
    return sums


@triton.jit
def _first_vector(line, batch, channel, token, TILE: tl.constexpr):
    """Where in each row the first vector starts, from `token` on."""
    offset = locate((batch, channel), decode(line.strides, tl.int64))
    return token + (-(offset + token) & (TILE.run - 1)).to(TILE.index)


@triton.jit
def filter_stretch(tensors, lines, sizes, filter, stretch, FILTER: tl.constexpr, TILE: tl.constexpr):
    """The outputs of a `sequences.Stretch`, which has a body and edges of its own."""
    SINGLY: tl.constexpr = TILE.singly
    weight, bias, filter_strides = filter
    sizes, batch = RunSizes(*decode(sizes, TILE.index)), stretch.row
    low, high = stretch.first.to(TILE.index), stretch.last.to(TILE.index)
    channel = stretch.block.to(TILE.index) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    in_channels = channel < sizes.channels
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    start = _first_vector(lines.result, batch, channel, tl.maximum(low, sizes.low), TILE)
    runs = tl.maximum(tl.minimum(high, sizes.high) - start, 0) // TILE.run
    for first in range(0, (high - low) // TILE.run, TILE.runs):
        step = first + tl.arange(0, TILE.runs)[None, :]
        place = Runs(batch, channel, start, step, in_channels & (step < runs))
        _filter(tensors, lines, sizes, place, terms, taps.SLOPE, FILTER, TILE)
    for first in range(low, high - tl.min(runs) * TILE.run, TILE.edge):
        step = first + tl.arange(0, TILE.edge)[None, :]
        token = step + tl.where(step < start, 0, runs * TILE.run)
        place = Runs(batch, channel, tl.zeros_like(start), token, in_channels & (token < high))
        _filter(tensors, lines, sizes, place, terms, taps.SLOPE, FILTER, SINGLY)


@triton.jit
def short_channels_first(
    input,
    weight,
    bias,
    second,
    marks,
    pre_gate,
    post_gate,
    result,
    grad_pre_gate,
    grad_post_gate,
    grad_residual,
    weight_parts,
    bias_parts,
    sizes,
    lines,
    filter_strides,
    slope,
    GRADIENTS: tl.constexpr,
    FILTER: tl.constexpr,
    TILE: tl.constexpr,
):
    SINGLY: tl.constexpr = TILE.singly
    sizes = RunSizes(*decode(sizes, TILE.index))
    tensors = Lines(input, second, marks, result, pre_gate, post_gate)
    others = GateGradients(grad_pre_gate, grad_post_gate, grad_residual)
    channel = tl.program_id(0).to(TILE.index) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    in_channels = channel < sizes.channels
    terms = taps.load_filter(weight, bias, filter_strides, channel, in_channels, FILTER)
    sums = taps.zero_sums(TILE.rows, TILE.runs, FILTER) if GRADIENTS else ()
    part, parts = tl.program_id(1).to(TILE.index), tl.num_programs(1).to(TILE.index)
    for batch in range(tl.program_id(2), sizes.batch, tl.num_programs(2)):
        start = tl.zeros(channel.shape, TILE.index)
        if TILE.edge > 0:
            start += _first_vector(lines.result, batch, channel, sizes.low, TILE)
        runs = tl.maximum(sizes.high - start, 0) // TILE.run
        for first in range(part * sizes.share, tl.minimum((part + 1) * sizes.share, sizes.runs), TILE.runs):
            step = first + tl.arange(0, TILE.runs)[None, :]
            place = Runs(batch, channel, start, step, in_channels & (step < runs))
            sums = _compute(tensors, others, lines, sizes, place, terms, slope, sums, FILTER, TILE)
        if TILE.edge > 0:
            for first in range(part * TILE.edge, sizes.edges, parts * TILE.edge):
                step = first + tl.arange(0, TILE.edge)[None, :]
                token = step + tl.where(step < start, 0, runs * TILE.run)
                mask = tl.broadcast_to(in_channels, token.shape)
                place = Runs(batch, channel, tl.zeros_like(start), token, mask)
                sums = _compute(tensors, others, lines, sizes, place, terms, slope, sums, FILTER, SINGLY)
    row = (tl.program_id(2).to(tl.int64) * parts + part) * sizes.channels + channel
    taps.store_sums(weight_parts, bias_parts, sums, row, in_channels, 1)
