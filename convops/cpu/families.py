"""The CPU's kernel families, in order of preference."""

from __future__ import annotations

from convops import aten, halves
from convops.cpu import causal, launch, lines, tiles, update
from convops.family import (
    ADJOINT,
    BACKWARD,
    CAUSAL,
    CAUSAL_BACKWARD,
    CAUSAL_UPDATE,
    FORWARD,
    WEIGHT_GRAD,
    Family,
    Launch,
)
from convops.problem import Backward, Causal, CausalBackward, WeightGrad

NAME = "vector"


def _declines_convolution(problem: tiles.Depthwise) -> str | None:
    if not isinstance(problem, Backward) and not problem.depthwise:
        return "the convolution is not depthwise"
    return launch.unsupported(problem)


def _plan_convolution(problem: tiles.Depthwise) -> Launch:
    if not isinstance(problem, WeightGrad) and lines.suits(problem):
        return lines.plan_convolution(problem)
    return tiles.plan(problem)


def _declines_causal(problem: Causal | CausalBackward) -> str | None:
    if problem.span > lines.MOST_SPAN:
        return f"the filter spans more than {lines.MOST_SPAN} tokens"
    return launch.unsupported(problem)


FAMILIES = (
    Family(NAME, (FORWARD, ADJOINT, WEIGHT_GRAD, BACKWARD), _plan_convolution, _declines_convolution),
    Family(NAME, (CAUSAL, CAUSAL_BACKWARD), causal.plan, _declines_causal),
    Family(NAME, (CAUSAL_UPDATE,), update.plan, launch.unsupported),
    halves.FAMILY,
    aten.family(aten.Policy()),
)
