"""Depthwise convolution of any rank, and groups of a few channels."""

from __future__ import annotations

import math

import torch

from convops.core import layout
from convops.core.family import CONVOLUTIONS, Family
from convops.core.geometry import ceil_div
from convops.core.problem import Compiled, Conv, Relation
from convops.cpu import build, launch
from convops.cpu.depthwise import blocked, plans
from convops.fallback import aten, onednn

_WIDEST_GROUP = 8  # channels, on either side
_EXPONENTIAL = ("silu", "gelu", "gelu_tanh", "sigmoid", "tanh")  # which we compute faster than oneDNN


def _declines(problem: Relation) -> str | None:
    if not problem.depthwise and (
        problem.groups == 1 or max(blocked.channels_of_group(problem)) > _WIDEST_GROUP
    ):
        return f"the convolution is neither depthwise nor in groups of up to {_WIDEST_GROUP} channels"
    return launch.unsupported(problem)


def _onednn_wins_on_groups(p: Relation) -> str | None:
    """Our lanes hold groups, and oneDNN's the channels of one."""
    (x, w, y), filters = p.xwy, math.prod(blocked.channels_of_group(p))
    lanes_in_use = p.groups / (ceil_div(p.groups, launch.lanes()) * launch.lanes())
    if y.numel * math.prod(w.shape[1:]) < launch.WORK_PER_THREAD:
        return "so small a call is all overhead"
    if lanes_in_use < 1 / 4 or filters > 80 * lanes_in_use:
        return "so few groups leave most lanes of a vector idle"
    if isinstance(p, Conv) and filters > 36 and x.dtype == torch.bfloat16 and layout.is_channels_last(x):
        return "oneDNN is as fast on the widest groups in channels-last bfloat16" if p.rank == 2 else None
    if p.compiled and not p.compiled.is_trained and w.shape[1] > 4 and math.prod(p.stride) > 1:
        return "oneDNN is as fast on a strided filter in groups of over 4 channels"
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
    has_kernel = p.input.dtype == torch.bfloat16 and build.instruction_set() == build.AVX512_BF16
    if has_kernel and 9 < taps <= 25 and max(*p.stride, *p.dilation) == 1:
        return "oneDNN multiplies bfloat16 where it lies, which a filter this small needs to be fast"
    if taps > 9 or max(p.dilation) > 1:
        return None
    if p.input.dtype == torch.float32 and max(p.stride) > 1:
        return "a small strided filter does not pay for packing its tiles, which oneDNN does without"
    is_streamed = (
        p.input.dtype == torch.float32 and build.instruction_set() == build.AVX2 and p.input.numel > 2**18
    )
    if (has_kernel or is_streamed) and p.groups < 128 and p.input.shape[3] >= 48:
        return "oneDNN multiplies the input where it lies, which is faster on long rows of few channels"
    return None


def _inductor_wins_on_depthwise(p: Conv, compiled: Compiled) -> str | None:
    """Only in inference on evenly padded images."""
    if compiled.is_trained or p.transposed or p.rank != 2 or any(f.before or f.after for f in aten.frames(p)):
        return None
    taps, step = math.prod(p.weight.shape[2:]), math.prod(p.stride)
    if step == 1 and p.activation in _EXPONENTIAL:
        return None
    # Unless it is frozen, stock spends a pass on the epilogue, which only our slowest problems outweigh.
    if not compiled.is_frozen and (p.groups >= 128 or p.input.numel < 2**18):
        return None
    is_light = taps <= 25 * step or p.output.numel * taps < 2**21
    return "oneDNN is as fast on a small filter, or on few outputs" if is_light else None


def _defers(problem: Relation) -> str | None:
    """Without oneDNN, ATen runs the groups one by one, which is many times slower on any of them."""
    if not onednn.is_on():
        return None
    if problem.depthwise and problem.compiled and isinstance(problem, Conv):
        return _inductor_wins_on_depthwise(problem, problem.compiled)
    return _onednn_wins_on_depthwise(problem) if problem.depthwise else _onednn_wins_on_groups(problem)


FAMILY = Family("vector", CONVOLUTIONS, plans.plan, _declines, _defers)
