"""The operands of AMD's instructions, and the registers that a walk of them runs on."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from convops.tools.inspection.walk import (
    FALSE,
    TRUE,
    WORD,
    Value,
    Walk,
    extend,
    float_bits,
    where,
)

_NAMED = {"vcc": 106, "vcc_lo": 106, "vcc_hi": 107, "m0": 124, "exec": 126, "exec_lo": 126, "exec_hi": 127}


class Operand(NamedTuple):
    kind: str  # a register file (s, v, a), or "number" or "name"
    value: Any
    words: int = 1
    negated: bool = False
    absolute: bool = False
    signed: bool = False  # how a part of it is extended


@functools.lru_cache(8192)
def parse_operand(text: str) -> Operand:
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return Operand("number", np.int64(int(text, 0)))
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand("number", float_bits(float(text)))
    marks, body = (text[0] == "-", "|" in text, "sext(" in text), text.removeprefix("sext(").strip("-|)")
    if found := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+)\])?", body):
        return Operand(found[1], int(found[2]), int(found[3] or found[2]) - int(found[2]) + 1, *marks)
    return Operand("s", _NAMED[body]) if body in _NAMED else Operand("name", body)


class AmdWalk(Walk):
    """A wave branches as one, and switches lanes off by its exec mask. The arguments lie at address 0."""

    lanes = 64
    VCC, EXEC = parse_operand("vcc"), parse_operand("exec")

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

    def write_mask(self, operand: Operand, lanes: Value) -> None:
        lanes = lanes & self.enabled
        if lanes.ndim and lanes.shape[2] > 1:
            self.write_pair(operand, np.ascontiguousarray(np.packbits(lanes, 2, "little")).view(np.int64))
        else:
            self.write_pair(operand, -lanes.astype(np.int64))
