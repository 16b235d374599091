"""A dense convolution whose windows tile the input is a matrix product of patches and filters.

That is a patch embedding, or the single positions of squeeze-and-excitation. oneDNN would repack the large
weight at every call, and has no quick kernel for wide filters over few channels.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import activations, layout
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family, Launch
from convops.core.problem import Conv, Ints, Relation, Spec, WeightGrad
from convops.fallback import aten

_MANY_TAPS = 64


def _is_single(problem: Relation) -> bool:
    return all(math.prod(spec.shape[2:]) == 1 for spec in problem.xwy)


def _declines(problem: Conv | WeightGrad) -> str | None:
    x, w, y = (spec.shape[2:] for spec in problem.xwy)
    dims = zip(x, w, y, problem.stride, problem.dilation, strict=True)
    tiles = all(n * k <= length and (s == k or n == 1) and (d == 1 or k == 1) for length, k, n, s, d in dims)
    if problem.groups > 1 or any(problem.offset) or not tiles:
        return "it is not a dense convolution whose stride equals its size"
    if problem.dtypes not in ({torch.float32}, {torch.float64}):
        return "it takes float32 or float64, unmixed"
    return None


def _defers(problem: Conv | WeightGrad) -> str | None:
    """By timings of each primitive beside oneDNN's. Gathering channels-first patches is a transposition."""
    (x, w, y), last = problem.xwy, aten.wants_channels_last(problem)
    taps = math.prod(w.shape[2:])
    if _is_single(problem):
        return None
    if taps == 1:
        return "oneDNN is as fast on a pointwise filter"
    if isinstance(problem, WeightGrad):
        wins = last
    else:
        wins = taps >= _MANY_TAPS // 4 if problem.transposed else last and taps >= _MANY_TAPS
    is_mostly_weight = w.numel >= 2 * (x.numel + y.numel)
    return None if wins or is_mostly_weight else "gathering such small patches costs more than it saves"


def _patches(x: Tensor, taps: Ints, size: Ints, channels_last: bool) -> Tensor:
    """A view of x as (N, *size, C, *taps), or with C last."""
    rank = len(taps)
    for dim, (n, k) in enumerate(zip(size, taps, strict=True), 2):
        x = x.narrow(dim, 0, n * k)
    x = x.view(*x.shape[:2], *(length for pair in zip(size, taps, strict=True) for length in pair))
    x = x.permute(0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2))
    return x.movedim(1 + rank, -1) if channels_last else x


def _filters(w: Tensor) -> Tensor:
    """One to a row, in the order in which they lie, so that the weight is not copied."""
    return (w.movedim(1, -1) if layout.is_channels_last(w) else w).flatten(1)


def forward(x: Tensor, w: Tensor, bias: Tensor | None, size: Ints) -> Tensor:
    """Differentiable, and channels-last."""
    rows = _patches(x, w.shape[2:], size, layout.is_channels_last(w)).flatten(1 + len(size))
    return F.linear(rows.contiguous(), _filters(w), bias).movedim(-1, 1)


def _of_patches(p: Conv | WeightGrad) -> Launch:
    (x, w, y), last = p.xwy, layout.is_channels_last(p.xwy[1])
    taps, size = w.shape[2:], y.shape[2:]

    def weight_grad(input: Tensor, grad_output: Tensor) -> Tensor:
        rows = _patches(input, taps, size, last).reshape(-1, math.prod(w.shape[1:]))
        return (grad_output.movedim(1, -1).flatten(0, -2).T @ rows).as_strided(w.shape, w.strides)

    def adjoint(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = layout.allocate(x, p.device)
        patches = _patches(output, taps, size, last)
        if patches.numel() < x.numel:
            output.zero_()
        patches.copy_((input.movedim(1, -1).flatten(0, -2) @ _filters(weight)).view(patches.shape))
        return activations.epilogue_(output, bias, None, None, 0)

    if isinstance(p, WeightGrad):
        return weight_grad
    return adjoint if p.transposed else lambda *tensors: forward(*tensors, size)  # type: ignore[call-arg]


def _matrix(spec: Spec, transposed: bool) -> tuple[Ints, Ints]:
    order = -1 if transposed else 1
    return spec.shape[:2][::order], spec.strides[:2][::order]


def _of_positions(p: Conv | WeightGrad) -> Launch:
    """With as few calls as can be, since they cost more than such a product."""
    if isinstance(p, WeightGrad):
        of_y, of_x, shape = _matrix(p.grad_output, True), _matrix(p.input, False), p.grad_weight.shape
        return lambda x, y: torch.mm(y.as_strided(*of_y), x.as_strided(*of_x)).resize_(shape)
    of_input, of_weight = _matrix(p.input, False), _matrix(p.weight, not p.transposed)

    def product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        a, b = input.as_strided(*of_input), weight.as_strided(*of_weight)
        return (torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)).resize_(p.output.shape)

    return product


def is_exact() -> bool:
    """A user who lets matrix products round to 16 bits has not asked that of convolutions."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _plan(p: Conv | WeightGrad) -> Launch:
    product, convolution = (
        (_of_positions if _is_single(p) else _of_patches)(p),
        aten.family(aten.Policy()).plan(p),
    )

    def launch(*operands: Any) -> Any:
        if not is_exact():
            return convolution(*operands)
        if isinstance(p, WeightGrad):
            return (product(*operands),)
        *factors, residual = operands
        return (activations.epilogue_(product(*factors), None, residual, p.activation, p.negative_slope),)

    return launch


FAMILY = Family("linear", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan, _declines, _defers, kind="aten")
