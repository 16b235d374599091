# mypy: ignore-errors
"""Describing a problem's tensors to the kernels."""

from __future__ import annotations

import triton.language as tl

from convops.core.problem import Conv, Ints, Spec, WeightGrad
from convops.cuda import limits
from convops.cuda.depthwise.tiling import Tiling, roles, spatial
from convops.cuda.scalars import Scalar, fixed, varying

# Given no limit, ptxas may aim at a lower one for the sake of occupancy, and spill to meet it.
OPTIONS = {"num_stages": 1, "maxnreg": 255}


def per_dimension(values: Ints, absent: int = 1) -> tuple[Scalar, ...]:
    """(depth, height, width). The arithmetic of a dimension that the problem lacks compiles to nothing."""
    return (fixed(absent),) * (3 - len(values)) + tuple(map(varying, values))


def _knows_channels(tiling: Tiling) -> bool:
    """Whether the channel count is compiled in, so that a row's loads differ only in their immediates.

    That saves a tenth of the instructions, which is worth a kernel for each layer only where they set
    the speed: for a filter too long to be one chunk.
    """
    return tiling.style.channels > 1 and any(axis.trips > 1 for axis in tiling.axes)


def strides(spec: Spec, tiling: Tiling) -> tuple[Scalar, ...]:
    """(batch, channel, depth, height, width), with what the compiler must know to widen accesses."""
    style = tiling.style

    def described(dim: int) -> Scalar:
        stride, is_width = spec.strides[dim], dim == len(spec.shape) - 1
        is_unit = style.channels > 1 if dim == 1 else is_width and style.along_rows
        if (is_unit and stride == 1) or (is_width and stride == spec.shape[1] and _knows_channels(tiling)):
            return fixed(stride)
        return varying(stride if spec.shape[dim] > 1 else 0, max(style.channels, style.columns))

    batch, channel, *others = map(described, range(len(spec.shape)))
    return batch, channel, *[fixed(0)] * (3 - len(others)), *others


def starts(tiling: Tiling, rank: int) -> tuple[Scalar, ...]:
    known = [varying(cut.start, cut.axis.vector) for cut in tiling.cuts]
    return (*[fixed(0)] * (3 - rank), *known[3 - rank :])


def index_type(problem: Conv | WeightGrad, tiling: Tiling) -> tl.dtype:
    """A patch's corner may lie far out in the padding, where its offset exceeds that of any element."""
    tiles = tiling.tiles(spatial(roles(problem)[0].shape[2:]))
    reach = 0
    for (axis, start), count, stride in zip(
        tiling.cuts, tiles, spatial(problem.input.strides[2:], 0), strict=True
    ):
        farthest = abs(start) + count * axis.tile_step + axis.trips * abs(axis.trip_step) + axis.reads[-1]
        reach += farthest * max(stride, 1) + axis.tap_step**2
    return tl.int64 if limits.needs_64_bits(problem) or limits.is_wide(reach) else tl.int32


def packed_strides(taps: Ints, channels: int, tiling: Tiling) -> tuple[Scalar, ...]:
    """(channel, depth, height, width) of a contiguous (*taps, channels) workspace."""
    steps = (taps[1] * taps[2] * channels, taps[2] * channels, channels)
    if _knows_channels(tiling):
        return fixed(1), *map(fixed, steps)
    return fixed(1), *(varying(step, tiling.style.channels) for step in steps)
