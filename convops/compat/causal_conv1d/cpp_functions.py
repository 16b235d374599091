"""The kernels without autograd, which mamba_ssm calls from inside its own autograd functions."""

from __future__ import annotations

import torch
from torch import Tensor

from convops.compat.causal_conv1d.buffers import filled, like
from convops.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update
from convops.core import layout


def _activation(silu: bool) -> str | None:
    return "silu" if silu else None


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """The output. `final_states_out`, if given, is written in place."""
    final = final_states_out is not None
    result = causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, final, final_states_out, _activation(silu_activation)
    )
    return result[0] if final else result


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """(dx, dweight, dbias, dinitial_states). `dx`, if given, is written in place, whatever its strides."""
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[-1] - 1)
    grad_x, grad_weight, grad_bias, grad_states = torch.ops.convops.causal_backward.default(
        dout, dfinal_states, x, weight, bias, initial_states, None, seq_idx, 1, _activation(silu_activation)
    )
    return (
        like(x, grad_x) if dx is None else filled("dx", dx, grad_x),
        grad_weight,
        None if bias is None else grad_bias,
        layout.arranged(grad_states, channels_last=True) if return_dinitial_states else None,
    )


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """The output. `conv_state` is written in place."""
    activation = _activation(silu_activation)
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
