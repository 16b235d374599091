"""Random long convolutions on our kernel, held to the float64 reference."""

import random

from convops.testing import fuzz
from convops.testing.target import Target


def sweep(count):
    with (target := Target("cpu", "native")).active():
        for seed in range(count):
            fuzz.check(random.Random(seed), target, [fuzz.long_filter])
