"""The reference's epilogue, and its way to gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _activated(z: Tensor, name: str | None, slope: float = 0.01) -> Tensor:
    formulas: dict[str | None, Callable[[], Tensor]] = {
        None: lambda: z,
        "relu": lambda: torch.where(z <= 0, 0, z),
        "relu6": lambda: torch.where(z <= 0, 0, torch.where(z >= 6, 6, z)),
        "leaky_relu": lambda: torch.where(z > 0, z, slope * z),
        "silu": lambda: z * z.sigmoid(),
        "swish": lambda: z * z.sigmoid(),
        "gelu": lambda: z * torch.erfc(-z / math.sqrt(2)) / 2,
        "gelu_tanh": lambda: z * (math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)).sigmoid(),
        "sigmoid": z.sigmoid,
        "tanh": z.tanh,
        "hardswish": lambda: torch.where(z <= -3, 0, torch.where(z >= 3, z, z * (z + 3) / 6)),
        "elu": lambda: torch.where(z < 0, z.clamp(max=0).expm1(), z),
    }
    return formulas[name]()


def finished(z: Tensor, bias: Any, residual: Any, activation: str | None, slope: float) -> Tensor:
    if bias is not None:
        z = z + bias.reshape(-1, *[1] * (z.dim() - 2))
    return _activated(z if residual is None else z + residual, activation, slope)


def gradients(outputs: Sequence[Tensor], grads: Sequence[Any], primals: Sequence[Any]) -> tuple[Tensor, ...]:
    total: Any = sum(
        (output * grad).sum() for output, grad in zip(outputs, grads, strict=True) if grad is not None
    )
    found = iter(
        torch.autograd.grad(
            total, [p for p in primals if p is not None], None, True, True, materialize_grads=True
        )
    )
    return tuple(total.new_empty(0) if primal is None else next(found) for primal in primals)


def tracked(*tensors: Any) -> list[Any]:
    return [t if t is None or t.requires_grad else t.detach().requires_grad_() for t in tensors]
