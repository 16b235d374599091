# mypy: ignore-errors
"""Addressing the tiles of both kernels: a patch to a row, and positions around its corner to the columns.

Offsets are summed in vectors and scaled last, which is how Triton learns that they are aligned.
"""

import triton
import triton.language as tl

from convops.cuda.banded.geometry import Plane

# Positions to a step of summing again after an Inf or NaN, so that this does not set a kernel's registers.
FEW = tl.constexpr(16)


@triton.jit
def unpacked(sizes, INDEX: tl.constexpr = tl.int32):
    """The inverse of `geometry.packed`."""
    return [(n >> 2).to(INDEX) for n in sizes]


@triton.jit
def unpacked_plane(plane, INDEX: tl.constexpr):
    """Only strides are ever wide: 64-bit coordinates would not fit in registers beside the sums."""
    wide, narrow = Plane(*unpacked(plane, INDEX)), Plane(*unpacked(plane))
    return Plane(wide.channel_stride, wide.image_stride, wide.row_stride, narrow.height, narrow.width)


@triton.jit
def divide(n, divisor, magic, shift):
    """Quotient and remainder in four instructions; the hardware has no integer division."""
    quotient = (tl.umulhi(n.to(tl.uint32) * 2, magic.to(tl.uint32)) >> shift.to(tl.uint32)).to(tl.int32)
    return quotient, n - quotient * divisor


@triton.jit
def corner_of(stack, member, stacks, FORM: tl.constexpr):
    """A patch as (image, row, vector) of its stack, and member. Stacks past the end lie below the target."""
    row, column = divide(stack, stacks.across, stacks.across_magic, stacks.across_shift)
    vector = column * (FORM.patch_columns // FORM.vector)
    if FORM.rank == 1:
        return 0, row * FORM.stack, vector, member
    else:
        row, image = divide(row, stacks.images, stacks.images_magic, stacks.images_shift)
        return image * FORM.stack, row * FORM.patch_rows, vector, member


@triton.jit
def corners(first_stack, STACKS: tl.constexpr, stacks, FORM: tl.constexpr):
    """The corners of the patches of STACKS stacks, along a tile's rows."""
    patch = tl.arange(0, STACKS * FORM.stack)[:, None]
    return corner_of(first_stack + patch % STACKS, patch // STACKS, stacks, FORM)


@triton.jit
def rectangle(ROWS: tl.constexpr, COLUMNS: tl.constexpr, FORM: tl.constexpr):
    """(row, vector, lane) of each position of a rectangle, in row-major order along a tile's columns."""
    position = tl.arange(0, ROWS * COLUMNS)[None, :]
    vector = position // FORM.vector
    return vector // (COLUMNS // FORM.vector), vector % (COLUMNS // FORM.vector), position % FORM.vector


@triton.jit
def channel_start(tensor, plane, channel, FORM: tl.constexpr):
    """The last vector boundary at or before a channel's first element, and the phase: how far before."""
    first = channel * plane.channel_stride
    phase = 0
    if FORM.ragged:
        phase = first % FORM.vector
    return tensor + first // FORM.vector * FORM.vector, phase


@triton.jit
def below(n, limit):
    """0 ≤ n < limit, in one comparison."""
    return n.to(tl.uint32) < limit.to(tl.uint32)


@triton.jit
def is_tap(row, column, window):
    return below(row, window.tap_rows) & below(column, window.tap_columns)


@triton.jit
def locate(start, plane, corner, position, FORM: tl.constexpr):
    """The pointers of a tile, and whether their vectors touch the plane."""
    base, phase = start
    row, vector = corner[1] + position[0], corner[2] + position[1]
    # Two sums, so that the one that a loop leaves alone is hoisted out of it.
    offset = corner[0] * plane.image_stride + corner[1] * plane.row_stride + corner[2]
    offset += position[0] * plane.row_stride + position[1]
    pointers = base + (offset * FORM.vector + position[2])
    if FORM.stack > 1:  # in 64 bits, so that a member's pointer is one addition from its stack's
        pointers += (
            tl.cast(corner[3], tl.int64)
            * (plane.image_stride if FORM.rank == 2 else plane.row_stride)
            * FORM.vector
        )
    if FORM.rank == 1:
        row += corner[3]
    vectors = (phase + plane.width + FORM.vector - 1) // FORM.vector
    return pointers, below(row, plane.height) & below(vector, vectors)


@triton.jit
def in_row(start, plane, corner, position, FORM: tl.constexpr):
    """Whether each element is a column of the plane, which not all of a touching vector need be."""
    return below((corner[2] + position[1]) * FORM.vector + position[2] - start[1], plane.width)


@triton.jit
def _zero_unless(keep, tile):
    """tl.where on 16-bit elements, two to an instruction instead of unpacking, selecting and packing each."""
    PAIRS: tl.constexpr = (tile.shape[0], tile.shape[1] // 2, 2)
    low, high = tl.split(tl.reshape(tile.to(tl.uint16, bitcast=True), PAIRS))
    keep_low, keep_high = tl.split(tl.reshape(keep, PAIRS))
    words = low.to(tl.uint32) | high.to(tl.uint32) << 16
    words &= keep_low.to(tl.uint32) * 0xFFFF + keep_high.to(tl.uint32) * 0xFFFF0000
    return tl.reshape(tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)), tile.shape).to(
        tile.dtype, bitcast=True
    )


@triton.jit
def load(start, plane, corner, position, FORM: tl.constexpr):
    """A tile, with zeros outside the plane."""
    pointers, touches = locate(start, plane, corner, position, FORM)
    tile = tl.load(pointers, touches, 0.0)
    if FORM.ragged:  # the vector at either end of a row holds part of the next row
        tile = _zero_unless(in_row(start, plane, corner, position, FORM), tile)
    return tile


@triton.jit
def is_finite(tile):
    # For sm_100, Triton 3.6 cannot reduce a product's result all the way to a scalar.
    total = tl.sum(tl.sum(tile, 1, keep_dims=True), 0)
    return tl.abs(total.item()) < float("inf")
