"""What the two emulators share: the card that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convops.cuda.launch import Interceptor
from convops.testing.compare import KernelFault
from convops.testing.cuda.targets import target_named


class Card(Interceptor):
    def __init__(self, target: str) -> None:
        self.target, self.arch = target_named(target), target

    def check_grid(self, name: str, grid: Sequence[int], num_warps: int) -> None:
        if fault := self.target.grid_fault(grid, num_warps):
            raise KernelFault(f"{name} {fault}")

    def launch_any(self, kernel: Any, values: list[Any], grid: Sequence[int] | None, options: Any) -> Any:
        """Take a `kernel[grid](...)`, with a value for each parameter. A warm-up has no grid."""
        raise NotImplementedError
