"""`causal_update` on our own shader: a decode step, a packed prefill, a check of drafts, or a mixture."""

from __future__ import annotations

from typing import NamedTuple

from convops.core.family import CAUSAL_UPDATE, Family, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import CausalUpdate
from convops.mps.arguments import Digit, digits
from convops.mps.launch import THREADS, Kernel, prefers_channels_last, tensors_of, unsupported_dtype
from convops.mps.tokens import TILE, Filter, List, Packing, Tiles, View


class UpdateArguments(NamedTuple):
    filter: Filter
    packing: Packing
    span: int
    channels: int
    rows: int
    columns: int
    head: int  # the most tokens of a sequence that the owner of its row computes
    heads: int  # the threads that do so
    channel: Digit
    token: Digit
    sequence: Digit
    tiles: Tiles
    may_clash: int
    input: View
    pre_gate: View
    post_gate: View
    residual: View
    output: View
    state: View
    parents: View
    state_indices: List
    cache_seqlens: List
    has_initial_state: List
    write_indices: List
    rewind: List


def _plan(p: CausalUpdate) -> Launch:
    (_, channels, length), (rows, _, columns) = p.input.shape, p.state.shape
    is_tiled = p.cu_seqlens is not None or (length > p.span + TILE and not p.parents)
    channels_last = prefers_channels_last(p.input, p.output)
    tiles = Tiles.of(p.input if is_tiled else None, channels, p.dilation, TILE, channels_last)
    found, heads = digits(
        {
            "channel": ceil_div(channels, THREADS) * THREADS,
            "token": length if p.parents else 1,
            "sequence": p.sequences,
        }
    )
    arguments = UpdateArguments(
        Filter.of(p),
        Packing.of(p),
        p.span,
        channels,
        rows,
        columns,
        p.span if is_tiled else length,
        heads,
        found["channel"],
        found["token"],
        found["sequence"],
        tiles,
        bool((p.state_indices or p.write_indices) and not p.parents),
        *map(View.of, (p.input, p.pre_gate, p.post_gate, p.residual, p.output, p.state)),
        View.of(p.parents, "row step"),
        *map(List.of, (p.state_indices, p.cache_seqlens, p.has_initial_state, p.write_indices, p.rewind)),
    )
    constants = {"TILE": TILE, "CHANNELS": 1, "GATED": p.gated, "SERVING": p.serves or is_tiled}
    reach = 2 * (length + columns + TILE * p.dilation)
    return Kernel(
        "causal_update", p.device, tensors_of(p), arguments, heads + tiles.total, reach, **constants
    )


FAMILY = Family("causal", (CAUSAL_UPDATE,), _plan, unsupported_dtype)
