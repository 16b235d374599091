"""Past one device: importing this module lets our ops take DTensors, and it has a sequence-parallel op."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from convops import functional
from convops.core.problem import Causal
from convops.meta import causal, contents
from convops.meta.signature import signatures
from convops.ops import sharding  # noqa: F401
from convops.ops.formulas.causal import gated_input

__all__ = ["causal_conv1d"]


def _neighbour(group: Any, step: int) -> int | None:
    rank = dist.get_rank(group) + step
    return rank if 0 <= rank < dist.get_world_size(group) else None


def _send(tensor: Tensor, group: Any, step: int) -> list[Any]:
    """Start sending, unless this is the end of the line. The requests keep their tensors alive."""
    if (rank := _neighbour(group, step)) is None:
        return []
    tensor = tensor.contiguous()
    return [(dist.isend(tensor, group=group, group_dst=rank), tensor)]


def _receive(blank: Tensor, group: Any, step: int) -> Tensor:
    if (rank := _neighbour(group, step)) is not None:
        dist.recv(blank, group=group, group_src=rank)
    return blank


class _StateFromTheLeft(torch.autograd.Function):
    """Gives each rank the span tokens before its chunk, from `tail`, the last span tokens of each chunk.

    A rank that holds a whole span sends at once, so all ranks exchange in parallel. One that holds fewer
    has to pass on part of what it receives, and waits for that first.
    """

    @staticmethod
    def forward(ctx: Any, tail: Tensor, first_state: Tensor | None, span: int, group: Any) -> Tensor:
        ctx.group, ctx.own = group, tail.shape[2]
        sending = _send(tail, group, +1) if ctx.own == span else []
        state = _receive(tail.new_zeros(*tail.shape[:2], span), group, -1)
        if first_state is not None and _neighbour(group, -1) is None:
            state.copy_(first_state)
        if ctx.own < span:
            sending = _send(torch.cat([state[..., ctx.own :], tail], 2), group, +1)
        for request, _ in sending:
            request.wait()
        return state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        passed_on = grad.shape[2] - ctx.own
        sending = [] if passed_on else _send(grad, ctx.group, -1)
        returned = _receive(grad.new_zeros(grad.shape), ctx.group, +1)
        if passed_on:
            grad = grad + torch.nn.functional.pad(returned[..., :passed_on], (ctx.own, 0))
            sending = _send(grad, ctx.group, -1)
        for request, _ in sending:
            request.wait()
        grad_first = grad if _neighbour(ctx.group, -1) is None else torch.zeros_like(grad)
        return returned[..., passed_on:], grad_first if ctx.needs_input_grad[1] else None, None, None


class _SummedStates(torch.autograd.Function):
    """Sums states over the ranks. The output passes through, so that every rank runs the backward."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, states: Tensor, group: Any) -> tuple[Tensor, Tensor]:
        ctx.group = group
        ctx.mark_dirty(output)
        return output, _summed(states, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_states: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _summed(grad_states, ctx.group), None


def _summed(tensor: Tensor, group: Any) -> Tensor:
    dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format), group=group)
    return torch.empty_like(tensor).copy_(total)


_between_ranks = torch.compiler.disable(reason="it sends and receives between ranks")


@_between_ranks
def _offsets_in_chunk(cu_seqlens: Tensor, length: int, group: Any) -> Tensor:
    """Counted from this chunk's first token. On a GPU the host reads none of it."""
    rank = dist.get_rank(group)
    lengths = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device=cu_seqlens.device)
    lengths[rank].fill_(length)
    dist.all_reduce(lengths, group=group)
    if cu_seqlens.is_cpu:
        contents.check_offsets("causal_conv1d", cu_seqlens.tolist(), int(lengths.sum()))
    return cu_seqlens - lengths[:rank].sum()


@_between_ranks
def _states_before_chunk(
    input: Tensor,
    pre_gate: Tensor | None,
    initial: Tensor | None,
    offsets: Tensor | None,
    span: int,
    group: Any,
) -> Tensor:
    length = input.shape[2]
    first = max(length - span, 0)
    tail, gate = input[..., first:], None if pre_gate is None else pre_gate[..., first:]
    initial = None if initial is None else initial[..., initial.shape[2] - span :]
    if offsets is None:
        return _StateFromTheLeft.apply(gated_input(tail, gate), initial, span, group)
    live = torch.arange(first, length, device=input.device) < offsets[-1]
    tail = gated_input(tail.where(live, 0), None if gate is None else gate.where(live, 0))
    received = _StateFromTheLeft.apply(tail, None, span, group)
    # A sequence that began n tokens before this chunk takes the newest n of those, after its initial state.
    columns = (torch.arange(span, device=input.device) + (-offsets[:-1, None]).clamp(0, span))[:, None]
    if initial is None:
        return received.where(columns >= span, 0)
    return received.where(columns >= span, initial.gather(2, columns.clamp(max=span - 1).expand_as(initial)))


@_between_ranks
def _with_all_final_states(output: Tensor, states: Tensor, offsets: Tensor, group: Any) -> Any:
    """Each comes from the rank that holds its sequence's end."""
    ends = offsets[1:, None, None]
    is_here = (ends <= output.shape[2]) & ((ends > 0) | (dist.get_rank(group) == 0))
    return _SummedStates.apply(output, torch.empty_like(states).copy_(states.where(is_here, 0)), group)


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: int = 1,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    residual: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """`convops.causal_conv1d` of sequences that are cut along their length, a chunk to each rank in order.

    Only the state, (B, C, span), passes between neighbours, and its gradient passes back. Chunks may have
    any lengths. Every rank of the group must make this call, and run its backward, as with a collective.

    Args:
        input: this rank's (B, C, L) chunk, a plain tensor.
        weight, bias: the same on every rank. Their gradients are this chunk's share: sum them over ranks.
        initial_state: what precedes the first rank's chunk. Other ranks ignore its values.
        return_final_state: also return the state after this chunk; the last rank's ends the sequences.
        cu_seqlens: offsets into all the chunks laid end to end, the same on every rank. So is
            `initial_state` then, with a share of its gradient, and every rank gets all the final states.
        pre_gate, post_gate, residual: this rank's chunks of them.
        group: by default, all ranks.
    """
    # Every rank refuses a bad call before any of them waits for a message.
    tensors = (input, weight, bias, initial_state, cu_seqlens, None, pre_gate, post_gate, residual)
    span = causal.resolve_conv(signatures(tensors), dilation, activation, return_final_state).span
    contents.check_storage("causal_conv1d", **dict(zip(Causal.OPERANDS, tensors, strict=True)))
    if dist.get_rank(group) < 0:
        raise RuntimeError("convops.distributed.causal_conv1d: this rank is not a member of group")
    offsets = None if cu_seqlens is None else _offsets_in_chunk(cu_seqlens, input.shape[2], group)
    if span > 0:
        initial_state = _states_before_chunk(input, pre_gate, initial_state, offsets, span, group)
    results = functional.causal_conv1d(
        input,
        weight,
        bias,
        dilation=dilation,
        activation=activation,
        initial_state=initial_state,
        return_final_state=return_final_state,
        cu_seqlens=None if offsets is None else offsets.clamp(0, input.shape[2]),
        pre_gate=pre_gate,
        post_gate=post_gate,
        residual=residual,
    )
    if offsets is not None and return_final_state and span > 0:
        return _with_all_final_states(*results, offsets, group)
    return results
