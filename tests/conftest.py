import gc
import importlib.util
import os
import shutil

import pytest
import torch

from convops.core import settings
from convops.cpu import dense
from tests.targets import EMULATED_CUDA, TARGETS

if not importlib.util.find_spec("triton"):  # it exists on Linux only, and these import it
    collect_ignore_glob = ["cuda/*", "tools/inspection/*", "testing/test_cuda_*", "models/test_on_triton.py"]

# torch's OpInfos call this when they are imported, and no later test could then set a flag.
torch.backends.disable_global_flags = lambda: None

dense.HAS_PRICES = True  # so that a Mac, which leaves dense layers to ATen, tests the kernels too

# Inductor would start a pool of compilers beside each worker, and a process to try each instruction set.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# torch and the model libraries hold millions of objects, which the collector would keep walking.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings list the frozen objects as leaks


@pytest.fixture(autouse=True)
def _seeded_and_strict():
    """A kernel that fails to build is an error here, so that no fallback can hide it."""
    torch.manual_seed(0)
    with settings.changed(strict=True):
        yield


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Runs a test once on each way that this machine has of running the ops."""
    with request.param.active():
        yield request.param


def _program(names, package):
    """The path of the first that is installed. Without one the test is skipped, but in CI it fails."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs {names[-1]}: on Debian, `apt-get install {package}`")
    return path


@pytest.fixture
def clang():
    return _program(["clang++-19", "clang++"], "clang-19")


@pytest.fixture
def arm64_gcc():
    return _program(["aarch64-linux-gnu-g++"], "g++-aarch64-linux-gnu")


@pytest.fixture
def qemu():
    return _program(["qemu-aarch64"], "qemu-user")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_triton") and item.callspec.params["target"] == EMULATED_CUDA:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("Triton exists on Linux only")
