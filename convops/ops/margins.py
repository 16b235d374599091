"""The padding modes other than zeros, which copy the input."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import layout


def with_margins(input: Tensor, margins: Sequence[tuple[int, int]], mode: str) -> Tensor:
    channels_last, amounts = layout.is_channels_last(input), [n for pair in margins[::-1] for n in pair]
    x = layout.arranged(input, channels_last)
    if layout.is_empty(input):  # under vmap, F.pad's other modes would lose the size of the batch
        mode = "constant"
    # F.pad sums an edge's gradient in the tensor's own dtype, and 16 bits lose count of many copies.
    many_copies = mode == "replicate" and not all(layout.certainly(n <= 3) for n in amounts)
    if many_copies and input.requires_grad and input.dtype in (torch.float16, torch.bfloat16):
        x = x.float()
    return layout.arranged(F.pad(x, amounts, mode).to(input.dtype), channels_last)
