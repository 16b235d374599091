# mypy: ignore-errors
"""Summing the partial results of a split reduction in a fixed order, which atomics would not give."""

from __future__ import annotations

import triton
import triton.language as tl

from convops.core import layout
from convops.core.family import Launch
from convops.core.problem import Spec
from convops.cuda.launch import KernelLaunch


@triton.jit(do_not_specialize=["parts"])
def sum_parts(
    partials,
    result,
    parts,
    count,
    shape,
    strides,
    PARTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program owns ELEMENTS of the result, and reads PARTS partial sums of each at a time."""
    element = tl.program_id(0).to(INDEX) * ELEMENTS + tl.arange(0, ELEMENTS)
    in_result = element < count
    total = tl.zeros((PARTS, ELEMENTS), tl.float32)
    for first in range(0, parts, PARTS):
        part = (first + tl.arange(0, PARTS)[:, None]).to(INDEX)
        total += tl.load(partials + part * count + element[None, :], (part < parts) & in_result[None, :], 0.0)

    address = tl.zeros_like(element)
    for dim in tl.static_range(len(shape) - 1, 0, -1):
        address += element % shape[dim] * strides[dim]
        element //= shape[dim]
    tl.store(result + address + element * strides[0], tl.sum(total, 0).to(result.dtype.element_ty), in_result)


_TILE = 2048  # 16 fp32 values a thread, so four 128-bit loads of each are in flight


def plan_sum(parts: int, result: Spec) -> Launch:
    """`launch(partials, result)` sums a contiguous fp32 (parts, *result.shape) over its first dimension.

    The result has any dtype and strides. Only its address is taken from the tensor, so the spec may
    describe a permuted view of it.
    """
    shape, strides = result.shape, result.strides
    if layout.same_addresses(shape, strides, layout.dense(shape, result.dtype).strides):
        shape, strides = (result.numel,), (1,)
    # Many parts come with few elements, which narrow tiles spread over more multiprocessors.
    rows = 1 if parts <= 8 else 8 if parts <= 64 else 64
    arguments = {
        "parts": parts,
        "count": result.numel,
        "shape": shape,
        "strides": strides,
        "PARTS": rows,
        "ELEMENTS": _TILE // rows,
        "INDEX": tl.int64 if (parts + rows) * (result.extent + _TILE) >= 2**31 else tl.int32,
    }
    return KernelLaunch(sum_parts, (triton.cdiv(result.numel, _TILE // rows),), arguments)
