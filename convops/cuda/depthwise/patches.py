# mypy: ignore-errors
"""Patches of a plane, held in one thread's registers: loading, multiplying and storing them.

Triton has no per-thread arrays, so a patch is a tuple, in row-major order, of (lanes, channels) tensors
with a lane to each thread. Picking from a tuple costs nothing, where shifting a tensor would go through
shared memory. Accesses are wide along channels when a lane has several, and along the row otherwise.
"""

import triton
import triton.language as tl

from convops.cuda.scalars import unsigned


@triton.jit
def digits(index, radices):
    """An index in a mixed radix, fastest digit first. There is one digit more than there are radices."""
    found = ()
    rest = unsigned(index)
    for i in tl.static_range(len(radices)):
        radix = radices[i].to(rest.dtype)
        quotient = rest // radix
        found += ((rest - quotient * radix).to(index.dtype),)
        rest = quotient
    found += (rest.to(index.dtype),)
    return found


@triton.jit
def _accesses(volume, strides, sizes, corner, live, PATCH: tl.constexpr):
    """The pointers and masks of a patch. `strides`, `sizes` and `corner` are (depth, height, width)."""
    first = volume + (corner[0] * strides[0] + corner[1] * strides[1] + corner[2] * strides[2])
    in_width = ()
    if PATCH.masked:
        # Unsigned, a negative coordinate is too large, so one comparison tests both ends.
        height, width, top, left = (
            unsigned(sizes[1]),
            unsigned(sizes[2]),
            unsigned(corner[1]),
            unsigned(corner[2]),
        )
        in_depth = (unsigned(corner[0]) < unsigned(sizes[0])) & live
        for j in tl.static_range(len(PATCH.pieces)):
            in_width += (left + PATCH.pieces[j][0] < width,)
    pointers, masks = (), ()
    for i in tl.static_range(len(PATCH.rows)):
        row = first + strides[1] * PATCH.rows[i]
        if PATCH.masked:
            in_height = in_depth & (top + PATCH.rows[i] < height)
        for j in tl.static_range(len(PATCH.pieces)):
            pointer = row + strides[2] * PATCH.pieces[j][0]
            if PATCH.pieces[j][1] > 1:
                pointer += tl.arange(0, PATCH.pieces[j][1])[None, :]
            pointers += (pointer,)
            if PATCH.masked:
                masks += (in_height & in_width[j],)
    return pointers, masks


@triton.jit
def unstack(stacked, CHANNELS: tl.constexpr):
    """A (lanes, CHANNELS · n) tensor as n of shape (lanes, CHANNELS), without leaving the thread."""
    if stacked.shape[1] == CHANNELS:
        return (stacked,)
    else:
        even, odd = tl.split(tl.reshape(stacked, (stacked.shape[0], stacked.shape[1] // 2, 2)))
        evens, odds = unstack(even, CHANNELS), unstack(odd, CHANNELS)
        values = ()
        for i in tl.static_range(len(evens)):
            values += (evens[i], odds[i])
        return values


@triton.jit
def stack(values):
    """The inverse of `unstack`."""
    for _ in tl.static_range(len(values).bit_length() - 1):
        pairs = ()
        for i in tl.static_range(len(values) // 2):
            pair = tl.join(values[i], values[i + len(values) // 2])
            pairs += (tl.reshape(pair, (pair.shape[0], pair.shape[1] * 2)),)
        values = pairs
    return values[0]


@triton.jit
def load_patch(volume, strides, sizes, corner, live, PATCH: tl.constexpr):
    """In fp32, with zeros outside the volume and in lanes that are not live."""
    pointers, masks = _accesses(volume, strides, sizes, corner, live, PATCH)
    values = ()
    for i in tl.static_range(len(pointers)):
        piece = tl.load(pointers[i], masks[i], 0.0) if PATCH.masked else tl.load(pointers[i])
        if piece.dtype == tl.bfloat16:
            # This takes one instruction. The conversion takes two for the upper half of a register.
            piece = (piece.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        else:
            piece = piece.to(tl.float32)
        values += unstack(piece, volume.shape[1]) if piece.shape[1] > volume.shape[1] else (piece,)
    return values


@triton.jit
def accumulate(sums, left, right, TERMS: tl.constexpr):
    updated = ()
    for i in tl.static_range(len(TERMS.left)):
        total = sums[i]
        for k in tl.static_range(len(TERMS.left[i])):
            total = tl.fma(left[TERMS.left[i][k]], right[TERMS.right[i][k]], total)
        updated += (total,)
    return updated


@triton.jit
def store_patch(volume, strides, sizes, corner, live, values, PATCH: tl.constexpr):
    """The patch has no gaps."""
    pointers, masks = _accesses(volume, strides, sizes, corner, live, PATCH)
    COLUMNS: tl.constexpr = len(values) // len(PATCH.rows)
    for i in tl.static_range(len(PATCH.rows)):
        for j in tl.static_range(len(PATCH.pieces)):
            piece = stack(values[i * COLUMNS + PATCH.pieces[j][0] :][: PATCH.pieces[j][1]])
            tl.store(pointers[i * len(PATCH.pieces) + j], piece, masks[i * len(PATCH.pieces) + j])
