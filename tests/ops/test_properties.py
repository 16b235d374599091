"""Random geometry, layouts, dtypes and epilogues. `make fuzz` is the long form."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from convops.testing.fuzz import check


@pytest.mark.slow_on_triton
def test_random_calls_have_the_right_values_gradients_and_strides(target):
    @settings(
        max_examples=30 if target.emulated else 200,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # each new shape may compile a kernel, which makes shrinking too slow
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def holds(rng):
        check(rng, target)

    holds()
