"""The CPU's kernel families, in order of preference."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from convops.core import family, layout
from convops.core.axes import Axis, axes_of
from convops.core.family import Family, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Causal, CausalBackward, Conv, Spec, WeightGrad
from convops.cpu import build, causal, launch, linear, lines, tiles, update
from convops.cpu.launch import Depthwise
from convops.fallback import aten, halves

NAME = "vector"
_MOST_MEMBERS = 8


def _declines_convolution(problem: Depthwise) -> str | None:
    if not problem.depthwise and (problem.groups == 1 or max(tiles.members_of(problem)) > _MOST_MEMBERS):
        return f"the convolution is neither depthwise nor in groups of up to {_MOST_MEMBERS} channels"
    return launch.unsupported(problem)


def _defers_groups(p: Depthwise) -> str | None:
    """Our lanes hold groups, and oneDNN's the channels of one."""
    (x, _, y), filters = p.xwy, math.prod(tiles.members_of(p))
    lanes_in_use = p.groups / (ceil_div(p.groups, launch.lanes()) * launch.lanes())
    if y.numel * math.prod(p.xwy[1].shape[1:]) < launch.WORK_PER_THREAD:
        return "so small a call is all overhead"
    if lanes_in_use < 1 / 4 or filters > 80 * lanes_in_use:
        return "so few groups leave most lanes of a vector idle"
    if isinstance(p, Conv) and filters > 36 and x.dtype == torch.bfloat16 and layout.is_channels_last(x):
        return "oneDNN is as fast on the widest groups in channels-last bfloat16" if p.rank == 2 else None
    return None


def _defers_convolution(problem: Depthwise) -> str | None:
    """oneDNN's 2d forward is good, and its other passes are not. Small calls are all overhead either way."""
    p = problem
    if not p.depthwise:
        return _defers_groups(p)
    if not isinstance(p, Conv) or p.transposed or p.rank != 2 or p.activation or p.residual:
        return None
    large = p.output.numel * math.prod(p.weight.shape[2:]) >= launch.WORK_PER_THREAD
    symmetric = not any(frame.before or frame.after for frame in aten.frames(p))
    if not (large and symmetric and len(p.dtypes) == 1 and aten.runs_channels_last(p, ATEN_POLICY)):
        return None
    if p.groups < min(launch.lanes(), 8) and math.prod(p.weight.shape[2:]) <= 25:
        return "so few channels leave most lanes of a vector idle, and oneDNN needs no copy of the input"
    if math.prod(p.weight.shape[2:]) > 9 or max(p.dilation) > 1:
        return None
    if p.input.dtype == torch.float32 and max(p.stride) > 1:
        return "a small strided filter does not pay for the staging of its tiles, which oneDNN does without"
    has_kernel = p.input.dtype == torch.bfloat16 and build.instruction_set() == build.AVX512_BF16
    if has_kernel and p.groups < 128 and p.input.shape[3] >= 48:
        return "oneDNN multiplies bfloat16 where it lies, which is faster on long rows of few channels"
    return None


def _without_unit_width(problem: Depthwise) -> Depthwise:
    """The kernels run along the last dimension, so one that only holds a single position is dropped."""
    p = problem
    if p.rank == 1 or axes_of(p)[2]._replace(stride=1, dilation=1) != Axis():
        return p
    changes: dict[str, Any] = {name: getattr(p, name)[:-1] for name in ("stride", "offset", "dilation")}
    for name, spec in zip(p.OPERANDS + p.RESULTS, p.operands + p.results, strict=True):
        if spec is not None and len(spec.shape) > 1:
            changes[name] = Spec(spec.shape[:-1], spec.strides[:-1], spec.dtype)
    return _without_unit_width(dataclasses.replace(p, **changes))


def _plan_convolution(problem: Depthwise) -> Launch:
    problem = _without_unit_width(problem)
    if problem.depthwise and not isinstance(problem, WeightGrad) and lines.suits(problem):
        return lines.plan_convolution(problem)
    return tiles.plan(problem)


def _declines_causal(problem: Causal | CausalBackward) -> str | None:
    if problem.span > lines.MOST_SPAN:
        return f"the filter spans more than {lines.MOST_SPAN} tokens"
    if problem.seq_idx and not problem.initial_state and problem.span > 64 * problem.input.shape[2]:
        return "each row's ids would be padded by a span far longer than the row"
    return launch.unsupported(problem)


def _aten_runs_channels_last(problem: Conv | WeightGrad) -> bool:
    """Not if transposing the weight would cost more than transposing the input and the output."""
    x, w, y = problem.xwy
    weight_is_ready = layout.is_channels_last(w) or w.shape[1] == 1 or math.prod(w.shape[2:]) == 1
    return aten.wants_channels_last(problem) and (weight_is_ready or w.numel < x.numel + y.numel)


ATEN_POLICY = aten.Policy(channels_last=_aten_runs_channels_last)

_FAMILIES = (
    Family(NAME, family.CONVOLUTIONS, _plan_convolution, _declines_convolution, _defers_convolution),
    Family(NAME, (family.CAUSAL, *family.CAUSAL_BACKWARDS), causal.plan, _declines_causal),
    Family(NAME, (family.CAUSAL_UPDATE,), update.plan, launch.unsupported),
    linear.FAMILY,
    halves.FAMILY,
    aten.family(ATEN_POLICY),
)
FAMILIES = (*_FAMILIES, aten.joint_backward(ATEN_POLICY, _FAMILIES))
