"""The check of a Metal family at its first use on a machine."""

import warnings

import pytest
import torch

import convops
from convops.core import settings
from convops.core.family import KernelUnavailable
from convops.dispatch import selection
from convops.mps import launch, trial
from convops.mps.families import FAMILIES
from convops.ops import shortcut
from convops.testing.compare import assert_matches_reference


def new_process():
    trial._verdict.cache_clear()
    selection._warned.clear()
    shortcut.forget()


@pytest.fixture(autouse=True)
def _new_machine(monkeypatch, tmp_path):
    """Only the verdicts are new: the stand-in keeps its builds."""
    monkeypatch.setattr(
        trial, "builds", type("builds", (), vars(trial.builds) | {"folder": lambda _: tmp_path})
    )
    new_process()
    yield
    new_process()


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(t, marks=pytest.mark.slow) for t in (torch.float16, torch.bfloat16))],
    ids=str,
)
def test_every_family_passes(shaders, dtype):
    device = torch.empty(0, device=shaders.device).device
    tried = [(*family.ops, family.name) for family in FAMILIES if family.kind == "native"]
    assert {trial._verdict(op, name, device, dtype) for op, name in tried} == {"passed"}


def test_a_miscompiled_shader_gives_way_with_one_warning_and_is_remembered(shaders, monkeypatch):
    source = launch._source
    monkeypatch.setattr(launch, "_source", lambda *args: source(*args).replace("sum += part", "sum -= part"))
    args = [torch.randn(shape, device=shaders.device) for shape in [(2, 3, 9), (3, 1, 4), (3,)]]
    for _ in range(2):
        with settings.changed(kernel=None, strict=False), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_matches_reference(convops.conv1d, args, {"groups": 3})
            steps = convops.explain(convops.conv1d, *args, groups=3).steps
            with convops.use_kernel("depthwise"), pytest.raises(KernelUnavailable, match="is wrong"):
                assert_matches_reference(convops.conv1d, args, {"groups": 3})
        (warning,) = caught
        assert "the Metal family depthwise is wrong on this machine" in str(warning.message)
        assert (steps[0].family, steps[-1].family) == ("depthwise", "aten")
        new_process()
        monkeypatch.setattr(trial, "_try", lambda *_: pytest.fail("the verdict was forgotten"))


def test_a_family_whose_trial_raises_gives_way_and_is_not_remembered(shaders, monkeypatch, tmp_path):
    def refuse(*_):
        raise RuntimeError("no command buffer")

    monkeypatch.setattr(launch.Kernel, "__call__", refuse)
    args = [torch.randn(shape, device=shaders.device) for shape in [(2, 3, 9), (3, 1, 4)]]
    with settings.changed(kernel=None, strict=False), pytest.warns(RuntimeWarning, match="no command buffer"):
        assert_matches_reference(convops.conv1d, args, {"groups": 3}, gradients=False)
    assert not list(tmp_path.glob("*.txt"))


def test_the_trial_is_hidden_from_the_callers_modes(shaders):
    x, w = torch.randn(2, 3, 9, device=shaders.device), torch.randn(3, 4, device=shaders.device)
    seed = torch.get_rng_state()
    with settings.changed(strict=False), torch.inference_mode():
        assert convops.explain(convops.causal_conv1d, x, w).steps[0].family == "causal"
        assert_matches_reference(convops.causal_conv1d, (x, w), gradients=False)
    assert trial._verdict.cache_info().currsize and torch.equal(torch.get_rng_state(), seed)
