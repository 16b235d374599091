"""Plans for kernels/tiles.cpp, which takes every depthwise problem."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from convops.core import geometry
from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Conv, Spec, WeightGrad
from convops.cpu import launch
from convops.cpu.launch import as_sample, as_weight, images_of

Depthwise = Conv | WeightGrad | Backward

# The floats of x in a tile. With its y, it stays in the second-level cache.
TILE_FLOATS = 1 << 15
# The floats of a group's filters, or of its copies of small images, which stay in the first-level cache.
GROUP_FLOATS = 1 << 13
# A run's window must fit a 64-bit mask.
_MOST_TAPS, _MOST_STRIDE = 32, 4
_LONGEST_RUN = 16


class Axis(NamedTuple):
    """`Axis` in sweeps.h."""

    x_size: int = 1
    y_size: int = 1
    taps: int = 1
    stride: int = 1
    offset: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return geometry.span(self.taps, self.dilation)

    def reach(self, extent: int) -> int:
        """The positions of x in a tile with this many of y."""
        return min(geometry.covered(extent, self.span, self.stride), self.x_size)


def axes_of(problem: Depthwise) -> list[Axis]:
    """Depth, height and width. Those that the problem lacks come first."""
    p = problem
    x, w, y = (p.input, p.weight, p.grad_output) if isinstance(p, Backward) else p.xwy
    fields = (x.shape[2:], y.shape[2:], w.shape[2:], p.stride, p.offset, p.dilation)
    return [Axis()] * (3 - p.rank) + [Axis(*values) for values in zip(*fields, strict=True)]


def _run_shape(width: Axis) -> tuple[int, int]:
    """TAPS and STRIDE of runs.h. A long filter goes in equal parts."""
    if width.stride == 1:
        return max(n for n in range(1, _MOST_TAPS + 1) if width.taps % n == 0), 1
    fits = 1 < width.taps <= _MOST_TAPS and width.stride <= _MOST_STRIDE and width.dilation == 1
    return (width.taps, width.stride) if fits else (1, 1)


def _variant(images: Sequence[Spec], width: Axis, in_place: bool) -> dict[str, int | str]:
    taps, stride = _run_shape(width)
    # Vectors that are a multiple of 512 bytes apart fall in a few cache sets, which a long run overfills.
    aliased = in_place and all(
        spec.strides[-1] * width.dilation * spec.dtype.itemsize % 512 == 0 for spec in images
    )
    return {
        "ELEMENT": launch.ELEMENTS[images[0].dtype if in_place else torch.float32],
        "TAPS": taps,
        "STRIDE": stride,
        "SPLIT": int(taps < width.taps),
        "LONGEST_RUN": _LONGEST_RUN // 2 if aliased else _LONGEST_RUN,
    }


_FOR_EVERY_PROBLEM: dict[str, int | str] = {
    "ELEMENT": "float",
    "TAPS": 1,
    "STRIDE": 1,
    "SPLIT": 1,
    "LONGEST_RUN": 8,
}


def _group(images: Sequence[Spec], axes: Sequence[Axis], in_place: bool, floats: int) -> int:
    """The blocks of channels in a tile."""
    lanes = launch.lanes()
    floats_per_channel = math.prod(axis.taps for axis in axes)
    if not any(spec.strides[1] == 1 for spec in images):  # whole planes, so that each is read in one stream
        floats_per_channel += math.prod(axis.x_size for axis in axes)
    elif not in_place:  # a few cache lines of each position
        floats_per_channel = max(floats_per_channel, floats // 128)
    blocks = ceil_div(images[0].shape[1], lanes)
    return ceil_div(blocks, ceil_div(blocks, max(floats // (floats_per_channel * lanes), 1)))


def _extents(axes: Sequence[Axis], positions: int, overlap_costs: bool) -> list[int]:
    """The size of a tile of about this many positions. Rows are cut last, as they are what streams."""
    extents = [axis.y_size for axis in axes]
    for dim, axis in enumerate(axes):
        others = math.prod(axes[other].reach(extents[other]) for other in range(3) if other != dim)
        # Where neighbours copy or compute their overlap twice, it stays a small part of a tile.
        least = 4 * axis.span // axis.stride if overlap_costs else 1
        tiles = ceil_div(axis.y_size, max(positions // others // axis.stride, least, 1))
        extents[dim] = ceil_div(axis.y_size, tiles)
    extents[2] = ceil_div(extents[2], _LONGEST_RUN) * _LONGEST_RUN
    return extents


def _kernel(problem: Depthwise, name: str, tensors: Sequence[Spec | None]) -> Launch:
    images, axes, lanes = images_of(problem), axes_of(problem), launch.lanes()
    batch, channels = problem.input.shape[:2]
    work = batch * channels * math.prod(axis.y_size * axis.taps for axis in axes)
    specialised = work >= launch.SPECIALISED_WORK
    dtype = problem.input.dtype if specialised else torch.float32
    in_place = channels >= lanes and all(spec.strides[1] == 1 and spec.dtype == dtype for spec in images)

    # In place, nothing is kept in the cache, and a wider group reads memory in longer stretches.
    has_scratch = not in_place or name == "ACTIVATED_BACKWARD"
    group = _group(images, axes, in_place, GROUP_FLOATS if has_scratch else 4 * GROUP_FLOATS)
    groups = ceil_div(channels, group * lanes)
    extents = _extents(axes, TILE_FLOATS // (group * lanes), has_scratch)
    tiles = batch * math.prod(ceil_div(axis.y_size, n) for axis, n in zip(axes, extents, strict=True))
    parts = tiles if isinstance(problem, Conv) else launch.parts(tiles, groups, work)
    prefetches = launch.outgrows_cache(images)
    return launch.kernel(
        "tiles.cpp",
        {"PASS": name, **(_variant(images, axes[2], in_place) if specialised else _FOR_EVERY_PROBLEM)},
        work_per_item=work // (parts * groups),
        activation=None if isinstance(problem, WeightGrad) else problem.activation,
        slope=0 if isinstance(problem, WeightGrad) else problem.negative_slope,
        plan=(
            batch,
            channels,
            *(field for axis in axes for field in axis),
            *extents,
            prefetches,
            group,
            parts,
        ),
        tensors=tensors,
    )


def plan(problem: Depthwise) -> Launch:
    p = problem
    if isinstance(p, Conv):
        tensors = [p.input, as_weight(p.weight), as_sample(p.bias), p.residual, p.output]
        return _kernel(p, "ADJOINT" if p.transposed else "FORWARD", tensors)
    if isinstance(p, WeightGrad):
        run = _kernel(
            p, "BACKWARD", [p.grad_output, p.input, None, None, None, as_weight(p.grad_weight), None]
        )
        return lambda x, y, grad_weight: run(y, x, None, None, None, grad_weight, None)
    tensors = [p.grad_output, p.input, as_weight(p.weight), as_sample(p.bias)]
    tensors += [p.grad_input, as_weight(p.grad_weight), as_sample(p.grad_bias)]
    return _kernel(p, "BACKWARD" if p.activation is None else "ACTIVATED_BACKWARD", tensors)
