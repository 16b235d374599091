"""The package as a user gets it: built, installed outside the checkout, and run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    child = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def files(package):
    return {
        path.relative_to(package)
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.models
@pytest.mark.slow
def test_a_wheel_an_sdist_and_a_git_url_install_everything_and_run_the_demo(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "convops", source / "convops", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "source")):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    (wheel,), (sdist,) = (tmp_path.glob(f"dist/*.{suffix}") for suffix in ("whl", "tar.gz"))
    contents = []
    for name, origin in {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}.items():
        options = (
            "--no-deps",
            "--no-build-isolation",
            "--no-compile",
            "--no-index",
            "--target",
            tmp_path / name,
        )
        run(sys.executable, "-m", "pip", "install", "-q", *options, origin)
        package = tmp_path / name / "convops"
        contents.append({path: (package / path).read_bytes() for path in files(package)})
    assert set(contents[0]) == files(ROOT / "convops")
    assert contents[0] == contents[1] == contents[2]  # so one run of the demo stands for all three

    code = "import convops, runpy; print(convops.__file__); runpy.run_module('convops', run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "wheel")}
    output = run(sys.executable, "-c", code, "demo", cwd=tmp_path / "dist", env=environment)
    assert output.startswith(str(tmp_path / "wheel"))
    losses = [
        float(line.split()[1])
        for line in output.splitlines()
        if line[:4].strip().isdigit() and " x " not in line
    ]
    assert losses[-1] < losses[0]
    assert "rewritten to our kernel, with its pad, batch norm, silu" in output and "Inductor's" in output
    assert "Training on cuda" in output or "emulated on the CPU" in output or sys.platform != "linux"


def test_importing_loads_no_compiler_and_nothing_slow():
    code = "import sys, torch; before = set(sys.modules); import convops; print(*set(sys.modules) - before)"
    loaded = run(sys.executable, "-c", code).split()
    slow = (
        "triton",
        "sympy",
        "torch._dynamo",
        "torch._inductor",
        "torch.distributed.tensor",
        "torch.utils.flop_counter",
    )
    ours = ("convops.testing", "convops.cpu.", "convops.cuda.", "convops.mps.")
    assert "convops.registry" in loaded
    assert [name for name in loaded if name.startswith(slow + ours)] == []
