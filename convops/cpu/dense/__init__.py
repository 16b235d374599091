"""Dense convolution and wide groups by Toom-Cook (Winograd), which multiplies less than oneDNN does."""

from __future__ import annotations

import math
import sys

import torch

from convops.core import torch_private
from convops.core.axes import Axis
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family
from convops.core.geometry import ceil_div
from convops.core.problem import Conv, WeightGrad
from convops.cpu import launch
from convops.cpu.dense import cost, plans
from convops.cpu.dense.layer import Layer
from convops.fallback import onednn, parts

HAS_PRICES = sys.platform != "darwin"
_MOST_TAPS, _LONGEST_STRIDE = 4096, 32  # which bound a tile's stage
_FEWEST_MULTIPLY_ADDS = 1 << 21
_CALL = 50_000  # nanoseconds of our Python, which stock does not spend
_LONG_MARGIN = 0.9  # ATen must take a long weight gradient in parts, and still rounds more
_LEAST_SHARE = 1 / 16  # a tap with fewer terms than this of the others' may drown in their rounding


def _declines(problem: Conv | WeightGrad) -> str | None:
    if reason := launch.unsupported(problem):
        return reason
    layer = Layer.of(problem)
    if problem.depthwise and problem.groups > 1:
        return "it is depthwise"
    if any(axis.stride > 1 and axis.dilation > 1 for axis in layer.axes):
        return "an axis has both a stride and a dilation"
    if layer.transposed and any(axis.stride > axis.taps for axis in layer.axes):
        return "its stride leaves outputs that no tap reaches"
    if layer.taps > _MOST_TAPS or any(axis.stride > _LONGEST_STRIDE for axis in layer.axes):
        return f"it has over {_MOST_TAPS} taps, or a stride over {_LONGEST_STRIDE}"
    return None


def _onednn_speed(dtype: torch.dtype) -> float:
    """Over that of float32, by what the processor's instructions multiply at once."""
    if dtype == torch.float32 or not (onednn.is_on() and torch_private.onednn_supports(dtype)):
        return 1
    has = torch.cpu.get_capabilities().get
    if has("amx_bf16" if dtype == torch.bfloat16 else "amx_fp16"):
        return 8
    return 2 if launch.lanes() == 4 or (dtype == torch.bfloat16 and has("avx512_bf16")) else 1


def _rarest_tap(axis: Axis) -> float:
    """The share of the outputs for which an outermost tap meets the input, and not its padding."""
    counts = (
        min(ceil_div(axis.x_size - shift, axis.stride), axis.y_size) - max(ceil_div(-shift, axis.stride), 0)
        for shift in (-axis.offset, axis.span - axis.offset)
    )
    return max(min(counts), 0) / axis.y_size


def _margin(layer: Layer) -> float:
    """The least predicted gain, which covers the error of the prediction.

    That is larger where copies outweigh products, since their time turns on what else uses the memory: in
    part of a panel, and where strides have each tile read much input for few products.
    """
    strides = sum(axis.stride > 1 for axis in layer.axes)
    if strides == 3:
        return 1.8
    reads_much = strides and cost.kind(layer) == "forward" and layer.filters <= layer.channels
    return 1.6 if reads_much or min(layer.channels, layer.filters) < layer.panel else 1.25


def _defers(problem: Conv | WeightGrad) -> str | None:
    layer = Layer.of(problem)
    if not HAS_PRICES:
        return "ATen multiplies through Accelerate here, against which it has not been timed"
    if layer.multiply_adds < _FEWEST_MULTIPLY_ADDS:
        return "so small a call is all overhead"
    if layer.is_weight_grad and math.prod(map(_rarest_tap, layer.axes)) < _LEAST_SHARE:
        return "some taps meet little but padding, so the guard would have it computed twice"
    margin = _margin(layer)
    if layer.is_weight_grad and parts.is_long(problem):
        margin = _LONG_MARGIN
    elif all(axis.taps <= axis.stride for axis in layer.axes):
        return "its windows do not overlap, so they share no products"
    elif all(axis.points == 1 for axis in cost.best(layer).axes):
        return "it has too few positions for a transform to pay"
    theirs = cost.onednn_time(layer) / _onednn_speed(problem.input.dtype)
    gain = theirs / (cost.time(layer, cost.best(layer)) + _CALL)
    return (
        None
        if gain >= margin
        else f"its transforms cost about what they save: the predicted gain is {gain:.2f}"
    )


FAMILY = Family("dense", (FORWARD, ADJOINT, WEIGHT_GRAD), plans.plan, _declines, _defers)
