"""The problems that no device has to handle.

They have an empty tensor, no sequence, over three spatial dimensions, or steps so much longer than the
tensors that a kernel would overflow 32 bits, or a padded copy would dwarf them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from convops.core import activations, layout
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family, Launch
from convops.core.problem import Conv, Problem, Relation, WeightGrad

ops = torch.ops.convops

_SMALL_COPY = 2**18  # elements; a padded input of that size harms nobody


def _finished(problem: Conv | WeightGrad, sums: Tensor, epilogue: tuple[Any, ...]) -> tuple[Tensor]:
    if isinstance(problem, WeightGrad):
        return (sums,)
    bias, residual = epilogue
    return (activations.epilogue_(sums, bias, residual, problem.activation, problem.negative_slope),)


def _zeros(problem: Problem, dtype: torch.dtype) -> Tensor:
    (result,) = problem.results
    assert result is not None
    return layout.allocate(result._replace(dtype=dtype), problem.device).zero_()


def _plan_empty(problem: Conv | WeightGrad) -> Launch:
    return lambda *operands: _finished(problem, _zeros(problem, _widest(problem)), operands[2:])


def _widest(problem: Conv | WeightGrad) -> torch.dtype:
    dtype = problem.input.dtype
    if not dtype.is_floating_point:
        return dtype
    return torch.float64 if torch.float64 in problem.dtypes else torch.float32


def _awkward_dimension(problem: Relation) -> int | None:
    if problem.rank > 3:
        return 0
    x, w, y = (spec.shape[2:] for spec in problem.xwy)
    dims = zip(y, problem.stride, w, problem.dilation, problem.offset, strict=True)
    padded = [n * stride + k * dilation + abs(offset) for n, stride, k, dilation, offset in dims]
    sizes = [sum(n) for n in zip(x, w, y, strict=True)]
    ratios = [n / size for n, size in zip(padded, sizes, strict=True)]
    overflows = any(n > 2**16 + 64 * size for n, size in zip(padded, sizes, strict=True))
    is_large = math.prod((*problem.xwy[0].shape[:2], *padded)) > _SMALL_COPY
    if overflows or (is_large and math.prod(ratios) > 2 * 2**problem.rank):
        return ratios.index(max(ratios))
    return None


def _plan_taps(problem: Conv | WeightGrad) -> Launch:
    """Go tap by tap along one dimension, whose positions join the batch of a primitive of one rank less."""
    dim, dtype = _awkward_dimension(problem), _widest(problem)
    assert dim is not None
    steps = (problem.stride, problem.offset, problem.dilation)
    stride, offset, dilation = (values[dim] for values in steps)
    # A 1d problem keeps one dimension, of size 1.
    others = [
        values[:dim] + values[dim + 1 :] or (unit,) for values, unit in zip(steps, (1, 0, 1), strict=True)
    ]
    shared = (*others, problem.groups, False)

    def taps(*xwy: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Views of a tap, and of the positions of x and y that it joins, with that dimension first."""
        x, w, y = ((t if problem.rank > 1 else t[..., None]).movedim(2 + dim, 0) for t in xwy)
        for k in range(len(w)):
            shift = k * dilation - offset
            first, end = max(0, -(shift // stride)), min(len(y), (len(x) - 1 - shift) // stride + 1)
            if first < end:
                yield x[first * stride + shift :: stride][: end - first], w[k], y[first:end]

    def add(total: Tensor, op: Any, source: Tensor, w: Tensor) -> None:
        part = op(source.flatten(0, 1), w, None, None, total.shape[3:], *shared, None, 0.0)
        total += part.unflatten(0, total.shape[:2])

    def launch(first: Tensor, second: Tensor, *epilogue: Any) -> tuple[Tensor]:
        first, second, sums = first.to(dtype), second.to(dtype), _zeros(problem, dtype)
        if isinstance(problem, WeightGrad):
            for x, w, y in taps(first, sums, second):
                w += ops.conv_weight_grad(x.flatten(0, 1), y.flatten(0, 1), w.shape[2:], *shared, dtype)
        elif problem.transposed:
            for x, w, y in taps(sums, second, first):
                add(x, ops.conv_adjoint, y, w)
        else:
            for x, w, y in taps(first, second, sums):
                add(y, ops.conv_forward, x, w)
        return _finished(problem, sums, epilogue)

    return launch


_EMPTY = Family("empty", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan_empty, kind="composed")
_TAPS = Family("taps", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan_taps, kind="composed")


def families(problem: Problem) -> tuple[Family, ...]:
    """What replaces the device's families for this problem, if anything does."""
    cu_seqlens = getattr(problem, "cu_seqlens", None)
    if problem.empty or (cu_seqlens and cu_seqlens.shape == (1,)):  # which packs no sequence
        return (_EMPTY,)
    is_awkward = isinstance(problem, Relation) and _awkward_dimension(problem) is not None
    return (_TAPS,) if is_awkward else ()
