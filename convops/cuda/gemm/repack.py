# mypy: ignore-errors
"""The layout copy, which puts channels side by side so that a GEMM can fetch them 128 bits at a time.

A GEMM reads each element once for every tap and every tile of its other operand, at offsets that
shift with the tap, so only channels can form aligned runs. One pass through memory buys that.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from convops.core import layout
from convops.core.problem import Ints, Spec
from convops.cuda.gemm import indexing
from convops.cuda.gemm.indexing import Access, load, locate, store, unravel
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.scalars import decode, encode, within

Prepare = Callable[[Tensor], Tensor]


@triton.jit
def repack(
    source,
    target,
    sizes,
    strides,
    channels,
    width,
    BUNDLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    READ: tl.constexpr,
    WRITE: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Copy (*sizes, channels) into a contiguous matrix with a row for each position, a tile at a time.

    Rows are `width` long and padded with zeros. With a BUNDLE they hold that many blocks of channels, and
    the first coordinate says which block is filled.
    """
    sizes, strides = decode(sizes, INDEX), decode(strides, INDEX)
    channels, width = tl.cast(channels, INDEX), tl.cast(width, INDEX)
    tile = unravel(tl.program_id(0).to(INDEX), (0, (width + COLUMNS - 1) // COLUMNS))
    row = tile[0] * ROWS + tl.arange(0, ROWS)
    column = tile[1] * COLUMNS + tl.arange(0, COLUMNS)
    position = unravel(row, sizes)
    in_target = (position[0] < sizes[0])[:, None] & (column < width)[None, :]

    block = position[0] % BUNDLE * channels
    in_source = in_target & within(column[None, :] - block[:, None], channels)
    values = load(
        source, locate(position, strides) - block * strides[-1], column * strides[-1], in_source, READ
    )
    store(target, row * width, column, values, in_target, WRITE)


_TILE = 8192  # 32 elements a thread: four 128-bit loads of each are in flight


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def merged(sizes: Ints, strides: Ints) -> tuple[Ints, Ints]:
    """Join the dimensions after the first that are contiguous with each other."""
    dims = [(sizes[0], strides[0]), (1, 0)]
    for size, stride in zip(sizes[1:], strides[1:], strict=True):
        if size > 1 and (dims[-1][0] == 1 or dims[-1][1] == size * stride):
            dims[-1] = (dims[-1][0] * size, stride)
        elif size > 1:
            dims.append((size, stride))
    return tuple(zip(*dims, strict=True))


def plan_repack(source: Spec, dim: int, width: int, index: tl.dtype, bundle: int = 1) -> tuple[Spec, Prepare]:
    """A dense copy whose fastest dimension is `dim`, padded to `width`, and the function that makes it."""
    order = [other for other in range(len(source.shape)) if other != dim]
    sizes, strides = merged(*(tuple(of[other] for other in order) for of in (source.shape, source.strides)))
    channels, channel_stride = source.shape[dim], source.strides[dim]
    along_rows = channel_stride > strides[-1] > 0
    run = indexing.run_length(strides[-1], (sizes[-1], *strides[:-1], channel_stride))
    columns = min(triton.next_power_of_2(width), 64)
    arguments = {
        "sizes": encode(sizes),
        "strides": encode((*strides, channel_stride)),
        "channels": channels,
        "width": width,
        "BUNDLE": bundle,
        "ROWS": _TILE // max(columns, 16),
        "COLUMNS": columns,
        "READ": indexing.constant(Access(along_rows, indexing.all_or_nothing(run) if along_rows else 1)),
        "WRITE": indexing.constant(Access(False, indexing.run_length(1, [width]))),
        "INDEX": index,
    }
    programs = triton.cdiv(math.prod(sizes), arguments["ROWS"]) * triton.cdiv(width, columns)
    copy = KernelLaunch(repack, (programs,), arguments, num_warps=8)
    dense = layout.dense((*(source.shape[other] for other in order), width), source.dtype)

    def prepare(tensor: Tensor) -> Tensor:
        packed = scratch(dense.shape, dense.dtype, tensor.device)
        copy(tensor, packed)
        return packed

    shape, strides = ((*of[:dim], of[-1], *of[dim:-1]) for of in (dense.shape, dense.strides))
    return Spec(shape, strides, source.dtype), prepare
