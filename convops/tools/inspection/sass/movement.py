"""The instructions that move values between lanes and memories, or threads between instructions."""

from __future__ import annotations

import numpy as np

from convops.tools.inspection import walk as bits
from convops.tools.inspection.sass.registers import Operand, SassWalk
from convops.tools.inspection.sass.semantics import PREDICATES, does, size_of, words_of
from convops.tools.inspection.walk import FALSE, TRUE, ZERO, Instruction, Value, signed

_INSTRUCTION_BYTES = 16

# Between lanes


@does("R2UR")
def _to_uniform(w: SassWalk, op: Instruction) -> None:
    w.write(op.operands[-2], w.first_lane(w.raw(op.operands[-1]), w.live))


@does("SHFL")
def _shuffle(w: SassWalk, op: Instruction) -> None:
    flag, result, source, lane, limits = op.operands
    lane, segment = w.raw(lane) & 31, w.raw(limits) >> 8 & 31
    first, bound = w.lane & segment, w.lane & segment | w.raw(limits) & 31 & ~segment
    picks = {
        "IDX": first | lane & ~segment,
        "BFLY": w.lane ^ lane,
        "UP": w.lane - lane,
        "DOWN": w.lane + lane,
    }
    picked = picks[op.modifiers[0]]
    valid = picked >= bound if "UP" in op.modifiers else picked <= bound
    w.write(result, w.from_lane(w.raw(source), np.where(valid, picked, w.lane)))
    w.decide(flag, valid)


@does("VOTE", "VOTEU")
def _vote(w: SassWalk, op: Instruction) -> None:
    *ballot, flag, source = op.operands
    votes = w.spread(w.predicate(source) & w.live)
    for result in ballot:
        w.write(result, (votes << w.lane).sum(2, keepdims=True))
    everyone = (votes | ~w.live).all(2, keepdims=True)
    w.decide(flag, everyone if "ALL" in op.modifiers else votes.any(2, keepdims=True))


@does("REDUX", "CREDUX")
def _reduce(w: SassWalk, op: Instruction) -> None:
    ways = {"SUM": np.add, "MIN": np.minimum, "MAX": np.maximum, "OR": np.bitwise_or, "XOR": np.bitwise_xor}
    way = next((ways[m] for m in op.modifiers if m in ways), np.bitwise_and)
    value = w.spread(w.raw(op.operands[1]))
    w.write(op.operands[0], way.reduce(signed(value) if "S32" in op.modifiers else value, 2, keepdims=True))


@does("ELECT")
def _elect(w: SassWalk, op: Instruction) -> None:
    w.decide(op.operands[0], w.lane == w.first_lane(w.lane, w.live))


@does("SYNCS", "UTCATOMSWS")
def _succeeds_at_once(w: SassWalk, op: Instruction) -> None:
    if op.operands[0].kind in PREDICATES:
        w.decide(op.operands[0], TRUE)


# Memory


def _enabled(w: SassWalk, op: Instruction) -> Value:
    return w.live & w.predicate(op.operands[-1]) if op.operands[-1].kind in PREDICATES else w.live


def _registers(op: Instruction) -> list[tuple[Operand, int]]:
    """The words that an access moves. One of 256 bits names two groups of four."""
    groups = [operand for operand in op.operands if operand.kind in ("R", "UR")]
    return [(group, word) for group in groups for word in range(len(words_of(op)) // len(groups))]


def _address(w: SassWalk, op: Instruction) -> Value:
    return w.address([operand for operand in op.operands if operand.kind == "address"][-1])


@does("LDG")
def _load(w: SassWalk, op: Instruction) -> None:
    values, arrival = w.load(_address(w, op), size_of(op), _enabled(w, op))
    for (group, word), value in zip(_registers(op), values, strict=True):
        w.write(group, value, word)
        if group.value is not None:
            w.arrivals[group.kind, group.value + word] = arrival


@does("STG")
def _store(w: SassWalk, op: Instruction) -> None:
    w.raw(op.operands[-1])
    w.store(_address(w, op), size_of(op), w.live)


@does("LDGSTS")
def _copy_asynchronously(w: SassWalk, op: Instruction) -> None:
    w.copies[-1] = np.maximum(w.copies[-1], w.load(_address(w, op), size_of(op), _enabled(w, op))[1])


@does("LDGDEPBAR")
def _close_group(w: SassWalk, op: Instruction) -> None:
    w.copies.append(w.copies[-1])


@does("DEPBAR")
def _wait_for_groups(w: SassWalk, op: Instruction) -> None:
    if op.operands[0].value == "SB0" and (done := w.copies[: -1 - op.operands[1].value]):
        w.wait_until(done[-1])


@does("LDS", "STS")
def _shared(w: SassWalk, op: Instruction) -> None:
    address, size = _address(w, op), min(4, size_of(op))
    for group, word in _registers(op):
        if op.name.startswith("STS"):
            w.write_shared(address + 4 * word, size, w.raw(group, word), w.live)
        elif group.value is not None:
            value = w.read_shared(address + 4 * word, size)
            w.write(group, bits.extend(value, 8 * size, f"S{8 * size}" in op.modifiers), word)


@does("LDSM", "STSM")
def _shared_matrices(w: SassWalk, op: Instruction) -> None:
    """Each 8 lanes name the rows of an 8×8 matrix of halves, of which every lane holds two."""
    (group,) = (operand for operand in op.operands if operand.kind == "R")
    for word in range(int(op.modifiers[-1]) if op.modifiers[-1].isdigit() else 1):
        value = w.raw(group, word) if op.name.startswith("STSM") else ZERO
        for half in range(2 if w.shared is not None or value.any() else 0):
            row, column = w.lane // 4, w.lane % 4 * 2 + half
            row, column = (column, row) if "MT88" in op.modifiers else (row, column)
            address = w.from_lane(_address(w, op), 8 * word + row) + 2 * column
            if op.name.startswith("STSM"):
                w.write_shared(address, 2, value >> 16 * half, w.live)
            else:
                value = value | w.read_shared(address, 2) << 16 * half
        if op.name.startswith("LDSM"):
            w.write(group, value, word)


@does("LDL", "STL")
def _spill(w: SassWalk, op: Instruction) -> None:
    address = int(_address(w, op).flat[0])
    for group, word in _registers(op):
        if op.name.startswith("STL"):
            w.assign(("stack", address + 4 * word), w.raw(group, word))
        else:
            w.write(group, w.registers["stack", address + 4 * word], word)


# Control


@does("BRA", "CALL")
def _branch(w: SassWalk, op: Instruction) -> list[tuple[int, Value]]:
    *conditions, target = op.operands
    taken = FALSE if "DIV" in op.modifiers else w.live  # lanes in lockstep have not diverged
    for condition in conditions:
        taken = taken & w.predicate(condition) if condition.kind in PREDICATES else taken
    return [(int(target.value) // _INSTRUCTION_BYTES, taken)]


@does("RET")
def _return(w: SassWalk, op: Instruction) -> list[tuple[int, Value]]:
    address = w.spread(w.raw(op.operands[0]))
    targets = np.unique(address[w.spread(w.live)])
    return [(int(target) // _INSTRUCTION_BYTES, w.live & (address == target)) for target in targets]


@does("EXIT", "BPT")
def _exit(w: SassWalk, op: Instruction) -> list[tuple[None, Value]]:
    return [(None, _enabled(w, op) if op.operands else w.live)]
