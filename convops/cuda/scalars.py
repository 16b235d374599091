"""Integer arguments of kernels, of which the compiler knows exactly what the plan tells it.

Triton specialises each element of a tuple argument on being 1 and on being a multiple of 16, whatever
`do_not_specialize` says, so sizes and strides passed plainly would compile a kernel for almost every
shape. Here an integer q travels disguised as 4q + 2, which is never either. A `Scalar` pairs that with a
constant factor.

A plan passes `encode(Sizes(...))`, and its kernel opens with `Sizes(*decode(sizes, INDEX))`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import triton.language as tl

Scalar = tuple[Any, Any]
Scalars = tuple[Scalar, ...]

# Half of int32's range, which leaves room to add two indices, or a tile's overhang to one.
_NARROW_INDEX_LIMIT = 2**30


def index_type(*indices: int) -> tl.dtype:
    """The type in which a kernel can compute with all of these."""
    return tl.int64 if max(indices) >= _NARROW_INDEX_LIMIT else tl.int32


def varying(value: int, multiple: int = 1) -> Scalar:
    """The compiler learns only that `multiple` divides the value."""
    assert value % multiple == 0
    return 4 * (value // multiple) + 2, tl.constexpr(multiple)


def fixed(value: int) -> Scalar:
    """The compiler learns the value."""
    return tl.constexpr(varying(1)[0]), tl.constexpr(value)


def encode(values: Iterable[int], multiple: int = 1) -> Scalars:
    return tuple(varying(value, multiple) for value in values)


def constant(value: Any) -> Any:
    """Make each part of a nested tuple constexpr, without which Triton 3.6 cannot pass it to a function."""
    if not isinstance(value, tuple):
        return value
    parts = [tl.constexpr(constant(part)) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
