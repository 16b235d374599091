# mypy: ignore-errors
"""The one copy that an operand needs if it is not contiguous along the dimension that a kernel vectorises."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from convops.core.problem import Spec
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.scalars import disguised, revealed

_SIDE = 64  # 128 bytes of 16-bit values, which is a whole cache line in either direction


@triton.jit
def _addresses(tensor, strides, batch, channel, token, INNER: tl.constexpr, MULTIPLE: tl.constexpr):
    batch_stride, channel_stride, token_stride = revealed(strides, tl.int64, MULTIPLE)
    tensor += batch * batch_stride
    tensor += channel if INNER == 1 else channel * channel_stride
    return tensor + (token if INNER == 2 else token * token_stride)


@triton.jit
def copy_to_layout(
    source, target, sizes, strides, INNER: tl.constexpr, MULTIPLE: tl.constexpr, SIDE: tl.constexpr
):
    """A program copies a square of channels and tokens, which Triton transposes in shared memory.

    INNER has the dimension of each tensor whose stride is 1, or 0.
    MULTIPLE divides the other strides, and the sizes.
    """
    channels, length = revealed(sizes, tl.int64, MULTIPLE)
    program, across, down = tl.program_id(0), tl.cdiv(length, SIDE), tl.cdiv(channels, SIDE)
    token = program % across * SIDE + tl.arange(0, SIDE)[None, :]
    channel = program // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    batch, mask = program // across // down, (channel < channels) & (token < length)
    values = tl.load(_addresses(source, strides[0], batch, channel, token, INNER[0], MULTIPLE), mask)
    tl.store(_addresses(target, strides[1], batch, channel, token, INNER[1], MULTIPLE), values, mask)


class Relayout:
    """Gives an operand a stride of 1 or 0 in dimension `inner`. `spec` describes the result."""

    def __init__(self, spec: Spec | None, inner: int) -> None:
        self.spec, self._copy = spec, None
        if spec is None or spec.shape[inner] == 1 or spec.strides[inner] <= 1:
            return
        batch, channels, length = spec.shape
        self.spec = spec._replace(
            strides=(channels * length, *((1, channels) if inner == 1 else (length, 1)))
        )
        own_inner = next((dim for dim in (1, 2) if spec.strides[dim] == 1), 0)
        steps = [stride for dim, stride in enumerate(spec.strides) if not 0 < dim == own_inner]
        arguments = {
            "sizes": disguised(channels, length),
            "strides": (disguised(*spec.strides), disguised(*self.spec.strides)),
            "INNER": (own_inner, inner),
            "MULTIPLE": 1 if any(n % 8 for n in (channels, length, *steps)) else 8,
            "SIDE": _SIDE,
        }
        grid = (batch * triton.cdiv(channels, _SIDE) * triton.cdiv(length, _SIDE),)
        self._copy = KernelLaunch(copy_to_layout, grid, arguments)

    def __call__(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        if self._copy is None:
            return tensor
        copy = scratch((self.spec.numel,), tensor.dtype, tensor.device)
        self._copy(tensor, copy)
        return copy
