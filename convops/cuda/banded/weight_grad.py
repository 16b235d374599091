# mypy: ignore-errors
"""The weight gradient: windowsᵀ @ patches is the band's gradient, and a tap's is the sum of a diagonal."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convops.core.family import Launch
from convops.core.problem import WeightGrad
from convops.cuda.banded import staging, tiles
from convops.cuda.banded.geometry import Geometry, Stacks, Window, packed
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.limits import MULTIPROCESSORS
from convops.cuda.reduction import plan_sum


class Shares(NamedTuple):
    """How many programs share a block of taps."""

    by_chunk: int
    by_patch: int


@triton.jit
def _diagonal_sums(products, CAREFUL: tl.constexpr):
    """sums[a, Q + d] = Σ products[a, p, q] over q − p = d, for P ≤ Q.

    Rotating each row by its p lines the diagonals up, two to a column: one has wrapped around the edge.
    Multiplying tells them apart in half the instructions of selecting, but lets a NaN into both.
    """
    Q: tl.constexpr = products.shape[2]
    q = tl.arange(0, products.shape[1])[None, :, None] + tl.arange(0, Q)[None, None, :]
    rotated = tl.gather(products, tl.broadcast_to(q % Q, products.shape), 2)
    if CAREFUL:
        wrapped, straight = tl.where(q >= Q, rotated, 0.0), tl.where(q < Q, rotated, 0.0)
    else:
        wrapped, straight = rotated * (q >= Q).to(tl.float32), rotated * (q < Q).to(tl.float32)
    sums = tl.join(tl.sum(wrapped, 1), tl.sum(straight, 1))
    return tl.reshape(tl.permute(sums, (0, 2, 1)), (products.shape[0], 2 * Q))


@triton.jit
def _fold(
    products, shift, CHUNK: tl.constexpr, PATCH: tl.constexpr, TAPS: tl.constexpr, CAREFUL: tl.constexpr
):
    """Sum the products of a chunk's positions with a patch's into the taps that join them.

    Their first positions meet at the tap `shift`.
    """
    by_column = tl.permute(tl.reshape(products, (CHUNK[0], CHUNK[1], PATCH[0], PATCH[1])), (2, 0, 3, 1))
    sums = _diagonal_sums(tl.reshape(by_column, (PATCH[0] * CHUNK[0], PATCH[1], CHUNK[1])), CAREFUL)

    # Rows likewise. What is left is small enough for one gather to rotate them and to place the columns.
    patch_row, row = tl.arange(0, PATCH[0])[:, None, None], tl.arange(0, CHUNK[0])[None, :, None]
    row -= shift[0]
    chunk_row = (row & (CHUNK[0] - 1)) + patch_row
    diagonal = tl.arange(0, TAPS[1])[None, None, :] + CHUNK[1] - shift[1]
    index = (patch_row * CHUNK[0] + chunk_row % CHUNK[0]) * (2 * CHUNK[1]) + (diagonal & (2 * CHUNK[1] - 1))
    terms = tl.gather(tl.reshape(sums, (sums.numel,)), tl.reshape(index, (index.numel,)), 0)
    terms = tl.reshape(terms, index.shape)
    wrapped = tl.sum(tl.where(chunk_row >= CHUNK[0], terms, 0.0), 0, keep_dims=True)
    straight = tl.sum(tl.where(chunk_row < CHUNK[0], terms, 0.0), 0, keep_dims=True)
    row += tl.arange(0, TAPS[0] // CHUNK[0])[:, None, None] * CHUNK[0]
    met = (row >= -CHUNK[0]) & (row < CHUNK[0]) & (diagonal >= 0) & (diagonal < 2 * CHUNK[1])
    return tl.reshape(tl.where(met, tl.where(row < 0, wrapped, straight), 0.0), TAPS)


@triton.jit
def _careful_products(source, target, stacks, share, in_chunk, in_piece, FORM: tl.constexpr):
    """Products with grad_output's own elements only, a patch at a time. A tensor is (start, plane)."""
    products = tl.zeros((in_chunk[2].shape[1], in_piece[2].shape[1]), tl.float32)
    for patch in range((share[1] - share[0]) * FORM.stack):
        corner = tiles.corner_of(share[0] + patch // FORM.stack, patch % FORM.stack, stacks, FORM)
        inputs = tl.trans(tiles.load(*source, corner, in_chunk, FORM)).to(tl.float32)
        pointers, inside = tiles.locate(*target, corner, in_piece, FORM)
        inside &= tiles.in_row(*target, corner, in_piece, FORM)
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
    source_plane = tiles.unpacked_plane(source_plane, INDEX)
    target_plane = tiles.unpacked_plane(target_plane, INDEX)
    stacks = Stacks(*tiles.unpacked(stacks))
    window = Window(*tiles.unpacked(window))
    shares = Shares(*tiles.unpacked(shares))
    ROWS: tl.constexpr = FORM.patch_rows
    COLUMNS: tl.constexpr = FORM.patch_columns

    parts, blocks_across = shares.by_chunk * shares.by_patch, tl.cdiv(window.tap_columns, TAPS[1])
    blocks = tl.cdiv(window.tap_rows, TAPS[0]) * blocks_across
    part, block = tl.program_id(0) % parts, tl.program_id(0) // parts
    channel, block = block // blocks, block % blocks
    tap_row, tap_column = block // blocks_across * TAPS[0], block % blocks_across * TAPS[1]
    source = tiles.channel_start(source, source_plane, channel, FORM)
    target = tiles.channel_start(target, target_plane, channel, FORM)
    x, y = (source, source_plane), (target, target_plane)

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
    # Hoisted out of this loop, the fold's masks would take as many registers as the products.
    for chunk in tl.range(
        part % shares.by_chunk, chunks_down * chunks_across, shares.by_chunk, disable_licm=True
    ):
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
            inputs, grads = tiles.load(*x, corner, position, FORM), tiles.load(*y, corner, in_patch, FORM)
            products = tl.dot(tl.trans(inputs), grads, products)
        shift = row_shift + row, column_shift + vector * FORM.vector
        folded = _fold(products, shift, CHUNK, (ROWS, COLUMNS), TAPS, CAREFUL=False)

        if not tiles.is_finite(folded):
            # An Inf or NaN may have met the zeros where a patch overhangs y. Sum again without them.
            folded = tl.zeros_like(folded)
            for n in range(0, ROWS * COLUMNS, tiles.FEW):
                _, piece, lane = tiles.rectangle(1, tiles.FEW, FORM)
                in_piece = n // COLUMNS, n % COLUMNS // FORM.vector + piece, lane
                piece_products = _careful_products(x, y, stacks, (begin, end), position, in_piece, FORM)
                piece_shift = shift[0] - n // COLUMNS, shift[1] - n % COLUMNS
                folded += _fold(piece_products, piece_shift, CHUNK, (1, tiles.FEW), TAPS, CAREFUL=True)
        sums += folded

    tap_rows, tap_columns = (
        tap_row + tl.arange(0, TAPS[0])[:, None],
        tap_column + tl.arange(0, TAPS[1])[None, :],
    )
    # With one input channel to a filter, the weight is contiguous in either layout.
    channels = tl.num_programs(0) // (parts * blocks)
    result += (
        (part * channels + channel).to(tl.int64) * window.tap_rows + tap_rows
    ) * window.tap_columns + tap_columns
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
        # A small plane gives a chunk too few steps to fill a pipeline.
        stages = 1 if math.prod(problem.grad_output.shape[2:]) <= 256 else 3
        return Tiling((8, 16), (8, 16), (32, 32), 64, 8, stages), Tiling((4, 16), (4, 16), (32, 32), 64, 4, 3)
    if problem.grad_weight.shape[-1] <= 32:
        return Tiling((1, 32), (1, 64), (1, 32), 64, 4, 3), Tiling((1, 32), (1, 64), (1, 32), 128, 4, 2)
    return Tiling((1, 64), (1, 64), (1, 128), 64, 4, 3), Tiling((1, 64), (1, 64), (1, 64), 64, 4, 3)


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
    # This depends on the weight alone, so that no length or batch size compiles for another result dtype.
    shared = owners < 2 * MULTIPROCESSORS
    by_chunk, by_patch = _shares(geometry, tiling, owners) if shared else (1, 1)
    parts = by_chunk * by_patch
    arguments = {
        **geometry.arguments(),
        "shares": packed(Shares(by_chunk, by_patch)),
        "TAPS": tiling.taps,
        "CHUNK": tiling.chunk,
        "STACKS": tiling.patches // geometry.stack,
    }
    launch = correlate = KernelLaunch(
        banded_weight_grad, (owners * parts,), arguments, tiling.warps, tiling.stages
    )
    if shared:
        sum_parts = plan_sum(parts, weight)

        def launch(input, grad_output, grad_weight):
            partials = scratch((parts, *weight.shape), torch.float32, input.device)
            correlate(input, grad_output, partials)
            sum_parts(partials, grad_weight)

    return staging.around(launch, geometry, (problem.input, problem.grad_output), None)
