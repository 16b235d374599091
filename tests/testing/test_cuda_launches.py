"""Anyone's kernels, launched in each way that Triton and torch offer, are run or compiled."""

import concurrent.futures
import itertools
import linecache
import re

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

from convops.testing import compile_for, emulate, opcheck

numbers = itertools.count()


@triton.jit
def _twice(x, y, n, BLOCK: tl.constexpr = 8, MASKED: tl.constexpr = True):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, i < n if MASKED else None), i < n)


def blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def twice(x: Tensor, masked: bool = True) -> Tensor:
    y = x.new_empty(x.shape)
    _twice[blocks(x.numel())](x.contiguous(), y, x.numel(), MASKED=masked, num_warps=2)
    return y


def test_memory_that_a_kernel_leaves_alone_is_no_fault():
    x, y = torch.randn(20), torch.full((30,), 7.0)
    with emulate("cuda"):
        _twice[3,](y=y, x=x, n=20)
    assert torch.equal(y, torch.cat([2 * x, torch.full((10,), 7.0)]))


def test_a_missing_mask_names_the_line_the_program_and_the_tensor():
    with emulate("cuda"), pytest.raises(AssertionError) as caught:
        twice(torch.randn(100)[:20], masked=False)
    pattern = r"_twice reads outside its tensor: element 20 of x, .* \(in program \(2, 0, 0\), at \S+:(\d+)\)"
    assert "tl.load(x + i" in linecache.getline(__file__, int(re.fullmatch(pattern, str(caught.value))[1]))


def test_two_views_of_one_tensor_can_race():
    x = torch.ones(17)
    with emulate("cuda"):
        _twice[2,](x, x, 16)
        assert x.tolist() == [2] * 16 + [1]
        with pytest.raises(AssertionError, match=r"one program reads, and another writes, element 7 of y"):
            _twice[2,](x, x[1:], 16)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.ones(8), torch.ones(8)), {}, TypeError, "'n'"),
        ((torch.ones(8), torch.ones(8), 8), {"BLOCKS": 8}, KeyError, "BLOCKS"),
        ((torch.ones(8), torch.ones(8), 8), {"num_warps": 3}, AssertionError, "power of 2"),
        ((torch.ones(8), torch.ones(8, device="meta"), 8), {}, RuntimeError, "y, which has no data"),
    ],
)
def test_a_bad_launch_is_refused(arguments, options, error, message):
    with emulate("cuda"), pytest.raises(error, match=message):
        _twice[1,](*arguments, **options)


@triton.jit
def _adds(y, n, BLOCK: tl.constexpr, EVEN: tl.constexpr, BROKEN: tl.constexpr):
    tl.static_assert(BLOCK != 2)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN or BLOCK == BROKEN else i < n
    tl.store(y + i, tl.load(y + i, mask) + 1, mask)


def tuned(sizes, **options):
    kernel = triton.heuristics({"EVEN": lambda a: a["n"] % a["BLOCK"] == 0})(_adds)
    configs = [triton.Config({"BLOCK": size}) for size in sizes]
    return triton.autotune(configs, ["n"], do_bench=pytest.fail, **options)(kernel)


def test_every_configuration_is_checked_and_one_takes_effect():
    kernel, y = tuned([2, 4, 8, 16]), torch.zeros(20)
    with emulate("cuda"):
        kernel[blocks(20)](y, 20, BROKEN=0)
        assert y.eq(1).all() and not kernel.cache
        for broken in (8, 16):
            with pytest.raises(AssertionError, match=f"outside its tensor.*'BLOCK': {broken}"):
                kernel[blocks(20)](y, 20, BROKEN=broken)
        with pytest.raises(triton.CompilationError):
            tuned([2, 2])[blocks(20)](y, 20, BROKEN=0)


def test_a_tuner_prunes_and_resets_as_at_its_first_launch():
    prune = {"early_config_prune": lambda configs, named, **_: configs[:-1]}
    y = torch.full((20,), 5.0)
    with emulate("cuda"):
        tuned([4, 8, 16], prune_configs_by=prune, reset_to_zero=["y"])[blocks(20)](y, 20, BROKEN=16)
    assert y.eq(1).all()


@pytest.mark.parametrize("sizes", [[4, 8, 16], [8, 4, 16], [16, 8, 4]])
def test_the_configuration_that_disagrees_is_named_and_its_result_kept(sizes):
    y = torch.zeros(20)
    with emulate("cuda"), pytest.warns(UserWarning, match="other values in y .*'BLOCK': 4"):
        tuned(sizes)[3,](y, 20, BROKEN=0)  # too few programs for the smallest block
    assert y.sum() == 12


def cuda_only():
    op = torch.library.custom_op(f"launches::op{next(numbers)}", twice, mutates_args=(), device_types="cuda")
    op.register_fake(lambda x, masked=True: x.new_empty(x.shape))
    return op


def with_a_cpu_kernel():
    op = cuda_only()
    op.register_kernel("cpu", lambda x, masked=True: x.new_zeros(x.shape))
    return op


def triton_op():
    kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16)], [])(_twice)

    @torch.library.triton_op(f"launches::op{next(numbers)}", mutates_args=())
    def op(x: Tensor, masked: bool = True) -> Tensor:
        y, n = x.new_empty(x.shape), x.numel()
        torch.library.wrap_triton(kernel)[blocks(n)](x.contiguous(), y, n, MASKED=masked)
        return y

    return op


@pytest.mark.parametrize("define", [cuda_only, with_a_cpu_kernel, triton_op])
def test_a_custom_op_takes_its_cuda_kernel(define):
    before, x = define(), torch.randn(4, 5)
    with emulate("cuda"):
        for op in (before, define()):
            assert torch.equal(op(x), 2 * x)
            assert op(x.to("meta")).is_meta
    with compile_for("sm_80") as launches:
        before(x.to("meta"))
    assert {launch.kernel.name for launch in launches} == {"_twice"}


@pytest.mark.parametrize("define", [cuda_only, triton_op])
def test_opcheck_takes_such_an_op(define, caplog):
    op, x = define(), torch.randn(4, 5, requires_grad=True)
    op.register_autograd(lambda ctx, grad: (op(grad), None))
    with emulate("cuda"):
        assert set(opcheck(op, (x, True), raise_exception=False).values()) == {"SUCCESS"}
        with pytest.raises(AssertionError, match=r"reads outside its tensor.*x as given"):
            opcheck(op, (x, False), test_utils=())
    assert "exception" not in caplog.text  # torch logs one if it cannot read a kernel


def test_other_threads_and_later_code_are_left_alone():
    op, x, run = with_a_cpu_kernel(), torch.ones(4), triton.JITFunction.run
    with emulate("cuda"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with emulate("cuda"):
            assert not pool.submit(op, x).result().any()
        assert op(x).all()
    assert not op(x).any() and triton.JITFunction.run is run


@triton.jit
def _asks_for_its_target(y):
    tl.static_assert(tl.target_info.is_hip() != tl.target_info.cuda_capability_geq(9))
    tl.store(y, tl.target_info.is_hip())


def test_a_launcher_and_a_kernel_may_ask_about_the_card():
    y = torch.ones(1)
    with emulate("cuda"):
        assert triton.runtime.driver.active.get_current_target().arch == 90
        if not torch.cuda.is_available():
            with torch.cuda.device(y.device):
                assert torch.cuda.get_device_capability(torch.cuda.current_device()) == (9, 0)
        _asks_for_its_target[1,](y)
    assert y.item() == 0
    with compile_for("gfx942") as launches:
        _asks_for_its_target[1,](y)
    assert "hsaco" in launches[0].kernel.asm


def test_compiling_covers_every_configuration_and_runs_none():
    y = torch.zeros(20)
    with compile_for("sm_90") as launches:
        tuned([2, 4, 16])[blocks(20)](y, 20, BROKEN=0)
        with pytest.raises(triton.OutOfResources, match="threads"):
            _twice[1,](y, y, 8, num_warps=64)
    assert [launch.grid for launch in launches] == [(5, 1, 1), (2, 1, 1)] and not y.any()
