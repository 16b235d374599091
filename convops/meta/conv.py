"""The three primitives and their fused backward."""

from __future__ import annotations

from typing import Any

import torch

from convops.core import family, geometry, layout
from convops.core.geometry import Geometry
from convops.core.problem import Backward, Conv, Ints, Spec, WeightGrad
from convops.meta import checks
from convops.meta.checks import check


def check_weight(op: str, input: Spec, weight: Spec, groups: int, transposed: bool) -> int:
    """Check channels, groups and taps; return the number of output channels."""
    channels, (first, second, *taps) = input.shape[1], weight.shape
    checks.check_steps(op, "groups", [groups])
    side = "input" if transposed else "output"
    check(
        op,
        first % groups == 0,
        lambda: f"weight has {first} {side} channels, which groups={groups} does not divide",
    )
    expected = first if transposed else second * groups
    check(
        op,
        channels == expected,
        lambda: (
            f"input has {channels} channels, but weight of shape {weight.shape} with groups={groups} "
            f"takes {expected}"
        ),
    )
    for k in taps:
        check(op, k > 0, lambda: f"weight has shape {weight.shape}, but a kernel size must be positive")
    return second * groups if transposed else first


def _relation(op: str, x_size: Ints, y_size: Ints, taps: Ints, shared: Geometry) -> dict[str, Any]:
    checks.check_steps(op, "stride", shared.stride)
    checks.check_steps(op, "dilation", shared.dilation)
    for n in (*x_size, *y_size):
        check(op, n >= 0, lambda n=n: f"size must not be negative, got {n}")  # type: ignore[misc]
    for n, k, stride, offset, dilation in zip(y_size, taps, *shared[:3], strict=True):
        span = geometry.span(k, dilation)
        checks.check_limit(op, "dilation * (kernel size - 1)", span, checks.MAX_STEP)
        checks.check_limit(op, "the padding", offset, checks.MAX_STEP)
        checks.check_limit(op, "the padded length", geometry.covered(n, span, stride), checks.MAX_ELEMENTS)
    return shared._asdict()


def _check_ranks(op: str, input: Spec, name: str, other: Spec, **lists: Ints) -> None:
    rank = len(input.shape) - 2
    check(op, rank >= 1, lambda: f"input has shape {input.shape}, but must be (batch, channels, *sizes)")
    same = len(other.shape) == rank + 2
    check(
        op, same, lambda: f"{name} has shape {other.shape}, but must have {rank + 2} dimensions, as input has"
    )
    for key, values in lists.items():
        if len(values) != rank:
            raise RuntimeError(
                f"{op}: {key} is {list(values)}, but must have {rank} values, one per dimension"
            )


def describe(
    op: str,
    transposed: bool,
    device: torch.device,
    input: Spec,
    weight: Spec,
    bias: Spec | None,
    residual: Spec | None,
    size: Ints,
    stride: Ints,
    offset: Ints,
    dilation: Ints,
    groups: int,
    channels_last: bool,
    activation: str | None,
    negative_slope: float,
) -> Conv:
    _check_ranks(op, input, "weight", weight, size=size, stride=stride, offset=offset, dilation=dilation)
    checks.check_dtypes(op, device, input, weight=weight, bias=bias, residual=residual)
    channels = check_weight(op, input, weight, groups, transposed)
    x_size, y_size = (size, input.shape[2:]) if transposed else (input.shape[2:], size)
    relation = _relation(op, x_size, y_size, weight.shape[2:], Geometry(stride, offset, dilation, groups))
    output = layout.dense((input.shape[0], channels, *size), input.dtype, channels_last)
    checks.check_sizes(op, input=input, weight=weight, output=output)
    checks.check_shape(op, "bias", bias, (channels,), "one value per output channel")
    checks.check_shape(op, "residual", residual, output.shape, "the output's")
    return Conv(
        device=device,
        input=input,
        weight=weight,
        bias=bias,
        residual=residual,
        output=output,
        transposed=transposed,
        activation=checks.checked_activation(op, activation, input),
        negative_slope=negative_slope,
        **relation,
    )


def forward(*args: Any) -> Conv:
    return describe(family.FORWARD, False, *args)


def adjoint(*args: Any) -> Conv:
    return describe(family.ADJOINT, True, *args)


def weight_grad(
    device: torch.device,
    input: Spec,
    grad_output: Spec,
    size: Ints,
    stride: Ints,
    offset: Ints,
    dilation: Ints,
    groups: int,
    channels_last: bool,
    dtype: torch.dtype,
) -> WeightGrad:
    op = family.WEIGHT_GRAD
    _check_ranks(
        op, input, "grad_output", grad_output, size=size, stride=stride, offset=offset, dilation=dilation
    )
    checks.check_steps(op, "groups", [groups])
    checks.check_steps(op, "size", size)
    grad_weight = layout.dense((grad_output.shape[1], input.shape[1] // groups, *size), dtype, channels_last)
    differentiable = input.dtype not in checks.INTEGERS
    check(op, differentiable, lambda: f"input has dtype {input.dtype}, but must be floating or complex")
    checks.check_dtypes(op, device, input, result=grad_weight)
    checks.check_same_dtype(op, "grad_output", grad_output, input)
    check_weight(op, input, grad_weight, groups, transposed=False)
    shape = (input.shape[0], *grad_output.shape[1:])
    checks.check_shape(op, "grad_output", grad_output, shape, "with the input's batch size")
    checks.check_sizes(op, input=input, grad_output=grad_output, weight=grad_weight)
    shared = Geometry(stride, offset, dilation, groups)
    relation = _relation(op, input.shape[2:], grad_output.shape[2:], size, shared)
    return WeightGrad(
        device=device, input=input, grad_output=grad_output, grad_weight=grad_weight, **relation
    )


def backward(
    device: torch.device,
    grad_output: Spec,
    input: Spec,
    weight: Spec,
    bias: Spec | None,
    stride: Ints,
    offset: Ints,
    dilation: Ints,
    groups: int,
    activation: str | None,
    negative_slope: float,
    output_mask: tuple[bool, ...],
) -> Backward:
    op = family.BACKWARD
    _check_ranks(op, input, "grad_output", grad_output)
    checks.check_real(op, input)
    shared = Geometry(stride, offset, dilation, groups)
    size = grad_output.shape[2:]
    conv = describe(
        op, False, device, input, weight, bias, None, size, *shared, False, activation, negative_slope
    )
    checks.check_shape(op, "grad_output", grad_output, conv.output.shape, "the output's")
    checks.check_same_dtype(op, "grad_output", grad_output, input)
    valid = len(output_mask) == 3 and any(output_mask) and (bias is not None or not output_mask[2])
    check(op, valid, lambda: f"output_mask is {list(output_mask)}, but must choose among the tensors given")
    grad_input, grad_weight, grad_bias = (
        layout.like(primal) if wanted and primal else None
        for primal, wanted in zip((input, weight, bias), output_mask, strict=True)
    )
    return Backward(
        device=device,
        grad_output=grad_output,
        input=input,
        weight=weight,
        bias=bias,
        grad_input=grad_input,
        grad_weight=grad_weight,
        grad_bias=grad_bias,
        activation=conv.activation,
        negative_slope=negative_slope,
        **shared._asdict(),
    )
