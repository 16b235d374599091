"""The plan for kernels/update.cpp, the decoding step."""

from __future__ import annotations

from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import CausalUpdate
from convops.cpu import launch
from convops.cpu.causal import lines

# The most channels in an item.
_GROUP_CHANNELS = 2048
# The shuffles that transpose a state in registers grow with the square of its columns.
_MOST_COLUMNS = 8
# With fewer channels a step is all Python, and not worth a variant of its own.
SPECIALISED_CHANNELS = 256
# With more tokens for each sequence, a call is a prefill. Of packed ones only the mean is known.
MOST_TOKENS, MOST_TOKENS_PACKED = 64, 8


def _variant(p: CausalUpdate) -> dict[str, int | str]:
    (_, channels, tokens), columns = p.input.shape, p.state.shape[2]
    interleaved = p.state.strides[1:] == (columns, 1)
    in_one_pass = (
        (p.dilation, p.cache_seqlens, channels % launch.lanes()) == (1, None, 0)
        and all((spec.dtype, spec.strides[1]) == (p.input.dtype, 1) for spec in lines.images(p))
        and (interleaved or p.state.strides[1] == 1)
        and columns <= _MOST_COLUMNS
        and channels >= SPECIALISED_CHANNELS
    )
    if not in_one_pass:
        return {"STATE_COLUMNS": 0}
    return {
        "STATE_COLUMNS": columns,
        "TAPS": p.weight.shape[1],
        "STATE": launch.ELEMENTS[p.state.dtype],
        "INTERLEAVED": int(interleaved),
        "DRAFTS": int(tokens > 1 or p.rewind is not None),
        **lines.elementwise_macros(p),
    }


def plan(problem: CausalUpdate) -> Launch:
    p, lanes = problem, launch.lanes()
    (batch, channels, length), columns, taps = p.input.shape, p.state.shape[2], p.weight.shape[1]
    tokens = ceil_div(batch * length, p.sequences)
    if tokens > (MOST_TOKENS_PACKED if p.cu_seqlens else MOST_TOKENS) and not p.parents:
        return lines.plan_causal(p)
    group = ceil_div(min(channels, _GROUP_CHANNELS, ceil_div(launch.WORK_PER_THREAD, tokens * taps)), lanes)
    return launch.kernel(
        "kernels/update.cpp",
        _variant(p),
        work_per_item=group * lanes * (tokens * (taps + 1) + (p.span if p.cache_seqlens else columns)),
        activation=p.activation,
        plan=(batch, length, length, p.sequences, channels, columns, taps, p.dilation, group),
        tensors=[lines.layout_of(p, name) for name in p.OPERANDS + p.RESULTS],
    )
