"""An update: gather each sequence's history, filter, and write the rows back.

No index is read on the host, and no shape depends on one. They are clamped, so that wrong ones give wrong
values and never a stray access.
"""

from __future__ import annotations

import torch
from torch import Tensor

from convops.core import activations, geometry
from convops.ops.formulas import causal

ops = torch.ops.convops


def _columns(rows: Tensor, index: Tensor) -> Tensor:
    """Of each (C, ·) row, the columns that its row of `index` names."""
    return rows.gather(2, index[:, None].expand(-1, rows.shape[1], -1))


def _along_trees(
    u: Tensor,
    past: Tensor,
    parents: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    name: str | None,
) -> Tensor:
    """Lay each token's window out beside the others', and filter them at a stride of their width."""
    (sequences, channels, tokens), span, taps = u.shape, past.shape[2], weight.shape[1]
    own, columns = (torch.arange(n, device=u.device).expand(sequences, n) for n in (tokens, span))
    parents = parents.long().where((parents >= 0) & (parents < own), -1)
    before = torch.cat([columns - 1, parents + span], 1).clamp(min=0)
    steps = [own + span]
    for _ in range(span):
        steps.append(before.gather(1, steps[-1]))
    dtype = torch.promote_types(torch.promote_types(u.dtype, past.dtype), torch.float32)
    history = torch.cat([past.to(dtype), u.to(dtype)], 2)
    windows = _columns(history, torch.stack(steps[::-dilation], 2).flatten(1))
    shared = ((tokens,), (taps,), (0,), (1,), channels, False)
    return ops.conv_forward(windows, weight[:, None], bias, None, *shared, name, activations.DEFAULT_SLOPE)


def _newest_of_packed(history: Tensor, u: Tensor, bounds: Tensor) -> Tensor:
    """The last columns of each history and its tokens."""
    size = history.shape[2]
    column = (bounds[1:] - bounds[:-1])[:, None] + torch.arange(size, device=u.device)
    token = (bounds[:-1, None] + column - size).clamp(0, u.shape[2] - 1)
    new = _columns(u.expand(history.shape[0], -1, -1), token)
    return new.where((column >= size)[:, None], _columns(history, column.clamp(0, size - 1)))


def _write(state: Tensor, new: Tensor, rows: Tensor, writes: Tensor) -> None:
    """Dropping the skipped sequences would need their number on the host, so they repeat another's write."""
    rows = rows.where(writes, 0)
    source = torch.arange(rows.shape[0], device=rows.device).where(writes, writes.int().argmax())
    state[rows[source]] = new.where(writes[:, None, None], state.index_select(0, rows))[source]


def update(
    input: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state_indices: Tensor | None,
    cache_seqlens: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    residual: Tensor | None,
    cu_seqlens: Tensor | None,
    has_initial_state: Tensor | None,
    write_indices: Tensor | None,
    rewind: Tensor | None,
    parents: Tensor | None,
    dilation: int,
    activation: str | None,
) -> tuple[Tensor]:
    (sequences, _, tokens), (pool, _, size) = input.shape, state.shape
    sequences = sequences if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if sequences == 0 or pool == 0 or tokens == 0:
        return (torch.zeros_like(input),)
    span, column = geometry.span(weight.shape[1], dilation), torch.arange(size, device=input.device)
    rows = torch.arange(pool, device=input.device) if state_indices is None else state_indices.long()
    live = (rows >= 0) & (rows < pool)

    history = state if state_indices is None else state.index_select(0, rows.where(live, 0))
    if cache_seqlens is not None:
        oldest = cache_seqlens.long()[:, None] % max(size, 1)
        history = _columns(history, (column + oldest) % max(size, 1))
    if rewind is not None:
        kept = column - rewind.long().clamp(0, size - span)[:, None]
        history = _columns(history, kept.clamp(min=0)).where((kept >= 0)[:, None], 0)
    if has_initial_state is not None:
        history = history.where(has_initial_state[:, None, None], 0)

    u, past = causal.gated_input(input, pre_gate), history[..., size - span :]
    if parents is None:
        output, _ = causal.forward(
            u, weight, bias, past, cu_seqlens, None, None, post_gate, residual, dilation, activation, False
        )
    else:
        activated = _along_trees(u, past, parents, weight, bias, dilation, activation)
        output = causal.gated_output(activated, post_gate, residual)
    if cu_seqlens is not None:
        bounds, numbers, _ = causal.unpacked(cu_seqlens, tokens)
    if state_indices is not None:
        output = output.where(live[:, None, None] if cu_seqlens is None else live[numbers], 0)
    if parents is not None or size == 0:
        return (output,)

    if cu_seqlens is None:
        counts: Tensor | int = tokens
        new = torch.cat([history, u.to(state.dtype)], 2)[..., tokens:]
    else:
        counts = (bounds[1:] - bounds[:-1])[:, None]
        new, live = _newest_of_packed(history, u.to(state.dtype), bounds), live & (bounds[1:] > bounds[:-1])
    if cache_seqlens is not None:
        new = _columns(new, (column - oldest - counts) % size)
    if state_indices is None and write_indices is None and cu_seqlens is None:
        state.copy_(new)
    else:
        rows = rows if write_indices is None else write_indices.long()
        _write(state, new, rows, live & (rows >= 0) & (rows < pool))
    return (output,)
