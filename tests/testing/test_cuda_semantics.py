"""The emulator computes what a GPU would, also where Triton's own interpreter does not."""

import concurrent.futures
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from convops.cuda.launch import KernelLaunch
from convops.testing import emulate


def run(kernel, grid, *tensors, **arguments):
    with emulate("cuda"):
        KernelLaunch(kernel, grid, arguments)(*tensors)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def _convert(x, y, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(y + i, tl.load(x + i))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_round_to_nearest_even(dtype):
    x = torch.randn(1024) * torch.logspace(-42, 38, 1024)
    x[:8] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 3.4e38, -0.0, torch.inf, 0])
    x.view(torch.int32)[7] = 0x7FFFFFFF  # a NaN that rounding by addition would turn into -0
    narrow, wide = torch.empty(1024, dtype=dtype), torch.empty(1024)
    run(_convert, (1,), x, narrow, N=1024)
    run(_convert, (1,), narrow, wide, N=1024)
    assert_same(narrow, x.to(dtype))
    assert_same(wide, x.to(dtype).float())


@triton.jit
def _square_plus(x, y):
    i = tl.arange(0, 64)
    v = tl.load(x + i)
    tl.store(y + i, tl.where(v < 0, v, v * v + v))


def test_bf16_arithmetic_rounds_after_each_operation():
    x, y = torch.randn(64).bfloat16(), torch.empty(64, dtype=torch.bfloat16)
    run(_square_plus, (1,), x, y)
    assert_same(y, torch.where(x < 0, x, x * x + x))


@triton.jit
def _integers(y, start, big):
    for i in range(start, start + 1):
        tl.store(y, i // 2)
        tl.store(y + 1, i % 2)
        tl.store(y + 2, i * 2**30)
        tl.store(y + 3, i.to(tl.uint32) >> 28)
        tl.store(y + 4, i.to(tl.uint32) < 5)
        tl.store(y + 5, tl.umulhi(i.to(tl.uint32), 16))
    tl.store(y + 6, big * 4)


@pytest.mark.parametrize(("big", "product"), [(2**30, 0), (2**31, 2**33)])
def test_integers_have_the_width_and_rounding_of_the_gpu(big, product):
    y = torch.empty(7, dtype=torch.int64)
    run(_integers, (1,), y, start=-7, big=big)
    assert y.tolist() == [-3, -1, 2**30, 15, 0, 15, product]


@triton.jit
def _product(a, b, y, K: tl.constexpr, PRECISION: tl.constexpr):
    i, k = tl.arange(0, 16), tl.arange(0, K)
    left, right = tl.load(a + i[:, None] * K + k[None, :]), tl.load(b + k[:, None] * 16 + i[None, :])
    tl.store(y + i[:, None] * 16 + i[None, :], tl.dot(left, right, input_precision=PRECISION))


@pytest.mark.parametrize(("precision", "kept"), [("tf32", 1.0), ("ieee", 1 + 3 * 2**-12)])
def test_tf32_drops_the_low_bits_of_its_operands(precision, kept):
    y = torch.empty(16, 16)
    run(_product, (1,), torch.eye(16) * (1 + 3 * 2**-12), torch.ones(16, 16), y, K=16, PRECISION=precision)
    assert_same(y, torch.full((16, 16), kept))


@triton.jit
def _widens_its_argument(y, n):
    tl.store(y, n.to(tl.int64))


@triton.jit
def _changes_type_in_a_loop(y, n):
    total = 0
    for _ in range(n):
        total += 0.5
    tl.store(y, total)


def test_what_would_not_compile_does_not_run():
    y = torch.empty(16, 16, dtype=torch.float16)
    run(_widens_its_argument, (1,), y, n=2)
    with pytest.raises(triton.CompilationError, match="no attribute 'to'"):
        run(_widens_its_argument, (1,), y, n=1)  # Triton turns a 1 into a constant
    with pytest.raises(triton.CompilationError, match="type"):
        run(_changes_type_in_a_loop, (1,), y, n=2)
    with pytest.raises(triton.CompilationError, match="K >= 16"):
        run(_product, (1,), y, y, y, K=4, PRECISION="ieee")


class Window(NamedTuple):
    start: int
    steps: tuple


@triton.jit
def _unpacks(absent, y, window, scale, SIZES: tl.constexpr):
    tl.static_assert(absent is None)
    tl.store(y, (window.start + window.steps[0] * SIZES[0] + window.steps[1] * SIZES[1]) * scale)


def test_tuples_constants_and_absent_pointers_bind_in_order():
    y = torch.empty(1)
    run(_unpacks, (1,), None, y, window=Window(3, (1, 32)), scale=0.5, SIZES=(10, 100))
    assert y.item() == (3 + 10 + 3200) / 2


@triton.jit
def _capped(n):
    if n > 20:
        return n * 0 + 20
    return n


@triton.jit
def _diverges(y, count):
    p = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    if p >= count:
        return
    total = tl.zeros((2,), tl.int32)
    for i in range(p % 5, p, 3):
        if i % 2 == 0:
            total += i
        else:
            total = total * 2 + tl.load(y + 2 * p)
    n = p
    while n % 4 != 0:
        n += 3
        total += tl.arange(0, 2)
    tl.debug_barrier()
    tl.store(y + 2 * p + tl.arange(0, 2), total + _capped(n))


def _diverged(p):
    total, n, turns = 0, p, 0
    for i in range(p % 5, p, 3):
        total = total + i if i % 2 == 0 else total * 2 + 7
    while n % 4:
        n, turns = n + 3, turns + 1
    return [total + min(n, 20), total + turns + min(n, 20)]


def test_programs_branch_loop_and_return_independently():
    y = torch.full((27, 2), 7, dtype=torch.int32)
    run(_diverges, (5, 3, 2), y, count=27)
    assert y.tolist() == [_diverged(p) for p in range(27)]


@triton.jit
def _rearranges(x, y):
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
    at = tl.program_id(0) * 32 + rows * 8 + columns
    v = tl.load(x + at)
    even, odd = tl.split(tl.reshape(v, (4, 4, 2)))
    tl.store(y + at, tl.reshape(tl.join(odd, even), (4, 8)))
    tl.store(y + 96 + at, tl.reshape(tl.trans(v), (4, 8)))
    tl.store(y + 192 + at, tl.gather(v, (columns + rows) % 8, 1))
    tl.store(y + 288 + at, tl.cumsum(v, 1) + tl.cumsum(v, 0, reverse=True))
    tl.store(y + 384 + at, tl.sum(v, 0)[None, :] + tl.max(v, 1)[:, None] + tl.sum(rows + 0 * columns))
    tl.store(y + 480 + at, tl.argmax(v, 1)[:, None] + 0 * columns)


def test_tiles_are_rearranged_reduced_and_scanned():
    x, y = torch.randperm(96).float().view(3, 4, 8), torch.empty(6, 3, 4, 8)
    run(_rearranges, (3,), x, y)
    assert_same(y[0], x.view(3, 4, 4, 2).flip(-1).view(3, 4, 8))
    assert_same(y[1], x.mT.reshape(3, 4, 8))
    assert_same(y[2], torch.stack([x[:, row].roll(-row, 1) for row in range(4)], 1))
    assert_same(y[3], x.cumsum(2) + x.flip(1).cumsum(1).flip(1))
    assert_same(y[4], x.sum(1, keepdim=True) + x.amax(2, keepdim=True) + 48)
    assert_same(y[5], x.argmax(2, keepdim=True).float().expand(3, 4, 8))


@triton.jit
def _meets_nan(x, y):
    v = tl.load(x)
    tl.store(y, tl.maximum(v, 0.0))
    tl.store(y + 1, tl.maximum(v, 0.0, propagate_nan=tl.PropagateNan.ALL))
    tl.store(y + 2, v != v)
    tl.store(y + 3, v >= 0)
    tl.store(y + 4 + tl.arange(0, 2), tl.load(x + 1 + tl.arange(0, 2), tl.arange(0, 2) < 1))


def test_nan_is_dropped_or_kept_as_asked_and_fills_undefined_lanes():
    y = torch.empty(6)
    run(_meets_nan, (1,), torch.tensor([torch.nan, 5]), y)
    assert_same(y, torch.tensor([0, torch.nan, 1, 0, 5, torch.nan]))


@triton.jit
def _reads_pairs(x, y):
    i = tl.arange(0, 4)
    pairs = tl.load(x.to(tl.pointer_type(tl.uint32)) + i)
    tl.store(y + i, (pairs << 16).to(tl.float32, bitcast=True))


def test_a_cast_pointer_reads_several_elements_at_once():
    x, y = torch.randn(10).bfloat16(), torch.empty(4)
    run(_reads_pairs, (1,), x[2:], y)
    assert_same(y, x[2::2].float())
    with pytest.raises(AssertionError, match="4 bytes at a misaligned address"):
        run(_reads_pairs, (1,), x[1:], y)


def test_threads_emulate_at_the_same_time():
    def diverge(count):
        y = torch.full((count, 2), 7, dtype=torch.int32)
        run(_diverges, (count,), y, count=count)
        return y.tolist() == [_diverged(p) for p in range(count)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(diverge, range(2, 40)))
