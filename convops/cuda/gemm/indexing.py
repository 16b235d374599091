# mypy: ignore-errors
# ruff: noqa: RUF005
"""Index arithmetic and memory access for the GEMM kernels, in any rank. Coordinates are tuples of tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convops.cuda.scalars import unsigned

VECTOR = 8  # 16-bit elements in a 128-bit access

# Where it knows of no runs, Triton 3.6 lays threads along a tile's rows, and later releases along columns.
_THREADS_FOLLOW_ROWS = tl.constexpr(triton.__version__.startswith("3.6."))


class Access(NamedTuple):
    """How a tile of (rows, columns) lies in memory."""

    along_rows: bool  # whether neighbouring threads should take neighbouring rows, rather than columns
    run: int  # in that direction, aligned runs of this many elements are contiguous and masked as one


def run_length(stride: int, multiples: Iterable[int]) -> int:
    """The run of a dimension, given all that could end or misalign one: its size and the other strides."""
    return math.gcd(VECTOR, *multiples) if stride == 1 else 1


def all_or_nothing(run: int) -> int:
    """Runs that depend on a length come in two sizes only, since each size is compiled separately."""
    return run if run == VECTOR else 1


def constant(value: Any) -> Any:
    """Make each part of a nested tuple constexpr, without which Triton 3.6 cannot pass it to a function."""
    if not isinstance(value, tuple):
        return value
    parts = [tl.constexpr(constant(part)) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


@triton.jit
def unravel(index, sizes):
    """The coordinates of a row-major index. The first is left unbounded, so that it shows an overhang."""
    coordinates = ()
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        quotient = (unsigned(index) // unsigned(tl.cast(sizes[dim], index.dtype))).to(index.dtype)
        coordinates = (index - quotient * sizes[dim],) + coordinates
        index = quotient
    return (index,) + coordinates


@triton.jit
def locate(coordinates, strides):
    offset = coordinates[0] * strides[0]
    for dim in tl.static_range(1, len(coordinates)):
        offset += coordinates[dim] * strides[dim]
    return offset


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
def _oriented(tile, ALONG_ROWS: tl.constexpr, RUN: tl.constexpr):
    if RUN == 1 and ALONG_ROWS != _THREADS_FOLLOW_ROWS:
        tile = tl.trans(tile)
    return tile


@triton.jit
def _addresses(pointer, rows, columns, mask, ALONG_ROWS: tl.constexpr, RUN: tl.constexpr):
    offsets = rows[:, None] + columns[None, :]
    # Triton cannot see runs through `unravel`, and infers no multiples but those of 16.
    if RUN > 1:
        DOWN: tl.constexpr = RUN if ALONG_ROWS else 1
        ACROSS: tl.constexpr = RUN // DOWN
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [DOWN, ACROSS]), [DOWN, ACROSS])
        # A hint stays on the operation that made a value, and Triton moves plain logic above broadcasts,
        # where this one would crash it. So the mask is made anew from a full tile; LLVM folds that away.
        mask = tl.max_constancy(tl.where(mask, offsets | 1, 0) != 0, [DOWN, ACROSS])
    return pointer + _oriented(offsets, ALONG_ROWS, RUN), _oriented(mask, ALONG_ROWS, RUN)


@triton.jit
def load(pointer, rows, columns, mask, ACCESS: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """The tile at the sums of the offsets of its rows and its columns, with zeros where it is masked."""
    # Transposing the values instead would keep the copy from being asynchronous before Hopper.
    if TRANSPOSED:
        rows, columns, mask = columns, rows, tl.trans(mask)
    ALONG_ROWS: tl.constexpr = ACCESS.along_rows != TRANSPOSED
    addresses, mask = _addresses(pointer, rows, columns, mask, ALONG_ROWS, ACCESS.run)
    return _oriented(tl.load(addresses, mask, 0.0), ALONG_ROWS, ACCESS.run)


@triton.jit
def store(pointer, rows, columns, tile, mask, ACCESS: tl.constexpr):
    addresses, mask = _addresses(pointer, rows, columns, mask, ACCESS.along_rows, ACCESS.run)
    tl.store(addresses, _oriented(tile.to(pointer.dtype.element_ty), ACCESS.along_rows, ACCESS.run), mask)


@triton.jit
def multiply_add(left, right, total, PRECISION: tl.constexpr):
    if left.dtype != right.dtype:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)
