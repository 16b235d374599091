"""The first two stages: the calls of `check`, and random ones for each family."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

from convops.testing import fuzz
from convops.testing.target import families_of
from convops.tools import check
from convops.tools.report.rig import Rig
from convops.tools.workers import Job, Skip

_CASES = 24  # of each family
_DRAWS = 1000  # in search of one that it accepts


def _checked(rig: Rig, index: int) -> dict[str, Any]:
    return {"families": sorted(check.run(rig.target, *list(check.calls(rig.target.device))[index]))}


def checks(rig: Rig) -> Iterator[Job]:
    calls = list(enumerate(check.calls("cpu")))
    for kernel in check.kernels(rig.target.backend):
        for index, call in calls[:: len(calls) // 2 + 1 if rig.quick else 1]:
            name = f"{kernel or 'default'} {index}, {check.describe(*call)}"
            yield Job("check", name, rig.work(_checked, index, kernel=kernel))


def _random_case(rig: Rig, first_seed: int) -> dict[str, Any]:
    family = rig.target.kernel or ""

    def is_wanted(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        # A vendor's FFT or Winograd transform leaves sums inexact, and so on either side of a kink.
        if rig.families[family] != "native" and kwargs.get("activation") in ("relu", "relu6", "leaky_relu"):
            return False
        return family in families_of(op, args, kwargs)

    for seed in range(first_seed, first_seed + _DRAWS):
        try:
            if fuzz.check(random.Random(seed), rig.target, is_wanted=is_wanted):
                return {"seed": seed}
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    raise Skip(f"it accepts none of {_DRAWS} random calls")


def random_cases(rig: Rig) -> Iterator[Job]:
    """The families take turns, so that all have had some if time runs out."""
    for case in range(1 if rig.quick else _CASES):
        for place, family in enumerate(rig.families):
            first_seed = (place * _CASES + case) * _DRAWS
            yield Job("random cases", f"{family} {case}", rig.work(_random_case, first_seed, kernel=family))
