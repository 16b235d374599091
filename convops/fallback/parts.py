"""A weight gradient over very many terms, as a pairwise sum of parts.

A vendor library adds each term to a running sum, which rounds ever more of it away: over 10⁷ positive
terms in float32, one part in a hundred.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convops.core import geometry
from convops.core.family import Launch
from convops.core.problem import Problem, Relation, Spec, WeightGrad
from convops.fallback import onednn

# The terms that one running sum may take in float32. Values in [0, 1) then leave it off by 4e-6.
LONGEST_RUN = 2**16
# A GPU is busy only with about so many running sums, so its library must itself split a smaller weight's.
_SUMS_ON_A_GPU = 2**18


def longest_gpu_run(problem: Relation) -> int:
    """Parts cost a GPU launches, so it takes no more than its precision needs."""
    is_coarse = problem.tf32 or problem.xwy[0].dtype.itemsize == 2  # so its bound is 200 times as wide
    return 16 * LONGEST_RUN if is_coarse else LONGEST_RUN


def is_long(problem: Relation) -> bool:
    """Whether a vendor's weight gradient would lose accuracy."""
    (_, w, y), run = problem.xwy, LONGEST_RUN
    if problem.device.type != "cpu":
        run = longest_gpu_run(problem) * max(_SUMS_ON_A_GPU // w.numel, 1)
    return math.prod((y.shape[0], *y.shape[2:])) > run


def _narrowed(spec: Spec, dim: int, length: int) -> Spec:
    return spec._replace(shape=(*spec.shape[:dim], length, *spec.shape[dim + 1 :]))


def _part(p: WeightGrad, dim: int, start: int, end: int) -> tuple[WeightGrad, int]:
    """The problem for these samples or positions of y, and where in x it starts."""
    first, last, offsets = start, end - 1, list(p.offset)
    if dim > 0:
        stride, offset = p.stride[dim - 2], p.offset[dim - 2]
        span = geometry.span(p.grad_weight.shape[dim], p.dilation[dim - 2])
        edges = start * stride - offset, (end - 1) * stride - offset + span
        first, last = (min(max(edge, 0), p.input.shape[dim] - 1) for edge in edges)
        offsets[dim - 2] += first - start * stride
    x, y = _narrowed(p.input, dim, last + 1 - first), _narrowed(p.grad_output, dim, end - start)
    return dataclasses.replace(p, input=x, grad_output=y, offset=tuple(offsets)), first


def summed(problem: Problem, plan: Callable[[Any], Launch]) -> Launch:
    """`plan`'s launch, for a weight gradient on halves of the outermost dimension until they are short."""
    if not isinstance(problem, WeightGrad) or not problem.input.dtype.to_real().is_floating_point:
        return plan(problem)
    dtype = torch.promote_types(problem.input.dtype, torch.float32)

    @functools.cache  # most halves are alike
    def planned(p: WeightGrad) -> Launch:
        if not is_long(p):
            return plan(p)
        shape = p.grad_output.shape
        dim, *inner = (dim for dim, size in enumerate(shape) if dim != 1 and size > 1)
        if 4 in inner and onednn.is_passed_over(_part(p, dim, 0, shape[dim] // 2)[0].input.shape):
            dim = 4

        def half(start: int, end: int) -> Callable[[Tensor, Tensor], Tensor]:
            part, first = _part(p, dim, start, end)
            launch, length = planned(part), part.input.shape[dim]
            return lambda x, y: launch(x.narrow(dim, first, length), y.narrow(dim, start, end - start))[0]

        left, right = half(0, shape[dim] // 2), half(shape[dim] // 2, shape[dim])
        return lambda x, y: (left(x, y).to(dtype).add_(right(x, y)),)

    return planned(problem)
