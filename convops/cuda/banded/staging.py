# mypy: ignore-errors
"""The one layout copy, for a tensor whose rows cannot be read in vectors: channels-last, strided or odd."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from convops.core.family import Launch
from convops.core.problem import Spec
from convops.cuda.banded import tiles
from convops.cuda.banded.geometry import WIDEST, Geometry, packed, padded
from convops.cuda.launch import KernelLaunch, scratch

_TILE = 64  # 128 bytes, a cache line, along either side


class Strided(NamedTuple):
    channels: int
    height: int
    width: int
    channel_stride: int
    image_stride: int  # these three are in units of RUN elements, or of one
    row_stride: int
    column_stride: int


@triton.jit
def copy_planes(
    tensor,
    copy,
    sizes,
    INTO_COPY: tl.constexpr,
    RUN: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program moves TILE channels by TILE positions of an image between a tensor and its padded copy.

    The tensor's channels come in aligned runs of RUN adjacent elements; 0 means that they lie apart.
    """
    sizes = Strided(*tiles.unpacked(sizes, INDEX))
    row_vectors = tl.cdiv(sizes.width, VECTOR)
    vectors = sizes.height * row_vectors
    along, deep = tl.cdiv(vectors, TILE // VECTOR), tl.cdiv(sizes.channels, TILE)
    image, tile = tl.program_id(0) // (along * deep), tl.program_id(0) % (along * deep)
    channel = tile % deep * TILE + tl.arange(0, TILE)[:, None]
    position = tl.arange(0, TILE)[None, :]
    vector, lane = tile // deep * (TILE // VECTOR) + position // VECTOR, position % VECTOR
    row, column = vector // row_vectors, vector % row_vectors * VECTOR + lane

    offset = image * sizes.image_stride + row * sizes.row_stride + column * sizes.column_stride
    if RUN:
        tensor += offset * RUN + channel
        in_copy = (channel < sizes.channels // RUN * RUN) & (vector < vectors)
    else:
        tensor += offset + channel * sizes.channel_stride
        in_copy = (channel < sizes.channels) & (vector < vectors)
    copy += ((image * sizes.channels + channel) * vectors + vector) * VECTOR + lane
    in_tensor = in_copy & (column < sizes.width)
    if INTO_COPY:
        tl.store(copy, tl.load(tensor, in_tensor, 0.0), in_copy)
    else:
        tl.store(tensor, tl.load(copy, in_copy), in_tensor)


def _plan_copy(spec: Spec, geometry: Geometry, into_copy: bool) -> KernelLaunch:
    images, channels, *size = spec.shape
    strides = spec.squeezed.strides
    others = [strides[0], *[0, *strides[2:]][-2:]]
    run = 0 if strides[1] != 1 else WIDEST if math.gcd(channels, *others) % WIDEST == 0 else 1
    sizes = Strided(channels, *[1, *size][-2:], strides[1], *(stride // max(run, 1) for stride in others))
    programs = images * triton.cdiv(channels, _TILE) * triton.cdiv(math.prod(padded(spec).shape[2:]), _TILE)
    constants = {"INTO_COPY": into_copy, "RUN": run, "VECTOR": WIDEST, "TILE": _TILE, "INDEX": geometry.index}
    return KernelLaunch(copy_planes, (programs,), {"sizes": packed(sizes), **constants})


def around(
    launch: Launch, geometry: Geometry, operands: Sequence[Spec | None], result: Spec | None
) -> Launch:
    """Hand `launch` copies of the tensors that the geometry stages. None marks one that it never does."""
    if not geometry.staged:
        return launch
    copies = [
        (i, padded(spec).shape, _plan_copy(spec, geometry, into_copy=i < len(operands)))
        for i, spec in enumerate((*operands, result))
        if spec in geometry.staged
    ]

    def staged(*tensors):
        handed = list(tensors)
        for i, shape, copy in copies:
            handed[i] = scratch(shape, tensors[i].dtype, tensors[i].device)
            if i < len(operands):
                copy(tensors[i], handed[i])
        launch(*handed)
        if handed[-1] is not tensors[-1]:
            copies[-1][2](tensors[-1], handed[-1])

    return staged
