"""The two functions that models call, and the references that their tests compare them with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convops import functional
from convops.compat.causal_conv1d.buffers import filled, like
from convops.compat.precision import as_given
from convops.core import layout


def _check_activation(activation: str | None) -> None:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(
            f"activation is {activation!r}, but must be None, 'silu' or 'swish'; "
            "convops.causal_conv1d has more"
        )


def _with_final_states(out: Tensor, states: Tensor, buffer: Tensor | None) -> tuple[Tensor, Tensor]:
    if buffer is None:
        return out, layout.arranged(states, channels_last=True)
    return out, filled("final_states_out", buffer, states)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`convops.causal_conv1d`. Final states are channels-last, or are written into `final_states_out`."""
    _check_activation(activation)
    with as_given(x):
        result = functional.causal_conv1d(
            x,
            weight,
            bias,
            activation=activation,
            initial_state=initial_states,
            return_final_state=bool(return_final_states),
            seq_idx=seq_idx,
        )
    if return_final_states:
        return _with_final_states(like(x, result[0]), result[1], final_states_out)
    return like(x, result)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`convops.causal_conv1d_update`, which writes `conv_state` in place."""
    _check_activation(activation)
    with as_given(x):
        out = functional.causal_conv1d_update(
            x,
            conv_state,
            weight,
            bias,
            activation=activation,
            state_indices=conv_state_indices,
            cache_seqlens=cache_seqlens,
        )
    return like(x, out)


def _reference(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from convops.testing import reference  # only tests pay for loading the toolkit

    _check_activation(kwargs["activation"])
    return reference(op, *args, **kwargs)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """`causal_conv1d_fn` by the float64 reference, which shares no code with the kernels."""
    options = {"initial_state": initial_states, "return_final_state": return_final_states, "seq_idx": seq_idx}
    result = _reference(functional.causal_conv1d, x, weight, bias, activation=activation, **options)
    if return_final_states:
        return _with_final_states(result[0].to(x), result[1].to(x), final_states_out)
    return result.to(x)


@torch.no_grad()
def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` by the float64 reference."""
    options = {"activation": activation, "cache_seqlens": cache_seqlens}
    out, state = _reference(functional.causal_conv1d_update, x, conv_state, weight, bias, **options)
    conv_state.copy_(state)
    return out.to(x)
