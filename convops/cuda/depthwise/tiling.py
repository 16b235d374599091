"""Choosing what one lane computes: its channels, its tile of outputs and its chunk of taps.

A lane is a thread. Lanes are numbered straight through the problem, so a channel count need not be a
power of two, and only a tile's overhang is wasted.

A *style* is a set of tile sides and an access width. Within a style the tile follows from the filter
alone, by an estimate of its instructions; the sizes only choose among a layout's few styles, which is
what bounds the number of compiled variants.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from convops.core import layout
from convops.core.problem import Conv, Ints, Relation, Spec, WeightGrad
from convops.cuda.depthwise import stencil
from convops.cuda.depthwise.stencil import Axis, Cut, Dimension
from convops.cuda.limits import VECTOR_BYTES, run_of

_REGISTERS = 180  # for values; addresses and masks take up to 60 more of a thread's 255
# Triton's time to compile grows as the product of the unrolled multiply-adds and accesses.
_PRODUCTS = 420
_ACCESSES = 76
_LONGEST_CHUNK = 16
# Multiply-adds that take a GPU less time than a launch does, so that no helping launch can pay.
_SMALL_PROBLEM = 2**21


class Style(NamedTuple):
    heights: Ints
    widths: Ints
    channels: int = 1  # of a lane, adjacent in memory
    columns: int = 1  # every row starts and ends on a multiple of this
    along_rows: bool = False  # whether neighbouring lanes share a row, rather than a pixel

    def access(self, itemsize: int) -> int:
        """The widest along a row."""
        return min(self.columns, VECTOR_BYTES // itemsize)


SMALL = Style((1, 2), (1, 2))
# Image sides are mostly 7 or 1 times a power of two.
_CHANNELS_LAST_SIDES = ((1, 2, 4, 8), (1, 2, 7, 14), (1, 7))
_CHANNELS_FIRST = {
    8: Style((1, 2, 4, 8), (8,), columns=8, along_rows=True),
    4: Style((1, 2, 4, 7), (4,), columns=4, along_rows=True),
    2: Style((1, 2, 7, 14), (2, 14), columns=2, along_rows=True),
    1: Style((1, 2, 7), (1, 2, 7), along_rows=True),
}


class Tiling(NamedTuple):
    style: Style
    cuts: tuple[Cut, ...]  # depth, height, width
    cost: float  # estimated instructions for an output

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(cut.axis for cut in self.cuts)

    def tiles(self, sizes: Ints) -> Ints:
        return tuple(-(-size // axis.tile) for size, axis in zip(sizes, self.axes, strict=True))


def spatial(values: Ints, absent: int = 1) -> Ints:
    """Per-dimension values of any rank as (depth, height, width)."""
    return (absent,) * (3 - len(values)) + values


def roles(problem: Relation) -> tuple[Spec, Spec]:
    """The tensor that tiles cut up, and the filter."""
    _, weight, y = problem.xwy
    return problem.output if isinstance(problem, Conv) else y, weight


def leader(problem: Relation) -> Spec:
    """The tensor whose layout the lanes follow."""
    return problem.output if isinstance(problem, Conv) else problem.xwy[0]


def is_small(problem: Relation) -> bool:
    tiled, weight = roles(problem)
    return tiled.numel * math.prod(weight.shape[2:]) <= _SMALL_PROBLEM


def multiplier(problem: Relation) -> int:
    return roles(problem)[1].shape[0] // problem.groups


def tilings(problem: Conv | WeightGrad, aligned: bool = True) -> list[Tiling]:
    """The best tiling of each style that fits, best first. `aligned` is about the tensors' addresses."""
    tiled, weight = roles(problem)
    sizes, gradient = spatial(tiled.shape[2:]), isinstance(problem, WeightGrad)
    transposed = isinstance(problem, Conv) and problem.transposed
    geometry = zip(weight.shape[2:], problem.stride, problem.dilation, problem.offset, strict=True)
    dimensions = (Dimension(),) * (3 - problem.rank) + tuple(Dimension(*d, transposed) for d in geometry)
    flat = (sizes[1] == 1, sizes[2] == 1)

    def best(style: Style) -> Tiling | None:
        return _best(style, dimensions, flat, problem.input.dtype.itemsize, gradient)

    def fits(tiling: Tiling) -> bool:
        # The weight gradient moves its last tile back inside the plane, so the plane must hold one.
        return not gradient or all(axis.tile <= size for axis, size in zip(tiling.axes, sizes, strict=True))

    def cost(tiling: Tiling) -> float:
        return tiling.cost * math.prod(tiling.tiles(sizes)) * math.prod(axis.tile for axis in tiling.axes)

    small = best(SMALL)
    assert small is not None
    if is_small(problem):
        return [small]
    found = [tiling for style in _styles(problem, aligned) if (tiling := best(style)) and fits(tiling)]
    return sorted(found, key=cost) or [small]


def _styles(problem: Conv | WeightGrad, aligned: bool) -> list[Style]:
    tiled, weight = roles(problem)
    residual = problem.residual if isinstance(problem, Conv) else None
    planes = [spec for spec in (problem.input, tiled, residual) if spec is not None]
    if not layout.is_channels_last(leader(problem)):
        # Only two widths of access, to bound the variants. Planes are often 14 wide. A filter beyond 5×5 is
        # bound by arithmetic, and gains more from the widest tile than from one that suits 28 columns.
        widths = (8, 4) if problem.rank == 1 else (8, 2) if math.prod(weight.shape[2:]) > 25 else (4, 2)
        whole = [n for n in widths if all(run_of(spec, -1) >= n for spec in planes)]
        return [_CHANNELS_FIRST[n] for n in (*(whole if aligned else ()), 1)]
    channels = 1
    if aligned and multiplier(problem) == 1:
        # With eight, a thread's registers would hold too small a tile to share its inputs.
        channels = next((n for n in (4, 2) if all(run_of(spec, 1) >= n for spec in planes)), 1)
    return [Style(sides, sides, channels) for sides in _CHANNELS_LAST_SIDES]


def _cuts(dimension: Dimension, sides: Ints, vector: int) -> list[Cut]:
    whole = dimension.stride if dimension.transposed else 1
    tiles = {tile for side in sides if (tile := math.lcm(side, whole)) <= max(sides) * 2}
    chunks = range(1, min(dimension.taps, _LONGEST_CHUNK) + 1)
    cuts = [
        cut
        for tile in sorted(tiles)
        for chunk in chunks
        if (cut := stencil.cut(dimension, tile, chunk, vector))
    ]
    return [*cuts, stencil.cut_singly(dimension)] if 1 in sides else cuts


@functools.lru_cache(1024)
def _best(
    style: Style, dimensions: tuple[Dimension, ...], flat: tuple[bool, bool], itemsize: int, gradient: bool
) -> Tiling | None:
    depth = stencil.cut_singly(dimensions[0])
    heights = _cuts(dimensions[1], (1,) if flat[0] else style.heights, 1)
    longer = (2 * style.widths[-1],) if flat[0] else ()  # a line's tile has only its width to grow in
    widths = _cuts(dimensions[2], (1,) if flat[1] else style.widths + longer, style.access(itemsize))
    found = (
        Tiling(style, (depth, height, width), cost)
        for height, width in itertools.product(heights, widths)
        if (cost := _estimate(style, (depth.axis, height.axis, width.axis), itemsize, gradient))
    )
    # A lane that finds its own phase idles where that phase has a tap fewer, so tables come first.
    return min(found, key=lambda t: (sum(axis.phases is not None for axis in t.axes), t.cost), default=None)


def _estimate(style: Style, axes: tuple[Axis, ...], itemsize: int, gradient: bool) -> float | None:
    """Issue slots for an output, or None if it would spill, compile slowly or overhang two ways."""
    depth, height, width = axes
    outputs, taps = height.tile * width.tile, height.chunk * width.chunk
    inputs = len(height.reads) * len(width.reads)
    # Inputs wait in registers as they were loaded, where a lone 16-bit value still takes a whole one.
    loaded = max(1.0, style.channels * itemsize / 4) if style.columns == 1 else itemsize / 4
    registers = (outputs + taps) * style.channels + inputs * loaded
    if registers > _REGISTERS or (height.ragged and width.ragged):
        return None
    products = height.products * width.products
    loads = len(height.reads) * len(stencil.pieces(width.reads, width.vector))
    stores = outputs // math.gcd(style.columns, width.tile)
    if products > _PRODUCTS or loads + taps + stores > _ACCESSES:
        return None

    # An access brings an address, a mask and a fill. Locating a tile takes a few divisions, and each
    # trip waits for its loads.
    access, locating, waiting, trips = 4, 160, 100, depth.trips * height.trips * width.trips
    each_trip = (products + inputs) * style.channels + (loads + len(height.reads)) * access
    each_tile = outputs * style.channels + (stores + height.tile) * access + locating
    if gradient:  # each chunk is another lane's, which loads the tile again
        instructions: float = trips * (each_trip + each_tile)
    else:
        instructions = trips * (each_trip + taps * 2 * style.channels + waiting) + each_tile
    if style.along_rows:
        # A warp's access spans 32 tiles. For each byte of a tile's width, the L1 cache takes about a
        # quarter of an issue slot to look up a load, and the L2 cache four slots to take a store.
        spans = trips * loads * width.tile_step / 4 + stores * width.tile * (trips / 4 if gradient else 4)
        instructions = max(instructions, spans * itemsize)
    return instructions / (outputs * style.channels)
