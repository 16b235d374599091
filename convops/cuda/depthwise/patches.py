# mypy: ignore-errors
"""Patches of a plane, held in one thread's registers: loading, multiplying and storing them.

Triton has no per-thread arrays, so a patch is a tuple, in row-major order, of (lanes, channels) tensors
with a lane to each thread. Picking from a tuple costs nothing, where shifting a tensor would go through
shared memory. Accesses are wide along channels when a lane has several, and along the row otherwise.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import by_rows, decode, locate, stack, unsigned, unstack


class Dims(NamedTuple):
    depth: int
    height: int
    width: int


class Strides(NamedTuple):
    batch: int
    channel: int
    depth: int
    height: int
    width: int


@triton.jit
def dims(scalars, INDEX: tl.constexpr):
    return Dims(*decode(scalars, INDEX))


@triton.jit
def strides_of(scalars, INDEX: tl.constexpr):
    return Strides(*decode(scalars, INDEX))


@triton.jit
def _accesses(volume, strides, sizes, corner, live, PATCH: tl.constexpr):
    """The pointers and masks of a patch."""
    first = volume + locate(corner, (strides.depth, strides.height, strides.width))
    in_width = ()
    if PATCH.masked:
        # Unsigned, a negative coordinate is too large, so one comparison tests both ends.
        height, width = unsigned(sizes.height), unsigned(sizes.width)
        top, left = unsigned(corner.height), unsigned(corner.width)
        in_depth = (unsigned(corner.depth) < unsigned(sizes.depth)) & live
        for j in tl.static_range(len(PATCH.pieces)):
            in_width += (left + PATCH.pieces[j].first < width,)
    pointers, masks = (), ()
    for i in tl.static_range(len(PATCH.rows)):
        row = first + strides.height * PATCH.rows[i]
        if PATCH.masked:
            in_height = in_depth & (top + PATCH.rows[i] < height)
        for j in tl.static_range(len(PATCH.pieces)):
            pointer = row + strides.width * PATCH.pieces[j].first
            if PATCH.pieces[j].width > 1:
                pointer += tl.arange(0, PATCH.pieces[j].width)[None, :]
            pointers += (pointer,)
            if PATCH.masked:
                masks += (in_height & in_width[j],)
    return pointers, masks


@triton.jit
def inside(volume, strides, sizes, corner, live, PATCH: tl.constexpr):
    """Whether each value of a patch lies in the volume."""
    _, masks = _accesses(volume, strides, sizes, corner, live, PATCH)
    values = ()
    for i in tl.static_range(len(masks)):
        values += (masks[i],) * tl.constexpr(PATCH.pieces[i % len(PATCH.pieces)].width)
    return values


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
def load_taps(weight, strides, taps, channel, corner, PATCH: tl.constexpr):
    """One element at a time, since a weight's channels lie apart. It stays in the L1 cache."""
    SEVERAL: tl.constexpr = channel.shape[1] > 1
    filter = weight + by_rows(channel, SEVERAL) * strides.channel
    corner = Dims(*[by_rows(first, SEVERAL) for first in corner])
    return [by_rows(tap, SEVERAL) for tap in load_patch(filter, strides, taps, corner, True, PATCH)]


@triton.jit
def load_bias(bias, stride, channel, INDEX: tl.constexpr):
    SEVERAL: tl.constexpr = channel.shape[1] > 1
    if bias is None:
        return tl.zeros(channel.shape, tl.float32)
    else:
        values = tl.load(bias + by_rows(channel, SEVERAL) * decode(stride, INDEX)[0])
        return by_rows(values.to(tl.float32), SEVERAL)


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
            piece = stack(values[i * COLUMNS + PATCH.pieces[j].first :][: PATCH.pieces[j].width])
            tl.store(pointers[i * len(PATCH.pieces) + j], piece, masks[i * len(PATCH.pieces) + j])
