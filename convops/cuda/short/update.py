# mypy: ignore-errors
"""Decoding and serving: new tokens for each sequence, and its row of a pool brought up to date in place.

Think of the row, oldest first, and the new tokens as one history: the outputs filter its end, and the new
row is its last columns. One program takes the *head* of a sequence in some channels: every output that
sees the row, and then the write. So no other touches that part of the state, and a barrier keeps its own
writes behind its reads.

Where sequences are packed or long, the launch is *split*: a head has only `span` outputs, and further
programs take the rest, a stretch each. They need nothing but the input, and run the bulk if it fits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convops.cuda.epilogue import activate
from convops.cuda.indexing import decode
from convops.cuda.short import channels_first, channels_last, sequences, taps
from convops.cuda.short.sequences import Sequence, Stretch
from convops.cuda.short.taps import SLOPE, Lines, zeros


@dataclass(frozen=True)
class UpdateTile:
    channels: int
    tokens: int
    columns: int
    width: int  # the channels of a stretch
    index: tl.dtype  # of slots and tokens. Offsets are always 64-bit.
    in_place: bool  # or else the new rows go to `final_state`, if there is one

    @property
    def cleared(self) -> int:
        """How many dead tokens of a stretch are written at a time."""
        return max(1024 // self.width, 1)


class Steps(NamedTuple):
    row: int = 0
    channel: int = 0  # in `parents`, the token
    column: int = 0


class UpdateTensors(NamedTuple):
    """Pointers, or `Steps`. Beside a plain integer, Triton 3.6 would lose those of the steps that equal 1."""

    input: Any
    state: Any
    pre_gate: Any
    post_gate: Any
    residual: Any
    output: Any
    final_state: Any
    state_indices: Any
    cache_seqlens: Any
    has_initial_state: Any
    write_indices: Any
    rewind: Any
    parents: Any


class UpdateSplit(NamedTuple):
    sequences: int
    length: int
    offset_stride: int  # of `cu_seqlens`
    span: int
    heads: int  # programs
    stretch: int  # tokens


class PoolSizes(NamedTuple):
    rows: int  # of the pool
    channels: int
    columns: int
    dilation: int


class History(NamedTuple):
    """A sequence, and how it reads the pool."""

    sequence: Sequence
    live: tl.tensor
    row: tl.tensor
    oldest: tl.tensor  # the column at which a ring starts
    dropped: tl.tensor  # how many of the newest columns are replaced by zeros before the oldest


@triton.jit
def _at(tensor, steps, row, channel, column):
    return tensor + row * steps.row + channel * steps.channel + column * steps.column


@triton.jit
def _read(tensor, steps, sequence, channel, token, mask):
    """As a window of one tile in fp32, or of none if the tensor is absent."""
    window = ()
    if tensor is not None:
        pointer = _at(tensor, steps, sequence.row, channel, sequence.start + token)
        window = (tl.load(pointer, mask, 0.0).to(tl.float32),)
    return window


@triton.jit
def _index(tensor, steps, sequence, exists):
    return tl.load(tensor + sequence.number * steps.row, exists, 0).to(tl.int64)


@triton.jit
def _around(column, size):
    """A column below twice the size of a ring, brought into it."""
    return tl.where(column < size, column, column - size)


@triton.jit
def _history(tensors, strides, sizes, sequence, exists, TAPS: tl.constexpr):
    """Every index is brought into its range here, or makes the sequence dead."""
    number, batch, start, length = sequence
    sequence = Sequence(number.to(tl.int64), batch.to(tl.int64), start.to(tl.int64), length)
    row, oldest, dropped = sequence.number, tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    if tensors.state_indices is not None:
        row = _index(tensors.state_indices, strides.state_indices, sequence, exists)
    if tensors.cache_seqlens is not None:
        oldest = _index(tensors.cache_seqlens, strides.cache_seqlens, sequence, exists) % sizes.columns
        oldest += tl.where(oldest < 0, sizes.columns, 0)
    if tensors.rewind is not None:
        dropped = tl.maximum(_index(tensors.rewind, strides.rewind, sequence, exists), 0)
        dropped = tl.minimum(dropped, sizes.columns - sizes.dilation * (TAPS - 1))
    if tensors.has_initial_state is not None:
        has_state = _index(tensors.has_initial_state, strides.has_initial_state, sequence, exists) != 0
        dropped = tl.where(has_state, dropped, sizes.columns)
    return History(sequence, exists & (row >= 0) & (row < sizes.rows), row, oldest, dropped)


@triton.jit
def _recall(tensors, strides, sizes, history, channel, token, mask):
    """What the filter sees at some tokens, in fp32. The row lies before token 0."""
    inputs = _read(tensors.input, strides.input, history.sequence, channel, token, mask & (token >= 0))
    gates = _read(tensors.pre_gate, strides.pre_gate, history.sequence, channel, token, mask & (token >= 0))
    (value,) = taps.gated(inputs, gates, tensors.input, tensors.pre_gate)
    if tensors.state is not None:
        column, mask = token + sizes.columns - history.dropped, mask & (token < 0)
        if tensors.rewind is not None or tensors.has_initial_state is not None:
            mask &= column >= 0
        if tensors.cache_seqlens is not None:
            column = _around(history.oldest + column, sizes.columns)
        stored = tl.load(_at(tensors.state, strides.state, history.row, channel, column), mask, 0.0)
        value = tl.where(token < 0, stored.to(tl.float32), value)
    return value


@triton.jit
def _earlier(parents, steps, sequence, token, distance, mask):
    """The tokens that lie `distance` before some others: in a tree, their ancestors."""
    if parents is not None:
        climbs = tl.minimum(sequence.length, distance)  # after so many, every token has passed its root
        for _ in range(climbs):
            pointer = _at(parents, steps, sequence.number, token, 0)
            parent = tl.load(pointer, mask & (token >= 0), -1).to(tl.int64)
            parent = tl.where((parent >= 0) & (parent < token), parent, -1)
            token = tl.where(token < 0, token - 1, parent)
        token += climbs
    return token - distance


@triton.jit
def _outputs(
    tensors, strides, sizes, filter, history, block, first, last,
    TAPS: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Those of a sequence's tokens from `first` up to `last`, with a load for each tap."""
    weight, bias, steps = filter
    sequence, channel = history.sequence, block * TILE.channels + tl.arange(0, TILE.channels)[:, None]
    in_channels = channel < sizes.channels
    for start in range(first, last, TILE.tokens):
        token = start + tl.arange(0, TILE.tokens)[None, :].to(tl.int64)
        wanted = token < last
        live = history.live & in_channels & wanted
        z = zeros(TILE.channels, TILE.tokens)
        if bias is not None:
            z += tl.load(bias + channel * steps.bias, in_channels, 0.0)
        # Newest tap first, as in the bulk, so that decoding gives the same bits as one call.
        tap, source = weight + channel * steps.channel + tl.full((), TAPS - 1, tl.int64) * steps.tap, token
        for _ in tl.range(0, TAPS, loop_unroll_factor=min(TAPS, 4)):
            past = _recall(tensors, strides, sizes, history, channel, source, live)
            z += past * tl.load(tap, in_channels, 0.0)
            source = _earlier(tensors.parents, strides.parents, sequence, source, sizes.dilation, wanted)
            tap -= steps.tap
        gates = _read(tensors.post_gate, strides.post_gate, sequence, channel, token, live)
        residuals = _read(tensors.residual, strides.residual, sequence, channel, token, live)
        y = tl.where(live, taps.after_activation(activate(z, ACTIVATION, SLOPE), gates, residuals), 0.0)
        pointer = _at(tensors.output, strides.output, sequence.row, channel, sequence.start + token)
        tl.store(pointer, y, in_channels & wanted)


@triton.jit
def _write_row(tensors, strides, sizes, history, block, pool, steps, row, writes, TILE: tl.constexpr):
    """Write the history's last columns to a row, which may be the one that it is read from."""
    channel = block * TILE.channels + tl.arange(0, TILE.channels)[:, None]
    size, length = sizes.columns, history.sequence.length
    unchanged, newest = 0, 0
    if tensors.cache_seqlens is not None:  # a ring that stays in its row takes only the new tokens
        stays = (row == history.row) & (history.dropped == 0)
        unchanged, newest = tl.where(stays, tl.maximum(size - length, 0), 0), (history.oldest + length) % size
    for first in range(unchanged, size, TILE.columns):
        kept = first + tl.arange(0, TILE.columns)[None, :].to(tl.int64)
        mask = writes & (channel < sizes.channels) & (kept < size)
        # Columns move down, or up if more were dropped than came. Neither way is one read after its write.
        if tensors.rewind is not None:
            kept = tl.where(length < history.dropped, size - 1 - kept, kept)
        values = _recall(tensors, strides, sizes, history, channel, kept + length - size, mask)
        tl.debug_barrier()
        column = kept if tensors.cache_seqlens is None else _around(newest + kept, size)
        tl.store(_at(pool, steps, row, channel, column), values, mask)


@triton.jit
def _advance(tensors, strides, sizes, history, block, TILE: tl.constexpr):
    sequence, row, writes = history.sequence, history.row, history.live
    if tensors.final_state is not None:
        pool, steps = tensors.final_state, strides.final_state
        _write_row(tensors, strides, sizes, history, block, pool, steps, row, writes, TILE)
    elif TILE.in_place and tensors.parents is None:
        writes &= sequence.length > 0
        if tensors.write_indices is not None:
            row = _index(tensors.write_indices, strides.write_indices, sequence, writes)
            writes &= (row >= 0) & (row < sizes.rows)
        _write_row(tensors, strides, sizes, history, block, tensors.state, strides.state, row, writes, TILE)


@triton.jit
def _clear(output, steps, channels, stretch, TILE: tl.constexpr):
    channel = stretch.block * TILE.width + tl.arange(0, TILE.width)[:, None]
    for first in range(stretch.first, stretch.last, TILE.cleared):
        token = first + tl.arange(0, TILE.cleared)[None, :]
        mask = (channel < channels) & (token < stretch.last)
        tl.store(_at(output, steps, stretch.row, channel, token), 0.0, mask)


@triton.jit(do_not_specialize=["rows", "tokens"])
def causal_update(
    input,
    state,
    weight,
    bias,
    pre_gate,
    post_gate,
    residual,
    state_indices,
    cache_seqlens,
    cu_seqlens,
    has_initial_state,
    write_indices,
    rewind,
    parents,
    output,
    final_state,
    rows,
    tokens,
    channels,
    size,
    dilation,
    strides,
    filter_strides,
    split,
    bulk_sizes,
    lines,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    FILTER: tl.constexpr,
    BULK: tl.constexpr,
):
    tensors = UpdateTensors(
        input, state, pre_gate, post_gate, residual, output, final_state,
        state_indices, cache_seqlens, has_initial_state, write_indices, rewind, parents,
    )  # fmt: skip
    sizes, filter = PoolSizes(rows, channels, size, dilation), (weight, bias, filter_strides)
    program = tl.program_id(0)
    if split is not None:
        split = UpdateSplit(*decode(split, TILE.index))

    if split is None or program < split.heads:
        blocks = tl.cdiv(channels, TILE.channels)
        number, block = (program // blocks).to(TILE.index), (program % blocks).to(tl.int64)
        if split is None:
            sequence, exists, head = Sequence(number, number, tl.zeros_like(number), tokens), True, tokens
        else:
            sequence, exists = sequences.numbered(cu_seqlens, number, split), number < split.sequences
            head = tl.minimum(sequence.length, split.span)
        history = _history(tensors, strides, sizes, sequence, exists, TAPS)
        _outputs(tensors, strides, sizes, filter, history, block, 0, head, TAPS, ACTIVATION, TILE)
        _advance(tensors, strides, sizes, history, block, TILE)
    else:
        rest, across = program - split.heads, tl.cdiv(channels, TILE.width)
        owner, cell = sequences.in_slot(cu_seqlens, (rest // across).to(TILE.index), split, split.stretch)
        first = tl.maximum(cell, owner.start + split.span).to(tl.int64)
        last = tl.minimum(cell + split.stretch, owner.start + owner.length).to(tl.int64)
        if first < last:
            past = _history(tensors, strides, sizes, owner, owner.number < split.sequences, TAPS)
            stretch = Stretch(past.sequence.row, (rest % across).to(tl.int64), first, last)
            if not past.live:
                _clear(output, strides.output, channels, stretch, TILE)
            elif BULK is None:
                own, low, high = stretch.block, first - owner.start, last - owner.start
                _outputs(tensors, strides, sizes, filter, past, own, low, high, TAPS, ACTIVATION, TILE)
            else:
                operands = Lines(input, residual, None, output, pre_gate, post_gate)
                if BULK.along_tokens:
                    channels_first.filter_stretch(operands, lines, bulk_sizes, filter, stretch, FILTER, BULK)
                else:
                    channels_last.filter_stretch(operands, lines, bulk_sizes, filter, stretch, FILTER, BULK)
