"""What our ops cost, for `FlopCounterMode`. The registry loads this when a counter first meets one.

Each op is priced by torch's own formula for the stock convolution that it stands for, so converting a
model leaves its count unchanged. As there, a bias, an activation, a gate and a recomputation are free.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, register_flop_formula

__all__: list[str] = []

aten, ops = torch.ops.aten, torch.ops.convops
Shape = Sequence[int]


def add_to(formulas: dict[Any, Any]) -> None:
    """For a counter that copied torch's table before this module added to it."""
    formulas.update({op: formula for op, formula in flop_registry.items() if op not in formulas})


def _forward(x: Shape, w: Shape, y: Shape) -> int:
    return flop_registry[aten.convolution](x, w, None, None, None, None, False, out_val=y)


def _backward(x: Shape, w: Shape, y: Shape, mask: Sequence[bool]) -> int:
    geometry = (None, None, None, False, None, x[1] // max(w[1], 1))
    return flop_registry[aten.convolution_backward](y, x, w, None, *geometry, mask, out_val=(x, w, None))


def _as_depthwise(weight: Shape) -> Shape:
    return (weight[0], 1, weight[1])


@register_flop_formula([ops.conv_forward])
def _conv_forward(input: Shape, weight: Shape, *_: Any, out_shape: Shape) -> int:
    return _forward(input, weight, out_shape)


@register_flop_formula([ops.conv_adjoint])
def _conv_adjoint(input: Shape, weight: Shape, *_: Any, out_shape: Shape) -> int:
    return _forward(out_shape, weight, input)


@register_flop_formula([ops.conv_weight_grad])
def _conv_weight_grad(input: Shape, grad_output: Shape, *_: Any, out_shape: Shape) -> int:
    return _backward(input, out_shape, grad_output, (False, True, False))


@register_flop_formula([ops.conv_backward])
def _conv_backward(grad_output: Shape, input: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    return _backward(input, weight, grad_output, mask=rest[-1])


@register_flop_formula([ops.causal_forward])
def _causal_forward(input: Shape, weight: Shape, *_: Any, out_shape: Any) -> int:
    return _forward(input, _as_depthwise(weight), input)


@register_flop_formula([ops.causal_backward, ops.causal_gated_backward])
def _causal_backward(
    grad_output: Shape, _: Any, input: Shape, weight: Shape, *__: Any, out_shape: Any
) -> int:
    return _backward(input, _as_depthwise(weight), grad_output, (True, True, False))


@register_flop_formula([ops.causal_update])
def _causal_update(input: Shape, _: Shape, weight: Shape, *__: Any, out_shape: Shape) -> int:
    return _forward(input, _as_depthwise(weight), input)
