# mypy: ignore-errors
# ruff: noqa: RUF005
"""Index arithmetic and memory access that the kernels share. Coordinates are tuples of tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

# Where it knows of no runs, Triton 3.6 lays threads along a tile's rows, and later releases along columns.
_THREADS_FOLLOW_ROWS = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def decode(scalars, INDEX: tl.constexpr):
    """The values of a tuple that `scalars.py` has disguised."""
    return [tl.cast(scalar[0] >> 2, INDEX) * scalar[1] for scalar in scalars]


@triton.jit
def unsigned(index):
    """Unsigned division costs a third less, and a negative coordinate becomes one that is too large."""
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)


@triton.jit
def within(coordinate, size):
    """0 ≤ coordinate < size, in one comparison."""
    return unsigned(coordinate) < unsigned(size)


@triton.jit
def unravel(index, sizes):
    """The coordinates of a row-major index. The first is left unbounded, so that it shows an overhang."""
    coordinates = ()
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        quotient = (unsigned(index) // unsigned(tl.cast(sizes[dim], index.dtype))).to(index.dtype)
        coordinates = (index - quotient * sizes[dim],) + coordinates
        index = quotient
    return (index,) + coordinates


@triton.jit
def locate(coordinates, strides):
    offset = coordinates[0] * strides[0]
    for dim in tl.static_range(1, len(coordinates)):
        offset += coordinates[dim] * strides[dim]
    return offset


@triton.jit
def unstack(stacked, WIDTH: tl.constexpr):
    """A tile whose last side is n · WIDTH, as n whose last side is WIDTH, without leaving the thread."""
    if stacked.shape[-1] == WIDTH:
        return (stacked,)
    else:
        even, odd = tl.split(tl.reshape(stacked, stacked.shape[:-1] + (stacked.shape[-1] // 2, 2)))
        evens, odds = unstack(even, WIDTH), unstack(odd, WIDTH)
        values = ()
        for i in tl.static_range(len(evens)):
            values += (evens[i], odds[i])
        return values


@triton.jit
def stack(values):
    """The inverse of `unstack`."""
    for _ in tl.static_range(len(values).bit_length() - 1):
        pairs = ()
        for i in tl.static_range(len(values) // 2):
            pair = tl.join(values[i], values[i + len(values) // 2])
            pairs += (tl.reshape(pair, pair.shape[:-2] + (pair.shape[-2] * 2,)),)
        values = pairs
    return values[0]


class Access(NamedTuple):
    """How a tile of (rows, columns) lies in memory."""

    along_rows: bool  # whether neighbouring threads should take neighbouring rows, rather than columns
    run: int  # in that direction, aligned runs of this many elements are contiguous and masked as one


@triton.jit
def _oriented(tile, ALONG_ROWS: tl.constexpr, RUN: tl.constexpr):
    if RUN == 1 and ALONG_ROWS != _THREADS_FOLLOW_ROWS:
        tile = tl.trans(tile)
    return tile


@triton.jit
def by_rows(tile, WANTED: tl.constexpr):
    """Turns the indices of a load without runs so that each thread gets a whole row, and its values back."""
    return _oriented(tile, True, 1) if WANTED and len(tile.shape) == 2 else tile


@triton.jit
def _addresses(pointer, rows, columns, mask, ALONG_ROWS: tl.constexpr, RUN: tl.constexpr):
    offsets = rows[:, None] + columns[None, :]
    # Triton cannot see runs through `unravel`, and infers no multiples but those of 16.
    if RUN > 1:
        DOWN: tl.constexpr = RUN if ALONG_ROWS else 1
        ACROSS: tl.constexpr = RUN // DOWN
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [DOWN, ACROSS]), [DOWN, ACROSS])
        # A hint stays on the operation that made a value, and Triton moves plain logic above broadcasts,
        # where this one would crash it. So the mask is made anew from a full tile; LLVM folds that away.
        mask = tl.max_constancy(tl.where(mask, offsets | 1, 0) != 0, [DOWN, ACROSS])
    return pointer + _oriented(offsets, ALONG_ROWS, RUN), _oriented(mask, ALONG_ROWS, RUN)


@triton.jit
def load(pointer, rows, columns, mask, ACCESS: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """The tile at the sums of the offsets of its rows and its columns, with zeros where it is masked."""
    # Transposing the values instead would keep the copy from being asynchronous before Hopper.
    if TRANSPOSED:
        rows, columns, mask = columns, rows, tl.trans(mask)
    ALONG_ROWS: tl.constexpr = ACCESS.along_rows != TRANSPOSED
    addresses, mask = _addresses(pointer, rows, columns, mask, ALONG_ROWS, ACCESS.run)
    return _oriented(tl.load(addresses, mask, 0.0), ALONG_ROWS, ACCESS.run)


@triton.jit
def store(pointer, rows, columns, tile, mask, ACCESS: tl.constexpr):
    addresses, mask = _addresses(pointer, rows, columns, mask, ACCESS.along_rows, ACCESS.run)
    tl.store(addresses, _oriented(tile.to(pointer.dtype.element_ty), ACCESS.along_rows, ACCESS.run), mask)
