# mypy: ignore-errors
"""The depthwise convolution and its adjoint, which differ only in their stencils."""

import triton
import triton.language as tl

from convops.cuda.depthwise.patches import (
    Dims,
    accumulate,
    dims,
    load_bias,
    load_patch,
    load_taps,
    store_patch,
    strides_of,
)
from convops.cuda.epilogue import activate
from convops.cuda.indexing import decode, unravel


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
def _trip(position, tap, trip, AXIS: tl.constexpr):
    trip = tl.cast(trip % AXIS.trips, position.dtype)
    position, tap = position + trip * AXIS.trip_step, tap + trip * AXIS.tap_step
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
    lanes,  # (all of them, groups of channels, *tiles, the lanes of a group)
    starts,
    input_sizes,
    taps,
    output_sizes,
    input_strides,
    weight_strides,
    residual_strides,
    output_strides,
    bias_stride,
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
    lanes, starts = decode(lanes, INDEX), dims(starts, INDEX)
    input_sizes, taps, output_sizes = dims(input_sizes, INDEX), dims(taps, INDEX), dims(output_sizes, INDEX)
    input_strides, weight_strides = strides_of(input_strides, INDEX), strides_of(weight_strides, INDEX)

    lane = tl.program_id(0).to(INDEX) * FORM.lanes + tl.arange(0, FORM.lanes)[:, None]
    # Lanes past the end repeat the last one, so that only the stores need to mask them.
    count, _, _, _, _, members = lanes
    image, group, plane, row, column, member = unravel(tl.minimum(lane, count - 1), lanes)
    channel = (group * members + member) * FORM.channels + tl.arange(0, FORM.channels)[None, :]
    first_depth = _first_trip(plane, starts.depth, FORM.depth)
    first_height = _first_trip(row, starts.height, FORM.height)
    first_width = _first_trip(column, starts.width, FORM.width)

    sums = (load_bias(bias, bias_stride, channel, INDEX),) * tl.constexpr(FORM.height.tile * FORM.width.tile)
    # One loop, since Triton's front end visits a body twice for each loop around it.
    PLANE_TRIPS: tl.constexpr = FORM.height.trips * FORM.width.trips
    TRIPS: tl.constexpr = FORM.depth.trips * PLANE_TRIPS
    for trip in range(FORM.fan_in * TRIPS):
        kernel = channel if FORM.fan_in == 1 else channel * FORM.fan_in + trip // TRIPS
        source = kernel if FORM.fan_out == 1 else kernel // FORM.fan_out
        front, front_tap = _trip(*first_depth, trip // PLANE_TRIPS, FORM.depth)
        top, top_tap = _trip(*first_height, trip // FORM.width.trips, FORM.height)
        left, left_tap = _trip(*first_width, trip, FORM.width)
        volume = input + (image * input_strides.batch + source * input_strides.channel)
        inputs = load_patch(volume, input_strides, input_sizes, Dims(front, top, left), True, FORM.input)
        weights = load_taps(
            weight, weight_strides, taps, kernel, Dims(front_tap, top_tap, left_tap), FORM.chunk
        )
        sums = accumulate(sums, inputs, weights, FORM.terms)
        # Taps past the filter's end are skipped, since a zero weight would not stop a NaN.
        if FORM.height.always < FORM.height.chunk or FORM.width.always < FORM.width.chunk:
            if FORM.height.always < FORM.height.chunk:
                whole = top_tap + FORM.height.chunk <= FORM.height.taps
            else:
                whole = left_tap + FORM.width.chunk <= FORM.width.taps
            if whole:
                sums = accumulate(sums, inputs, weights, FORM.overhang)

    corner = Dims(plane, row * FORM.height.tile, column * FORM.width.tile)
    if residual is not None:
        residual_strides = strides_of(residual_strides, INDEX)
        residual += image * residual_strides.batch + channel * residual_strides.channel
        residuals = load_patch(residual, residual_strides, output_sizes, corner, True, FORM.residual)
    results = ()
    for i in tl.static_range(len(sums)):
        total = sums[i] if residual is None else sums[i] + residuals[i]
        results += (total if ACTIVATION is None else activate(total, ACTIVATION, slope),)
    output_strides = strides_of(output_strides, INDEX)
    output += image * output_strides.batch + channel * output_strides.channel
    store_patch(output, output_strides, output_sizes, corner, lane < count, results, FORM.tile)
