# mypy: ignore-errors
"""Which sequence a token belongs to, and which of its taps count.

`cu_seqlens` may end before the row does. The tokens after that make up one more sequence, which is dead.
It may also hold anything: `_bisect` cuts the row into sequences that neither overlap nor leave a gap
whatever the offsets are, so wrong ones cause no stray access, no race and no unwritten result.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import decode, locate
from convops.cuda.scalars import Scalars
from convops.cuda.short.taps import DEAD


@dataclass(frozen=True)
class PlaceTile:
    places: int
    channels: int
    index: tl.dtype


class Extents(NamedTuple):
    rows: int
    channels: int
    length: int
    sequences: int
    offset_stride: int  # of `cu_seqlens`
    taps: int
    dilation: int
    span: int
    first_part: int  # of the partial sums
    parts: int  # the programs that share a block of channels


class PlaceStrides(NamedTuple):
    input: Scalars
    initial_state: Scalars
    seq_idx: Scalars
    output: Scalars
    final_state: Scalars
    grad_output: Scalars
    grad_final_state: Scalars
    grad_input: Scalars
    grad_initial_state: Scalars
    pre_gate: Scalars
    post_gate: Scalars
    residual: Scalars
    grad_pre_gate: Scalars
    grad_post_gate: Scalars
    grad_residual: Scalars


class Place(NamedTuple):
    """Some channels of the token `start + position` of a row of the batch, in a tile of (places, channels).

    A position from −span to −1 is a column of the sequence's initial state.
    """

    row: tl.tensor
    sequence: tl.tensor
    start: tl.tensor
    length: tl.tensor  # of the sequence
    position: tl.tensor
    mask: tl.tensor
    channel: tl.tensor
    in_channels: tl.tensor


class Sequence(NamedTuple):
    number: tl.tensor
    row: tl.tensor  # of the batch
    start: tl.tensor
    length: tl.tensor


class Stretch(NamedTuple):
    """The tokens from `first` up to `last` of a row, in one block of channels."""

    row: tl.tensor
    block: tl.tensor
    first: tl.tensor
    last: tl.tensor


@triton.jit
def _bisect(cu_seqlens, extents, key, gap):
    """The last sequence whose start + number · gap is at most `key`, or without a gap, whose number is.

    Each offset is clamped between those met on the way to it. That way is the same for every key, so all
    searches agree on the offsets, and find them rising.
    """
    number, start, count = tl.zeros_like(key), tl.zeros_like(key), extents.sequences + 1
    end = start + extents.length
    while count > 1:
        middle = number + count // 2
        offset = tl.load(cu_seqlens + middle * extents.offset_stride)
        offset = tl.minimum(tl.maximum(offset, start), end).to(key.dtype)
        passed = (middle if gap is None else offset + middle * gap) <= key
        number = tl.where(passed, middle, number)
        start, end = tl.where(passed, offset, start), tl.where(passed, end, offset)
        count -= count // 2
    return Sequence(number, tl.zeros_like(key), start, end - start)


@triton.jit
def numbered(cu_seqlens, number, extents):
    if cu_seqlens is None:
        return Sequence(number, number, tl.zeros_like(number), tl.zeros_like(number) + extents.length)
    else:
        return _bisect(cu_seqlens, extents, number, None)


@triton.jit
def packed_length(cu_seqlens, extents):
    """Where the dead sequence starts. A row that is full needs no search."""
    end = extents.length
    if tl.load(cu_seqlens + extents.sequences * extents.offset_stride) < end:
        end = _bisect(cu_seqlens, extents, extents.sequences, None).start
    return end


@triton.jit
def in_slot(cu_seqlens, slot, extents, size):
    """A sequence, and the start of one of the cells of `size` tokens into which its row is cut.

    Packed, each cell has a slot, and one more for each sequence that starts in it. So the host can count the
    slots, and a slot's cell is its own number less its sequence's.
    """
    if cu_seqlens is None:
        cells = tl.cdiv(extents.length, size)
        return numbered(None, slot // cells, extents), slot % cells * size
    else:
        sequence = _bisect(cu_seqlens, extents, slot * size + (size - 1), size)
        return sequence, (slot - sequence.number) * size


@triton.jit
def place_of_token(cu_seqlens, index, channel, extents):
    """Of the tokens of the batch, numbered row by row. A dead one lies past the end of its sequence."""
    row, token = index // extents.length, index % extents.length
    if cu_seqlens is None:
        number, start, length = row, tl.zeros_like(row), tl.zeros_like(row) + extents.length
    else:
        number, _, start, length = _bisect(cu_seqlens, extents, token, 0)
        length = tl.where(number < extents.sequences, length, 0)
    mask = row < extents.rows
    return Place(row, number, start, length, token - start, mask, channel, channel < extents.channels)


@triton.jit
def place_in_sequence(cu_seqlens, index, channel, extents, slots):
    """Of the first `slots` positions of each sequence, numbered likewise. They may lie past its end."""
    number, row, start, length = numbered(cu_seqlens, index // slots, extents)
    mask = index // slots < extents.sequences
    return Place(row, number, start, length, index % slots, mask, channel, channel < extents.channels)


@triton.jit
def _id_at(seq_idx, strides, place, position):
    """The id of a token, which the initial state shares with the first; −1 past the end of the sequence."""
    mask = place.mask & (position < place.length)
    if seq_idx is None:
        return tl.where(mask, 0, -1)
    else:
        offset = locate((place.row, tl.maximum(position, 0)), decode(strides.seq_idx, place.row.dtype))
        return tl.load(seq_idx + offset, mask, -1)


@triton.jit
def tap_counts(seq_idx, strides, place, output, source):
    """Whether the output at one position exists and takes the input at another, which may be in the state."""
    own = _id_at(seq_idx, strides, place, output)
    return (output >= 0) & (own >= 0) & (own == _id_at(seq_idx, strides, place, source))


@triton.jit
def marks_from(seq_idx, strides, place, first, earliest, COUNT: tl.constexpr, FILTER: tl.constexpr):
    """The marks of COUNT outputs, as `taps.py` defines them. No tap counts before `earliest`."""
    SPAN: tl.constexpr = FILTER.span
    TAPS: tl.constexpr = FILTER.taps
    ids, marks = (), ()
    for i in tl.static_range(COUNT + SPAN):
        position = first + (i - SPAN)
        ids += (tl.where(position < earliest, -1, _id_at(seq_idx, strides, place, position)),)
    for o in tl.static_range(COUNT):
        mark = tl.where((first + o >= 0) & (ids[o + SPAN] >= 0), 0, DEAD)
        for k in tl.static_range(TAPS - 1):
            mark |= tl.where(ids[o + k * FILTER.dilation] == ids[o + SPAN], 0, 1 << k)
        marks += (mark,)
    return marks


@triton.jit
def mark_tokens(
    marks,
    cu_seqlens,
    seq_idx,
    extents,
    strides,
    FILTER: tl.constexpr,
    DEAD_HEADS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write the mark of each token. Heads are the tokens that see the initial state."""
    index = tl.program_id(0).to(TILE.index) * TILE.places + tl.arange(0, TILE.places)
    place = place_of_token(cu_seqlens, index, tl.zeros_like(index), Extents(*decode(extents, TILE.index)))
    earliest = tl.where(
        place.start == 0, -FILTER.span, 0
    )  # a tap before the row may count: it is loaded as 0
    (mark,) = marks_from(seq_idx, strides, place, place.position, earliest, 1, FILTER)
    if DEAD_HEADS:
        mark = tl.where(place.position < FILTER.span, DEAD, mark)
    tl.store(marks + index, mark, place.mask)
