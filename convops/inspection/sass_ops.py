"""What NVIDIA's instructions do to integers, predicates and addresses, from sm_80 to sm_120.

An instruction that is not listed is taken to compute on data, which is all zeros, and so to give zero.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from convops.inspection import walk as bits
from convops.inspection.walk import FALSE, TRUE, WORD, ZERO, Instruction, Value, signed, where

if TYPE_CHECKING:
    from convops.inspection.sass import Operand, SassWalk

Semantics = Callable[["SassWalk", Instruction], Any]
_SEMANTICS: dict[str, Semantics] = {}
_PREDICATES = ("P", "UP")
_INSTRUCTION_BYTES = 16


def semantics(opcode: str) -> Semantics:
    """An instruction of the uniform datapath, such as UIMAD, does what its ordinary twin does."""
    return _SEMANTICS.get(opcode) or _SEMANTICS.get(opcode.removeprefix("U"), _gives_zero)


def _does(*opcodes: str) -> Callable[[Semantics], Semantics]:
    def register(function: Semantics) -> Semantics:
        _SEMANTICS.update(dict.fromkeys(opcodes, function))
        return function

    return register


def _parts(op: Instruction) -> tuple[Operand, list[Operand], list[Operand], list[Operand]]:
    """The result, the predicates written, the values read and the predicates read."""
    result, *rest = op.operands
    values = [operand for operand in rest if operand.kind not in _PREDICATES]
    first = rest.index(values[0])
    return result, rest[:first], values, rest[first + len(values) :]


def _is_wide(op: Instruction) -> bool:
    return any(modifier in ("64", "S64", "U64") for modifier in op.modifiers)


def _integer(w: SassWalk, op: Instruction, operand: Operand) -> Value:
    """An operand as the number that the instruction's type makes of it. U64 keeps its order only."""
    if _is_wide(op):
        return w.read_pair(operand) ^ np.int64(-(2**63) * ("U64" in op.modifiers))
    return w.read(operand) & WORD if "U32" in op.modifiers else signed(w.read(operand) & WORD)


def _size(op: Instruction) -> int:
    sizes = [int(m.lstrip("US")) // 8 for m in op.modifiers if re.fullmatch(r"[US]?(8|16|64|128|256)", m)]
    return sizes[-1] if sizes else 4


def _words(op: Instruction) -> range:
    return range(-(-_size(op) // 4))


def _gives_zero(w: SassWalk, op: Instruction) -> None:
    for operand in op.operands[1:]:
        w.raw(operand)  # it waits for any load of them
    if op.operands and op.operands[0].kind in _PREDICATES:
        w.decide(op.operands[0], FALSE)
    elif op.operands and op.operands[0].kind in ("R", "UR"):
        tile = re.match(r"HGMMA\.64x(\d+)|LDTM.*\.x(\d+)", op.name)
        words = int(tile[2] or int(tile[1]) // 2) if tile else 4 if op.name.startswith("HMMA") else 1
        for word in range(words):
            w.write(op.operands[0], ZERO, word)


@_does("NOP", "BAR", "BSSY", "BSYNC", "BREAK", "WARPSYNC", "NANOSLEEP", "YIELD", "WARPGROUP")
def _changes_nothing(w: SassWalk, op: Instruction) -> None:
    pass


# Integer arithmetic


@_does("MOV", "LDC", "LDCU", "CS2R")
def _move(w: SassWalk, op: Instruction) -> None:
    count = 2 if op.name == "CS2R" else len(_words(op))
    for word, value in enumerate([w.raw(op.operands[1], word) for word in range(count)]):
        w.write(op.operands[0], bits.extend(value, min(32, 8 * _size(op)), False), word)


@_does("S2R", "S2UR")
def _special(w: SassWalk, op: Instruction) -> None:
    known = {f"SR_CTAID.{axis}": ids for axis, ids in zip("XYZ", w.program_ids, strict=True)}
    known |= {"SR_TID.X": w.thread, "SR_LANEID": w.lane, "SR_LTMASK": (1 << w.lane) - 1}
    w.write(op.operands[0], known.get(op.operands[1].value, ZERO))


def _finish_sum(w: SassWalk, op: Instruction, total: Value) -> None:
    result, carries_out, _, carries_in = _parts(op)
    for carry in carries_in:
        total = total + w.predicate(carry)
    w.write(result, total)
    for count, carry in enumerate(carries_out):
        if carry.value is not None:
            w.decide(carry, total >> 32 > count)


@_does("IADD", "IADD3", "VIADD")
def _add(w: SassWalk, op: Instruction) -> None:
    result, _, terms, _ = _parts(op)
    if _is_wide(op):
        w.write_pair(result, sum(map(w.read_pair, terms)))
    else:
        _finish_sum(w, op, sum(map(w.read, terms)))


@_does("IMAD")
def _multiply_add(w: SassWalk, op: Instruction) -> None:
    result, carries_out, (a, b, c), carries_in = _parts(op)
    if "WIDE" not in op.modifiers and "HI" not in op.modifiers:
        return _finish_sum(w, op, (w.read(a) * w.read(b) & WORD) + w.read(c))
    product = _integer(w, op, a) * _integer(w, op, b)
    total = product + w.read_pair(c) + sum(w.predicate(carry).astype(np.int64) for carry in carries_in)
    w.write_pair(result, total) if "WIDE" in op.modifiers else w.write(result, total >> 32)
    for carry in carries_out:
        w.decide(carry, total.astype(np.uint64) < product.astype(np.uint64))


@_does("LEA")
def _shift_add(w: SassWalk, op: Instruction) -> None:
    a, b, *upper, shift = _parts(op)[2]
    shifted = signed(w.raw(a)) if "SX32" in op.modifiers else w.raw(a) | (w.raw(upper[0]) << 32 if upper else 0)
    shifted = (shifted << shift.value >> (32 if "HI" in op.modifiers else 0)) & WORD
    _finish_sum(w, op, ((shifted ^ WORD) + (a.sign == "-") if a.sign else shifted) + w.read(b))


@_does("SHF")
def _funnel_shift(w: SassWalk, op: Instruction) -> None:
    low, count, high = map(w.raw, op.operands[1:])
    limit = 64 if _is_wide(op) else 32
    count, pair = count % limit if "W" in op.modifiers else np.minimum(count, limit), low | high << 32
    if "L" in op.modifiers:
        pair = pair << count
    elif "S32" in op.modifiers or "S64" in op.modifiers:
        pair = pair >> count
    else:
        pair = (pair.astype(np.uint64) >> count.astype(np.uint64)).astype(np.int64)
    w.write(op.operands[0], pair >> 32 if "HI" in op.modifiers else pair)


def _truth_table(table: int, *inputs: Value) -> Value:
    """A bitwise function of some inputs, by expansion on the first."""
    first, half = inputs[0], 2 ** (len(inputs) - 1)
    ones = TRUE if first.dtype == bool else np.int64(-1)
    when_clear, when_set = (
        _truth_table(part, *inputs[1:]) if 0 < part < 2**half - 1 else ones if part else ~ones
        for part in (table % 2**half, table >> half)
    )
    return when_set if table % 2**half == table >> half else when_clear ^ (first & (when_clear ^ when_set))


@_does("LOP3")
def _logic(w: SassWalk, op: Instruction) -> None:
    *flag, result, a, b, c, table, also = op.operands
    value = _truth_table(int(table.value), w.raw(a), w.raw(b), w.raw(c)) & WORD
    if flag:
        w.decide(
            flag[0],
            (operator.and_ if "PAND" in op.modifiers else operator.or_)(value != 0, w.predicate(also)),
        )
    w.write(result, value)


@_does("PLOP3")
def _predicate_logic(w: SassWalk, op: Instruction) -> None:
    inputs = [w.predicate(operand) for operand in op.operands[2:5]]
    for result, table in zip(op.operands[:2], op.operands[5:], strict=True):
        w.decide(result, _truth_table(int(table.value), *inputs))


@_does("PRMT")
def _permute_bytes(w: SassWalk, op: Instruction) -> None:
    low, selector, high = map(w.raw, op.operands[1:])
    pair, value = low | high << 32, ZERO
    for place in range(4 if pair.any() else 0):
        choice = selector >> 4 * place
        byte = pair >> 8 * (choice & 7) & 0xFF
        value = value | where(choice & 8 != 0, (byte >> 7) * 0xFF, byte) << 8 * place
    w.write(op.operands[0], value)


def _function(opcode: str, function: Callable[..., Value]) -> None:
    _SEMANTICS[opcode] = lambda w, op: w.write(op.operands[0], function(op, *map(w.read, op.operands[1:])))


_function("IABS", lambda op, a: abs(signed(a)))
_function("SGXT", lambda op, a, count: bits.extend(a, np.minimum(count, 32), "U32" not in op.modifiers))
_function("BMSK", lambda op, start, count: ((1 << count) - 1) << start)
_function("BREV", lambda op, a: bits.reverse_bits(a))
_function("POPC", lambda op, a: bits.count_bits(a))
_function("FLO", lambda op, a: 32 - bits.bit_length(a) if "SH" in op.modifiers else bits.bit_length(a) - 1)


@_does("SEL", "FSEL")
def _select(w: SassWalk, op: Instruction) -> None:
    result, a, b, choice = op.operands
    values = [where(w.predicate(choice), w.raw(a, word), w.raw(b, word)) for word in _words(op)]
    for word, value in enumerate(values):
        w.write(result, value, word)


@_does("IMNMX", "VIMNMX", "VIMNMX3", "VIADDMNMX")
def _extreme(w: SassWalk, op: Instruction) -> None:
    result = next(operand for operand in op.operands if operand.kind not in _PREDICATES)
    rest = op.operands[op.operands.index(result) :]
    _, _, operands, (smallest, *_) = _parts(Instruction(op.name, op.run, op.modifiers, rest))
    values = [_integer(w, op, operand) for operand in operands]
    if op.name.startswith("VIADD"):
        total = (values.pop(0) + values.pop(0)) & WORD
        values.append(total if "U32" in op.modifiers else signed(total))
    best = values.pop()
    for value in values:
        best = where(w.predicate(smallest), np.minimum(best, value), np.maximum(best, value))
    if _is_wide(op):
        return w.write_pair(result, best ^ np.int64(-(2**63) * ("U64" in op.modifiers)))
    w.write(result, np.maximum(best, 0) if "RELU" in op.modifiers else best)


_RELATIONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


@_does("ISETP", "FSETP", "HSETP2")
def _compare(w: SassWalk, op: Instruction) -> None:
    holds, (fails,), (a, b, *_), (other, *lower_half) = _parts(op)
    relation = next(m for m in op.modifiers if m[:2] in _RELATIONS or m in ("NAN", "NUM"))
    if "ISETP" in op.name:
        x, y = _integer(w, op, a), _integer(w, op, b)
        value = _RELATIONS[relation](x, y)
        if lower_half:
            value = where(x == y, w.predicate(lower_half[0]), value)
    else:
        x, y = _real(w, a), _real(w, b)
        ordered = (
            _RELATIONS[relation[:2]](x, y) if relation[:2] in _RELATIONS else np.bool_(relation == "NUM")
        )
        value = where(np.isnan(x) | np.isnan(y), np.bool_(relation[2:] in ("U", "N")), ordered)
    join, other = next(_JOINS[m] for m in op.modifiers if m in _JOINS), w.predicate(other)
    w.decide(holds, join(value, other))
    if fails.value is not None:  # HSETP2 puts its upper half there
        w.decide(fails, join(value if op.name.startswith("HSETP2") else ~value, other))


def _packed_predicates(op: Instruction, mask: Operand, register: Operand) -> list[tuple[Operand, int]]:
    """The predicates that P2R or R2P moves, each with its bit in the register."""
    start = next((8 * int(m[-1]) for m in (*op.modifiers, register.suffix[1:]) if m[:1] == "B"), 0)
    kind = "UP" if op.name.startswith("U") else "P"
    return [(mask._replace(kind=kind, value=n), start + n) for n in range(7) if mask.value >> n & 1]


@_does("P2R", "UP2UR")
def _save_predicates(w: SassWalk, op: Instruction) -> None:
    result, _, other, mask = op.operands
    value = w.raw(other)
    for predicate, bit in _packed_predicates(op, mask, result):
        value = value & ~(1 << bit) | w.predicate(predicate).astype(np.int64) << bit
    w.write(result, value)


@_does("R2P", "UR2UP")
def _restore_predicates(w: SassWalk, op: Instruction) -> None:
    _, source, *mask = op.operands
    mask = mask or [source._replace(kind="number", value=0x7F, suffix="")]
    for predicate, bit in _packed_predicates(op, mask[0], source):
        w.decide(predicate, w.raw(source) >> bit & 1 != 0)


# The floating point that integer division is made of


def _real(w: SassWalk, operand: Operand) -> Value:
    value = bits.to_float(w.raw(operand))
    value = abs(value) if operand.absolute else value
    return -value if operand.sign else value


@_does("FADD", "FMUL", "FFMA")
def _real_arithmetic(w: SassWalk, op: Instruction) -> None:
    result, *operands = op.operands
    value = ZERO
    if any([w.raw(operand).ndim or w.raw(operand) for operand in operands]):  # noqa: C419
        a, b, *c = (_real(w, operand) for operand in operands)
        value = bits.float_bits(a + b if "FADD" in op.name else sum(c, a.astype(np.float64) * b))
    w.write(result, value)


@_does("MUFU")
def _special_function(w: SassWalk, op: Instruction) -> None:
    functions: dict[str, Any] = {"RCP": np.reciprocal, "EX2": np.exp2, "RSQ": lambda x: x**-0.5}
    function = functions.get(op.modifiers[0], lambda x: x)
    w.write(op.operands[0], bits.float_bits(function(_real(w, op.operands[1]))))


@_does("I2F", "I2FP")
def _to_real(w: SassWalk, op: Instruction) -> None:
    source = op.operands[1]
    number = w.read_pair(source).astype(np.uint64) if "U64" in op.modifiers else _integer(w, op, source)
    if narrow := next((m for m in op.modifiers if m in ("U8", "S8", "U16", "S16")), None):
        number = bits.extend(number, int(narrow[1:]), narrow[0] == "S")
    value = number.astype(np.float32)
    if "RP" in op.modifiers:
        value = where(value.astype(np.float64) < number, np.nextafter(value, np.float32("inf")), value)
    w.write(op.operands[0], bits.float_bits(value))


@_does("F2I")
def _to_integer(w: SassWalk, op: Instruction) -> None:
    rounding = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
    value = next((rounding[m] for m in op.modifiers if m in rounding), np.rint)(_real(w, op.operands[1]))
    number = bits.to_integer(value, 64 if _is_wide(op) else 32, not any(m[0] == "U" for m in op.modifiers))
    (w.write_pair if _is_wide(op) else w.write)(op.operands[0], number)


@_does("HFMA2")
def _half_constant(w: SassWalk, op: Instruction) -> None:
    """The assembler loads some integer constants as -0 × 0 plus two halves, to use an idle unit."""
    result, a, *_, high, low = op.operands
    if len(op.operands) != 5 or a.value is not None or low.kind != "number":
        return _gives_zero(w, op)
    halves = [bits.to_float(half.value).astype(np.float16).view(np.uint16) for half in (high, low)]
    w.write(result, np.int64(halves[0]) << 16 | np.int64(halves[1]))


# Between lanes


@_does("R2UR")
def _to_uniform(w: SassWalk, op: Instruction) -> None:
    w.write(op.operands[-2], w.first_lane(w.raw(op.operands[-1]), w.live))


@_does("SHFL")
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


@_does("VOTE", "VOTEU")
def _vote(w: SassWalk, op: Instruction) -> None:
    *ballot, flag, source = op.operands
    votes = w.spread(w.predicate(source) & w.live)
    for result in ballot:
        w.write(result, (votes << w.lane).sum(2, keepdims=True))
    everyone = (votes | ~w.live).all(2, keepdims=True)
    w.decide(flag, everyone if "ALL" in op.modifiers else votes.any(2, keepdims=True))


@_does("REDUX", "CREDUX")
def _reduce(w: SassWalk, op: Instruction) -> None:
    ways = {"SUM": np.add, "MIN": np.minimum, "MAX": np.maximum, "OR": np.bitwise_or, "XOR": np.bitwise_xor}
    way = next((ways[m] for m in op.modifiers if m in ways), np.bitwise_and)
    value = w.spread(w.raw(op.operands[1]))
    w.write(op.operands[0], way.reduce(signed(value) if "S32" in op.modifiers else value, 2, keepdims=True))


@_does("ELECT")
def _elect(w: SassWalk, op: Instruction) -> None:
    w.decide(op.operands[0], w.lane == w.first_lane(w.lane, w.live))


@_does("SYNCS", "UTCATOMSWS")
def _succeeds_at_once(w: SassWalk, op: Instruction) -> None:
    if op.operands[0].kind in _PREDICATES:
        w.decide(op.operands[0], TRUE)


# Memory


def _enabled(w: SassWalk, op: Instruction) -> Value:
    return w.live & w.predicate(op.operands[-1]) if op.operands[-1].kind in _PREDICATES else w.live


def _registers(op: Instruction) -> list[tuple[Operand, int]]:
    """The words that an access moves. One of 256 bits names two groups of four."""
    groups = [operand for operand in op.operands if operand.kind in ("R", "UR")]
    return [(group, word) for group in groups for word in range(len(_words(op)) // len(groups))]


def _address(w: SassWalk, op: Instruction) -> Value:
    return w.address([operand for operand in op.operands if operand.kind == "address"][-1])


@_does("LDG")
def _load(w: SassWalk, op: Instruction) -> None:
    values, arrival = w.load(_address(w, op), _size(op), _enabled(w, op))
    for (group, word), value in zip(_registers(op), values, strict=True):
        w.write(group, value, word)
        if group.value is not None:
            w.arrivals[group.kind, group.value + word] = arrival


@_does("STG")
def _store(w: SassWalk, op: Instruction) -> None:
    w.raw(op.operands[-1])
    w.store(_address(w, op), _size(op), w.live)


@_does("LDGSTS")
def _copy_asynchronously(w: SassWalk, op: Instruction) -> None:
    w.copies[-1] = np.maximum(w.copies[-1], w.load(_address(w, op), _size(op), _enabled(w, op))[1])


@_does("LDGDEPBAR")
def _close_group(w: SassWalk, op: Instruction) -> None:
    w.copies.append(w.copies[-1])


@_does("DEPBAR")
def _wait_for_groups(w: SassWalk, op: Instruction) -> None:
    if op.operands[0].value == "SB0" and (done := w.copies[: -1 - op.operands[1].value]):
        w.wait_until(done[-1])


@_does("LDS", "STS")
def _shared(w: SassWalk, op: Instruction) -> None:
    address, size = _address(w, op), min(4, _size(op))
    for group, word in _registers(op):
        if op.name.startswith("STS"):
            w.write_shared(address + 4 * word, size, w.raw(group, word), w.live)
        elif group.value is not None:
            value = w.read_shared(address + 4 * word, size)
            w.write(group, bits.extend(value, 8 * size, f"S{8 * size}" in op.modifiers), word)


@_does("LDSM", "STSM")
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


@_does("LDL", "STL")
def _spill(w: SassWalk, op: Instruction) -> None:
    address = int(_address(w, op).flat[0])
    for group, word in _registers(op):
        if op.name.startswith("STL"):
            w.assign(("stack", address + 4 * word), w.raw(group, word))
        else:
            w.write(group, w.registers["stack", address + 4 * word], word)


# Control


@_does("BRA", "CALL")
def _branch(w: SassWalk, op: Instruction) -> list[tuple[int, Value]]:
    *conditions, target = op.operands
    taken = FALSE if "DIV" in op.modifiers else w.live  # lanes in lockstep have not diverged
    for condition in conditions:
        taken = taken & w.predicate(condition) if condition.kind in _PREDICATES else taken
    return [(int(target.value) // _INSTRUCTION_BYTES, taken)]


@_does("RET")
def _return(w: SassWalk, op: Instruction) -> list[tuple[int, Value]]:
    address = w.spread(w.raw(op.operands[0]))
    targets = np.unique(address[w.spread(w.live)])
    return [(int(target) // _INSTRUCTION_BYTES, w.live & (address == target)) for target in targets]


@_does("EXIT", "BPT")
def _exit(w: SassWalk, op: Instruction) -> list[tuple[None, Value]]:
    return [(None, _enabled(w, op) if op.operands else w.live)]
