# mypy: ignore-errors
"""The forward convolution, and the adjoint, which at stride 1 is one with the filter reversed."""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.banded import tiles
from convops.cuda.banded.geometry import Stacks, Window
from convops.cuda.banded.tiles import Position
from convops.cuda.epilogue import activate
from convops.cuda.indexing import decode, unstack


class Band(NamedTuple):
    """Where the band is read from: the weight, in elements, or a table of shifted copies, in vectors."""

    first: int  # the offset of tap (0, 0)
    channel_stride: int
    copy_stride: int
    row_stride: int
    width: int


@triton.jit
def _window_positions(first, COUNT: tl.constexpr, window, FORM: tl.constexpr):
    """COUNT positions of the window, in row-major order from the vector `first`."""
    position = tl.arange(0, COUNT)[None, :]
    row, vector = 0, first + position // FORM.vector
    if FORM.rank == 2:
        row = (vector.to(tl.uint32) // window.vectors.to(tl.uint32)).to(tl.int32)
        vector -= row * window.vectors
    return Position(row, vector, position % FORM.vector)


@triton.jit
def _load_window(channel, corner, window, position, FORM: tl.constexpr):
    position = Position(window.top + position.row, window.left + position.vector, position.lane)
    return tiles.load(channel, corner, position, FORM)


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
def _is_whole(channel, corner, vector, FORM: tl.constexpr):
    column = (corner.vector + vector) * FORM.vector - channel.phase
    return (column >= 0) & (column + FORM.vector <= channel.plane.width)


@triton.jit
def _store_row_ends(channel, corner, values, FORM: tl.constexpr):
    """Lane by lane, the vectors that a ragged row shares with its neighbours."""
    VECTORS: tl.constexpr = FORM.patch_columns // FORM.vector
    vector = tl.arange(0, VECTORS)[None, :]
    pointers, touches = tiles.locate(channel, corner, Position(0, vector, 0), FORM)
    shared = ~_is_whole(channel, corner, vector, FORM)
    lanes = unstack(tl.reshape(values, (values.shape[0], VECTORS, 8)), 1)
    for lane in tl.static_range(len(lanes)):
        ours = shared & tiles.in_row(channel, corner, Position(0, vector, lane), FORM)
        tl.store(pointers + lane, tl.reshape(lanes[lane], (values.shape[0], VECTORS)), touches & ours)


@triton.jit
def _finish(total, corner, target, residual, slope, FORM: tl.constexpr, ACTIVATION: tl.constexpr):
    """Add the residual, activate and store."""
    position = tiles.rectangle(FORM.patch_rows, FORM.patch_columns, FORM)
    if len(residual) > 0:
        pointers, touches = tiles.locate(residual, corner, position, FORM)
        total += tl.load(pointers, touches, 0.0).to(tl.float32)
    pointers, touches = tiles.locate(target, corner, position, FORM)
    values = activate(total, ACTIVATION, slope).to(pointers.dtype.element_ty)
    if FORM.ragged:
        tl.store(pointers, values, touches & _is_whole(target, corner, position.vector, FORM))
        _store_row_ends(target, corner, values, FORM)
    else:
        tl.store(pointers, values, touches)


@triton.jit(do_not_specialize=["bias_stride"])
def banded_convolve(
    source,
    weight,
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
    The weight's columns lie STEP apart. Without a STEP, it is the table of `shift_filter`.
    """
    stacks, window = Stacks(*decode(stacks, tl.int32)), Window(*decode(window, tl.int32))
    filter = Band(*decode(filter, INDEX))
    programs = tl.cdiv(stacks.total, STACKS)
    channel, first_stack = tl.program_id(0) // programs, tl.program_id(0) % programs * STACKS
    end_stack = tl.minimum(first_stack + STACKS, stacks.total)
    source = tiles.channel_of(source, source_plane, channel, FORM, INDEX)
    target = tiles.channel_of(target, target_plane, channel, FORM, INDEX)
    taps = weight + (filter.first + channel * filter.channel_stride) * (FORM.vector if STEP is None else 1)
    column_shift = window.column_shift + target.phase - source.phase
    added = () if residual is None else tiles.channel_of(residual, residual_plane, channel, FORM, INDEX)
    initial = 0.0 if bias is None else tl.load(bias + channel * bias_stride).to(tl.float32)

    begin, end = 0, window.vectors
    if FORM.rank == 2:
        highest = tiles.corner_of(first_stack, 0, stacks, FORM).row + window.top
        lowest = tiles.corner_of(end_stack - 1, 0, stacks, FORM).row + window.top
        begin = tl.maximum(-lowest, 0) * window.vectors
        end = tl.minimum(source.plane.height - highest, window.rows) * window.vectors

    AREA: tl.constexpr = FORM.patch_rows * FORM.patch_columns
    corner = tiles.corners(first_stack, STACKS, stacks, FORM)
    total = tl.full((STACKS * FORM.stack, AREA), initial, tl.float32)
    for first in range(begin, end, DEPTH // FORM.vector):
        position = _window_positions(first, DEPTH, window, FORM)
        inputs = _load_window(source, corner, window, position, FORM)
        band, _ = _load_band(taps, filter, window, column_shift, position, FORM, STEP)
        total = tl.dot(inputs, tl.trans(band), total)

    if tiles.is_finite(total):
        _finish(total, corner, target, added, slope, FORM, ACTIVATION)
    else:
        # An Inf or NaN times the band's zeros has spoilt its whole patch. Sum each again without them.
        for patch in range((end_stack - first_stack) * FORM.stack):
            one = tiles.corner_of(first_stack + patch // FORM.stack, patch % FORM.stack, stacks, FORM)
            terms = tl.zeros((AREA, tiles.FEW), tl.float32)
            for first in range(begin, end, tiles.FEW // FORM.vector):
                position = _window_positions(first, tiles.FEW, window, FORM)
                values = _load_window(source, one, window, position, FORM).to(tl.float32)
                factors, is_tap = _load_band(taps, filter, window, column_shift, position, FORM, STEP)
                terms += tl.where(is_tap, values * factors.to(tl.float32), 0.0)
            sums = initial + tl.sum(terms, 1)[None, :]
            _finish(sums, one, target, added, slope, FORM, ACTIVATION)


@triton.jit
def shift_filter(weight, table, filter, shifted, window, STEP: tl.constexpr, COPIES: tl.constexpr):
    """table[channel, copy, row, i] = the tap (row, i − copy − lead), or zero; a program fills a channel.

    Each row of the band is the one before it moved by one element, so no one copy of the filter could be
    read in aligned vectors for all of them. The lead aligns the copies with the window.
    """
    filter, shifted = Band(*decode(filter, tl.int64)), Band(*decode(shifted, tl.int32))
    window = Window(*decode(window, tl.int32))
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
