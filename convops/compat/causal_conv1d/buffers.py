"""Results that the caller allocates."""

from __future__ import annotations

import torch
from torch import Tensor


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
