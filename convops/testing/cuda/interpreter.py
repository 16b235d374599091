"""The emulator behind `emulate("cuda")`.

It runs the IR that Triton's own front end makes of a launch, so integer widths, loop variables, type errors
and the specialisation of arguments are exactly the compiler's.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from convops.core import layout, settings, torch_private
from convops.core.family import Launch
from convops.core.problem import Problem
from convops.cuda.launch import KernelLaunch, Tensors
from convops.testing.compare import KernelFault
from convops.testing.cuda.card import Card
from convops.testing.cuda.machine import Program
from convops.testing.cuda.memory import Buffer, CheckedMemory, Fault
from convops.testing.cuda.operations import Array
from convops.testing.cuda.triton_private import Variant


@functools.lru_cache(512)
def program_of(variant: Variant) -> Program:
    return Program(variant.ttir())


class _Call(threading.local):
    """The op that this thread is running: its tensors, and the kernels launched so far."""

    buffers: list[Buffer] | None = None
    kernels: list[str]


class Interpreter(Card):
    """Runs launches on CPU tensors. With `ends`, only that many programs from each end of each grid."""

    def __init__(self, ends: int | None = None) -> None:
        super().__init__("sm_90")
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
            if (unwritten := buffer.is_unwritten(slice(None))).any():
                kernels = " and ".join(dict.fromkeys(call.kernels)) or "a launch with no kernel"
                raise KernelFault(f"{kernels} left unwritten {buffer.describe(int(unwritten.argmax()))}")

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
        self.check_grid(launch.name, launch.grid, launch.options["num_warps"])
        if self._call.buffers is not None:
            self._call.kernels.append(launch.name)
        values = (*tensors, *launch.scalars)
        variant = Variant(launch.kernel, values, self.target.arch, aligned=False)
        self._execute(variant, values, launch.grid, strict=True)

    def launch_any(self, kernel: Any, values: list[Any], grid: Sequence[int] | None, options: Any) -> None:
        if kernel.is_gluon():
            raise NotImplementedError(f"the emulator cannot run {kernel.__name__}, which is written in Gluon")
        variant = Variant(kernel, values, self.target.arch, aligned=False)
        variant.source(options)
        if grid is not None:
            self._execute(variant, values, grid, strict=False)

    def _execute(self, variant: Variant, values: Sequence[Any], grid: Sequence[int], strict: bool) -> None:
        """Our own kernels are held to `strict` rules: they rely on nothing that Triton does not promise."""
        name, program, count = variant.kernel.__name__, program_of(variant), math.prod(grid)
        memory, arguments, owners = CheckedMemory(count, self.ends is None, strict), [], []
        for parameter, value in variant.named_values(values):
            if isinstance(value, Tensor):
                if not value.is_cpu or torch_private.stored(value) is not value:
                    raise RuntimeError(
                        f"{name} cannot be emulated on {parameter}, which has no data on the CPU"
                    )
                owners.append(self._owner(parameter, value, self._call.buffers or []))
                value = memory.map(owners[-1], value)
            arguments.append(value)
        try:
            program.run(arguments, grid, self._programs(count), memory)
        except Fault as error:
            assert error.op is not None
            ids = tuple(map(int, np.unravel_index(error.program, grid, order="F")))
            where = f"in program {ids}, at {program.module.source_line(error.op)}"
            raise KernelFault(f"{name} {error} ({where})") from None
        for owner in owners:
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
