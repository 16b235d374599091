"""vmap rules: the mapped dimension folds into the batch where the filters are shared, else into groups."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convops.core import family
from convops.meta.contents import check_storage

ops = torch.ops.convops
Dims = tuple[Any, ...]


def _folded(tensor: Tensor | None, mapped: int | None, count: int, into: int) -> Tensor | None:
    """Make the mapped dimension the outer part of dimension `into`; an unmapped tensor is repeated."""
    if tensor is None:
        return None
    if mapped is None:
        tensor, mapped = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(mapped, into).flatten(into, into + 1)


def _size(tensor: Tensor, mapped: int | None, dim: int) -> int:
    return tensor.shape[dim if mapped is None or dim < mapped else dim + 1]


def _convolution(op: Any, count: int, dims: Dims, *args: Any) -> tuple[Tensor, int]:
    input, weight, bias, residual, size, stride, offset, dilation, groups, *rest = args
    check_storage("vmap", input=input, weight=weight, bias=bias, residual=residual)
    into = int(dims[1] is not None or dims[2] is not None)
    if into:
        weight, bias = _folded(weight, dims[1], count, 0), _folded(bias, dims[2], count, 0)
        groups = groups * count
    batch = _size(input, dims[0], 0)
    input, residual = _folded(input, dims[0], count, into), _folded(residual, dims[3], count, into)
    output = op(input, weight, bias, residual, size, stride, offset, dilation, groups, *rest)
    return output.unflatten(into, (count, output.shape[1] // count if into else batch)), into


def _weight_grad(count: int, dims: Dims, *args: Any) -> tuple[Tensor, int]:
    x, y, size, stride, offset, dilation, groups, *rest = args
    check_storage("vmap", input=x, grad_output=y)
    x, y = _folded(x, dims[0], count, 1), _folded(y, dims[1], count, 1)
    w = ops.conv_weight_grad(x, y, size, stride, offset, dilation, groups * count, *rest)
    return w.unflatten(0, (count, w.shape[0] // count)), 0


def _of_any_count(
    rule: Callable[..., tuple[Tensor, int]], info: Any, dims: Dims, *args: Any
) -> tuple[Tensor, int]:
    """There cannot be 0 groups, so an empty dimension is summed to one sample, whose result is dropped."""
    if info.batch_size != 0:
        return rule(info.batch_size, dims, *args)
    ones = (
        arg.sum(dim, True, dtype=arg.dtype) if isinstance(dim, int) else arg
        for arg, dim in zip(args, dims, strict=True)
    )
    result, mapped = rule(1, dims, *ones)
    return result.narrow(mapped, 0, 0), mapped


# The fused ops are mapped through their formulas.
RULES: dict[str, Callable[..., tuple[Tensor, int]]] = {
    family.FORWARD: partial(_of_any_count, lambda *args: _convolution(ops.conv_forward, *args)),
    family.ADJOINT: partial(_of_any_count, lambda *args: _convolution(ops.conv_adjoint, *args)),
    family.WEIGHT_GRAD: partial(_of_any_count, _weight_grad),
}
