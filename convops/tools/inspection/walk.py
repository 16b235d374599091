"""Walking a kernel's machine code, to count what its threads really execute.

The walk computes the integer arithmetic of every thread of some programs, on floating-point data that is
all zero. That decides each branch, loop, mask and address as the GPU would, however the compiler has
unrolled or moved them. A value is an int64 array over (programs, warps, lanes) that holds 32 bits; any axis
may have length 1. This file has what the instruction sets share.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convops.tools.inspection.traffic import Traffic

Value = Any  # an array, or a NumPy scalar if all threads agree

WORD = np.int64(0xFFFFFFFF)
ZERO, TRUE, FALSE = np.int64(0), np.True_, np.False_
_MOST_STEPS = 5_000_000


class Lost(RuntimeError):
    """The walk cannot follow this code, so it gives no figures at all."""


def signed(x: Value) -> Value:
    return (x ^ 0x80000000) - 0x80000000


def to_float(x: Value) -> Value:
    return x.astype(np.uint32).view(np.float32)


def float_bits(x: Value) -> Value:
    return np.float32(x).view(np.uint32).astype(np.int64)


def to_integer(x: Value, bits: int, is_signed: bool) -> Value:
    """Convert from floating point as GPUs do: towards zero, saturating, and with NaN as 0."""
    low, high = (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) if is_signed else (0, 2.0**bits - 1)
    clipped = np.clip(np.nan_to_num(x.astype(np.float64)), low, high)
    return clipped.astype(np.int64 if is_signed else np.uint64).astype(np.int64)


def where(condition: Value, a: Value, b: Value) -> Value:
    if not condition.ndim:
        return a if condition else b
    return a if not (a.ndim or b.ndim) and a == b else np.where(condition, a, b)


def extend(x: Value, bits: Value, is_signed: bool) -> Value:
    """The low `bits` bits of x, extended with zeros or with their sign."""
    field, sign = x & ((1 << bits) - 1), (1 << bits) >> 1
    return (field ^ sign) - sign if is_signed else field


def shift_right(x: Value, count: Value) -> Value:
    return (x.astype(np.uint64) >> count.astype(np.uint64)).astype(np.int64)


def bit_length(x: Value) -> Value:
    return np.frexp(x.astype(np.float64))[1].astype(np.int64)


def reverse_bits(x: Value) -> Value:
    return sum(((x >> bit) & 1) << (31 - bit) for bit in range(32))


def count_bits(x: Value) -> Value:
    return sum((x >> bit) & 1 for bit in range(32))


def pack_parameters(sizes: Sequence[int], values: Sequence[Any]) -> list[int]:
    """A kernel's arguments as 32-bit words. Triton appends null pointers of its own."""
    packed = b""
    for size, value in zip(sizes, [*values, *[0] * (len(sizes) - len(values))], strict=True):
        packed += bytes(-len(packed) % size)
        if isinstance(value, float):
            packed += struct.pack("<f" if size == 4 else "<d", value)
        else:
            packed += (int(value) % 256**size).to_bytes(size, "little")
    return [int(word) for word in np.frombuffer(packed + bytes(-len(packed) % 4), "<u4")]


@dataclasses.dataclass(slots=True)
class Instruction:
    name: str  # in full, as the disassembler prints it
    run: Callable[[Any, Instruction], Any]
    modifiers: Sequence[str]
    operands: Sequence[Any]
    guard: Any = None
    gathers: bool = False  # threads that went separate ways wait here for each other


class Walk:
    """The state of some programs. Threads at the same instruction run together, the earliest first."""

    lanes: int

    def __init__(self, code: Any, grid: Sequence[int], programs: Value, traffic: Traffic) -> None:
        self.code, self.traffic = code, traffic
        self.shape = (len(programs), code.warps, self.lanes)
        self.lane = np.arange(self.lanes).reshape(1, 1, -1)
        self.thread = np.arange(code.warps * self.lanes).reshape(1, -1, self.lanes)
        self.program_ids = [(programs // math.prod(grid[:i]) % grid[i]).reshape(-1, 1, 1) for i in range(3)]
        self.registers: dict[Any, Value] = collections.defaultdict(lambda: ZERO)
        self.shared: Value = None  # until something other than zeros is stored
        self.executed: collections.Counter[str] = collections.Counter()  # by name, once for each warp
        self.steps = 0
        self.present = self.live = self.writing = TRUE  # at this instruction; with its guard; to be written
        self._waiting: dict[int, Value] = {}
        # Time counts round trips to memory: a load arrives one after it is issued, and arithmetic is free.
        self.time = np.zeros((len(programs), 1, 1), np.int64)

    def run(self) -> None:
        instructions: list[Instruction] = self.code.instructions
        self._waiting[0] = TRUE
        with np.errstate(all="ignore"):
            while self._waiting:
                at = min(self._waiting, key=lambda at: (instructions[at].gathers, at))
                self.present = self._waiting.pop(at)
                self._run_from(at, instructions)

    def _run_from(self, at: int, instructions: list[Instruction]) -> None:
        warps = int(self.spread(self.present).any(2).sum())
        # Threads that have exited need no protection from writes.
        unguarded = self.present if self._waiting else TRUE
        while True:
            instruction = instructions[at]
            self.executed[instruction.name] += warps
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise Lost(f"it runs for more than {_MOST_STEPS} instructions")
            self.live, self.writing = self.present, unguarded
            if instruction.guard is not None:
                guard = self.predicate(instruction.guard)
                self.live, self.writing = self.present & guard, unguarded & guard
            jumps = instruction.run(self, instruction)
            at += 1
            if jumps is not None or (self._waiting and (at in self._waiting or instructions[at].gathers)):
                break
        staying = self.present
        for target, threads in jumps or ():
            staying = staying & ~threads
            self._wait_at(target, threads)
        self._wait_at(at, staying)

    def _wait_at(self, at: int | None, threads: Value) -> None:
        if at is not None and threads.any():
            threads = threads | self._waiting.get(at, FALSE)
            self._waiting[at] = TRUE if threads.all() else threads

    def predicate(self, operand: Any) -> Value:
        raise NotImplementedError

    def write(self, operand: Any, value: Value, word: int = 0) -> None:
        raise NotImplementedError

    def write_pair(self, operand: Any, value: Value) -> None:
        self.write(operand, value)
        self.write(operand, value >> 32, 1)

    def spread(self, x: Value) -> Value:
        return np.broadcast_to(x, self.shape)

    def assign(self, register: Any, value: Value) -> None:
        self.registers[register] = where(self.writing, value, self.registers[register])

    def from_lane(self, x: Value, lane: Value) -> Value:
        if not x.ndim or x.shape[2] == 1:
            return x
        return np.take_along_axis(x, lane if lane.ndim else lane.reshape(1, 1, 1), 2)

    def first_lane(self, x: Value, among: Value) -> Value:
        return self.from_lane(x, among.argmax(2, keepdims=True) if among.ndim else ZERO)

    def _shared_bytes(self, address: Value, size: int) -> tuple[Value, Value]:
        programs = np.arange(self.shape[0]).reshape(-1, 1, 1, 1)
        return programs, (self.spread(address)[..., None] + np.arange(size)) % self.shared.shape[1]

    def read_shared(self, address: Value, size: int) -> Value:
        if self.shared is None:
            return ZERO
        found = np.ascontiguousarray(self.shared[self._shared_bytes(address, size)])
        return found.view(f"u{size}")[..., 0].astype(np.int64) if found.any() else ZERO

    def write_shared(self, address: Value, size: int, value: Value, live: Value) -> None:
        """Indices and masks pass through shared memory when Triton changes their layout, or sums them."""
        if self.shared is None:
            if not value.any():
                return
            self.shared = np.zeros((self.shape[0], self.code.shared + 2048), np.uint8)
        programs, places = self._shared_bytes(address, size)
        live, programs = self.spread(live), np.broadcast_to(programs, places.shape)
        self.shared[programs[live], places[live]] = self.spread(value)[live][:, None] >> 8 * np.arange(size)

    def load(self, address: Value, size: int, live: Value) -> tuple[list[Value], Value]:
        """Each word that a load from global memory gives, and the time at which they arrive."""
        words = self.traffic.access(False, self.spread(address), size, self.spread(live))
        return words, self.time + self.spread(live).any((1, 2), keepdims=True)

    def store(self, address: Value, size: int, live: Value) -> None:
        self.traffic.access(True, self.spread(address), size, self.spread(live))

    def wait_until(self, time: Value) -> None:
        self.time = np.maximum(self.time, time)
