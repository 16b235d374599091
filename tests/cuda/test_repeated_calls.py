"""How many launches a call makes on a GPU, and what a repeated one still decides. No kernel is compiled."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

import convops
from convops import cuda, functional
from convops.core import settings
from convops.core.activations import ACTIVATIONS
from convops.core.family import KernelUnavailable
from convops.cuda import schedule
from convops.dispatch import execution, plans, selection
from convops.ops import shortcut
from convops.testing import reference
from convops.testing.compare import assert_near
from convops.testing.layouts import channels_last
from tests.cuda.absent_gpu import absent_gpu, calls
from tests.routes import recorded_ops
from tests.targets import tf32

LAYOUTS = pytest.mark.parametrize("arranged", [torch.clone, channels_last], ids=["first", "last"])
CALLS = pytest.mark.parametrize("name", calls())


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    monkeypatch.setattr(settings, "PLAIN", False)
    with absent_gpu() as gpu:
        yield gpu


def leaves(*shapes):
    return [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def launches_of(gpu, work):
    """The kernels that it launches. ATen may do no arithmetic beside them."""
    gpu.launches.clear()
    with recorded_ops() as ops:
        work()
    assert {op for op in ops if not op.startswith(("conv_", "causal_"))} <= {"detach", "new_empty"}
    return [launch.name for launch in gpu.launches]


@pytest.mark.parametrize("weight_layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 2), (7, 1)])
def test_a_channels_last_depthwise_forward_is_one_launch(gpu, taps, stride, weight_layout):
    x, w, b = leaves((8, 64, 48, 48), (64, 1, taps, taps), (64,))
    args = (channels_last(x), w.to(memory_format=weight_layout), b, stride, taps // 2, 1, 64)
    assert launches_of(gpu, lambda: convops.conv2d(*args, activation="silu")) == ["depthwise_convolve"]


def launches_of_backward(gpu, output, inputs, grad=None):
    grad = torch.empty_like(output) if grad is None else grad
    return launches_of(gpu, lambda: torch.autograd.grad(output, inputs, grad))


@LAYOUTS
@pytest.mark.parametrize("stride", [1, 2])
def test_a_3x3_backward_is_one_pass_and_one_sum(gpu, stride, arranged):
    x, w, b = leaves((16, 64, 32, 32), (64, 1, 3, 3), (64,))
    x, paddings = arranged(x), [1, 0, 4, "same", "causal", ((-2, 3), (0, 1))]
    cases = [(None, padding) for padding in paddings] + [(name, 1) for name in ACTIVATIONS]
    for activation, padding in cases:
        y = convops.conv2d(x, w, b, stride, padding, groups=64, activation=activation)
        assert launches_of_backward(gpu, y, (x, w, b)) == ["depthwise_backward", "sum_parts"], activation
    y = convops.conv2d(x, w, b, stride, 1, groups=64)
    of_a_sum = y.new_ones(()).expand(y.shape)
    assert launches_of_backward(gpu, y, (x, w, b), of_a_sum) == ["depthwise_backward", "sum_parts"]


@LAYOUTS
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_short_1d_backward_is_one_pass_and_one_sum(gpu, activation, arranged):
    x, w, b = leaves((4, 64, 256), (64, 1, 4), (64,))
    x, w2 = arranged(x), w.detach()[:, 0].requires_grad_()
    plain = convops.conv1d(x, w, b, padding="causal", groups=64, activation=activation)
    causal = convops.causal_conv1d(x, w2, b, activation=activation)
    for output, weight in ((plain, w), (causal, w2)):
        _, last = launches_of_backward(gpu, output, (x, weight, b))
        assert last == "sum_parts"


def test_a_relu_is_recomputed_only_where_that_saves_a_pass(gpu):
    def saves_output(x, w, kernel=None):
        saved, hooks = [], torch.autograd.graph.saved_tensors_hooks
        with settings.changed(kernel=kernel), hooks(lambda t: saved.append(t.data_ptr()), lambda _: None):
            return convops.conv2d(x, w, groups=8, activation="relu").data_ptr() in saved

    x, small, large = leaves((2, 8, 9, 9), (8, 1, 3, 3), (8, 1, 3, 5))
    assert not saves_output(x, small)
    assert saves_output(x, large)
    assert saves_output(x, small.detach())
    assert saves_output(x, small, "aten")


def runner(name):
    """One call and, if it has one, its backward."""
    function, tensors = calls()[name]
    trains = "update" not in name and "step" not in name
    tensors = [t.requires_grad_(trains) for t in tensors]

    def run():
        with torch.set_grad_enabled(trains):
            output = function(*tensors)
        if trains:
            torch.autograd.grad(output, tensors, torch.empty_like(output))

    return run


@contextlib.contextmanager
def nothing_is_decided():
    fail = mock.Mock(side_effect=AssertionError("the call was not bound"))
    with (
        mock.patch.object(plans, "plan_for", fail),
        mock.patch.object(functional, "ops", None),
        mock.patch.object(shortcut, "bind", fail),
    ):
        yield


@CALLS
def test_a_repeated_call_follows_the_stream_and_its_tensors_device(gpu, name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 1)
    run = runner(name)
    run()
    first = [launch.name for launch in gpu.launches]
    for gpu.current, gpu.stream in [(0, "side"), (1, "capturing")]:
        gpu.launches.clear()
        with nothing_is_decided():
            run()
        seen = [
            (one.name, one.compiled_for[0], one.device, one.stream, one.is_public) for one in gpu.launches
        ]
        assert seen == [(kernel, 1, 1, gpu.stream, False) for kernel in first]


def test_a_repeated_call_takes_new_workspace_so_that_graphs_and_streams_share_none(gpu, monkeypatch):
    made, scratch, run = [], schedule.scratch, runner("conv2d")
    monkeypatch.setattr(schedule, "scratch", lambda *args: made.append(scratch(*args)) or made[-1])
    for _ in range(3):
        run()
    assert len({launch.addresses[0] for launch in gpu.launches if launch.name == "sum_parts"}) == 3


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


@pytest.mark.parametrize("name", ["conv2d", "causal_conv1d", "causal_conv1d_update"])
def test_a_repeated_call_runs_the_kernel_that_suits_its_addresses(gpu, name):
    function, tensors = calls()[name]
    function(*tensors)
    with nothing_is_decided():
        for at in (*range(len(tensors)), *range(len(tensors)), None):
            function(*[misaligned(t) if i == at else t for i, t in enumerate(tensors)])
    assert len({launch.compiled_for for launch in gpu.launches}) == len(tensors) + 1
    for launch in gpu.launches:
        addresses = filter(None, launch.addresses)
        assert launch.compiled_for[1] == tuple(address % 16 == 0 for address in addresses)


def test_a_repeated_call_falls_back_from_a_kernel_that_only_its_addresses_need(gpu, monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    function, (x, w, b) = calls(torch.float32)["conv2d"]
    expected, gpu.fails = reference("conv2d", x, w, b, 1, 1, 1, 64, activation="relu"), lambda ok: not ok
    function(x, w, b)
    with pytest.raises(KernelUnavailable, match="ptxas has failed"):
        function(misaligned(x), w, b)
    with settings.changed(strict=False):
        function(x, w, b)
        with pytest.warns(RuntimeWarning, match="ptxas has failed"):
            assert_near(function(misaligned(x), w, b), expected)
        with nothing_is_decided():
            assert_near(function(x, w, b), expected)


def test_a_repeated_call_obeys_use_kernel_and_the_plain_switch(gpu, monkeypatch):
    function, tensors = calls()["conv1d"]
    for kernel in (None, "depthwise", "aten") * 2:
        gpu.launches.clear()
        with settings.changed(kernel=kernel):
            function(*tensors)
        assert len(gpu.launches) == (kernel != "aten")
        assert any(one.name == "depthwise_convolve" for one in gpu.launches) == (kernel == "depthwise")
    monkeypatch.setattr(settings, "PLAIN", True)
    shortcut.forget()
    function(*tensors), function(*tensors)
    assert [launch.is_public for launch in gpu.launches] == [True, True]
    assert not shortcut._known


def test_a_repeated_call_follows_tf32(gpu, monkeypatch):
    seen, executor = [], execution.executor

    def noting(problem, *rest):
        return lambda *operands: seen.append(problem.tf32) or executor(problem, *rest)(*operands)

    monkeypatch.setattr(execution, "executor", noting)
    x, w = torch.randn(2, 4, 8), torch.randn(4, 4, 3)
    for repeated in (contextlib.nullcontext(), nothing_is_decided()):
        with repeated:
            for allowed in (True, False):
                with tf32(allowed):
                    convops.conv1d(x, w)
    assert seen == [True, False, True, False]


def test_a_repeated_call_is_measured_once_and_never_while_it_is_captured(gpu, monkeypatch):
    times, clock = iter(range(0, -1000, -1)), mock.Mock(side_effect=lambda *_: next(times))
    backend = dataclasses.replace(cuda.BACKEND, clock=lambda: None if gpu.stream == "capturing" else clock)
    plans.BACKENDS["cpu"] = backend  # the fixture puts the CPU's back
    function, tensors = calls()["conv2d"]

    def launches(benchmark):
        gpu.launches.clear()
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
        function(*tensors)
        return len(gpu.launches)

    gpu.stream = "capturing"
    assert (launches(False), launches(True), launches(True), clock.call_count) == (1, 1, 1, 0)
    gpu.stream = "default"
    assert launches(True) > 1
    with nothing_is_decided():  # cuDNN was timed last, and so has won
        assert (launches(True), launches(False), launches(True)) == (0, 1, 0)
