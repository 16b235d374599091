"""`torch.mps.compile_shader` for CPU tensors, with PyTorch's binding rules and Metal's limits."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convops.core import settings
from convops.core.family import Launch
from convops.core.problem import Problem
from convops.testing.compare import KernelFault
from convops.testing.mps import build
from convops.testing.mps.translate import MAX_BUFFERS

ELEMENTS = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool)
_MAX_CONSTANT_BYTES = 4096
_CELL = np.dtype([("defined", np.int64), ("writer", np.int64), ("other_accesses", np.int64, 3)])


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise KernelFault(message)


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("element", ctypes.c_long),
        ("count", ctypes.c_long),
        ("offsets", ctypes.c_void_p),
        ("cells", ctypes.c_void_p),
        ("reads", ctypes.c_long),
    )


class _Memory:
    """The elements of a tensor: where they lie, whether they may be written, and what has touched them."""

    def __init__(self, name: str, tensor: Tensor, writable: bool, defined: bool = True) -> None:
        _require(tensor.dtype in ELEMENTS, f"{name} has dtype {tensor.dtype}, which no shader can take")
        self.name, self.tensor, self.reads = name, tensor, 0
        self.count, self.offsets = tensor.numel(), None
        if not tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous():
            steps = (np.arange(n) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
            self.offsets = np.unique(sum(np.ix_(*steps)))
            self.count = len(self.offsets)
        self.cells = np.zeros(self.count, _CELL) if writable else None
        if self.cells is not None:
            self.cells["defined"] = defined

    def bind(self) -> _Buffer:
        """As in PyTorch, the storage offset is applied, and the strides are not passed."""
        if self.cells is not None:  # one dispatch ends before the next begins
            self.cells["writer"] = self.cells["other_accesses"] = 0
        tables = (None if table is None else table.ctypes.data for table in (self.offsets, self.cells))
        element = ELEMENTS.index(self.tensor.dtype)
        return _Buffer(self.name.encode(), self.tensor.data_ptr(), element, self.count, *tables)

    @property
    def unwritten(self) -> int:
        return 0 if self.cells is None else self.count - int(self.cells["defined"].sum())


def _constants(slot: int, argument: Any) -> _Memory:
    """A number or a list of them: int64 if the first is an int, and float32 if it is a float."""
    values = list(argument) if isinstance(argument, (list, tuple)) else [argument]
    kinds = (int,) if values and isinstance(values[0], int) else (int, float)
    bindable = bool(values) and all(isinstance(value, kinds) for value in values)
    _require(bindable, f"PyTorch cannot bind {argument!r} to buffer {slot}")
    tensor = torch.tensor(values, dtype=torch.float32 if float in kinds else torch.int64, device="cpu")
    _require(
        tensor.nbytes <= _MAX_CONSTANT_BYTES, f"buffer {slot} is a list of over {_MAX_CONSTANT_BYTES} bytes"
    )
    return _Memory(f"buffer {slot}", tensor, writable=False)


class _Function:
    max_threads_per_threadgroup = 1024

    def __init__(self, library: ctypes.PyDLL, name: str, has_barriers: bool) -> None:
        self.name, self.entry, self.has_barriers = name, library[f"enter_{name}"], has_barriers
        self.dispatch = library["standin_dispatch"]
        self.dispatch.restype = ctypes.c_char_p

    def __call__(self, *arguments: Any, threads: Sequence[int], group_size: Sequence[int]) -> None:
        emulator = settings.current().emulator
        if not isinstance(emulator, StandIn):
            raise RuntimeError(f"{self.name} was built for emulate('mps'), but is called outside it")
        grid = f"{self.name} has threads={threads} and group_size={group_size}"
        _require(1 <= len(threads) == len(group_size) <= 3, f"{grid}, which need one rank, from 1 to 3")
        _require(
            all(0 < n < 2**32 for n in (*threads, *group_size)), f"{grid}, but each must be a positive uint"
        )
        _require(math.prod(group_size) <= self.max_threads_per_threadgroup, f"{grid}, which is too large")
        _require(len(arguments) <= MAX_BUFFERS, f"{self.name} is given over {MAX_BUFFERS} buffers")
        memories = [
            emulator.memory_of(argument) if isinstance(argument, Tensor) else _constants(slot, argument)
            for slot, argument in enumerate(arguments)
        ]
        buffers = (_Buffer * len(memories))(*(memory.bind() for memory in memories))
        sizes = ((ctypes.c_uint * 3)(*(*size, 1, 1)[:3]) for size in (threads, group_size))
        fault = self.dispatch(self.entry, self.has_barriers, buffers, len(buffers), *sizes)
        _require(not fault, f"{self.name}: {fault.decode()}")
        for memory, buffer in zip(memories, buffers, strict=True):
            memory.reads += buffer.reads


class _Library:
    def __init__(self, source: str) -> None:
        self._library, self._has_barriers = build.load(source), "threadgroup_barrier" in source

    def __getattr__(self, name: str) -> _Function:
        return _Function(self._library, name, self._has_barriers)


class StandIn(settings.Emulator):
    """Runs the Metal shaders on the CPU, and raises AssertionError where one misuses memory."""

    device = "mps"
    compile_shader = _Library

    def __init__(self) -> None:
        self._memories: dict[int, _Memory] = {}

    def memory_of(self, tensor: Tensor) -> _Memory:
        """A tensor that is not the problem's is the launcher's workspace, which starts unwritten."""
        if id(tensor) not in self._memories:
            self._memories[id(tensor)] = _Memory("workspace", tensor, writable=True, defined=False)
        return self._memories[id(tensor)]

    def run(self, launch: Launch, problem: Problem, tensors: tuple[Any, ...]) -> None:
        mutable = problem.RESULTS + problem.OVERWRITTEN
        self._memories = memories = {
            id(tensor): _Memory(name, tensor, name in mutable, defined=name not in problem.RESULTS)
            for name, tensor in zip(problem.OPERANDS + problem.RESULTS, tensors, strict=True)
            if tensor is not None
        }
        given = list(memories.values())
        try:
            launch(*tensors)
        finally:
            self._memories = {}
        for memory in given:
            _require(not memory.unwritten, f"{memory.unwritten} elements of {memory.name} are left unwritten")
