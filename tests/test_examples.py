"""Every file of examples/ runs as a program. Each checks its own results."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


def test_there_are_examples():
    assert EXAMPLES


def case(example):
    marks = [pytest.mark.triton] if "import triton" in example.read_text() else []
    return pytest.param(example, marks=marks, id=example.name)


@pytest.mark.parametrize("example", [case(example) for example in EXAMPLES])
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
