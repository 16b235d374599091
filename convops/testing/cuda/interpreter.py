"""The emulator behind `emulate("cuda")`.

It runs the IR that Triton's own front end makes of a launch, so integer widths, loop variables, type errors
and the specialisation of arguments are exactly the compiler's. Nothing in Triton is patched.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from convops.core import layout, settings
from convops.core.family import Launch
from convops.core.problem import Problem
from convops.cuda.launch import Interceptor, KernelLaunch, Tensors
from convops.cuda.triton_private import Variant
from convops.testing.cuda.machine import Fault, Program
from convops.testing.cuda.memory import Buffer, CheckedMemory
from convops.testing.cuda.operations import Array
from convops.testing.cuda.targets import TARGETS

_TARGET = TARGETS["sm_90"]


@functools.lru_cache(512)
def program_of(variant: Variant) -> Program:
    return Program(variant.ttir())


class _Call(threading.local):
    """The op that this thread is running: its tensors, and the kernels launched so far."""

    buffers: list[Buffer] | None = None
    kernels: list[str]


class Interpreter(Interceptor):
    """Runs launches on CPU tensors. With `ends`, only that many programs from each end of each grid."""

    arch = _TARGET.name

    def __init__(self, ends: int | None = None) -> None:
        self.ends = ends
        self.furthest: dict[str, int] = {}  # by tensor name, the highest element offset touched
        self._call = _Call()

    def run(self, launch: Launch, problem: Problem, tensors: tuple[Any, ...]) -> None:
        mutable = problem.RESULTS + problem.OVERWRITTEN
        named = zip(problem.OPERANDS + problem.RESULTS, tensors, strict=True)
        buffers = [Buffer(name, tensor, name in mutable) for name, tensor in named if tensor is not None]
        results = [buffer for buffer in buffers if buffer.name in problem.RESULTS and self.ends is None]
        for buffer in results:
            buffer.mark_unwritten()
        call = self._call
        call.buffers, call.kernels = buffers, []
        try:
            launch(*tensors)
        finally:
            call.buffers = None
        for buffer in results:
            if (element := buffer.first_unwritten()) is not None:
                kernels = " and ".join(dict.fromkeys(call.kernels)) or "a launch with no kernel"
                raise AssertionError(f"{kernels} left unwritten {buffer.describe(element)}")

    def note_scratch(self, tensor: Tensor) -> None:
        if self._call.buffers is not None:
            self._call.buffers.append(Buffer("scratch", tensor, writable=True))
            if self.ends is None:
                self._call.buffers[-1].mark_unwritten()

    def _owner(self, parameter: str, tensor: Tensor, known: list[Buffer]) -> Buffer:
        """The op's tensor of which `tensor` is a view. Operands may be slices of one storage."""
        sharing = [buffer for buffer in known if layout.share_storage(buffer.tensor, tensor)]
        before = [buffer for buffer in sharing if buffer.tensor.data_ptr() <= tensor.data_ptr()]
        if before:
            return max(before, key=lambda buffer: (buffer.tensor is tensor, buffer.tensor.data_ptr()))
        return sharing[0] if sharing else Buffer(parameter, tensor, writable=True)

    def _programs(self, count: int) -> Array:
        if self.ends is None or count <= 2 * self.ends:
            return np.arange(count)
        return np.r_[: self.ends, count - self.ends : count]

    def launch(self, launch: KernelLaunch, tensors: Tensors) -> None:
        if fault := _TARGET.grid_fault(launch.grid, launch.options["num_warps"]):
            raise AssertionError(f"{launch.name} {fault}")
        if self._call.buffers is not None:
            self._call.kernels.append(launch.name)
        variant = Variant(launch.kernel, (*tensors, *launch.scalars), _TARGET.arch, aligned=False)
        program, memory = program_of(variant), CheckedMemory(tracked=self.ends is None)
        owners = [
            None if tensor is None else self._owner(name, tensor, self._call.buffers or [])
            for name, tensor in zip(launch.pointers, tensors, strict=True)
        ]
        addresses = [
            None if owner is None or tensor is None else memory.map(owner, tensor)
            for owner, tensor in zip(owners, tensors, strict=True)
        ]
        arguments = variant.runtime_values((*addresses, *launch.scalars))
        try:
            program.run(arguments, launch.grid, self._programs(math.prod(launch.grid)), memory)
        except Fault as error:
            assert error.op is not None
            raise AssertionError(
                f"{launch.name} {error} (at {program.function.source_line(error.op)})"
            ) from None
        for owner in filter(None, owners):
            self.furthest[owner.name] = max(owner.furthest, self.furthest.get(owner.name, -1))


@contextlib.contextmanager
def ends_of_grids(programs: int = 2) -> Iterator[dict[str, int]]:
    """Like `emulate("cuda")`, but run only the first and last few programs of each launch.

    No other memory is touched, so tensors may be huge and uninitialised. Bounds are checked; races and
    unwritten elements are not. Yields the highest element offset touched in each tensor, by its name.
    """
    interpreter = Interpreter(programs)
    with settings.changed(emulator=interpreter, strict=True):
        yield interpreter.furthest
