"""What the instructions of AMD's CDNA 2 and 3 do to integers, masks and addresses.

An instruction that is not listed is taken to compute on data, which is all zeros, and so to give zero.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from convops.tools.inspection import walk as bits
from convops.tools.inspection.amdgcn.registers import AmdWalk, Operand
from convops.tools.inspection.walk import TRUE, WORD, ZERO, Instruction, Value, signed, where

Semantics = Callable[[AmdWalk, Instruction], Any]
_SEMANTICS: list[tuple[str, Semantics]] = []


@functools.cache
def semantics(opcode: str) -> Semantics:
    listed = (run for pattern, run in _SEMANTICS if re.fullmatch(pattern, opcode))
    return next(listed, _integer_function if _split(opcode)[0] in _FUNCTIONS else _gives_zero)


def _does(pattern: str) -> Callable[[Semantics], Semantics]:
    def register(function: Semantics) -> Semantics:
        _SEMANTICS.append((pattern, function))
        return function

    return register


@functools.cache
def _split(opcode: str) -> tuple[str, str, int]:
    """v_mul_hi_u32 is ("mul_hi", "u", 32). Floating-point opcodes keep their suffix."""
    found = re.fullmatch(r"[sv]_(\w+?)(?:_[iu]\d+)?_([biu])(16|24|32|64)", opcode)
    return (found[1], found[2], int(found[3])) if found else (opcode, "f", 32)


def _modifier(op: Instruction, name: str, default: str = "0") -> str:
    return next((m.partition(":")[2] for m in op.modifiers if m.startswith(name + ":")), default)


def _sources(w: AmdWalk, op: Instruction, operands: Any) -> list[Value]:
    """Operands as the numbers that the opcode's type makes of them. A third is added at full width."""
    _, kind, width = _split(op.name)
    if width == 64:
        return [w.read_pair(operand) for operand in operands]
    values = [w.read_part(x, _modifier(op, f"src{i}_sel", "DWORD")) for i, x in enumerate(operands)]
    if kind != "i" and width == 32:
        return values
    return [bits.extend(x, width if i < 2 else 32, kind == "i") for i, x in enumerate(values)]


def _write(w: AmdWalk, op: Instruction, value: Value) -> None:
    width, part = _split(op.name)[2], _modifier(op, "dst_sel", "DWORD")
    if width == 64:
        return w.write_pair(op.operands[0], value)
    if part != "DWORD" or width == 16:
        size = 8 if part.startswith("BYTE") else 16
        value = bits.extend(value, size, False) << size * int(part[-1] if part != "DWORD" else 0)
    w.write(op.operands[0], value)


def _gives_zero(w: AmdWalk, op: Instruction) -> None:
    if op.name.startswith(("v_", "ds_")) and op.operands and op.operands[0].kind in ("v", "a"):
        for word in range(op.operands[0].words):
            w.write(op.operands[0], ZERO, word)
    elif re.fullmatch(r"s_\w+_[biu](32|64)", op.name):
        raise bits.Lost(f"it uses {op.name}")  # scalar arithmetic is never on data


def _permute_bytes(high: Value, low: Value, selector: Value) -> Value:
    pair, value = low | high << 32, ZERO
    for place in range(4):
        choice = selector >> 8 * place & 0xFF
        value = value | where(choice < 8, pair >> 8 * (choice & 7) & 0xFF, (choice > 12) * 0xFF) << 8 * place
    return value


# Each takes `m`, the mask of a shift count, and then the sources.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"), lambda m, a: a),
    **dict.fromkeys(("mul", "mul_lo"), lambda m, a, b: a * b),
    **dict.fromkeys(("add", "add3"), lambda m, *terms: sum(terms)),
    **dict.fromkeys(("or", "or3"), lambda m, *terms: functools.reduce(operator.or_, terms)),
    **dict.fromkeys(("min", "min3"), lambda m, *terms: functools.reduce(np.minimum, terms)),
    **dict.fromkeys(("max", "max3"), lambda m, *terms: functools.reduce(np.maximum, terms)),
    **dict.fromkeys(("mad", "mad_legacy"), lambda m, a, b, c: a * b + c),
    **dict.fromkeys(("brev", "bfrev"), lambda m, a: bits.reverse_bits(a)),
    **dict.fromkeys(("flbit", "ffbh"), lambda m, a: where(a == 0, WORD, 32 - bits.bit_length(a))),
    **{f"lshl{n}_add": lambda m, a, b, n=n: (a << n) + b for n in range(1, 5)},
    "abs": lambda m, a: abs(a),
    "add_lshl": lambda m, a, b, c: (a + b) << (c & m),
    "alignbit": lambda m, a, b, c: (a << 32 | b) >> (c & m),
    "and": lambda m, a, b: a & b,
    "and_or": lambda m, a, b, c: a & b | c,
    "andn2": lambda m, a, b: a & ~b,
    "ashr": lambda m, a, b: a >> (b & m),
    "ashrrev": lambda m, a, b: b >> (a & m),
    "bfi": lambda m, a, b, c: a & b | ~a & c,
    "bfm": lambda m, a, b: ((1 << (a & m)) - 1) << (b & m),
    "lshl": lambda m, a, b: a << (b & m),
    "lshl_add": lambda m, a, b, c: (a << (b & m)) + c,
    "lshl_or": lambda m, a, b, c: a << (b & m) | c,
    "lshlrev": lambda m, a, b: b << (a & m),
    "lshr": lambda m, a, b: bits.shift_right(a, b & m),
    "lshrrev": lambda m, a, b: bits.shift_right(b, a & m),
    "med3": lambda m, a, b, c: np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c)),
    "mul_hi": lambda m, a, b: a * b >> 32,
    "nand": lambda m, a, b: ~(a & b),
    "nor": lambda m, a, b: ~(a | b),
    "not": lambda m, a: ~a,
    "orn2": lambda m, a, b: a | ~b,
    "pack_ll": lambda m, a, b: a & 0xFFFF | b << 16,
    "perm": lambda m, a, b, c: _permute_bytes(a, b, c),
    "sext": lambda m, a: a,
    "sub": lambda m, a, b: a - b,
    "subrev": lambda m, a, b: b - a,
    "xad": lambda m, a, b, c: (a ^ b) + c,
    "xnor": lambda m, a, b: ~(a ^ b),
    "xor": lambda m, a, b: a ^ b,
}
_LEAVE_SCC = ("mov", "mul", "mul_hi", "brev", "flbit", "bfm", "sext", "pack_ll")


def _integer_function(w: AmdWalk, op: Instruction) -> None:
    name, kind, width = _split(op.name)
    sources = _sources(w, op, op.operands[1:])
    value = _FUNCTIONS[name](63 if width == 64 else 31, *sources)
    value = np.clip(value, 0, WORD) if "clamp" in op.modifiers and kind == "u" else value
    _write(w, op, value)
    if op.name.startswith("s_") and name not in _LEAVE_SCC:
        if name in ("min", "max"):
            w.assign("scc", value != sources[1])
        elif name.endswith(("add", "sub")):
            w.assign("scc", value != (signed(value & WORD) if kind == "i" else value & WORD))
        else:
            w.assign("scc", (value if width == 64 else value & WORD) != 0)


@_does(r"s_(mov|add|mul)k_i32")
def _with_a_short_constant(w: AmdWalk, op: Instruction) -> None:
    before, constant = w.read(op.operands[0]), bits.extend(op.operands[1].value, 16, True)
    w.write(
        op.operands[0], {"mov": constant, "add": before + constant, "mul": before * constant}[op.name[2:5]]
    )


@_does(r"s_bitset[01]_b32")
def _set_bit(w: AmdWalk, op: Instruction) -> None:
    value, bit = w.read(op.operands[0]), 1 << (w.read(op.operands[1]) & 31)
    w.write(op.operands[0], value | bit if "bitset1" in op.name else value & ~bit)


@_does(r"[sv]_bfe_[iu](32|64)")
def _bit_field(w: AmdWalk, op: Instruction) -> None:
    value, (start, *count) = _sources(w, op, op.operands[1:2])[0], map(w.read, op.operands[2:])
    field = bits.extend(value >> (start & 63), count[0] & 31 if count else start >> 16 & 127, "_i" in op.name)
    _write(w, op, field)
    if not count:
        w.assign("scc", field != 0)


@_does(r"s_(addc|subb)_u32|v_(add|sub|subrev|addc|subb|subbrev)_co_u32")
def _with_carry(w: AmdWalk, op: Instruction) -> None:
    scalar, result = op.name.startswith("s_"), op.operands[0]
    a, b, *carry_in = op.operands[1 if scalar else 2 :]
    x, y = _sources(w, op, (a, b))[:: -1 if "rev" in op.name else 1]
    carry = w.registers["scc"] if scalar else w.read_mask(carry_in[0]) if carry_in else ZERO
    total = x + y + carry if "add" in op.name else x - y - carry
    w.write(result, total)
    w.assign("scc", total >> 32 != 0) if scalar else w.write_mask(op.operands[1], total >> 32 != 0)


@_does(r"v_mad_[iu]64_[iu]32")
def _wide_multiply_add(w: AmdWalk, op: Instruction) -> None:
    a, b = _sources(w, op, op.operands[2:4])
    w.write_pair(op.operands[0], a * b + w.read_pair(op.operands[4]))


@_does(r"s_cselect_b(32|64)|v_cndmask_b32")
def _select(w: AmdWalk, op: Instruction) -> None:
    a, b = _sources(w, op, op.operands[1:3])
    scalar = op.name.startswith("s_")
    _write(w, op, where(w.registers["scc"], a, b) if scalar else where(w.read_mask(op.operands[3]), b, a))


@_does(r"v_pk_mov_b32")
def _move_pair(w: AmdWalk, op: Instruction) -> None:
    picks = re.findall(r"\d", _modifier(op, "op_sel", "[0,0]"))
    low, high = (w.read(operand, int(pick)) for operand, pick in zip(op.operands[1:], picks, strict=True))
    w.write_pair(op.operands[0], low | high << 32)


@_does(r"v_pk_\w+_[biu]16")
def _by_halves(w: AmdWalk, op: Instruction) -> None:
    name, kind, _ = _split(op.name)
    halves = []
    for modifier, default in (("op_sel", "000"), ("op_sel_hi", "111")):
        picks = zip(op.operands[1:], re.findall(r"\d", _modifier(op, modifier, default)), strict=False)
        sources = [bits.extend(w.read(x) >> 16 * int(pick), 16, kind == "i") for x, pick in picks]
        halves.append(_FUNCTIONS[name.removeprefix("pk_")](15, *sources))
    w.write(op.operands[0], halves[0] & 0xFFFF | halves[1] << 16)


def _real(w: AmdWalk, operand: Operand) -> Value:
    value = bits.to_float(w.read(operand))
    value = abs(value) if operand.absolute else value
    return -value if operand.negated else value


_REAL: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("fma", "fmac", "fmamk", "fmaak"), lambda a, b, c: a.astype(np.float64) * b + c),
    **dict.fromkeys(("rcp", "rcp_iflag"), np.reciprocal),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "trunc": np.trunc,
    "floor": np.floor,
}


@_does(f"v_({'|'.join(_REAL)})_f32")
def _real_arithmetic(w: AmdWalk, op: Instruction) -> None:
    """Integer division is made of these."""
    operands = [*op.operands[1:], *op.operands[: "fmac" in op.name]]
    w.write(op.operands[0], bits.float_bits(_REAL[op.name[2:-4]](*(_real(w, x) for x in operands))))


@_does(r"v_cvt_(f32_[iu]32|[iu]32_f32|f32_ubyte\d)")
def _convert(w: AmdWalk, op: Instruction) -> None:
    result, source = op.operands
    if op.name.endswith("f32"):
        return w.write(result, bits.to_integer(_real(w, source), 32, "_i32" in op.name))
    value = w.read_part(source, f"BYTE_{op.name[-1]}") if "byte" in op.name else _sources(w, op, [source])[0]
    w.write(result, bits.float_bits(value))


_RELATIONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_RELATIONS |= {
    "lg": operator.ne,
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
# Data is +0, which is class 6.
_RELATIONS["class"] = lambda a, classes: bits.float_bits(classes) >> 6 & 1 != 0


@_does(r"[sv]_cmpk?_\w+")
def _compare(w: AmdWalk, op: Instruction) -> None:
    _, _, relation, kind = op.name.split("_")
    a, b = [_real(w, x) for x in op.operands[-2:]] if kind[0] == "f" else _sources(w, op, op.operands[-2:])
    if kind == "u64":
        a, b = a.astype(np.uint64), b.astype(np.uint64)
    if "cmpk" in op.name:
        b = bits.extend(b, 16, kind[0] == "i")
    holds = _RELATIONS[relation](a, b) if relation in _RELATIONS else ~_RELATIONS[relation[1:]](a, b)
    w.assign("scc", holds) if op.name.startswith("s_") else w.write_mask(op.operands[0], holds)


@_does(r"s_bitcmp[01]_b32")
def _test_bit(w: AmdWalk, op: Instruction) -> None:
    value, bit = map(w.read, op.operands)
    w.assign("scc", value >> (bit & 31) & 1 == int(op.name[8]))


# Between lanes


@_does(r"s_\w+_saveexec_b64")
def _save_mask(w: AmdWalk, op: Instruction) -> None:
    before = w.read_pair(w.EXEC)
    after = _FUNCTIONS[op.name.split("_")[1]](63, w.read_pair(op.operands[1]), before)
    w.write_pair(op.operands[0], before)
    w.write_pair(w.EXEC, after)
    w.assign("scc", after != 0)


@_does(r"v_read(first)?lane_b32")
def _read_lane(w: AmdWalk, op: Instruction) -> None:
    value, *lane = map(w.read, op.operands[1:])
    w.write(op.operands[0], w.from_lane(value, lane[0] & 63) if lane else w.first_lane(value, w.enabled))


@_does(r"v_writelane_b32")
def _write_lane(w: AmdWalk, op: Instruction) -> None:
    before, value, lane = map(w.read, op.operands)
    w.assign(("v", op.operands[0].value), np.where(w.lane == lane, value, before))


@_does(r"v_mbcnt_(lo|hi)_u32_b32")
def _count_lower_lanes(w: AmdWalk, op: Instruction) -> None:
    mask, total = map(w.read, op.operands[1:])
    lower = np.clip(w.lane - 32 * ("hi" in op.name), 0, 32)
    w.write(op.operands[0], total + bits.count_bits(bits.extend(mask, lower, False)))


@_does(r"ds_bpermute_b32")
def _gather_lanes(w: AmdWalk, op: Instruction) -> None:
    address, value = map(w.read, op.operands[1:])
    w.write(op.operands[0], w.from_lane(value, (address + int(_modifier(op, "offset"))) >> 2 & 63))


# Memory


def _size(op: Instruction) -> int:
    if found := re.search(r"dword(?:x(\d+))?|[biu](8|16|32|64|96|128)", op.name):
        return int(found[2]) // 8 if found[2] else 4 * int(found[1] or 1)
    return 1 if "byte" in op.name else 2


@_does(r"(buffer|global)_(load|store)_\w+")
def _global(w: AmdWalk, op: Instruction) -> None:
    load, live, offset = "load" in op.name, w.live & w.enabled, int(_modifier(op, "offset"), 0)
    if op.name.startswith("buffer"):  # an offset past the buffer's size masks the lane
        *_, index, buffer, start = op.operands
        offset = (w.read(index) + offset) & WORD
        address = w.read_pair(buffer) % 2**48 + w.read(start) + offset
        live = live & (offset < w.read(buffer, 2))
    else:
        index, base = op.operands[load], op.operands[2]
        address = offset + (w.read_pair(index) if base.kind == "name" else w.read_pair(base) + w.read(index))
    if load:
        values, done = w.load(address, _size(op), live)
        for word, value in enumerate(values if "lds" not in op.modifiers else ()):
            w.write(op.operands[0], value, word)
    else:
        w.store(address, _size(op), live)
    w.accesses.append(done if load else w.accesses[-1] if w.accesses else w.time)


@_does(r"s_load_dword\w*")
def _scalar_load(w: AmdWalk, op: Instruction) -> None:
    result, base, offset = op.operands
    address = w.read_pair(base) + w.read(offset) + int(_modifier(op, "offset"), 0)
    if address.max() < w.arguments.nbytes:
        values = [w.arguments[address // 4 + word] for word in range(_size(op) // 4)]
    else:
        values = [w.first_lane(value, TRUE) for value in w.load(address, _size(op), w.live)[0]]
    for word, value in enumerate(values):
        w.write(result, value, word)


@_does(r"s_waitcnt")
def _wait(w: AmdWalk, op: Instruction) -> None:
    for left in re.findall(r"\bvmcnt\((\d+)", " ".join(op.modifiers)):
        if len(w.accesses) > int(left):
            w.wait_until(w.accesses[-1 - int(left)])


@_does(r"ds_(read|write)(2|2st64)?_[biu]\d+\w*")
def _shared(w: AmdWalk, op: Instruction) -> None:
    read, size = "read" in op.name, _size(op)
    offsets, words = [int(_modifier(op, "offset"), 0)], -(-size // 4)
    if re.search("(read|write)2", op.name):
        offsets = [
            int(_modifier(op, f"offset{i}"), 0) * size * (64 if "st64" in op.name else 1) for i in (0, 1)
        ]
    address, shift = w.read(op.operands[read]), 16 * op.name.endswith("_hi")
    for i, offset in enumerate(offsets):
        for word in range(words):
            place = address + offset + 4 * word, min(4, size)
            if read:
                w.write(op.operands[0], w.read_shared(*place) << shift, i * words + word)
            else:
                w.write_shared(*place, w.read(op.operands[1 + i], word) >> shift, w.live & w.enabled)


@_does(r"scratch_(load|store)_\w+")
def _spill(w: AmdWalk, op: Instruction) -> None:
    offset = int(_modifier(op, "offset"), 0)
    for word in range(_size(op) // 4):
        if "store" in op.name:
            w.assign(("stack", offset + 4 * word), w.read(op.operands[1], word))
        else:
            w.write(op.operands[0], w.registers["stack", offset + 4 * word], word)


# Control


@_does(r"s_c?branch\w*")
def _branch(w: AmdWalk, op: Instruction) -> list[tuple[int, Value]]:
    condition, taken = op.name.partition("cbranch_")[2], w.live
    if condition.startswith("scc"):
        taken = taken & (w.registers["scc"] == condition.endswith("1"))
    elif condition:
        taken = taken & (
            (w.read_pair(w.VCC if "vcc" in condition else w.EXEC) != 0) == condition.endswith("nz")
        )
    return [(op.operands[0].value, taken)]


@_does(r"s_endpgm|s_trap")
def _exit(w: AmdWalk, op: Instruction) -> list[tuple[None, Value]]:
    return [(None, w.live)]
