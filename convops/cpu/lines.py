"""Plans for kernels/lines.cpp: the causal family, and 1d depthwise convolution with a stride of 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Causal, CausalBackward, Conv, Spec
from convops.cpu import launch
from convops.cpu.launch import as_indices, as_sample, as_weight, images_of
from convops.cpu.tiles import Axis, axes_of

Line = Conv | Backward | Causal | CausalBackward

# A tape holds the span, however short the sequence.
MOST_SPAN = 1 << 16
# Tokens in a piece. Along time, its tapes stay in the first-level cache; across channels, each token of
# it is a stream from memory.
PIECE_ALONG_TIME, PIECE_ACROSS_CHANNELS = 1024, 32
# In tokens: a shorter line is mostly the cost of starting it, or mostly its two ends.
SHORTEST_ALONG_TIME, SHORTEST_IN_PLACE = 48, 512
_PIECES_IN_A_STRETCH = 8
# A longer sum in fp32 would lose digits.
_MOST_STRETCHES_IN_A_PART = 256
# Across channels, an item reads a page of each token.
_GROUP_CHANNELS = 1024
# In place, each tap converts a 16-bit value anew.
_MOST_CONVERSIONS = 8


def _runs_along_time(problem: Line) -> bool:
    channels_last = any(spec.shape[1] > 1 and spec.strides[1] == 1 for spec in images_of(problem))
    return not channels_last and problem.input.shape[2] >= SHORTEST_ALONG_TIME


def _runs_in_place(problem: Line, along_time: bool, taps: int) -> bool:
    dtype, length = problem.input.dtype, problem.input.shape[2]
    if (isinstance(problem, Conv) and problem.residual) or (along_time and length < SHORTEST_IN_PLACE):
        return False
    if dtype != torch.float32 and (
        taps > _MOST_CONVERSIONS or problem.input.numel * taps < launch.SPECIALISED_WORK
    ):
        return False
    return all(spec.strides[2 if along_time else 1] == 1 for spec in images_of(problem))


def _kernel(problem: Line, axis: Axis, tensors: Sequence[Spec | None]) -> Launch:
    (batch, channels), lanes = problem.input.shape[:2], launch.lanes()
    cu_seqlens, seq_idx = (getattr(problem, name, None) for name in ("cu_seqlens", "seq_idx"))
    backward, along_time = isinstance(problem, (Backward, CausalBackward)), _runs_along_time(problem)
    in_place = _runs_in_place(problem, along_time, axis.taps)

    length, tokens_per_vector = max(axis.x_size, axis.y_size), lanes if along_time else 1
    piece = min(max(PIECE_ALONG_TIME if along_time else PIECE_ACROSS_CHANNELS, 4 * axis.span), length)
    piece = ceil_div(piece, tokens_per_vector) * tokens_per_vector
    stretch = piece * _PIECES_IN_A_STRETCH
    group = 1 if along_time else ceil_div(min(channels, _GROUP_CHANNELS), lanes)
    groups, stretches = ceil_div(channels, group * lanes), batch * ceil_div(length, stretch)
    work, parts = batch * channels * length * axis.taps, stretches
    if backward:
        parts = max(launch.parts(stretches, groups, work), stretches // _MOST_STRETCHES_IN_A_PART)
    ahead = piece if launch.outgrows_cache(images_of(problem)) else 0
    streams = launch.outgrows_cache([problem.input])  # the result is about as large

    extents = (batch, axis.x_size, axis.y_size, batch if cu_seqlens is None else cu_seqlens.shape[0] - 1)
    taps = (axis.taps, axis.dilation, axis.offset)
    return launch.kernel(
        "lines.cpp",
        {
            "BACKWARD": int(backward),
            "ALONG_TIME": int(along_time),
            "ELEMENT": launch.ELEMENTS[problem.input.dtype if in_place else torch.float32],
            "MASKED": int(seq_idx is not None),
        },
        work_per_item=work // (parts * groups),
        activation=problem.activation,
        slope=problem.negative_slope if isinstance(problem, (Conv, Backward)) else DEFAULT_SLOPE,
        plan=(*extents, *taps, channels, in_place, ahead, streams, piece, stretch, group, parts),
        tensors=tensors,
    )


def _clear_padding(result: Tensor, cu_seqlens: Tensor | None) -> None:
    """The kernel goes by sequences, and leaves what follows the last."""
    if cu_seqlens is not None and (end := int(cu_seqlens[-1])) < result.shape[2]:
        result[..., end:].zero_()


def plan_causal(problem: Causal | CausalBackward) -> Launch:
    p, length = problem, problem.input.shape[2]
    axis = Axis(length, length, p.weight.shape[1], 1, p.span, p.dilation)
    primals = (p.input, as_sample(p.weight), as_sample(p.bias), p.initial_state)
    operands = (*primals, as_indices(p.cu_seqlens), as_indices(p.seq_idx))
    if isinstance(p, Causal):
        run = _kernel(p, axis, (*operands, None, *p.results))
    else:
        grads = (p.grad_input, as_sample(p.grad_weight), as_sample(p.grad_bias), p.grad_initial_state)
        run = _kernel(p, axis, (*operands, p.grad_output, p.grad_final_state, *grads))

    def forward(*tensors: Any) -> None:
        input, weight, bias, state, cu_seqlens, seq_idx, _, _, _, output, final_state = tensors
        run(input, weight, bias, state, cu_seqlens, seq_idx, None, output, final_state)
        _clear_padding(output, cu_seqlens)

    def backward(*tensors: Any) -> None:
        grad, grad_final, input, weight, bias, state, cu_seqlens, seq_idx, _, _, grad_input, *grads = tensors[
            :-3
        ]
        run(input, weight, bias, state, cu_seqlens, seq_idx, grad, grad_final, grad_input, *grads)
        _clear_padding(grad_input, cu_seqlens)

    return forward if isinstance(p, Causal) else backward


def suits(problem: Conv | Backward) -> bool:
    """Whether the lines of a convolution lie along time, and it has the form that lines.cpp takes."""
    axis = axes_of(problem)[2]
    fits = problem.rank == 1 and axis.stride == 1 and 0 <= axis.offset <= axis.span <= MOST_SPAN
    return fits and _runs_along_time(problem)


def plan_convolution(problem: Conv | Backward) -> Launch:
    p, axis = problem, axes_of(problem)[2]
    weight, bias, no_seams = as_weight(p.weight), as_sample(p.bias), (None, None, None)
    if isinstance(p, Backward):
        results = (p.grad_input, as_weight(p.grad_weight), as_sample(p.grad_bias), None)
        run = _kernel(p, axis, (p.input, weight, bias, *no_seams, p.grad_output, None, *results))
        return lambda grad, x, w, bias, *results: run(x, w, bias, *no_seams, grad, None, *results, None)
    if p.transposed:  # the adjoint is the convolution with the filter read backwards, from its last tap
        axis = axis._replace(x_size=axis.y_size, y_size=axis.x_size, offset=axis.span - axis.offset)
        weight = as_weight(p.weight._replace(strides=(*p.weight.strides[:2], -p.weight.strides[2])))
    run = _kernel(p, axis, (p.input, weight, bias, *no_seams, p.residual, p.output, None))
    return lambda x, w, bias, residual, output: run(
        x, w[:, :, -1:] if p.transposed else w, bias, *no_seams, residual, output, None
    )
