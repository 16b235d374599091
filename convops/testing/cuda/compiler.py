"""The emulator behind `compile_for`: it compiles each launch for a target, and runs nothing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from convops.core.family import Launch
from convops.core.problem import Problem
from convops.cuda.launch import KernelLaunch, Tensors
from convops.testing.cuda.card import Card
from convops.testing.cuda.triton_private import Variant

_TENSOR_MEMORY = 512  # columns


class Compiled(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, ...]


@functools.lru_cache(256)
def _compile(variant: Variant, **options: Any) -> Any:
    return variant.compile(options)


class Compiler(Card):
    """Raises if a launch would exceed the target's shared memory, tensor memory or grid."""

    computes = False

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self.launches: list[Compiled] = []

    def run(self, launch: Launch, problem: Problem, tensors: tuple[Any, ...]) -> None:
        launch(*tensors)

    def variant(self, launch: KernelLaunch, tensors: Tensors) -> Variant:
        return Variant(launch.kernel, (*tensors, *launch.scalars), self.target.arch)

    def _load(self, kernel: Any) -> Any:
        """Raise as loading it would."""
        for needed, limit, resource in (
            (kernel.metadata.shared, self.target.shared, "shared memory"),
            (getattr(kernel.metadata, "tmem_size", None) or 0, _TENSOR_MEMORY, "tensor memory"),
            (kernel.metadata.num_warps * self.target.lanes, 1024, "threads"),
        ):
            if needed > limit:
                raise triton.OutOfResources(needed, limit, resource)
        return kernel

    def launch(self, launch: KernelLaunch, tensors: Tensors) -> None:
        self.check_grid(launch.name, launch.grid, launch.options["num_warps"])
        variant = self.variant(launch, tensors)
        kernel = launch.fitted(lambda options: self._load(_compile(variant, **options)), self.target.nvidia)
        self.launches.append(Compiled(kernel, launch.grid))

    def launch_any(self, kernel: Any, values: list[Any], grid: Sequence[int] | None, options: Any) -> Any:
        compiled = Variant(kernel, values, self.target.arch).compile({"debug": kernel.debug, **options})
        if grid is not None:
            self.launches.append(Compiled(self._load(compiled), tuple(grid)))
        return compiled
