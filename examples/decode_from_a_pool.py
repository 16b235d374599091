"""Prefill two requests in one packed call, and decode them together, with their states in a pool."""

import torch

import convops

channels, taps = 64, 4
weight, pool = torch.randn(channels, taps), torch.randn(8, channels, taps - 1)  # a row for each request
prompts, rows = [torch.randn(channels, 11), torch.randn(channels, 5)], torch.tensor([6, 2])
common = {"activation": "silu", "state_indices": rows}

packed, offsets = torch.cat(prompts, 1)[None], torch.tensor([0, 11, 16])
is_resumed = torch.tensor([False, False])  # so whatever the rows held before is ignored
prefill = convops.causal_conv1d_update(
    packed, pool, weight, cu_seqlens=offsets, has_initial_state=is_resumed, **common
)

tokens = torch.randn(2, channels, 3)
steps = [convops.causal_conv1d_update(token, pool, weight, **common) for token in tokens.unbind(2)]
decoded = torch.stack(steps, 2)

for n, (prompt, start) in enumerate(zip(prompts, prefill[0].split([11, 5], 1), strict=True)):
    whole = convops.causal_conv1d(torch.cat([prompt, tokens[n]], 1)[None], weight, activation="silu")
    torch.testing.assert_close(torch.cat([start, decoded[n]], 1), whole[0])
    print(f"request {n}, in row {rows[n]}: {prompt.shape[1]} tokens and 3 more, as it gives alone")
