"""Results in the memory that the original gives them."""

from __future__ import annotations

import torch
from torch import Tensor


def like(x: Tensor, result: Tensor) -> Tensor:
    """The original writes into `empty_like(x)`. Mamba's x is a view of (C, B, L), and it flattens B and L."""
    if x.is_contiguous() or x.movedim(1, -1).is_contiguous():
        return result
    buffer = torch.empty_like(x)
    is_same = all(n == 1 or a == b for n, a, b in zip(x.shape, buffer.stride(), result.stride(), strict=True))
    return result if is_same else buffer.copy_(result)


def filled(name: str, buffer: Tensor, result: Tensor) -> Tensor:
    """Write a result into the caller's buffer, and return that memory.

    A result with a gradient comes back as an alias, so that a buffer reused in the next step does not
    drag this step's graph along.
    """
    if buffer.shape != result.shape:
        raise RuntimeError(
            f"causal_conv1d: {name} has shape {tuple(buffer.shape)}, but must have {tuple(result.shape)}"
        )
    if not result.requires_grad:
        return buffer.copy_(result)
    if torch.compiler.is_compiling():  # a graph loses the gradient of an alias of its input
        buffer.copy_(result.detach())
        return torch.empty_like(buffer).copy_(result)
    return buffer.detach().copy_(result)
