# mypy: ignore-errors
"""Addressing the tiles of both kernels: a patch to a row, and positions around its corner to the columns.

Offsets are summed in vectors and scaled last, which is how Triton learns that they are aligned.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.banded.geometry import Plane
from convops.cuda.indexing import decode, within

# Positions to a step of summing again after an Inf or NaN, so that this does not set a kernel's registers.
FEW = tl.constexpr(16)


class Channel(NamedTuple):
    """One channel of a tensor."""

    base: tl.tensor  # the last vector boundary at or before its first element
    phase: tl.tensor  # how far before
    plane: Plane


class Corner(NamedTuple):
    """A patch, as a member of the stack that starts at (image, row, vector)."""

    image: tl.tensor
    row: tl.tensor
    vector: tl.tensor
    member: tl.tensor


class Position(NamedTuple):
    """Relative to a corner."""

    row: tl.tensor
    vector: tl.tensor
    lane: tl.tensor


@triton.jit
def channel_of(tensor, plane, channel, FORM: tl.constexpr, INDEX: tl.constexpr):
    """Only strides are ever wide: 64-bit coordinates would not fit in registers beside the sums."""
    wide, narrow = Plane(*decode(plane, INDEX)), Plane(*decode(plane, tl.int32))
    plane = Plane(wide.channel_stride, wide.image_stride, wide.row_stride, narrow.height, narrow.width)
    first = channel * plane.channel_stride
    phase = first % FORM.vector if FORM.ragged else 0
    return Channel(tensor + first // FORM.vector * FORM.vector, phase, plane)


@triton.jit
def _divide(n, divisor, magic, shift):
    """Quotient and remainder in four instructions; the hardware has no integer division."""
    quotient = ((tl.umulhi(n.to(tl.uint32), magic.to(tl.uint32)) + n) >> shift.to(tl.uint32)).to(tl.int32)
    return quotient, n - quotient * divisor


@triton.jit
def corner_of(stack, member, stacks, FORM: tl.constexpr):
    """Stacks past the end lie below the target."""
    row, column = _divide(stack, stacks.across, stacks.across_magic, stacks.across_shift)
    vector = column * (FORM.patch_columns // FORM.vector)
    if FORM.rank == 1:
        return Corner(0, row * FORM.stack, vector, member)
    else:
        row, image = _divide(row, stacks.images, stacks.images_magic, stacks.images_shift)
        return Corner(image * FORM.stack, row * FORM.patch_rows, vector, member)


@triton.jit
def corners(first_stack, STACKS: tl.constexpr, stacks, FORM: tl.constexpr):
    """The corners of the patches of STACKS stacks, along a tile's rows."""
    patch = tl.arange(0, STACKS * FORM.stack)[:, None]
    return corner_of(first_stack + patch % STACKS, patch // STACKS, stacks, FORM)


@triton.jit
def rectangle(ROWS: tl.constexpr, COLUMNS: tl.constexpr, FORM: tl.constexpr):
    """The positions of a rectangle, in row-major order along a tile's columns."""
    position = tl.arange(0, ROWS * COLUMNS)[None, :]
    vector, lane = position // FORM.vector, position % FORM.vector
    return Position(vector // (COLUMNS // FORM.vector), vector % (COLUMNS // FORM.vector), lane)


@triton.jit
def below(n, limit):
    """`within` in 32 bits, for a number that a wide phase has widened."""
    return within(n.to(tl.int32), limit.to(tl.int32))


@triton.jit
def is_tap(row, column, window):
    return below(row, window.tap_rows) & below(column, window.tap_columns)


@triton.jit
def locate(channel, corner, position, FORM: tl.constexpr):
    """The pointers of a tile, and whether their vectors touch the plane."""
    plane, row, vector = channel.plane, corner.row + position.row, corner.vector + position.vector
    # Two sums, so that the one that a loop leaves alone is hoisted out of it.
    offset = corner.image * plane.image_stride + corner.row * plane.row_stride + corner.vector
    offset += position.row * plane.row_stride + position.vector
    pointers = channel.base + (offset * FORM.vector + position.lane)
    if FORM.stack > 1:  # in 64 bits, so that a member's pointer is one addition from its stack's
        member_stride = plane.image_stride if FORM.rank == 2 else plane.row_stride
        pointers += tl.cast(corner.member, tl.int64) * member_stride * FORM.vector
    if FORM.rank == 1:
        row += corner.member
    vectors = (channel.phase + plane.width + FORM.vector - 1) // FORM.vector
    return pointers, below(row, plane.height) & below(vector, vectors)


@triton.jit
def in_row(channel, corner, position, FORM: tl.constexpr):
    """Whether each element is a column of the plane, which not all of a touching vector need be."""
    column = (corner.vector + position.vector) * FORM.vector + position.lane - channel.phase
    return below(column, channel.plane.width)


@triton.jit
def _zero_unless(keep, tile):
    """tl.where on 16-bit elements, two to an instruction instead of unpacking, selecting and packing each."""
    PAIRS: tl.constexpr = (tile.shape[0], tile.shape[1] // 2, 2)
    low, high = tl.split(tl.reshape(tile.to(tl.uint16, bitcast=True), PAIRS))
    keep_low, keep_high = tl.split(tl.reshape(keep, PAIRS))
    words = low.to(tl.uint32) | high.to(tl.uint32) << 16
    words &= keep_low.to(tl.uint32) * 0xFFFF + keep_high.to(tl.uint32) * 0xFFFF0000
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return tl.reshape(halves, tile.shape).to(tile.dtype, bitcast=True)


@triton.jit
def load(channel, corner, position, FORM: tl.constexpr):
    """A tile, with zeros outside the plane."""
    pointers, touches = locate(channel, corner, position, FORM)
    tile = tl.load(pointers, touches, 0.0)
    if FORM.ragged:  # the vector at either end of a row holds part of the next row
        tile = _zero_unless(in_row(channel, corner, position, FORM), tile)
    return tile


@triton.jit
def is_finite(tile):
    # For sm_100, Triton 3.6 cannot reduce a product's result all the way to a scalar.
    total = tl.sum(tl.sum(tile, 1, keep_dims=True), 0)
    return tl.abs(total.item()) < float("inf")
