"""Putting a causal convolution and its backward together from launches.

depthwise1d does the bulk of a short filter as if there were no states. A small launch then redoes
the seams: the first `span` tokens of each sequence, and for the final state's gradient the last. So
states, and in the forward `cu_seqlens` too, cost the bulk nothing. Where a wrong tap could not be
undone, in a sum or anywhere under `seq_idx`, a small launch first marks the taps that count.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from convops.core import layout
from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import Launch
from convops.core.problem import Causal, CausalBackward, Spec
from convops.cuda.causal import general, seams, sequences
from convops.cuda.depthwise1d.plans import Plan, Task, plan_sums, too_long
from convops.cuda.depthwise1d.taps import Filter
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.limits import is_wide, needs_64_bits
from convops.cuda.scalars import disguised

_MARKS_PER_PROGRAM = 256


class Strides(NamedTuple):
    """Of the general kernels' tensors. `filter` has the weight's and then the bias's."""

    input: Any
    filter: Any
    initial_state: Any
    seq_idx: Any
    grad_output: Any
    result: Any
    final_state: Any  # or its gradient
    grad_initial_state: Any


def filter_of(problem: Causal | CausalBackward) -> Filter:
    return Filter(problem.weight.shape[1], problem.dilation, problem.span, problem.activation)


def _strides(spec: Spec | None) -> tuple[Any, ...]:
    """Disguised, but with a stride of 1 as a constant."""
    if spec is None:
        return (0,)
    (unit,) = disguised(1)
    strides = disguised(*spec.squeezed.strides)
    return tuple(tl.constexpr(unit) if stride == unit else stride for stride in strides)


def _extents(problem: Causal | CausalBackward) -> tuple[int, int, int, int]:
    """Rows, their length, sequences, and the stride of their offsets."""
    (rows, _, length), offsets = problem.input.shape, problem.cu_seqlens
    return (rows, length, offsets.shape[0] - 1, offsets.strides[0]) if offsets else (rows, length, rows, 0)


def _index(problem: Causal | CausalBackward) -> tl.dtype:
    ends = problem.span * _extents(problem)[2]
    return tl.int64 if needs_64_bits(problem) or is_wide(ends) else tl.int32


class _Places:
    """Plans launches over places. The specs are those of the last four fields of `Strides`."""

    def __init__(self, problem: Causal | CausalBackward, *specs: Spec | None) -> None:
        self.problem = problem
        filter = disguised(*problem.weight.strides, problem.bias.strides[0] if problem.bias else 0)
        others = map(_strides, (problem.initial_state, problem.seq_idx, *specs))
        self.strides = Strides(_strides(problem.input), filter, *others)

    def _plan(
        self, kernel: Any, places: int, shape: tuple[int, int], sizes: tuple[int, ...], **arguments: Any
    ) -> tuple[int, Launch]:
        """The number of blocks of places, each of which has its own partial sums, and the launch."""
        channels, blocks = self.problem.weight.shape[0], cdiv(places, shape[0])
        arguments |= {
            "sizes": disguised(channels, *sizes, *_extents(self.problem)),
            "strides": self.strides,
            "TILE": general.Tile(*shape, _index(self.problem)),
        }
        return blocks, KernelLaunch(kernel, (blocks * cdiv(channels, shape[1]),), arguments, num_stages=1)

    def _plan_general(self, kernel: Any, ends: bool, *sizes: int, **arguments: Any) -> tuple[int, Launch]:
        problem, (rows, length, count, _) = self.problem, _extents(self.problem)
        if ends:
            places, shape = count * problem.span, (8, 32)  # few places, so spread them over many programs
        else:
            places, shape = rows * length, (32, 16) if layout.is_channels_last(problem.input) else (128, 4)
        filter = disguised(problem.weight.shape[1], problem.dilation, problem.span)
        return self._plan(kernel, places, shape, sizes, filter=filter, ENDS=ends, **arguments)

    def outputs(self, ends: bool, activation: str | None) -> tuple[int, Launch]:
        return self._plan_general(general.causal_by_place, ends, ACTIVATION=activation)

    def gradients(self, ends: bool, first_part: int) -> tuple[int, Launch]:
        return self._plan_general(general.causal_gradients_by_place, ends, first_part)

    def seam_gradients(self, first_part: int) -> tuple[int, Launch]:
        count, filter = _extents(self.problem)[2], filter_of(self.problem)
        return self._plan(seams.causal_seam_gradients, count, (1, 128), (first_part,), FILTER=filter)


def _plan_marks(
    problem: Causal | CausalBackward, wanted: bool, dead_heads: bool = False
) -> tuple[Spec | None, Callable[[Tensor | None, Tensor | None], Tensor | None]]:
    """The marks as a tensor like the output, and the function of the index tensors that makes them."""
    if not wanted:
        return None, lambda cu_seqlens, seq_idx: None
    rows, _, length = problem.input.shape
    # As wide as a token, so that a vector of each covers the same tokens.
    dtype = torch.int16 if problem.input.dtype.itemsize == 2 else torch.int32
    arguments = {
        "sizes": disguised(*_extents(problem)),
        "id_strides": _strides(problem.seq_idx),
        "FILTER": Filter(problem.weight.shape[1], problem.dilation, problem.span),
        "DEAD_HEADS": dead_heads,
        "BLOCK": _MARKS_PER_PROGRAM,
        "INDEX": _index(problem),
    }
    mark = KernelLaunch(sequences.mark_tokens, (cdiv(rows * length, _MARKS_PER_PROGRAM),), arguments)

    def make(cu_seqlens: Tensor | None, seq_idx: Tensor | None) -> Tensor:
        marks = scratch((rows, length), dtype, problem.device)
        mark(marks, cu_seqlens, seq_idx)
        return marks

    return Spec(problem.input.shape, (length, 0, 1), dtype), make


def plan_forward(problem: Causal, scale: float = 1.0) -> Launch:
    filter = filter_of(problem)
    places = _Places(problem, None, problem.output, problem.final_state, None)
    if short := not too_long(filter):
        marks, mark = _plan_marks(problem, problem.seq_idx is not None)
        specs = (problem.input, problem.weight, problem.bias, None, marks, problem.output)
        bulk: Launch = Plan(Task(filter, DEFAULT_SLOPE, False, *specs), scale)
    else:
        _, bulk = places.outputs(False, problem.activation)
    redoes_heads = short and bool(problem.initial_state or problem.cu_seqlens)
    blocks, ends = places.outputs(True, problem.activation if redoes_heads else None)
    has_ends = blocks and (redoes_heads or problem.final_state)

    def launch(*tensors: Any) -> None:
        *operands, output, final_state = tensors
        if short:
            input, weight, bias, _, _, seq_idx = operands
            bulk(input, weight, bias, None, mark(None, seq_idx), output)
        else:
            bulk(*operands, None, output, None)
        if has_ends:
            ends(*operands, None, output if redoes_heads else None, final_state)

    return launch


def _backward_places(problem: CausalBackward, grad_output: Spec) -> _Places:
    return _Places(
        problem, grad_output, problem.grad_input, problem.grad_final_state, problem.grad_initial_state
    )


def _plan_short_backward(problem: CausalBackward, scale: float) -> tuple[int, Launch]:
    has_heads = problem.initial_state is not None
    marks, mark = _plan_marks(problem, bool(has_heads or problem.cu_seqlens or problem.seq_idx), has_heads)
    specs = (problem.input, problem.weight, problem.bias, problem.grad_output, marks, problem.grad_input)
    bulk = Plan(Task(filter_of(problem), DEFAULT_SLOPE, True, *specs), scale)
    blocks, ends = _backward_places(problem, problem.grad_output).seam_gradients(bulk.parts)

    def fill(operands: Any, grad_input: Tensor, grad_state: Tensor | None, *partials: Tensor | None) -> None:
        grad_output, grad_final_state, input, weight, bias, _, cu_seqlens, seq_idx = operands
        bulk(input, weight, bias, grad_output, mark(cu_seqlens, seq_idx), grad_input, *partials)
        if has_heads or grad_final_state is not None:
            ends(*operands, grad_input, grad_state, *partials)

    return bulk.parts + has_heads * blocks, fill


def _plan_long_backward(problem: CausalBackward) -> tuple[int, Launch]:
    grad, activation = problem.grad_output, problem.activation
    if activation:
        # Recomputing it for every tap would take the square of the width, so it goes through memory.
        grad = problem.grad_input._replace(dtype=torch.float32)
        _, through_activation = _Places(problem, problem.grad_output, grad, None, None).outputs(
            False, activation
        )
    places = _backward_places(problem, grad)
    parts, of_tokens = places.gradients(False, 0)
    more_parts, of_state = places.gradients(True, parts)

    def fill(operands: Any, grad_input: Tensor, grad_state: Tensor | None, *partials: Tensor | None) -> None:
        grad_output, grad_final_state, input, weight, _, *rest = operands
        if activation:
            grad_output = scratch((grad.numel,), grad.dtype, problem.device)
            through_activation(*operands[2:], operands[0], grad_output, None)
        of_tokens(grad_output, grad_final_state, input, weight, *rest, grad_input, *partials)
        if grad_state is not None:
            of_state(grad_output, grad_final_state, input, weight, *rest, grad_state, *partials)

    return parts + (more_parts if problem.initial_state else 0), fill


def plan_backward(problem: CausalBackward, scale: float = 1.0) -> Launch:
    long = too_long(filter_of(problem))
    parts, fill = _plan_long_backward(problem) if long else _plan_short_backward(problem, scale)
    summed = plan_sums(parts, problem.grad_weight, problem.grad_bias, problem.device)

    def launch(*tensors: Any) -> None:
        *operands, grad_input, grad_weight, grad_bias, grad_state = tensors
        summed(lambda *partials: fill(operands, grad_input, grad_state, *partials), grad_weight, grad_bias)

    return launch
