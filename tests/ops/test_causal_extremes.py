"""The causal ops at the ends of their arguments' ranges."""

import pytest
import torch

import convops


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_ring_takes_any_position(target, dtype):
    most = torch.iinfo(dtype).max
    positions = torch.tensor([most, most - 1, most - 4, most // 2 + 1], dtype=dtype, device=target.device)
    for tokens in (1, 3):
        args = (target.randn(4, 2, tokens), target.randn(4, 2, 5), target.randn(2, 3))
        target.check(convops.causal_conv1d_update, *args, cache_seqlens=positions)
