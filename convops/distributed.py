"""Past one device: importing this module lets our ops take DTensors, and it has a sequence-parallel op."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from convops import functional
from convops.meta import causal, contents
from convops.meta.signature import signatures
from convops.ops import sharding  # noqa: F401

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


@torch.compiler.disable(reason="it sends and receives between ranks")
def _state_from_the_left(input: Tensor, initial_state: Tensor | None, span: int, group: Any) -> Tensor:
    if initial_state is not None:
        initial_state = initial_state[..., initial_state.shape[2] - span :]
    tail = input[..., max(input.shape[2] - span, 0) :]
    return _StateFromTheLeft.apply(tail, initial_state, span, group)


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: int = 1,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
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
        group: by default, all ranks.
    """
    # Every rank refuses a bad call before any of them waits for a message.
    tensors = signatures((input, weight, bias, initial_state, *[None] * 5))
    span = causal.resolve_conv(tensors, dilation, activation, return_final_state).span
    contents.check_storage(
        "causal_conv1d", input=input, weight=weight, bias=bias, initial_state=initial_state
    )
    if dist.get_rank(group) < 0:
        raise RuntimeError("convops.distributed.causal_conv1d: this rank is not a member of group")
    if span > 0:
        initial_state = _state_from_the_left(input, initial_state, span, group)
    return functional.causal_conv1d(
        input,
        weight,
        bias,
        dilation=dilation,
        activation=activation,
        initial_state=initial_state,
        return_final_state=return_final_state,
    )
