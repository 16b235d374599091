"""Plans for kernels/lines.cpp: the causal family, and 1d depthwise convolution with a stride of 1."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from convops import geometry
from convops.activations import DEFAULT_SLOPE
from convops.cpu import launch
from convops.cpu.launch import as_indices, as_sample, as_weight, ceil_div
from convops.cpu.tiles import Axis, axes_of
from convops.family import Launch
from convops.problem import Backward, Causal, CausalBackward, Conv, Spec

# A tape holds the span, however short the sequence.
MOST_SPAN = 1 << 16
# Tokens in a piece: two or three tapes of them stay in the first-level cache.
PIECE_ALONG_TIME, PIECE_ACROSS_CHANNELS = 1024, 16
# Shorter lines would leave most of a run along time empty.
SHORTEST_ALONG_TIME = 48
GROUP_CH = 1024
AHEADP = 1
SHORTEST_IN_PLACE = 512
_PIECES_IN_A_STRETCH = 16
_MOST_STRETCHES_IN_A_PART = 256


def runs_along_time(images: Sequence[Spec | None]) -> bool:
    present = [spec for spec in images if spec is not None]
    channels_last = any(spec.shape[1] > 1 and spec.strides[1] == 1 for spec in present)
    return not channels_last and present[0].shape[2] >= SHORTEST_ALONG_TIME


def _kernel(
    problem: Conv | Backward | Causal | CausalBackward,
    axis: Axis,
    images: Sequence[Spec | None],
    tensors: Sequence[Spec | None],
) -> Launch:
    """`images` are those of the `tensors` that have x's or y's shape."""
    (batch, channels), lanes = problem.input.shape[:2], launch.lanes()
    cu_seqlens, seq_idx = tensors[4:6]
    backward, along_time = isinstance(problem, (Backward, CausalBackward)), runs_along_time(images)
    span, length = geometry.span(axis.taps, axis.dilation), max(axis.x_size, axis.y_size)
    per_vector = lanes if along_time else 1
    piece = min(max(PIECE_ALONG_TIME if along_time else PIECE_ACROSS_CHANNELS, 4 * span), length)
    piece = ceil_div(piece, per_vector) * per_vector
    stretch = piece * _PIECES_IN_A_STRETCH
    blocks = ceil_div(channels, lanes)
    group = 1 if along_time else min(blocks, GROUP_CH // lanes)
    groups, stretches = ceil_div(blocks, group), batch * ceil_div(length, stretch)
    work = batch * channels * length * axis.taps
    parts = stretches
    if backward:  # a longer sum would lose digits
        parts = max(launch.parts(stretches, groups, work), stretches // _MOST_STRETCHES_IN_A_PART)
    present, dtype = [spec for spec in images if spec is not None], problem.input.dtype
    in_place = (
        all(spec.dtype == dtype and spec.strides[2 if along_time else 1] == 1 for spec in present)
        and not (isinstance(problem, Conv) and problem.residual)
        and not (along_time and length < SHORTEST_IN_PLACE)
        # In place, each tap converts a 16-bit value anew.
        and (dtype == torch.float32 or (axis.taps <= 8 and work >= launch.SPECIALISED_WORK))
    )
    ahead = piece * AHEADP if launch.outgrows_cache(present) else 0
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[2] - 1
    extents, taps = (batch, axis.x_size, axis.y_size, sequences), (axis.taps, axis.dilation, axis.offset)
    return launch.kernel(
        "lines.cpp",
        {
            "BACKWARD": int(backward),
            "ALONG_TIME": int(along_time),
            "ELEMENT": launch.ELEMENTS[dtype if in_place else torch.float32],
            "MASKED": int(seq_idx is not None),
        },
        work_per_item=work // (parts * groups),
        activation=problem.activation,
        slope=problem.negative_slope if isinstance(problem, (Conv, Backward)) else DEFAULT_SLOPE,
        plan=(*extents, *taps, channels, in_place, ahead, piece, stretch, group, parts),
        tensors=tensors,
    )


def plan_causal(problem: Causal | CausalBackward) -> Launch:
    p, length = problem, problem.input.shape[2]
    axis = Axis(length, length, p.weight.shape[1], 1, p.span, p.dilation)
    tensors = [p.input, as_sample(p.weight), as_sample(p.bias), p.initial_state]
    tensors += [as_indices(p.cu_seqlens), as_indices(p.seq_idx)]
    if isinstance(p, Causal):
        run = _kernel(p, axis, (p.input, p.output), [*tensors, None, *p.results])
        return lambda *given: run(*given[:6], None, *given[6:])
    tensors += [p.grad_output, p.grad_final_state]
    tensors += [p.grad_input, as_sample(p.grad_weight), as_sample(p.grad_bias), p.grad_initial_state]
    run = _kernel(p, axis, (p.input, p.grad_output, p.grad_input), tensors)
    return lambda *given: run(*given[2:8], *given[:2], *given[8:])


def images_of(problem: Conv | Backward) -> tuple[Spec | None, ...]:
    if isinstance(problem, Conv):
        return problem.input, problem.residual, problem.output
    return problem.input, problem.grad_output, problem.grad_input


def suits(problem: Conv | Backward) -> bool:
    """Whether the lines of a convolution lie along time, and it has the form that lines.cpp takes."""
    axis = axes_of(problem)[-1]
    span = geometry.span(axis.taps, axis.dilation)
    fits = problem.rank == 1 and axis.stride == 1 and 0 <= axis.offset <= span <= MOST_SPAN
    return fits and runs_along_time(images_of(problem))


def plan_convolution(problem: Conv | Backward) -> Launch:
    p, (axis,) = problem, axes_of(problem)
    weight, no_causal_operands = as_weight(p.weight), (None, None, None)
    if isinstance(p, Backward):
        gradients = (
            p.grad_output,
            None,
            p.grad_input,
            as_weight(p.grad_weight),
            as_sample(p.grad_bias),
            None,
        )
        run = _kernel(
            p, axis, images_of(p), (p.input, weight, as_sample(p.bias), *no_causal_operands, *gradients)
        )
        return lambda grad, x, w, bias, *grads: run(x, w, bias, *no_causal_operands, grad, None, *grads, None)
    if p.transposed:  # the adjoint is the convolution with the reversed filter
        offset = geometry.span(axis.taps, axis.dilation) - axis.offset
        axis = axis._replace(x_size=axis.y_size, y_size=axis.x_size, offset=offset)
        weight = as_weight(p.weight._replace(strides=(*p.weight.strides[:2], -p.weight.strides[2])))
    tensors = (p.input, weight, as_sample(p.bias), *no_causal_operands, p.residual, p.output, None)
    run = _kernel(p, axis, images_of(p), tensors)
    return lambda x, w, bias, residual, output: run(
        x, w[..., -1:] if p.transposed else w, bias, *no_causal_operands, residual, output, None
    )
