"""The causal family: prefill, its backward, and decoding."""

from __future__ import annotations

from convops.core.family import CAUSAL, CAUSAL_BACKWARDS, CAUSAL_UPDATE, Family
from convops.core.problem import Causal, CausalBackward
from convops.cpu import launch
from convops.cpu.causal import prefill, update


def _declines(problem: Causal | CausalBackward) -> str | None:
    if problem.span > prefill.MOST_SPAN:
        return f"the filter spans more than {prefill.MOST_SPAN} tokens"
    if problem.seq_idx and not problem.initial_state and problem.span > 64 * problem.input.shape[2]:
        return "each row's ids would be padded by a span far longer than the row"
    return launch.unsupported(problem)


FAMILIES = (
    Family("vector", (CAUSAL, *CAUSAL_BACKWARDS), prefill.plan, _declines),
    Family("vector", (CAUSAL_UPDATE,), update.plan, launch.unsupported),
)
