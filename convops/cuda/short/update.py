# mypy: ignore-errors
"""Decoding: a few new tokens for each row, and its state brought up to date in place.

A program owns some channels of one row, so no other touches that part of the state, and a barrier keeps
its own writes behind its reads. Think of the state, oldest first, and the new tokens as one history:
the outputs filter its end, and the new state is its last columns.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.epilogue import activate
from convops.cuda.short.taps import SLOPE, zeros


@dataclass(frozen=True)
class UpdateTile:
    channels: int
    tokens: int
    columns: int


class Steps(NamedTuple):
    row: int = 0
    channel: int = 0
    column: int = 0


class UpdateStrides(NamedTuple):
    """Beside a plain integer, Triton 3.6 would lose those members of a nested tuple that equal 1."""

    input: Steps
    state: Steps
    output: Steps
    state_indices: Steps
    cache_seqlens: Steps


@triton.jit
def _around(column, size):
    """A column below twice the size of a ring, brought into it."""
    return tl.where(column < size, column, column - size)


@triton.jit
def _recall(state, input, strides, size, oldest, column, mask):
    """Some columns of the history in fp32, which holds every value exactly."""
    state += _around(oldest + column, size) * strides.state.column
    stored = tl.load(state, mask & (column < size), 0.0)
    new = tl.load(input + (column - size) * strides.input.column, mask & (column >= size), 0.0)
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
    channels,
    size,
    dilation,
    strides,
    filter_strides,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
):
    blocks = tl.cdiv(channels, TILE.channels)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * TILE.channels + tl.arange(0, TILE.channels)[:, None]
    in_channels = channel < channels

    row, oldest = batch, tl.zeros_like(batch)
    if state_indices is not None:
        row = tl.load(state_indices + batch * strides.state_indices.row).to(tl.int64)
    if cache_seqlens is not None:
        oldest = tl.load(cache_seqlens + batch * strides.cache_seqlens.row).to(tl.int64) % size
        oldest += tl.where(oldest < 0, size, 0)
    live = in_channels & (row >= 0) & (row < rows)
    input += batch * strides.input.row + channel * strides.input.channel
    state += row * strides.state.row + channel * strides.state.channel
    output += batch * strides.output.row + channel * strides.output.channel

    for first in range(0, tokens, TILE.tokens):
        token = first + tl.arange(0, TILE.tokens)[None, :].to(tl.int64)
        z = zeros(TILE.channels, TILE.tokens)
        if bias is not None:
            z += tl.load(bias + channel * filter_strides.bias, in_channels, 0.0)
        # Newest tap first, as in the forward, so that decoding gives the same bits as one call.
        tap = weight + channel * filter_strides.channel + tl.full((), TAPS - 1, tl.int64) * filter_strides.tap
        column = token + size
        for _ in tl.range(0, TAPS, loop_unroll_factor=min(TAPS, 4)):
            past = _recall(state, input, strides, size, oldest, column, live & (token < tokens))
            z += past * tl.load(tap, in_channels, 0.0)
            tap -= filter_strides.tap
            column -= dilation
        y = tl.where(live, activate(z, ACTIVATION, SLOPE), 0.0)
        tl.store(output + token * strides.output.column, y, in_channels & (token < tokens))

    # A ring only takes the new tokens. Otherwise columns move down, so none is read after it is written.
    unchanged, newest = 0, 0
    if cache_seqlens is not None:
        unchanged, newest = tl.maximum(size - tokens, 0), (oldest + tokens) % size
    for first in range(unchanged, size, TILE.columns):
        kept = first + tl.arange(0, TILE.columns)[None, :].to(tl.int64)
        values = _recall(state, input, strides, size, oldest, kept + tokens, live & (kept < size))
        tl.debug_barrier()
        tl.store(state + _around(newest + kept, size) * strides.state.column, values, live & (kept < size))
