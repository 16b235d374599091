"""The plan for kernels/update.cpp, the decoding step."""

from __future__ import annotations

from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import CausalUpdate
from convops.cpu import launch
from convops.cpu.launch import as_indices, as_sample

# The floats on the tapes of an item, which stay in the first-level cache.
_TAPE_FLOATS = 4096
# The shuffles that transpose a state in registers grow with the square of its columns.
_MOST_COLUMNS = 8
# With fewer channels a step is all Python, and not worth a variant of its own.
SPECIALISED_CHANNELS = 256


def _variant(p: CausalUpdate) -> dict[str, int | str]:
    (_, channels, tokens), columns = p.input.shape, p.state.shape[2]
    interleaved = p.state.strides[1:] == (columns, 1)
    in_registers = (
        (tokens, p.dilation, p.cache_seqlens, p.input.strides[1], channels % launch.lanes())
        == (1, 1, None, 1, 0)
        and (interleaved or p.state.strides[1] == 1)
        and columns <= _MOST_COLUMNS
        and channels >= SPECIALISED_CHANNELS
    )
    if not in_registers:
        return {"STATE_COLUMNS": 0}
    types = {"ELEMENT": launch.ELEMENTS[p.input.dtype], "STATE": launch.ELEMENTS[p.state.dtype]}
    return {"STATE_COLUMNS": columns, "TAPS": p.weight.shape[1], "INTERLEAVED": int(interleaved), **types}


def plan(problem: CausalUpdate) -> Launch:
    p, lanes = problem, launch.lanes()
    (batch, channels, tokens), columns, taps = p.input.shape, p.state.shape[2], p.weight.shape[1]
    tape = tokens + (columns if p.cache_seqlens is None else p.span)
    group = min(ceil_div(_TAPE_FLOATS, tape * lanes), ceil_div(channels, lanes))
    indices = (as_indices(p.state_indices), as_indices(p.cache_seqlens))
    run = launch.kernel(
        "update.cpp",
        _variant(p),
        work_per_item=group * lanes * (tape + tokens * taps),
        activation=p.activation,
        plan=(batch, channels, tokens, columns, taps, p.dilation, group),
        tensors=(p.input, p.state, as_sample(p.weight), as_sample(p.bias), *indices, p.output),
    )
    return lambda *tensors: run(*tensors[:6], tensors[-1])
