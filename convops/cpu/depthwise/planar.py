"""The planar layout, with neighbouring positions of one channel in the lanes: when it wins, and its tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convops.core.axes import Axis
from convops.core.geometry import ceil_div
from convops.core.problem import Conv, Relation, Spec
from convops.cpu import launch

# The cost of a vector of results, in multiply-adds, as fitted to timings with AVX2 and AVX-512: of packing it
# with and without transposes, and of a tap whose loads are not aligned.
TRANSPOSING, _COPYING, _UNALIGNED_TAP = 20, 6, 1.2
_COLUMN, _CORRELATED_COLUMN = 170, 320  # of starting a column of vectors
# The most positions in a tile, and in one of its planes; and the bytes that are worth an item.
VOLUME, PLANE, _TILE_BYTES = 1 << 15, 1 << 13, 1 << 14
VECTORS_PER_TAP = 4  # of results, at least, since each tap is first spread over a vector
_CHANNELS_IN_A_CUT_TILE = 4  # which share its tables
_WIDEST = 1 << 14  # a row is never cut, and its share of a weight's gradient is summed in float32


def _paddings(axis: Axis) -> tuple[int, int]:
    return axis.offset, axis.y_size + axis.span - axis.offset - axis.x_size


def margin(axis: Axis) -> int:
    """The zeros that the convolution or its adjoint reads beside a row."""
    return max(max(padding, axis.span - padding) for padding in _paddings(axis))


def _lanes_per_element(count: int) -> float:
    return ceil_div(count, launch.lanes()) * launch.lanes() / count


def suits(problem: Relation, axes: Sequence[Axis]) -> bool:
    """Whether the layout can run the problem, and is faster than the blocked one."""
    p, (_, height, width) = problem, axes
    positions = p.xwy[0].shape[0] * math.prod(axis.y_size for axis in axes)
    if not (
        (p.depthwise and p.rank > 1)
        and all(spec.strides[-1] == 1 for spec in launch.images_of(p))
        and width.stride == 1
        and all(0 <= padding <= width.span for padding in _paddings(width))
        and max(launch.lanes(), margin(width)) <= min(width.x_size, width.y_size) <= _WIDEST
        and positions >= VECTORS_PER_TAP * launch.lanes() * math.prod(axis.taps for axis in axes)
    ):
        return False
    taps, column = height.taps * width.taps, _COLUMN if isinstance(p, Conv) else _CORRELATED_COLUMN
    cost = (_UNALIGNED_TAP * taps + _COPYING + column / height.y_size) * _lanes_per_element(width.y_size)
    return cost < (taps + TRANSPOSING) * _lanes_per_element(p.groups)


def transposed(spec: Spec | None) -> Spec | None:
    """With its height and width exchanged, as the kernel has the height in its lanes."""
    if spec is None or len(spec.shape) < 4:
        return spec
    shape, strides = ((*values[:-2], values[-1], values[-2]) for values in (spec.shape, spec.strides))
    return Spec(shape, strides, spec.dtype)


def tile(problem: Relation, axes: Sequence[Axis]) -> list[int]:
    """The channels in a tile, and its positions of y along the exchanged axes. The height is never cut."""
    whole = depth, height, width = [axis.y_size for axis in axes]
    while width >= 32 and (height * width > PLANE or depth * height * width > VOLUME):
        width = ceil_div(width, 2)
    while depth >= 16 and depth * height * width > VOLUME:
        depth = ceil_div(depth, 2)
    if [depth, height, width] != whole:
        return [_CHANNELS_IN_A_CUT_TILE, depth, height, width]
    return [ceil_div(_TILE_BYTES, math.prod(whole) * problem.xwy[0].dtype.itemsize), *whole]
