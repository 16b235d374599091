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
        filter=Filter.of(p),
        packing=Packing.of(p),
        span=p.span,
        channels=channels,
        rows=rows,
        columns=columns,
        head=p.span if is_tiled else length,
        heads=heads,
        channel=found["channel"],
        token=found["token"],
        sequence=found["sequence"],
        tiles=tiles,
        may_clash=bool((p.state_indices or p.write_indices) and not p.parents),
        input=View.of(p.input),
        pre_gate=View.of(p.pre_gate),
        post_gate=View.of(p.post_gate),
        residual=View.of(p.residual),
        output=View.of(p.output),
        state=View.of(p.state),
        parents=View.of(p.parents, "row step"),
        state_indices=List.of(p.state_indices),
        cache_seqlens=List.of(p.cache_seqlens),
        has_initial_state=List.of(p.has_initial_state),
        write_indices=List.of(p.write_indices),
        rewind=List.of(p.rewind),
    )
    constants = {"TILE": TILE, "CHANNELS": 1, "GATED": p.gated, "SERVING": p.serves or is_tiled}
    reach = 2 * (length + columns + TILE * p.dilation)
    return Kernel(
        "causal_update", p.device, tensors_of(p), arguments, heads + tiles.total, reach, **constants
    )


FAMILY = Family("causal", (CAUSAL_UPDATE,), _plan, unsupported_dtype)
