"""The choice of kernel family: order, forcing, measuring and `explain`."""

import dataclasses
import threading

import pytest
import torch

import convops
from convops import cpu, cuda
from convops.core import settings
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Backend, Family, KernelUnavailable
from convops.dispatch import plans, selection
from convops.fallback import onednn
from convops.ops import shortcut


class Bench:
    """A CPU whose families fill their results with a number, and take that many ticks of a clock."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.runs = monkeypatch, []

    def launch(self, number):
        return lambda *tensors: self.runs.append(number) or tensors[-1].fill_(number)

    def family(self, name, number, **fields):
        return Family(name, (FORWARD, ADJOINT, WEIGHT_GRAD), lambda problem: self.launch(number), **fields)

    def clock(self, work, device):
        work()
        return self.runs[-1]

    def install(self, *families, **fields):
        backend = dataclasses.replace(cpu.BACKEND, families=lambda: families, **fields)
        self.monkeypatch.setitem(plans.BACKENDS, "cpu", backend)
        shortcut.forget()


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    yield Bench(monkeypatch)
    shortcut.forget()


ARGS = (torch.ones(1, 2, 5), torch.ones(3, 2, 2))


def winner():
    return convops.conv1d(*ARGS).unique().item()


def test_the_first_willing_family_runs_and_explain_gives_the_reasons(bench):
    bench.install(
        bench.family("a", 1, declines=lambda p: "too wide"),
        bench.family("b", 2, defers=lambda p: "slower here"),
        bench.family("c", 3),
        bench.family("d", 4),
    )
    report = convops.explain(convops.conv1d, *ARGS)
    assert not bench.runs
    assert [(step.op, step.family) for step in report.steps] == [
        (FORWARD, "c"),
        ("conv_backward", "composed"),
        (ADJOINT, "c"),
        (WEIGHT_GRAD, "c"),
    ]
    assert "not a: too wide" in report
    assert "not b: slower here" in report
    assert winner() == 3
    with convops.use_kernel("b"):
        assert winner() == 2
    with convops.use_kernel("a"), pytest.raises(RuntimeError, match=r"use_kernel\('a'\) cannot .*too wide"):
        winner()


def test_a_deferring_family_serves_when_no_other_can(bench):
    bench.install(
        bench.family("a", 1, defers=lambda p: "slower"), bench.family("b", 2, declines=lambda p: "unsafe")
    )
    assert winner() == 1


def test_a_kernel_that_cannot_be_built_warns_once_unless_strict_or_forced(bench):
    def fail(problem):
        raise KernelUnavailable("the test has no compiler")

    bench.install(Family("a", (FORWARD,), fail), bench.family("b", 2))
    with pytest.raises(KernelUnavailable):
        winner()
    with settings.changed(strict=False):
        with pytest.warns(RuntimeWarning, match="no compiler") as warned:
            assert [winner(), convops.conv1d(*ARGS, padding=1).max()] == [2, 2]
        assert len(warned) == 1
        assert "not a: the test has no compiler" in convops.explain(convops.conv1d, *ARGS)
        with convops.use_kernel("a"), pytest.raises(KernelUnavailable):
            winner()


def unavailable(*tensors):
    tensors[-1].fill_(-1)
    raise KernelUnavailable("the test has no room")


def test_a_kernel_that_fails_at_a_later_launch_gives_way_for_good(bench):
    launches = [bench.launch(1), bench.launch(1), unavailable]  # as for a pointer of another alignment
    flaky = Family("a", (FORWARD,), lambda problem: lambda *tensors: launches.pop(0)(*tensors))
    bench.install(flaky, bench.family("b", 2), name="cuda")
    with settings.changed(strict=False), pytest.warns(RuntimeWarning, match="no room") as warned:
        assert [winner() for _ in range(5)] == [1, 1, 2, 2, 2]
    assert len(warned) == 1


def test_measuring_passes_over_a_tiling_that_cannot_be_built_unless_strict(bench):
    families = bench.family("a", 5, variants=lambda p: [unavailable]), bench.family("b", 3)
    bench.install(*families, name="cuda", measures=lambda: True, clock=lambda: bench.clock)
    with pytest.raises(KernelUnavailable):
        winner()
    with settings.changed(strict=False), pytest.warns(RuntimeWarning, match="no room"):
        assert winner() == 3


def test_measuring_passes_over_what_runs_out_of_memory_and_keeps_no_winner_if_all_do(bench):
    free = [0]

    def needing(memory, number):
        def launch(*tensors):
            if memory > free[0]:
                raise torch.OutOfMemoryError("the test's card is full")
            bench.launch(number)(*tensors)

        return Family(str(number), (FORWARD,), lambda problem: launch)

    families = needing(9, 1), needing(1, 5), needing(1, 3)
    bench.install(*families, name="cuda", measures=lambda: True, clock=lambda: bench.clock)
    with pytest.raises(torch.OutOfMemoryError):
        winner()
    free[0] = 1
    assert [winner(), winner()] == [3, 3]


def test_forcing_holds_for_the_backward_of_calls_inside_and_for_one_thread_only(bench):
    bench.install(bench.family("a", 1), bench.family("b", 2))
    x, elsewhere = ARGS[0].clone().requires_grad_(), []
    with convops.use_kernel("b"):
        y = convops.conv1d(x, ARGS[1])
        thread = threading.Thread(target=lambda: elsewhere.append(winner()))
        thread.start()
        thread.join()
    assert (elsewhere, winner()) == ([1], 1)
    assert torch.autograd.grad(y.sum(), x)[0].unique().item() == 2


def test_measuring_keeps_the_fastest_family_and_tiling(bench):
    state = {"measures": True, "clock": None}
    bench.install(
        bench.family("a", 5),
        bench.family("b", 1, declines=lambda p: "cannot"),
        bench.family(
            "c", 4, defers=lambda p: "should be slower", variants=lambda p: [bench.launch(3), bench.launch(6)]
        ),
        name="cuda",
        measures=lambda: state["measures"],
        clock=lambda: state["clock"],
    )
    assert (winner(), bench.runs) == (5, [5])  # no clock, as during graph capture
    state["clock"] = bench.clock
    assert winner() == 3
    assert set(bench.runs) == {3, 4, 5, 6}
    assert "not a: measured at" in convops.explain(convops.conv1d, *ARGS)
    state["clock"], bench.runs[:] = None, []
    assert (winner(), bench.runs) == (3, [3])
    state["measures"] = False
    assert winner() == 5


def test_cuda_measures_with_cudnn_benchmark_but_never_when_deterministic_or_capturing(monkeypatch):
    assert not cuda.BACKEND.measures()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert cuda.BACKEND.measures()
    for capturing in (False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda answer=capturing: answer)
        assert (cuda.BACKEND.clock() is None) == capturing
    torch.use_deterministic_algorithms(True)
    try:
        assert not cuda.BACKEND.measures()
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert not cuda.BACKEND.measures()


def test_explain_writes_nothing():
    model = torch.nn.Sequential(convops.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(3))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert [step.op for step in convops.explain(model, ARGS[0]).steps] == [FORWARD, WEIGHT_GRAD]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    state = torch.zeros(1, 2, 3)
    with torch.inference_mode():
        report = convops.explain(convops.causal_conv1d_update, ARGS[0], state, torch.ones(2, 4))
    assert report.steps[0].op == "causal_update"
    assert not state.any()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN to switch")
def test_a_repeated_call_follows_the_switch_of_onednn(monkeypatch):
    def plan(problem):
        answer = float(onednn.is_on())
        return lambda *tensors: tensors[-1].fill_(answer)

    backend = Backend("cpu", lambda: (Family("probe", (FORWARD,), plan),))
    monkeypatch.setitem(plans.BACKENDS, "cpu", backend)
    monkeypatch.setattr(shortcut, "_known", {})
    x, w = torch.ones(1, 1, 1), torch.ones(1, 1, 1)
    for enabled in (True, True, False, False, True):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        assert convops.conv1d(x, w).item() == enabled
