"""Plans for kernels/tiles.cpp, which takes every depthwise problem, and small groups."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from convops.core.axes import Axis, axes_of
from convops.core.family import Launch
from convops.core.geometry import ceil_div, covered
from convops.core.problem import Backward, Conv, Spec, WeightGrad
from convops.cpu import build, launch
from convops.cpu.depthwise import sheets
from convops.cpu.launch import Depthwise, as_sample, as_weight, images_of

# A tile costs more by degrees as it crowds the second-level cache: three times as much at this size.
TILE_BYTES = 1 << 21
# Starting a tile, and a stretch of memory, takes about as long as moving so many bytes.
TILE_OVERHEAD, _STRETCH_OVERHEAD = 1 << 13, 192
_ROW_OVERHEAD = 12  # the same for a row, in positions
# Memory delivers a piece of pace.h in the time of about so many multiply-adds of unsplit vectors.
_WORK_PER_PIECE = 40
# Tensors of fewer bytes are likely to be in the second-level cache, and are not prefetched.
NEAR_BYTES = 1 << 19
_FEWEST_ITEMS, _FEWEST_SHARED_CHANNELS = 16, 64
# Making pairs costs about as much as so many multiply-adds, and they need long runs.
FEWEST_SAVED_BY_PAIRS, _NARROWEST_PAIRED = 9, 11


def members_of(problem: Depthwise) -> tuple[int, int]:
    """The channels of a group in x and in y."""
    filters, x_members, *_ = problem.xwy[1].shape
    return x_members, filters // problem.groups


def _reach(axis: Axis, extent: int) -> int:
    """The positions of x in a tile with this many of y."""
    return max(min(covered(extent, axis.span, axis.stride), axis.x_size), extent)


def _tile(problem: Depthwise, axes: Sequence[Axis]) -> list[int]:
    """The blocks in a tile, and its positions of y: the whole sample, cut for as long as that costs less."""
    lanes, itemsize, members = launch.lanes(), problem.input.dtype.itemsize, members_of(problem)
    whole = [ceil_div(problem.groups, lanes), *(axis.y_size for axis in axes)]
    channels_last = any(spec.strides[1] == 1 and spec.shape[1] > 1 for spec in images_of(problem))
    backward = not isinstance(problem, Conv)
    recomputes = isinstance(problem, Backward) and problem.activation is not None

    def cost(tile: list[int]) -> float:
        blocks, *extents = tile
        x = math.prod(_reach(axis, n) for axis, n in zip(axes, extents, strict=True)) * members[0]
        y = math.prod(extents) * members[1]
        # The bytes of the tensors, and some for the stage of one block.
        size = (x * (1 + backward) + y) * lanes * (blocks * itemsize + 2)
        stretch = itemsize * members[0] * lanes * blocks if channels_last else itemsize
        is_cut = channels_last and blocks < whole[0]
        for dim in (2, 1, 0):
            if not is_cut:
                stretch *= _reach(axes[dim], extents[dim])
                is_cut = extents[dim] < axes[dim].y_size
        # Neighbours each stage their overlap, and may have to compute it too.
        overlap = (x / y) ** (3 if recomputes else 1)
        # What a channels-first tile pushes out of the cache comes back in order, and so more cheaply.
        share = size / TILE_BYTES / (1 if channels_last else 3)
        crowding = 1 + share + share**2 + TILE_OVERHEAD / size
        return overlap * crowding * (1 + _STRETCH_OVERHEAD / stretch) * (1 + _ROW_OVERHEAD / extents[2])

    def cut(tile: list[int], dim: int) -> list[int]:
        count = ceil_div(whole[dim], tile[dim]) * 3 // 2 + (tile[dim] == whole[dim])
        return [*tile[:dim], max(min(ceil_div(whole[dim], count), tile[dim] - 1), 1), *tile[dim + 1 :]]

    tile = whole
    while (best := min([tile, *(cut(tile, dim) for dim in range(4))], key=cost)) is not tile:
        tile = best
    return tile


def _is_paired(problem: Depthwise, axes: Sequence[Axis]) -> bool:
    """Whether to multiply two rows at once. The gradient before an activation is no bfloat16."""
    p, (depth, height, width) = problem, axes
    factors = [p.input, p.grad_output] if isinstance(p, WeightGrad) else [p.input, p.weight]
    if {spec.dtype for spec in factors} != {torch.bfloat16} or (isinstance(p, Backward) and p.activation):
        return False
    is_plain = (height.stride, height.dilation, width.stride, width.dilation) == (1, 1, 1, 1)
    saved = depth.taps * (height.taps // 2) * width.taps
    is_worth = saved >= FEWEST_SAVED_BY_PAIRS and min(width.x_size, width.y_size) >= _NARROWEST_PAIRED
    return is_plain and is_worth and build.multiplies_pairs_faster()


def _is_light(axes: Sequence[Axis]) -> bool:
    """Whether staging x would be a large part of the work. Each class of a row's taps is then one segment."""
    depth, height, width = axes
    rows = depth.taps * height.taps
    return width.dilation == 1 and width.taps <= 3 * width.stride and rows <= 3 * height.stride


def _kernel(problem: Depthwise, entry: str, tensors: Sequence[Spec | None]) -> Launch:
    p, images, axes, members = problem, images_of(problem), axes_of(problem), members_of(problem)
    if on_sheets := sheets.suit(p, axes):
        axes, tensors = [axes[0], axes[2], axes[1]], [sheets.turned(spec) for spec in tensors]
    block = 1 if on_sheets else launch.lanes()
    batch, blocks = p.input.shape[0], ceil_div(p.groups, block)
    work = batch * p.groups * math.prod(members) * math.prod(axis.y_size * axis.taps for axis in axes)
    bundle, *extents = (sheets.tile if on_sheets else _tile)(p, axes)
    tiles = batch * math.prod(ceil_div(axis.y_size, n) for axis, n in zip(axes, extents, strict=True))
    # A small batch is shared out by its channels, since other tiles would give other bits.
    wanted = ceil_div(min(_FEWEST_ITEMS, work // launch.WORK_PER_THREAD + 1), tiles)
    bundle = min(bundle, max(ceil_div(blocks, wanted), 1 if on_sheets else _FEWEST_SHARED_CHANNELS // block))
    bundles = ceil_div(blocks, bundle)
    parts = tiles if isinstance(p, Conv) else launch.parts(tiles, bundles, work)
    is_far = sum(spec.numel * spec.dtype.itemsize for spec in images) > NEAR_BYTES
    ways = (
        _WORK_PER_PIECE // (1 + build.splits_vectors()) * is_far,
        launch.outgrows_cache(images[-1:]),
        _is_paired(p, axes) and not on_sheets,
        _is_light(axes) and not on_sheets,
        on_sheets,
        sheets.margin(axes[1]),
    )
    return launch.kernel(
        "kernels/tiles.cpp",
        {},
        entry=entry,
        work_per_item=work // (parts * bundles),
        activation=None if isinstance(p, WeightGrad) else p.activation,
        slope=0 if isinstance(p, WeightGrad) else p.negative_slope,
        plan=(
            isinstance(p, Conv) and p.transposed,
            *(batch, p.groups, *members),
            *(field for axis in axes for field in (*axis, math.gcd(axis.stride, axis.dilation))),
            *(*extents, *ways, bundle, parts),
        ),
        tensors=tensors,
    )


def plan(problem: Depthwise) -> Launch:
    p = problem
    if isinstance(p, Conv):
        tensors = [p.input, as_weight(p.weight), as_sample(p.bias), p.residual, p.output]
        return _kernel(p, "convolve", tensors)
    if isinstance(p, WeightGrad):
        run = _kernel(
            p, "backward", [p.grad_output, p.input, None, None, None, as_weight(p.grad_weight), None]
        )
        return lambda x, y, grad_weight: run(y, x, None, None, None, grad_weight, None)
    tensors = [p.grad_output, p.input, as_weight(p.weight), as_sample(p.bias)]
    tensors += [p.grad_input, as_weight(p.grad_weight), as_sample(p.grad_bias)]
    return _kernel(p, "backward", tensors)
