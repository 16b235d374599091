"""The algorithm, layout and tiles for whole sequences, causal or 1d depthwise at stride 1. See tiles.h."""

from __future__ import annotations

from convops.core.axes import axes_of
from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Causal, CausalBackward, Conv
from convops.cpu import launch
from convops.cpu.causal import plans
from convops.cpu.causal.plans import Plan, Problem1d

# A panel holds the span, however short the sequence.
MOST_SPAN = 1 << 16
# In tokens: a shorter planar row is mostly the cost of starting it.
SHORTEST_PLANAR = 48
# With fewer elements, a call does not repay the compile of a variant of its own. Blocked panels are the
# slower, so there a variant pays sooner; but with fewer channels too many steps would be at an edge.
FEWEST_SPECIALISED, _SOONER_IF_BLOCKED, NARROWEST_WINDOW = 1 << 18, 8, 64
_MOST_TAPS_IN_A_WINDOW, _MOST_VECTORS_IN_A_WINDOW = 8, 8

# Tokens in a chunk. Planar panels of so many stay in the first-level cache; each blocked token is a stream
# from memory.
PLANAR_CHUNK, BLOCKED_CHUNK = 1024, 32
# A planar cut loses what was prefetched, so a call with rows for many threads gets few cuts.
_CHUNKS_IN_A_TILE, _CHUNKS_IN_A_LONG_TILE, _MANY_ROWS = 8, 64, 512
# A blocked tile reads whole pages of each token, unless that leaves too few tiles for the threads.
_NARROWEST_TILE, _WIDEST_TILE, _FEWEST_TILES = 512, 2048, 16
_PACKED_ELEMENTS = 1 << 15  # in a chunk of a tile, which shares the second-level cache with the next
_PANEL_VECTORS = 1024  # at most, if it has several blocks

_FORWARD = (*Causal.OPERANDS, *Causal.RESULTS, *plans.POOL)
_BACKWARD = (*CausalBackward.OPERANDS, *CausalBackward.RESULTS)


def _is_planar(problem: Problem1d) -> bool:
    channels_last = any(spec.shape[1] > 1 and spec.strides[1] == 1 for spec in launch.images_of(problem))
    return not channels_last and problem.input.shape[2] >= SHORTEST_PLANAR


def _suits_window(problem: Problem1d) -> bool:
    x, axis, planar = problem.input, plans.axis_of(problem), _is_planar(problem)
    dense = 2 if planar else 1
    return (
        x.numel >= FEWEST_SPECIALISED // (1 if planar else _SOONER_IF_BLOCKED)
        and (planar or x.shape[1] >= NARROWEST_WINDOW)
        and 1 < axis.taps <= _MOST_TAPS_IN_A_WINDOW
        and axis.span <= _MOST_VECTORS_IN_A_WINDOW * (launch.lanes() if planar else 1)
        and not (isinstance(problem, Conv) and problem.residual)
        and all(spec.dtype == x.dtype and spec.strides[dense] == 1 for spec in plans.images(problem))
    )


def _suits_polyphase(problem: Problem1d) -> bool:
    axis = plans.axis_of(problem)
    is_long = axis.taps > _MOST_TAPS_IN_A_WINDOW and problem.input.numel * axis.taps >= FEWEST_SPECIALISED
    return is_long and _is_planar(problem) and axis.dilation == 1 and not plans.has(problem, "seq_idx")


def _blocked_channels(channels: int, token_ranges: int, widest: int) -> int:
    """Those of a tile. Four blocks fill whole cache lines."""
    wanted, unit = min(ceil_div(_FEWEST_TILES, token_ranges), channels // _NARROWEST_TILE), 4 * launch.lanes()
    return unit * ceil_div(channels, unit * max(ceil_div(channels, widest), wanted))


def _tiled(p: Problem1d, in_panels: bool) -> Plan:
    (batch, channels, _), axis, planar = p.input.shape, plans.axis_of(p), _is_planar(p)
    length, unit = max(axis.x_size, axis.y_size), launch.lanes() if planar else 1
    chunk = unit * ceil_div(min(max(PLANAR_CHUNK if planar else BLOCKED_CHUNK, 4 * axis.span), length), unit)
    has_many_rows = planar and batch * channels >= _MANY_ROWS
    tokens = chunk * (_CHUNKS_IN_A_LONG_TILE if has_many_rows else _CHUNKS_IN_A_TILE)
    token_ranges = batch * ceil_div(length, tokens)
    widest = max(_PACKED_ELEMENTS // max(chunk, BLOCKED_CHUNK), 64) if in_panels else _WIDEST_TILE
    tile_channels = launch.lanes() if planar else _blocked_channels(channels, token_ranges, widest)
    ranges, work = ceil_div(channels, tile_channels), batch * channels * length * axis.taps
    parts = launch.parts(token_ranges, ranges, work) if plans.has(p, "grad_output") else token_ranges
    plan = plans.plan_of(p, work // (parts * ranges), tile_channels)
    return plan._replace(tile_tokens=tokens, chunk=chunk, parts=parts)


def _window_plan(p: Problem1d) -> Plan:
    """A chunk is whole runs. A planar one only keeps the sums in the registers short.

    A blocked one shares the second-level cache with the next, which is prefetched.
    """
    plan = _tiled(p, in_panels=False)._replace(streams=launch.outgrows_cache([p.input]))
    if _is_planar(p):
        return plan._replace(chunk=256 * launch.lanes(), ahead=PLANAR_CHUNK)
    token_bytes = plan.tile_channels * p.input.dtype.itemsize * len(plans.images(p))
    chunk = 4 if token_bytes > 1 << 14 else 8 if token_bytes > 1 << 11 else 32
    return plan._replace(chunk=chunk, ahead=chunk)


def _packed_plan(p: Problem1d) -> Plan:
    """A blocked panel takes whole cache lines, unless its chunk is long."""
    plan = _tiled(p, in_panels=True)
    in_a_line = launch.CACHE_LINE // p.input.dtype.itemsize // launch.lanes()
    blocks = 1 if _is_planar(p) else max(min(in_a_line, _PANEL_VECTORS // plan.chunk), 1)
    interval = launch.prefetch_interval() if launch.outgrows_cache(plans.images(p)) else 0
    return plan._replace(panel_blocks=blocks, prefetch_interval=interval)


def plan(problem: Problem1d) -> Launch:
    p, macros = problem, {"PLANAR": int(_is_planar(problem)), "MASKED": plans.has(problem, "seq_idx")}
    entry, names = ("backward", _BACKWARD) if plans.has(p, "grad_output") else ("forward", _FORWARD)
    if _suits_window(p):
        algorithm, record = "window", _window_plan(p)
        own = {"DILATION": record.dilation, **plans.fused_macros(p)}
    else:
        algorithm, record, own = "packed", _packed_plan(p), {"POLYPHASE": int(_suits_polyphase(p))}
    source, tensors = f"causal/{algorithm}_{entry}.cpp", [plans.name_in(p, name) for name in names]
    return launch.bind_by_name(source, entry, record, tensors, p, **macros, **own)


def suits(problem: Conv | Backward) -> bool:
    """Whether a depthwise convolution has the form that these kernels take, and runs fastest on them."""
    axis = axes_of(problem)[2]
    fits = problem.rank == 1 and axis.stride == 1 and 0 <= axis.offset <= axis.span <= MOST_SPAN
    is_long = _MOST_TAPS_IN_A_WINDOW < axis.taps <= axis.x_size and axis.dilation == 1
    return fits and (is_long or _is_planar(problem) or _suits_window(problem))
