"""A forward for the mixer of LFM2 and its kin, whose gates lie outside transformers' hooked functions."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from convops import functional
from convops.interop import adapters, converted, sources
from convops.interop.sources import Pins

_CLASSES = ("Lfm2ShortConv", "Lfm2MoeShortConv", "Lfm3ShortConv", "LiquidCodecShortConv")
_DIGEST = "2316c7bfedf5"  # of the forward that they share, and that `_Gated` stands in for


def is_gated(cls: type) -> bool:
    return any(
        base.__module__.startswith("transformers.") and base.__name__ in _CLASSES for base in cls.__mro__
    )


@functools.cache
def _class_with(stock: Any, pins: Pins) -> type:
    members = {"__module__": __name__, "_convops_origin": (stock,), "_convops_pins": pins}
    return type(stock.__name__, (_Gated, stock), members)


def gated_class(stock: Any) -> type | None:
    """The class whose gates join the convolution's pass. None if its forward is not the one that we know."""
    digest, pins = sources.identify(adapters.forward_owner(stock), "forward")
    return _class_with(stock, (*pins, (stock, "forward", stock.forward))) if digest == _DIGEST else None


def _unpickle(stock: type) -> Any:
    """Pickles name this function: it keeps its module, name and arguments for ever."""
    return object.__new__(gated_class(stock) or stock)


def _needs_stock(mixer: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
    """The rare calls. Their convolution is still ours, through the hooked functions."""
    if "past_key_values" in kwargs or hasattr(mixer.conv, "_hf_hook"):  # its decorators see to these
        return True
    if not sources.hold(mixer._convops_pins) or "forward" in vars(
        mixer._kernel_funcs["causal_conv1d_forward"]
    ):
        return True  # it has been patched since, or has got another kernel
    return cache is not None and (
        cache.is_recording_past(mixer.layer_idx) or kwargs.get("cu_seqlens") is not None
    )


def _remember(cache: Any, layer: int, x: Tensor, pre_gate: Tensor, columns: int) -> None:
    """The cache counts the tokens that it is given and keeps the last, so only those need their gate."""
    cache.update_conv_state(x, layer, state_idx=0, conv_kernel_size=columns)
    newest = pre_gate[..., -columns:] * x[..., -columns:]
    cache.get_conv_state(layer, state_idx=0)[..., -newest.shape[2] :] = newest


class _Gated(converted.Converted):
    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _unpickle, self._convops_origin, self.__getstate__()

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if _needs_stock(self, cache, kwargs):
            arguments = (
                {"attention_mask": attention_mask} | kwargs | ({} if cache is None else {"cache": cache})
            )
            return self._convops_origin[0].forward(self, hidden_states, **arguments)
        if attention_mask is not None:
            hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
        # Split before transposing, so that backward joins the three gradients as they lie.
        pre_gate, post_gate, x = (part.mT for part in self.in_proj(hidden_states).chunk(3, -1))
        weight, bias, layer = self.conv.weight, self.conv.bias, self.layer_idx
        state = None if cache is None else cache.get_conv_state(layer, state_idx=0)
        if state is not None and x.shape[2] == 1 and not torch.is_grad_enabled():
            cache.increase_count(layer, 0)
            y = functional.causal_conv1d_update(
                x, state, weight, bias, pre_gate=pre_gate, post_gate=post_gate
            )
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
