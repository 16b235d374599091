"""One case: check every contender's values, then time those that are right."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convops import diagnostics
from convops.testing.compare import assert_near, bound
from convops.tools.bench import timing
from convops.tools.bench.cases import OURS, STOCK, Case

FORWARD, TRAINING = "forward", "forward+backward"
_PEER_SLACK = 10  # peers round more often than we do; the check is for wrong results


class _Runner:
    def __init__(self, case: Case, mode: str) -> None:
        self.case, self.training = case, mode == TRAINING
        self.tensors: list[Any] = [
            t if t is None else t.detach().requires_grad_(self.training) for t in case.tensors
        ]
        with torch.no_grad():
            self.output = case.contenders[OURS](*self._fresh())
        # A zero gradient for all but the last sample lets one sample's reference check a full-size call.
        self.grad = torch.randn_like(self.output)
        self.probe = self.grad.clone()
        if case.expected is not None:
            self.probe[:-1] = 0

    def _fresh(self) -> list[Any]:
        return [t.clone() if i == self.case.state else t for i, t in enumerate(self.tensors)]

    def run(self, name: str, tensors: list[Any], grad: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(self.training):
            output = self.case.contenders[name](*tensors)
        if not self.training:
            return [output]
        leaves = [t for t in tensors if t is not None]
        return [output, *torch.autograd.grad(output, leaves, grad)]

    def _checked_part(self, results: list[Tensor]) -> list[Tensor]:
        if self.case.expected is not None:
            return [t[-1:] if i == 0 or i - 1 in self.case.batched else t for i, t in enumerate(results)]
        return [results[0], torch.cat([t.flatten() for t in results[1:]])] if self.training else results

    def results(self, name: str) -> list[Tensor]:
        return self._checked_part(self.run(name, self._fresh(), self.probe))

    def expected(self) -> list[Tensor]:
        if self.case.expected is None:
            return self.results(STOCK)
        sample = [t[-1:] if i in self.case.batched else t for i, t in enumerate(self.tensors)]
        wide = [t if t is None else t.detach().cpu().double().requires_grad_(self.training) for t in sample]
        output = self.case.expected(*wide)
        if not self.training:
            return [output]
        leaves = [t for t in wide if t is not None]
        return [output.detach(), *torch.autograd.grad(output, leaves, self.probe[-1:].cpu().double())]

    def work(self, name: str, inputs: Any) -> timing.Work:
        rest = self._fresh()[1:]
        return lambda: self.run(name, [next(inputs), *rest], self.grad)

    def minimum_bytes(self) -> int:
        """Each operand read once and each result written once."""
        operands = sum(t.nbytes for t in self.tensors if t is not None)
        state = 0 if self.case.state is None else self.tensors[self.case.state].nbytes
        return (
            3 * operands + 2 * self.output.nbytes if self.training else operands + self.output.nbytes + state
        )


def failure(error: Exception) -> dict[str, Any]:
    return {"error": f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]}


def _check(runner: _Runner, name: str, expected: list[Tensor]) -> None:
    input = runner.tensors[0]
    tf32 = input.is_cuda and input.dtype == torch.float32
    slack = 1 if name.startswith(OURS) and runner.case.expected is not None else _PEER_SLACK
    for i, (actual, wanted) in enumerate(zip(runner.results(name), expected, strict=True)):
        limit = bound(torch.float16 if tf32 else input.dtype, gradient=i > 0)
        # Rounding moves some values across an activation's kink, which changes their gradient outright.
        kinks = 0.1 if i > 0 and runner.case.kinked else 0.0
        assert_near(
            actual, wanted, max(limit * slack, kinks), f"{'a gradient' if i else 'the output'} of {name}"
        )


def modes(case: Case) -> list[str]:
    return [FORWARD] if case.state is not None or not case.trains else [FORWARD, TRAINING]


def verify(case: Case, mode: str, names: list[str]) -> dict[str, Any]:
    """The failure of each peer that is wrong, or refuses. A wrong result of ours raises."""
    runner, failures = _Runner(case, mode), {}
    expected = runner.expected()
    for name in (OURS, *names):
        try:
            if name not in case.unchecked:
                _check(runner, name, expected)
        except Exception as error:
            if name.startswith(OURS):
                raise
            failures[name] = failure(error)
    return failures


def _works(runner: _Runner, names: list[str], wrong: dict[str, Any]) -> dict[str, timing.Work]:
    inputs = timing.rotating(runner.tensors[0])
    return {name: runner.work(name, inputs) for name in (OURS, *names) if name not in wrong}


def host_seconds(
    case: Case, mode: str, names: list[str], budget: float, wrong: dict[str, Any]
) -> dict[str, float]:
    """What a call costs the host, which here does not wait for the device."""
    return timing.medians(_works(_Runner(case, mode), names, wrong), torch.device("cpu"), budget)


def measure(
    case: Case,
    mode: str,
    names: list[str],
    budget: float,
    ceilings: dict[str, float] | None,
    wrong: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The record for one mode, with each peer's failure in its place. `wrong` is from an earlier `verify`."""
    peers = verify(case, mode, names) if wrong is None else dict(wrong)
    runner, device = _Runner(case, mode), case.tensors[0].device
    works = _works(runner, names, peers)
    seconds = timing.medians(works, device, budget)
    figures: dict[str, dict[str, Any]] = {
        name: {"seconds": seconds[name], "peak_bytes": timing.peak_bytes(work, device)}
        for name, work in works.items()
    }
    record = figures.pop(OURS)
    for name, figure in figures.items():
        peers[name] = {**figure, "speedup": seconds[name] / seconds[OURS]}
    if case.flops and ceilings:
        flops = case.flops * (3 if mode == TRAINING else 1)
        record["share_of_copy"] = runner.minimum_bytes() / seconds[OURS] / ceilings["bytes_per_second"]
        record["share_of_matmul"] = flops / seconds[OURS] / ceilings["flops"]
    with torch.set_grad_enabled(mode == TRAINING):
        steps = diagnostics.explain(case.contenders[OURS], *runner.tensors).steps
    used = (
        step.family
        for step in steps
        if step.kind != "composed" and (mode == TRAINING or step.phase == FORWARD)
    )
    return {**record, "kernels": list(dict.fromkeys(used)), "peers": peers}
