import importlib.util

import pytest
import torch

from convops.core import settings
from tests.targets import TARGETS

if not importlib.util.find_spec("triton"):  # it exists on Linux only, and these import it
    collect_ignore_glob = ["cuda/*", "tools/inspection/*", "testing/test_cuda_*", "models/test_on_triton.py"]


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


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("Triton exists on Linux only")
