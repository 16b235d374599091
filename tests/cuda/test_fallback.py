"""A kernel that cannot be built costs one warning, and the call is right all the same."""

import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import convops
from convops import cuda
from convops.core import settings
from convops.core.family import KernelUnavailable
from convops.cuda import building
from convops.cuda.launch import KernelLaunch
from convops.dispatch import selection
from convops.ops import shortcut
from convops.testing import sample_inputs
from convops.testing.compare import assert_matches_reference
from convops.testing.cuda import Interpreter
from tests.cuda.test_launch import GpuTensor, driver  # noqa: F401


@pytest.fixture(autouse=True)
def _nothing_has_failed(monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    monkeypatch.setattr(building, "_failures", {})
    shortcut.forget()
    yield
    shortcut.forget()


class ThroughTriton(Interpreter):
    """Hands each launch to Triton, as a GPU's tensors would."""

    def launch(self, launch, tensors):
        launch(*(None if t is None else GpuTensor(dtype=t.dtype) for t in tensors))


def test_without_a_c_compiler_there_is_one_warning_and_cudnn_runs(driver):  # noqa: F811
    attempts = []

    def build_the_driver():
        attempts.append(1)
        raise subprocess.CalledProcessError(1, f"gcc /tmp/{len(attempts)}/driver.c")

    driver.get_current_target = build_the_driver
    ops = (convops.conv1d, convops.conv2d, convops.causal_conv1d, convops.causal_conv1d_update)
    x, w = torch.randn(2, 4, 9), torch.randn(4, 1, 3)
    with settings.changed(emulator=ThroughTriton()):
        with pytest.raises(KernelUnavailable, match="needs a C compiler"):
            convops.conv1d(x, w, groups=4)
        with settings.changed(strict=False), pytest.warns(RuntimeWarning, match="a C compiler") as warned:
            for op, _ in itertools.product(ops, range(2)):
                for sample in sample_inputs(op):
                    assert_matches_reference(op, *sample)
            convops.conv1d(x, w, groups=4)
            assert convops.explain(convops.conv1d, x, w, groups=4).steps[0].family == "aten"
            with convops.use_kernel("native"), pytest.raises(KernelUnavailable):
                convops.conv1d(x, w, groups=4)
    assert len(warned) == len(attempts) == 1


def _fill(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), n)


def test_a_variant_that_does_not_compile_is_tried_once_and_spoils_no_other(driver):  # noqa: F811
    kernel, causes = triton.jit(_fill), []
    for n in (5, 7):
        with pytest.raises(KernelUnavailable, match=r"(?s)cannot build _fill.*power of 2") as raised:
            KernelLaunch(kernel, (1,), {"n": n, "BLOCK": 3})(GpuTensor())
        causes.append(raised.value.__cause__)
    assert [cause is None for cause in causes] == [False, True]
    KernelLaunch(kernel, (1,), {"n": 5, "BLOCK": 4})(GpuTensor())
    assert len(driver.launches) == 1


@pytest.mark.parametrize(
    "stage, error",
    [
        ("load", RuntimeError("Triton Error [CUDA]: out of memory")),
        ("load", MemoryError()),
        ("launch", torch.OutOfMemoryError("no room for the scratch")),
        ("launch", RuntimeError("Triton Error [CUDA]: operation not permitted when stream is capturing")),
    ],
)
def test_an_error_that_may_pass_is_raised_and_not_kept(driver, stage, error):  # noqa: F811
    launch = KernelLaunch(triton.jit(_fill), (1,), {"n": 5, "BLOCK": 4})
    failing = mock.Mock(side_effect=error)
    fault = {"load_binary": failing} if stage == "load" else {"launches": mock.Mock(append=failing)}
    with mock.patch.multiple(driver, **fault), pytest.raises(type(error)) as raised:
        launch(GpuTensor())
    assert raised.value is error
    launch(GpuTensor())
    assert len(driver.launches) == 1


def test_a_binary_that_the_driver_refuses_is_a_failure_to_build(driver):  # noqa: F811
    driver.load_binary = mock.Mock(side_effect=RuntimeError("device kernel image is invalid"))
    for n in (5, 7):
        with pytest.raises(KernelUnavailable, match="image is invalid"):
            KernelLaunch(triton.jit(_fill), (1,), {"n": n, "BLOCK": 4})(GpuTensor())
    assert driver.load_binary.call_count == 1


class FailsOnce(Interpreter):
    def __init__(self, number):
        super().__init__()
        self.left = number

    def launch(self, launch, tensors):
        self.left -= 1
        if self.left == -1:
            raise KernelUnavailable(f"{launch.name} does not fit")
        super().launch(launch, tensors)


@pytest.mark.filterwarnings("ignore:convops is falling back")
def test_an_update_is_right_whichever_of_its_launches_fails():
    """So the launch that writes the state must be the last."""
    op = convops.causal_conv1d_update
    for index in range(len(sample_inputs(op))):
        for number in itertools.count():
            shortcut.forget()
            with settings.changed(emulator=(emulator := FailsOnce(number)), strict=False):
                assert_matches_reference(op, *sample_inputs(op)[index])
            if emulator.left >= 0:
                break
        assert number


def test_a_triton_that_does_not_load_leaves_cudnn_unless_strict(monkeypatch):
    monkeypatch.setitem(sys.modules, "convops.cuda.families", None)
    load = cuda.BACKEND.families.__wrapped__
    with pytest.raises(ImportError):
        load()
    with settings.changed(strict=False), pytest.warns(RuntimeWarning, match="kernels do not load"):
        assert [family.name for family in load()] == ["aten", "halves", "aten"]
