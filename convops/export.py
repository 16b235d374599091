"""Lowering our ops to ATen, for ONNX and for programs that run where convops is not installed.

Unlike the ATen route, which plans for one problem, these hold for every value of a dynamic size: where a
choice depends on one, they take the branch that is always right.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import traceback

from convops.core import activations, family, geometry, layout, torch_private
from convops.core.geometry import Geometry
from convops.core.layout import certainly
from convops.core.problem import Ints
from convops.core.torch_private import Op
from convops.ops import composite, formulas
from convops.ops.formulas.standin import decomposed

__all__ = ["decompositions"]

Margins = list[tuple[int, int]]

_calls = itertools.count()


def _as_written(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call a stock function, and name it as the source of its node. Quantizers find their work by that."""
    meta = traceback.get_current_meta()
    before = meta.get("source_fn_stack")
    meta["source_fn_stack"] = [(f"{function.__name__}_lowered_{next(_calls)}", function)]
    try:
        return function(*args)
    finally:
        del meta["source_fn_stack"]
        if before is not None:
            meta["source_fn_stack"] = before


def _reframed(x: Tensor, margins: Margins) -> Tensor:
    """Add zeros where a margin is positive, then crop where it is negative, perhaps into those zeros.

    A symbolic margin goes whole into the first step. It then cancels in the result's size, whereas
    taking it apart with max and min gives expressions that take minutes to reason about.
    """
    amounts = [amount for pair in reversed(margins) for amount in pair]
    crops = [min(amount, 0) if isinstance(amount, int) else 0 for amount in amounts]
    for step in ([amount - crop for amount, crop in zip(amounts, crops, strict=True)], crops):
        if not all(certainly(amount == 0) for amount in step):
            x = F.pad(x, step)
    return x


def _spans(taps: Sequence[int], g: Geometry) -> list[int]:
    return [geometry.span(k, dilation) for k, dilation in zip(taps, g.dilation, strict=True)]


def _framed(x: Tensor, size: Sequence[int], taps: Sequence[int], g: Geometry) -> tuple[Tensor, list[int]]:
    """x, and the padding on both sides with which ATen gives `size` windows."""
    padding, margins = [], []
    for length, n, span, stride, offset in zip(x.shape[2:], size, _spans(taps, g), *g[:2], strict=True):
        even = isinstance(offset, int) and offset >= 0
        even = even and certainly(geometry.forward_size(length, span, stride, offset, offset) == n)
        padding.append(offset if even else 0)
        margins.append((0, 0) if even else (offset, geometry.covered(n, span, stride) - offset - length))
    return _reframed(x, margins), padding


def forward(x: Tensor, w: Tensor, bias: Tensor | None, size: Ints, g: Geometry) -> Tensor:
    x, padding = _framed(x, size, w.shape[2:], g)
    return _as_written(getattr(F, f"conv{len(size)}d"), x, w, bias, g.stride, padding, g.dilation, g.groups)


def adjoint(y: Tensor, w: Tensor, bias: Tensor | None, size: Ints, g: Geometry) -> Tensor:
    convolve = functools.partial(_as_written, getattr(F, f"conv_transpose{len(size)}d"), y, w)
    margins, extras = [], []
    for n, length, span, stride, offset in zip(
        y.shape[2:], size, _spans(w.shape[2:], g), *g[:2], strict=True
    ):
        after = length + offset - geometry.covered(n, span, stride)
        margins.append((-offset, after))
        if isinstance(offset, int) and offset >= 0 and not certainly(length == 0):
            extras += [extra for extra in range(stride) if certainly(after + offset == extra)]
    if len(extras) == len(size):  # ATen's own padding and output_padding say it all
        return convolve(bias, g.stride, g.offset, extras, g.groups, g.dilation)
    x = _reframed(convolve(None, g.stride, 0, 0, g.groups, g.dilation), margins)
    return x if bias is None else x + bias.view(-1, *[1] * len(size))


def _laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """The graph may go on to `.view` it. The reshapes of `layout.arranged` would block fusions."""
    wanted = layout.dense(tensor.shape, tensor.dtype, channels_last)
    if all(
        certainly(n == 1) or certainly(a == b) for n, a, b in zip(*wanted[:2], tensor.stride(), strict=True)
    ):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()


def convolution(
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


def decompositions() -> dict[Op, Callable[..., Any]]:
    """A new table, for `ExportedProgram.run_decompositions`, that leaves only ATen ops in place of ours.

    It touches no other op. Merge it with `torch.export.default_decompositions()` to reach Core ATen.
    """
    lowerings: dict[str, Callable[..., Any]] = {
        **composite.COMPOSITES,
        **{name: functools.partial(decomposed, name) for name in formulas.FORMULAS},
        family.FORWARD: functools.partial(convolution, forward),
        family.ADJOINT: functools.partial(convolution, adjoint),
        family.WEIGHT_GRAD: _weight_grad,
    }
    return {
        operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.convops): lowering
        for name, lowering in lowerings.items()
    }


def lower_while_tracing(mode: Any, op: Op, types: Any, args: Any, kwargs: Any) -> Any:
    """The rule for a primitive that is being functionalized, for the cases that no table can serve.

    The ONNX exporter takes none. And an op that mutates is wrapped before one is consulted, and then no
    longer matches it.
    """
    lowering: Any
    if torch.onnx.is_in_onnx_export():
        lowering = decompositions()[op]
    else:
        lowering = (
            torch_private.active_decompositions().get(op) if torch_private.schema(op).is_mutable else None
        )
    if lowering is None:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return lowering(*args, **kwargs)
