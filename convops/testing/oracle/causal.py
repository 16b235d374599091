"""The reference for the causal family."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.testing.oracle.common import finished, gradients, tracked


def _filtered(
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
            alone = _filtered(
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


def _live(tokens: Tensor, cu_seqlens: Any, seq_idx: Any) -> Tensor:
    if seq_idx is not None:
        return torch.where(seq_idx[:, None] >= 0, tokens, 0)
    return tokens if cu_seqlens is None else tokens.where(torch.arange(tokens.shape[2]) < cu_seqlens[-1], 0)


def _or(gate: Any, neutral: float, like: Tensor) -> Tensor:
    return torch.full_like(like, neutral) if gate is None else gate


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
    pre_gate: Any = None,
    post_gate: Any = None,
    residual: Any = None,
) -> tuple[Tensor, Tensor]:
    per_token = (input, _or(pre_gate, 1, input), _or(post_gate, 1, input), _or(residual, 0, input))
    x, before, after, added = (_live(tokens, cu_seqlens, seq_idx) for tokens in per_token)
    output, state = _filtered(
        before * x, weight, bias, initial_state, cu_seqlens, seq_idx, dilation, activation, return_final_state
    )
    return after * output + added, state


@torch.enable_grad()
def causal_gated_backward(grad_output: Tensor, grad_final_state: Any, *arguments: Any) -> tuple[Tensor, ...]:
    cu_seqlens, seq_idx, dilation, activation, has_residual, *gates = arguments[4:]
    is_returned = has_residual and (cu_seqlens is not None or seq_idx is not None)
    residual = torch.zeros_like(grad_output) if is_returned else None
    primals = tracked(*arguments[:4], *(*gates, None, None)[:2], residual)
    others = (cu_seqlens, seq_idx, dilation, activation, grad_final_state is not None)
    outputs = causal_forward(*primals[:4], *others, *primals[4:])  # type: ignore
    return gradients(outputs, (grad_output, grad_final_state), primals)


def causal_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return causal_gated_backward(*arguments, False)[:4]  # type: ignore


def _ancestry(parents: list[int], token: int) -> list[int]:
    """The path from a root to a token."""
    return [] if token < 0 else [*_ancestry(parents, parents[token]), token]


def causal_update(
    input: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Any,
    state_indices: Any,
    cache_seqlens: Any,
    dilation: int,
    activation: str | None,
    pre_gate: Any = None,
    post_gate: Any = None,
    residual: Any = None,
    cu_seqlens: Any = None,
    has_initial_state: Any = None,
    write_indices: Any = None,
    rewind: Any = None,
    parents: Any = None,
) -> tuple[Tensor, Tensor]:
    def continued(history: Tensor, tokens: Tensor) -> Tensor:
        return _filtered(tokens[None], weight, bias, history[None], None, None, dilation, activation, False)[
            0
        ][0]

    output, new_state, columns = torch.zeros_like(input), state.clone(), state.shape[2]
    gated, after, added = _or(pre_gate, 1, input) * input, _or(post_gate, 1, input), _or(residual, 0, input)
    for n in range(len(input) if cu_seqlens is None else len(cu_seqlens) - 1):
        own: Any = n if cu_seqlens is None else (0, slice(None), slice(*cu_seqlens[n : n + 2].tolist()))
        tokens, row = gated[own], n if state_indices is None else int(state_indices[n])
        count = tokens.shape[1]
        if row < 0 or count == 0:
            continue
        oldest = 0 if cache_seqlens is None else int(cache_seqlens[n]) % max(columns, 1)
        kept = columns - (0 if rewind is None else int(rewind[n]))
        if has_initial_state is not None and not has_initial_state[n]:
            kept = 0
        history = F.pad(state[row].roll(-oldest, 1)[:, :kept], (columns - kept, 0))
        if parents is None:
            filtered, target = (
                continued(history, tokens),
                row if write_indices is None else int(write_indices[n]),
            )
        else:
            paths = (_ancestry(parents[n].tolist(), t) for t in range(count))
            filtered, target = torch.stack([continued(history, tokens[:, p])[:, -1] for p in paths], 1), -1
        output[own] = after[own] * filtered + added[own]
        if target >= 0:
            newest = torch.cat([history, tokens], 1)[:, count:]
            new_state[target] = newest if cache_seqlens is None else newest.roll(oldest + count, 1)
    return output, new_state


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
    **gates: Any,
) -> Any:
    states = (initial_state, cu_seqlens, seq_idx)
    results = causal_forward(
        input, weight.flatten(1), bias, *states, dilation, activation, return_final_state, **gates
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
    **more: Any,
) -> tuple[Tensor, Tensor]:
    more["input"] = input
    for name in ("input", "pre_gate", "post_gate", "residual"):
        if input.dim() == 2 and more.get(name) is not None:
            more[name] = more[name][..., None]
    shared = (weight.flatten(1), bias, state_indices, cache_seqlens, dilation, activation)
    output, state = causal_update(more.pop("input"), state, *shared, **more)
    return output.reshape(input.shape), state
