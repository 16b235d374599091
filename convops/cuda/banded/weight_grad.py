# mypy: ignore-errors
"""The weight gradient: windowsᵀ @ patches is the gradient of the band, and a tap's is the sum of a diagonal."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convops.cuda.banded import staging, tiles
from convops.cuda.banded.geometry import Geometry, Plane, Stacks, Window, packed
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.limits import MULTIPROCESSORS
from convops.cuda.reduction import plan_sum
from convops.family import Launch
from convops.problem import WeightGrad


class Shares(NamedTuple):
    """How many programs share a block of taps, and where they write it."""

    by_chunk: int
    by_patch: int
    part_stride: int


@triton.jit
def _diagonal_sums(products, shift, TAPS: tl.constexpr):
    """sums[a, t] = Σ products[a, p, q] over q − p + shift = t.

    Rotating each row by its p lines the diagonals up, two to a column: one has wrapped around the edge.
    """
    A: tl.constexpr = products.shape[0]
    P: tl.constexpr = products.shape[1]
    Q: tl.constexpr = products.shape[2]
    KEPT: tl.constexpr = min(Q, TAPS)
    # A gather's lanes take its own axis and then the first, so this keeps each sum inside one thread.
    LANES: tl.constexpr = max(32 // Q, 1)
    products = tl.reshape(products, (LANES, A // LANES, P, Q))
    q = ((tl.arange(0, KEPT) - shift) & (Q - 1))[None, None, None, :] + tl.arange(0, P)[None, None, :, None]
    rotated = tl.gather(products, tl.broadcast_to(q & (Q - 1), (LANES, A // LANES, P, KEPT)), 3)
    straight = tl.reshape(tl.sum(tl.where(q < Q, rotated, 0.0), 2), (A, 1, KEPT))
    wrapped = tl.reshape(tl.sum(tl.where(q < Q, 0.0, rotated), 2), (A, 1, KEPT))
    diagonal = tl.reshape(tl.arange(0, TAPS), (1, TAPS // KEPT, KEPT)) - shift
    sums = tl.where(diagonal < 0, wrapped, straight)
    return tl.reshape(tl.where((diagonal >= -Q) & (diagonal < Q), sums, 0.0), (A, TAPS))


@triton.jit
def _fold(products, row_shift, column_shift, CHUNK: tl.constexpr, PATCH: tl.constexpr, TAPS: tl.constexpr):
    """Sum the products of a chunk's positions with a patch's into the taps that join them."""
    by_column = tl.permute(tl.reshape(products, (CHUNK[0], CHUNK[1], PATCH[0], PATCH[1])), (2, 0, 3, 1))
    by_column = tl.reshape(by_column, (PATCH[0] * CHUNK[0], PATCH[1], CHUNK[1]))
    sums = _diagonal_sums(by_column, column_shift.to(tl.int32), TAPS[1])
    if TAPS[0] > 1:
        by_row = tl.permute(tl.reshape(sums, (PATCH[0], CHUNK[0], TAPS[1])), (2, 0, 1))
        sums = tl.trans(_diagonal_sums(by_row, row_shift.to(tl.int32), TAPS[0]))
    return sums


@triton.jit
def _careful_products(source, target, stacks, begin, end, in_chunk, in_patch, FORM: tl.constexpr):
    """The products, a patch at a time and only with grad_output's own elements. A tensor is (start, plane)."""
    products = tl.zeros((in_chunk[2].shape[1], in_patch[2].shape[1]), tl.float32)
    for patch in range(0, (end - begin) * FORM.stack):
        corner = tiles.corner_of(begin + patch // FORM.stack, patch % FORM.stack, stacks, FORM)
        inputs = tl.trans(tiles.load(*source, corner, in_chunk, FORM)).to(tl.float32)
        pointers, inside = tiles.locate(*target, corner, in_patch, FORM)
        inside &= tiles.in_row(*target, corner, in_patch, FORM)
        products += tl.where(inside, inputs * tl.load(pointers, inside, 0.0).to(tl.float32), 0.0)
    return products


@triton.jit
def banded_weight_grad(
    source,
    target,
    result,
    source_plane,
    target_plane,
    stacks,
    window,
    shares,
    FORM: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
    STACKS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program owns a block of TAPS of one channel, and a share of the work of summing it.

    For each CHUNK of the window that those taps meet, it multiplies STACKS stacks at a time, then folds
    the diagonals. Programs that share by chunk read the same data at the same time, so L2 serves them.
    """
    source_plane = Plane(*tiles.unpacked(source_plane, INDEX))
    target_plane = Plane(*tiles.unpacked(target_plane, INDEX))
    stacks = Stacks(*tiles.unpacked(stacks, INDEX))
    window = Window(*tiles.unpacked(window, INDEX))
    shares = Shares(*tiles.unpacked(shares, INDEX))
    ROWS: tl.constexpr = FORM.patch_rows
    COLUMNS: tl.constexpr = FORM.patch_columns

    parts, blocks_across = shares.by_chunk * shares.by_patch, tl.cdiv(window.tap_columns, TAPS[1])
    blocks = tl.cdiv(window.tap_rows, TAPS[0]) * blocks_across
    part, block = tl.program_id(0) % parts, tl.program_id(0) // parts
    channel, block = block // blocks, block % blocks
    tap_row, tap_column = block // blocks_across * TAPS[0], block % blocks_across * TAPS[1]
    source = tiles.channel_start(source, source_plane, channel, FORM)
    target = tiles.channel_start(target, target_plane, channel, FORM)

    row_shift = window.row_shift - tap_row
    column_shift = window.column_shift + target[1] - source[1] - tap_column
    first_row = tl.maximum(-row_shift, 0)
    first_vector = tl.maximum(-column_shift, 0) // FORM.vector
    end_row = tl.minimum(TAPS[0] + ROWS - 1 - row_shift, window.rows)
    end_column = tl.minimum(TAPS[1] + COLUMNS - 1 - column_shift, window.vectors * FORM.vector)
    chunks_down = tl.cdiv(tl.maximum(end_row - first_row, 0), CHUNK[0])
    chunks_across = tl.cdiv(tl.maximum(end_column - first_vector * FORM.vector, 0), CHUNK[1])

    in_chunk, in_patch = tiles.rectangle(CHUNK[0], CHUNK[1], FORM), tiles.rectangle(ROWS, COLUMNS, FORM)
    sums = tl.zeros(TAPS, tl.float32)
    for chunk in range(part % shares.by_chunk, chunks_down * chunks_across, shares.by_chunk):
        row = first_row + chunk // chunks_across * CHUNK[0]
        vector = first_vector + chunk % chunks_across * (CHUNK[1] // FORM.vector)
        position = in_chunk[0] + (window.top + row), in_chunk[1] + (window.left + vector), in_chunk[2]

        # Skip the rows of patches for which the whole chunk is padding.
        begin, end = 0, stacks.total
        if FORM.rank == 2:
            in_a_row = stacks.images * stacks.across
            begin = tl.maximum(ROWS - CHUNK[0] - window.top - row, 0) // ROWS * in_a_row
            end = tl.cdiv(tl.maximum(source_plane.height - window.top - row, 0), ROWS)
            end = tl.minimum(end, stacks.total // in_a_row) * in_a_row
        length = tl.cdiv(tl.maximum(end - begin, 0), shares.by_patch * STACKS) * STACKS
        begin += part // shares.by_chunk * length
        end = tl.minimum(begin + length, end)

        products = tl.zeros((CHUNK[0] * CHUNK[1], ROWS * COLUMNS), tl.float32)
        for first in range(begin, end, STACKS):
            corner = tiles.corners(first, STACKS, stacks, FORM)
            inputs = tiles.load(source, source_plane, corner, position, FORM)
            products = tl.dot(
                tl.trans(inputs), tiles.load(target, target_plane, corner, in_patch, FORM), products
            )
        shift = row_shift + row, column_shift + vector * FORM.vector
        folded = _fold(products, *shift, CHUNK, (ROWS, COLUMNS), TAPS)

        if not tiles.is_finite(folded):
            # An Inf or NaN may have met the zeros where a patch overhangs grad_output. Sum again without them.
            folded = tl.zeros_like(folded)
            for n in range(0, ROWS * COLUMNS, tiles.CAREFUL):
                _, piece, lane = tiles.rectangle(1, tiles.CAREFUL, FORM)
                in_piece = n // COLUMNS, n % COLUMNS // FORM.vector + piece, lane
                part_products = _careful_products(
                    (source, source_plane),
                    (target, target_plane),
                    stacks,
                    begin,
                    end,
                    position,
                    in_piece,
                    FORM,
                )
                folded += _fold(
                    part_products,
                    shift[0] - n // COLUMNS,
                    shift[1] - n % COLUMNS,
                    CHUNK,
                    (1, tiles.CAREFUL),
                    TAPS,
                )
        sums += folded

    tap_rows, tap_columns = (
        tap_row + tl.arange(0, TAPS[0])[:, None],
        tap_column + tl.arange(0, TAPS[1])[None, :],
    )
    # With one input channel to a filter, the weight is contiguous in either layout.
    result += (
        part * shares.part_stride + (channel * window.tap_rows + tap_rows) * window.tap_columns + tap_columns
    )
    tl.store(result, sums.to(result.dtype.element_ty), tiles.is_tap(tap_rows, tap_columns, window))


class Tiling(NamedTuple):
    patch: tuple[int, int]
    chunk: tuple[int, int]  # of the window
    taps: tuple[int, int]  # to a program
    patches: int  # to a step
    warps: int
    stages: int


def tilings(problem: WeightGrad) -> tuple[Tiling, ...]:
    """The default, then the others worth timing."""
    if problem.rank == 2:
        return Tiling((8, 16), (8, 16), (32, 32), 64, 8, 3), Tiling((4, 16), (8, 16), (32, 32), 32, 4, 4)
    if problem.grad_weight.shape[-1] <= 32:
        return Tiling((1, 32), (1, 64), (1, 32), 128, 4, 2), Tiling((1, 32), (1, 64), (1, 32), 64, 4, 3)
    return Tiling((1, 64), (1, 128), (1, 128), 64, 4, 3), Tiling((1, 64), (1, 64), (1, 64), 64, 4, 3)


def _shares(geometry: Geometry, tiling: Tiling, owners: int) -> tuple[int, int]:
    """The programs to a block of taps, by chunk and by patch: enough to fill the card, if the sums allow."""
    window, weights = geometry.window, geometry.problem.grad_weight.numel
    # A partial sum is 4 bytes written and 4 read. Together they stay under 5% of the 16-bit operands.
    affordable = (geometry.source.numel + geometry.target.numel) * 2 // (20 * 8 * weights)
    parts = max(min(triton.cdiv(4 * MULTIPROCESSORS, owners), affordable), 1)
    rows = min(window.rows, tiling.taps[0] + tiling.patch[0] - 1)
    columns = min(window.vectors * geometry.vector, tiling.taps[1] + tiling.patch[1] - 1)
    chunks = triton.cdiv(rows, tiling.chunk[0]) * triton.cdiv(columns, tiling.chunk[1])
    by_chunk = max((n for n in range(1, min(parts, chunks) + 1) if chunks % n == 0), default=1)
    # Fewer than four steps would not pay for folding the diagonals.
    return by_chunk, max(min(parts // by_chunk, geometry.tiles // 4), 1)


def plan(problem: WeightGrad, tiling: Tiling) -> Launch:
    geometry, weight = Geometry(problem, tiling.patch, tiling.patches), problem.grad_weight
    (rows, columns), (block_rows, block_columns) = geometry.taps, tiling.taps
    owners = problem.groups * triton.cdiv(rows, block_rows) * triton.cdiv(columns, block_columns)
    by_chunk, by_patch = _shares(geometry, tiling, owners)
    parts = by_chunk * by_patch
    arguments = {
        **geometry.arguments(),
        "shares": packed(Shares(by_chunk, by_patch, weight.numel)),
        "TAPS": tiling.taps,
        "CHUNK": tiling.chunk,
        "STACKS": tiling.patches // geometry.stack,
    }
    launch = correlate = KernelLaunch(
        banded_weight_grad, (owners * parts,), arguments, tiling.warps, tiling.stages
    )
    if parts > 1:
        sum_parts = plan_sum(parts, weight)

        def launch(input, grad_output, grad_weight):
            partials = scratch((parts, *weight.shape), torch.float32, input.device)
            correlate(input, grad_output, partials)
            sum_parts(partials, grad_weight)

    return staging.around(launch, geometry, (problem.input, problem.grad_output), None)
