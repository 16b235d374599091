"""Our convolutions with the output layout of stock's, on which a model's later `.view` may rely.

Stock reads a layout off every stride of the input and the weight, those of size-1 dimensions too, and gives
channels-last only if the back end that it picks has that. A test holds this to stock over many layouts.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from convops import functional
from convops.core import torch_private
from convops.core.problem import Ints
from convops.interop.torch_tools import refuse_torchscript_onnx

Known = Callable[[Any], bool]  # whether a condition on sizes, perhaps symbolic ones, certainly holds

_FORWARD = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {1: functional.conv_transpose1d, 2: functional.conv_transpose2d, 3: functional.conv_transpose3d}
_GPU_HAS_CHANNELS_LAST = torch.version.hip is None or os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"


def _shape(tensor: Tensor) -> Any:
    """Under `torch.jit.trace`, `shape` holds tensors, and each test of one warns."""
    return tuple(torch.ops.aten.size(tensor)) if torch.jit.is_tracing() else tensor.shape


def _suggests_channels_last(shape: Ints, strides: Ints, exactly: bool, known: Known) -> bool:
    """Whether the strides grow from the channels, through the last dimension and back, to the batch."""
    if known(strides[1] == 0):
        return False
    reach = 1
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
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


def _is_dense(shape: Ints, strides: Ints, order: Sequence[int], known: Known) -> bool:
    sizes = [shape[dim] for dim in order]
    return all(
        known(shape[dim] == 1) or known(strides[dim] == math.prod(sizes[i + 1 :]))
        for i, dim in enumerate(order)
    )


def _suggestion(
    shape: Ints, strides: Ints, weight_shape: Ints, weight_strides: Ints, exactly: bool, known: Known
) -> tuple[bool, bool]:
    """Whether either tensor suggests channels-last; and whether a cast of the input would say the same."""
    if len(shape) == len(weight_shape) - 1:
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    if len(shape) != len(weight_shape) or len(shape) < 3:  # the op says what is wrong
        return False, True
    if _suggests_channels_last(weight_shape, weight_strides, exactly, known):
        return True, True
    is_contiguous = _is_dense(shape, strides, range(len(shape)), known)
    # In 1d, stock first makes it contiguous.
    last = (len(shape) > 3 or is_contiguous) and _suggests_channels_last(shape, strides, exactly, known)
    return last, is_contiguous or _is_dense(shape, strides, (0, *range(2, len(shape)), 1), known)


_remembered_suggestion = functools.lru_cache(maxsize=1024)(_suggestion)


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
    refuse_torchscript_onnx()
    if isinstance(proxy := weight, Proxy) or isinstance(proxy := input, Proxy):  # it has no strides yet
        arguments = (input, weight, bias, stride, padding, dilation, groups, output_padding, rank)
        return proxy.tracer.create_proxy("call_function", convolution, arguments, {})
    suggestion: Callable[..., tuple[bool, bool]] = _remembered_suggestion
    known: Known = bool
    if torch.compiler.is_compiling() or type(input) is not Tensor:
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        suggestion, known = _suggestion, statically_known_true

    last = False
    if isinstance(input, Tensor) and input.layout == torch.strided and not input.is_nested:
        rest = (_shape(weight), weight.stride(), input.is_mps, known)
        last, survives_cast = suggestion(_shape(input), input.stride(), *rest)
        if not survives_cast and (dtype := _autocast_dtype(input)) != input.dtype:
            input = input.to(dtype)
            last, _ = suggestion(_shape(input), input.stride(), *rest)
    last = last and _has_channels_last(input, weight, stride, dilation, groups, output_padding, known)

    if output_padding is None:
        output = _FORWARD[rank](input, weight, bias, stride, padding, dilation, groups, channels_last=last)
    else:
        steps = (stride, padding, output_padding, groups, dilation)
        output = _TRANSPOSED[rank](input, weight, bias, *steps, channels_last=last)
    if last:
        shape, c = _shape(output), -rank - 1
        if known(shape[c] == 1) or (known(shape[-1] == 1) and known(math.prod(shape[-rank:]) == 1)):
            # The two layouts differ only in strides of size-1 dimensions, which the next layer reads.
            return output.view(*shape[:c], *shape[-rank:], shape[c]).movedim(-1, c)
    return output
