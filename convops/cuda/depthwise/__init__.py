"""Depthwise convolutions of any rank, geometry and layout, summed in registers."""

from __future__ import annotations

from convops.core.family import ADJOINT, BACKWARD, FORWARD, WEIGHT_GRAD, Family
from convops.core.problem import Backward, Relation
from convops.cuda import limits
from convops.cuda.depthwise import sweep
from convops.cuda.depthwise.plans import launches
from convops.cuda.depthwise.tiling import multiplier, roles

# From 16 outputs a group, an implicit GEMM fills the narrowest tile of the tensor cores.
_LARGEST_MULTIPLIER = 15


def _declines(problem: Relation) -> str | None:
    if isinstance(problem, Backward) and (reason := sweep.unsupported(problem)):
        return reason
    if (inputs := roles(problem)[1].shape[1]) > 1:
        return f"needs one input channel in a group, not {inputs}"
    if multiplier(problem) > 1 and problem.groups == 1:
        return "needs several groups, or a single channel"
    if multiplier(problem) > _LARGEST_MULTIPLIER:
        return f"takes a channel multiplier up to {_LARGEST_MULTIPLIER}, not {multiplier(problem)}"
    return limits.unsupported_dtype(problem)


FAMILY = Family(
    "depthwise",
    (FORWARD, ADJOINT, WEIGHT_GRAD, BACKWARD),
    plan=lambda problem: next(launches(problem)),
    declines=_declines,
    variants=lambda problem: list(launches(problem))[1:],
)
