"""`python -m convops check`."""

import re

import pytest
import torch

import convops
from convops.__main__ import main
from convops.dispatch import plans
from convops.fallback import aten
from convops.ops import shortcut
from convops.tools import check
from tests.targets import EMULATED_CUDA


def test_it_passes_and_prints_the_versions(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output
    assert "cpu, default kernels" in output
    assert re.search(r"cpu, native kernels: .* right \(.*dense, .*long, .*vector", output)


@pytest.mark.triton
def test_on_a_gpu_its_calls_reach_the_forward_of_every_family():
    with EMULATED_CUDA.active():
        steps = [
            s for op, args, kwargs in check.calls("cpu") for s in convops.explain(op, *args, **kwargs).steps
        ]
    ours = {family.name for family in plans.BACKENDS["cuda"].families() if family.kind == "native"}
    assert ours <= {step.family for step in steps if step.phase == "forward"}


def test_a_wrong_kernel_is_named_and_fails_it(capsys, monkeypatch):
    monkeypatch.setattr(aten._Call, "_bias", lambda self, bias: None)
    shortcut.forget()
    assert main(["check"]) == 1
    assert "FAILED conv2d of torch.float32 (2, 2, 6, 5)" in capsys.readouterr().out
