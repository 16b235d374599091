"""The instructions that compute within a thread: on integers, addresses and predicates."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from convops.tools.inspection import walk as bits
from convops.tools.inspection.sass.registers import Operand, SassWalk
from convops.tools.inspection.sass.semantics import (
    PREDICATES,
    does,
    gives_zero,
    integer,
    is_wide,
    parts,
    size_of,
    words_of,
)
from convops.tools.inspection.walk import TRUE, WORD, ZERO, Instruction, Value, signed, where


@does("MOV", "LDC", "LDCU", "CS2R")
def _move(w: SassWalk, op: Instruction) -> None:
    count = 2 if op.name == "CS2R" else len(words_of(op))
    for word, value in enumerate([w.raw(op.operands[1], word) for word in range(count)]):
        w.write(op.operands[0], bits.extend(value, min(32, 8 * size_of(op)), False), word)


@does("S2R", "S2UR")
def _special(w: SassWalk, op: Instruction) -> None:
    known = {f"SR_CTAID.{axis}": ids for axis, ids in zip("XYZ", w.program_ids, strict=True)}
    known |= {"SR_TID.X": w.thread, "SR_LANEID": w.lane, "SR_LTMASK": (1 << w.lane) - 1}
    w.write(op.operands[0], known.get(op.operands[1].value, ZERO))


def _finish_sum(w: SassWalk, op: Instruction, total: Value) -> None:
    result, carries_out, _, carries_in = parts(op)
    for carry in carries_in:
        total = total + w.predicate(carry)
    w.write(result, total)
    for count, carry in enumerate(carries_out):
        if carry.value is not None:
            w.decide(carry, total >> 32 > count)


def _by_halves(
    w: SassWalk, op: Instruction, operands: list[Operand], function: Callable[..., Value]
) -> Value:
    """The compiler packs small indices two to a register."""

    def half(operand: Operand, shift: int) -> Value:
        value = bits.extend(w.raw(operand) >> shift, 16, "U16x2" not in op.modifiers)
        return -value if operand.sign else value

    low, high = (function(*(half(operand, shift) for operand in operands)) for shift in (0, 16))
    return low & 0xFFFF | high << 16


@does("IADD", "IADD3", "VIADD")
def _add(w: SassWalk, op: Instruction) -> None:
    result, _, terms, _ = parts(op)
    if is_wide(op):
        w.write_pair(result, sum(map(w.read_pair, terms)))
    elif "16x2" in op.name:
        w.write(result, _by_halves(w, op, terms, lambda a, b: a + b))
    else:
        _finish_sum(w, op, sum(map(w.read, terms)))


@does("IMAD")
def _multiply_add(w: SassWalk, op: Instruction) -> None:
    result, carries_out, (a, b, c), carries_in = parts(op)
    if "WIDE" not in op.modifiers and "HI" not in op.modifiers:
        return _finish_sum(w, op, (w.read(a) * w.read(b) & WORD) + w.read(c))
    product = integer(w, op, a) * integer(w, op, b)
    total = product + w.read_pair(c) + sum(w.predicate(carry).astype(np.int64) for carry in carries_in)
    w.write_pair(result, total) if "WIDE" in op.modifiers else w.write(result, total >> 32)
    for carry in carries_out:
        w.decide(carry, total.astype(np.uint64) < product.astype(np.uint64))


@does("LEA")
def _shift_add(w: SassWalk, op: Instruction) -> None:
    a, b, *upper, shift = parts(op)[2]
    shifted = (
        signed(w.raw(a)) if "SX32" in op.modifiers else w.raw(a) | (w.raw(upper[0]) << 32 if upper else 0)
    )
    shifted = (shifted << shift.value >> (32 if "HI" in op.modifiers else 0)) & WORD
    _finish_sum(w, op, ((shifted ^ WORD) + (a.sign == "-") if a.sign else shifted) + w.read(b))


@does("SHF")
def _funnel_shift(w: SassWalk, op: Instruction) -> None:
    low, count, high = map(w.raw, op.operands[1:])
    limit = 64 if is_wide(op) else 32
    count, pair = count % limit if "W" in op.modifiers else np.minimum(count, limit), low | high << 32
    if "L" in op.modifiers:
        pair = pair << count
    elif "S32" in op.modifiers or "S64" in op.modifiers:
        pair = pair >> count
    else:
        pair = bits.shift_right(pair, count)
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


@does("LOP3")
def _logic(w: SassWalk, op: Instruction) -> None:
    *flag, result, a, b, c, table, also = op.operands
    value = _truth_table(int(table.value), w.raw(a), w.raw(b), w.raw(c)) & WORD
    if flag:
        w.decide(
            flag[0],
            (operator.and_ if "PAND" in op.modifiers else operator.or_)(value != 0, w.predicate(also)),
        )
    w.write(result, value)


@does("PLOP3")
def _predicate_logic(w: SassWalk, op: Instruction) -> None:
    inputs = [w.predicate(operand) for operand in op.operands[2:5]]
    for result, table in zip(op.operands[:2], op.operands[5:], strict=True):
        w.decide(result, _truth_table(int(table.value), *inputs))


@does("PRMT")
def _permute_bytes(w: SassWalk, op: Instruction) -> None:
    low, selector, high = map(w.raw, op.operands[1:])
    pair, value = low | high << 32, ZERO
    for place in range(4 if pair.any() else 0):
        choice = selector >> 4 * place
        byte = pair >> 8 * (choice & 7) & 0xFF
        value = value | where(choice & 8 != 0, (byte >> 7) * 0xFF, byte) << 8 * place
    w.write(op.operands[0], value)


def _function(opcode: str, function: Callable[..., Value]) -> None:
    does(opcode)(lambda w, op: w.write(op.operands[0], function(op, *map(w.read, op.operands[1:]))))


_function("IABS", lambda op, a: abs(signed(a)))
_function("SGXT", lambda op, a, count: bits.extend(a, np.minimum(count, 32), "U32" not in op.modifiers))
_function("BMSK", lambda op, start, count: ((1 << count) - 1) << start)
_function("BREV", lambda op, a: bits.reverse_bits(a))
_function("POPC", lambda op, a: bits.count_bits(a))
_function("FLO", lambda op, a: 32 - bits.bit_length(a) if "SH" in op.modifiers else bits.bit_length(a) - 1)


@does("SEL", "FSEL")
def _select(w: SassWalk, op: Instruction) -> None:
    result, a, b, choice = op.operands
    values = [where(w.predicate(choice), w.raw(a, word), w.raw(b, word)) for word in words_of(op)]
    for word, value in enumerate(values):
        w.write(result, value, word)


@does("IMNMX", "VIMNMX", "VIMNMX3", "VIADDMNMX")
def _extreme(w: SassWalk, op: Instruction) -> None:
    result = next(operand for operand in op.operands if operand.kind not in PREDICATES)
    rest = op.operands[op.operands.index(result) :]
    _, _, operands, (smallest, *_) = parts(Instruction(op.name, op.run, op.modifiers, rest))
    width, is_signed = 16 if "16x2" in op.name else 32, not any(m[0] == "U" for m in op.modifiers)

    def extreme(best: Value, *others: Value) -> Value:
        if op.name.startswith("VIADD"):
            best, others = bits.extend(best + others[0], width, is_signed), others[1:]
        for value in others:
            best = where(w.predicate(smallest), np.minimum(best, value), np.maximum(best, value))
        return np.maximum(best, 0) if "RELU" in op.modifiers else best

    if width == 16:
        return w.write(result, _by_halves(w, op, operands, extreme))
    best = extreme(*(integer(w, op, operand) for operand in operands))
    if is_wide(op):
        return w.write_pair(result, best ^ np.int64(-(2**63) * ("U64" in op.modifiers)))
    w.write(result, best)


_RELATIONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


@does("ISETP", "FSETP", "HSETP2")
def _compare(w: SassWalk, op: Instruction) -> None:
    holds, (fails,), (a, b, *_), (other, *lower_half) = parts(op)
    relation = next(m for m in op.modifiers if m[:2] in _RELATIONS or m in ("NAN", "NUM"))
    if "ISETP" in op.name:
        x, y = integer(w, op, a), integer(w, op, b)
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


@does("P2R", "UP2UR")
def _save_predicates(w: SassWalk, op: Instruction) -> None:
    result, _, other, mask = op.operands
    value = w.raw(other)
    for predicate, bit in _packed_predicates(op, mask, result):
        value = value & ~(1 << bit) | w.predicate(predicate).astype(np.int64) << bit
    w.write(result, value)


@does("R2P", "UR2UP")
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


@does("FADD", "FMUL", "FFMA")
def _real_arithmetic(w: SassWalk, op: Instruction) -> None:
    result, *operands = op.operands
    value = ZERO
    if any([w.raw(operand).ndim or w.raw(operand) for operand in operands]):  # noqa: C419
        a, b, *c = (_real(w, operand) for operand in operands)
        value = bits.float_bits(a + b if "FADD" in op.name else sum(c, a.astype(np.float64) * b))
    w.write(result, value)


@does("MUFU")
def _special_function(w: SassWalk, op: Instruction) -> None:
    functions: dict[str, Any] = {"RCP": np.reciprocal, "EX2": np.exp2, "RSQ": lambda x: x**-0.5}
    function = functions.get(op.modifiers[0], lambda x: x)
    w.write(op.operands[0], bits.float_bits(function(_real(w, op.operands[1]))))


@does("I2F", "I2FP")
def _to_real(w: SassWalk, op: Instruction) -> None:
    source = op.operands[1]
    number = w.read_pair(source).astype(np.uint64) if "U64" in op.modifiers else integer(w, op, source)
    if narrow := next((m for m in op.modifiers if m in ("U8", "S8", "U16", "S16")), None):
        number = bits.extend(number, int(narrow[1:]), narrow[0] == "S")
    value = number.astype(np.float32)
    if "RP" in op.modifiers:
        value = where(value.astype(np.float64) < number, np.nextafter(value, np.float32("inf")), value)
    w.write(op.operands[0], bits.float_bits(value))


@does("F2I")
def _to_integer(w: SassWalk, op: Instruction) -> None:
    rounding = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
    value = next((rounding[m] for m in op.modifiers if m in rounding), np.rint)(_real(w, op.operands[1]))
    number = bits.to_integer(value, 64 if is_wide(op) else 32, not any(m[0] == "U" for m in op.modifiers))
    (w.write_pair if is_wide(op) else w.write)(op.operands[0], number)


@does("HFMA2")
def _half_constant(w: SassWalk, op: Instruction) -> None:
    """The assembler loads some integer constants as -0 × 0 plus two halves, to use an idle unit."""
    result, a, *_, high, low = op.operands
    if len(op.operands) != 5 or a.value is not None or low.kind != "number":
        return gives_zero(w, op)
    halves = [bits.to_float(half.value).astype(np.float16).view(np.uint16) for half in (high, low)]
    w.write(result, np.int64(halves[0]) << 16 | np.int64(halves[1]))
