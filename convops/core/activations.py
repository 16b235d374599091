"""The activations, with their derivatives, as differentiable ATen formulas; and their kernels' constants."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import torch_private

aten = torch.ops.aten

DEFAULT_SLOPE = 0.01

# Every device's kernels are built with these.
CONSTANTS = {
    # gelu_tanh(z) = z · σ(linear · z + cubic · z³), since (1 + tanh u) / 2 = σ(2u).
    "GELU_LINEAR": math.sqrt(8 / math.pi),
    "GELU_CUBIC": math.sqrt(8 / math.pi) * 0.044715,
    "NORMAL_PEAK": 1 / math.sqrt(2 * math.pi),
    "NORMAL_SCALE": 0.35,
}
# 1 + erf cancels for negative z, so the kernels compute the tail of the normal distribution itself:
#     Φ(−a) = t · P(t) · exp(−a² / 2), where t = 1 / (1 + NORMAL_SCALE · a).
# These are P's coefficients, highest first. It is a minimax fit for a ≤ 14, with a relative error of
# 1.8e-7 · (1 + a² / 4), which grows as that of the exponential in fp32 does.
NORMAL_TAIL = (0.0462609231, -0.190866128, 0.2211577, 0.000924009713, 0.146517515, 0.136174813, 0.13983123)
# The same for C++ and Metal.
MACROS = {name: f"{value}f" for name, value in CONSTANTS.items()}
MACROS["NORMAL_TAIL"] = ", ".join(f"{value}f" for value in NORMAL_TAIL)


class Activation(NamedTuple):
    apply: Callable[[Tensor, float], Tensor]  # (pre-activation, slope)
    apply_: Callable[[Tensor, float], Tensor]  # the same, in place
    backward: Callable[[Tensor, Tensor, float], Tensor]  # (grad, pre-activation, slope)


def _without_slope(
    apply: Callable[..., Tensor], apply_: Callable[..., Tensor], backward: Callable[..., Tensor]
) -> Activation:
    return Activation(lambda z, _: apply(z), lambda z, _: apply_(z), lambda grad, z, _: backward(grad, z))


def _gelu(approximate: str) -> Activation:
    def backward(grad: Tensor, z: Tensor) -> Tensor:
        if approximate == "tanh":  # ATen's z² must not overflow, while an infinite z stays so
            z = z.clamp(-16, 16).add_(z, alpha=2**-100)
        return aten.gelu_backward(grad, z, approximate=approximate)

    apply, apply_ = (partial(function, approximate=approximate) for function in (F.gelu, aten.gelu_))
    return _without_slope(apply, apply_, backward)


def _passing_nan(backward: Callable[..., Tensor], *bounds: float) -> Callable[..., Tensor]:
    """ATen passes the gradient on at NaN, as it does at 4, except in the vector loops of its CPU kernels."""
    return lambda grad, z: backward(grad, z if z.is_cuda else z.nan_to_num(4.0), *bounds)


def _elu_backward(grad: Tensor, z: Tensor) -> Tensor:
    return aten.elu_backward(grad, 1, 1, 1, False, z)


def _silu_backward(grad: Tensor, z: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() or torch_private.in_dual_level()):
        return aten.silu_backward(grad, z)  # has no derivative of its own
    sigmoid = z.sigmoid()
    return grad * sigmoid * (1 + z * (1 - sigmoid))


ACTIVATIONS = {
    "relu": _without_slope(torch.relu, torch.relu_, lambda grad, z: aten.threshold_backward(grad, z, 0)),
    "relu6": _without_slope(F.relu6, aten.relu6_, _passing_nan(aten.hardtanh_backward, 0, 6)),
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
        torch.tanh, torch.tanh_, lambda grad, z: grad * (4 * (2 * z).sigmoid() * (-2 * z).sigmoid())
    ),
    "hardswish": _without_slope(F.hardswish, aten.hardswish_, _passing_nan(aten.hardswish_backward)),
    "elu": _without_slope(F.elu, F.elu_, _passing_nan(_elu_backward)),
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
