"""The layout of stock's output, on which a model's later `.view` may rely. Finding it adds no compile guard.

Stock reads a layout off every stride of the input and the weight, those of size-1 dimensions too, and gives
channels-last only if the back end that it picks has that. A test holds this to stock over many layouts.
"""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops.core import torch_private
from convops.core.layout import certainly
from convops.core.problem import Ints
from convops.fallback import onednn

_GPU_HAS_CHANNELS_LAST = torch.version.hip is None or os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"
_IS_APPLE_SILICON = platform.machine() == "arm64"


class Steps(NamedTuple):
    """A stock convolution's arguments after its tensors. It is transposed if it has an `output_padding`."""

    stride: Ints
    padding: Ints | str
    dilation: Ints
    groups: int
    output_padding: Ints | None


def _suggests_channels_last(shape: Ints, strides: Ints, exactly: bool) -> bool:
    """Whether the strides grow from the channels, through the last dimension and back, to the batch."""
    if certainly(strides[1] == 0):
        return False
    reach = 1
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if dim == 0 and certainly(reach == strides[1]):
            return False
        # A slice may have strides that no symbol relates to its sizes. They are then taken to be in order,
        # except that of a size-1 dimension, which says little of the rest.
        if exactly or certainly(shape[dim] <= 1):
            if not certainly(strides[dim] == reach if exactly else strides[dim] >= reach):
                return False
        elif certainly(strides[dim] < reach):
            return False
        reach = strides[dim] * shape[dim]
    return True


def _is_dense(shape: Ints, strides: Ints, order: Sequence[int]) -> bool:
    sizes = [shape[dim] for dim in order]
    return all(
        certainly(shape[dim] == 1) or certainly(strides[dim] == math.prod(sizes[i + 1 :]))
        for i, dim in enumerate(order)
    )


def _suggestion(input: Tensor, weight: Tensor) -> tuple[bool, bool]:
    """Whether either tensor suggests channels-last; and whether a cast of the input would say the same."""
    shape, strides, exactly = tuple(input.shape), input.stride(), input.is_mps
    if len(shape) == weight.dim() - 1:
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    if len(shape) != weight.dim() or len(shape) < 3:  # the op says what is wrong
        return False, True
    if _suggests_channels_last(weight.shape, weight.stride(), exactly):
        return True, True
    is_contiguous = _is_dense(shape, strides, range(len(shape)))
    # In 1d, stock first makes it contiguous.
    last = (len(shape) > 3 or is_contiguous) and _suggests_channels_last(shape, strides, exactly)
    return last, is_contiguous or _is_dense(shape, strides, (0, *range(2, len(shape)), 1))


@torch_private.constant_when_compiled
def _onednn_threads(dtype: torch.dtype) -> int:
    """0 where stock's CPU convolutions cannot use oneDNN."""
    is_16_bit = dtype in (torch.float16, torch.bfloat16)
    is_supported = torch_private.onednn_supports(dtype) if is_16_bit else dtype == torch.float32
    return torch.get_num_threads() if is_supported and onednn.is_on() else 0


@torch_private.constant_when_compiled
def _has_nnpack() -> bool:
    return bool(torch_private.nnpack_enabled() and torch.backends.nnpack.is_available())


def _autocast_dtype(input: Tensor) -> torch.dtype:
    device = input.device.type
    is_cast = device != "meta" and input.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return torch.get_autocast_dtype(device) if is_cast and torch.is_autocast_enabled(device) else input.dtype


def _own_2d_kernel_has_it(input: Tensor, weight: Tensor, steps: Steps, dtype: torch.dtype) -> bool:
    """torch's own CPU kernels have channels-last up to 2d. NNPACK and Arm's Winograd kernel do not."""
    (batch, channels, *sizes), taps = (1, *input.shape)[-weight.dim() :], weight.shape[2:]
    is_depthwise = steps.groups > 1 and certainly(channels == steps.groups)
    if is_depthwise and all(certainly(n == 1) for n in sizes):  # a group's one value has no layout
        return _suggests_channels_last(weight.shape, weight.stride(), False)
    if dtype != torch.float32 or steps.output_padding is not None or max(steps.dilation) > 1:
        return True
    is_recorded = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
    is_plain_3x3 = max(steps.stride) == 1 and len(taps) == 2 and all(certainly(k == 3) for k in taps)
    has_winograd = _IS_APPLE_SILICON and is_depthwise and is_plain_3x3 and not is_recorded
    if has_winograd and all(_is_dense(t.shape, t.stride(), range(t.dim())) for t in (input, weight)):
        return False
    padding: Any = (0,) if isinstance(steps.padding, str) else steps.padding
    fits_nnpack = not any(
        certainly(k > 16) or certainly(k <= padding[i % len(padding)]) for i, k in enumerate(taps)
    )
    return certainly(batch < 16) or not (fits_nnpack and _has_nnpack())


def _has_channels_last(input: Tensor, weight: Tensor, steps: Steps) -> bool:
    """Whether stock's back end has it, as cuDNN, MPS and oneDNN do."""
    if not (input.is_cpu or input.is_cuda):
        return input.is_mps
    dtype = _autocast_dtype(input).to_real() if input.is_complex() else _autocast_dtype(input)
    extras = zip(steps.output_padding or (), steps.stride, strict=False)
    suits_vendor = all(extra < stride for extra, stride in extras)
    if input.is_cuda:
        return (
            suits_vendor
            and _GPU_HAS_CHANNELS_LAST
            and torch.backends.cudnn.enabled
            and dtype != torch.float64
        )
    threads = _onednn_threads(dtype) if suits_vendor else 0
    if weight.dim() < 5:  # what oneDNN leaves to torch's own kernels is too small for their exceptions
        return threads > 0 or _own_2d_kernel_has_it(input, weight, steps, dtype)
    if threads == 0 or dtype != torch.float32:
        return threads > 0
    taps, (batch, *sizes) = weight.shape[-2:], (1, *input.shape)[-5:]
    is_pointwise = threads == max(*steps.stride, *steps.dilation) == 1 and certainly(math.prod(taps) == 1)
    if is_pointwise and not certainly(batch >= 16):
        return False
    is_large = certainly(batch > 1) or certainly(math.prod(sizes[:3]) > 20480)
    return steps.groups > 1 or is_large or (certainly(taps[0] > 3) and certainly(taps[1] > 3))


def choose(input: Tensor, weight: Tensor, steps: Steps) -> tuple[Tensor, bool]:
    """The input, cast if autocast would change what it suggests, and whether the output is channels-last."""
    if not isinstance(input, Tensor) or input.layout != torch.strided or input.is_nested:
        return input, False
    last, survives_cast = _suggestion(input, weight)
    if not survives_cast and (dtype := _autocast_dtype(input)) != input.dtype:
        input = input.to(dtype)
        last, _ = _suggestion(input, weight)
    if weight.dim() == 3 and steps.padding == "same" and steps.dilation[0] * (weight.shape[2] - 1) % 2:
        last = _suggests_channels_last(weight.shape, weight.stride(), input.is_mps)  # it pads a plain copy
    return input, last and _has_channels_last(input, weight, steps)


def is_suggested(input: Tensor, weight: Tensor) -> bool:
    return _suggestion(input, weight)[0]


def switches() -> tuple[Any, ...]:
    """Those of the process on which the choice depends, besides oneDNN's."""
    return torch_private.nnpack_enabled(), torch.get_num_threads(), torch_private.cudnn_enabled()


def has_ambiguous_strides(shape: Ints, rank: int) -> bool:
    """Whether the two layouts differ only in strides of size-1 dimensions, which the next layer reads."""
    is_a_pixel = certainly(shape[-1] == 1) and certainly(math.prod(shape[-rank:]) == 1)
    return is_a_pixel or certainly(shape[-rank - 1] == 1)


def with_channels_last_strides(output: Tensor, rank: int) -> Tensor:
    shape, c = output.shape, -rank - 1
    return output.view(*shape[:c], *shape[-rank:], shape[c]).movedim(-1, c)
