"""The built-in rows that no convolution describes: the gated mixer of LFM2, trained and served."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops import functional

_CHANNELS, _WIDTH, _DRAFTS = 2048, 3, 4


class Mixer(NamedTuple):
    """The input and both gates are slices of one projection. With `indices`, it is an update of a pool."""

    name: str
    batch: int
    tokens: int
    indices: tuple[str, ...] = ()
    packed: int = 0  # sequences
    channels_last: bool = True

    def call(self, device: str, dtype: torch.dtype) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        projection = empty(self.batch, self.tokens, 3 * _CHANNELS).mT
        pre_gate, post_gate, input = (projection if self.channels_last else projection.contiguous()).chunk(
            3, 1
        )
        weight, keywords = empty(_CHANNELS, _WIDTH), {"pre_gate": pre_gate, "post_gate": post_gate}
        if not self.indices:
            return functional.causal_conv1d, (input, weight), keywords
        sequences = self.packed or self.batch
        shapes = {"cu_seqlens": (sequences + 1,), "parents": (sequences, self.tokens)}
        for name in self.indices:
            kind = torch.bool if name == "has_initial_state" else torch.int32
            keywords[name] = empty(*shapes.get(name, (sequences,)), dtype=kind)
        pool = empty(sequences, _WIDTH - 1 + _DRAFTS * ("rewind" in self.indices), _CHANNELS).mT
        return functional.causal_conv1d_update, (input, pool, weight), keywords


_PREFILL = ("state_indices", "cu_seqlens", "has_initial_state")

MIXERS = (
    Mixer("lfm2_gated", 8, 4096),
    Mixer("lfm2_gated_channels_first", 8, 4096, channels_last=False),
    Mixer("lfm2_prefill", 1, 32768, _PREFILL, packed=64),
    Mixer("lfm2_prefill_channels_first", 1, 32768, _PREFILL, packed=64, channels_last=False),
    Mixer("lfm2_decode", 32, 1, ("state_indices",)),
    Mixer("lfm2_drafts", 32, 1 + _DRAFTS, ("state_indices", "rewind")),
    Mixer("lfm2_tree", 32, 16, ("state_indices", "parents")),
)
