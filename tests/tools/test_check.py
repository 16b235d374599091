"""`python -m convops check`."""

import torch

from convops.__main__ import main
from convops.fallback import aten
from convops.ops import shortcut


def test_it_passes_and_prints_the_versions(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output
    assert "cpu, default kernels" in output


def test_a_wrong_kernel_is_named_and_fails_it(capsys, monkeypatch):
    monkeypatch.setattr(aten._Call, "_bias", lambda self, bias: None)
    shortcut.forget()
    assert main(["check"]) == 1
    assert "FAILED conv2d of torch.float32 (2, 2, 6, 5)" in capsys.readouterr().out
