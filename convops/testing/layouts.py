"""The ways in which a caller's tensor may lie in memory."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def contiguous(tensor: Tensor) -> Tensor:
    return _in_order(tensor, list(range(tensor.dim())))


def channels_last(tensor: Tensor) -> Tensor:
    return _in_order(tensor, [0, *range(2, tensor.dim()), 1]) if tensor.dim() > 2 else permuted(tensor)


def permuted(tensor: Tensor) -> Tensor:
    """The first dimension is the fastest."""
    return _in_order(tensor, list(reversed(range(tensor.dim()))))


def sliced(tensor: Tensor) -> Tensor:
    """Every other element of a larger tensor, from an odd offset."""
    room = tensor.new_zeros([2 * n + 1 for n in tensor.shape])
    return room[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def channel_slice(tensor: Tensor) -> Tensor:
    """Some channels of a wider channels-last tensor, as a fused projection gives them."""
    if tensor.dim() < 2:
        return sliced(tensor)
    room = channels_last(tensor.new_zeros(len(tensor), tensor.shape[1] + 3, *tensor.shape[2:]))
    return room[:, 1:-2].copy_(tensor)


def expanded(tensor: Tensor) -> Tensor:
    """The first slice of the last dimension, repeated with a stride of 0. This one changes the values."""
    return contiguous(tensor[..., :1]).expand(tensor.shape) if tensor.dim() else tensor.clone()


def odd_unit_strides(tensor: Tensor) -> Tensor:
    """Contiguous, but dimensions of size 1 have a stride of 1, so that it may look channels-last."""
    tensor = contiguous(tensor)
    return tensor.as_strided(
        tensor.shape, [1 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    )


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    layout.__name__: layout
    for layout in (contiguous, channels_last, permuted, sliced, channel_slice, expanded, odd_unit_strides)
}
