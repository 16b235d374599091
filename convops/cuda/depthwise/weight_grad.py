# mypy: ignore-errors
"""The depthwise weight gradient: partial sums in fp32, then a second launch that adds them in order."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from convops.core import layout
from convops.core.family import Launch
from convops.core.problem import Spec, WeightGrad
from convops.cuda.depthwise import arguments, stencil
from convops.cuda.depthwise.patches import accumulate, digits, load_patch, stack, store_patch, unstack
from convops.cuda.depthwise.stencil import Axis, Patch, Terms
from convops.cuda.depthwise.tiling import Tiling, columns_of, multiplier, spatial
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.limits import MULTIPROCESSORS
from convops.cuda.reduction import plan_sum
from convops.cuda.scalars import decode, fixed, varying

_LANES = 256
_SECTOR_BYTES = 32
_WAVE = 2 * MULTIPROCESSORS
_PARTIAL_TRAFFIC = 0.045  # the most that writing and reading the partial sums may add


class Form(NamedTuple):
    """All that the kernel unrolls."""

    depth: Axis
    height: Axis
    width: Axis
    input: Patch
    grad_output: Patch
    partials: Patch
    terms: Terms
    lanes: int
    channels: int  # of a lane
    fan_out: int  # channels of grad_output that share an input channel


@triton.jit
def _fold(sums, team, folds):
    """Add up lanes that lie a multiple of `team` apart, into the first of them, by halving `folds` times."""
    LANES: tl.constexpr = sums[0].shape[0]
    CHANNELS: tl.constexpr = sums[0].shape[1]
    # A gather has two barriers, so it takes many values of each lane. It is flat because Triton would
    # do one in two dimensions with shuffles, and lanes run fastest so that they fall in different banks.
    BATCH: tl.constexpr = min(16 // CHANNELS, 1 << (len(sums).bit_length() - 1))
    place = tl.arange(0, BATCH * CHANNELS * LANES)
    flat = tl.reshape(tl.trans(stack(sums[:BATCH])), place.shape)
    for fold in range(folds):
        distance = (team << (folds - 1 - fold)).to(tl.int32)
        has_partner = place % LANES + distance < LANES
        theirs = tl.gather(flat, place + tl.where(has_partner, distance, 0), 0)
        flat = tl.where(has_partner, flat + theirs, flat)
    folded = unstack(tl.trans(tl.reshape(flat, (BATCH * CHANNELS, LANES))), CHANNELS)
    if len(sums) > BATCH:
        folded += _fold(sums[BATCH:], team, folds)
    return folded


@triton.jit
def depthwise_weight_grad(
    input,
    grad_output,
    partials,
    radices,
    counts,
    starts,
    overlaps,
    sizes,
    strides,
    FORM: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A thread owns a chunk of taps of a few channels, and sums into it over many tiles of grad_output.

    A program has a team of such owners, repeated as often as its lanes allow; each copy takes other
    tiles, and the copies are added together at the end. A team holds all the chunks of its channels,
    which read the same inputs and so share them in the L1 cache.
    """
    # Triton 3.6 passes a field on to a function only once it is declared constant.
    DEPTH: tl.constexpr = FORM.depth
    HEIGHT: tl.constexpr = FORM.height
    WIDTH: tl.constexpr = FORM.width
    INPUT: tl.constexpr = FORM.input
    GRAD_OUTPUT: tl.constexpr = FORM.grad_output
    PARTIALS: tl.constexpr = FORM.partials
    TERMS: tl.constexpr = FORM.terms
    owner_radices, tile_radices = decode(radices[0], INDEX), decode(radices[1], INDEX)
    team, teams, copies, folds, steps, tiles, channels = decode(counts, INDEX)
    starts, overlaps = decode(starts, INDEX), decode(overlaps, INDEX)
    input_sizes, tile_sizes = decode(sizes[0], INDEX), decode(sizes[1], INDEX)
    input_strides, grad_strides = decode(strides[0], INDEX), decode(strides[1], INDEX)

    lane = tl.arange(0, FORM.lanes)[:, None].to(INDEX)
    seat, copy = digits(lane, (team,))
    team_index, part = digits(tl.program_id(0).to(INDEX), (teams,))
    member, width_chunk, height_chunk, depth_chunk, group = digits(team_index * team + seat, owner_radices)
    first_channel = (group * owner_radices[0] + member) * FORM.channels
    channel = first_channel + tl.arange(0, FORM.channels)[None, :]
    owns = (copy < copies) & (first_channel < channels)
    input += (channel if FORM.fan_out == 1 else channel // FORM.fan_out) * input_strides[1]
    grad_output += channel * grad_strides[1]
    front = starts[0] + depth_chunk * DEPTH.trip_step
    top = starts[1] + height_chunk * HEIGHT.trip_step
    left = starts[2] + width_chunk * WIDTH.trip_step

    sums = (tl.zeros(channel.shape, tl.float32),) * tl.constexpr(HEIGHT.chunk * WIDTH.chunk)
    for step in range(steps):
        tile = (part * steps + step) * copies + copy
        live = owns & (tile < tiles)
        column, row, plane, image = digits(tile, tile_radices)
        # Past the plane's edge a zero gradient would not stop a NaN from outside a tap's windows, so the
        # last tile moves back inside, and masks what its neighbour has covered.
        up = (row == tile_radices[1] - 1).to(INDEX) * overlaps[0]
        back = (column == tile_radices[0] - 1).to(INDEX) * overlaps[1]
        row, column = row * HEIGHT.tile, column * WIDTH.tile
        at_tile = grad_output + (image * grad_strides[0] + plane * grad_strides[2])
        at_tile += row * grad_strides[3] + column * grad_strides[4]
        moved = (tl.zeros_like(up), -up, -back)
        grads = load_patch(at_tile, grad_strides[2:], tile_sizes, moved, live, GRAD_OUTPUT)
        corner = (
            front + plane * DEPTH.tile_step,
            top + (row - up) * (HEIGHT.tile_step // HEIGHT.tile),
            left + (column - back) * (WIDTH.tile_step // WIDTH.tile),
        )
        volume = input + image * input_strides[0]
        inputs = load_patch(volume, input_strides[2:], input_sizes, corner, live, INPUT)
        sums = accumulate(sums, inputs, grads, TERMS)

    sums = _fold(sums, team, folds)
    taps, partial_strides = decode(sizes[2], INDEX), decode(strides[2], INDEX)
    partials += part * taps[0] * partial_strides[1] + channel
    first_taps = (depth_chunk, height_chunk * HEIGHT.chunk, width_chunk * WIDTH.chunk)
    store_patch(partials, partial_strides[1:], taps, first_taps, owns & (copy == 0), sums, PARTIALS)


class Split(NamedTuple):
    """How the work is dealt out. A program is one of `teams` in one of `parts` of the tiles."""

    group: int  # owners in a row that differ only in their channels
    team: int
    teams: int
    parts: int
    steps: int

    @property
    def copies(self) -> int:
        return _LANES // self.team


def split(problem: WeightGrad, tiling: Tiling) -> Split:
    style, (batch, channels, *sizes) = tiling.style, problem.grad_output.shape
    itemsize, vectors = problem.input.dtype.itemsize, channels // style.channels
    tiles = batch * math.prod(tiling.tiles(spatial(tuple(sizes))))
    chunks = math.prod(axis.trips for axis in tiling.axes)
    channels_last = layout.is_channels_last(problem.input)
    traffic = (problem.input.numel + problem.grad_output.numel) * itemsize
    most_parts = max(1, int(_PARTIAL_TRAFFIC * traffic / (2 * 4 * problem.grad_weight.numel)))

    def splits(group: int) -> list[Split]:
        team = min(group * chunks, _LANES)
        teams = triton.cdiv(triton.cdiv(vectors, group) * group * chunks, team)
        rounds = triton.cdiv(tiles, _LANES // team)
        # The fewest parts that fill so many waves, and the most that do not overflow them.
        wanted = {
            n for waves in (1, 2, 3, 4) for n in (waves * _WAVE // teams, triton.cdiv(waves * _WAVE, teams))
        }
        steps = {triton.cdiv(rounds, max(1, min(parts, most_parts))) for parts in wanted}
        return [Split(group, team, teams, triton.cdiv(rounds, n), n) for n in sorted(steps)]

    def cost(split: Split) -> tuple[float, int]:
        programs = split.teams * split.parts
        # Starting and folding take about as long as two steps. A sector that is read in part costs as
        # much as a whole one, but serves all the chunks.
        time = triton.cdiv(programs, _WAVE) * (split.steps + 2) * (2 if programs < _WAVE else 1)
        if channels_last and split.group < vectors:
            used = split.group * style.channels * itemsize
            time *= 1 + (_SECTOR_BYTES - math.gcd(used, _SECTOR_BYTES)) / used / chunks
        return time, -split.group

    groups = range(1, min(vectors, max(1, _LANES // chunks)) + 1)
    if not channels_last:  # more channels only where one has too few tiles to keep a program busy
        groups = groups[: max(1, 8 * _LANES // (tiles * chunks))]
    return min((split for group in groups for split in splits(group)), key=cost)


def plan(problem: WeightGrad, tiling: Tiling) -> Launch:
    style, (depth, height, width) = tiling.style, tiling.axes
    batch, channels = problem.grad_output.shape[:2]
    sizes, taps = spatial(problem.grad_output.shape[2:]), spatial(problem.grad_weight.shape[2:])
    tiles, work = tiling.tiles(sizes), split(problem, tiling)
    columns = columns_of(problem.grad_output, style)
    triples = ((p.tap, p.input, p.output) for p in stencil.products(height, width))
    form = Form(
        depth,
        height,
        width,
        input=stencil.input_patch(height, width),
        grad_output=stencil.tile_patch(height, width, columns),
        partials=stencil.chunk_patch(height, width, masked=True),
        terms=stencil.terms(height.chunk * width.chunk, triples),
        lanes=_LANES,
        channels=style.channels,
        fan_out=multiplier(problem),
    )
    folds = (work.copies - 1).bit_length()
    counts = (work.team, work.teams, work.copies, folds, work.steps, batch * math.prod(tiles), channels)
    scalars = {
        "radices": (
            (varying(work.group), *(fixed(axis.trips) for axis in reversed(tiling.axes))),
            tuple(reversed(arguments.per_dimension(tiles[3 - problem.rank :]))),
        ),
        "counts": tuple(map(varying, counts)),
        "starts": arguments.starts(tiling, problem.rank),
        "overlaps": tuple(
            fixed(0) if axis.tile == whole else varying(-size % axis.tile, whole)
            for axis, size, whole in ((height, sizes[1], 1), (width, sizes[2], style.columns))
        ),
        "sizes": (
            arguments.per_dimension(problem.input.shape[2:]),
            tuple(fixed(axis.tile) for axis in tiling.axes),
            tuple(map(fixed, taps)),
        ),
        "strides": (
            arguments.strides(problem.input, tiling),
            arguments.strides(problem.grad_output, tiling),
            arguments.packed_strides(taps, channels, tiling),
        ),
        "FORM": form,
        "INDEX": arguments.index_type(problem, tiling),
    }
    grid = (work.teams * work.parts,)
    correlate = KernelLaunch(
        depthwise_weight_grad, grid, scalars, num_warps=_LANES // 32, **arguments.OPTIONS
    )
    count = math.prod(taps)  # a dense depthwise weight has the same addresses in both layouts
    add_parts = plan_sum(work.parts, Spec((count, channels), (1, count), problem.grad_weight.dtype))

    def launch(input: Tensor, grad_output: Tensor, grad_weight: Tensor) -> None:
        partials = scratch((work.parts, count, channels), torch.float32, input.device)
        correlate(input, grad_output, partials)
        add_parts(partials, grad_weight)

    return launch
