"""Which inputs a tile of outputs reads through a chunk of taps, worked out before compiling.

Strides, dilations and transposition all end here, as tables that the kernels unroll. A strided adjoint
thus does no work on zeros: a pair of an output and a tap that meets no input is not in its table.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from convops.core.problem import Ints

NOTHING = -1


class Dimension(NamedTuple):
    """One spatial dimension of the relation. The default stands in for one that a lower rank lacks."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    offset: int = 0
    transposed: bool = False

    @property
    def period(self) -> int:
        """An output meets an input through one tap in this many."""
        return self.stride // math.gcd(self.stride, self.dilation) if self.transposed else 1


class Phases(NamedTuple):
    """What a lane needs to find its own first tap, where a tile is too short to hold a whole stride."""

    stride: int
    dilation: int
    residue: int  # of the offset, modulo the stride
    common: int  # the greatest common divisor of the stride and the dilation
    inverse: int  # of dilation / common, modulo stride / common


class Axis(NamedTuple):
    """A dimension cut into tiles of outputs and chunks of taps. Each trip of a loop takes one chunk."""

    taps: int
    tile: int
    chunk: int
    trips: int
    tap_step: int  # from one trip's first tap to the next's
    tile_step: int  # inputs from one tile's patch to the next's
    trip_step: int  # inputs from one trip's patch to the next's
    reads: Ints  # the positions in the patch
    uses: tuple[Ints, ...]  # [output][tap] indexes `reads`, or is NOTHING
    always: int  # the taps of the last chunk
    vector: int  # every patch starts at a multiple of this
    phases: Phases | None

    @property
    def ragged(self) -> bool:
        """Whether the last chunk overhangs the filter."""
        return self.always < self.chunk

    @property
    def products(self) -> int:
        return sum(use != NOTHING for row in self.uses for use in row)


class Cut(NamedTuple):
    axis: Axis
    start: int  # of the first patch; apart from the axis so that paddings can share a compiled kernel


def cut(dimension: Dimension, tile: int, chunk: int, vector: int = 1) -> Cut | None:
    """None unless all tiles and trips share one table. `vector` is the widest load that rows allow."""
    taps, stride, dilation, offset, transposed = dimension
    trips = -(-taps // chunk)
    if transposed and (tile % stride or (trips > 1 and chunk % dimension.period)):
        return None

    def position(output: int, tap: int) -> int | None:
        if not transposed:
            return output * stride + tap * dilation - offset
        quotient, remainder = divmod(output + offset - tap * dilation, stride)
        return None if remainder else quotient

    table = [[position(output, tap) for tap in range(chunk)] for output in range(tile)]
    needed = sorted({p for row in table for p in row if p is not None})
    tile_step = tile // stride if transposed else tile * stride
    trip_step = 0 if trips == 1 else -chunk * dilation // stride if transposed else chunk * dilation
    vector = math.gcd(vector, tile_step, trip_step)
    start = needed[0] // vector * vector
    reads = [first + i for first, width in pieces(needed, vector) for i in range(width)]
    axis = Axis(
        taps=taps,
        tile=tile,
        chunk=chunk,
        trips=trips,
        tap_step=chunk,
        tile_step=tile_step,
        trip_step=trip_step,
        reads=tuple(p - start for p in reads),
        uses=tuple(tuple(NOTHING if p is None else reads.index(p) for p in row) for row in table),
        always=taps - (trips - 1) * chunk,
        vector=vector,
        phases=None,
    )
    return Cut(axis, start)


def cut_singly(dimension: Dimension) -> Cut:
    """One output and one tap at a time, which suits any stride."""
    if (plain := cut(dimension, 1, 1)) is not None:
        return plain
    taps, stride, dilation, offset, _ = dimension
    period, common = dimension.period, math.gcd(stride, dilation)
    axis = Axis(
        taps=taps,
        tile=1,
        chunk=1,
        trips=-(-taps // period),
        tap_step=period,
        tile_step=1,
        trip_step=-dilation // common,
        reads=(0,),
        uses=((0,),),
        always=1,
        vector=1,
        phases=Phases(stride, dilation, offset % stride, common, pow(dilation // common, -1, period)),
    )
    return Cut(axis, offset // stride)


class Piece(NamedTuple):
    first: int
    width: int


def pieces(positions: list[int] | Ints, vector: int) -> tuple[Piece, ...]:
    """The accesses that cover sorted positions: the narrowest in each aligned vector."""
    blocks: dict[int, list[int]] = {}
    for position in positions:
        blocks.setdefault(position // vector, []).append(position)
    widths = ((block[0], 1 << (block[0] ^ block[-1]).bit_length()) for block in blocks.values())
    return tuple(Piece(first // width * width, width) for first, width in widths)


class Product(NamedTuple):
    """Row-major indices into the tile, the chunk and the patch of inputs."""

    output: int
    tap: int
    input: int
    in_overhang: bool  # whether the last chunk lacks this tap


def products(height: Axis, width: Axis) -> list[Product]:
    return [
        Product(
            i * width.tile + j,
            a * width.chunk + b,
            row * len(width.reads) + column,
            a >= height.always or b >= width.always,
        )
        for (i, rows), (j, columns) in itertools.product(enumerate(height.uses), enumerate(width.uses))
        for (a, row), (b, column) in itertools.product(enumerate(rows), enumerate(columns))
        if NOTHING not in (row, column)
    ]


class Terms(NamedTuple):
    """For each sum, the indices of the left and of the right factors of its products."""

    left: tuple[Ints, ...]
    right: tuple[Ints, ...]


def terms(sums: int, triples: Iterable[tuple[int, int, int]]) -> Terms:
    """Group (sum, left, right) by the sum."""
    lefts: list[Ints] = [()] * sums
    rights = lefts.copy()
    for index, left, right in triples:
        lefts[index] += (left,)
        rights[index] += (right,)
    return Terms(tuple(lefts), tuple(rights))


class Patch(NamedTuple):
    """What a lane accesses of one plane: in each of `rows`, the columns of `pieces`."""

    rows: Ints
    pieces: tuple[Piece, ...]
    masked: bool = True


class Stencil(NamedTuple):
    """All that a kernel unrolls."""

    depth: Axis
    height: Axis
    width: Axis
    input: Patch
    chunk: Patch  # of the weight, or of its gradient
    tile: Patch  # of the output, or of its gradient
    residual: Patch
    terms: Terms
    overhang: Terms  # further terms, for all chunks but the last
    lanes: int
    channels: int  # of a lane
    fan_out: int  # outputs that share an input channel
    fan_in: int  # input channels that an output sums


def rectangle(rows: int, columns: int, vector: int = 1, masked: bool = True) -> Patch:
    return Patch(tuple(range(rows)), pieces(tuple(range(columns)), math.gcd(vector, columns)), masked)
