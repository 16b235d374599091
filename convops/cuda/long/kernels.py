# mypy: ignore-errors
"""A row's transform as two matrix products, and the kernels that are made of it.

A row is a tile of ROWS × COLUMNS tokens, and a polynomial modulo x^size − i. The real part of a product is
then the causal convolution, since all that wraps round is imaginary; modulo x^size − 1 it is circular.
Its values at the roots are ((left @ row) · twiddles) @ right. Each operand of the tensor cores is a pair of
bfloat16, which has 16 bits of mantissa and the range of float32, so nothing needs scaling.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.indexing import decode
from convops.cuda.scalars import Scalars


class RowStrides(NamedTuple):
    """Of each tensor's samples and channels. Its tokens are neighbours."""

    grad_output: Scalars
    input: Scalars
    pre_gate: Scalars
    post_gate: Scalars
    result: Scalars  # the output, or the input's gradient
    grad_pre_gate: Scalars
    grad_post_gate: Scalars


@triton.jit
def _split(x):
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _times_high(a, high, total):
    return tl.dot(a[0], high, tl.dot(a[1], high, total))


@triton.jit
def _product(a, b, total=None):
    """Of two pairs. The product of their low halves is too small to count."""
    return _times_high(a, b[0], tl.dot(a[0], b[1], total))


@triton.jit
def _times(a, b, CONJUGATE: tl.constexpr):
    im = -b[1] if CONJUGATE else b[1]
    return a[0] * b[0] - a[1] * im, a[0] * im + a[1] * b[0]


@triton.jit
def _tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _complex(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tl.debug_barrier()  # or a table would be loaded early, or once for all its uses, and held in registers
    pointer += _tile(ROWS, COLUMNS)
    return tl.load(pointer), tl.load(pointer + ROWS * COLUMNS)


@triton.jit
def _matrix(pointer, PART: tl.constexpr, SIDE: tl.constexpr):
    """The real or the imaginary part of a matrix of roots, as a pair."""
    return _complex(pointer + 2 * PART * SIDE * SIDE, SIDE, SIDE)


@triton.jit
def _transformed(x, left, twiddles, right):
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    # Each warp needs the whole row, so its two halves take turns in the registers.
    high, low = _split(x)
    re, im = tl.dot(_matrix(left, 0, ROWS)[0], low), tl.dot(_matrix(left, 1, ROWS)[0], low)
    z = _times_high(_matrix(left, 0, ROWS), high, re), _times_high(_matrix(left, 1, ROWS), high, im)
    return _times_right(_times(z, _complex(twiddles, ROWS, COLUMNS), False), right)


@triton.jit
def _times_right(z, right):
    COLUMNS: tl.constexpr = z[0].shape[1]
    re, im = _split(z[0]), _split(z[1])
    sines = _matrix(right, 1, COLUMNS)
    z = -_product(im, sines), _product(re, sines)
    cosines = _matrix(right, 0, COLUMNS)
    return _product(re, cosines, z[0]), _product(im, cosines, z[1])


@triton.jit
def _restored(z, left, twiddles, right):
    """The real part of the inverse, from the conjugate of a spectrum: the transposed steps, in reverse."""
    ROWS: tl.constexpr = z[0].shape[0]
    COLUMNS: tl.constexpr = z[0].shape[1]
    re, im = _times(_times_right(z, right), _complex(twiddles, ROWS, COLUMNS), False)
    re, im = _split(re), _split(-im)
    x = tl.dot(_matrix(left, 2, ROWS)[0], re[1])
    x = tl.dot(_matrix(left, 3, ROWS)[0], im[1], x)
    x = _times_high(_matrix(left, 2, ROWS), re[0], x)
    return _times_high(_matrix(left, 3, ROWS), im[0], x) * (1 / (ROWS * COLUMNS))


@triton.jit
def _roots(turns):
    """Of turns from 0 to 1, to 1e-6. The library's sine and cosine keep an array in local memory."""
    angle = (turns - 0.5) * 1.5707963267948966
    square = angle * angle
    cos = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square * (1 / 40320))))
    sin = 1 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    z = _times((cos, angle * sin), (cos, angle * sin), False)
    re, im = _times(z, z, False)
    return -re, -im


@triton.jit
def _store_matrix(pointer, index, quarters, SIDE: tl.constexpr):
    parts = _roots(quarters % (4 * SIDE) / (4 * SIDE))
    for part in tl.static_range(2):
        high, low = _split(parts[part])
        tl.store(pointer + 2 * part * SIDE * SIDE + index, high, index < SIDE * SIDE)
        tl.store(pointer + (2 * part + 1) * SIDE * SIDE + index, low, index < SIDE * SIDE)


@triton.jit
def tabulate_roots(
    left, twiddles, right, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TWIST: tl.constexpr, BLOCK: tl.constexpr
):
    """`left` is followed by its transpose. Each call makes its own, so streams and graphs share nothing."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = index // ROWS, index % ROWS
    _store_matrix(left, index, (4 * row + TWIST) * column, ROWS)
    _store_matrix(left + 4 * ROWS * ROWS, index, (4 * column + TWIST) * row, ROWS)
    row, column = index // COLUMNS, index % COLUMNS
    _store_matrix(right, index, 4 * row * column, COLUMNS)
    re, im = _roots((4 * row + TWIST) * column / (4 * ROWS * COLUMNS))
    tl.store(twiddles + index, re, row < ROWS)
    tl.store(twiddles + ROWS * COLUMNS + index, im, row < ROWS)


@triton.jit
def _place(sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A program's row. Its neighbours take the same channel, and so find its filter in the cache."""
    batch, _, length, _, _ = decode(sizes, tl.int32)
    tokens = _tile(ROWS, COLUMNS)
    return (
        (tl.program_id(0) % batch).to(tl.int64),
        (tl.program_id(0) // batch).to(tl.int64),
        tokens,
        tokens < length,
    )


@triton.jit
def _row(pointer, strides, place):
    batch_stride, channel_stride = decode(strides, tl.int64)
    return pointer + (place[0] * batch_stride + place[1] * channel_stride) + place[2]


@triton.jit
def _gated(x, gate, strides, place):
    if gate is not None:
        x *= tl.load(_row(gate, strides, place), place[3], 0.0).to(tl.float32)
    return x


@triton.jit
def _read(source, place):
    """`source` is a tensor, its strides, its gate and that one's strides."""
    x = tl.load(_row(source[0], source[1], place), place[3], 0.0).to(tl.float32)
    return _gated(x, source[2], source[3], place)


@triton.jit
def _write(x, tensor, strides, place):
    tl.store(_row(tensor, strides, place), x.to(tensor.dtype.element_ty), place[3])


@triton.jit
def _filtered(z, filter, tables, ADJOINT: tl.constexpr):
    re, im = _times(z, _complex(filter, z[0].shape[0], z[0].shape[1]), ADJOINT)
    return _restored((re, -im), *tables)


@triton.jit
def _with_skip(x, skip, skip_stride, source, place):
    tl.debug_barrier()  # so that the source is read again, not held
    if skip is not None:
        x += tl.load(skip + place[1] * skip_stride).to(tl.float32) * _read(source, place)
    return x


@triton.jit
def transform_filters(
    weight, spectra, left, twiddles, right, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A program for each filter."""
    taps, filter_stride, tap_stride = decode(sizes, tl.int64)
    filter, tokens = tl.program_id(0).to(tl.int64), _tile(ROWS, COLUMNS)
    x = tl.load(weight + filter * filter_stride + tokens * tap_stride, tokens < taps, 0.0).to(tl.float32)
    re, im = _transformed(x, left, twiddles, right)
    spectra += filter * (2 * ROWS * COLUMNS) + tokens
    tl.store(spectra, re)
    tl.store(spectra + ROWS * COLUMNS, im)


@triton.jit
def filter_rows(
    input,
    pre_gate,
    post_gate,
    skip,
    output,
    spectra,
    left,
    twiddles,
    right,
    sizes,
    strides,
    skip_stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program for each row."""
    place, tables, sharing = _place(sizes, ROWS, COLUMNS), (left, twiddles, right), decode(sizes, tl.int32)[1]
    u, filter = (
        (input, strides.input, pre_gate, strides.pre_gate),
        spectra + place[1] // sharing * (2 * ROWS * COLUMNS),
    )
    z = _filtered(_transformed(_read(u, place), *tables), filter, tables, False)
    z = _with_skip(z, skip, skip_stride, u, place)
    _write(_gated(z, post_gate, strides.post_gate, place), output, strides.result, place)


@triton.jit
def differentiate_rows(
    grad_output,
    input,
    pre_gate,
    post_gate,
    skip,
    grad_input,
    grad_pre_gate,
    grad_post_gate,
    weight_parts,
    skip_parts,
    spectra,
    left,
    twiddles,
    right,
    sizes,
    strides,
    skip_stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program for each row. In this order, only one spectrum waits in registers during any transform."""
    place, tables = _place(sizes, ROWS, COLUMNS), (left, twiddles, right)
    sample, channel, tokens, live = place
    _, sharing, _, filters, taps = decode(sizes, tl.int32)
    u, g = (
        (input, strides.input, pre_gate, strides.pre_gate),
        (grad_output, strides.grad_output, post_gate, strides.post_gate),
    )
    filter = spectra + channel // sharing * (2 * ROWS * COLUMNS)
    if skip_parts is not None:
        tl.store(skip_parts + sample * filters * sharing + channel, tl.sum(_read(u, place) * _read(g, place)))
    of_u = _transformed(_read(u, place), *tables)
    if grad_post_gate is not None:
        z = _with_skip(_filtered(of_u, filter, tables, False), skip, skip_stride, u, place)
        _write(
            _gated(z, grad_output, strides.grad_output, place), grad_post_gate, strides.grad_post_gate, place
        )
    tl.debug_barrier()  # likewise the rows
    of_g = _transformed(_read(g, place), *tables)
    if weight_parts is not None:
        sums = tl.where(live, _restored(_times(of_u, of_g, True), *tables), 0.0)
        weight_parts += ((sample * sharing + channel % sharing) * filters + channel // sharing) * taps
        tl.store(weight_parts + tokens, sums, tokens < taps)
    grad_u = _with_skip(_filtered(of_g, filter, tables, True), skip, skip_stride, g, place)
    if grad_input is not None:
        _write(_gated(grad_u, pre_gate, strides.pre_gate, place), grad_input, strides.result, place)
    if grad_pre_gate is not None:
        _write(_gated(grad_u, input, strides.input, place), grad_pre_gate, strides.grad_pre_gate, place)
