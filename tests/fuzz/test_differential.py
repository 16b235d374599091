"""The quick form of the fuzzer of programs, whose long form is part of `make fuzz`."""

import collections

import pytest

from tests.fuzz import differential

pytestmark = pytest.mark.filterwarnings("ignore")  # torch's, about what random programs do


@pytest.mark.parametrize(
    "first", [0, 12, *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 72, 12))]
)
def test_random_programs_give_what_eager_mode_gives(first):
    counts = sum(map(differential.check, range(first, first + 12)), collections.Counter())
    assert counts["rewritten"] >= 6 and counts["fused"] >= 3, counts
    assert not counts["wrong in torch too: values"], counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_gives_it_through_inductor_too(seed):
    assert differential.check(seed, inductor=True)["rewritten"]
