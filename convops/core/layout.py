"""The layout rule: what counts as channels-last, and the strides of a result."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from convops.core.geometry import at_least
from convops.core.problem import Ints, Spec


def certainly(condition: bool) -> bool:
    """Whether a condition holds for every value of the symbols in it. This adds no guard.

    A symbolic size that may be 1 is thereby taken to exceed 1. Where it turns out to be 1, the two layouts
    put every element at the same address, so one graph serves both cases.
    """
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # loaded with the first symbol

    return statically_known_true(condition)


def has_two_layouts(shape: Sequence[int]) -> bool:
    return len(shape) > 2 and not certainly(shape[1] <= 1) and not all(certainly(n <= 1) for n in shape[2:])


def is_channels_last(tensor: Tensor | Spec) -> bool:
    strides = tensor.strides if isinstance(tensor, Spec) else tensor.stride()
    return len(strides) > 2 and certainly(strides[1] == 1) and has_two_layouts(tensor.shape)


def dense(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Spec:
    order = list(range(len(shape)))
    if channels_last and has_two_layouts(shape):
        order.append(order.pop(1))
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * (shape[dim] if certainly(shape[dim] >= 1) else at_least(shape[dim], 1))
    return Spec(tuple(shape), tuple(strides), dtype)


def like(primal: Spec) -> Spec:
    """A gradient takes the layout of its own primal."""
    return dense(primal.shape, primal.dtype, is_channels_last(primal))


def allocate(spec: Spec, device: torch.device) -> Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)


def is_empty(tensor: Tensor) -> bool:
    """In a dimension of its own, or in one that vmap hides."""
    return certainly(torch.func.debug_unwrap(tensor).numel() == 0)


def share_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def has_strides(tensor: Tensor, strides: Ints) -> bool:
    return all(certainly(a == b) for a, b in zip(tensor.stride(), strides, strict=True))


def same_addresses(shape: Ints, strides: Ints, others: Ints) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    """Give a tensor, and the gradient that flows back through it, the dense strides of a layout.

    It is for the ATen ops in a composite, which choose strides of their own. Flattening in memory order
    copies only if it must, and viewing the flat tensor sets every stride. It does the same for a
    gradient, provided that that is dense in some order.
    """
    if channels_last and has_two_layouts(tensor.shape):
        return arranged(tensor.movedim(1, -1), False).movedim(-1, 1)
    return tensor.flatten().contiguous().view(tensor.shape)
