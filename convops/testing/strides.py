"""Agreement over mixed layouts: of real, meta and fake results in their strides, and of values."""

from __future__ import annotations

import dataclasses
import traceback
from typing import Any

import torch
from torch import Tensor

from convops.core import torch_private
from convops.core.layout import same_addresses
from convops.core.problem import Spec
from convops.testing.calls import THE_OP, Call, Findings, Mixture, Outcome, Part, as_given, as_real, twin
from convops.testing.compare import KernelFault, bound, is_differentiable
from convops.testing.gradients import rounding
from convops.testing.layouts import contiguous, expanded

_REPEATS = 6  # to measure noise
_ROOM = 8  # times the largest difference among those


def _describe(found: Tensor | Exception | None) -> str:
    if isinstance(found, Exception):
        frame = traceback.extract_tb(found.__traceback__)[-1]
        reason = str(found).strip() or f"`{frame.line}` at {frame.filename}:{frame.lineno}"
        return f"raises {type(found).__name__}: {reason}"
    if found is None:
        return "is missing"
    return f"has shape {tuple(found.shape)}, strides {found.stride()} and dtype {found.dtype}"


def _is_concrete(found: Tensor | Exception) -> bool:
    return isinstance(found, Exception) or all(isinstance(n, int) for n in (*found.shape, *found.stride()))


def _size(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def _expanded_copy(tensor: Tensor) -> Tensor:
    return contiguous(expanded(tensor))


def _plain(mixture: Mixture) -> Mixture:
    """The same values, where the caller put them or else in plain memory."""
    layouts = tuple(_expanded_copy if layout is expanded else as_given for layout in mixture.layouts)
    return Mixture(
        layouts, mixture.of_grad and (_expanded_copy if mixture.of_grad is expanded else contiguous)
    )


@dataclasses.dataclass
class Layouts:
    call: Call
    may_refuse: bool = False  # whether real, meta and fake may all raise for a layout other than the given
    size_one_strides: bool = True
    atol: float | None = None
    rtol: float | None = None
    _runs: dict[Mixture, list[Outcome]] = dataclasses.field(default_factory=dict, init=False)

    def runs(self, mixture: Mixture, count: int) -> list[Outcome]:
        runs = self._runs.setdefault(mixture, [])
        runs += [self.call.outcome(mixture) for _ in range(count - len(runs))]
        return runs

    def noise(self, mixture: Mixture, part: Part) -> float:
        """How far a part may be from itself, going by how it varies between equal calls."""
        runs = [run.get(part) for run in self.runs(mixture, _REPEATS)]
        if not all(isinstance(run, Tensor) and run.shape == runs[0].shape for run in runs):  # type: ignore[union-attr]
            return torch.inf
        first, *others = map(as_real, runs)  # type: ignore[arg-type]
        return _ROOM * max(_size(other - first) for other in others)

    def disagreements(self, real: Outcome, other: Outcome, kind: str) -> list[str]:
        if (THE_OP in real) != (THE_OP in other):
            said = [_describe(each[THE_OP]) if THE_OP in each else "returns" for each in (real, other)]
            return [f"the real op {said[0]}, but the {kind} one {said[1]}"]
        return [
            f"real {part} {_describe(real.get(part))}, but the {kind} one {_describe(other.get(part))}"
            for part in real | other
            if not self.lie_alike(real.get(part), other.get(part))
        ]

    def lie_alike(self, real: Any, other: Any) -> bool:
        if not (isinstance(real, Tensor) and isinstance(other, Tensor)):
            return isinstance(real, Exception) and isinstance(other, Exception)
        if not _is_concrete(other) or Spec.of(real) == Spec.of(other):
            return True
        is_alike = (real.shape, real.dtype) == (other.shape, other.dtype)
        return (
            not self.size_one_strides
            and is_alike
            and same_addresses(real.shape, real.stride(), other.stride())
        )

    def mispredictions(self, real: Outcome, mixture: Mixture) -> list[str]:
        tensors = self.call.laid_out(mixture)

        def on(device: str | None) -> Outcome:
            twins = tuple(lambda _, t=t: twin(t, device or t.device) for t in tensors)
            return self.call.outcome(mixture._replace(layouts=twins))

        # Backward on fake tensors of an absent accelerator fails, and no rule here depends on the device.
        with torch_private.fake_mode():
            fake = on("cpu" if mixture.of_grad else None)
        found = self.disagreements(real, fake, "fake")
        if found or not all(map(_is_concrete, fake.values())):  # a size from the data has no value on meta
            return found
        return self.disagreements(real, on("meta"), "meta")

    def are_close(self, part: Part, real: Outcome, plain: Outcome, noise: float = 0.0) -> bool:
        """By default it allows for another order of summation, and for TF32 in one layout alone."""
        actual, expected = real.get(part), plain[part]
        if not isinstance(actual, Tensor) or actual.shape != expected.shape:
            return False
        if actual.is_meta or not (is_differentiable(actual) or noise):
            return actual.is_meta or torch.equal(actual, expected)
        inputs = [t for t in self.call.tensors if is_differentiable(t)]
        limit = max(bound(t.dtype) for t in (actual, *inputs))
        usual = min(100 * limit, 0.05) * _size(as_real(expected))
        if actual.numel() < 4:  # its terms may happen to cancel
            usual += limit * max((float(as_real(t).nan_to_num(0, 0, 0).norm()) for t in inputs), default=0.0)
        if part.argument is not None:
            usual += rounding(
                plain[Part(part.result)], self.call.tensors[self.call.names.index(part.argument)]
            )
        atol = usual if self.atol is None and self.rtol is None else self.atol or 0.0
        return torch.allclose(
            as_real(actual), as_real(expected), self.rtol or 0.0, atol + noise, equal_nan=True
        )

    def differences(
        self, real: Outcome, mixture: Mixture, parts: list[Part], findings: Findings
    ) -> list[Part]:
        """The parts that differ, by more than their noise, from those for the same values in plain memory."""
        plain, found = self.runs(_plain(mixture), 1)[0], []
        for part in parts:
            if isinstance(plain.get(part), Tensor) and not self.are_close(part, real, plain):
                noise = self.noise(_plain(mixture), part)
                if noise > _size(as_real(plain[part])) / 2:
                    findings.skipped[part] = "its values vary too much between equal calls to compare layouts"
                elif not self.are_close(part, real, plain, noise):
                    found.append(part)
        return found

    def wrong_values(
        self, real: Outcome, mixture: Mixture, parts: list[Part], findings: Findings
    ) -> list[str]:
        if expanded in mixture.layouts:  # It makes ties, which an index or a gradient may break either way.
            parts = [part for part in parts if part.argument is None and is_differentiable(real[part])]
        parts = self.differences(real, mixture, parts, findings)
        # Rounding may tip a value over a kink, and chance is sometimes rare. Neither comes back each time.
        for seed in range(2):
            if parts:
                again = dataclasses.replace(
                    self, call=self.call.nudged(seed) if mixture.of_grad else self.call
                )
                if THE_OP not in (real := again.call.outcome(mixture)):
                    parts = again.differences(real, mixture, parts, findings)
        return [f"{part} has other values than for equal arguments in another layout" for part in parts]

    def check(self, backward: bool, predictions: bool) -> Findings:
        """Without `predictions` it looks at the values of the gradients alone."""
        findings, seen = Findings(), set[Any]()
        for mixture in self.call.mixtures(backward):
            key = (mixture.of_grad, *(tensor.stride() for tensor in self.call.laid_out(mixture)))
            if key in seen:
                continue
            is_given, real = not seen, self.call.outcome(mixture)
            seen.add(key)
            faults = self.mispredictions(real, mixture) if predictions else []
            errors = {part: error for part, error in real.items() if isinstance(error, Exception)}
            for part, error in errors.items() if not faults else ():
                is_refusal = part is THE_OP and not (predictions and isinstance(error, KernelFault))
                if not is_refusal or is_given or not self.may_refuse:
                    faults.append(f"{part} {_describe(error)}")
            if not is_given:
                parts = [part for part in real if part not in errors and (predictions or part.argument)]
                faults += self.wrong_values(real, mixture, parts, findings)
            findings.faults += [f"{fault}, with {self.call.describe(mixture)}" for fault in faults]
            if is_given and errors:
                break
        return findings


def assert_strides_agree(op: Any, args: Any, kwargs: dict[str, Any], gradients: bool = False) -> None:
    """What we ask of our own ops: no layout is refused, and meta predicts each gradient's strides too."""
    call = Call(torch_private.resolve_overload(op, args, kwargs), args, kwargs)
    call.tracked = [is_differentiable(tensor) for tensor in call.tensors]
    findings = Layouts(call).check(backward=gradients, predictions=True)
    if found := findings.faults + [f"{part}: {reason}" for part, reason in findings.skipped.items()]:
        raise AssertionError(f"{call.op}: " + "\n".join(found))
