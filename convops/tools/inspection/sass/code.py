"""NVIDIA machine code: reading it from a compiled kernel, and the registers that its walk runs on."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convops.cuda import triton_private
from convops.tools.inspection.sass.semantics import semantics
from convops.tools.inspection.traffic import Traffic
from convops.tools.inspection.walk import (
    FALSE,
    TRUE,
    WORD,
    ZERO,
    Instruction,
    Value,
    Walk,
    float_bits,
    pack_parameters,
)

# Some disassemblers end a line with notes on scheduling, each of which starts with & or ?.
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@(!?U?P\w+)\s+)?([A-Z][\w.]*)\s*([^;&?]*)[^;]*;")
_REGISTER = re.compile(r"(U?[RP])(\d+|Z|T)\b(.*)")
_PREFIX = re.compile(r"([-~!]?)(\|?)([^|]*)\|?(.*)")


class Operand(NamedTuple):
    kind: str  # a register file (R, UR, P, UP), or "number", "constant", "address" or "name"
    value: Any  # for a register its number, None for RZ and PT; for the bracketed kinds, the terms to add
    sign: str = ""  # "-", "~" or "!"
    absolute: bool = False
    suffix: str = ""


@functools.lru_cache(8192)
def _operand(text: str) -> Operand:
    text = text.replace(".reuse", "").strip()
    if re.fullmatch(r"-?0x[0-9a-f]+", text):
        return Operand("number", np.uint64(int(text, 16) % 2**64).astype(np.int64))
    if re.fullmatch(r"[-+]?(\d[\d.e+-]*|INF|[QS]NAN)", text):
        return Operand("number", float_bits(float(re.sub("[QS]", "", text))), suffix=text)
    prefixed = _PREFIX.fullmatch(text)
    assert prefixed is not None
    sign, bar, body = prefixed[1], prefixed[2], prefixed[3] + prefixed[4]
    if found := _REGISTER.fullmatch(body):
        return Operand(found[1], int(found[2]) if found[2].isdigit() else None, sign, bool(bar), found[3])
    if found := re.fullmatch(r"(?:(c\[0x0\]) ?|desc\[\w+\])?\[(.+)\].*", body):
        terms = tuple(map(_operand, found[2].split("+")))
        return Operand("constant" if found[1] else "address", terms, sign, bool(bar))
    return Operand("name", body)


class Code:
    """A compiled kernel's instructions and resources."""

    def __init__(self, kernel: Any) -> None:
        text = triton_private.disassemble(kernel.asm["cubin"])
        self.arch: int = kernel.metadata.target.arch
        self.warps: int = kernel.metadata.num_warps
        self.shared: int = kernel.metadata.shared
        self.registers, frame = (int(re.findall(rf"{key}:(\d+)", text)[0]) for key in ("REG", "STACK"))
        self._lines = _LINE.findall(text)
        self.names = [name for _, name, _ in self._lines]
        # ptxas sometimes reserves a frame and then stores nothing in it.
        self.spilled = frame if any(name.startswith("STL") for name in self.names) else 0
        header = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
        self.parameter_sizes = [max(1, int(bits) // 8) for bits in re.findall(r"\.param \.\w(\d+)", header)]

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        instructions = []
        for guard, name, rest in self._lines:
            opcode, *modifiers = name.split(".")
            operands = [_operand(text) for text in re.split(r",| (?=0x)", rest) if text.strip()]
            run, gathers = semantics(opcode), opcode in ("BAR", "BSYNC")
            instructions.append(
                Instruction(name, run, modifiers, operands, _operand(guard) if guard else None, gathers)
            )
        return instructions

    @staticmethod
    def multiply_adds(name: str) -> int | None:
        """What one warp's tensor-core instruction computes: 0 for any other, and None if unknown."""
        if found := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)", name):
            return math.prod(map(int, found.groups())) // 4  # four warps share it
        if found := re.match(r"HMMA\.168(\d+)", name):
            return 16 * 8 * int(found[1])
        return None if "MMA" in name.partition(".")[0] else 0

    def resident(self, threads: int, shared: int) -> int:
        """How many programs a multiprocessor holds, given its threads and one program's shared memory."""
        # Each of 4 schedulers has 16K registers, handed out 8 to a thread. Each program takes 1 KB more
        # shared memory than it asks for.
        by_registers = 4 * (16384 // (32 * -(-self.registers // 8) * 8)) // self.warps
        by_shared = (shared + 1024) // (self.shared + 1024)
        slots = {86: 16, 89: 24, 120: 24}.get(self.arch, 32)
        return min(by_registers, by_shared, threads // (32 * self.warps), slots)

    def start(self, arguments: Sequence[Any], grid: Sequence[int], programs: Value, traffic: Traffic) -> Walk:
        walk = SassWalk(self, grid, programs, traffic)
        # Where the driver puts the sizes of a program and of the grid, and the arguments.
        sizes, parameters = (0x360, 0x380) if self.arch >= 100 else (0, 0x210 if self.arch >= 90 else 0x160)
        block = (32 * self.warps, 1, 1, *[0] * (self.arch >= 100))
        for start, words in (
            (sizes, (*block, *grid)),
            (parameters, pack_parameters(self.parameter_sizes, arguments)),
        ):
            walk.constants[start // 4 : start // 4 + len(words)] = words
        return walk


class SassWalk(Walk):
    lanes = 32

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.constants = np.zeros(2048, np.int64)
        self.arrivals: dict[Any, Value] = {}  # when each register that awaits a load is filled
        self.copies = [self.time]  # when each group of asynchronous copies is done; the last is still open

    def raw(self, operand: Operand, word: int = 0) -> Value:
        """One 32-bit word of an operand, before its sign is applied."""
        kind, value = operand.kind, operand.value
        if kind in ("R", "UR"):
            if value is None:
                return ZERO
            if self.arrivals and (kind, value + word) in self.arrivals:
                self.wait_until(self.arrivals.pop((kind, value + word)))
            return self.registers[kind, value + word]
        if kind == "number":
            return (value >> 32 * word) & WORD
        if kind == "constant":
            at = self.address(operand)
            return self.constants[at // 4 + word] >> 8 * (at % 4)
        return ZERO

    def read(self, operand: Operand) -> Value:
        """As an adder sees it: negating 0 gives 2³², which is the carry that subtracting 0 makes."""
        value = self.raw(operand)
        return (value ^ WORD) + (operand.sign == "-") if operand.sign else value

    def read_pair(self, operand: Operand) -> Value:
        value = self.raw(operand) | self.raw(operand, 1) << 32
        return ~value + (operand.sign == "-") if operand.sign else value

    def address(self, operand: Operand) -> Value:
        total, wide = ZERO, any(term.suffix in (".64", ".U32") for term in operand.value)
        for term in operand.value:
            if term.kind == "number":
                total = total + term.value
            elif term.suffix == ".64" or (wide and term.kind == "UR"):
                total = total + self.read_pair(term)
            else:
                total = total + self.raw(term) * int(term.suffix[2:] if term.suffix[:2] == ".X" else 1)
        return total if wide else total & WORD

    def predicate(self, operand: Operand) -> Value:
        if operand.kind in ("R", "UR"):  # R1.SIGN
            return self.raw(operand) >> 31 != 0
        value = TRUE if operand.value is None else self.registers.get((operand.kind, operand.value), FALSE)
        return ~value if operand.sign else value

    def write(self, operand: Operand, value: Value, word: int = 0) -> None:
        if operand.value is not None:
            self.assign((operand.kind, operand.value + word), value & WORD)

    def write_pair(self, operand: Operand, value: Value) -> None:
        self.write(operand, value)
        self.write(operand, value >> 32, 1)

    def decide(self, operand: Operand, value: Value) -> None:
        if operand.value is not None:
            self.registers.setdefault((operand.kind, operand.value), FALSE)
            self.assign((operand.kind, operand.value), value)
            value = self.registers[operand.kind, operand.value]
            if value.ndim and (value.all() or not value.any()):  # a scalar is far cheaper to guard with
                self.registers[operand.kind, operand.value] = value.flat[0]
