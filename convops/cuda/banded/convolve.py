# mypy: ignore-errors
"""The forward convolution, and the adjoint, which at stride 1 is one with the filter reversed."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from convops.core.family import Launch
from convops.core.problem import Conv
from convops.cuda.banded import staging, tiles
from convops.cuda.banded.geometry import WIDEST, Geometry, Stacks, Window, packed
from convops.cuda.epilogue import activate
from convops.cuda.launch import KernelLaunch, scratch


class Filter(NamedTuple):
    """Where the band is read from: the weight, in elements, or a table of shifted copies, in vectors."""

    first: int  # the offset of tap (0, 0)
    channel_stride: int
    copy_stride: int
    row_stride: int
    width: int


@triton.jit
def _window_positions(first, COUNT: tl.constexpr, window, FORM: tl.constexpr):
    """(row, vector, lane) of COUNT positions of the window, in row-major order from the vector `first`."""
    position = tl.arange(0, COUNT)[None, :]
    row, vector = 0, first + position // FORM.vector
    if FORM.rank == 2:
        row = (vector.to(tl.uint32) // window.vectors.to(tl.uint32)).to(tl.int32)
        vector -= row * window.vectors
    return row, vector, position % FORM.vector


@triton.jit
def _load_window(start, plane, corner, window, position, FORM: tl.constexpr):
    row, vector, lane = position
    return tiles.load(start, plane, corner, (window.top + row, window.left + vector, lane), FORM)


@triton.jit
def _load_band(taps, filter, window, column_shift, position, FORM: tl.constexpr, STEP: tl.constexpr):
    """The band for some positions of the window, with a row for each of the patch; and where it has taps."""
    in_patch = tl.arange(0, FORM.patch_rows * FORM.patch_columns)[:, None]
    # With %, Triton would see a reversed filter as contiguous along the patch and lay its lanes that way,
    # which leaves each thread many positions of the window to take apart instead of one.
    patch_row, patch_column = in_patch // FORM.patch_columns, in_patch & (FORM.patch_columns - 1)
    row, vector, lane = position
    tap_row = row + window.row_shift - patch_row
    tap_column = vector * FORM.vector + lane + column_shift
    is_tap = tiles.is_tap(tap_row, tap_column - patch_column, window)
    if STEP is not None:
        taps += tap_row * filter.row_stride + tap_column.to(tl.int64) * STEP
        band = tl.load(taps + patch_column.to(tl.int64) * -STEP, is_tap, 0.0)
    else:
        lead = -column_shift & (FORM.vector - 1)
        vector += (column_shift + lead) // FORM.vector - patch_column // FORM.vector
        offset = patch_column % FORM.vector * filter.copy_stride + tap_row * filter.row_stride + vector
        in_table = tiles.below(tap_row, window.tap_rows) & tiles.below(vector, filter.width)
        band = tl.load(taps + (offset * FORM.vector + lane), in_table, 0.0)
    return band, is_tap


@triton.jit
def _is_whole(start, plane, corner, vector, FORM: tl.constexpr):
    column = (corner[2] + vector) * FORM.vector - start[1]
    return (column >= 0) & (column + FORM.vector <= plane.width)


@triton.jit
def _store_row_ends(start, plane, corner, values, FORM: tl.constexpr):
    """Lane by lane, the vectors that a ragged row shares with its neighbours."""
    VECTORS: tl.constexpr = FORM.patch_columns // FORM.vector
    vector = tl.arange(0, VECTORS)[None, :]
    pointers, touches = tiles.locate(start, plane, corner, (0, vector, 0), FORM)
    shared = ~_is_whole(start, plane, corner, vector, FORM)
    by_last_bit = tl.split(tl.reshape(values, (values.shape[0], VECTORS, 2, 2, 2)))
    for lane in tl.static_range(8):
        value = tl.split(tl.split(by_last_bit[lane % 2])[lane // 2 % 2])[lane // 4]
        ours = shared & tiles.in_row(start, plane, corner, (0, vector, lane), FORM)
        tl.store(pointers + lane, value, touches & ours)


@triton.jit
def _finish(total, corner, target, residual, slope, FORM: tl.constexpr, ACTIVATION: tl.constexpr):
    """Add the residual, activate and store. Each of the two tensors is (start, plane)."""
    position = tiles.rectangle(FORM.patch_rows, FORM.patch_columns, FORM)
    if len(residual) > 0:
        pointers, touches = tiles.locate(*residual, corner, position, FORM)
        total += tl.load(pointers, touches, 0.0).to(tl.float32)
    pointers, touches = tiles.locate(*target, corner, position, FORM)
    values = activate(total, ACTIVATION, slope).to(pointers.dtype.element_ty)
    if FORM.ragged:
        tl.store(pointers, values, touches & _is_whole(*target, corner, position[1], FORM))
        _store_row_ends(*target, corner, values, FORM)
    else:
        tl.store(pointers, values, touches)


@triton.jit(do_not_specialize=["bias_stride"])
def banded_convolve(
    source,
    taps,
    bias,
    residual,
    target,
    source_plane,
    residual_plane,
    target_plane,
    stacks,
    window,
    filter,
    bias_stride,
    slope,
    FORM: tl.constexpr,
    STEP: tl.constexpr,
    STACKS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program owns STACKS stacks of one channel, and walks their windows DEPTH positions at a time.

    Its patches lie side by side in successive images, so they share the rows of the window that fall in
    the padding, and it skips those. A channel's programs are neighbours, which keeps its input in L2.
    `taps` is the weight, whose columns lie STEP apart, or without a STEP the table of `shift_filter`.
    """
    source_plane = tiles.unpacked_plane(source_plane, INDEX)
    target_plane = tiles.unpacked_plane(target_plane, INDEX)
    stacks = Stacks(*tiles.unpacked(stacks))
    window = Window(*tiles.unpacked(window))
    filter = Filter(*tiles.unpacked(filter, INDEX))

    programs = tl.cdiv(stacks.total, STACKS)
    channel, first_stack = tl.program_id(0) // programs, tl.program_id(0) % programs * STACKS
    end_stack = tl.minimum(first_stack + STACKS, stacks.total)
    source = tiles.channel_start(source, source_plane, channel, FORM)
    target = tiles.channel_start(target, target_plane, channel, FORM)
    taps += (filter.first + channel * filter.channel_stride) * (FORM.vector if STEP is None else 1)
    column_shift = window.column_shift + target[1] - source[1]
    added = ()
    if residual is not None:
        residual_plane = tiles.unpacked_plane(residual_plane, INDEX)
        added = tiles.channel_start(residual, residual_plane, channel, FORM), residual_plane
    initial = 0.0 if bias is None else tl.load(bias + channel * bias_stride).to(tl.float32)

    begin, end = 0, window.vectors
    if FORM.rank == 2:
        highest = tiles.corner_of(first_stack, 0, stacks, FORM)[1] + window.top
        lowest = tiles.corner_of(end_stack - 1, 0, stacks, FORM)[1] + window.top
        begin = tl.maximum(-lowest, 0) * window.vectors
        end = tl.minimum(source_plane.height - highest, window.rows) * window.vectors

    AREA: tl.constexpr = FORM.patch_rows * FORM.patch_columns
    corner = tiles.corners(first_stack, STACKS, stacks, FORM)
    total = tl.full((STACKS * FORM.stack, AREA), initial, tl.float32)
    for first in range(begin, end, DEPTH // FORM.vector):
        position = _window_positions(first, DEPTH, window, FORM)
        inputs = _load_window(source, source_plane, corner, window, position, FORM)
        band, _ = _load_band(taps, filter, window, column_shift, position, FORM, STEP)
        total = tl.dot(inputs, tl.trans(band), total)

    if tiles.is_finite(total):
        _finish(total, corner, (target, target_plane), added, slope, FORM, ACTIVATION)
    else:
        # An Inf or NaN times the band's zeros has spoilt its whole patch. Sum each again without them.
        for patch in range((end_stack - first_stack) * FORM.stack):
            one = tiles.corner_of(first_stack + patch // FORM.stack, patch % FORM.stack, stacks, FORM)
            terms = tl.zeros((AREA, tiles.FEW), tl.float32)
            for first in range(begin, end, tiles.FEW // FORM.vector):
                position = _window_positions(first, tiles.FEW, window, FORM)
                values = _load_window(source, source_plane, one, window, position, FORM).to(tl.float32)
                factors, is_tap = _load_band(taps, filter, window, column_shift, position, FORM, STEP)
                terms += tl.where(is_tap, values * factors.to(tl.float32), 0.0)
            sums = initial + tl.sum(terms, 1)[None, :]
            _finish(sums, one, (target, target_plane), added, slope, FORM, ACTIVATION)


@triton.jit
def shift_filter(weight, table, filter, shifted, window, STEP: tl.constexpr, COPIES: tl.constexpr):
    """table[channel, copy, row, i] = the tap (row, i − copy − lead), or zero; a program fills a channel.

    Each row of the band is the one before it moved by one element, so no one copy of the filter could be
    read in aligned vectors for all of them. The lead aligns the copies with the window.
    """
    filter = Filter(*tiles.unpacked(filter, tl.int64))
    shifted = Filter(*tiles.unpacked(shifted))
    window = Window(*tiles.unpacked(window))
    channel = tl.program_id(0).to(tl.int64)
    weight += filter.first + channel * filter.channel_stride
    table += channel * shifted.channel_stride * COPIES
    lead = -window.column_shift & (COPIES - 1)
    for first in range(0, shifted.channel_stride, 128):
        vector, lane = first + tl.arange(0, 128)[:, None], tl.arange(0, COPIES)[None, :]
        copy, row = vector // shifted.copy_stride, vector % shifted.copy_stride // shifted.width
        column = vector % shifted.width * COPIES + lane - copy - lead
        pointers = weight + row * filter.row_stride + column.to(tl.int64) * STEP
        tap = tl.load(pointers, tiles.is_tap(row, column, window), 0.0)
        tl.store(table + vector * COPIES + lane, tap, vector < shifted.channel_stride)


class Tiling(NamedTuple):
    patch: tuple[int, int]
    patches: int  # to a program
    depth: int  # positions of the window to a step
    warps: int
    stages: int


def tilings(problem: Conv) -> tuple[Tiling, ...]:
    """The default, then the others worth timing."""
    if problem.rank == 2:
        # The squarer a patch, the smaller its window, and so the fewer of the band's zeros are multiplied.
        return Tiling((8, 16), 128, 64, 8, 3), Tiling((8, 16), 64, 64, 4, 3), Tiling((4, 16), 128, 32, 4, 4)
    taps, offset = problem.weight.shape[-1], problem.offset[0]
    lead = (offset - taps + 1 if problem.transposed else -offset) % WIDEST
    in_phase = (problem.input.shape[-1] - problem.output.shape[-1]) % WIDEST == 0
    # One or two steps cover these windows, which leaves nothing to pipeline.
    if in_phase and lead + taps <= 33:
        return Tiling((1, 32), 128, 64, 4, 1), Tiling((1, 32), 64, 64, 4, 1), Tiling((1, 64), 64, 32, 4, 3)
    if taps <= 48:
        return Tiling((1, 64), 128, 64, 4, 1), Tiling((1, 32), 128, 32, 4, 3), Tiling((1, 64), 64, 32, 4, 3)
    return Tiling((1, 64), 128, 64, 4, 3), Tiling((1, 128), 128, 64, 8, 3), Tiling((1, 64), 64, 64, 4, 3)


def _weight_as_filter(problem: Conv) -> tuple[Filter, int]:
    """The weight, reversed for the adjoint, and its column stride."""
    shape, strides, _ = problem.weight
    steps = [stride if n > 1 else 0 for n, stride in zip(shape[2:], strides[2:], strict=True)]
    first = 0
    if problem.transposed:
        first = sum((n - 1) * step for n, step in zip(shape[2:], steps, strict=True))
        steps = [-step for step in steps]
    return Filter(first, strides[0], 0, [0, *steps][-2], shape[-1]), steps[-1]


def _table(geometry: Geometry, tiling: Tiling) -> Filter | None:
    """Shifted copies of the filter, if they speed up a loop and add under a tenth to the output."""
    copies, window = geometry.vector, geometry.window
    width = triton.cdiv(window.tap_columns + -window.column_shift % copies + copies - 1, copies)
    vectors = copies * window.tap_rows * width
    loops = window.rows * window.vectors * copies > tiling.depth and tiling.stages > 1
    small = 10 * vectors * copies * geometry.problem.groups <= geometry.target.numel
    if geometry.ragged or not loops or not small:  # a ragged row's shift differs from channel to channel
        return None
    return Filter(0, vectors, window.tap_rows * width, width, width)


def plan(problem: Conv, tiling: Tiling) -> Launch:
    geometry = Geometry(problem, tiling.patch, tiling.patches)
    channels, copies = problem.groups, geometry.vector
    filter, step = _weight_as_filter(problem)
    shifted = _table(geometry, tiling)
    arguments = {
        **geometry.arguments(),
        "residual_plane": problem.residual and packed(geometry.plane(problem.residual)),
        "filter": packed(shifted or filter),
        "bias_stride": problem.bias.strides[0] if problem.bias else 0,
        "slope": float(problem.negative_slope),
        "STEP": None if shifted else step,
        "STACKS": tiling.patches // geometry.stack,
        "DEPTH": tiling.depth,
        "ACTIVATION": problem.activation,
    }
    grid = (channels * geometry.tiles,)
    launch = convolve = KernelLaunch(banded_convolve, grid, arguments, tiling.warps, tiling.stages)
    if shifted:
        sizes = {"filter": packed(filter), "shifted": packed(shifted), "window": arguments["window"]}
        shift = KernelLaunch(shift_filter, (channels,), {**sizes, "STEP": step, "COPIES": copies})

        def launch(input, weight, *others):
            table = scratch((channels, shifted.channel_stride * copies), weight.dtype, weight.device)
            shift(weight, table)
            convolve(input, table, *others)

    return staging.around(launch, geometry, (problem.input, None, None, problem.residual), problem.output)
