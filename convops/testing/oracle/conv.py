"""The reference for the convolutions and their primitives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.testing.oracle.common import finished, gradients, tracked


def each(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * rank if len(values) == 1 else values


def _pad(x: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Add zeros and then crop, so that a crop may remove more than the tensor had."""
    x = F.pad(x, [max(n, 0) for pair in reversed(pairs) for n in pair])
    for dim, (before, after) in enumerate(pairs, start=2):
        x = x.narrow(dim, min(max(-before, 0), x.shape[dim]), x.shape[dim] + min(before, 0) + min(after, 0))
    return x


def _taps(
    kernel: Sequence[int], counts: Sequence[int], stride: Any, dilation: Any
) -> Iterator[tuple[Any, Any]]:
    """Each tap's index into the weight, and the slice of a padded x that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        window = (
            slice(k * d, k * d + n * s, s) for k, n, s, d in zip(tap, counts, stride, dilation, strict=True)
        )
        yield (..., *tap), (..., *window)


def _framing(
    lengths: Any, counts: Any, kernel: Any, stride: Any, offset: Any, dilation: Any
) -> list[tuple[int, int]]:
    """The padding after which x starts at the first window and has room for all of them."""
    dims = zip(lengths, counts, kernel, stride, offset, dilation, strict=True)
    return [(o, n * s + (k - 1) * d - length - o) for length, n, k, s, o, d in dims]


def _grouped(tensor: Tensor, dim: int, groups: int) -> Tensor:
    return tensor.unflatten(dim, (groups, tensor.shape[dim] // groups))


def conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Any,
    residual: Any,
    size: Any,
    stride: Any,
    offset: Any,
    dilation: Any,
    groups: int,
    channels_last: Any = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    kernel = weight.shape[2:]
    x = _grouped(_pad(input, _framing(input.shape[2:], size, kernel, stride, offset, dilation)), 1, groups)
    w = _grouped(weight, 0, groups)
    y: Any = sum(
        torch.einsum("ngi...,goi->ngo...", x[at], w[tap]) for tap, at in _taps(kernel, size, stride, dilation)
    )
    return finished(y.flatten(1, 2), bias, residual, activation, negative_slope)


def conv_adjoint(
    input: Tensor,
    weight: Tensor,
    bias: Any,
    residual: Any,
    size: Any,
    stride: Any,
    offset: Any,
    dilation: Any,
    groups: int,
    channels_last: Any = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    kernel, counts = weight.shape[2:], input.shape[2:]
    pairs = _framing(size, counts, kernel, stride, offset, dilation)
    y, w = _grouped(input, 1, groups), _grouped(weight, 0, groups)
    x = y.new_zeros(len(y), groups, w.shape[2], *(n + sum(pair) for n, pair in zip(size, pairs, strict=True)))
    for tap, at in _taps(kernel, counts, stride, dilation):
        x[at] += torch.einsum("ngo...,goi->ngi...", y, w[tap])
    x = _pad(x.flatten(1, 2), [(-before, -after) for before, after in pairs])
    return finished(x, bias, residual, activation, negative_slope)


def conv_weight_grad(
    input: Tensor,
    grad_output: Tensor,
    size: Any,
    stride: Any,
    offset: Any,
    dilation: Any,
    groups: int,
    *_: Any,
) -> Tensor:
    counts = grad_output.shape[2:]
    x = _grouped(_pad(input, _framing(input.shape[2:], counts, size, stride, offset, dilation)), 1, groups)
    y = _grouped(grad_output, 1, groups).flatten(3)
    taps = [
        torch.einsum("ngip,ngop->goi", x[at].flatten(3), y) for _, at in _taps(size, counts, stride, dilation)
    ]
    return torch.stack(taps, -1).flatten(0, 1).unflatten(-1, size)


@torch.enable_grad()
def conv_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias: Any, *rest: Any
) -> tuple[Tensor, ...]:
    *shared, activation, slope, mask = rest
    primals = tracked(input, weight, bias)
    output = conv_forward(*primals, None, grad_output.shape[2:], *shared, None, activation, slope)  # type: ignore
    return gradients(
        [output], [grad_output], [p if wanted else None for p, wanted in zip(primals, mask, strict=True)]
    )


def pairs_of(padding: Any, padding_after: Any, rank: int) -> list[Any]:
    if padding_after is not None:
        return list(zip(each(padding, rank), each(padding_after, rank), strict=True))
    return [each(item, 2) for item in each(0 if padding == "valid" else padding, rank)]


def same(name: str, length: int, reach: int, stride: int) -> tuple[int, int]:
    total = max((math.ceil(length / stride) - 1) * stride + reach - length, 0)
    before = math.ceil(total / 2) if name == "same_lower" else math.floor(total / 2)
    return before, total - before


def _extended(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    if mode == "circular":
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        before, after = max(before, 0), max(after, 0)
    last = x.shape[dim] - 1
    index = torch.arange(-before, last + 1 + after)
    if mode == "reflect":
        index = last - (last - index.abs()).abs()
    return x.index_select(dim, index % (last + 1) if mode == "circular" else index.clamp(0, last))


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    padding_after: Any = None,
    padding_mode: str = "zeros",
    residual: Any = None,
    **epilogue: Any,
) -> Tensor:
    rank = weight.dim() - 2
    x = input if input.dim() == weight.dim() else input[None]
    stride, dilation = each(stride, rank), each(dilation, rank)
    reach = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    if padding in ("same", "same_lower", "causal"):
        pairs = [same(padding, *dim) for dim in zip(x.shape[2:], reach, stride, strict=True)]
        pairs[0] = (reach[0] - 1, 0) if padding == "causal" else pairs[0]
    else:
        pairs = pairs_of(padding, padding_after, rank)
    size = [
        (n + sum(pair) - r) // s + 1 for n, pair, r, s in zip(x.shape[2:], pairs, reach, stride, strict=True)
    ]
    offset = [before for before, _ in pairs]
    if padding_mode != "zeros" and 0 not in x.shape[:2]:
        for dim, (before, after) in enumerate(pairs, start=2):
            x = _extended(x, dim, before, after, padding_mode)
        offset = [0] * rank
    y = conv_forward(
        x, weight, bias, residual, [max(n, 0) for n in size], stride, offset, dilation, groups, **epilogue
    )
    return y if input.dim() == weight.dim() else y[0]


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    padding_after: Any = None,
    residual: Any = None,
    **epilogue: Any,
) -> Tensor:
    rank = weight.dim() - 2
    y = input if input.dim() == weight.dim() else input[None]
    stride, dilation = each(stride, rank), each(dilation, rank)
    reach = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    if padding in ("same", "same_lower", "causal"):
        size = [n * s for n, s in zip(y.shape[2:], stride, strict=True)]
        offset = [same(padding, *dim)[0] for dim in zip(size, reach, stride, strict=True)]
        offset[0] = 0 if padding == "causal" else offset[0]
    else:
        pairs = pairs_of(padding, padding_after, rank)
        dims = zip(y.shape[2:], stride, reach, pairs, each(output_padding, rank), strict=True)
        size = [(n - 1) * s + r - sum(pair) + extra for n, s, r, pair, extra in dims]
        offset = [before for before, _ in pairs]
    x = conv_adjoint(y, weight, bias, residual, size, stride, offset, dilation, groups, **epilogue)
    return x if input.dim() == weight.dim() else x[0]
