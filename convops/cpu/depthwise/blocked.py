"""The blocked layout, with a group in each lane: the size of a tile, and what need not be packed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from convops.core.axes import Axis
from convops.core.geometry import ceil_div, covered
from convops.core.problem import Backward, Conv, Relation, Spec, WeightGrad
from convops.cpu import build, launch

# A tile costs more by degrees as it crowds the second-level cache: three times as much at twice that size.
# No larger one has been timed.
CACHE_BYTES = min(torch.cpu.get_capabilities().get("l2_cache_size") or 1 << 20, 1 << 20)
# Starting a tile, and a contiguous span of memory, takes about as long as moving so many bytes.
TILE_OVERHEAD, _SPAN_OVERHEAD = 1 << 13, 192
_ROW_OVERHEAD = 12  # the same for a row, in positions
# A weight's gradient is summed in float32 along each dimension of a tile, so a longer one would lose digits.
_LONGEST_SUMMED = 512
_MOST_TAPS_IN_PLACE = 49
# Making pairs costs about as much as so many multiply-adds, and they need long runs.
FEWEST_SAVED_BY_PAIRS, NARROWEST_PAIRED = 9, 11


def channels_of_group(problem: Relation) -> tuple[int, int]:
    """In x and in y."""
    filters, x_channels, *_ = problem.xwy[1].shape
    return x_channels, filters // problem.groups


def _with_halo(axis: Axis, extent: int) -> int:
    """The positions of x in a tile with this many of y."""
    return max(min(covered(extent, axis.span, axis.stride), axis.x_size), extent)


def _cost(problem: Relation, axes: Sequence[Axis], blocks: int, extents: Sequence[int]) -> float:
    """Of each result, in tiles of this size."""
    p, (x_channels, y_channels), itemsize = problem, channels_of_group(problem), problem.xwy[0].dtype.itemsize
    x_extents = [_with_halo(axis, n) for axis, n in zip(axes, extents, strict=True)]
    x, y, groups = math.prod(x_extents) * x_channels, math.prod(extents) * y_channels, blocks * launch.lanes()
    channels_last = any(spec.strides[1] == 1 and spec.shape[1] > 1 for spec in launch.images_of(p))

    span = itemsize * x_channels * groups if channels_last else itemsize
    is_cut = channels_last and groups < p.groups
    for dim in (2, 1, 0):
        if not is_cut:
            span *= x_extents[dim]
            is_cut = extents[dim] < axes[dim].y_size
    # Neighbours each pack their halo, and may have to compute it too.
    halo = (x / y) ** (3 if isinstance(p, Backward) and p.activation else 1)
    # The bytes of the tensors, and some for a panel.
    size = (x * (1 if isinstance(p, Conv) else 2) + y) * (groups * itemsize + 2 * launch.lanes())
    # What a channels-first tile pushes out of the cache comes back in order, and so more cheaply. A light
    # channels-last one does little but wait for it.
    is_light = x_channels * math.prod(axis.taps * axis.dilation for axis in axes) <= 9
    share = size / CACHE_BYTES / (6 if not channels_last else 1 if is_light else 2)
    crowding = 1 + share + share**2 + TILE_OVERHEAD / size
    return halo * crowding * (1 + _SPAN_OVERHEAD / span) * (1 + _ROW_OVERHEAD / extents[2])


def tile(problem: Relation, axes: Sequence[Axis]) -> list[int]:
    """The groups in a tile, and its positions of y: the whole sample, cut for as long as that costs less."""
    whole = [ceil_div(problem.groups, launch.lanes()), *(axis.y_size for axis in axes)]

    def cut(sizes: list[int], dim: int) -> list[int]:
        count = ceil_div(whole[dim], sizes[dim]) * 3 // 2 + (sizes[dim] == whole[dim])
        return [*sizes[:dim], max(min(ceil_div(whole[dim], count), sizes[dim] - 1), 1), *sizes[dim + 1 :]]

    def cost(sizes: list[int]) -> float:
        return _cost(problem, axes, sizes[0], sizes[1:])

    sizes = whole
    if not isinstance(problem, Conv):
        sizes = [whole[0], *(ceil_div(n, ceil_div(n, _LONGEST_SUMMED)) for n in whole[1:])]
    while (best := min([sizes, *(cut(sizes, dim) for dim in range(4))], key=cost)) is not sizes:
        sizes = best
    return [sizes[0] * launch.lanes(), *sizes[1:]]


def is_paired(problem: Relation, axes: Sequence[Axis]) -> bool:
    """Whether to multiply two rows at once. The gradient before an activation is no bfloat16."""
    p, (x, w, y), (depth, height, width) = problem, problem.xwy, axes
    factors = {x.dtype, y.dtype} if isinstance(p, WeightGrad) else {x.dtype, w.dtype}
    if factors != {torch.bfloat16} or (isinstance(p, Backward) and p.activation):
        return False
    is_plain = (height.stride, height.dilation, width.stride, width.dilation) == (1, 1, 1, 1)
    saved = depth.taps * (height.taps // 2) * width.taps
    is_worth = saved >= FEWEST_SAVED_BY_PAIRS and min(width.x_size, width.y_size) >= NARROWEST_PAIRED
    return is_plain and is_worth and build.multiplies_pairs_faster()


def commutes(width: Axis) -> bool:
    """Whether the filter's rows are so wide that the source's had better be cut into segments."""
    return (width.stride, width.dilation) == (1, 1) and width.taps > max(width.x_size, width.y_size, 3)


def has_vectors(problem: Relation, spec: Spec) -> bool:
    """Whether each block of each position lies whole in memory."""
    return problem.depthwise and spec.strides[1] == 1 and problem.groups >= launch.lanes()


def reads_in_place(problem: Relation, axes: Sequence[Axis], spec: Spec) -> bool:
    """Whether a source had better be read where it lies. Each row of the filter loads it again."""
    depth, height, width = axes
    if not has_vectors(problem, spec) or width.dilation > 1:
        return False
    rows, is_forward = depth.taps * height.taps, isinstance(problem, Conv)
    is_light = rows <= 3 * height.stride and width.taps <= 3 * width.stride
    if spec.dtype != torch.float32:
        return is_light and is_forward and spec.dtype == torch.bfloat16
    # Vectors that are a multiple of 512 bytes apart fall in a few cache sets, which a run overfills.
    is_aliased = spec.strides[-1] * width.stride * 4 % 512 == 0
    return not is_aliased and (is_light or (is_forward and rows * width.taps <= _MOST_TAPS_IN_PLACE))


def panel_groups(problem: Relation, axes: Sequence[Axis]) -> int:
    """A channels-last panel takes whole cache lines, unless the filters of so many would crowd the cache."""
    x, lanes = problem.xwy[0], launch.lanes()
    is_small = math.prod(axis.taps for axis in axes) <= _MOST_TAPS_IN_PLACE
    return (
        max(launch.CACHE_LINE // x.dtype.itemsize, lanes) if has_vectors(problem, x) and is_small else lanes
    )
