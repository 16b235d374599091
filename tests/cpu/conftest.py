import pytest

import convops
from convops.cpu import build
from convops.ops import shortcut


@pytest.fixture(autouse=True)
def _needs_vectors():
    if build.instruction_set() is None:
        pytest.skip("this processor has neither AVX2 nor NEON")


@pytest.fixture
def restart():
    """Forgets the kernels that this process has loaded: now, when called, and after the test."""

    def forget():
        build.library_or_reason.cache_clear()
        build.unusable.clear()
        shortcut.forget()

    forget()
    yield forget
    forget()


@pytest.fixture
def native():
    with convops.use_kernel("native"):
        yield
