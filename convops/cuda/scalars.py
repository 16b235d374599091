# mypy: ignore-errors
"""Integers in kernels: tuples of which the compiler knows exactly what the plan tells it, and bounds.

Triton specialises each element of a tuple argument on being 1 and on being a multiple of 16, whatever
`do_not_specialize` says, so sizes and strides passed plainly would compile a kernel for almost every
shape. Here an integer travels as a constant factor and a run-time quotient q, written 4q + 2, which
is never either.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl

Scalar = tuple[Any, Any]


def varying(value: int, multiple: int = 1) -> Scalar:
    """The compiler learns only that `multiple` divides the value."""
    assert value % multiple == 0
    return 4 * (value // multiple) + 2, tl.constexpr(multiple)


def encode(values: Iterable[int]) -> tuple[Scalar, ...]:
    """The compiler learns nothing of any of them."""
    return tuple(map(varying, values))


def fixed(value: int) -> Scalar:
    """The compiler learns the value."""
    return tl.constexpr(4 * 1 + 2), tl.constexpr(value)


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
