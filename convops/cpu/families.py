"""The CPU's kernel families, in order of preference."""

from __future__ import annotations

import math

from convops.core import layout
from convops.core.problem import Conv, WeightGrad
from convops.cpu import causal, dense, depthwise, linear, long, steps
from convops.fallback import aten, fft, halves


def _aten_runs_channels_last(problem: Conv | WeightGrad) -> bool:
    """Not if transposing the weight would cost more than transposing the input and the output."""
    x, w, y = problem.xwy
    weight_is_ready = layout.is_channels_last(w) or w.shape[1] == 1 or math.prod(w.shape[2:]) == 1
    return aten.wants_channels_last(problem) and (weight_is_ready or w.numel < x.numel + y.numel)


ATEN_POLICY = aten.Policy(channels_last=_aten_runs_channels_last)

_FAMILIES = (
    depthwise.FAMILY,
    *causal.FAMILIES,
    steps.FAMILY,
    linear.FAMILY,
    dense.FAMILY,
    long.FAMILY,
    fft.FAMILY,
    halves.FAMILY,
    aten.family(ATEN_POLICY),
)
# An adjoint by `steps` saves less than the second call for the weight costs.
_RIVALS = [family for family in _FAMILIES if family is not steps.FAMILY]
FAMILIES = (*_FAMILIES, aten.joint_backward(ATEN_POLICY, _RIVALS))
