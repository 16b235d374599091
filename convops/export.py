"""Lowering our ops to ATen, for ONNX and for programs that run where convops is not installed.

Unlike the ATen route, which plans for one problem, these hold for every value of a dynamic size: where a
choice depends on one, they take the branch that is always right.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from convops.core import activations, family, geometry, torch_private
from convops.core.geometry import Geometry
from convops.core.problem import Ints
from convops.core.torch_private import Op
from convops.ops import composite, formulas
from convops.ops.formulas.standin import decomposed

__all__ = ["decompositions"]

Margins = list[tuple[int, int]]


def _reframed(x: Tensor, margins: Margins) -> Tensor:
    """Add zeros where a margin is positive, then crop where it is negative, perhaps into those zeros.

    A symbolic margin goes whole into the first step. It then cancels in the result's size, whereas
    taking it apart with max and min gives expressions that take minutes to reason about.
    """
    amounts = [amount for pair in reversed(margins) for amount in pair]
    crops = [min(amount, 0) if isinstance(amount, int) else 0 for amount in amounts]
    for step in ([amount - crop for amount, crop in zip(amounts, crops, strict=True)], crops):
        if not all(statically_known_true(amount == 0) for amount in step):
            x = F.pad(x, step)
    return x


def _spans(taps: Sequence[int], g: Geometry) -> list[int]:
    return [geometry.span(k, dilation) for k, dilation in zip(taps, g.dilation, strict=True)]


def _framed(x: Tensor, size: Sequence[int], taps: Sequence[int], g: Geometry) -> tuple[Tensor, list[int]]:
    """x, and the padding on both sides with which ATen gives `size` windows."""
    padding, margins = [], []
    for length, n, span, stride, offset in zip(x.shape[2:], size, _spans(taps, g), *g[:2], strict=True):
        even = isinstance(offset, int) and offset >= 0
        even = even and statically_known_true(
            geometry.forward_size(length, span, stride, offset, offset) == n
        )
        padding.append(offset if even else 0)
        margins.append((0, 0) if even else (offset, geometry.covered(n, span, stride) - offset - length))
    return _reframed(x, margins), padding


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, size: Ints, g: Geometry) -> Tensor:
    x, padding = _framed(x, size, w.shape[2:], g)
    return getattr(F, f"conv{len(size)}d")(x, w, bias, g.stride, padding, g.dilation, g.groups)


def _adjoint(y: Tensor, w: Tensor, bias: Tensor | None, size: Ints, g: Geometry) -> Tensor:
    convolve = functools.partial(
        getattr(F, f"conv_transpose{len(size)}d"), groups=g.groups, dilation=g.dilation
    )
    margins, extras = [], []
    for n, length, span, stride, offset in zip(
        y.shape[2:], size, _spans(w.shape[2:], g), *g[:2], strict=True
    ):
        after = length + offset - geometry.covered(n, span, stride)
        margins.append((-offset, after))
        if isinstance(offset, int) and offset >= 0 and not statically_known_true(length == 0):
            extras += [extra for extra in range(stride) if statically_known_true(after + offset == extra)]
    if len(extras) == len(size):  # ATen's own padding and output_padding say it all
        return convolve(y, w, bias, g.stride, g.offset, extras)
    x = _reframed(convolve(y, w, None, g.stride), margins)
    return x if bias is None else x + bias.view(-1, *[1] * len(size))


def _laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """The graph may go on to `.view` it. The reshapes of `layout.arranged` would block fusions."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()


def _convolution(
    product: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    size: Ints,
    *rest: Any,
) -> Tensor:
    *shared, channels_last, activation, slope = rest
    dtype = torch.promote_types(input.dtype, weight.dtype)
    bias = None if bias is None else bias.to(dtype)
    z = product(input.to(dtype), weight.to(dtype), bias, size, Geometry(*shared))
    if residual is not None:
        z = z + residual
    if (name := activations.canonical(activation)) is not None:
        z = activations.ACTIVATIONS[name].apply(z, slope)
    return _laid_out(z.to(input.dtype), channels_last)


def _weight_grad(input: Tensor, grad_output: Tensor, size: Ints, *rest: Any) -> Tensor:
    *shared, channels_last, dtype = rest
    g, wide = Geometry(*shared), torch.promote_types(input.dtype, dtype)
    x, padding = _framed(input.to(wide), grad_output.shape[2:], size, g)
    weight = x.new_zeros(grad_output.shape[1], input.shape[1] // g.groups, *size)  # only its shape is read
    steps = (g.stride, padding, g.dilation, False, [0] * len(size), g.groups)
    grads = torch.ops.aten.convolution_backward(
        grad_output.to(wide), x, weight, None, *steps, (False, True, False)
    )
    return _laid_out(grads[1].to(dtype), channels_last)


def _lowering_before_functionalization(mode: Any, op: Op, types: Any, args: Any, kwargs: Any) -> Any:
    """Tracing wraps an op that mutates before it consults its table, which then no longer matches."""
    if (lowering := torch_private.active_decompositions().get(op)) is None:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return lowering(*args, **kwargs)


torch.library.register_torch_dispatch(
    torch.ops.convops.causal_update.default,
    torch_private.functionalization_mode(),
    _lowering_before_functionalization,
)


def decompositions() -> dict[Op, Callable[..., Any]]:
    """A new table, for `ExportedProgram.run_decompositions`, that leaves only ATen ops in place of ours.

    It touches no other op. Merge it with `torch.export.default_decompositions()` to reach Core ATen.
    """
    lowerings: dict[str, Callable[..., Any]] = {
        **composite.COMPOSITES,
        **{name: functools.partial(decomposed, name) for name in formulas.FORMULAS},
        family.FORWARD: functools.partial(_convolution, _forward),
        family.ADJOINT: functools.partial(_convolution, _adjoint),
        family.WEIGHT_GRAD: _weight_grad,
    }
    return {
        operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.convops): lowering
        for name, lowering in lowerings.items()
    }
