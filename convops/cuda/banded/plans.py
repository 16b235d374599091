"""Launch plans for the two banded kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from triton import cdiv

from convops.core import layout
from convops.core.problem import Conv, Spec, WeightGrad
from convops.cuda.banded.convolve import Band, banded_convolve, shift_filter
from convops.cuda.banded.geometry import Geometry, padded
from convops.cuda.banded.weight_grad import Shape, Shares, banded_weight_grad
from convops.cuda.launch import KernelLaunch
from convops.cuda.limits import MULTIPROCESSORS, VECTOR
from convops.cuda.scalars import constant, encode
from convops.cuda.schedule import Schedule


def tilings(problem: Conv | WeightGrad) -> tuple[ConvTiling | GradTiling, ...]:
    """The default, then the others worth timing."""
    return _conv_tilings(problem) if isinstance(problem, Conv) else _grad_tilings(problem)


def plan(problem: Conv | WeightGrad, tiling: Any) -> Schedule:
    schedule, geometry = Schedule(problem), Geometry(problem, tiling.patch, tiling.patches)
    for name in ("input", "residual", "output", "grad_output"):
        if (spec := schedule.specs.get(name)) and spec in geometry.staged:
            schedule.copy(name, padded(spec))
    if isinstance(problem, Conv):
        _convolve(schedule, problem, geometry, tiling)
    else:
        _correlate(schedule, problem, geometry, tiling)
    return schedule


class ConvTiling(NamedTuple):
    patch: tuple[int, int]
    patches: int  # to a program
    depth: int  # positions of the window to a step
    warps: int
    stages: int


def _conv_tilings(problem: Conv) -> tuple[ConvTiling, ...]:
    tiling = ConvTiling
    if problem.rank == 2:
        # The squarer a patch, the smaller its window, and so the fewer of the band's zeros are multiplied.
        return tiling((8, 16), 128, 64, 8, 3), tiling((8, 16), 64, 64, 4, 3), tiling((4, 16), 128, 32, 4, 4)
    taps, offset = problem.weight.shape[-1], problem.offset[0]
    lead = (offset - taps + 1 if problem.transposed else -offset) % VECTOR
    in_phase = (problem.input.shape[-1] - problem.output.shape[-1]) % VECTOR == 0
    # One or two steps cover these windows, which leaves nothing to pipeline.
    if in_phase and lead + taps <= 33:
        return tiling((1, 32), 128, 64, 4, 1), tiling((1, 32), 64, 64, 4, 1), tiling((1, 64), 64, 32, 4, 3)
    if taps <= 48:
        return tiling((1, 64), 128, 64, 4, 1), tiling((1, 32), 128, 32, 4, 3), tiling((1, 64), 64, 32, 4, 3)
    return tiling((1, 64), 128, 64, 4, 3), tiling((1, 128), 128, 64, 8, 3), tiling((1, 64), 64, 64, 4, 3)


def _weight_as_filter(problem: Conv) -> tuple[Band, int]:
    """The weight, reversed for the adjoint, and its column stride."""
    shape, strides, dtype = problem.weight.squeezed
    last = Spec(shape[2:], strides[2:], dtype).extent - 1
    first, sign = (last, -1) if problem.transposed else (0, 1)
    return Band(first, strides[0], 0, sign * strides[-2], shape[-1]), sign * strides[-1]


def _table(geometry: Geometry, tiling: ConvTiling) -> Band | None:
    """Shifted copies of the filter, if they speed up a loop and add under a tenth to the output."""
    copies, window = geometry.vector, geometry.window
    width = cdiv(window.tap_columns + -window.column_shift % copies + copies - 1, copies)
    vectors = copies * window.tap_rows * width
    loops = window.rows * window.vectors * copies > tiling.depth and tiling.stages > 1
    small = 10 * vectors * copies * geometry.problem.groups <= geometry.target.numel
    if geometry.ragged or not loops or not small:  # a ragged row's shift differs from channel to channel
        return None
    return Band(0, vectors, window.tap_rows * width, width, width)


def _convolve(schedule: Schedule, problem: Conv, geometry: Geometry, tiling: ConvTiling) -> None:
    channels, copies = problem.groups, geometry.vector
    filter, step = _weight_as_filter(problem)
    shifted = _table(geometry, tiling)
    arguments = {
        **geometry.arguments(),
        "residual_plane": problem.residual and encode(geometry.plane(problem.residual)),
        "filter": encode(shifted or filter),
        "bias_stride": problem.bias.strides[0] if problem.bias else 0,
        "slope": float(problem.negative_slope),
        "STEP": None if shifted else step,
        "STACKS": tiling.patches // geometry.stack,
        "DEPTH": tiling.depth,
        "ACTIVATION": problem.activation,
    }
    if shifted:
        sizes = {"filter": encode(filter), "shifted": encode(shifted), "window": arguments["window"]}
        table = layout.dense((channels, shifted.channel_stride, copies), problem.weight.dtype)
        schedule.allocate("table", table)
        schedule.add(KernelLaunch(shift_filter, (channels,), {**sizes, "STEP": step, "COPIES": copies}))
    grid = (channels * geometry.tiles,)
    launch = KernelLaunch(banded_convolve, grid, arguments, tiling.warps, tiling.stages)
    schedule.add(launch, source="input", weight="table" if shifted else "weight", target="output")


class GradTiling(NamedTuple):
    patch: tuple[int, int]
    chunk: tuple[int, int]  # of the window
    taps: tuple[int, int]  # to a program
    patches: int  # to a step
    warps: int
    stages: int


def _grad_tilings(problem: WeightGrad) -> tuple[GradTiling, ...]:
    tiling = GradTiling
    if problem.rank == 2:
        # A small plane gives a chunk too few steps to fill a pipeline.
        stages = 1 if math.prod(problem.grad_output.shape[2:]) <= 256 else 3
        return tiling((8, 16), (8, 16), (32, 32), 64, 8, stages), tiling((4, 16), (4, 16), (32, 32), 64, 4, 3)
    if problem.grad_weight.shape[-1] <= 32:
        return tiling((1, 32), (1, 64), (1, 32), 64, 4, 3), tiling((1, 32), (1, 64), (1, 32), 128, 4, 2)
    return tiling((1, 64), (1, 64), (1, 128), 64, 4, 3), tiling((1, 64), (1, 64), (1, 64), 64, 4, 3)


def _shares(geometry: Geometry, tiling: GradTiling, owners: int) -> tuple[int, int]:
    """The programs to a block of taps, by chunk and by patch: enough to fill the card, if the sums allow."""
    window, weights = geometry.window, geometry.problem.xwy[1].numel
    # A partial sum is 4 bytes written and 4 read. Together they stay under 5% of the 16-bit operands.
    affordable = (geometry.source.numel + geometry.target.numel) * 2 // (20 * 8 * weights)
    parts = max(min(cdiv(4 * MULTIPROCESSORS, owners), affordable), 1)
    rows = min(window.rows, tiling.taps[0] + tiling.patch[0] - 1)
    columns = min(window.vectors * geometry.vector, tiling.taps[1] + tiling.patch[1] - 1)
    chunks = cdiv(rows, tiling.chunk[0]) * cdiv(columns, tiling.chunk[1])
    by_chunk = max((n for n in range(1, min(parts, chunks) + 1) if chunks % n == 0), default=1)
    # Fewer than four steps would not pay for folding the diagonals.
    return by_chunk, max(min(parts // by_chunk, geometry.tiles // 4), 1)


def _correlate(schedule: Schedule, problem: WeightGrad, geometry: Geometry, tiling: GradTiling) -> None:
    (rows, columns), (block_rows, block_columns) = geometry.taps, tiling.taps
    owners = problem.groups * cdiv(rows, block_rows) * cdiv(columns, block_columns)
    # This depends on the weight alone, so that no length or batch size compiles for another result dtype.
    shared = owners < 2 * MULTIPROCESSORS
    by_chunk, by_patch = _shares(geometry, tiling, owners) if shared else (1, 1)
    parts = by_chunk * by_patch
    arguments = {
        **geometry.arguments(),
        "shares": encode(Shares(by_chunk, by_patch)),
        "TAPS": constant(Shape(*tiling.taps)),
        "CHUNK": constant(Shape(*tiling.chunk)),
        "STACKS": tiling.patches // geometry.stack,
    }
    if shared:
        schedule.partial_sums("partials", "grad_weight", parts)
    launch = KernelLaunch(banded_weight_grad, (owners * parts,), arguments, tiling.warps, tiling.stages)
    schedule.add(launch, source="input", target="grad_output", result="partials" if shared else "grad_weight")
