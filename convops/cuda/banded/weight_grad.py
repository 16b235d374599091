# mypy: ignore-errors
"""The weight gradient: windowsᵀ @ patches is the band's gradient, and a tap's is the sum of a diagonal."""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.banded import tiles
from convops.cuda.banded.geometry import Stacks, Window
from convops.cuda.banded.tiles import Position
from convops.cuda.indexing import decode


class Shape(NamedTuple):
    rows: int
    columns: int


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
    products = tl.reshape(products, (CHUNK.rows, CHUNK.columns, PATCH.rows, PATCH.columns))
    products = tl.permute(products, (2, 0, 3, 1))
    by_column = tl.reshape(products, (PATCH.rows * CHUNK.rows, PATCH.columns, CHUNK.columns))
    sums = _diagonal_sums(by_column, CAREFUL)

    # Rows likewise. What is left is small enough for one gather to rotate them and to place the columns.
    patch_row, row = tl.arange(0, PATCH.rows)[:, None, None], tl.arange(0, CHUNK.rows)[None, :, None]
    row -= shift.rows
    chunk_row = (row & (CHUNK.rows - 1)) + patch_row
    diagonal = tl.arange(0, TAPS.columns)[None, None, :] + CHUNK.columns - shift.columns
    pair = patch_row * CHUNK.rows + chunk_row % CHUNK.rows
    index = pair * (2 * CHUNK.columns) + (diagonal & (2 * CHUNK.columns - 1))
    terms = tl.gather(tl.reshape(sums, (sums.numel,)), tl.reshape(index, (index.numel,)), 0)
    terms = tl.reshape(terms, index.shape)
    wrapped = tl.sum(tl.where(chunk_row >= CHUNK.rows, terms, 0.0), 0, keep_dims=True)
    straight = tl.sum(tl.where(chunk_row < CHUNK.rows, terms, 0.0), 0, keep_dims=True)
    row += tl.arange(0, TAPS.rows // CHUNK.rows)[:, None, None] * CHUNK.rows
    met = (row >= -CHUNK.rows) & (row < CHUNK.rows) & (diagonal >= 0) & (diagonal < 2 * CHUNK.columns)
    return tl.reshape(tl.where(met, tl.where(row < 0, wrapped, straight), 0.0), TAPS)


@triton.jit
def _careful_products(source, target, stacks, begin, end, in_chunk, in_piece, FORM: tl.constexpr):
    """Products with grad_output's own elements only, a patch at a time."""
    products = tl.zeros((in_chunk.lane.shape[1], in_piece.lane.shape[1]), tl.float32)
    for patch in range((end - begin) * FORM.stack):
        corner = tiles.corner_of(begin + patch // FORM.stack, patch % FORM.stack, stacks, FORM)
        inputs = tl.trans(tiles.load(source, corner, in_chunk, FORM)).to(tl.float32)
        pointers, inside = tiles.locate(target, corner, in_piece, FORM)
        inside &= tiles.in_row(target, corner, in_piece, FORM)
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
    stacks, window = Stacks(*decode(stacks, tl.int32)), Window(*decode(window, tl.int32))
    shares = Shares(*decode(shares, tl.int32))
    ROWS: tl.constexpr = FORM.patch_rows
    COLUMNS: tl.constexpr = FORM.patch_columns

    parts, blocks_across = shares.by_chunk * shares.by_patch, tl.cdiv(window.tap_columns, TAPS.columns)
    blocks = tl.cdiv(window.tap_rows, TAPS.rows) * blocks_across
    part, block = tl.program_id(0) % parts, tl.program_id(0) // parts
    channel, block = block // blocks, block % blocks
    tap_row, tap_column = block // blocks_across * TAPS.rows, block % blocks_across * TAPS.columns
    source = tiles.channel_of(source, source_plane, channel, FORM, INDEX)
    target = tiles.channel_of(target, target_plane, channel, FORM, INDEX)

    row_shift = window.row_shift - tap_row
    column_shift = window.column_shift + target.phase - source.phase - tap_column
    first_row = tl.maximum(-row_shift, 0)
    first_vector = tl.maximum(-column_shift, 0) // FORM.vector
    end_row = tl.minimum(TAPS.rows + ROWS - 1 - row_shift, window.rows)
    end_column = tl.minimum(TAPS.columns + COLUMNS - 1 - column_shift, window.vectors * FORM.vector)
    chunks_down = tl.cdiv(tl.maximum(end_row - first_row, 0), CHUNK.rows)
    chunks_across = tl.cdiv(tl.maximum(end_column - first_vector * FORM.vector, 0), CHUNK.columns)

    in_chunk = tiles.rectangle(CHUNK.rows, CHUNK.columns, FORM)
    in_patch = tiles.rectangle(ROWS, COLUMNS, FORM)
    sums = tl.zeros(TAPS, tl.float32)
    # Hoisted out of this loop, the fold's masks would take as many registers as the products.
    for chunk in tl.range(
        part % shares.by_chunk, chunks_down * chunks_across, shares.by_chunk, disable_licm=True
    ):
        row = first_row + chunk // chunks_across * CHUNK.rows
        vector = first_vector + chunk % chunks_across * (CHUNK.columns // FORM.vector)
        top, left = window.top + row, window.left + vector
        position = Position(in_chunk.row + top, in_chunk.vector + left, in_chunk.lane)

        # Skip the rows of patches for which the whole chunk is padding.
        begin, end = 0, stacks.total
        if FORM.rank == 2:
            in_a_row = stacks.images * stacks.across
            begin = tl.maximum(ROWS - CHUNK.rows - top, 0) // ROWS * in_a_row
            end = tl.cdiv(tl.maximum(source.plane.height - top, 0), ROWS)
            end = tl.minimum(end, stacks.total // in_a_row) * in_a_row
        length = tl.cdiv(tl.maximum(end - begin, 0), shares.by_patch * STACKS) * STACKS
        begin += part // shares.by_chunk * length
        end = tl.minimum(begin + length, end)

        products = tl.zeros((CHUNK.rows * CHUNK.columns, ROWS * COLUMNS), tl.float32)
        for first in range(begin, end, STACKS):
            corner = tiles.corners(first, STACKS, stacks, FORM)
            inputs = tiles.load(source, corner, position, FORM)
            grads = tiles.load(target, corner, in_patch, FORM)
            products = tl.dot(tl.trans(inputs), grads, products)
        shift = Shape(row_shift + row, column_shift + vector * FORM.vector)
        folded = _fold(products, shift, CHUNK, Shape(ROWS, COLUMNS), TAPS, CAREFUL=False)

        if not tiles.is_finite(folded):
            # An Inf or NaN may have met the zeros where a patch overhangs y. Sum again without them.
            folded = tl.zeros_like(folded)
            for n in range(0, ROWS * COLUMNS, tiles.FEW):
                _, piece, lane = tiles.rectangle(1, tiles.FEW, FORM)
                in_piece = Position(n // COLUMNS, n % COLUMNS // FORM.vector + piece, lane)
                terms = _careful_products(source, target, stacks, begin, end, position, in_piece, FORM)
                at = Shape(shift.rows - n // COLUMNS, shift.columns - n % COLUMNS)
                folded += _fold(terms, at, CHUNK, Shape(1, tiles.FEW), TAPS, CAREFUL=True)
        sums += folded

    rows = tap_row + tl.arange(0, TAPS.rows)[:, None]
    columns = tap_column + tl.arange(0, TAPS.columns)[None, :]
    # With one input channel to a filter, the weight is contiguous in either layout.
    channels = tl.num_programs(0) // (parts * blocks)
    result += (
        (part * channels + channel).to(tl.int64) * window.tap_rows + rows
    ) * window.tap_columns + columns
    tl.store(result, sums.to(result.dtype.element_ty), tiles.is_tap(rows, columns, window))
