"""Gradients against finite differences, in any precision and at any point.

A random direction covers every element of an argument at once, and halving it leads to the element that is
most in doubt. That one is judged alone, over a ladder of steps. A gradient is wrong only where the slopes
settle on another value, and do so at a nearby point too, so that a kink or a tie is never blamed.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from convops.testing.calls import (
    THE_OP,
    Call,
    Findings,
    Mixture,
    Outcome,
    Part,
    as_given,
    as_real,
    grad_output,
)

# Of an element's size. No two are in a simple ratio, or slopes that are rounded could agree by chance.
_STEPS = [0.125 * 0.39**k for k in range(16)]
# The error allowed in a gradient, by the narrowest dtype of the call. float32 may be multiplied as TF32.
_LIMITS = {torch.float64: 1e-4, torch.float32: 4e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}


def _eps(*tensors: Tensor) -> float:
    """No less than float32's, in which many kernels compute whatever they are given."""
    return max(2**-23, *(torch.finfo(tensor.dtype).eps for tensor in tensors))


def _norm(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).norm())


def _natural(result: Tensor, argument: Tensor) -> float:
    """A size for a gradient's terms, which holds even if they cancel."""
    return _norm(as_real(result)) / max(_norm(as_real(argument)), argument.numel() ** 0.5, 1.0)


def rounding(result: Tensor, argument: Tensor) -> float:
    """What may be left of a gradient that ought to be 0."""
    return 4 * _eps(result, argument) * max(_natural(result, argument), torch.finfo(argument.dtype).tiny)


@contextlib.contextmanager
def _same_draws(call: Call) -> Iterator[None]:
    """Every call inside one of these draws the same random numbers."""
    devices = list({tensor.device for tensor in call.tensors if not tensor.is_cpu})
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        yield


class _Slope(NamedTuple):
    central: float
    kink: float  # how far a subgradient may be from it
    noise: float
    terms: float


class _Verdict(NamedTuple):
    fault: str | None = None
    is_firm: bool = False  # whether a gradient of half or twice the size would have been caught


class _Probe:
    """The sum of one result times its grad_output, as a function of one argument."""

    def __init__(self, call: Call, outcome: Outcome, part: Part, limit: float) -> None:
        self.call, self.part, self.limit, self.at = call, part, limit, call.names.index(str(part.argument))
        self.argument, result = call.tensors[self.at], outcome[Part(part.result)]
        self.x, self.weights = as_real(self.argument), as_real(grad_output(result))
        self.grad = as_real(outcome[part]) if part in outcome else torch.zeros_like(self.x)
        self.typical = _norm(self.grad) / len(self.x) ** 0.5
        self.sizes = self.x.abs().clamp(min=min(_norm(self.x) / len(self.x) ** 0.5, 1.0) or 1.0)
        self.eps, self.natural = _eps(result, self.argument), _natural(result, self.argument)
        self.floor = rounding(result, self.argument)
        self.finite, self.tiny = as_real(result).isfinite(), torch.finfo(result.dtype).tiny
        self.centre, *again = (self.terms(self.x)[1] for _ in range(3))
        self.noise = max(_norm(other - self.centre) for other in again)

    def terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` as the op gets it, rounded, and the terms of the sum there. They are NaN if the op refuses."""
        values = torch.view_as_complex(x.view(-1, 2)) if self.argument.is_complex() else x
        moved = torch.empty_like(self.argument).copy_(values.view(self.argument.shape))
        tensors = [moved if i == self.at else t for i, t in enumerate(self.call.tensors)]
        x, terms = as_real(moved).clone(), torch.full_like(self.weights, torch.nan)
        with contextlib.suppress(Exception), _same_draws(self.call):
            results = self.call.results([as_given(tensor) for tensor in tensors])
            terms = torch.where(self.finite, self.weights * as_real(results[Part(self.part.result)]), 0.0)
        return x, terms

    def direction(self, seed: int) -> Tensor:
        signs = torch.randn(len(self.x), generator=torch.Generator().manual_seed(seed), device="cpu").sign()
        return (signs * self.sizes).nan_to_num(0, 0, 0)

    def suspect(self, seed: int) -> int:
        """The element to which halving leads, by always taking the half with the larger discrepancy."""
        direction = self.direction(seed) * self.eps ** (1 / 3) / 4

        def discrepancy(start: int, end: int) -> float:
            step = torch.zeros_like(direction)
            step[start:end] = direction[start:end]
            (above, high), (below, low) = self.terms(self.x + step), self.terms(self.x - step)
            return float((high - low).nansum() - ((above - below) * self.grad).nansum())

        start, end, whole = 0, len(self.x), discrepancy(0, len(self.x))
        while end - start > 1:
            middle = (start + end) // 2
            left = discrepancy(start, middle)
            start, end, whole = (
                (start, middle, left) if abs(left) > abs(whole - left) else (middle, end, whole - left)
            )
        return start

    def slope(self, i: int, relative: float) -> _Slope | None:
        step = torch.zeros_like(self.x)
        step[i] = relative * self.sizes[i]
        (above, high), (below, low) = self.terms(self.x + step), self.terms(self.x - step)
        up, down = float(above[i] - self.x[i]), float(self.x[i] - below[i])
        if not (up > 0 and down > 0 and (high - low).isfinite().all()):
            return None
        slopes = (high - low) / (up + down)
        bends = ((high - self.centre) / up - (self.centre - low) / down) / 2
        size = max(_norm(self.centre[slopes != 0]), float(self.centre.abs().max()), self.tiny)
        noise = (self.eps * size + 4 * self.noise) / (up + down)
        return _Slope(
            float(slopes.sum()), min(float(bends.abs().sum()), 4 * _norm(bends)), noise, _norm(slopes)
        )

    def judge(self, i: int) -> _Verdict:
        grad, found = float(self.grad[i]), {}
        if math.isinf(grad) or (math.isnan(grad) and not self.finite.all()):
            return _Verdict()

        def tolerance(slope: _Slope) -> float:
            return self.limit * max(abs(slope.central), self.typical, slope.terms) + self.floor

        def passes(slope: _Slope, allowed: float) -> _Verdict:
            return _Verdict(
                None, allowed <= max(abs(slope.central) / 2, self.typical / 2, self.natural / 1000)
            )

        for step in sorted(_STEPS, key=lambda step: abs(math.log(step / self.eps ** (1 / 3)))):
            if slope := self.slope(i, step):
                is_resolved = slope.terms or slope.noise < self.typical / 2
                if is_resolved and abs(slope.central - grad) <= tolerance(slope):
                    return passes(slope, tolerance(slope) + slope.noise)
                found[step] = slope
        slopes = [found[step] for step in _STEPS if step in found]
        # The finest steps get no response if they are rounded away, or if the element is in a dead zone.
        may_be_dead = self.typical and not grad
        while slopes and slopes[0].terms and not slopes[-1].terms:
            if may_be_dead and slopes[-1].noise < slopes[0].terms / 2:
                break
            slopes.pop()

        def spread(k: int) -> float:
            centrals = [slope.central for slope in slopes[k : k + 3]]
            return max(centrals) - min(centrals)

        def unrest(k: int) -> float:
            return spread(k) and spread(k) / (abs(slopes[k].central) + self.floor + 1e-300)

        if (k := min(range(len(slopes) - 2), key=unrest, default=None)) is None or unrest(k) > 0.5:
            return _Verdict()
        # If the op rounds more coarsely than its dtypes say, the longer steps are the truer ones.
        is_settled = slopes[k].terms and unrest(k) < 1e-3
        best, centrals = slopes[k], [slope.central for slope in slopes[k if is_settled else 0 : k + 3]]
        margin = tolerance(best) + 2 * spread(k) + best.noise + min(slope.kink for slope in slopes[k : k + 3])
        if min(centrals) - margin <= grad <= max(centrals) + margin:
            return passes(best, margin + abs(best.central - grad))
        element = torch.unravel_index(
            torch.tensor(i // (1 + self.argument.is_complex())), self.argument.shape
        )
        where = f"{self.part.argument}{list(map(int, element))}"
        return _Verdict(
            f"{self.part} is {grad:.5g} at {where}, but finite differences give {best.central:.5g}"
        )

    def verdict(self, doubts: Tensor) -> _Verdict:
        """`doubts` is largest at an element that ought to be looked at."""
        if not self.grad.any() and torch.equal(self.terms(self.x + self.direction(0) / 8)[1], self.centre):
            return _Verdict(None, True)  # this result does not depend on this argument
        largest = [int(values.abs().argmax()) for values in (self.grad, doubts)]
        chosen = [self.suspect(0), self.suspect(1), *largest, 0, len(self.x) - 1]
        is_firm = False
        for i in dict.fromkeys(chosen):
            if (verdict := self.judge(i)).fault:
                return verdict
            is_firm |= verdict.is_firm
        return _Verdict(None, is_firm)


def _outcome(call: Call, given: Mixture) -> Outcome:
    """Empty if anything was raised."""
    with _same_draws(call):
        outcome = call.outcome(given)
    return {} if any(isinstance(found, Exception) for found in outcome.values()) else outcome


def _widened(call: Call, given: Mixture) -> tuple[Call, Outcome]:
    """The call in the widest dtype that the op takes, if that is wider than its own."""
    for dtype in (torch.float64, torch.float32)[any(tensor.is_mps for tensor in call.tensors) :]:
        narrow = [t.is_floating_point() and 1 < t.itemsize < dtype.itemsize for t in call.tensors]
        wide = call.on([t.to(dtype) if n else t for t, n in zip(call.tensors, narrow, strict=True)])
        if any(narrow) and (outcome := _outcome(wide, given)):
            return wide, outcome
    return call, {}


def _verdicts(call: Call, given: Mixture, only: list[Part] | None = None) -> dict[Part, _Verdict]:
    outcome, (wide, wide_outcome) = _outcome(call, given), _widened(call, given)
    limit = max(_LIMITS.get(t.dtype.to_real(), 0.0) for t in (*call.tensors, *outcome.values()))

    def error(part: Part) -> Tensor:
        """From the wide call's, as a share of what is allowed."""
        if part not in outcome or part not in wide_outcome or outcome[part].shape != wide_outcome[part].shape:
            return torch.tensor([0.0 if wide_outcome and part not in outcome | wide_outcome else torch.inf])
        ours, exact = (as_real(each[part]).nan_to_num(0, 0, 0) for each in (outcome, wide_outcome))
        return (ours - exact).abs() / (limit * exact.abs().max() + 1e-300)

    verdicts = {}
    for result in [part for part, t in outcome.items() if t.requires_grad]:
        for name, tensor, tracked in zip(call.names, call.tensors, call.tracked, strict=True):
            part = Part(result.result, name)
            if tracked and not (tensor.numel() and outcome[result].numel()):
                verdicts[part] = _Verdict(None, True)
            elif tracked and (only is None or part in only):
                # Differences are far sharper in a wide dtype, and tell of this one as far as the two agree.
                agree = max(error(result).max(), error(part).max()) <= 1
                probe = (
                    _Probe(wide, wide_outcome, part, limit) if agree else _Probe(call, outcome, part, limit)
                )
                verdicts[part] = probe.verdict(error(part))
    return verdicts


def check_differences(call: Call, findings: Findings) -> None:
    given = next(call.mixtures(backward=True))
    verdicts = {} if any(tensor.is_meta for tensor in call.tensors) else _verdicts(call, given)
    if suspects := [part for part, verdict in verdicts.items() if verdict.fault]:
        nearby = _verdicts(call.nudged(0), given, suspects)
        verdicts |= {part: verdict for part, verdict in nearby.items() if not verdict.fault}
    if not verdicts:
        findings.skipped[THE_OP] = "no result has both values and a gradient"
    for part, verdict in verdicts.items():
        if verdict.fault:
            findings.faults.append(f"{verdict.fault}, with {call.describe(given)}")
        elif not verdict.is_firm:
            findings.skipped[part] = "finite differences are too coarse or too noisy to tell"
