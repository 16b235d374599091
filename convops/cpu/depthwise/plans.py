"""Which kernel runs a depthwise convolution."""

from __future__ import annotations

import dataclasses
from typing import Any

from convops.core.axes import Axis, axes_of
from convops.core.family import Launch
from convops.core.problem import Spec, WeightGrad
from convops.cpu.causal import lines
from convops.cpu.depthwise import tiles
from convops.cpu.launch import Depthwise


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


def plan(problem: Depthwise) -> Launch:
    problem = _without_unit_width(problem)
    if problem.depthwise and not isinstance(problem, WeightGrad) and lines.suits(problem):
        return lines.plan_convolution(problem)
    return tiles.plan(problem)
