"""Choosing the tile and the grid for the bulk of a short filter, from the way its tensors lie."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton.language as tl
from triton import cdiv, next_power_of_2

from convops.core.problem import Spec
from convops.cuda.limits import MULTIPROCESSORS, VECTOR_BYTES
from convops.cuda.scalars import Scalars, encode, index_type, varying
from convops.cuda.short import channels_first, channels_last
from convops.cuda.short.taps import IN_PHASE, REPEATED, SHIFTED, Filter, Line, Lines

_MAX_GRID = 65535  # of the second and third axes


class Task(NamedTuple):
    """A filter or its gradients."""

    filter: Filter
    gradients: bool
    specs: Lines  # the kernel follows the layout and alignment of `result`, which is the input if it has none
    in_stretches: bool = False  # whether programs take `sequences.Stretch`es, which start and end anywhere

    @property
    def lengths(self) -> tuple[int, int]:
        """Of the filter's input and output."""
        return self.specs.input.shape[2], (self.specs.second or self.specs.result).shape[2]

    @property
    def positions(self) -> int:
        """How far along a row the kernel goes. The gradient of the bias takes every output."""
        return max(self.lengths) if self.gradients else self.lengths[1]

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.specs.input.dtype.itemsize

    @property
    def has_one_operand(self) -> bool:
        return not (self.specs.second or self.specs.marks or self.specs.pre_gate or self.specs.post_gate)

    @property
    def index(self) -> tl.dtype:
        """The type of a coordinate. Offsets are always 64-bit: a thread computes few of them."""
        batch, channels, _ = self.specs.input.shape
        return index_type(channels, batch * max(self.lengths) + abs(self.filter.offset))


class Bulk(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]  # along the channels first; the other axes number the partial sums
    sizes: Scalars
    lines: Lines
    tile: Any
    warps: int
    channels: int  # of one program
    tokens: int  # likewise, in one row


def _outer_strides(spec: Spec | None, inner: int) -> tuple[int, int]:
    return (spec.squeezed.strides[0], spec.squeezed.strides[3 - inner]) if spec else (0, 0)


def _repeats(spec: Spec | None, inner: int) -> bool:
    return spec is not None and spec.strides[inner] == 0 and spec.shape[inner] > 1


def _common_factor(task: Task, inner: int, *sizes: int) -> int:
    """Of a vector, some sizes, and the outer strides of every tensor that is loaded in vectors."""
    strides = [s for spec in task.specs if not _repeats(spec, inner) for s in _outer_strides(spec, inner)]
    return math.gcd(task.vector, *sizes, *strides)


def _channels_per_thread(task: Task, vector: int, depth: int) -> int:
    taps, span = task.filter.taps, task.filter.span
    registers = taps + 1 + span + depth
    if task.gradients:
        registers += taps + 1 + task.filter.lead * (3 if task.specs.pre_gate else 1)
    most = 2 ** int(math.log2(168 // registers))  # of 255, which leaves enough for addresses and temporaries
    return min(max(vector, 2), most)


def along_channels(task: Task, scale: float) -> Bulk:
    (batch, channels, _), warps = task.specs.input.shape, 4
    vector = _common_factor(task, 1, channels)

    def line(spec: Spec | None) -> Line:
        multiple, access = (1, REPEATED) if _repeats(spec, 1) else (vector, IN_PHASE)
        return Line(encode(_outer_strides(spec, 1), multiple), access)

    # Each token in flight takes registers and a predicate. Under a span, the window would be copied.
    many = task.gradients and (task.specs.pre_gate or task.specs.post_gate)
    depth = max(8 if task.has_one_operand else 2 if many else 4, task.filter.span)
    per_thread = _channels_per_thread(task, vector, depth)
    width = min(32 * per_thread, next_power_of_2(channels))
    while width > 8 * per_thread and -channels % width > channels // 8:
        width //= 2
    tile = channels_last.SegmentTile(warps * 32 * per_thread // width, width, depth, task.index)

    # A thread's tokens pay for its filter, its halo and its partial sums, as long as the card is full.
    blocks = cdiv(channels, width)
    plenty = batch * task.positions * blocks // (tile.segments * 2 * MULTIPROCESSORS)
    work = max(depth, int(scale * min(max(64, 12 * (task.filter.taps + 1)), plenty)) // depth * depth)
    chunk = cdiv(task.positions, cdiv(task.positions, work) * depth) * depth
    per_row = cdiv(task.positions, chunk)
    groups = min(cdiv(batch * per_row, tile.segments * (work // chunk)), _MAX_GRID)
    sizes = channels_last.SegmentSizes(channels, *task.lengths, batch * per_row, per_row, chunk)
    scalars, lines = (varying(channels, vector), *encode(sizes[1:])), Lines(*map(line, task.specs))
    kernel = channels_last.short_channels_last
    return Bulk(kernel, (blocks, groups), scalars, lines, tile, warps, width, tile.segments * chunk)


def _row(spec: Spec | None, task: Task) -> Line:
    steps = zip(_outer_strides(spec, 2), _outer_strides(task.specs.result, 2), strict=True)
    shifted = spec is not None and any((own - followed) % task.vector for own, followed in steps)
    access = REPEATED if _repeats(spec, 2) else SHIFTED if shifted else IN_PHASE
    return Line(encode(_outer_strides(spec, 2)), access)


def _body(task: Task, lines: Lines) -> tuple[int, int]:
    """The stretch of a row in which a run may lie, so that every vector loaded for it is inside its row."""
    offset, span, lead, run = task.filter.offset, task.filter.span, task.filter.lead, task.vector
    # How far each tensor's window starts after the start of the run, and ends after its end.
    if task.gradients:
        inputs, outputs = (-lead, lead), (offset - span, offset)
    else:
        inputs, outputs = (-offset, span - offset), (0, 0)
    windows = Lines(inputs, outputs, outputs, (0, 0), inputs, outputs)
    low, high = 0, task.positions
    for spec, line, (first, last) in zip(task.specs, lines, windows, strict=True):
        if spec is not None:
            if line.access is SHIFTED:
                first, last = first - run + 1, last + run - 1
            else:
                first, last = first // run * run, cdiv(last, run) * run
            low, high = max(low, -first), min(high, spec.shape[2] - last)
    return low, high


def along_tokens(task: Task, scale: float) -> Bulk:
    (batch, channels, _), run = task.specs.input.shape, task.vector
    lines = Lines(*(_row(spec, task) for spec in task.specs))
    whole = _common_factor(task, 2, *task.lengths, *_outer_strides(task.specs.result, 2)) == run
    whole &= not task.in_stretches
    low, high = (0, task.positions) if whole else _body(task, lines)
    most = max(high - low, 0) // run
    fewest = most if whole else max(high - low - run + 1, 0) // run
    stacked = 16 if task.has_one_operand else 8  # one operand alone needs more rows in flight
    # Two runs for each thread of a warp, or one on AMD: in one row, unless that leaves a sixth of them idle.
    one_row, several = 64 * channels * cdiv(most, 64), 8 * stacked * cdiv(channels, stacked) * cdiv(most, 8)
    long = most >= 64 and 5 * one_row <= 6 * several and not task.in_stretches
    rows, runs = (1, 64) if long else (stacked, 8)
    edge = 0 if whole else runs if task.gradients else min(runs, 32)
    tile = channels_first.RunTile(rows, runs, run, edge, task.index)

    # Eight steps pay for a program's filter and its partial sums, as long as every scheduler has four warps.
    blocks, steps = cdiv(channels, rows), max(cdiv(most, runs), 1)
    work = max(1, int(scale * min(8, batch * blocks * steps // (16 * MULTIPROCESSORS))))
    share = cdiv(steps, min(cdiv(steps, work), _MAX_GRID)) * runs
    grid = (blocks, cdiv(steps * runs, share), min(cdiv(batch, max(1, work // steps)), _MAX_GRID))
    edges = task.positions - fewest * run
    sizes = channels_first.RunSizes(batch, channels, *task.lengths, low, high, most, share, edges)
    return Bulk(channels_first.short_channels_first, grid, encode(sizes), lines, tile, 1, rows, share * run)
