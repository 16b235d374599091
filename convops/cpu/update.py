"""The plan for kernels/update.cpp, the decoding step."""

from __future__ import annotations

from convops.cpu import launch
from convops.cpu.launch import as_indices, as_sample, ceil_div
from convops.family import Launch
from convops.problem import CausalUpdate

# The floats on the tapes of an item, which stay in the first-level cache.
_TAPE_FLOATS = 4096


def plan(problem: CausalUpdate) -> Launch:
    p, lanes = problem, launch.lanes()
    (batch, channels, tokens), columns, taps = p.input.shape, p.state.shape[2], p.weight.shape[1]
    tape = tokens + (columns if p.cache_seqlens is None else p.span)
    group = min(ceil_div(_TAPE_FLOATS, tape * lanes), ceil_div(channels, lanes))
    indices = (as_indices(p.state_indices), as_indices(p.cache_seqlens))
    return launch.kernel(
        "update.cpp",
        {},
        work_per_item=group * lanes * (tape + tokens * taps),
        activation=p.activation,
        plan=(batch, channels, tokens, columns, taps, p.dilation, group),
        tensors=(p.input, p.state, as_sample(p.weight), as_sample(p.bias), *indices, p.output),
    )
