"""The reference for the streams."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convops.testing.oracle import conv


def _pairs(padding: Any, after: Any, lengths: Any, reach: Any, stride: Any) -> list[Any]:
    """The padding of the dimensions after time, for a convolution over these lengths."""
    if padding in (None, "same", "same_lower", "causal"):
        return [conv.same(padding, *dim) for dim in zip(lengths, reach, stride, strict=True)]
    return conv.pairs_of(padding, after, len(reach))


def _stream(
    transposed: bool,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    state: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "same",
    dilation: Any = 1,
    groups: int = 1,
    padding_after: Any = None,
    start: str = "zeros",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    rank, batched = weight.dim() - 2, input.dim() == weight.dim()
    stride, dilation = conv.each(stride, rank), conv.each(dilation, rank)
    reach = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    x, step = input if batched else input[None], stride[0]
    history = (reach[0] - 1) // step if transposed else max(reach[0] - step, 0)

    def zeros(count: int) -> Tensor:
        return x.new_zeros(*x.shape[:2], count, *x.shape[3:])

    if state is not None and (state.shape[-rank] or start == "zeros"):
        past = state if batched else state[None]
    else:
        past = zeros(history) if start == "zeros" else x[:, :, :1].repeat_interleave(history, 2)
    frames = torch.cat([past, x], 2)

    lengths = [n * s if transposed else n for n, s in zip(x.shape[3:], stride[1:], strict=True)]
    pairs = [(0, 0), *_pairs(padding, padding_after, lengths, reach[1:], stride[1:])]
    # Frames of zeros at the end make every call long enough. No output that is returned sees them.
    longer = torch.cat([frames, zeros(reach[0] + 1)], 2)
    if transposed:
        if padding in (
            None,
            "same",
            "same_lower",
            "causal",
        ):  # a short filter's output is filled up with zeros
            dims = zip(pairs[1:], reach[1:], stride[1:], strict=True)
            pairs[1:] = [(before, r - s - before) for (before, _), r, s in dims]
        y = conv.conv_transpose(longer, weight, bias, stride, pairs, 0, groups, dilation, **options)
        y, used = y[:, :, history * step : frames.shape[2] * step], x.shape[2]
    else:
        count = max(frames.shape[2] - history, 0) // step
        y = conv.conv(longer, weight, bias, stride, pairs, dilation, groups, **options)
        y, used = y[:, :, :count], count * step
    return (y, frames[:, :, used:]) if batched else (y[0], frames[0, :, used:])


def stream_conv(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _stream(False, *args, **kwargs)


def stream_conv_transpose(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _stream(True, *args, **kwargs)
