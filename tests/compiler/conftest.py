import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # These caches are keyed by the public ops' names, and would outlive a change to their composites.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield
