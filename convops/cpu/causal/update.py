"""The algorithm and the tiles of a decoding step. See update.h."""

from __future__ import annotations

from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import CausalUpdate
from convops.cpu import launch
from convops.cpu.causal import plans, prefill

_WIDEST_TILE = 2048  # channels
# The shuffles that transpose a state in registers grow with the square of its columns.
_MOST_FUSED_COLUMNS = 8
# With fewer channels a step is all Python, and not worth a variant of its own.
_FEWEST_FUSED_CHANNELS = 256
# With more tokens for each sequence, a call is a prefill. Of packed ones only the mean is known.
_MOST_TOKENS, _MOST_TOKENS_PACKED = 64, 8


def _is_interleaved(p: CausalUpdate) -> bool:
    return p.state.strides[1:] == (p.state.shape[2], 1)


def _suits_fused(p: CausalUpdate) -> bool:
    channels = p.input.shape[1]
    return (
        (p.dilation, p.cache_seqlens, channels % launch.lanes()) == (1, None, 0)
        and all((spec.dtype, spec.strides[1]) == (p.input.dtype, 1) for spec in plans.images(p))
        and (_is_interleaved(p) or p.state.strides[1] == 1)
        and p.state.shape[2] <= _MOST_FUSED_COLUMNS
        and channels >= _FEWEST_FUSED_CHANNELS
    )


def _fused_macros(p: CausalUpdate) -> dict[str, int | str]:
    return {
        "STATE_COLUMNS": p.state.shape[2],
        "STATE": launch.ELEMENTS[p.state.dtype],
        "INTERLEAVED": int(_is_interleaved(p)),
        "DRAFTS": int(p.input.shape[2] > 1 or p.rewind is not None),
        **plans.fused_macros(p),
    }


def plan(problem: CausalUpdate) -> Launch:
    p, lanes = problem, launch.lanes()
    (batch, channels, length), columns, taps = p.input.shape, p.state.shape[2], p.weight.shape[1]
    tokens = ceil_div(batch * length, p.sequences)
    if tokens > (_MOST_TOKENS_PACKED if p.cu_seqlens else _MOST_TOKENS) and not p.parents:
        return prefill.plan(p)
    tile = lanes * ceil_div(
        min(channels, _WIDEST_TILE, ceil_div(launch.WORK_PER_THREAD, tokens * taps)), lanes
    )
    record = plans.plan_of(p, tile * (tokens * (taps + 1) + (p.span if p.cache_seqlens else columns)), tile)
    algorithm, macros = ("fused", _fused_macros(p)) if _suits_fused(p) else ("packed", {})
    source, tensors = f"causal/update_{algorithm}.cpp", len(p.OPERANDS + p.RESULTS)
    return launch.bind(source, "update", record, tensors, PLANAR=0, MASKED=0, **macros)
