"""The states that packed sequences leave behind."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.no_grad()
def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` tokens of each sequence in a (tokens, channels) `x`, zero-filled on the left.

    The result is (sequences, channels, state_len), channels-last, and has no gradient.
    """
    op = "causal_conv1d_varlen_states"
    if x.dim() != 2:
        raise RuntimeError(f"{op}: x has shape {tuple(x.shape)}, but must be (tokens, channels)")
    if (
        cu_seqlens.dim() != 1
        or cu_seqlens.shape[0] == 0
        or cu_seqlens.dtype not in (torch.int32, torch.int64)
    ):
        raise RuntimeError(
            f"{op}: cu_seqlens has shape {tuple(cu_seqlens.shape)} and dtype {cu_seqlens.dtype}, "
            "but must be (sequences + 1,), in int32 or int64"
        )
    if state_len < 0:
        raise RuntimeError(f"{op}: state_len is {state_len}, but must not be negative")
    tokens = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    if x.shape[0] == 0:
        return x.new_zeros(*tokens.shape, x.shape[1]).mT
    own = tokens >= cu_seqlens[:-1, None]
    return x[tokens.clamp(0, x.shape[0] - 1)].where(own[..., None], 0).contiguous().mT
