# mypy: ignore-errors
"""Which sequence a token belongs to, and which of its taps count.

A tile of places is (row, sequence, start, length, position, mask): the token `start + position` of a
row of the batch. A position from −span to −1 is a column of the sequence's initial state.
`extents` is (rows, their length, sequences, the stride of `cu_seqlens`).

`cu_seqlens` may hold anything. Every start and length is clamped into the row, and every token has one
owner whatever the offsets are, so wrong ones cause neither a stray access nor a race.
"""

import triton
import triton.language as tl

from convops.cuda.depthwise1d.taps import DEAD
from convops.cuda.scalars import offset_of, revealed


@triton.jit
def _offset(cu_seqlens, index, extents):
    _, length, sequences, stride = extents
    offset = tl.load(cu_seqlens + tl.minimum(index, sequences) * stride)
    return tl.minimum(tl.maximum(offset, 0), length).to(length.dtype)


@triton.jit
def owner(cu_seqlens, token, extents):
    """The last sequence that starts at or before a token, by bisection."""
    sequence, count = tl.zeros_like(token), extents[2]
    while count > 1:
        middle = sequence + count // 2
        sequence = tl.where(_offset(cu_seqlens, middle, extents) <= token, middle, sequence)
        count -= count // 2
    return sequence


@triton.jit
def place_of_token(cu_seqlens, index, extents):
    """Of the tokens of the batch, numbered row by row."""
    rows, length, _, _ = extents
    row, token = index // length, index % length
    if cu_seqlens is None:
        sequence, start, end = row, tl.zeros_like(row), tl.zeros_like(row) + length
    else:
        sequence = owner(cu_seqlens, token, extents)
        start = tl.minimum(_offset(cu_seqlens, sequence, extents), token)
        end = tl.maximum(_offset(cu_seqlens, sequence + 1, extents), token + 1)
    return row, sequence, start, end - start, token - start, row < rows


@triton.jit
def place_in_sequence(cu_seqlens, index, extents, slots):
    """Of the first `slots` positions of each sequence, numbered likewise. They may lie past its end."""
    _, length, sequences, _ = extents
    sequence, zero = index // slots, tl.zeros_like(index)
    if cu_seqlens is None:
        row, start, end = sequence, zero, zero + length
    else:
        row, start = zero, _offset(cu_seqlens, sequence, extents)
        end = tl.maximum(_offset(cu_seqlens, sequence + 1, extents), start)
    return row, sequence, start, end - start, index % slots, sequence < sequences


@triton.jit
def owns_tokens(cu_seqlens, place, extents):
    """Whether a sequence may write its tokens. Owners never fall along a row, so it tests only the ends."""
    _, sequence, start, length, _, mask = place
    if cu_seqlens is not None:
        mask &= owner(cu_seqlens, start, extents) == sequence
        mask &= owner(cu_seqlens, start + length - 1, extents) == sequence
    return mask


@triton.jit
def _id_at(seq_idx, strides, place, position):
    """The id of a token, which the initial state shares with the first; −1 past the end of the sequence."""
    row, _, _, length, _, mask = place
    mask &= position < length
    if seq_idx is None:
        return tl.where(mask, 0, -1)
    else:
        return tl.load(seq_idx + offset_of((row, tl.maximum(position, 0)), strides), mask, -1)


@triton.jit
def tap_counts(seq_idx, strides, place, output, source):
    """Whether the output at one position exists and takes the input at another, which may be in the state."""
    own = _id_at(seq_idx, strides, place, output)
    return (output >= 0) & (own >= 0) & (own == _id_at(seq_idx, strides, place, source))


@triton.jit
def marks_from(seq_idx, strides, place, first, earliest, COUNT: tl.constexpr, FILTER: tl.constexpr):
    """The marks of COUNT outputs, as `depthwise1d.taps` defines them. No tap counts before `earliest`."""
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
    sizes,
    id_strides,
    FILTER: tl.constexpr,
    DEAD_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Write the mark of each token. Heads are the tokens that see the initial state."""
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    place = place_of_token(cu_seqlens, index, revealed(sizes, INDEX))
    _, _, start, _, position, mask = place
    earliest = tl.where(start == 0, -FILTER.span, 0)  # a tap before the row may count: it is loaded as 0
    (mark,) = marks_from(seq_idx, id_strides, place, position, earliest, 1, FILTER)
    if DEAD_HEADS:
        mark = tl.where(position < FILTER.span, DEAD, mark)
    tl.store(marks + index, mark, mask)
