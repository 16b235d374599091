"""LFM2's mixer as it is trained and served: a short causal filter between two gates.

The input and both gates are slices of one projection, as they are in the model.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops import functional
from convops.testing import reference
from convops.tools.bench.cases import OURS, STOCK, Case, Function, random_tensors

CHANNELS, TAPS = 2048, 3
SPAN = TAPS - 1
# Our own call on a simpler job, beside which a serving case is timed.
SIMPLER = "simpler call"


def _operands(batch: int, tokens: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    projection, weight = random_tensors(device, dtype, (batch, tokens, 3 * CHANNELS), (CHANNELS, TAPS))
    pre, post, x = projection.mT.chunk(3, 1)
    return x, pre, post, weight


def _filtered(tokens: Tensor, weight: Tensor, padding: int = 0) -> Tensor:
    return F.conv1d(tokens, weight[:, None], padding=padding, groups=CHANNELS)


def _whole(x: Tensor, pre: Tensor, post: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
    return functional.causal_conv1d(x, weight, pre_gate=pre, post_gate=post)


def gated(batch: int, tokens: int, device: torch.device, dtype: torch.dtype) -> Case:
    def stock(x: Tensor, pre: Tensor, post: Tensor, weight: Tensor) -> Tensor:
        return post * _filtered(pre * x, weight, SPAN)[..., :tokens]

    def expected(x: Tensor, pre: Tensor, post: Tensor, weight: Tensor) -> Tensor:
        return reference("causal_conv1d", x, weight, pre_gate=pre, post_gate=post)

    tensors = _operands(batch, tokens, device, dtype)
    flops = 2 * (TAPS + 1) * tensors[0].numel()
    return Case(tensors, {OURS: _whole, STOCK: stock}, expected, flops, batched=(0, 1, 2))


def _served(tensors: tuple[Tensor, ...], stock: Function, simpler: Function, **indices: Any) -> Case:
    def ours(x: Tensor, pre: Tensor, post: Tensor, weight: Tensor, pool: Tensor) -> Tensor:
        return functional.causal_conv1d_update(x, pool, weight, pre_gate=pre, post_gate=post, **indices)

    def expected(x: Tensor, pre: Tensor, post: Tensor, weight: Tensor, pool: Tensor) -> Tensor:
        gates = {"pre_gate": pre, "post_gate": post}
        return reference("causal_conv1d_update", x, pool, weight, **gates, **indices)[0][-1:]

    contenders = {OURS: ours, STOCK: stock, SIMPLER: simpler}
    flops = 2 * (TAPS + 1) * tensors[0].numel()
    return Case(tensors, contenders, expected, flops, batched=(), state=4, unchecked=(SIMPLER,))


def prefill(sequences: int, tokens: int, device: torch.device, dtype: torch.dtype) -> Case:
    """Packed sequences of mixed lengths, half of them resumed. The simpler call is the unpacked forward."""
    generator = torch.Generator().manual_seed(0)
    cuts = torch.randperm(tokens - 1, generator=generator)[: sequences - 1] + 1
    edges = [0, *sorted(cuts.tolist()), tokens]
    rows, resumed = torch.randperm(sequences, generator=generator), torch.arange(sequences) % 2 == 0
    jobs = list(zip(itertools.pairwise(edges), rows.tolist(), resumed.tolist(), strict=True))

    def stock(x: Tensor, pre: Tensor, post: Tensor, weight: Tensor, pool: Tensor) -> Tensor:
        inputs, outputs = (pre * x)[0], []
        for (start, end), row, resumes in jobs:
            history = torch.cat([pool[row] * resumes, inputs[:, start:end]], 1)
            pool[row] = history[:, -SPAN:]
            outputs.append(_filtered(history, weight))
        return post * torch.cat(outputs, 1)

    return _served(
        (*_operands(1, tokens, device, dtype), *random_tensors(device, dtype, (sequences, CHANNELS, SPAN))),
        stock,
        _whole,
        cu_seqlens=torch.tensor(edges, dtype=torch.int32, device=device),
        state_indices=rows.to(device),
        has_initial_state=resumed.to(device),
    )


def drafts(batch: int, count: int, device: torch.device, dtype: torch.dtype) -> Case:
    """A token and `count` drafts, after 0 to all of the last ones were rejected.

    The simpler call is a step of the first token alone, on the same pool.
    """
    rows = torch.randperm(batch, generator=torch.Generator().manual_seed(0)).to(device)
    rewind, columns = torch.arange(batch, device=device) % (count + 1), SPAN + count
    kept = (torch.arange(count, columns, device=device) - rewind[:, None, None]).expand(-1, CHANNELS, -1)

    def stock(x: Tensor, pre: Tensor, post: Tensor, weight: Tensor, pool: Tensor) -> Tensor:
        history = torch.cat([pool[rows].gather(2, kept), pre * x], 2)
        pool[rows] = history[..., -columns:]
        return post * _filtered(history, weight)

    operands = _operands(batch, 1 + count, device, dtype)
    pre_gate, post_gate = (gate[..., :1] for gate in operands[1:3])
    options: dict[str, Any] = {"pre_gate": pre_gate, "post_gate": post_gate, "state_indices": rows}
    return _served(
        (*operands, *random_tensors(device, dtype, (batch, CHANNELS, columns))),
        stock,
        lambda x, pre, post, weight, pool: functional.causal_conv1d_update(
            x[..., :1], pool, weight, **options
        ),
        state_indices=rows,
        rewind=rewind,
    )
