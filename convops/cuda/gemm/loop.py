# mypy: ignore-errors
# ruff: noqa: RUF005
"""What the loops of the two GEMM kernels share, in any rank."""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import decode, locate


class GemmStrides(NamedTuple):
    outer: tl.tensor  # of the batch, or of a weight's output channels
    channel: tl.tensor
    spatial: tuple


@triton.jit
def strides_of(scalars, INDEX: tl.constexpr):
    values = decode(scalars, INDEX)
    return GemmStrides(values[0], values[1], values[2:])


@triton.jit
def offset_of(position, strides):
    """Of (batch, *positions)."""
    return locate(position, (strides.outer,) + strides.spatial)


@triton.jit
def advance(corner, box, sizes):
    """The corner of the next box in row-major order, found by carrying, so that a loop needs no division."""
    moved = ()
    carry = True
    for dim in tl.static_range(len(corner) - 1, -1, -1):
        coordinate = tl.where(carry, corner[dim] + box[dim], corner[dim])
        carry = coordinate >= sizes[dim]
        moved = (tl.where(carry, 0, coordinate),) + moved
    return moved


@triton.jit
def whole_runs(channels, ACCESS: tl.constexpr):
    """The channels that can be read: a layout copy pads them with zeros to a whole number of runs."""
    RUN: tl.constexpr = 1 if ACCESS.along_rows else ACCESS.run
    return (channels + (RUN - 1)) // RUN * RUN


@triton.jit
def multiply_add(left, right, total, PRECISION: tl.constexpr):
    if left.dtype != right.dtype:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)
