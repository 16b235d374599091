"""Choosing a kernel family for a problem: by the device's order, by force, or by measuring."""

from __future__ import annotations

import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from convops.core.family import Clock, Family, KernelUnavailable, Launch
from convops.core.problem import Problem
from convops.fallback import parts

NATIVE, ATEN = "native", "aten"


class Choice(NamedTuple):
    family: Family
    launch: Launch
    passed_over: tuple[tuple[str, str], ...] = ()  # each earlier family's name and reason


def obeys(family: Family, forced: str | None) -> bool:
    # A composed family calls the primitives, each of which obeys in its turn.
    return forced in (None, family.name, family.alias, family.kind) or family.kind == "composed"


_warned: set[str] = set()


def excuse(error: KernelUnavailable, strict: bool) -> None:
    if strict:
        raise error
    if error.subject not in _warned:
        _warned.add(error.subject)
        warnings.warn(f"convops is falling back to a slower kernel: {error}", RuntimeWarning, stacklevel=1)


def without(families: Sequence[Family], failed: Family, reason: str) -> list[Family]:
    """The same families, of which one now declines everything."""
    return [dataclasses.replace(f, declines=lambda _: reason) if f is failed else f for f in families]


def _plan(family: Family, problem: Problem) -> Launch:
    """Our own kernels keep their running sums short. Other libraries are given a long sum in parts."""
    return parts.summed(problem, family.plan) if family.kind == ATEN else family.plan(problem)


def choose(op: str, families: Sequence[Family], problem: Problem, forced: str | None, strict: bool) -> Choice:
    """The first family that neither declines nor defers, or else the first that only defers."""
    eligible = [family for family in families if obeys(family, forced)]
    reasons: dict[Family, str] = {}
    deferred = []

    def by_preference() -> Iterator[Family]:
        for family in eligible:
            if reason := family.declines(problem):
                reasons[family] = reason
            elif forced != family.name and (reason := family.defers(problem)):
                reasons[family] = reason
                deferred.append(family)
            else:
                yield family
        yield from deferred

    for family in by_preference():
        try:
            launch = _plan(family, problem)
        except KernelUnavailable as error:
            excuse(error, strict or forced is not None)
            reasons[family] = str(error)
        else:
            passed_over = tuple((other.name, why) for other, why in reasons.items() if other is not family)
            return Choice(family, launch, passed_over)
    why = "; ".join(f"{family.name}: {reason}" for family, reason in reasons.items())
    who = "no kernel family can" if forced is None else f"use_kernel({forced!r}) cannot"
    raise RuntimeError(f"{op}: {who} serve this call ({why or 'this device has no such kernel for the op'})")


def candidates(families: Sequence[Family], problem: Problem, forced: str | None) -> Iterator[Choice]:
    """Every family that can run the problem, with each of its tilings."""
    for family in families:
        if obeys(family, forced) and not family.declines(problem):
            for launch in (_plan(family, problem), *family.variants(problem)):
                yield Choice(family, launch)


_TIMINGS = 5


def fastest(
    choices: Sequence[Choice], run: Callable[[Choice], Any], clock: Clock, problem: Problem, strict: bool
) -> Choice | None:
    """Time each choice, after one run that compiles it. A tie goes to the earlier. None if none could run."""

    def seconds(choice: Choice) -> float:
        try:
            run(choice)
            return statistics.median(clock(lambda: run(choice), problem.device) for _ in range(_TIMINGS))
        except KernelUnavailable as error:
            excuse(error, strict)
        except torch.OutOfMemoryError:  # cuDNN's own search also passes over a workspace that does not fit
            pass
        return math.inf

    if len(choices) == 1:
        return choices[0]
    timed = [(seconds(choice), choice) for choice in choices]
    least, winner = min(timed, key=lambda pair: pair[0])
    if least == math.inf:
        return None
    others = (
        (choice.family.name, f"measured at {t * 1e6:.1f} µs" if t < math.inf else "is unavailable")
        for t, choice in timed
        if choice is not winner
    )
    return winner._replace(passed_over=tuple(others))
