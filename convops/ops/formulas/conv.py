"""The gradients of a convolution, from the three primitives."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from convops.core import activations, family, layout
from convops.core.problem import Ints
from convops.ops import shortcut


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    dims = [0, *range(2, grad.dim())]
    if dtype == grad.dtype:
        return grad.sum(dims)
    return grad.sum(dims, dtype=torch.promote_types(grad.dtype, dtype)).to(dtype)


def backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    offset: Ints,
    dilation: Ints,
    groups: int,
    activation: str | None,
    negative_slope: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    shared, grad = (stride, offset, dilation, groups), grad_output
    plain = (layout.is_channels_last(input), None, 0.0)
    if (name := activations.canonical(activation)) is not None:
        z = shortcut.call(family.FORWARD, (input, weight, bias, None), (grad.shape[2:], *shared, *plain))
        grad = activations.ACTIVATIONS[name].backward(grad, z, negative_slope)
    grad_input = grad_weight = grad_bias = None
    if output_mask[0]:
        grad_input = shortcut.call(
            family.ADJOINT, (grad, weight, None, None), (input.shape[2:], *shared, *plain)
        )
    if output_mask[1]:
        like_weight = (layout.is_channels_last(weight), weight.dtype)
        grad_weight = shortcut.call(
            family.WEIGHT_GRAD, (input, grad), (weight.shape[2:], *shared, *like_weight)
        )
    if output_mask[2] and bias is not None:
        grad_bias = bias_gradient(grad, bias.dtype)
    return grad_input, grad_weight, grad_bias
