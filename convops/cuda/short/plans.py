"""Which launches make up a short filter, a causal op, or their gradients.

One launch does the *bulk* of a short filter, as if there were no states. A small one then redoes the
*seams*: the first `span` tokens of each sequence, and for the final state's gradient the last. So states,
and in the forward `cu_seqlens` too, cost the bulk nothing. Where a wrong tap could not be undone, in a sum or
anywhere under `seq_idx`, a small launch first *marks* the taps that count. A causal filter that is too long
for the bulk goes place by place.

An update is one launch, in which some programs do the seams and the others only the rest of each sequence.
So is a gated forward that has seams.

Kernels get their tensors by name, so a new operand of an op needs only a parameter and its strides.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from convops.core import layout
from convops.core.activations import DEFAULT_SLOPE
from convops.core.problem import Backward, Causal, CausalBackward, CausalUpdate, Conv, Spec, WeightGrad
from convops.cuda.launch import KernelLaunch
from convops.cuda.limits import MULTIPROCESSORS, largest_index
from convops.cuda.scalars import Scalars, constant, encode, fixed, index_type, varying
from convops.cuda.schedule import Schedule
from convops.cuda.short import by_place, seams, sequences, tiling, update
from convops.cuda.short.sequences import PlaceStrides, PlaceTile
from convops.cuda.short.taps import Filter, FilterStrides, Lines

Served = Conv | WeightGrad | Backward | Causal | CausalBackward | CausalUpdate

# The window, the filter and its gradient stay in registers, and their loops are unrolled.
MAX_TAPS, MAX_SPAN = 8, 9

# One program takes so many tokens of an update one by one: a few drafts, which do not pay for the bulk.
_FEW_TOKENS = 16


def too_long(filter: Filter) -> str | None:
    if filter.taps > MAX_TAPS or filter.span > MAX_SPAN:
        return f"holds up to {MAX_TAPS} taps over a span of {MAX_SPAN}, not {filter.taps} over {filter.span}"
    return None


def filter_of(problem: Served) -> Filter:
    if isinstance(problem, Causal | CausalBackward | CausalUpdate):
        gates = {
            "post_gate": bool(problem.post_gate),
            "residual_last": bool(getattr(problem, "residual", None)),
        }
        return Filter(problem.weight.shape[1], problem.dilation, problem.span, problem.activation, **gates)
    (dilation,), (offset,) = problem.dilation, problem.offset
    if isinstance(problem, WeightGrad):
        return Filter(problem.grad_weight.shape[2], dilation, offset)
    filter = Filter(problem.weight.shape[2], dilation, offset, problem.activation)
    if isinstance(problem, Conv) and problem.transposed:
        return Filter(filter.taps, dilation, filter.span - offset, filter.activation, flipped=True)
    return filter


def plan(problem: Served, scale: float = 1.0) -> Schedule:
    """`scale` is the work of one program of the bulk, relative to the default."""
    schedule = Schedule(problem)
    if isinstance(problem, CausalUpdate):
        _update(schedule, problem, scale)
    elif isinstance(problem, Causal):
        _causal(schedule, problem, scale)
    elif not isinstance(problem, CausalBackward):
        _bulk(schedule, problem, scale)
    elif too_long(filter_of(problem)):
        _long_causal_backward(schedule, problem)
    else:
        _short_causal_backward(schedule, problem, scale)
    return schedule


def _causal(schedule: Schedule, problem: Causal, scale: float) -> None:
    has_seams = problem.initial_state or problem.final_state or problem.cu_seqlens
    if problem.gated and has_seams and not problem.seq_idx:
        return _update(schedule, problem, scale)
    places = _Places(schedule, problem)
    if short := not too_long(places.filter):
        if problem.seq_idx:
            places.mark(dead_heads=False)
        _bulk(schedule, problem, scale)
    else:
        places.outputs(False, problem.activation, final_state=None)
    if short and (problem.initial_state or problem.cu_seqlens):
        places.outputs(True, problem.activation)
    elif problem.final_state:
        places.outputs(True, None, output=None)


def _short_causal_backward(schedule: Schedule, problem: CausalBackward, scale: float) -> None:
    places, has_heads = _Places(schedule, problem), problem.initial_state is not None
    if has_heads or problem.cu_seqlens or problem.seq_idx:
        places.mark(dead_heads=has_heads)
    parts = _bulk(schedule, problem, scale, more_parts=has_heads * places.sequences)
    if has_heads or problem.grad_final_state:
        places.seam_gradients(first_part=parts)


def _long_causal_backward(schedule: Schedule, problem: CausalBackward) -> None:
    places, grad = _Places(schedule, problem), "grad_output"
    if problem.activation or problem.post_gate or problem.grad_residual:
        # Recomputing it for every tap would take the square of the width, so it goes through memory.
        grad = "grad_preactivation"
        schedule.allocate(grad, problem.grad_input._replace(dtype=torch.float32))
        places.outputs(False, problem.activation, output=grad)
    parts = places.parts(ends=False)
    heads = places.parts(ends=True) if problem.initial_state else 0
    schedule.partial_sums("weight_parts", "grad_weight", parts + heads)
    places.gradients(False, 0, grad)
    if problem.initial_state:
        places.gradients(True, parts, grad)


def _filter_strides(schedule: Schedule) -> FilterStrides:
    weight, bias = schedule.specs.get("weight"), schedule.specs.get("bias")
    channel, *_, tap = weight.strides if weight else (0, 0)
    return FilterStrides(channel, tap, bias.strides[0] if bias else 0)


def _tiled(schedule: Schedule, problem: Served, scale: float, in_stretches: bool = False) -> tiling.Bulk:
    """The bulk follows the layout of its result. Copies stand in for the tensors that lie across it."""
    specs, gradients = schedule.specs, "grad_output" in schedule.specs
    second, result = ("grad_output", "grad_input") if gradients else ("residual", "output")
    anchor = specs.get(result, problem.input)
    inner = 1 if anchor.shape[1] > 1 and anchor.strides[1] == 1 else 2
    for name in ("input", second, "pre_gate", "post_gate", "grad_pre_gate", "grad_post_gate"):
        if (spec := specs.get(name)) and spec.squeezed.strides[inner] > 1:
            schedule.copy(name, layout.dense(spec.shape, spec.dtype, channels_last=inner == 1))

    names = ("input", second, "marks", result if result in specs else "input", "pre_gate", "post_gate")
    task = tiling.Task(filter_of(problem), gradients, Lines(*map(specs.get, names)), in_stretches)
    return (tiling.along_channels if inner == 1 else tiling.along_tokens)(task, scale)


def _bulk(schedule: Schedule, problem: Served, scale: float, more_parts: int = 0) -> int:
    """Returns how many partial sums it fills. `more_parts` are left for later launches."""
    tiled, gradients = _tiled(schedule, problem, scale), "grad_output" in schedule.specs
    arguments = {
        "sizes": tiled.sizes,
        "lines": tiled.lines,
        "filter_strides": _filter_strides(schedule),
        "slope": float(getattr(problem, "negative_slope", DEFAULT_SLOPE)),
        "GRADIENTS": gradients,
        "FILTER": filter_of(problem),
        "TILE": tiled.tile,
    }
    parts = math.prod(tiled.grid[1:])
    schedule.partial_sums("weight_parts", "grad_weight", parts + more_parts)
    # Given no limit, ptxas spills from the channels-last gradients to fit in another program.
    options = {"maxnreg": 255} if gradients and not tiled.tile.along_tokens else {}
    launch = KernelLaunch(tiled.kernel, tiled.grid, arguments, tiled.warps, num_stages=1, **options)
    second, result = ("grad_output", "grad_input") if gradients else ("residual", "output")
    schedule.add(launch, second=second, result=result)
    return parts


def _strides(spec: Spec | None) -> Scalars:
    return tuple(fixed(1) if n == 1 else varying(n) for n in spec.squeezed.strides) if spec else (fixed(0),)


class _Places:
    """Adds the launches that go place by place. With `ends`, each sequence has `span` places."""

    def __init__(self, schedule: Schedule, problem: Causal | CausalBackward) -> None:
        self.schedule, self.problem, self.filter = schedule, problem, filter_of(problem)
        self.rows, self.channels, self.length = problem.input.shape
        self.sequences = problem.cu_seqlens.shape[0] - 1 if problem.cu_seqlens else self.rows
        self.index = index_type(largest_index(problem), problem.span * self.sequences)

    def _tiles(self, ends: bool) -> tuple[PlaceTile, int]:
        """A tile, and the blocks into which it cuts the places."""
        if ends:  # few places, so spread them over many programs
            return PlaceTile(8, 32, self.index), cdiv(self.sequences * self.filter.span, 8)
        places, channels = (32, 16) if layout.is_channels_last(self.problem.input) else (128, 4)
        return PlaceTile(places, channels, self.index), cdiv(self.rows * self.length, places)

    def parts(self, ends: bool) -> int:
        """A part has a sum for each tap, so it takes as many places, lest the sums outgrow the tensors."""
        tile, blocks = self._tiles(ends)
        return cdiv(blocks, cdiv(self.filter.taps, tile.places))

    def _add(
        self, kernel: Any, tile: PlaceTile, parts: int, first_part: int, names: Any, **arguments: Any
    ) -> None:
        specs, filter, offsets = self.schedule.specs, self.filter, self.problem.cu_seqlens
        sizes = (self.rows, self.channels, self.length, self.sequences, offsets.strides[0] if offsets else 0)
        extents = sequences.Extents(*sizes, filter.taps, filter.dilation, filter.span, first_part, parts)
        # Only its own tensors' strides, or the kernel would be compiled again for those of others.
        own = {name: specs.get(names.get(name, name)) for name in kernel.arg_names}
        strides = PlaceStrides(*(_strides(own.get(name)) for name in PlaceStrides._fields))
        arguments |= {"extents": encode(extents), "strides": strides, "TILE": tile}
        if "weight" in own:  # all but the marks, which the channels share
            arguments["filter_strides"] = _filter_strides(self.schedule)
            parts *= cdiv(self.channels, tile.channels)
        self.schedule.add(KernelLaunch(kernel, (parts,), arguments, num_stages=1), **names)

    def mark(self, dead_heads: bool) -> None:
        # As wide as a token, so that a vector of each covers the same tokens.
        dtype = torch.int16 if self.problem.input.dtype.itemsize == 2 else torch.int32
        self.schedule.allocate("marks", Spec(self.problem.input.shape, (self.length, 0, 1), dtype))
        tile, taps = (
            PlaceTile(256, 1, self.index),
            Filter(self.filter.taps, self.filter.dilation, self.filter.span),
        )
        blocks = cdiv(self.rows * self.length, tile.places)
        self._add(sequences.mark_tokens, tile, blocks, 0, {}, FILTER=taps, DEAD_HEADS=dead_heads)

    def outputs(self, ends: bool, activation: str | None, **names: str | None) -> None:
        tile, blocks = self._tiles(ends)
        if ends and self.problem.cu_seqlens:  # enough programs to clear the tokens past its end
            to_fill_card = cdiv(2 * MULTIPROCESSORS * tile.channels, self.channels)
            blocks = max(blocks, min(cdiv(self.length, by_place.CLEARED.value), to_fill_card))
        self._add(by_place.causal_by_place, tile, blocks, 0, names, ENDS=ends, ACTIVATION=activation)

    def gradients(self, ends: bool, first_part: int, grad: str) -> None:
        (tile, blocks), parts, names = self._tiles(ends), self.parts(ends), {"grad_output": grad}
        kernel = by_place.causal_gradients_by_place
        self._add(kernel, tile, parts, first_part, names, rounds=cdiv(blocks, parts), ENDS=ends)

    def seam_gradients(self, first_part: int) -> None:
        tile = PlaceTile(1, 128, self.index)
        self._add(seams.causal_seam_gradients, tile, self.sequences, first_part, {}, FILTER=self.filter)


def _update(schedule: Schedule, problem: Causal | CausalUpdate, scale: float) -> None:
    """A forward's initial state is a pool that is only read, with a row for each sequence."""
    (batch, channels, tokens), offsets, filter = problem.input.shape, problem.cu_seqlens, filter_of(problem)
    specs, state = schedule.specs, "state" if isinstance(problem, CausalUpdate) else "initial_state"
    count = offsets.shape[0] - 1 if offsets else batch
    rows, _, size = specs[state].shape if state in specs else (count, channels, filter.span)

    splits = offsets is not None or tokens > max(_FEW_TOKENS, filter.span)
    fits = splits and not too_long(filter) and "parents" not in specs
    bulk = _tiled(schedule, problem, scale, in_stretches=True) if fits else None
    # A step is bound by latency, so a thread has a single channel and the programs are many.
    warps = bulk.warps if bulk else 4
    block, at_once = min(32 * warps, next_power_of_2(channels)), 1 if tokens == 1 and not splits else 4
    heads = (count + (offsets is not None)) * cdiv(channels, block)
    width, stretch = (bulk.channels, bulk.tokens) if bulk else (block, _FEW_TOKENS)
    slots = count + tokens // stretch + 1 if offsets else batch * cdiv(tokens, stretch) * splits
    split = update.UpdateSplit(
        count, tokens, offsets.strides[0] if offsets else 0, filter.span, heads, stretch
    )
    index = index_type(max(slots, 1) * stretch, filter.span, offsets.extent if offsets else 0)

    def steps(name: str) -> update.Steps:
        spec = specs.get(state if name == "state" else name)
        return update.Steps(*spec.strides) if spec else constant(update.Steps())

    columns = at_once if "cache_seqlens" in specs else 4
    arguments = {
        "rows": rows,
        "tokens": tokens,
        "channels": channels,
        "size": size,
        "dilation": problem.dilation,
        "strides": update.UpdateTensors(*map(steps, update.UpdateTensors._fields)),
        "filter_strides": _filter_strides(schedule),
        "split": encode(split) if splits else None,
        "bulk_sizes": bulk.sizes if bulk else None,
        "lines": bulk.lines if bulk else None,
        "TAPS": filter.taps,
        "ACTIVATION": problem.activation,
        "TILE": update.UpdateTile(block, at_once, columns, width, index, in_place=state == "state"),
        "FILTER": filter if bulk else None,
        "BULK": bulk.tile if bulk else None,
    }
    grid = (heads + slots * cdiv(channels, width),)
    schedule.add(KernelLaunch(update.causal_update, grid, arguments, warps, num_stages=1), state=state)
