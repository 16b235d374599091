"""Our convolutions with the output layout of stock's, on which a model's later `.view` may rely.

Stock reads a layout off every stride of the input and the weight, those of size-1 dimensions too, and gives
channels-last only if the back end that it picks has that. A test holds this to stock over many layouts.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convops import functional
from convops.core import torch_private
from convops.core.problem import Ints

Known = Callable[[Any], bool]  # whether a condition on sizes, perhaps symbolic ones, certainly holds

_FORWARD = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {1: functional.conv_transpose1d, 2: functional.conv_transpose2d, 3: functional.conv_transpose3d}
_GPU_HAS_CHANNELS_LAST = torch.version.hip is None or os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"


def _shape(tensor: Tensor) -> Any:
    """Under `torch.jit.trace`, `shape` holds tensors, and each test of one warns."""
    return torch.ops.aten.size(tensor) if torch.jit.is_tracing() else tensor.shape


def _suggests_channels_last(tensor: Tensor, rank: int, known: Known) -> bool:
    """Whether the strides grow from the channels, through the last dimension and back, to the batch."""
    strides = tensor.stride()
    if known(strides[-rank - 1] > strides[-1]) or known(strides[-rank - 1] == 0):
        return False
    shape, reach, exactly = _shape(tensor), 1, tensor.is_mps
    if len(shape) == rank + 1:
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    for dim in (1, *range(rank + 1, 1, -1), 0):
        if dim == 0 and known(reach == strides[1]):
            return False
        # A slice may have strides that no symbol relates to its sizes. They are then taken to be in order,
        # except that of a size-1 dimension, which says little of the rest.
        if exactly or known(shape[dim] <= 1):
            if not known(strides[dim] == reach if exactly else strides[dim] >= reach):
                return False
        elif known(strides[dim] < reach):
            return False
        reach = strides[dim] * shape[dim]
    return True


@torch_private.constant_when_compiled
def _onednn_threads(dtype: torch.dtype) -> int:
    """0 where stock's CPU convolutions cannot use oneDNN."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return 0
    is_16_bit = dtype in (torch.float16, torch.bfloat16)
    is_supported = torch_private.onednn_supports(dtype) if is_16_bit else dtype == torch.float32
    return torch.get_num_threads() if is_supported else 0


def _autocast_dtype(input: Tensor) -> torch.dtype:
    device = input.device.type
    is_cast = device != "meta" and input.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return torch.get_autocast_dtype(device) if is_cast and torch.is_autocast_enabled(device) else input.dtype


def _has_channels_last(
    input: Tensor, weight: Tensor, stride: Ints, dilation: Ints, groups: int, extra: Any, known: Known
) -> bool:
    """Whether stock's back end has it: cuDNN, MPS and oneDNN do, and torch's own CPU kernels up to 2d."""
    if input.is_cpu and weight.dim() < 5:
        return True
    if not (input.is_cpu or input.is_cuda):
        return input.is_mps
    if extra is not None and any(n >= step for n, step in zip(extra, stride, strict=True)):
        return False
    dtype = _autocast_dtype(input).to_real() if input.is_complex() else _autocast_dtype(input)
    if input.is_cuda:
        return _GPU_HAS_CHANNELS_LAST and torch.backends.cudnn.enabled and dtype != torch.float64
    threads, taps, (batch, *sizes) = _onednn_threads(dtype), _shape(weight)[-2:], (1, *_shape(input))[-5:]
    if threads == 0 or dtype != torch.float32:
        return threads > 0
    if threads == max(*stride, *dilation) == 1 and known(math.prod(taps) == 1) and not known(batch >= 16):
        return False
    is_large = known(batch > 1) or known(math.prod(sizes[:3]) > 20480)
    return groups > 1 or is_large or (known(taps[0] > 3) and known(taps[1] > 3))


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Any,
    dilation: Ints,
    groups: int,
    output_padding: Sequence[int] | None,
    rank: int,
) -> Tensor:
    """It is transposed if it has an `output_padding`. Choosing the layout adds no compile guard."""
    if isinstance(input, torch.fx.Proxy):  # it has no strides yet
        arguments = (input, weight, bias, stride, padding, dilation, groups, output_padding, rank)
        return input.tracer.create_proxy("call_function", convolution, arguments, {})
    known: Known = bool
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true as known  # slow to import

    last = False
    is_strided = isinstance(input, Tensor) and input.layout == torch.strided and not input.is_nested
    if is_strided and rank < input.dim() <= weight.dim() == rank + 2:  # or the op says what is wrong
        last = _suggests_channels_last(input, rank, known)
        is_decided = last or known(input.stride(-rank - 1) > input.stride(-1))
        if not is_decided and (dtype := _autocast_dtype(input)) != input.dtype:
            input = input.to(dtype)  # the copy of a slice is dense, and may suggest it
            last = _suggests_channels_last(input, rank, known)
        if last and rank == 1:  # stock first makes it contiguous
            last = any(known(n == 1) for n in _shape(input)[-2:]) and input.is_contiguous()
        last = last or _suggests_channels_last(weight, rank, known)
        last = last and _has_channels_last(input, weight, stride, dilation, groups, output_padding, known)

    if output_padding is None:
        output = _FORWARD[rank](input, weight, bias, stride, padding, dilation, groups, channels_last=last)
    else:
        steps = (stride, padding, output_padding, groups, dilation)
        output = _TRANSPOSED[rank](input, weight, bias, *steps, channels_last=last)
    if last:
        shape = _shape(output)
        channels, sizes = shape[-rank - 1], shape[-rank:]
        if known(channels == 1) or known(math.prod(sizes) == 1):
            # The two layouts differ only in strides of size-1 dimensions, which the next layer reads.
            return output.view(*shape[: -rank - 1], *sizes, channels).movedim(-1, -rank - 1)
    return output
