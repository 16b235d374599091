"""Each of the emulator's checks catches a planted fault, and passes the same kernel without it."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

from convops.core import settings
from convops.core.problem import Problem
from convops.cuda.launch import KernelLaunch, scratch
from convops.testing import compile_for, emulate
from convops.testing.cuda.interpreter import ends_of_grids


@dataclasses.dataclass(frozen=True, kw_only=True)
class Copy(Problem):
    OPERANDS = ("input",)
    RESULTS = ("output",)


def run_op(launch, x, y):
    settings.current().emulator.run(launch, Copy(device=x.device), (x, y))


def emulated(launch, x, y):
    with emulate("cuda"):
        run_op(launch, x, y)


@triton.jit
def _copy(x, y, n, step, FAULT: tl.constexpr):
    program = tl.program_id(0)
    i = program * 8 + tl.arange(0, 8)
    if FAULT == "multiple_of":
        i = tl.multiple_of(i, 16)
    elif FAULT == "max_contiguous":
        i = tl.max_contiguous(i ^ 1, 8)
    elif FAULT == "max_constancy":
        i = tl.max_constancy(i, 2)
    elif FAULT == "assume":
        tl.assume(program < 2)
    else:
        i = tl.max_contiguous(tl.multiple_of(i, 8), 8)
    v = tl.load(x + i * step - (1 if FAULT == "before" else 0), i < n + (FAULT == "after"), 0.0)
    if FAULT == "accumulates":
        v += tl.load(y + i, i < n, 0.0)
    tl.store(y + i, v, i < n + (FAULT == "overruns") - (FAULT == "omits"))
    if FAULT == "operand":
        tl.store(x + i, v, i < n)
    elif FAULT == "write-write":
        tl.store(y, 0.0)
    elif FAULT == "write-read":
        tl.store(y + i, v + tl.load(y), i < n)
    elif FAULT == "lanes":
        tl.store(y + i // 2 * 2, v, i < n)


def copy(n, step=1, fault=""):
    return KernelLaunch(_copy, (triton.cdiv(n, 8),), {"n": n, "step": step, "FAULT": fault}, maxnreg=64)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("before", "reads outside its tensor: element -1 of input"),
        ("after", "reads outside its tensor: element 20 of input"),
        ("overruns", "writes outside its tensor: element 20 of output"),
        ("omits", "left unwritten element 19 of output"),
        ("operand", "writes to an operand: element 0 of input"),
        ("accumulates", "reads what nothing has written: element 0 of output"),
        ("write-write", "has a race: two programs write element 0 of output"),
        ("write-read", "has a race: one program writes, and another reads, element 0 of output"),
        ("lanes", "has a race: two lanes write different values to element 0 of output"),
        ("multiple_of", "makes a false promise with tl.multiple_of"),
        ("max_contiguous", "makes a false promise with tl.max_contiguous"),
        ("max_constancy", "makes a false promise with tl.max_constancy"),
        ("assume", "makes a false promise with tl.assume"),
    ],
)
def test_a_planted_fault_is_named_with_its_kernel_and_tensor(fault, message):
    x = torch.randn(100)[40:60]  # its neighbours are valid memory, but not its own
    with pytest.raises(AssertionError, match=f"^_copy {message}"):
        emulated(copy(20, fault=fault), x, torch.empty(20))


def test_a_fault_gives_its_source_line():
    with pytest.raises(AssertionError, match=r"at test_cuda_checks.py:\d+") as caught:
        emulated(copy(20, fault="operand"), torch.randn(20), torch.empty(20))
    line = int(str(caught.value).rstrip(")").rpartition(":")[2])
    with open(__file__) as source:
        assert "tl.store(x + i" in source.readlines()[line - 1]


@pytest.mark.parametrize("step", [0, 1, 3])
def test_a_sound_kernel_passes_on_expanded_and_sliced_views(step):
    x, y = torch.randn(70).as_strided((20,), (step,), 5), torch.empty(20)
    emulated(copy(20, step), x, y)
    assert torch.equal(x, y)


@pytest.mark.parametrize(
    ("shape", "strides", "gap"), [((20,), (2,), 1), ((4, 5), (6, 1), 5), ((4, 3), (2, 3), 1)]
)
def test_the_gaps_of_a_view_are_not_its_own(shape, strides, gap):
    with pytest.raises(AssertionError, match=f"reads in a gap of its tensor: element {gap} of input"):
        emulated(copy(8), torch.randn(64).as_strided(shape, strides), torch.empty(8))


def test_overlapping_windows_own_all_that_they_cover():
    x, y = torch.randn(20), torch.empty(20)
    emulated(copy(20), x.unfold(0, 4, 2), y)
    assert torch.equal(x, y)


@triton.jit
def _shift_in_place(y):
    program = tl.program_id(0)
    tl.store(y + program, tl.load(y + program + 1))


def test_reading_what_another_program_will_overwrite_is_a_race():
    with emulate("cuda"), pytest.raises(AssertionError, match="one program reads, and another writes"):
        KernelLaunch(_shift_in_place, (4,), {})(torch.zeros(5))


@triton.jit
def _rotate_in_place(y, by, BARRIER: tl.constexpr):
    i = tl.arange(0, 256)
    v = tl.load(y + (i + by) % 256)
    if BARRIER:
        tl.debug_barrier()
    tl.store(y + i, v)


def test_lanes_of_one_program_need_a_barrier_to_overwrite_what_others_read():
    y = torch.arange(256)
    with emulate("cuda"):
        KernelLaunch(_rotate_in_place, (1,), {"by": 0, "BARRIER": False})(y)
        KernelLaunch(_rotate_in_place, (1,), {"by": 3, "BARRIER": True})(y)
        assert torch.equal(y, torch.arange(256).roll(-3))
        with pytest.raises(AssertionError, match="no barrier between, one lane reads and another writes"):
            KernelLaunch(_rotate_in_place, (1,), {"by": 3, "BARRIER": False})(y)


def test_scratch_must_be_written_before_it_is_read():
    def through_scratch(filled):
        def launch(x, y):
            workspace = scratch((20,), x.dtype, x.device)
            copy(filled)(x, workspace)
            copy(20)(workspace.view(4, 5), y)

        return launch

    x, y = torch.randn(20), torch.empty(20)
    emulated(through_scratch(20), x, y)
    assert torch.equal(x, y)
    with pytest.raises(AssertionError, match="reads what nothing has written: element 18 of scratch"):
        emulated(through_scratch(18), x, y)


def test_a_torch_op_may_write_part_of_a_result():
    def launch(x, y):
        copy(18)(x, y)
        y[18:].zero_()

    y = torch.empty(20)
    emulated(launch, torch.ones(20), y)
    assert y.sum() == 18


@triton.jit
def _fill(y, WIDE: tl.constexpr):
    program = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    tl.store(y + program * 1024 + tl.arange(0, 1024), 1)


def test_the_ends_of_a_grid_show_32_bit_overflow_on_a_huge_tensor():
    y = torch.empty(2**31 + 4096, dtype=torch.int8)
    grid = (len(y) // 1024,)
    with ends_of_grids() as furthest:
        KernelLaunch(_fill, grid, {"WIDE": True})(y)
        assert furthest == {"y": len(y) - 1}
        assert y[-2048:].eq(1).all()
        with pytest.raises(AssertionError, match="writes outside its tensor: element -2147"):
            KernelLaunch(_fill, grid, {"WIDE": False})(y)


@triton.jit
def _counts_up(y, end):
    for i in range(end - 1, end, 2):
        tl.store(y, i)


def test_a_loop_that_would_wrap_around_is_refused():
    with emulate("cuda"), pytest.raises(AssertionError, match="index overflows"):
        KernelLaunch(_counts_up, (1,), {"end": 2**31 - 1})(torch.zeros(1))


@pytest.mark.parametrize(
    ("context", "grid"),
    [
        (lambda: emulate("cuda"), (1, 65536)),
        (lambda: compile_for("sm_90"), (1, 1, 65536)),
        (lambda: compile_for("sm_90"), (2**31,)),
        (lambda: compile_for("gfx942"), (2**24,)),
    ],
)
def test_a_grid_beyond_the_limits_is_refused(context, grid):
    with context(), pytest.raises(AssertionError, match="_fill has the grid"):
        KernelLaunch(_fill, grid, {"WIDE": True})(torch.empty(1))


def test_a_bad_target_is_refused_with_the_good_ones():
    with pytest.raises(ValueError, match=r"'h100', but must be one of sm_75.*gfx1100"), compile_for("h100"):
        pass


@pytest.mark.parametrize(("target", "binary"), [("sm_90", "cubin"), ("gfx942", "hsaco")])
def test_compiling_takes_cpu_and_meta_tensors_and_runs_nothing(target, binary):
    y = torch.zeros(20)
    with compile_for(target) as launches:
        run_op(copy(20), torch.ones(20), y)
        run_op(copy(20), y.to("meta"), y.to("meta"))
        run_op(copy(20), torch.empty(21, device="meta")[1:], y.to("meta"))
    assert not y.any()
    assert [launch.grid for launch in launches] == [(3, 1, 1)] * 3
    cpu, meta, misaligned = (launch.kernel for launch in launches)
    assert cpu.asm[binary]
    assert cpu.hash == meta.hash != misaligned.hash
