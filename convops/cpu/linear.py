"""A dense convolution of single positions, as in squeeze-and-excitation, is a matrix product.

oneDNN would spend longer on setting up and on repacking the weight than on the product.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convops.core import activations
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family, Launch
from convops.core.problem import Conv, Spec, WeightGrad
from convops.fallback import aten


def _declines(problem: Conv | WeightGrad) -> str | None:
    if problem.groups > 1 or any(problem.offset) or any(max(spec.shape[2:]) > 1 for spec in problem.xwy):
        return "it is not a dense convolution of single positions"
    if problem.dtypes not in ({torch.float32}, {torch.float64}):
        return "it takes float32 or float64, unmixed"
    return None


def _matrix(spec: Spec, transposed: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    order = -1 if transposed else 1
    return spec.shape[:2][::order], spec.strides[:2][::order]


def _product(problem: Conv | WeightGrad) -> Launch:
    p = problem
    if isinstance(p, WeightGrad):
        of_y, of_x, shape = _matrix(p.grad_output, True), _matrix(p.input, False), p.grad_weight.shape
        return lambda x, y: (torch.mm(y.as_strided(*of_y), x.as_strided(*of_x)).resize_(shape),)
    of_input, of_weight = _matrix(p.input, False), _matrix(p.weight, not p.transposed)

    def launch(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> tuple[Tensor]:
        a, b = input.as_strided(*of_input), weight.as_strided(*of_weight)
        z = (torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)).resize_(p.output.shape)
        return (activations.epilogue_(z, None, residual, p.activation, p.negative_slope),)

    return launch


def _plan(problem: Conv | WeightGrad) -> Launch:
    product, convolution = _product(problem), aten.family(aten.Policy()).plan(problem)

    def launch(*operands: Tensor | None) -> Any:
        # A user who lets matrix products round to 16 bits has not asked that of convolutions.
        is_exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        return (product if is_exact else convolution)(*operands)

    return launch


FAMILY = Family("linear", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan, _declines, kind="aten")
