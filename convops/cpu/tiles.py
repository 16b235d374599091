"""Plans for kernels/tiles.cpp, which takes every depthwise problem."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from convops import aten, geometry
from convops.cpu import launch
from convops.cpu.launch import as_sample, as_weight, ceil_div
from convops.family import Launch
from convops.problem import Backward, Conv, Spec, WeightGrad

Depthwise = Conv | WeightGrad | Backward

# A run's window must fit a 64-bit mask.
_MOST_TAPS, _MOST_STRIDE = 32, 4
AHEAD = 1
STAGED_GROUP = 1
_RUN = 16  # RUN in runs.h
# The floats of x in a tile. With its y it stays in the second-level cache.
TILE_FLOATS = 1 << 15
# The floats of a group's filters. They stay in the first-level cache.
FILTER_FLOATS = 1 << 13


class Axis(NamedTuple):
    """`Axis` in sweeps.h."""

    x_size: int = 1
    y_size: int = 1
    taps: int = 1
    stride: int = 1
    offset: int = 0
    dilation: int = 1

    def reach(self, extent: int) -> int:
        """The positions of x in a tile with this many of y."""
        return min(
            geometry.covered(extent, geometry.span(self.taps, self.dilation), self.stride), self.x_size
        )


def axes_of(problem: Depthwise) -> list[Axis]:
    if isinstance(problem, Backward):
        x, w, y = problem.input, problem.weight, problem.grad_output
    else:
        x, w, y = aten.relation(problem)
    fields = (x.shape[2:], y.shape[2:], w.shape[2:], problem.stride, problem.offset, problem.dilation)
    return [Axis(*values) for values in zip(*fields, strict=True)]


def _run_shape(width: Axis) -> tuple[int, int]:
    """TAPS and STRIDE of runs.h. A long filter goes in equal parts."""
    if width.dilation > 1 or width.stride > _MOST_STRIDE or width.taps == 1:
        return 1, 1
    if width.taps <= _MOST_TAPS:
        return width.taps, width.stride
    return max(n for n in range(1, _MOST_TAPS + 1) if width.taps % n == 0) if width.stride == 1 else 1, 1


def _extents(axes: Sequence[Axis], positions: int, overlap_costs: bool) -> list[int]:
    """The size of a tile of about this many positions. Rows are cut last, as they are what streams."""
    extents = [axis.y_size for axis in axes]
    for dim, axis in enumerate(axes):
        others = math.prod(axes[other].reach(extents[other]) for other in range(3) if other != dim)
        # Where neighbours copy or compute their overlap twice, it stays a small part of a tile.
        least = 4 * geometry.span(axis.taps, axis.dilation) // axis.stride if overlap_costs else 1
        tiles = ceil_div(axis.y_size, max(positions // others // axis.stride, least, 1))
        extents[dim] = ceil_div(axis.y_size, tiles)
    extents[2] = ceil_div(extents[2], _RUN) * _RUN
    return extents


def _kernel(
    problem: Depthwise, name: str, images: Sequence[Spec | None], tensors: Sequence[Spec | None]
) -> Launch:
    """`images` are those of the `tensors` that have x's or y's shape."""
    axes = [Axis()] * (3 - problem.rank) + axes_of(problem)
    (batch, channels), lanes = problem.input.shape[:2], launch.lanes()
    taps = math.prod(axis.taps for axis in axes)
    work = batch * channels * math.prod(axis.y_size for axis in axes) * taps
    present = [spec for spec in images if spec is not None]
    side_by_side = [channels >= lanes and spec.strides[1] == 1 for spec in present]
    specialised = work >= launch.SPECIALISED_WORK
    in_place = all(side_by_side) and len({spec.dtype for spec in present}) == 1
    element = problem.input.dtype if specialised and in_place else torch.float32
    in_place &= element == problem.input.dtype

    blocks = ceil_div(channels, lanes)
    group = max(FILTER_FLOATS // (taps * lanes), 1) if any(side_by_side) else STAGED_GROUP
    if not in_place:
        group = min(group, 128 // lanes)
    groups = ceil_div(blocks, group)
    group = ceil_div(blocks, groups)
    extents = _extents(axes, TILE_FLOATS // (group * lanes), not in_place or name == "ACTIVATED_BACKWARD")
    tiles = batch * math.prod(ceil_div(axis.y_size, n) for axis, n in zip(axes, extents, strict=True))
    parts = tiles if isinstance(problem, Conv) else launch.parts(tiles, groups, work)

    # Vectors that are a multiple of 1 KB apart fall in a few sets of the cache, which a long run overfills.
    aliased = in_place and all(spec.strides[-1] * spec.dtype.itemsize % 1024 == 0 for spec in present)
    longest_run = _RUN if specialised and not aliased else _RUN // 2
    ahead = AHEAD if launch.outgrows_cache(present) else 0
    run_taps, run_stride = _run_shape(axes[2]) if specialised else (1, 1)
    return launch.kernel(
        "tiles.cpp",
        {
            "PASS": name,
            "ELEMENT": launch.ELEMENTS[element],
            "TAPS": run_taps,
            "STRIDE": run_stride,
            "LONGEST_RUN": longest_run,
            "SPLIT": int(run_taps == 1 or run_taps != axes[2].taps),
        },
        work_per_item=work // (parts * groups),
        activation=None if isinstance(problem, WeightGrad) else problem.activation,
        slope=0 if isinstance(problem, WeightGrad) else problem.negative_slope,
        plan=(batch, channels, *(field for axis in axes for field in axis), *extents, ahead, group, parts),
        tensors=tensors,
    )


def plan(problem: Depthwise) -> Launch:
    p = problem
    if isinstance(p, Conv):
        tensors = [p.input, as_weight(p.weight), as_sample(p.bias), p.residual, p.output]
        return _kernel(p, "ADJOINT" if p.transposed else "FORWARD", (p.input, p.residual, p.output), tensors)
    if isinstance(p, WeightGrad):
        tensors = [p.grad_output, p.input, None, None, None, as_weight(p.grad_weight), None]
        run = _kernel(p, "BACKWARD", p.operands, tensors)
        return lambda input, grad_output, grad_weight: run(
            grad_output, input, None, None, None, grad_weight, None
        )
    tensors = [p.grad_output, p.input, as_weight(p.weight), as_sample(p.bias)]
    tensors += [p.grad_input, as_weight(p.grad_weight), as_sample(p.grad_bias)]
    name = "BACKWARD" if p.activation is None else "ACTIVATED_BACKWARD"
    return _kernel(p, name, (p.grad_output, p.input, p.grad_input), tensors)
