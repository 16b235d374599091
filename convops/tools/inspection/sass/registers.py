"""The operands of NVIDIA's instructions, and the registers that a walk of them runs on."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from convops.tools.inspection.walk import (
    FALSE,
    TRUE,
    WORD,
    ZERO,
    Value,
    Walk,
    float_bits,
)

_REGISTER = re.compile(r"(U?[RP])(\d+|Z|T)\b(.*)")
_PREFIX = re.compile(r"([-~!]?)(\|?)([^|]*)\|?(.*)")


class Operand(NamedTuple):
    kind: str  # a register file (R, UR, P, UP), or "number", "constant", "address" or "name"
    value: Any  # for a register its number, None for RZ and PT; for the bracketed kinds, the terms to add
    sign: str = ""  # "-", "~" or "!"
    absolute: bool = False
    suffix: str = ""


@functools.lru_cache(8192)
def parse_operand(text: str) -> Operand:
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
        terms = tuple(map(parse_operand, found[2].split("+")))
        return Operand("constant" if found[1] else "address", terms, sign, bool(bar))
    return Operand("name", body)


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

    def decide(self, operand: Operand, value: Value) -> None:
        if operand.value is not None:
            self.registers.setdefault((operand.kind, operand.value), FALSE)
            self.assign((operand.kind, operand.value), value)
            value = self.registers[operand.kind, operand.value]
            if value.ndim and (value.all() or not value.any()):  # a scalar is far cheaper to guard with
                self.registers[operand.kind, operand.value] = value.flat[0]
