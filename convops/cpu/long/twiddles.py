"""The twiddles of fft.h, worked out in float64."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor


def _tree(turns: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """For each modulus x^size − exp(2πi · turn), the twiddles of all its levels, and its leaves' turns."""
    levels, turns = [], turns[:, None]
    while size > 1:
        radix = 3 if size % 3 == 0 else 4 if size.bit_length() % 2 else 2
        steps = torch.arange(radix, device="cpu")
        levels.append((turns[..., None] * steps[1:] / radix).flatten(1))
        turns, size = ((turns[..., None] + steps) / radix).flatten(1), size // radix
    angles = 2 * math.pi * torch.cat(levels, 1)
    return torch.stack([angles.cos(), angles.sin()], -1).float(), turns.flatten()


@functools.lru_cache(16)
def tables(vectors: int, lanes: int) -> tuple[Tensor, Tensor]:
    """Those above the transpose, and those below it."""
    above, turns = _tree(torch.tensor([1 / 4], dtype=torch.float64, device="cpu"), vectors)
    below, _ = _tree(turns, lanes)
    return above, below.unflatten(0, (-1, lanes)).movedim(1, -1).contiguous()
