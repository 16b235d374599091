"""The reference for the causal family and the FFT convolution."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.testing.oracle.common import finished, gradients, tracked


def causal_forward(
    input: Tensor,
    weight: Tensor,
    bias: Any,
    initial_state: Any,
    cu_seqlens: Any,
    seq_idx: Any,
    dilation: int,
    activation: str | None,
    return_final_state: bool,
) -> tuple[Tensor, Tensor]:
    batch, channels, length = input.shape
    span = dilation * (weight.shape[1] - 1)
    if cu_seqlens is not None:  # each sequence alone
        outputs, states = [input[..., :0]], [input.new_zeros(0, channels, span)]
        for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            state = None if initial_state is None else initial_state[i : i + 1]
            alone = causal_forward(
                input[..., start:end], weight, bias, state, None, None, dilation, activation, True
            )
            outputs.append(alone[0])
            states.append(alone[1])
        output = F.pad(torch.cat(outputs, 2), (0, length - int(cu_seqlens[-1])))
        return output, torch.cat(states) if return_final_state else input.new_empty(0)
    state = input.new_zeros(batch, channels, span) if initial_state is None else initial_state
    history = torch.cat([state[..., state.shape[2] - span :], input], 2)
    ids = torch.zeros(batch, length) if seq_idx is None else seq_idx
    z = torch.zeros_like(input)
    for k in range(weight.shape[1]):
        at = torch.arange(length) + k * dilation
        counts = (ids[:, (at - span).clamp(min=0)] == ids) & (ids >= 0)
        z = (
            z
            + torch.where(counts[:, None], history[..., k * dilation : k * dilation + length], 0)
            * weight[:, k, None]
        )
    output = torch.where((ids >= 0)[:, None], finished(z, bias, None, activation, 0.01), 0)
    return output, history[..., length:] if return_final_state else input.new_empty(0)


@torch.enable_grad()
def causal_backward(grad_output: Tensor, grad_final_state: Any, *arguments: Any) -> tuple[Tensor, ...]:
    primals = tracked(*arguments[:4])
    outputs = causal_forward(*primals, *arguments[4:], grad_final_state is not None)  # type: ignore
    return gradients(outputs, (grad_output, grad_final_state), primals)


def causal_update(
    input: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Any,
    state_indices: Any,
    cache_seqlens: Any,
    dilation: int,
    activation: str | None,
) -> tuple[Tensor, Tensor]:
    output, state, columns = torch.zeros_like(input), state.clone(), state.shape[2]
    for b in range(len(input)):
        row = b if state_indices is None else int(state_indices[b])
        if row < 0:
            continue
        oldest = 0 if cache_seqlens is None else int(cache_seqlens[b]) % max(columns, 1)
        history = state[row].roll(-oldest, 1)
        output[b] = causal_forward(
            input[b, None], weight, bias, history[None], None, None, dilation, activation, False
        )[0][0]
        newest = torch.cat([history, input[b]], 1)[:, input.shape[2] :] if columns else history
        state[row] = newest if cache_seqlens is None else newest.roll(oldest + input.shape[2], 1)
    return output, state


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    *,
    dilation: int = 1,
    activation: str | None = None,
    initial_state: Any = None,
    return_final_state: bool = False,
    cu_seqlens: Any = None,
    seq_idx: Any = None,
) -> Any:
    states = (initial_state, cu_seqlens, seq_idx)
    results = causal_forward(
        input, weight.flatten(1), bias, *states, dilation, activation, return_final_state
    )
    return results if return_final_state else results[0]


def causal_conv1d_update(
    input: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Any = None,
    *,
    dilation: int = 1,
    activation: str | None = None,
    state_indices: Any = None,
    cache_seqlens: Any = None,
) -> tuple[Tensor, Tensor]:
    tokens = input if input.dim() == 3 else input[..., None]
    output, state = causal_update(
        tokens, state, weight.flatten(1), bias, state_indices, cache_seqlens, dilation, activation
    )
    return output.reshape(input.shape), state


def fft_conv1d(
    input: Tensor, weight: Tensor, *, circular: bool = False, pre_gate: Any = None, post_gate: Any = None
) -> Tensor:
    x, length = input if pre_gate is None else input * pre_gate, input.shape[2]
    delayed = (x.roll(k, 2) if circular else F.pad(x, (k, 0))[..., :length] for k in range(weight.shape[1]))
    y: Any = sum(copy * weight[:, k, None] for k, copy in enumerate(delayed))
    return y if post_gate is None else y * post_gate
