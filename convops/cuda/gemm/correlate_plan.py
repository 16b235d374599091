"""Launch plans for `correlate`."""

from __future__ import annotations

import math

from triton import cdiv

from convops.core.family import Launch
from convops.core.problem import Ints, Spec, WeightGrad
from convops.cuda import limits
from convops.cuda.gemm import tiling
from convops.cuda.gemm.correlate import LAYER, Footprint, GradTensors, GradTile, correlate
from convops.cuda.indexing import Access
from convops.cuda.launch import KernelLaunch
from convops.cuda.limits import VECTOR, run_of
from convops.cuda.scalars import constant, encode
from convops.cuda.schedule import Schedule
from convops.fallback.parts import longest_gpu_run

# A part shorter than this would spend longer on filling its pipeline and storing its sums than on products.
_SHORTEST_PART = 512


def _operands(problem: WeightGrad) -> tuple[tiling.Operand, tiling.Operand]:
    channels = tiling.Grouping.of(problem).channels
    grad = tiling.Operand(problem.grad_output.squeezed, channels.output)
    # No tap shifts grad_output, so aligned runs of positions serve it as well as runs of channels.
    if tiling.access(grad.spec, (grad.width,), VECTOR).run < VECTOR:
        grad = tiling.plan_operand(grad.spec, channels.output, channels.input)
    return tiling.plan_operand(problem.input, channels.input, channels.output), grad


def _accesses(input: tiling.Operand, grad: tiling.Operand) -> tuple[Access, Access]:
    return tiling.access(input.spec, (input.width,)), tiling.access(grad.spec, (grad.width,), VECTOR)


def choose_tile(problem: WeightGrad, widest: int | None = None) -> GradTile:
    arithmetic, (input, grad) = tiling.arithmetic(problem), _operands(problem)
    window = math.prod(problem.grad_weight.shape[2:]) * input.width
    rows = tiling.side(grad.width, tiling.MMA_DEPTH, arithmetic.width)
    columns = tiling.side(window, tiling.MMA_DEPTH, widest or arithmetic.width)
    # Without runs every element needs an address of its own, and registers run out sooner.
    in_runs = all(access.run >= 4 for access in _accesses(input, grad))
    depth = arithmetic.depth if in_runs else arithmetic.depth // 2
    return GradTile(rows, columns, depth, rows < min(columns, tiling.WARPGROUP_ROWS), arithmetic.precision)


def choose_parts(tiles: int, steps: int, tile: GradTile) -> int:
    """Enough parts to keep every multiprocessor busy, and the same number of programs on each if possible."""
    # Small tiles need more programs to keep as many loads in flight, and their partial sums are small too.
    wanted = tiling.ENOUGH_PROGRAMS * (3 if tile.rows * tile.columns <= 2048 else 1)
    fewest, depth = cdiv(wanted, tiles), tile.depth
    most = max(1, min(steps * depth // _SHORTEST_PART, 2 * fewest - 1))

    def cost(parts: int) -> int:
        rounds = cdiv(tiles * parts, limits.MULTIPROCESSORS)
        return rounds * (cdiv(steps, parts) * depth + _SHORTEST_PART)

    # Parts of equal length may cover the steps before the last begins.
    counts = {cdiv(steps, cdiv(steps, parts)) for parts in range(min(fewest, most), most + 1)}
    return min(sorted(counts), key=lambda parts: (parts < fewest, cost(parts)))


def _box(positions: Ints, depth: int, along_rows: bool) -> Ints:
    """The box that covers the positions in the fewest steps: a few of each of many small images, say."""
    least = VECTOR if along_rows and positions[-1] >= VECTOR else 1
    layers = (box for box in tiling.boxes(len(positions), LAYER.value) if box[-1] >= least)
    boxes = ((*box[:-1], box[-1] * depth // LAYER.value) for box in layers)
    return min(boxes, key=lambda box: tiling.steps(positions, box))


def plan(problem: WeightGrad, tile: GradTile | None = None) -> Launch:
    tile = tile or choose_tile(problem)
    grouping = tiling.Grouping.of(problem)
    schedule, channels, operands = Schedule(problem), grouping.channels, _operands(problem)
    for name, operand in zip(problem.OPERANDS, operands, strict=True):
        if operand.copied:
            schedule.copy(name, operand.spec)
    (input, width, _), (grad, _, _) = operands
    input_access, grad_access = _accesses(*operands)

    positions = (grad.shape[0], *grad.shape[2:])
    box = _box(positions, tile.depth, input_access.along_rows or grad_access.along_rows)
    steps = tiling.steps(positions, box)
    window = Footprint((*problem.grad_weight.shape[2:], width), problem.stride, problem.dilation)
    tiles = grouping.bundles, cdiv(math.prod(window.shape), tile.columns), cdiv(channels.output, tile.rows)
    accurate = cdiv(steps, longest_gpu_run(problem) // tile.depth)
    parts = max(choose_parts(math.prod(tiles), steps, tile), accurate)

    # Partial sums lie in the order of the tile, (output channel, *taps, input channel).
    shape, strides = ((of[0], *of[2:], of[1]) for of in problem.grad_weight[:2])
    dtype = problem.grad_weight.dtype
    if parts > 1:
        schedule.partial_sums("partials", "grad_weight", parts, Spec(shape, strides, dtype))
    result = schedule.specs.get("partials", Spec((1, *shape), (0, *strides), dtype)).squeezed
    part_stride, of_output, *of_taps, of_input = result.strides
    result_access = Access(False, run_of(result, len(shape)))
    arguments = {
        "programs": encode((parts, *tiles)),
        "positions": encode(positions),
        "box": encode(box),
        "steps": steps,
        "steps_per_part": cdiv(steps, parts),
        "input_sizes": encode(input.shape[2:]),
        "offsets": encode(problem.offset),
        "window": window,
        "channels": channels,
        "strides": GradTensors(*map(encode, (input.strides, grad.strides, (of_output, of_input, *of_taps)))),
        "part_stride": part_stride,
        "TILE": constant(tile),
        "ACCESS": constant(GradTensors(input_access, grad_access, result_access)),
        "GROUP": constant(grouping.group) if grouping.bundle > 1 else None,
        "INDEX": tiling.index_type(problem, grouping.bundle),
    }
    # Left to itself, ptxas spills a little from the plain multiply-adds to fit in one more program.
    options = {} if tiling.arithmetic(problem).tensor_cores else {"maxnreg": 255}
    warps = tiling.warps(tile.rows * tile.columns)
    kernel = KernelLaunch(correlate, (parts * math.prod(tiles),), arguments, warps, **options)
    schedule.add(kernel, result="partials" if parts > 1 else "grad_weight")
    return schedule


def variants(problem: WeightGrad) -> list[Launch]:
    widths = (256, 64) if tiling.arithmetic(problem).tensor_cores else ()
    tiles = dict.fromkeys(choose_tile(problem, widest) for widest in widths)
    return [plan(problem, tile) for tile in tiles if tile != choose_tile(problem)]
