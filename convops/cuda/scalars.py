# mypy: ignore-errors
"""Integers in kernels: tuples of which the compiler knows exactly what the plan tells it, and bounds.

Triton specialises each element of a tuple argument on being 1 and on being a multiple of 16, whatever
`do_not_specialize` says, so sizes and strides passed plainly would compile a kernel for almost every
shape. Here an integer q travels disguised as 4q + 2, which is never either. A `Scalar` pairs that with a
constant factor, for kernels whose plan decides what the compiler may know.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl

Scalar = tuple[Any, Any]


def disguised(*values: int) -> tuple[int, ...]:
    return tuple(4 * value + 2 for value in values)


def varying(value: int, multiple: int = 1) -> Scalar:
    """The compiler learns only that `multiple` divides the value."""
    assert value % multiple == 0
    return disguised(value // multiple)[0], tl.constexpr(multiple)


def encode(values: Iterable[int]) -> tuple[Scalar, ...]:
    """The compiler learns nothing of any of them."""
    return tuple(map(varying, values))


def fixed(value: int) -> Scalar:
    """The compiler learns the value."""
    return tl.constexpr(*disguised(1)), tl.constexpr(value)


@triton.constexpr_function
def log2(power_of_two):
    return power_of_two.bit_length() - 1


@triton.jit
def revealed(values, INDEX: tl.constexpr, MULTIPLE: tl.constexpr = 1):
    """Undo `disguised`, and tell the compiler of a power of two that divides all the values."""
    plain = ()
    for i in tl.static_range(len(values)):
        plain += ((values[i] >> log2(4 * MULTIPLE)).to(INDEX) * MULTIPLE,)
    return plain


@triton.jit
def offset_of(coordinates, strides):
    """From coordinates and disguised strides, of which any may be a constant."""
    offset = coordinates[0] * (strides[0] >> 2)
    for i in tl.static_range(1, len(coordinates)):
        offset += coordinates[i] * (strides[i] >> 2)
    return offset


@triton.jit
def decode(scalars, INDEX: tl.constexpr):
    values = ()
    for i in tl.static_range(len(scalars)):
        values += (tl.cast(scalars[i][0] >> 2, INDEX) * scalars[i][1],)
    return values


@triton.jit
def unsigned(index):
    """Unsigned division costs a third less, and a negative coordinate becomes one that is too large."""
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)


@triton.jit
def within(coordinate, size):
    """0 ≤ coordinate < size, in one comparison."""
    return unsigned(coordinate) < unsigned(size)
