"""Choosing the kernel, the tile and the grid for a short filter, from the way its tensors lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from convops.core.family import Launch
from convops.core.problem import Spec
from convops.cuda.depthwise1d import channels_first, channels_last
from convops.cuda.depthwise1d.relayout import Relayout
from convops.cuda.depthwise1d.taps import Filter
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.limits import MULTIPROCESSORS, VECTOR_BYTES, is_wide
from convops.cuda.reduction import plan_sum
from convops.cuda.scalars import disguised

# The window, the filter and its gradient stay in registers, and their loops are unrolled.
MAX_TAPS, MAX_SPAN = 8, 9

# The work of one program, relative to the default, in the tilings that measured selection also times.
OTHER_SCALES = (0.5, 2.0, 4.0)

_MAX_GRID = 65535  # of the second and third axes


def too_long(filter: Filter) -> str | None:
    if filter.taps > MAX_TAPS or filter.span > MAX_SPAN:
        return f"holds up to {MAX_TAPS} taps over a span of {MAX_SPAN}, not {filter.taps} over {filter.span}"
    return None


class Task(NamedTuple):
    """A filter or its gradients. Activations are (batch, channels, length)."""

    filter: Filter
    slope: float
    gradients: bool
    input: Spec
    weight: Spec | None  # (channels, ..., taps)
    bias: Spec | None
    second: Spec | None  # the residual, or grad_output
    marks: Spec | None  # as large as the output, with a channel stride of 0
    result: Spec | None  # the output, or grad_input

    @property
    def anchor(self) -> Spec:
        """The tensor whose layout and alignment the kernel follows."""
        return self.result or self.input

    @property
    def lines(self) -> tuple[Spec | None, ...]:
        """In the order of the kernels' `strides`."""
        return self.input, self.second, self.marks, self.anchor

    @property
    def lengths(self) -> tuple[int, int]:
        """Of the filter's input and output."""
        return self.input.shape[2], (self.second or self.anchor).shape[2]

    @property
    def positions(self) -> int:
        """How far along a row the kernel goes. The gradient of the bias takes every output."""
        return max(self.lengths) if self.gradients else self.lengths[1]

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.input.dtype.itemsize


class Tiling(NamedTuple):
    kernels: tuple[Any, Any]  # for the filter, and for its gradients
    grid: tuple[int, ...]  # along the channels first; the other axes number the partial sums
    sizes: tuple[int, ...]
    tile: Any
    warps: int


def _outer_strides(spec: Spec | None, inner: int) -> tuple[int, int]:
    if spec is None:
        return 0, 0
    batch, other = (spec.strides[dim] if spec.shape[dim] > 1 else 0 for dim in (0, 3 - inner))
    return batch, other


def _repeats(spec: Spec | None, inner: int) -> bool:
    return spec is not None and spec.strides[inner] == 0 and spec.shape[inner] > 1


def _index(task: Task) -> tl.dtype:
    """The type of a coordinate. Offsets are always 64-bit: a thread computes few of them."""
    batch, channels, _ = task.input.shape
    return tl.int64 if is_wide(channels, batch * max(task.lengths) + abs(task.filter.offset)) else tl.int32


def _channels_per_thread(task: Task, vector: int, depth: int) -> int:
    taps, span = task.filter.taps, task.filter.span
    registers = taps + 1 + span + depth
    if task.gradients:
        registers += taps + 1 + (span if task.filter.activation else 0)
    most = 2 ** int(math.log2(168 // registers))  # of 255, which leaves enough for addresses and temporaries
    return min(max(vector, 2), most)


def _tile_channels_last(task: Task, scale: float) -> Tiling:
    (batch, channels, _), warps = task.input.shape, 4
    repeated = tuple(_repeats(spec, 1) for spec in task.lines)
    strides = [s for spec in task.lines if not _repeats(spec, 1) for s in _outer_strides(spec, 1)]
    vector = math.gcd(task.vector, channels, *strides)
    # Each token in flight takes registers and a predicate. Under a span, the window would be copied.
    depth = max(4 if task.second or task.marks else 8, task.filter.span)
    per_thread = _channels_per_thread(task, vector, depth)
    width = min(32 * per_thread, next_power_of_2(channels))
    while width > 8 * per_thread and -channels % width > channels // 8:
        width //= 2
    tile = channels_last.Tile(warps * 32 * per_thread // width, width, depth, vector, repeated, _index(task))

    # A thread's tokens pay for its filter, its halo and its partial sums, as long as the card is full.
    blocks = cdiv(channels, width)
    plenty = batch * task.positions * blocks // (tile.segments * 2 * MULTIPROCESSORS)
    work = max(depth, int(scale * min(max(64, 12 * (task.filter.taps + 1)), plenty)) // depth * depth)
    chunk = cdiv(task.positions, cdiv(task.positions, work) * depth) * depth
    per_row = cdiv(task.positions, chunk)
    groups = min(cdiv(batch * per_row, tile.segments * (work // chunk)), _MAX_GRID)
    kernels = (channels_last.filter_channels_last, channels_last.gradients_channels_last)
    return Tiling(
        kernels, (blocks, groups), (channels, *task.lengths, batch * per_row, per_row, chunk), tile, warps
    )


def _access(spec: Spec | None, task: Task) -> str:
    if _repeats(spec, 2):
        return channels_first.REPEATED.value
    steps = zip(_outer_strides(spec, 2), _outer_strides(task.anchor, 2), strict=True)
    shifted = spec is not None and any((own - followed) % task.vector for own, followed in steps)
    return (channels_first.SHIFTED if shifted else channels_first.IN_PHASE).value


def _body(task: Task, access: tuple[str, ...]) -> tuple[int, int]:
    """The stretch of a row in which a run may lie, so that every vector loaded for it is inside its row."""
    offset, span, run = task.filter.offset, task.filter.span, task.vector
    # How far each tensor's window starts after the start of the run, and ends after its end.
    if task.gradients:
        lead = span if task.filter.activation else 0
        windows = [(-lead, lead), (offset - span, offset), (offset - span, offset), (0, 0)]
    else:
        windows = [(-offset, span - offset), (0, 0), (0, 0), (0, 0)]
    low, high = 0, task.positions
    for spec, how, (first, last) in zip(task.lines, access, windows, strict=True):
        if spec is not None:
            if how == channels_first.SHIFTED.value:
                first, last = first - run + 1, last + run - 1
            else:
                first, last = first // run * run, cdiv(last, run) * run
            low, high = max(low, -first), min(high, spec.shape[2] - last)
    return low, high


def _tile_channels_first(task: Task, scale: float) -> Tiling:
    (batch, channels, _), run = task.input.shape, task.vector
    access = tuple(_access(spec, task) for spec in task.lines)
    strides = [s for spec in task.lines if not _repeats(spec, 2) for s in _outer_strides(spec, 2)]
    whole = not any(n % run for n in (*task.lengths, *_outer_strides(task.anchor, 2), *strides))
    low, high = (0, task.positions) if whole else _body(task, access)
    most = max(high - low, 0) // run
    fewest = most if whole else max(high - low - run + 1, 0) // run
    stacked = 8 if task.second or task.marks else 16  # one operand alone needs more rows in flight
    # Two runs for each thread of a warp, or one on AMD: in one row, unless that leaves a sixth of them idle.
    one_row, several = 64 * channels * cdiv(most, 64), 8 * stacked * cdiv(channels, stacked) * cdiv(most, 8)
    rows, runs = (1, 64) if most >= 64 and 5 * one_row <= 6 * several else (stacked, 8)
    edge = 0 if whole else runs if task.gradients else min(runs, 32)
    tile = channels_first.Tile(rows, runs, run, edge, access, _index(task))

    # Eight steps pay for a program's filter and its partial sums, as long as every scheduler has four warps.
    blocks, steps = cdiv(channels, rows), max(cdiv(most, runs), 1)
    work = max(1, int(scale * min(8, batch * blocks * steps // (16 * MULTIPROCESSORS))))
    share = cdiv(steps, min(cdiv(steps, work), _MAX_GRID)) * runs
    grid = (blocks, cdiv(steps * runs, share), min(cdiv(batch, max(1, work // steps)), _MAX_GRID))
    sizes = (batch, channels, *task.lengths, low, high, most, share, task.positions - fewest * run)
    kernels = (channels_first.filter_channels_first, channels_first.gradients_channels_first)
    return Tiling(kernels, grid, sizes, tile, 1)


def inner_dimension(spec: Spec) -> int:
    """The dimension along which the kernels vectorise a tensor that they follow."""
    return 1 if spec.shape[1] > 1 and spec.strides[1] == 1 else 2


class Plan:
    """Call it with the task's tensors in their order, and for gradients the two partial sums."""

    def __init__(self, task: Task, scale: float = 1.0) -> None:
        inner = inner_dimension(task.anchor)
        self._input, self._second = Relayout(task.input, inner), Relayout(task.second, inner)
        assert self._input.spec is not None
        task = task._replace(input=self._input.spec, second=self._second.spec)
        tiling = (_tile_channels_last if inner == 1 else _tile_channels_first)(task, scale)
        weight_strides = (task.weight.strides[0], task.weight.strides[-1]) if task.weight else (0, 0)
        arguments = {
            "sizes": disguised(*tiling.sizes),
            "strides": tuple(disguised(*_outer_strides(spec, inner)) for spec in task.lines),
            "filter_strides": (*weight_strides, task.bias.strides[0] if task.bias else 0),
            "slope": float(task.slope),
            "FILTER": task.filter,
            "TILE": tiling.tile,
        }
        # Given no limit, ptxas spills from the channels-last gradients to fit in another program.
        options = {"num_stages": 1} | ({"maxnreg": 255} if inner == 1 and task.gradients else {})
        self.parts = math.prod(tiling.grid[1:])
        self.kernel = KernelLaunch(
            tiling.kernels[task.gradients], tiling.grid, arguments, tiling.warps, **options
        )

    def __call__(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        second: Tensor | None,
        *rest: Tensor | None,
    ) -> None:
        self.kernel(self._input(input), weight, bias, self._second(second), *rest)


def plan_sums(parts: int, grad_weight: Spec | None, grad_bias: Spec | None, device: torch.device) -> Launch:
    """`launch(fill, grad_weight, grad_bias)` adds up what `fill(weight_parts, bias_parts)` writes."""
    specs = (grad_weight, grad_bias)
    sums = [plan_sum(parts, spec) if spec else None for spec in specs]

    def launch(fill: Callable[..., None], *results: Tensor | None) -> None:
        partials = [scratch((parts, *spec.shape), torch.float32, device) if spec else None for spec in specs]
        fill(*partials)
        for add, partial, result in zip(sums, partials, results, strict=True):
            if add is not None:
                add(partial, result)

    return launch
