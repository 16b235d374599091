"""Walking machine code gives the counts that a kernel's own arithmetic predicts, on every instruction set."""

import pytest
import torch
import triton
import triton.language as tl

from convops.core import settings
from convops.cuda.launch import KernelLaunch
from convops.tools.inspection.launches import sample
from convops.tools.inspection.reports import Recorder
from convops.tools.inspection.walk import Lost

GPUS = ["sm_90", "gfx942", *(pytest.param(f"sm_{arch}", marks=pytest.mark.slow) for arch in (80, 100, 120))]


def report(gpu, kernel, grid, *tensors, num_warps=1, num_stages=1, indices=None, **arguments):
    recorder = Recorder(gpu)
    if indices is not None:
        recorder.name(indices, "indices", indices.numpy())
    with settings.changed(emulator=recorder):
        KernelLaunch(kernel, grid, arguments, num_warps, num_stages)(*tensors)
    return recorder.reports[0]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def executed(counts, *prefixes):
    return sum(count for name, count in counts.instructions.items() if name.startswith(prefixes))


@triton.jit
def _ragged(x, y, trips, length, divisor):
    """Program p loops a number of times that only division finds, and one in four takes a detour."""
    program, lane = tl.program_id(0), tl.arange(0, 64)
    total = tl.zeros((64,), tl.float32)
    for row in range((program.to(tl.int64) << 32) // divisor % trips):
        total += tl.exp2(tl.load(x + row * 64 + lane))
    if program % 4 == 3:
        for _ in range(trips):
            total += tl.rsqrt(total + 1)
    if tl.max(tl.abs(total)) == float("inf"):
        for _ in range(trips):
            total += tl.log2(total)
    tl.store(y + program * 64 + lane, total, program * 64 + lane < length)


@pytest.mark.parametrize("gpu", GPUS)
def test_loops_branches_and_masks_count_as_often_as_they_run(gpu):
    counts = report(
        gpu, _ragged, (12,), meta(11, 64), meta(730), trips=11, length=730, divisor=2**31 + 5
    ).counts
    rows = sum((program << 32) // (2**31 + 5) % 11 for program in range(12))
    assert counts.loads["x"].requested == counts.loads["x"].distinct == rows * 64 * 4
    assert counts.stores["y"].requested == 730 * 4
    assert counts.stores["y"].distinct == 736 * 4  # whole sectors
    # The tail of an unrolled loop may issue a few turns with their guards off.
    assert rows <= executed(counts, "MUFU.EX2", "v_exp_f32") / 64 <= rows + 12
    assert 3 * 11 <= executed(counts, "MUFU.RSQ", "v_rsq_f32") / 64 <= 3 * 12
    assert executed(counts, "MUFU.LG2", "v_log_f32") == 0


@triton.jit
def _product(a, b, y, depth):
    i = tl.arange(0, 64)
    tile, total = i[:, None] * 64 + i[None, :], tl.zeros((64, 64), tl.float32)
    for k in range(depth):
        total = tl.dot(tl.load(a + k * 4096 + tile), tl.load(b + k * 4096 + tile), total)
    tl.store(y + tile, total)


@pytest.mark.parametrize("gpu", GPUS)
def test_a_pipelined_product_counts_its_work_and_its_bytes(gpu):
    a, b = (meta(30, 64, 64, dtype=torch.float16) for _ in range(2))
    counts = report(gpu, _product, (1,), a, b, meta(64, 64), num_warps=4, num_stages=3, depth=30).counts
    assert counts.loads["a"].by_width == counts.loads["b"].by_width == {128: a.nbytes}
    assert counts.multiply_adds == (None if gpu == "sm_100" else 30 * 64**3)


@triton.jit
def _sums(x, y, rows, AHEAD: tl.constexpr):
    lane = tl.arange(0, 128)
    total = tl.zeros((128,), tl.float32)
    for row in tl.range(0, rows, AHEAD):
        loaded = ()
        for i in tl.static_range(AHEAD):
            loaded += (tl.load(x + (row + i) * 128 + lane),)
        for i in tl.static_range(AHEAD):
            total += loaded[i]
        tl.store(y + lane, total)  # it may overlap x, so no later load can move ahead of it


@pytest.mark.parametrize("ahead", [1, 4])
def test_loads_issued_together_share_a_round_trip(ahead):
    launch = report("sm_90", _sums, (264,), meta(32, 128), meta(128), rows=32, AHEAD=ahead)
    assert launch.counts.bytes_per_round_trip == ahead * 512
    assert launch.bytes_in_flight == 2 * ahead * 512
    assert launch.counts.stores["y"].requested == 264 * 512 * 32 / ahead
    assert launch.counts.stores["y"].distinct == 264 * 512


@triton.jit
def _picks(indices, x, y):
    lane = tl.arange(0, 128)
    count = tl.sum((tl.load(indices + lane) < 40).to(tl.int32))
    tl.store(y + lane, tl.load(x + lane, lane < count))


def test_indices_reach_masks_through_shuffles_and_shared_memory():
    indices = torch.arange(128, dtype=torch.int32)
    launch = report("sm_90", _picks, (1,), indices, meta(128), meta(128), num_warps=4, indices=indices)
    assert launch.counts.loads["x"].requested == 40 * 4


def test_a_walk_that_leaves_its_tensors_gives_no_figures():
    launch = report("sm_90", _sums, (1,), meta(31, 128), meta(128), rows=32, AHEAD=1)
    with pytest.raises(Lost, match="_sums: an access falls outside x"):
        _ = launch.counts


@pytest.mark.parametrize(
    ("registers", "warps", "shared", "resident"),
    [(32, 4, 0, 16), (33, 4, 0, 12), (168, 4, 0, 3), (169, 4, 0, 2), (32, 1, 0, 32), (32, 4, 76 * 1024, 2)],
)
def test_occupancy_is_limited_by_registers_shared_memory_and_slots(registers, warps, shared, resident):
    launch = report("sm_90", _sums, (1,), meta(32, 128), meta(128), rows=32, AHEAD=1)
    launch.code.registers, launch.code.warps, launch.code.shared = registers, warps, shared
    assert launch.resident == resident


@pytest.mark.parametrize("programs", [7, 513, 1024, 13 * 2048])
def test_a_sample_spreads_over_every_axis_of_a_grid(programs):
    ids = sample(programs, 128)
    assert len(set(ids)) == len(ids) >= min(programs, 64)
    assert ids.mean() == pytest.approx((programs - 1) / 2, rel=0.05)
    for factor in (2, 3, 13):
        if programs % factor == 0:
            assert (ids % factor == factor - 1).mean() == pytest.approx(1 / factor, rel=0.15)
