import pytest

from tests.targets import TARGETS

SHADER_TARGETS = [target for target in TARGETS if target.backend == "mps" and target.kernel == "native"]


@pytest.fixture(params=SHADER_TARGETS, ids=str)
def shaders(request):
    """Our Metal kernels: on the stand-in, and on a Mac also on its GPU."""
    with request.param.active():
        yield request.param
