# mypy: ignore-errors
"""Decoding: a few new tokens for each row, and its state brought up to date in place.

A program owns some channels of one row, so no other touches that part of the state, and a barrier keeps
its own writes behind its reads. Think of the state, oldest first, and the new tokens as one history:
the outputs filter its end, and the new state is its last columns.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from convops.core.family import Launch
from convops.core.problem import CausalUpdate
from convops.cuda.causal.general import SLOPE
from convops.cuda.depthwise1d.taps import zeros
from convops.cuda.epilogue import activate
from convops.cuda.launch import KernelLaunch


@dataclass(frozen=True)
class Tile:
    channels: int
    tokens: int
    columns: int


@triton.jit
def _around(column, size):
    """A column below twice the size of a ring, brought into it."""
    return tl.where(column < size, column, column - size)


@triton.jit
def _recall(history, column, mask):
    """Some columns of the history in fp32, which holds every value exactly."""
    state, state_stride, size, oldest, input, token_stride = history
    stored = tl.load(state + _around(oldest + column, size) * state_stride, mask & (column < size), 0.0)
    new = tl.load(input + (column - size) * token_stride, mask & (column >= size), 0.0)
    return tl.where(column < size, stored.to(tl.float32), new.to(tl.float32))


@triton.jit(do_not_specialize=["rows", "tokens"])
def causal_update(
    input,
    state,
    weight,
    bias,
    state_indices,
    cache_seqlens,
    output,
    rows,
    tokens,
    sizes,
    strides,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    channels, size, dilation = sizes
    of_input, of_state, of_weight, of_bias, of_indices, of_lengths, of_output = strides
    blocks = tl.cdiv(channels, TILE.channels)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * TILE.channels + tl.arange(0, TILE.channels)[:, None]
    in_channels = channel < channels

    row, oldest = batch, tl.zeros_like(batch)
    if state_indices is not None:
        row = tl.load(state_indices + batch * of_indices[0]).to(tl.int64)
    if cache_seqlens is not None:
        oldest = tl.load(cache_seqlens + batch * of_lengths[0]).to(tl.int64) % size
        oldest += tl.where(oldest < 0, size, 0)
    live = in_channels & (row >= 0) & (row < rows)
    input += batch * of_input[0] + channel * of_input[1]
    state += row * of_state[0] + channel * of_state[1]
    output += batch * of_output[0] + channel * of_output[1]
    history = (state, of_state[2], size, oldest, input, of_input[2])

    for first in range(0, tokens, TILE.tokens):
        token = first + tl.arange(0, TILE.tokens)[None, :].to(tl.int64)
        z = zeros(TILE.channels, TILE.tokens)
        if bias is not None:
            z += tl.load(bias + channel * of_bias[0], in_channels, 0.0)
        # Newest tap first, as in the forward, so that decoding gives the same bits as one call.
        tap = weight + channel * of_weight[0] + tl.full((), TAPS - 1, tl.int64) * of_weight[1]
        column = token + size
        for _ in tl.range(0, TAPS, loop_unroll_factor=min(TAPS, 4)):
            z += _recall(history, column, live & (token < tokens)) * tl.load(tap, in_channels, 0.0)
            tap -= of_weight[1]
            column -= dilation
        y = tl.where(live, activate(z, ACTIVATION, SLOPE), 0.0)
        tl.store(output + token * of_output[2], y, in_channels & (token < tokens))

    # A ring only takes the new tokens. Otherwise columns move down, so none is read after it is written.
    unchanged, newest = 0, 0
    if cache_seqlens is not None:
        unchanged, newest = tl.maximum(size - tokens, 0), (oldest + tokens) % size
    for first in range(unchanged, size, TILE.columns):
        kept = first + tl.arange(0, TILE.columns)[None, :].to(tl.int64)
        values = _recall(history, kept + tokens, live & (kept < size))
        tl.debug_barrier()
        tl.store(state + _around(newest + kept, size) * of_state[2], values, live & (kept < size))


def plan(problem: CausalUpdate) -> Launch:
    (batch, channels, tokens), (rows, _, size) = problem.input.shape, problem.state.shape
    # A step is bound by latency, so a thread has a single channel and the programs are many.
    block = min(128, triton.next_power_of_2(channels))
    at_once = 1 if tokens == 1 else 4
    tile = Tile(block, at_once, at_once if problem.cache_seqlens else 4)
    arguments = {
        "rows": rows,
        "tokens": tokens,
        "sizes": (channels, size, problem.dilation),
        "strides": tuple(spec.strides if spec else (0,) for spec in problem.operands + problem.results),
        "TAPS": problem.weight.shape[1],
        "ACTIVATION": problem.activation,
        "TILE": tile,
    }
    return KernelLaunch(causal_update, (batch * triton.cdiv(channels, block),), arguments, num_stages=1)
