# mypy: ignore-errors
"""The depthwise convolution and its adjoint, which differ only in their stencils."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convops.core import layout
from convops.core.family import Launch
from convops.core.problem import Conv, Spec
from convops.cuda.depthwise import arguments, stencil
from convops.cuda.depthwise.patches import accumulate, digits, load_patch, store_patch
from convops.cuda.depthwise.stencil import Axis, Patch, Terms
from convops.cuda.depthwise.tiling import Tiling, columns_of, multiplier, spatial
from convops.cuda.epilogue import activate
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.limits import is_wide
from convops.cuda.scalars import decode, fixed, varying

_LANES = 128


class Form(NamedTuple):
    """All that the kernel unrolls."""

    depth: Axis
    height: Axis
    width: Axis
    input: Patch
    weight: Patch
    residual: Patch | None
    output: Patch
    terms: Terms
    overhang: Terms  # further terms, for all chunks but the last
    lanes: int
    channels: int  # of a lane
    fan_out: int  # outputs that share an input channel
    fan_in: int  # input channels that an output sums


@triton.jit
def _first_trip(tile, start, AXIS: tl.constexpr):
    """Where a tile's first patch starts, and the first tap of its first chunk."""
    if AXIS.phases is None:
        return start + tile * AXIS.tile_step, tl.zeros_like(start)
    else:
        # Solves tap · dilation ≡ output + offset (mod stride). Some outputs have no solution.
        PHASES: tl.constexpr = AXIS.phases
        shifted = tile + PHASES.residue
        tap = shifted % PHASES.stride // PHASES.common * PHASES.inverse % AXIS.tap_step
        first = start + (shifted - tap * PHASES.dilation) // PHASES.stride
        return first, tl.where(shifted % PHASES.common == 0, tap, AXIS.taps)


@triton.jit
def _trip(first, trip, AXIS: tl.constexpr):
    trip = tl.cast(trip % AXIS.trips, first[0].dtype)
    position, tap = first[0] + trip * AXIS.trip_step, first[1] + trip * AXIS.tap_step
    if AXIS.phases is not None:
        position = tl.where(tap < AXIS.taps, position, -1)  # a lane that has run out of taps reads zeros
    return position, tap


@triton.jit
def depthwise_convolve(
    input,
    weight,
    bias,
    residual,
    output,
    radices,
    counts,
    starts,
    sizes,
    strides,
    slope,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A thread sums a tile of one plane, for a few channels, in registers.

    It loads the patch of inputs under the tile once for each chunk of taps, so that a load and its
    conversion serve many products. A short filter is one chunk, and all its loads are in flight at once.
    Lanes run through a group of channels, then tiles, then the groups, so that the patches of a program
    overlap in the L1 cache.
    """
    # Triton 3.6 passes a field on to a function only once it is declared constant.
    DEPTH: tl.constexpr = FORM.depth
    HEIGHT: tl.constexpr = FORM.height
    WIDTH: tl.constexpr = FORM.width
    INPUT: tl.constexpr = FORM.input
    WEIGHT: tl.constexpr = FORM.weight
    RESIDUAL: tl.constexpr = FORM.residual
    OUTPUT: tl.constexpr = FORM.output
    TERMS: tl.constexpr = FORM.terms
    OVERHANG: tl.constexpr = FORM.overhang
    radices, starts = decode(radices, INDEX), decode(starts, INDEX)
    lanes, bias_stride = decode(counts, INDEX)
    input_sizes, taps = decode(sizes[0], INDEX), decode(sizes[1], INDEX)
    input_strides, weight_strides = decode(strides[0], INDEX), decode(strides[1], INDEX)

    lane = tl.program_id(0).to(INDEX) * FORM.lanes + tl.arange(0, FORM.lanes)[:, None]
    # Lanes past the end repeat the last one, so that only the stores need to mask them.
    member, column, row, plane, group, image = digits(tl.minimum(lane, lanes - 1), radices)
    channel = (group * radices[0] + member) * FORM.channels + tl.arange(0, FORM.channels)[None, :]
    first_depth = _first_trip(plane, starts[0], DEPTH)
    first_height = _first_trip(row, starts[1], HEIGHT)
    first_width = _first_trip(column, starts[2], WIDTH)

    initial = tl.zeros(channel.shape, tl.float32) if bias is None else tl.load(bias + channel * bias_stride)
    sums = (initial.to(tl.float32),) * tl.constexpr(HEIGHT.tile * WIDTH.tile)
    # One loop, since Triton's front end visits a body twice for each loop around it.
    PLANE_TRIPS: tl.constexpr = HEIGHT.trips * WIDTH.trips
    for trip in range(FORM.fan_in * DEPTH.trips * PLANE_TRIPS):
        kernel = channel if FORM.fan_in == 1 else channel * FORM.fan_in + trip // (DEPTH.trips * PLANE_TRIPS)
        source = kernel if FORM.fan_out == 1 else kernel // FORM.fan_out
        front, front_tap = _trip(first_depth, trip // PLANE_TRIPS, DEPTH)
        top, top_tap = _trip(first_height, trip // WIDTH.trips, HEIGHT)
        left, left_tap = _trip(first_width, trip, WIDTH)
        volume = input + (image * input_strides[0] + source * input_strides[1])
        inputs = load_patch(volume, input_strides[2:], input_sizes, (front, top, left), True, INPUT)
        filter = weight + kernel * weight_strides[0]
        weights = load_patch(filter, weight_strides[1:], taps, (front_tap, top_tap, left_tap), True, WEIGHT)
        sums = accumulate(sums, inputs, weights, TERMS)
        # Taps past the filter's end are skipped, since a zero weight would not stop a NaN.
        if HEIGHT.always < HEIGHT.chunk or WIDTH.always < WIDTH.chunk:
            if HEIGHT.always < HEIGHT.chunk:
                whole = top_tap + HEIGHT.chunk <= HEIGHT.taps
            else:
                whole = left_tap + WIDTH.chunk <= WIDTH.taps
            if whole:
                sums = accumulate(sums, inputs, weights, OVERHANG)

    output_sizes = decode(sizes[2], INDEX)
    corner = (plane, row * HEIGHT.tile, column * WIDTH.tile)
    if residual is not None:
        residual_strides = decode(strides[3], INDEX)
        residual += image * residual_strides[0] + channel * residual_strides[1]
        residuals = load_patch(residual, residual_strides[2:], output_sizes, corner, True, RESIDUAL)
    results = ()
    for i in tl.static_range(len(sums)):
        total = sums[i] if residual is None else sums[i] + residuals[i]
        results += (total if ACTIVATION is None else activate(total, ACTIVATION, slope),)
    output_strides = decode(strides[2], INDEX)
    output += image * output_strides[0] + channel * output_strides[1]
    store_patch(output, output_strides[2:], output_sizes, corner, lane < lanes, results, OUTPUT)


@triton.jit
def depthwise_repack(weight, packed, radices, strides, count, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """Copy the weight to fp32 with its channels adjacent, so that a warp reads a tap in one piece."""
    radices, strides = decode(radices, INDEX), decode(strides, INDEX)
    element = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    channel, column, row, plane = digits(element, radices)
    weight += channel * strides[0] + plane * strides[1] + row * strides[2] + column * strides[3]
    inside = element < decode(count, INDEX)[0]
    tl.store(packed + element, tl.load(weight, inside).to(tl.float32), inside)


def _weight_strides(weight: Spec) -> tuple:
    # They follow from the layer, never from the input, and as constants they fold into the loads.
    return varying(weight.strides[0]), *map(fixed, spatial(weight.strides[2:], 0))


def _group(vectors: int, output: Spec) -> int:
    """How many lanes in a row share a tile."""
    if not layout.is_channels_last(output):
        return 1
    # From 8 lanes up they read whole pairs of 32-byte sectors; the fewer, the more patches overlap.
    common = math.gcd(vectors, 16)
    return common if common >= 8 else vectors


def plan(problem: Conv, tiling: Tiling) -> Launch:
    style, (depth, height, width) = tiling.style, tiling.axes
    batch, channels, *sizes = problem.output.shape
    taps, tiles = spatial(problem.weight.shape[2:]), tiling.tiles(spatial(tuple(sizes)))
    vectors = channels // style.channels
    group, lanes = _group(vectors, problem.output), batch * vectors * math.prod(tiles)
    repacks, index = style.channels > 1, arguments.index_type(problem, tiling)

    def patch(spec: Spec | None) -> Patch | None:
        return spec and stencil.tile_patch(height, width, columns_of(spec, style))

    def terms(overhang: bool) -> Terms:
        chosen = (p for p in stencil.products(height, width) if p.in_overhang == overhang)
        return stencil.terms(height.tile * width.tile, ((p.output, p.input, p.tap) for p in chosen))

    form = Form(
        depth,
        height,
        width,
        input=stencil.input_patch(height, width),
        weight=stencil.chunk_patch(height, width, any(axis.ragged or axis.phases for axis in tiling.axes)),
        residual=patch(problem.residual),
        output=patch(problem.output),
        terms=terms(overhang=False),
        overhang=terms(overhang=True),
        lanes=_LANES,
        channels=style.channels,
        fan_out=1 if problem.transposed else multiplier(problem),
        fan_in=multiplier(problem) if problem.transposed else 1,
    )
    planes = [arguments.strides(s, tiling) for s in (problem.input, problem.output, problem.residual) if s]
    weight_strides = (
        arguments.packed_strides(taps, channels, tiling) if repacks else _weight_strides(problem.weight)
    )
    scalars = {
        "radices": (
            fixed(group) if style.along_rows else varying(group),
            *reversed(arguments.per_dimension(tiles[3 - problem.rank :])),
            varying(vectors // group),
        ),
        "counts": (varying(lanes), fixed(problem.bias.strides[0] if problem.bias else 0)),
        "starts": arguments.starts(tiling, problem.rank),
        "sizes": (
            arguments.per_dimension(problem.input.shape[2:]),
            tuple(map(fixed, taps)),
            arguments.per_dimension(tuple(sizes)),
        ),
        "strides": (planes[0], weight_strides, *planes[1:]),
        "slope": problem.negative_slope,
        "FORM": form,
        "ACTIVATION": problem.activation,
        "INDEX": index,
    }
    grid = (triton.cdiv(lanes, form.lanes),)
    convolve = KernelLaunch(
        depthwise_convolve, grid, scalars, num_warps=form.lanes // 32, **arguments.OPTIONS
    )
    if not repacks:
        return convolve
    repack = _plan_repack(problem.weight)

    def launch(input: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor | None) -> None:
        packed = scratch((*taps, channels), torch.float32, input.device)
        repack(weight, packed)
        convolve(input, packed, *others)

    return launch


def _plan_repack(weight: Spec) -> Launch:
    block, taps = 512, spatial(weight.shape[2:])
    scalars = {
        "radices": tuple(map(varying, (weight.shape[0], taps[2], taps[1]))),
        "strides": tuple(map(varying, (weight.strides[0], *spatial(weight.strides[2:], 0)))),
        "count": (varying(weight.numel),),
        "BLOCK": block,
        "INDEX": tl.int64 if is_wide(weight.numel, weight.extent) else tl.int32,
    }
    return KernelLaunch(depthwise_repack, (triton.cdiv(weight.numel, block),), scalars)
