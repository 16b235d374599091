"""The causal depthwise convolution, with states and packing, its backward and its update."""

from __future__ import annotations

from convops.cuda.causal import plans, update
from convops.cuda.depthwise1d.plans import OTHER_SCALES, too_long
from convops.cuda.limits import unsupported_dtype
from convops.family import CAUSAL, CAUSAL_BACKWARD, CAUSAL_UPDATE, Family, Launch
from convops.problem import Causal, CausalBackward

# The general kernels load every tap of every output. Beyond this many, that costs more than the copies
# which the formulas make in order to call a convolution.
_MOST_TAPS_BY_PLACE = 16


def _defers(problem: Causal | CausalBackward) -> str | None:
    taps = problem.weight.shape[1]
    if taps > _MOST_TAPS_BY_PLACE and problem.seq_idx is None:
        return f"leaves {taps} taps to the kernels for long filters"
    return None


def _family(op: str, plan: Launch) -> Family:
    def variants(problem: Causal | CausalBackward) -> list[Launch]:
        return [] if too_long(plans.filter_of(problem)) else [plan(problem, scale) for scale in OTHER_SCALES]

    return Family("causal", (op,), plan, unsupported_dtype, _defers, variants)


FAMILIES = (
    _family(CAUSAL, plans.plan_forward),
    _family(CAUSAL_BACKWARD, plans.plan_backward),
    Family("causal", (CAUSAL_UPDATE,), update.plan, unsupported_dtype),
)
