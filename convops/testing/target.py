"""A way of running the ops: on a device, real or emulated, and perhaps with one family forced."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from convops import diagnostics
from convops.testing.compare import assert_matches_reference
from convops.testing.emulation import emulate


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    kernel: str | None = None
    emulated: bool = False

    def __str__(self) -> str:
        return "-".join(filter(None, ["emulated" * self.emulated, self.backend, self.kernel]))

    @property
    def device(self) -> str:
        return "cpu" if self.emulated else self.backend

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.emulated:
                stack.enter_context(emulate(self.backend))
            if self.kernel:
                stack.enter_context(diagnostics.use_kernel(self.kernel))
            if self.backend == "cuda":
                stack.enter_context(tf32(False))
            yield

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape).to(self.device, dtype)

    def check(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Values and all gradients, against the float64 reference."""
        assert_matches_reference(op, args, kwargs)


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, conv.fp32_precision = conv.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = before


def families_of(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> set[str]:
    """Those that would run a call and its backward. None would, if a forced one cannot."""
    try:
        steps = diagnostics.explain(op, *args, **kwargs).steps
    except RuntimeError as error:
        if "cannot serve" not in str(error):
            raise
        return set()
    return {step.family for step in steps if step.kind != "composed"}
