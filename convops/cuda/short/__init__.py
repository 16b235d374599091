"""Short depthwise 1d filters at stride 1, which are bound by memory, and the causal ops at any width.

plans.py            the planner: which launches make up each op
tiling.py           the tile and grid of the bulk, which is one of the next two
channels_first.py   the bulk where tokens are adjacent
channels_last.py    the bulk where channels are
taps.py             the arithmetic of both, on windows in registers
sequences.py        which sequence a token belongs to, and which of its taps count
by_place.py         one token at a time: the ends of sequences, and filters too long for the bulk
seams.py            the gradients at the ends of sequences
update.py           decoding and serving: a pool of states, and the bulk in the same launch
"""

from __future__ import annotations

from convops.core import family
from convops.core.family import Family, Launch
from convops.core.problem import Backward, Causal, CausalBackward, CausalUpdate, Conv, WeightGrad
from convops.cuda.limits import unsupported_dtype
from convops.cuda.short.plans import Served, filter_of, plan, too_long

# The work of one program, relative to the default, in the tilings that measured selection also times.
_OTHER_SCALES = (0.5, 2.0, 4.0)

# Going by place spends about 20 instructions on each product. From here on, that should outweigh
# the launches and copies with which the formulas reach the kernels for long filters.
_MOST_PRODUCTS_BY_PLACE = 2**27


def _declines(problem: Conv | WeightGrad | Backward) -> str | None:
    if problem.stride != (1,) or not problem.depthwise:
        return "takes only depthwise 1d filters at stride 1"
    filter = filter_of(problem)
    if isinstance(problem, Backward) and problem.grad_bias and not filter.sums_bias:
        return f"sums the bias's gradient only with 0 to {filter.span} of padding before, not {filter.offset}"
    return unsupported_dtype(problem) or too_long(filter)


def _defers(problem: Causal | CausalBackward | CausalUpdate) -> str | None:
    if isinstance(problem, Causal) and (problem.initial_state or problem.final_state):
        return None  # it is one chunk of several, and must give the bits of any other cut
    filter = filter_of(problem)
    large = problem.input.numel * filter.taps > _MOST_PRODUCTS_BY_PLACE
    if large and too_long(filter) and not isinstance(problem, CausalUpdate) and problem.seq_idx is None:
        return f"is slow on large problems with {filter.taps} taps over a span of {filter.span}"
    return None


def _variants(problem: Served) -> list[Launch]:
    return [] if too_long(filter_of(problem)) else [plan(problem, scale) for scale in _OTHER_SCALES]


_PLAIN = (family.FORWARD, family.ADJOINT, family.WEIGHT_GRAD, family.BACKWARD)
_CAUSAL = (family.CAUSAL, *family.CAUSAL_BACKWARDS, family.CAUSAL_UPDATE)

FAMILIES = (
    # A causal op with an empty state runs as its formula, whose primitives must obey the same name.
    Family("depthwise1d", _PLAIN, plan, _declines, variants=_variants, alias="causal"),
    Family("causal", _CAUSAL, plan, unsupported_dtype, _defers, _variants),
)
