"""Depthwise convolution of any rank, and groups of a few channels."""

from __future__ import annotations

import math

import torch

from convops.core import layout
from convops.core.family import CONVOLUTIONS, Family
from convops.core.geometry import ceil_div
from convops.core.problem import Conv, Relation
from convops.cpu import build, launch
from convops.cpu.depthwise import plans
from convops.fallback import aten, onednn

_WIDEST_GROUP = 8  # channels, on either side


def _group_widths(problem: Relation) -> tuple[int, int]:
    filters, inputs, *_ = problem.xwy[1].shape
    return inputs, filters // problem.groups


def _declines(problem: Relation) -> str | None:
    if not problem.depthwise and (problem.groups == 1 or max(_group_widths(problem)) > _WIDEST_GROUP):
        return f"the convolution is neither depthwise nor in groups of up to {_WIDEST_GROUP} channels"
    return launch.unsupported(problem)


def _onednn_wins_on_groups(p: Relation) -> str | None:
    """Our lanes hold groups, and oneDNN's the channels of one."""
    (x, w, y), filters = p.xwy, math.prod(_group_widths(p))
    lanes_in_use = p.groups / (ceil_div(p.groups, launch.lanes()) * launch.lanes())
    if y.numel * math.prod(w.shape[1:]) < launch.WORK_PER_THREAD:
        return "so small a call is all overhead"
    if lanes_in_use < 1 / 4 or filters > 80 * lanes_in_use:
        return "so few groups leave most lanes of a vector idle"
    if isinstance(p, Conv) and filters > 36 and x.dtype == torch.bfloat16 and layout.is_channels_last(x):
        return "oneDNN is as fast on the widest groups in channels-last bfloat16" if p.rank == 2 else None
    return None


def _onednn_wins_on_depthwise(p: Relation) -> str | None:
    """Its 2d forward is good, and its other passes are not. Small calls are all overhead either way."""
    if not isinstance(p, Conv) or p.transposed or p.rank != 2 or p.activation or p.residual:
        return None
    taps = math.prod(p.weight.shape[2:])
    is_large = p.output.numel * taps >= launch.WORK_PER_THREAD
    is_symmetric = not any(frame.before or frame.after for frame in aten.frames(p))
    if not (is_large and is_symmetric and len(p.dtypes) == 1 and aten.runs_channels_last(p, aten.Policy())):
        return None
    if p.groups < min(launch.lanes(), 8) and taps <= 25:
        return "so few channels leave most lanes of a vector idle, and oneDNN needs no copy of the input"
    if taps > 9 or max(p.dilation) > 1:
        return None
    if p.input.dtype == torch.float32 and max(p.stride) > 1:
        return "a small strided filter does not pay for packing its tiles, which oneDNN does without"
    has_kernel = p.input.dtype == torch.bfloat16 and build.instruction_set() == build.AVX512_BF16
    if has_kernel and p.groups < 128 and p.input.shape[3] >= 48:
        return "oneDNN multiplies bfloat16 where it lies, which is faster on long rows of few channels"
    return None


def _defers(problem: Relation) -> str | None:
    """Without oneDNN, ATen runs the groups one by one, which is many times slower on any of them."""
    if not onednn.is_on():
        return None
    return _onednn_wins_on_depthwise(problem) if problem.depthwise else _onednn_wins_on_groups(problem)


FAMILY = Family("vector", CONVOLUTIONS, plans.plan, _declines, _defers)
