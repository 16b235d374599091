"""The problems that no device has to handle: those with an empty tensor, or over three dimensions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convops import activations, layout
from convops.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family, Launch
from convops.problem import Conv, Problem, Relation, WeightGrad

ops = torch.ops.convops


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


def _plan_slices(problem: Conv | WeightGrad) -> Launch:
    """Sum over the first dimension here, and leave the others to a primitive of one rank less."""
    dtype = _widest(problem)
    rest = (problem.stride[1:], problem.offset[1:], problem.dilation[1:], problem.groups, False)

    def pairs(x: Tensor, w: Tensor, y: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [
            (x[:, :, i], w[:, :, k], y[:, :, o])
            for o in range(y.shape[2])
            for k in range(w.shape[2])
            if 0 <= (i := o * problem.stride[0] + k * problem.dilation[0] - problem.offset[0]) < x.shape[2]
        ]

    def launch(first: Tensor, second: Tensor, *epilogue: Any) -> tuple[Tensor]:
        first, second, sums = first.to(dtype), second.to(dtype), _zeros(problem, dtype)
        size = sums.shape[3:]
        if isinstance(problem, WeightGrad):
            for x, w, y in pairs(first, sums, second):
                w += ops.conv_weight_grad(x, y, size, *rest, dtype)
        elif problem.transposed:
            for x, w, y in pairs(sums, second, first):
                x += ops.conv_adjoint(y, w, None, None, size, *rest, None, 0.0)
        else:
            for x, w, y in pairs(first, second, sums):
                y += ops.conv_forward(x, w, None, None, size, *rest, None, 0.0)
        return _finished(problem, sums, epilogue)

    return launch


_EMPTY = Family("empty", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan_empty, kind="composed")
_SLICES = Family("slices", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan_slices, kind="composed")


def families(problem: Problem) -> tuple[Family, ...]:
    """What replaces the device's families for this problem, if anything does."""
    if problem.empty:
        return (_EMPTY,)
    return (_SLICES,) if isinstance(problem, Relation) and problem.rank > 3 else ()
