"""AMD machine code: reading it from a compiled kernel, and the registers that its walk runs on."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convops.tools.inspection.amdgcn.semantics import semantics
from convops.tools.inspection.traffic import Traffic
from convops.tools.inspection.walk import (
    FALSE,
    TRUE,
    WORD,
    Instruction,
    Value,
    Walk,
    extend,
    float_bits,
    pack_parameters,
    where,
)

_NAMED = {"vcc": 106, "vcc_lo": 106, "vcc_hi": 107, "m0": 124, "exec": 126, "exec_lo": 126, "exec_hi": 127}
_LOCAL_MEMORY = 64 * 1024


class Operand(NamedTuple):
    kind: str  # a register file (s, v, a), or "number" or "name"
    value: Any
    words: int = 1
    negated: bool = False
    absolute: bool = False
    signed: bool = False  # how a part of it is extended


@functools.lru_cache(8192)
def _operand(text: str) -> Operand:
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return Operand("number", np.int64(int(text, 0)))
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand("number", float_bits(float(text)))
    marks, body = (text[0] == "-", "|" in text, "sext(" in text), text.removeprefix("sext(").strip("-|)")
    if found := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+)\])?", body):
        return Operand(found[1], int(found[2]), int(found[3] or found[2]) - int(found[2]) + 1, *marks)
    return Operand("s", _NAMED[body]) if body in _NAMED else Operand("name", body)


class Code:
    """A compiled kernel's instructions and resources."""

    def __init__(self, kernel: Any) -> None:
        self._text: str = kernel.asm["amdgcn"]
        self.warps: int = kernel.metadata.num_warps
        self.shared: int = kernel.metadata.shared
        self.registers, self.spilled = self.setting("; TotalNumVgprs:"), self.setting("; ScratchSize:")
        body = self._text.partition(f"\n{kernel.name}:")[2].partition(".amdhsa_kernel")[0]
        if self.setting("kernarg_preload_length"):  # the hardware skips the code that stands in for that
            body = body.partition("s_branch")[2]
        self._lines: list[tuple[str, str]] = []
        self._labels: dict[str, int] = {}
        for label, name, rest in re.findall(r"(?m)^(?:(\.L\w+):|\t([a-z]\w+)([^;\n]*))", body):
            if label:
                self._labels[label] = len(self._lines)
            else:
                self._lines.append((name, rest))
        self.names = [name for name, _ in self._lines]

    def setting(self, name: str) -> int:
        found = re.search(rf"{name} (\d+)", self._text)
        return int(found[1]) if found else 0

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        instructions = []
        for name, rest in self._lines:
            fields = re.findall(r"(?:[^\s,\[]|\[[^\]]*\])+", rest)
            modifiers = [
                field
                for field in fields
                if re.match(r"\w+:|(offen|idxen|sc\d|nt|lds|clamp|row_\w+)$|\w+cnt\(", field)
            ]
            operands = [
                Operand("number", self._labels[field]) if field in self._labels else _operand(field)
                for field in fields
                if field not in modifiers
            ]
            opcode = re.sub(r"_(e32|e64|sdwa|dpp)$", "", name)
            run = semantics(opcode)
            instructions.append(Instruction(opcode, run, modifiers, operands, gathers=name == "s_barrier"))
        return instructions

    @staticmethod
    def multiply_adds(name: str) -> int | None:
        found = re.match(r"v_mfma_\w+?_(\d+)x(\d+)x(\d+)(?:_(\d+)b)?", name)
        return math.prod(int(size or 1) for size in found.groups()) if found else 0

    def resident(self, threads: int, shared: int) -> int:
        """How many programs a compute unit holds. The compiler notes the waves for each of its 4 SIMDs."""
        return min(4 * self.setting("; Occupancy:") // self.warps, _LOCAL_MEMORY // max(1, self.shared))

    def start(self, arguments: Sequence[Any], grid: Sequence[int], programs: Value, traffic: Traffic) -> Walk:
        walk = AmdWalk(self, grid, programs, traffic)
        declared = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(?:global_buffer|by_value)", self._text)
        words = pack_parameters([int(size) for size in declared], arguments)
        walk.arguments[: len(words) + 3] = [*words, *grid]
        users = self.setting("user_sgpr_count")
        preloaded = self.setting("kernarg_preload_length")
        ids = [
            ids for axis, ids in zip("xyz", walk.program_ids, strict=True) if self.setting(f"group_id_{axis}")
        ]
        for number, value in enumerate([*walk.arguments[:preloaded], *ids], users - preloaded):
            walk.registers["s", number] = value
        walk.registers["v", 0] = walk.thread
        walk.write_pair(walk.EXEC, np.int64(-1))
        return walk


class AmdWalk(Walk):
    """A wave branches as one, and switches lanes off by its exec mask. The arguments lie at address 0."""

    lanes = 64
    VCC, EXEC = _operand("vcc"), _operand("exec")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.arguments = np.zeros(1024, np.int64)
        self.enabled = TRUE  # the exec mask, by lane
        self.registers["scc"] = FALSE
        self.accesses: list[Value] = []  # when each access to global memory is done

    def read(self, operand: Operand, word: int = 0) -> Value:
        if operand.kind == "number":
            return (operand.value >> 32 * word) & WORD
        return self.registers[operand.kind, operand.value + word] if operand.kind != "name" else np.int64(0)

    def read_part(self, operand: Operand, part: str) -> Value:
        """`part` is DWORD, or the like of WORD_1 or BYTE_3."""
        if part == "DWORD":
            return self.read(operand)
        bits = 16 if part.startswith("WORD") else 8
        return extend(self.read(operand) >> bits * int(part[-1]), bits, operand.signed) & WORD

    def read_pair(self, operand: Operand) -> Value:
        return self.read(operand) | self.read(operand, 1) << 32

    def read_mask(self, operand: Operand) -> Value:
        mask = self.read_pair(operand)
        return (mask >> self.lane) & 1 != 0 if ((mask != 0) & (mask != -1)).any() else mask != 0

    def write(self, operand: Operand, value: Value, word: int = 0) -> None:
        register = operand.kind, operand.value + word
        value = value & WORD
        self.assign(
            register, value if operand.kind == "s" else where(self.enabled, value, self.registers[register])
        )
        if register in (("s", _NAMED["exec_lo"]), ("s", _NAMED["exec_hi"])):
            enabled = self.read_mask(self.EXEC)
            self.enabled = TRUE if enabled.all() else enabled

    def write_pair(self, operand: Operand, value: Value) -> None:
        self.write(operand, value)
        self.write(operand, value >> 32, 1)

    def write_mask(self, operand: Operand, lanes: Value) -> None:
        lanes = lanes & self.enabled
        if lanes.ndim and lanes.shape[2] > 1:
            self.write_pair(operand, np.ascontiguousarray(np.packbits(lanes, 2, "little")).view(np.int64))
        else:
            self.write_pair(operand, -lanes.astype(np.int64))
