"""The classes of problem that ATen gets wrong on the CPU, as random sweeps such as `make fuzz` found them.

`padding` and `size` are those of x as ATen sees it.
"""

from __future__ import annotations

import functools
import math

import torch

from convops.core import geometry, layout, torch_private
from convops.core.problem import Ints, Relation

NNPACK_BATCH = 16  # the least that ATen gives it
_IS_BUILT = torch.backends.mkldnn.is_available()


def is_on() -> bool:
    """Whether ATen has oneDNN, which it lacks on a Mac, and may use it. Plans are kept for each answer."""
    return _IS_BUILT and bool(torch.backends.mkldnn.enabled)


def may_reach_nnpack(problem: Relation, dtype: torch.dtype) -> bool:
    """ATen's stand-in for oneDNN in a forward. It transforms whole tiles, over which a NaN then spreads."""
    if problem.device.type != "cpu" or is_on() or dtype != torch.float32 or problem.rank > 2:
        return False
    return not layout.certainly(problem.xwy[0].shape[0] < NNPACK_BATCH) and max(problem.dilation) == 1


def is_passed_over(input: Ints) -> bool:
    """ATen keeps oneDNN from what it takes for a small sample, and does not count a volume's width."""
    return input[0] == 1 and math.prod(input[:4]) <= 20480


def misreads_depth(problem: Relation, padding: int) -> bool:
    """With AVX-512, a 3d weight gradient can be wrong, or crash, if it pads a strided depth widely."""
    return problem.device.type == "cpu" and problem.rank == 3 and problem.stride[0] > 1 and padding > 1


def is_safe_channels_last(problem: Relation, dtype: torch.dtype, width: int, weight_grad: bool) -> bool:
    """Wrong values need 16 bits in 3d, a single channel, or a tensor of a single column.

    With AVX2, a strided 1×1 weight gradient can write past its scratch if channels leave a vector short.
    """
    x, w, y = problem.xwy
    if weight_grad and math.prod(w.shape[2:]) == 1 and math.prod(problem.stride) > 1 and w.shape[1] % 16:
        return False
    if problem.rank == 3 and dtype != torch.float32:
        return False
    return all(n > 1 for n in (x.shape[1], y.shape[1], width, y.shape[-1]))


def _spans(problem: Relation) -> list[int]:
    return [geometry.span(k, d) for k, d in zip(problem.xwy[1].shape[2:], problem.dilation, strict=True)]


def _fails_in_16_bits(problem: Relation, padding: Ints, size: Ints) -> bool:
    # With AVX-512 BF16, it never returns from a wide depthwise filter whose channels fit in one vector.
    if problem.depthwise and problem.groups <= 16 and problem.xwy[1].shape[-1] > 8:
        return True
    # A weight gradient reads unwritten memory if it pads a dimension shorter than a window or a stride.
    dims = zip(padding, size, _spans(problem), problem.stride, strict=True)
    return any(pad > 0 and (n <= span or n < stride) for pad, n, span, stride in dims)


def _fails_with_amx(problem: Relation, padding: Ints, size: Ints, adjoint: bool, weight_grad: bool) -> bool:
    (_, w, y), spans, stride = problem.xwy, _spans(problem), problem.stride
    # Any pass can fail with unlike strides in a plane, or on a strided single column.
    if problem.rank > 1 and (stride[-2] != stride[-1] or (stride[-1] > 1 and y.shape[-1] == 1)):
        return True
    # The forward folds a long stride into a few channels, and is wrong if it can only fold a part.
    if stride[-1] >= 4 and w.shape[1] < 32 and w.shape[1] % 2 == 0:
        return True
    # The adjoint is wrong if the last planes are in no window.
    has_planes = adjoint and problem.rank == 3 and stride[0] > 1
    if has_planes and geometry.covered(y.shape[2], spans[0], stride[0]) < size[0] + padding[0]:
        return True
    # A weight gradient reads unwritten memory after a row, if the filter is two strides wide.
    is_wide = weight_grad and 1 < stride[-1] <= (spans[-1] + 1) // 2
    is_centred = padding[-1] > 0 and 2 * padding[-1] <= spans[-1]
    return is_wide and not (is_centred and (problem.rank == 1 or stride[-1] == 2))


@functools.cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def safe_dtype(
    problem: Relation, dtype: torch.dtype, padding: Ints, size: Ints, *, adjoint: bool, weight_grad: bool
) -> torch.dtype:
    """Without oneDNN, ATen keeps partial sums in 16 bits, and is slower than in fp32."""
    if dtype not in (torch.float16, torch.bfloat16):
        return dtype
    if not (is_on() and torch_private.onednn_supports(dtype)) or _fails_in_16_bits(problem, padding, size):
        return torch.float32
    if _has_amx() and _fails_with_amx(problem, padding, size, adjoint, weight_grad):
        return torch.float32
    return dtype
