"""What each fused op computes, written in the three primitives and ATen.

A formula is the op's definition. It runs where a device has no fused kernel, and it stands in for the
op under vmap, in forward mode and for higher derivatives, which it inherits from the primitives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from convops.core import family
from convops.core.family import Family, Launch
from convops.core.problem import Backward, Causal, CausalBackward, CausalUpdate, Fft, FftBackward
from convops.fallback import fft
from convops.ops.formulas import causal, conv, update

# Each takes its problem's operands and its op's scalars, and returns a tuple with None for an absent result.
FORMULAS: dict[str, Callable[..., tuple[Any, ...]]] = {
    family.BACKWARD: conv.backward,
    family.CAUSAL: causal.forward,
    **dict.fromkeys(family.CAUSAL_BACKWARDS, causal.backward),
    family.CAUSAL_UPDATE: update.update,
    family.FFT: fft.forward,
    family.FFT_BACKWARD: fft.backward,
}


def _call(
    p: Backward | Causal | CausalBackward | CausalUpdate | Fft | FftBackward,
) -> tuple[str, tuple[Any, ...]]:
    """The op that a problem came from, and its scalars."""
    if isinstance(p, Backward):
        mask = [result is not None for result in p.results]
        return family.BACKWARD, (
            p.stride,
            p.offset,
            p.dilation,
            p.groups,
            p.activation,
            p.negative_slope,
            mask,
        )
    if isinstance(p, (Fft, FftBackward)):
        return family.FFT if isinstance(p, Fft) else family.FFT_BACKWARD, p.scalars
    if isinstance(p, Causal):
        return family.CAUSAL, (p.dilation, p.activation, p.final_state is not None)
    if isinstance(p, CausalBackward):
        return family.CAUSAL_GATED_BACKWARD, (p.dilation, p.activation, p.grad_residual is not None)
    return family.CAUSAL_UPDATE, (p.dilation, p.activation)


def _plan(problem: Any) -> Launch:
    op, scalars = _call(problem)
    return lambda *operands: FORMULAS[op](*operands, *scalars)


FAMILY = Family("composed", tuple(FORMULAS), _plan, kind="composed")
