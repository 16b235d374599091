"""Launch plans for `convolve`."""

from __future__ import annotations

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from convops.core.family import Launch
from convops.core.problem import Conv, Ints, Spec
from convops.cuda.gemm import tiling
from convops.cuda.gemm.convolve import ConvTensors, ConvTile, GemmAxis, Repair, convolve
from convops.cuda.indexing import Access
from convops.cuda.launch import KernelLaunch
from convops.cuda.limits import VECTOR, run_of
from convops.cuda.scalars import constant, encode
from convops.cuda.schedule import Schedule

_MOST_PHASES = 16  # in one tile
_ACCESSES = 1024  # to the input in a step, at most: the coordinates of each stay in registers


class Gemm(NamedTuple):
    """A problem as the kernel sees it, before a tile is chosen."""

    axes: tuple[GemmAxis, ...]
    offsets: Ints
    shifts: Ints
    fold: Ints
    phases: Ints  # those of each axis that get programs of their own
    rows: Ints
    grouping: tiling.Grouping
    input: tiling.Operand

    @property
    def channels(self) -> tiling.Channels:
        return self.grouping.channels

    def programs(self, tile: ConvTile) -> Ints:
        column_tiles = cdiv(self.channels.output, tile.channels)
        return cdiv(math.prod(self.rows), tile.rows), self.grouping.bundles, *self.phases, column_tiles

    @property
    def extents(self) -> Ints:
        """The taps and channels that the busiest phase sums over."""
        return *(cdiv(axis.taps, axis.period) for axis in self.axes), self.input.width

    @property
    def pads_weight(self) -> bool:
        uneven = (
            fold > 1 and axis.taps % axis.upsample for axis, fold in zip(self.axes, self.fold, strict=True)
        )
        return self.grouping.bundle > 1 or any(uneven)


def _axis(taps: int, stride: int, dilation: int, transposed: bool) -> GemmAxis:
    if not transposed:
        return GemmAxis(taps, stride, dilation, 1, 1, dilation)
    common = math.gcd(stride, dilation)
    return GemmAxis(taps, 1, -dilation, stride, stride // common, -dilation // common)


def _fold(axes: tuple[GemmAxis, ...], channels: int, output: Spec) -> Ints:
    """How many lanes each axis gets for its phases; 1 leaves them to separate programs.

    A few channels leave lanes empty, which phases fill for free. And a channels-first output wants the
    phases of its last axis together, or each store would scatter single elements.
    """
    fold = [1] * len(axes)
    for dim, axis in reversed(list(enumerate(axes))):
        lanes = next_power_of_2(axis.upsample)
        interleaves = dim == len(axes) - 1 and output.strides[-1] == 1 and axis.taps % axis.upsample == 0
        fits = axis.dilation == -1 and axis.taps >= axis.upsample and math.prod(fold) * lanes <= _MOST_PHASES
        if fits and (channels < VECTOR or interleaves):
            fold[dim] = lanes
    return tuple(fold)


def describe(problem: Conv, bundle_width: int = tiling.MMA_DEPTH) -> Gemm:
    output, grouping = problem.output, tiling.Grouping.of(problem, bundle_width)
    dims = zip(problem.weight.shape[2:], problem.stride, problem.dilation, strict=True)
    axes = tuple(_axis(*dim, problem.transposed) for dim in dims)
    fold = _fold(axes, grouping.channels.output, output)
    offsets, shifts, phases, rows = [], [], [], [output.shape[0]]
    for axis, lanes, offset, size in zip(axes, fold, problem.offset, output.shape[2:], strict=True):
        shift = offset % axis.upsample if lanes > 1 else 0
        offsets.append(shift - offset if problem.transposed else offset)
        shifts.append(shift)
        phases.append(1 if lanes > 1 else min(axis.upsample, size))
        rows.append(cdiv(size + shift, axis.upsample))
    operand = tiling.plan_operand(problem.input, grouping.channels.input, grouping.channels.output)
    return Gemm(axes, tuple(offsets), tuple(shifts), fold, tuple(phases), tuple(rows), grouping, operand)


def _box(extents: Ints, deepest: int) -> Ints:
    """The box that covers the taps and channels at the least cost, without breaking up runs of channels."""
    depths = [depth for depth in (64, 32, 16) if depth <= deepest]
    run = math.gcd(VECTOR, extents[-1])
    boxes = [box for depth in depths for box in tiling.boxes(len(extents), depth) if box[-1] >= run]

    def cost(box: Ints) -> tuple[bool, int, int]:
        steps, depth = tiling.steps(extents, box), math.prod(box)
        # A step's counters and barrier cost about as much as 8 more terms.
        return steps * depth > 2 * math.prod(extents), steps * (depth + 8), -box[-1]

    return min(boxes, key=cost)


def _tile(problem: Conv, gemm: Gemm, rows: int, columns: int) -> ConvTile:
    arithmetic, phases = tiling.arithmetic(problem), math.prod(gemm.fold)
    channels = tiling.side(gemm.channels.output, max(1, VECTOR // phases), columns // phases)
    run = tiling.access(gemm.input.spec, (gemm.input.width,)).run
    fitting = _ACCESSES * max(run, 4) // rows
    box = _box(gemm.extents, max(tiling.MMA_DEPTH, min(arithmetic.depth, fitting)))
    ragged = bool(gemm.channels.input % box[-1] or gemm.channels.all_inputs % gemm.channels.input)
    return ConvTile(rows, channels, gemm.fold, phases, box, math.prod(box), ragged, arithmetic.precision)


def choose_tile(problem: Conv, gemm: Gemm) -> ConvTile:
    """A large tile if it gives enough programs, or else a small one. Each size is one more compile."""
    width = tiling.arithmetic(problem).width
    # A residual takes registers beside the sums, and twice as many where it has no runs.
    if problem.residual is not None:
        in_runs = tiling.access(problem.residual.squeezed, (gemm.channels.output,)).run > 1
        return _tile(problem, gemm, width // 2, 128 if in_runs else 64)
    tile = _tile(problem, gemm, width, width)
    if tile.phases * tile.channels <= 32:  # more rows spread a step's fixed work over as many sums
        tile = _tile(problem, gemm, 2 * width, width)
    if math.prod(gemm.programs(tile)) >= tiling.ENOUGH_PROGRAMS:
        return tile
    return _tile(problem, gemm, width // 2, 128)


def _weight(schedule: Schedule, problem: Conv, gemm: Gemm, tile: ConvTile) -> tuple[Ints, Access]:
    """The strides of (bundle, output, input, *taps), of a copy if that gives longer runs."""
    (outputs, inputs, *taps), (output_stride, *strides), dtype = problem.weight
    shape = (problem.groups, outputs // problem.groups, inputs, *taps)
    weight = Spec(shape, (shape[1] * output_stride, output_stride, *strides), dtype).squeezed
    summed, kept = (1, 2) if problem.transposed else (2, 1)
    possible = {
        summed: math.gcd(VECTOR, gemm.channels.input, gemm.channels.all_inputs, tile.box[-1]),
        kept: math.gcd(VECTOR, gemm.channels.output, gemm.channels.all_outputs, tile.channels),
    }
    # Tensor cores take 16-bit operands in either order, but wider ones only along the sum.
    if dtype.itemsize > 2 and possible[summed] >= 4:
        del possible[kept]

    bundle = gemm.grouping.bundle
    runs = {dim: run_of(weight, dim, run) for dim, run in possible.items()}
    fastest = max(runs, key=lambda dim: runs[dim])
    if bundle > 1 or runs[fastest] < max(possible.values()):
        runs, fastest = possible, max(possible, key=lambda dim: possible[dim])
        schedule.specs["weight"], weight = weight, tiling.repacked(weight, fastest, shape[fastest] * bundle)
        schedule.copy("weight", weight, bundle)
    steps = (weight.strides[0] * bundle, weight.strides[kept], weight.strides[summed], *weight.strides[3:])
    return steps, Access(fastest == summed, runs[fastest])


def _result_access(spec: Spec, gemm: Gemm, tile: ConvTile) -> Access:
    """How to reach the output or the residual. The rows of a tile are consecutive positions of one phase."""
    channels = (gemm.channels.output, tile.channels)
    if all(axis.upsample == 1 for axis in gemm.axes):
        return tiling.access(tiling.flattened(spec), channels, VECTOR)
    if tile.phases == gemm.fold[-1] == gemm.axes[-1].upsample:
        return tiling.access(spec, channels, math.gcd(gemm.rows[-1] * tile.phases, gemm.shifts[-1]))
    return tiling.access(spec, channels)


def _plan(problem: Conv, gemm: Gemm, tile: ConvTile) -> Launch:
    schedule, (input, width, copied) = Schedule(problem), gemm.input
    if copied:
        schedule.copy("input", input)
    (bundle_stride, *weight_strides), weight_access = _weight(schedule, problem, gemm, tile)
    results = [spec.squeezed for spec in (problem.residual or problem.output, problem.output)]
    input_access = tiling.access(input, (width, tile.box[-1]))
    access = ConvTensors(input_access, weight_access, *(_result_access(spec, gemm, tile) for spec in results))
    singly = ConvTensors(*[Access(False, 1)] * len(access))
    repair = Repair((1,) * len(tile.box), singly, gemm.grouping.group)
    programs = gemm.programs(tile)
    arguments = {
        "programs": encode(programs),
        "rows": encode(gemm.rows),
        "input_sizes": encode(input.shape[2:]),
        "output_sizes": encode(problem.output.shape[2:]),
        "offsets": encode(gemm.offsets),
        "shifts": encode(gemm.shifts),
        "channels": gemm.channels,
        "strides": ConvTensors(*map(encode, (input.strides, weight_strides, *(s.strides for s in results)))),
        "bundle_stride": bundle_stride,
        "bias_stride": problem.bias.squeezed.strides[0] if problem.bias else 0,
        "slope": float(problem.negative_slope),
        "AXES": constant(gemm.axes),
        "TILE": constant(tile),
        "ACCESS": constant(access),
        "REPAIR": constant(repair) if gemm.pads_weight else None,
        "ACTIVATION": problem.activation,
        "INDEX": tiling.index_type(problem, gemm.grouping.bundle),
    }
    warps = tiling.warps(tile.rows * tile.phases * tile.channels)
    stages = 3 if tiling.steps(gemm.extents, tile.box) > 2 else 2
    schedule.add(KernelLaunch(convolve, (math.prod(programs),), arguments, warps, stages))
    return schedule


def plan(problem: Conv) -> Launch:
    gemm = describe(problem)
    return _plan(problem, gemm, choose_tile(problem, gemm))


def variants(problem: Conv) -> list[Launch]:
    gemm = describe(problem)
    shapes = [(128, 256), (128, 128), (128, 64), (64, 64)] if tiling.arithmetic(problem).tensor_cores else []
    tiles = dict.fromkeys(_tile(problem, gemm, *shape) for shape in shapes)
    launches = [_plan(problem, gemm, tile) for tile in tiles if tile != choose_tile(problem, gemm)]
    wider = describe(problem, 2 * tiling.MMA_DEPTH)
    if wider.grouping != gemm.grouping:
        launches.append(_plan(problem, wider, choose_tile(problem, wider)))
    return launches
