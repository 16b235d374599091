"""The table of what NVIDIA's instructions do, from sm_80 to sm_120, and how their operands are laid out.

An instruction that is not in it is taken to compute on data, which is all zeros, and so to give zero.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from convops.tools.inspection.sass.registers import Operand, SassWalk
from convops.tools.inspection.walk import FALSE, WORD, ZERO, Instruction, Value, signed

Semantics = Callable[[SassWalk, Instruction], Any]
_SEMANTICS: dict[str, Semantics] = {}
PREDICATES = ("P", "UP")


def semantics(opcode: str) -> Semantics:
    """An instruction of the uniform datapath, such as UIMAD, does what its ordinary twin does."""
    return _SEMANTICS.get(opcode) or _SEMANTICS.get(opcode.removeprefix("U"), gives_zero)


def does(*opcodes: str) -> Callable[[Semantics], Semantics]:
    def register(function: Semantics) -> Semantics:
        _SEMANTICS.update(dict.fromkeys(opcodes, function))
        return function

    return register


def parts(op: Instruction) -> tuple[Operand, list[Operand], list[Operand], list[Operand]]:
    """The result, the predicates written, the values read and the predicates read."""
    result, *rest = op.operands
    values = [operand for operand in rest if operand.kind not in PREDICATES]
    first = rest.index(values[0])
    return result, rest[:first], values, rest[first + len(values) :]


def is_wide(op: Instruction) -> bool:
    return any(modifier in ("64", "S64", "U64") for modifier in op.modifiers)


def integer(w: SassWalk, op: Instruction, operand: Operand) -> Value:
    """An operand as the number that the instruction's type makes of it. U64 keeps its order only."""
    if is_wide(op):
        return w.read_pair(operand) ^ np.int64(-(2**63) * ("U64" in op.modifiers))
    return w.read(operand) & WORD if "U32" in op.modifiers else signed(w.read(operand) & WORD)


def size_of(op: Instruction) -> int:
    sizes = [int(m.lstrip("US")) // 8 for m in op.modifiers if re.fullmatch(r"[US]?(8|16|64|128|256)", m)]
    return sizes[-1] if sizes else 4


def words_of(op: Instruction) -> range:
    return range(-(-size_of(op) // 4))


def gives_zero(w: SassWalk, op: Instruction) -> None:
    for operand in op.operands[1:]:
        w.raw(operand)  # it waits for any load of them
    if op.operands and op.operands[0].kind in PREDICATES:
        w.decide(op.operands[0], FALSE)
    elif op.operands and op.operands[0].kind in ("R", "UR"):
        tile = re.match(r"HGMMA\.64x(\d+)|LDTM.*\.x(\d+)", op.name)
        words = int(tile[2] or int(tile[1]) // 2) if tile else 4 if op.name.startswith("HMMA") else 1
        for word in range(words):
            w.write(op.operands[0], ZERO, word)


@does("NOP", "BAR", "BSSY", "BSYNC", "BREAK", "WARPSYNC", "NANOSLEEP", "YIELD", "WARPGROUP")
def _changes_nothing(w: SassWalk, op: Instruction) -> None:
    pass
