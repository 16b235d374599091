"""The emulator behind `compile_for`: it compiles each launch for a target, and runs nothing."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import triton

from convops.core.family import Launch
from convops.core.problem import Problem
from convops.cuda.launch import Interceptor, KernelLaunch, Tensors
from convops.cuda.triton_private import Variant
from convops.testing.cuda.targets import target_named


class Compiled(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, ...]


@functools.lru_cache(256)
def _compile(variant: Variant, **options: Any) -> Any:
    return variant.compile(options)


class Compiler(Interceptor):
    """Raises if a launch would exceed the target's shared memory, tensor memory or grid."""

    computes = False

    def __init__(self, target: str) -> None:
        self.target, self.arch = target_named(target), target
        self.launches: list[Compiled] = []

    def run(self, launch: Launch, problem: Problem, tensors: tuple[Any, ...]) -> None:
        launch(*tensors)

    def variant(self, launch: KernelLaunch, tensors: Tensors) -> Variant:
        return Variant(launch.kernel, (*tensors, *launch.scalars), self.target.arch)

    def launch(self, launch: KernelLaunch, tensors: Tensors) -> None:
        if fault := self.target.grid_fault(launch.grid, launch.options["num_warps"]):
            raise AssertionError(f"{launch.name} {fault}")
        variant = self.variant(launch, tensors)

        def build(options: dict[str, Any]) -> Any:
            kernel = _compile(variant, **options)
            if kernel.metadata.shared > self.target.shared:  # as loading it would
                raise triton.OutOfResources(kernel.metadata.shared, self.target.shared, "shared memory")
            return kernel

        kernel = launch.fitted(build, self.target.nvidia)
        if (columns := getattr(kernel.metadata, "tmem_size", None) or 0) > 512:
            raise AssertionError(f"{launch.name} needs {columns} columns of tensor memory, but there are 512")
        self.launches.append(Compiled(kernel, launch.grid))
