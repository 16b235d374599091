"""The activations, with their derivatives, as differentiable ATen formulas."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import torch_private

aten = torch.ops.aten

DEFAULT_SLOPE = 0.01


class Activation(NamedTuple):
    apply: Callable[[Tensor, float], Tensor]  # (pre-activation, slope)
    apply_: Callable[[Tensor, float], Tensor]  # the same, in place
    backward: Callable[[Tensor, Tensor, float], Tensor]  # (grad, pre-activation, slope)


def _without_slope(
    apply: Callable[..., Tensor], apply_: Callable[..., Tensor], backward: Callable[..., Tensor]
) -> Activation:
    return Activation(lambda z, _: apply(z), lambda z, _: apply_(z), lambda grad, z, _: backward(grad, z))


def _gelu(approximate: str) -> Activation:
    functions = (F.gelu, aten.gelu_, aten.gelu_backward)
    return _without_slope(*(partial(function, approximate=approximate) for function in functions))


def _silu_backward(grad: Tensor, z: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() or torch_private.in_dual_level()):
        return aten.silu_backward(grad, z)  # has no derivative of its own
    sigmoid = z.sigmoid()
    return grad * sigmoid * (1 + z * (1 - sigmoid))


ACTIVATIONS = {
    "relu": _without_slope(torch.relu, torch.relu_, lambda grad, z: aten.threshold_backward(grad, z, 0)),
    "relu6": _without_slope(F.relu6, aten.relu6_, lambda grad, z: aten.hardtanh_backward(grad, z, 0, 6)),
    "leaky_relu": Activation(
        F.leaky_relu, F.leaky_relu_, lambda grad, z, slope: aten.leaky_relu_backward(grad, z, slope, False)
    ),
    "silu": _without_slope(F.silu, aten.silu_, _silu_backward),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "sigmoid": _without_slope(
        torch.sigmoid, torch.sigmoid_, lambda grad, z: grad * z.sigmoid() * (-z).sigmoid()
    ),
    # 1 − tanh² cancels where tanh saturates; 1 / cosh² = 4 σ(2z) σ(−2z) does not.
    "tanh": _without_slope(
        torch.tanh, torch.tanh_, lambda grad, z: grad * 4 * (2 * z).sigmoid() * (-2 * z).sigmoid()
    ),
    "hardswish": _without_slope(F.hardswish, aten.hardswish_, aten.hardswish_backward),
}
ALIASES = {"swish": "silu"}


def canonical(name: str | None) -> str | None:
    return None if name is None else ALIASES.get(name, name)


def output_suffices(name: str | None, slope: float) -> bool:
    """Whether `backward` gives the same result on the output as on the pre-activation."""
    return name in ("relu", "relu6") or (name == "leaky_relu" and slope >= 0)


def epilogue_(
    z: Tensor, bias: Tensor | None, residual: Tensor | None, name: str | None, slope: float
) -> Tensor:
    """activation(z + bias + residual), in place, for the routes that have no kernel to fuse it into."""
    if bias is not None:
        z.add_(bias.view(-1, *[1] * (z.dim() - 2)))
    if residual is not None:
        z.add_(residual)
    return z if name is None else ACTIVATIONS[name].apply_(z, slope)
