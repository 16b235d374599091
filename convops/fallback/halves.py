"""A problem too large for a vendor library, as two halves along its longest dimension.

oneDNN computes byte offsets within a sample in 32 bits, and past them returns wrong values in silence.
Since a primitive takes an offset and a size, a half is just another call of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from convops.core import geometry, layout
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family, Launch
from convops.core.problem import Conv, WeightGrad
from convops.fallback import aten

ops = torch.ops.convops


def _declines(problem: Conv | WeightGrad) -> str | None:
    x, _, y = problem.xwy
    if max(spec.numel // spec.shape[0] for spec in (x, y)) < aten.MOST_ELEMENTS:
        return "a sample is small enough to run whole"
    return indivisible(problem)


def indivisible(problem: Conv | WeightGrad) -> str | None:
    return None if max(_halved(problem)) > 1 else "a single position cannot be halved"


def _halved(problem: Conv | WeightGrad) -> tuple[int, ...]:
    return (problem.output if isinstance(problem, Conv) else problem.grad_output).shape[2:]


def _halves(problem: Conv | WeightGrad) -> Iterator[tuple[Any, Any, tuple[Any, ...]]]:
    """For each half: its index, that of the part of the input which it reads, and its geometry."""
    sizes = _halved(problem)
    dim = sizes.index(max(sizes))
    stride, offset, length = problem.stride[dim], problem.offset[dim], problem.input.shape[2 + dim]
    span = geometry.span(problem.xwy[1].shape[2 + dim], problem.dilation[dim])
    for start, end in ((0, sizes[dim] // 2), (sizes[dim] // 2, sizes[dim])):
        transposed = isinstance(problem, Conv) and problem.transposed
        if transposed:
            first, last = -((span - start - offset) // stride), (end - 1 + offset) // stride
        else:
            first, last = start * stride - offset, (end - 1) * stride - offset + span
        first = min(max(first, 0), length)
        x_start, y_start = (start, first) if transposed else (first, start)
        offsets = [*problem.offset[:dim], offset + x_start - y_start * stride, *problem.offset[dim + 1 :]]
        whole = (slice(None),) * (2 + dim)
        shared = (problem.stride, offsets, problem.dilation, problem.groups)
        yield (*whole, slice(start, end)), (*whole, slice(first, max(last + 1, first))), shared


def _plan(problem: Conv | WeightGrad) -> Launch:
    halves = list(_halves(problem))
    if isinstance(problem, WeightGrad):
        result = problem.grad_weight
        form = (False, torch.promote_types(result.dtype, torch.float32))
        return lambda x, y: (
            sum(
                ops.conv_weight_grad(x[read], y[half], result.shape[2:], *shared, *form)
                for half, read, shared in halves
            ),
        )
    op = ops.conv_adjoint if problem.transposed else ops.conv_forward
    epilogue = (layout.is_channels_last(problem.output), problem.activation, problem.negative_slope)

    def launch(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> tuple[Tensor]:
        output = layout.allocate(problem.output, problem.device)
        for half, read, shared in halves:
            added = None if residual is None else residual[half]
            output[half] = op(input[read], weight, bias, added, output[half].shape[2:], *shared, *epilogue)
        return (output,)

    return launch


FAMILY = Family("halves", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan, declines=_declines, kind="composed")
