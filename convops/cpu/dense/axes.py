"""Each axis of a convolution as Toom-Cook sees it: a sum of short filters at stride 1.

- A dilation is so many interleaved problems, one for each *residue*. A *column* is a position of one of them.
- A long filter is cut into *pieces*, and so is a strided one, whose pieces take every stride-th column. The
  pieces join the sum over channels.
- The adjoint of a strided filter has a *phase* for each position within a stride, with its own taps on the
  same windows. The phases join the filters.

A *tile* is `outputs` neighbouring outputs of each phase. With one point the transform is the identity: each
tap is a piece, and each output a tile.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from convops.core import axes
from convops.core.geometry import ceil_div
from convops.cpu.dense import points as toom_cook


class Side(NamedTuple):
    """How tiles lie on the input or the output."""

    size: int
    start: int  # the position of the first tile's first column
    pitch: int  # columns from one tile to the next
    extent: int  # columns in a tile; of the output's depth and height, those of one phase


class Axis(NamedTuple):
    input: Side
    output: Side
    dilation: int
    tiles: int
    points: int
    outputs: int
    taps: int  # of a piece
    stride: int
    pieces: int
    phases: int
    narrowest: int  # columns in the window of the phase with the fewest taps
    first_window: int  # 1 if such phases of the first output are cut off: its window then holds the second's
    # Column c of a window meets, in phase p, tap first_tap + c × tap_step + p of the weight's `filter_size`.
    filter_size: int
    first_tap: int
    tap_step: int
    products: int  # for one tile, channel and filter
    amplification: float


def split(axis: axes.Axis, transposed: bool, is_width: bool, points: int, taps: int) -> Axis:
    """By F(points − taps + 1, taps). The axis has a stride or a dilation, but not both."""
    size, dilation, outputs = axis.taps, axis.dilation, points - taps + 1
    if transposed:
        # x[o·s + k − offset] takes y[o]·w[k]. Windows begin at the last taps, so only their ends lack any.
        stride, phases, width = 1, axis.stride, ceil_div(size, axis.stride)
        sizes, first_tap, tap_step = (axis.y_size, axis.x_size), size - phases, -phases
        start, remainder = divmod(axis.offset - first_tap * dilation, phases)
        starts = (start, -remainder)
    else:
        stride, phases, width = axis.stride, 1, size
        sizes, first_tap, tap_step, starts = (axis.x_size, axis.y_size), 0, 1, (-axis.offset, 0)
    columns = [column for column in range(width) if column // stride % taps == 0]  # where pieces start
    pitch = outputs * phases
    whole, rest = divmod(sizes[1] - starts[1], pitch * dilation)
    lengths = [len(range(first, size, axis.stride)) for first in range(axis.stride)]
    return Axis(
        input=Side(sizes[0], starts[0], outputs * stride, columns[-1] + stride * (points - 1) + 1),
        output=Side(sizes[1], starts[1], pitch, pitch if is_width else outputs),
        dilation=dilation,
        tiles=whole * dilation + min(rest, dilation),
        points=points,
        outputs=outputs,
        taps=taps,
        stride=stride,
        pieces=len(columns),
        phases=phases,
        narrowest=size // phases,
        first_window=(size - starts[1]) // phases - size // phases,
        filter_size=size,
        first_tap=first_tap,
        tap_step=tap_step,
        products=sum(
            ceil_div(n, taps) * points - (n % taps > 0) for n in lengths
        ),  # a short piece has none at ∞
        amplification=toom_cook.amplification(points, taps),
    )


@functools.lru_cache(1024)
def choices(axis: axes.Axis, transposed: bool, is_width: bool) -> list[Axis]:
    """The identity, and then each split that multiplies less than all with fewer points."""
    found = [split(axis, transposed, is_width, 1, 1)]
    longest = ceil_div(axis.taps, axis.stride)
    for points in toom_cook.PAIRS:
        lengths = {ceil_div(longest, pieces) for pieces in range(1, longest + 1)} & set(range(2, points))
        splits = [split(axis, transposed, is_width, points, taps) for taps in lengths]
        best = min(splits, key=lambda a: (a.tiles * a.products, a.pieces), default=found[-1])
        if best.tiles * best.products < found[-1].tiles * found[-1].products:
            found.append(best)
    return found
