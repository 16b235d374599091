# mypy: ignore-errors
# ruff: noqa: RUF005
"""The implicit GEMM of `conv_forward` and `conv_adjoint`.

Rows are output positions, columns are output channels, and the sum runs over taps and input channels,
one box of (*taps, channels) a step. A step gathers its operand straight from the input, with the padding
masked. Along each axis both primitives are

    output[p] = Σ weight[k] · input[(p · stride + k · dilation − offset) / upsample]

over the taps k for which the division is exact. Which those are depends only on the phase p mod upsample,
so a program takes the positions of one phase and visits only its taps.

Two things widen a tile that would be too thin. Narrow groups are bundled into one. And an axis may be
folded: all its phases become columns of one tile, since they read the same inputs.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from convops.core.problem import Ints
from convops.cuda.epilogue import activate
from convops.cuda.gemm.loop import advance, multiply_add, offset_of, strides_of, whole_runs
from convops.cuda.gemm.tiling import Group
from convops.cuda.indexing import Access, decode, load, store, unravel, within
from convops.cuda.scalars import Scalars


class GemmAxis(NamedTuple):
    taps: int
    stride: int
    dilation: int  # negative for the adjoint
    upsample: int
    period: int  # from one tap of a phase to its next
    step: int  # from the input of one tap of a phase to that of its next


class ConvTile(NamedTuple):
    rows: int
    channels: int  # the columns are (*fold, channels)
    fold: Ints
    phases: int  # the volume of `fold`
    box: Ints
    depth: int  # the volume of `box`
    ragged: bool  # whether the last box may overhang the channels
    precision: str


class ConvTensors(NamedTuple):
    input: Access | Scalars
    weight: Access | Scalars
    residual: Access | Scalars
    output: Access | Scalars


class Repair(NamedTuple):
    """How to sum one term at a time."""

    box: Ints
    access: ConvTensors
    group: Group


class Windows(NamedTuple):
    """The input under each row of a tile."""

    input: tl.tensor
    strides: tuple
    sizes: tuple
    start: tl.tensor
    corner: tuple


class Filters(NamedTuple):
    """The weights of each column."""

    weight: tl.tensor
    strides: tuple
    start: tl.tensor
    first_tap: tuple
    channel: tl.tensor


@triton.jit
def _first_tap(start, AXIS: tl.constexpr):
    """The first k for which upsample divides start + k · dilation, or one past the last tap."""
    if AXIS.upsample == 1:
        first = tl.zeros_like(start)
    elif AXIS.dilation == -1:
        first = (start % AXIS.upsample + AXIS.upsample) % AXIS.upsample
    else:
        first = tl.zeros_like(start) + AXIS.taps
        for k in range(min(AXIS.taps, AXIS.period)):
            tap = tl.cast(k, start.dtype)
            first = tl.where((start + tap * AXIS.dilation) % AXIS.upsample == 0, tap, first)
    return first


@triton.jit
def _sum_over_windows(
    windows,
    filters,
    extents,
    lanes,
    BOX: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Sum over `extents`, (*taps, channels), a BOX at a time. `lanes` are the coordinates within a box.

    Given the widths of a GROUP, the box is a single term, and no zero that pads the weight is multiplied.
    """
    corner, steps = (), 1
    for dim in tl.static_range(len(BOX)):
        corner = corner + (tl.zeros_like(extents[dim]),)
        steps *= (extents[dim] + (BOX[dim] - 1)) // BOX[dim]

    total = tl.zeros((TILE.rows, TILE.phases * TILE.channels), tl.float32)
    for _ in range(steps):
        channel = corner[-1] + lanes[-1]
        input_offset, weight_offset = channel * windows.strides.channel, channel * filters.strides.channel
        term_exists = tl.full(channel.shape, True, tl.int1)
        in_input = tl.full((TILE.rows, channel.shape[0]), True, tl.int1)
        in_weight = tl.full((channel.shape[0], total.shape[1]), True, tl.int1)
        if TILE.ragged:
            term_exists = channel < whole_runs(extents[-1], ACCESS.input)
            in_weight &= (channel < extents[-1])[:, None]
        for dim in tl.static_range(len(AXES)):
            visit = corner[dim] + lanes[dim]
            reach, tap = visit * AXES[dim].step, visit * AXES[dim].period
            input_offset += reach * windows.strides.spatial[dim]
            weight_offset += tap * filters.strides.spatial[dim]
            if BOX[dim] > 1:
                term_exists &= visit < extents[dim]
            if BOX[dim] * TILE.fold[dim] > 1:
                in_weight &= tap[:, None] < (AXES[dim].taps - filters.first_tap[dim])[None, :]
            # A missing term sees an empty input, which masks it with no work for each row.
            size = tl.where(term_exists, windows.sizes[dim], 0)
            in_input &= within(windows.corner[dim][:, None] + reach[None, :], size[None, :])
        inputs = load(windows.input, windows.start, input_offset, in_input, ACCESS.input)
        weights = load(filters.weight, weight_offset, filters.start, in_weight, ACCESS.weight)
        if GROUP is None:
            total = multiply_add(inputs, weights, total, TILE.precision)
        else:
            in_weight &= (channel // GROUP.input)[:, None] == (filters.channel // GROUP.output)[None, :]
            total += tl.where(in_weight, inputs.to(tl.float32) * weights.to(tl.float32), 0.0)
        corner = advance(corner, BOX, extents)
    return total


@triton.jit(do_not_specialize=["bundle_stride", "bias_stride"])
def convolve(
    input,
    weight,
    bias,
    residual,
    output,
    programs,  # (row tiles, bundles, *phases, column tiles)
    rows,  # (batch, *positions of a phase)
    input_sizes,
    output_sizes,
    offsets,
    shifts,  # by which a folded axis starts early, so that its first phase starts at tap 0
    channels,
    strides,
    bundle_stride,  # of the weight
    bias_stride,
    slope,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    REPAIR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):
    RANK: tl.constexpr = len(AXES)
    rows, offsets = decode(rows, INDEX), decode(offsets, INDEX)
    input_strides, weight_strides = strides_of(strides.input, INDEX), strides_of(strides.weight, INDEX)
    # Programs that read the same inputs are neighbours, so that all but the first find them in L2.
    program = unravel(tl.program_id(0).to(INDEX), decode(programs, INDEX))
    row_tile, bundle, phase, column_tile = program[0], program[1], program[2:-1], program[-1]
    first_row, first_channel = row_tile * TILE.rows, column_tile * TILE.channels
    bundle_input, bundle_output = bundle * channels.input, bundle * channels.output
    output_width = tl.minimum(channels.all_outputs - bundle_output, channels.output)

    row = unravel(first_row + tl.arange(0, TILE.rows), rows)
    column = tl.arange(0, TILE.phases * TILE.channels).to(INDEX)
    column_phase = unravel(column // TILE.channels, TILE.fold)
    channel = first_channel + column % TILE.channels
    # Rows and columns past the end repeat earlier ones, which spares the loop their masks.
    RUN: tl.constexpr = 1 if ACCESS.weight.along_rows else ACCESS.weight.run
    channel = tl.where(channel < output_width, channel, channel % RUN)
    sample = tl.minimum(row[0], rows[0] - 1)
    window_start = sample * input_strides.outer + bundle_input * input_strides.channel
    filter_start = bundle * bundle_stride + channel * weight_strides.outer
    window_corner, first_tap, extents = (), (), ()
    for dim in tl.static_range(RANK):
        start = phase[dim] - offsets[dim]
        tap = _first_tap(start, AXES[dim])
        origin = (start + tap * AXES[dim].dilation) // AXES[dim].upsample
        window_corner = window_corner + (row[1 + dim] * AXES[dim].stride + origin,)
        first_tap = first_tap + (tap + column_phase[dim],)
        extents = extents + ((AXES[dim].taps + AXES[dim].period - 1 - tap) // AXES[dim].period,)
        window_start += window_corner[dim] * input_strides.spatial[dim]
        filter_start += first_tap[dim] * weight_strides.spatial[dim]
    extents = extents + (tl.minimum(channels.all_inputs - bundle_input, channels.input).to(INDEX),)

    windows = Windows(input, input_strides, decode(input_sizes, INDEX), window_start, window_corner)
    filters = Filters(weight, weight_strides, filter_start, first_tap, channel)
    lanes = unravel(tl.arange(0, TILE.depth), TILE.box)
    total = _sum_over_windows(windows, filters, extents, lanes, TILE.box, AXES, TILE, ACCESS, None)
    if REPAIR is not None:
        # Bundling and folding pad the weight with zeros, and 0 · Inf would put a NaN in an output whose
        # window holds none. So a tile with a NaN is summed again, slowly, without those zeros.
        checksum = tl.sum(total)
        if checksum != checksum:
            lane = unravel(tl.arange(0, 1), REPAIR.box)
            total = _sum_over_windows(
                windows, filters, extents, lane, REPAIR.box, AXES, TILE, REPAIR.access, REPAIR.group
            )

    # Folded phases become rows again, which puts neighbouring positions side by side for the store.
    total = tl.reshape(total, (TILE.rows * TILE.phases, TILE.channels))
    unfolded = tl.arange(0, TILE.rows * TILE.phases)
    row = unravel(first_row + unfolded // TILE.phases, rows)
    row_phase = unravel(unfolded % TILE.phases, TILE.fold)
    position, position_exists = (row[0],), row[0] < rows[0]
    output_sizes, shifts = decode(output_sizes, INDEX), decode(shifts, INDEX)
    for dim in tl.static_range(RANK):
        coordinate = row[1 + dim]
        if AXES[dim].upsample > 1:
            coordinate = coordinate * AXES[dim].upsample + row_phase[dim] + (phase[dim] - shifts[dim])
            position_exists &= within(coordinate, output_sizes[dim]) & (row_phase[dim] < AXES[dim].upsample)
        position = position + (coordinate,)
    channel = first_channel + tl.arange(0, TILE.channels)
    channel_exists = channel < output_width
    exists = position_exists[:, None] & channel_exists[None, :]
    channel += bundle_output

    if bias is not None:
        total += tl.load(bias + channel * bias_stride, channel_exists, 0.0).to(tl.float32)[None, :]
    if residual is not None:
        steps = strides_of(strides.residual, INDEX)
        added = load(residual, offset_of(position, steps), channel * steps.channel, exists, ACCESS.residual)
        total += added.to(tl.float32)
    steps = strides_of(strides.output, INDEX)
    total = activate(total, ACTIVATION, slope)
    store(output, offset_of(position, steps), channel * steps.channel, total, exists, ACCESS.output)
