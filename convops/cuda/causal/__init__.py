"""The causal depthwise convolution, with states and packing, its backward and its update."""

from __future__ import annotations

from convops.core.family import CAUSAL, CAUSAL_BACKWARD, CAUSAL_UPDATE, Family, Launch
from convops.core.problem import Causal, CausalBackward
from convops.cuda.causal import plans, update
from convops.cuda.depthwise1d.plans import OTHER_SCALES, too_long
from convops.cuda.limits import unsupported_dtype

# The general kernels spend about 20 instructions on each product. From here on, that should outweigh
# the launches and copies with which the formulas reach the kernels for long filters.
_MOST_PRODUCTS_BY_PLACE = 2**27


def _defers(problem: Causal | CausalBackward) -> str | None:
    filter = plans.filter_of(problem)
    large = problem.input.numel * filter.taps > _MOST_PRODUCTS_BY_PLACE
    if large and too_long(filter) and problem.seq_idx is None:
        return f"is slow on large problems with {filter.taps} taps over a span of {filter.span}"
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
