"""A forward for the mixer of LFM2 and its kin, whose gates lie outside transformers' hooked functions."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from convops import functional

# What the forward that we stand in for calls, and its variables. One that has changed is left alone.
_NAMES = {"apply_mask_to_padding_states", "in_proj", "transpose", "chunk", "causal_conv1d_forward"}
_NAMES |= {"conv", "layer_idx", "contiguous", "out_proj"}
_VARIABLES = ("self", "hidden_states", "cache", "attention_mask", "kwargs", "BCx", "B", "C", "x", "y")


def is_gated(cls: type) -> bool:
    if not cls.__module__.startswith("transformers."):
        return False
    code = getattr(inspect.unwrap(vars(cls)["forward"]), "__code__", None)
    return code is not None and set(code.co_names) == _NAMES and code.co_varnames == _VARIABLES


def _needs_stock(mixer: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
    """The rare calls. Their convolution is still ours, through the hooked functions."""
    if "past_key_values" in kwargs or hasattr(mixer.conv, "_hf_hook"):  # its decorators see to these
        return True
    return cache is not None and (
        cache.is_recording_past(mixer.layer_idx) or kwargs.get("cu_seqlens") is not None
    )


def _remember(cache: Any, layer: int, x: Tensor, pre_gate: Tensor, columns: int) -> None:
    """The cache counts the tokens that it is given and keeps the last, so only those need their gate."""
    cache.update_conv_state(x, layer, state_idx=0, conv_kernel_size=columns)
    newest = pre_gate[..., -columns:] * x[..., -columns:]
    cache.get_conv_state(layer, state_idx=0)[..., -newest.shape[2] :] = newest


def forward(
    self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    if _needs_stock(self, cache, kwargs):
        arguments = {"attention_mask": attention_mask} | kwargs | ({} if cache is None else {"cache": cache})
        return self._convops_origin[0].forward(self, hidden_states, **arguments)
    if attention_mask is not None:
        hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
    # Split before transposing, so that backward joins the three gradients as they lie.
    pre_gate, post_gate, x = (part.mT for part in self.in_proj(hidden_states).chunk(3, -1))
    weight, bias, layer = self.conv.weight, self.conv.bias, self.layer_idx
    state = None if cache is None else cache.get_conv_state(layer, state_idx=0)
    if state is not None and x.shape[2] == 1 and not torch.is_grad_enabled():
        cache.increase_count(layer, 0)
        y = functional.causal_conv1d_update(x, state, weight, bias, pre_gate=pre_gate, post_gate=post_gate)
    else:
        seq_idx = kwargs.get("seq_idx")
        y = functional.causal_conv1d(
            x,
            weight,
            bias,
            initial_state=None if state is None else state.clone(),  # backward needs it as it is now
            cu_seqlens=kwargs.get("cu_seqlens") if seq_idx is None else None,
            seq_idx=seq_idx,
            pre_gate=pre_gate,
            post_gate=post_gate,
        )
        if cache is not None:
            _remember(cache, layer, x, pre_gate, weight.shape[2])
    return self.out_proj(y.mT.contiguous())
