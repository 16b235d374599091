# mypy: ignore-errors
"""The two kernels that move data into and out of workspace. `schedule.py` plans them."""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import decode, load, locate, store, unravel, within
from convops.cuda.scalars import Scalars


class Dimensions(NamedTuple):
    """Some dimensions of a tensor, which are numbered through in row-major order."""

    sizes: Scalars
    strides: Scalars


class Matrix(NamedTuple):
    rows: int
    columns: int
    filled: int  # how much of the columns' last dimension the tensor has; the rest is zeros
    group_rows: int


@triton.jit
def copy_layout(
    tensor,
    dense,
    rows,
    columns,
    matrix,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TENSOR: tl.constexpr,
    DENSE: tl.constexpr,
    BUNDLE: tl.constexpr,
    BACK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Copy a tensor into a contiguous matrix, or BACK, by tiles that Triton transposes in shared memory.

    With a BUNDLE, the last dimension has that many blocks, of which successive groups of rows fill one each.
    """
    matrix = Matrix(*decode(matrix, INDEX))
    down, across = unravel(tl.program_id(0).to(INDEX), (0, tl.cdiv(matrix.columns, COLUMNS)))
    row, column = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    in_dense = (row < matrix.rows)[:, None] & (column < matrix.columns)[None, :]

    row_offset = locate(unravel(row, decode(rows.sizes, INDEX)), decode(rows.strides, INDEX))
    position, strides = unravel(column, decode(columns.sizes, INDEX)), decode(columns.strides, INDEX)
    in_block = position[-1][None, :]
    if BUNDLE > 1:
        block = row // matrix.group_rows % BUNDLE * matrix.filled
        row_offset, in_block = row_offset - block * strides[-1], in_block - block[:, None]
    in_tensor = in_dense & within(in_block, matrix.filled)
    if BACK:
        values = load(dense, row * matrix.columns, column, in_dense, DENSE)
        store(tensor, row_offset, locate(position, strides), values, in_tensor, TENSOR)
    else:
        values = load(tensor, row_offset, locate(position, strides), in_tensor, TENSOR)
        store(dense, row * matrix.columns, column, values, in_dense, DENSE)


@triton.jit
def _sum(partials, result, block, parts, count, shape, strides, PARTS: tl.constexpr, ELEMENTS: tl.constexpr):
    element = block * ELEMENTS + tl.arange(0, ELEMENTS)
    in_result = element < count
    total = tl.zeros((PARTS, ELEMENTS), tl.float32)
    for first in range(0, parts, PARTS):
        part = (first + tl.arange(0, PARTS)[:, None]).to(block.dtype)
        total += tl.load(partials + part * count + element[None, :], (part < parts) & in_result[None, :], 0.0)
    result += locate(unravel(element, shape), strides)
    tl.store(result, tl.sum(total, 0).to(result.dtype.element_ty), in_result)


@triton.jit(do_not_specialize=["parts"])
def sum_parts(
    partials,
    result,
    bias_partials,
    grad_bias,
    parts,
    count,
    shape,
    strides,
    channels,
    PARTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program owns ELEMENTS of the result, and reads PARTS partial sums of each at a time.

    The programs past the result's end do the same for the contiguous `grad_bias`, if there is one.
    """
    block, blocks = tl.program_id(0).to(INDEX), tl.cdiv(count, ELEMENTS)
    if grad_bias is None or block < blocks:
        _sum(partials, result, block, parts, count, shape, strides, PARTS, ELEMENTS)
    else:
        _sum(bias_partials, grad_bias, block - blocks, parts, channels, (0,), (1,), PARTS, ELEMENTS)
