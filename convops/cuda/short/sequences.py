# mypy: ignore-errors
"""Which sequence a token belongs to, and which of its taps count.

`cu_seqlens` may end before the row does. The tokens after that lie past the end of the last sequence.
It may also hold anything: every start and length is clamped into the row, and every token has one
owner whatever the offsets are, so wrong ones cause neither a stray access nor a race.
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


@triton.jit
def _offset(cu_seqlens, index, extents):
    offset = tl.load(cu_seqlens + tl.minimum(index, extents.sequences) * extents.offset_stride)
    return tl.minimum(tl.maximum(offset, 0), extents.length).to(extents.length.dtype)


@triton.jit
def packed_length(cu_seqlens, extents):
    return _offset(cu_seqlens, extents.sequences, extents)


@triton.jit
def _owner(cu_seqlens, token, extents):
    """The last sequence that starts at or before a token, by bisection."""
    sequence, count = tl.zeros_like(token), extents.sequences
    while count > 1:
        middle = sequence + count // 2
        sequence = tl.where(_offset(cu_seqlens, middle, extents) <= token, middle, sequence)
        count -= count // 2
    return sequence


@triton.jit
def place_of_token(cu_seqlens, index, channel, extents):
    """Of the tokens of the batch, numbered row by row."""
    row, token = index // extents.length, index % extents.length
    if cu_seqlens is None:
        sequence, start, end = row, tl.zeros_like(row), tl.zeros_like(row) + extents.length
    else:
        sequence = _owner(cu_seqlens, token, extents)
        start = tl.minimum(_offset(cu_seqlens, sequence, extents), token)
        end = tl.maximum(_offset(cu_seqlens, sequence + 1, extents), token + 1)
        end = tl.minimum(end, packed_length(cu_seqlens, extents))
    mask = row < extents.rows
    return Place(row, sequence, start, end - start, token - start, mask, channel, channel < extents.channels)


@triton.jit
def place_in_sequence(cu_seqlens, index, channel, extents, slots):
    """Of the first `slots` positions of each sequence, numbered likewise. They may lie past its end."""
    sequence, zero = index // slots, tl.zeros_like(index)
    if cu_seqlens is None:
        row, start, length = sequence, zero, zero + extents.length
    else:
        row, start = zero, _offset(cu_seqlens, sequence, extents)
        end = tl.minimum(_offset(cu_seqlens, sequence + 1, extents), packed_length(cu_seqlens, extents))
        length = tl.maximum(end - start, 0)
    mask = sequence < extents.sequences
    return Place(row, sequence, start, length, index % slots, mask, channel, channel < extents.channels)


@triton.jit
def owns_tokens(cu_seqlens, place, extents):
    """Whether a sequence may write its tokens. Owners never fall along a row, so it tests only the ends."""
    mask = place.mask
    if cu_seqlens is not None:
        mask &= _owner(cu_seqlens, place.start, extents) == place.sequence
        mask &= _owner(cu_seqlens, place.start + place.length - 1, extents) == place.sequence
    return mask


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
