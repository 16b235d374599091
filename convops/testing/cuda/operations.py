"""The operations of Triton's IR that depend on their operands alone, for many programs at once.

A value is an array whose first axis runs over programs and whose others are the tile's. Any axis may have
length 1 and stand for equal entries, so splats and broadcasts cost nothing. Integers are signed, as the IR
leaves the sign to each operation. A pointer is a byte address, and bf16 and fp8 are held in fp32.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from convops.testing.cuda import libdevice
from convops.testing.cuda.ir import Op, Type

Array = np.ndarray[Any, Any]
Evaluate = Callable[..., Any]

_DTYPES = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
_DTYPES |= {"f16": np.float16, "bf16": np.float32, "f32": np.float32, "f64": np.float64}
_FP8 = {"f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2}
_DTYPES |= dict.fromkeys(_FP8, np.float32)


def dtype_of(kind: Type) -> Any:
    return np.int64 if kind.pointer else _DTYPES[kind.element]


def unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def from_bits(bits: Array, element: str) -> Array:
    if element == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if element in _FP8:
        return torch.tensor(bits).view(_FP8[element]).float().numpy()
    return bits.view(_DTYPES[element])


def to_bits(x: Array, element: str) -> Array:
    if element in _FP8:  # a conversion saturates
        largest = torch.finfo(_FP8[element]).max
        return torch.tensor(x).clamp(-largest, largest).to(_FP8[element]).view(torch.uint8).numpy()
    return (unsigned(x) >> 16).astype(np.uint16) if element == "bf16" else unsigned(x)


def _keep_bits(x: Array, mask: int) -> Array:
    return (unsigned(x) & np.uint32(mask)).view(np.float32)


def _round_to_bf16(x: Array) -> Array:
    x = x.astype(np.float32, copy=False)
    bits = unsigned(x)
    nearest_even = _keep_bits(bits + (0x7FFF + ((bits >> 16) & 1)), 0xFFFF0000)
    return np.where(np.isnan(x), np.float32("nan"), nearest_even)


def _converter(kind: Type) -> Evaluate:
    dtype = dtype_of(kind)
    if kind.element in _FP8:
        return lambda x: from_bits(to_bits(x, kind.element), kind.element)
    return _round_to_bf16 if kind.element == "bf16" else lambda x: x.astype(dtype, copy=False)


def whole(x: Array, shape: tuple[int, ...]) -> Array:
    """The value with every entry of its tile spelled out."""
    return x if x.shape[1:] == shape else np.broadcast_to(x, (len(x), *shape))


def _divide(a: Array, b: Array) -> Array:
    """Integer division that rounds towards zero. NumPy's rounds down, and is far faster by a scalar."""
    divisor = b.flat[0] if b.size == 1 else b
    return (a if a.min() >= 0 and b.min() >= 0 else a - np.fmod(a, b)) // divisor


def _on_unsigned(function: Evaluate) -> Evaluate:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def _high_product(a: Array, b: Array) -> Array:
    wide = np.uint64 if a.itemsize < 8 else object
    return ((a.astype(wide) * b.astype(wide)) >> (8 * a.itemsize)).astype(a.dtype)


_INTEGER: dict[str, Evaluate] = {
    "arith.addi": lambda a, b: a ^ b if a.dtype == bool else a + b,
    "arith.subi": lambda a, b: a ^ b if a.dtype == bool else a - b,
    "arith.muli": np.multiply,
    "arith.divsi": _divide,
    "arith.remsi": lambda a, b: a - _divide(a, b) * b,
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.remui": _on_unsigned(np.remainder),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _on_unsigned(np.right_shift),
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minui": _on_unsigned(np.minimum),
    "arith.maxui": _on_unsigned(np.maximum),
    "math.absi": np.abs,
    "tt.mulhiui": _on_unsigned(_high_product),
}

_FLOAT: dict[str, Evaluate] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.minimumf": np.minimum,
    "arith.maximumf": np.maximum,
    "arith.minnumf": np.fmin,  # these two drop a NaN
    "arith.maxnumf": np.fmax,
    "math.absf": np.abs,
    "math.erf": lambda x: torch.erf(torch.from_numpy(x.copy())).numpy(),
    "math.fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(c.dtype),
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    **{f"math.{name}": getattr(np, name) for name in "ceil cos exp exp2 floor log log2 sin sqrt".split()},  # noqa: SIM905
}

_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_RELATIONS |= {"gt": np.greater, "ge": np.greater_equal}


def _compare(op: Op) -> Evaluate:
    predicate = op.text.split(",")[0].strip()
    if predicate in ("ord", "uno"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (predicate == "uno")
    relation: Evaluate = _RELATIONS[predicate[-2:]]
    if op.name == "arith.cmpi":
        return (lambda a, b: relation(unsigned(a), unsigned(b))) if predicate[0] == "u" else relation
    if predicate == "one":
        return lambda a, b: (a < b) | (a > b)
    if predicate[0] == "u" and predicate != "une":
        return lambda a, b: relation(a, b) | np.isnan(a) | np.isnan(b)
    return relation


def _constant(op: Op) -> Evaluate:
    literal, _, annotation = re.sub(r"\{.*\}", "", op.text).partition(" : ")
    kind = op.types[-1] if annotation else Type((), "i1", False)
    literal = literal.strip().removeprefix("dense<").removesuffix(">")
    if literal.startswith("0x"):
        value = from_bits(np.array([int(literal, 16)], f"u{kind.itemsize}"), kind.element)
    else:
        value = _converter(kind)(np.array([json.loads(literal)]))
    value = value.reshape(1, *(kind.shape if value.size > 1 else [1] * len(kind.shape)))
    return lambda: value


def undefined(kind: Type) -> Array:
    """What stands for a value that the GPU leaves undefined: NaN, or an integer that is no valid index."""
    filler = np.nan if "f" in kind.element and not kind.pointer else -0x5A5A5A5B
    return np.full((1,) * (1 + len(kind.shape)), filler).astype(dtype_of(kind))


def _cast(op: Op) -> Evaluate:
    source, convert = op.types[0], _converter(op.types[-1])
    if op.name in ("arith.extui", "arith.uitofp"):
        return lambda x: convert(unsigned(x))
    if op.name == "arith.trunci" and op.types[-1].element == "i1":
        return lambda x: convert(x & 1)
    if source.element == "i1":  # as a signed number, a set bit is -1
        return lambda x: convert(-x.astype(np.int8))
    if "rtz" in op.text:

        def towards_zero(x: Array) -> Array:
            nearest, element = convert(x), op.types[-1].element
            return from_bits(to_bits(nearest, element) - (np.abs(nearest) > np.abs(x)), element)

        return towards_zero
    return convert


def _bitcast(op: Op) -> Evaluate:
    source, result = op.types
    return _same if result.pointer else lambda x: from_bits(to_bits(x, source.element), result.element)


def _same(x: Array) -> Array:
    return x


def _clamp(op: Op) -> Evaluate:
    low, high = (np.maximum, np.minimum) if "propagateNan = all" in op.text else (np.fmax, np.fmin)
    return lambda x, lower, upper: high(low(x, lower), upper)


def _select(op: Op) -> Evaluate:
    return lambda condition, a, b: np.where(along_programs(condition, a.ndim), a, b)


def along_programs(x: Array, ndim: int) -> Array:
    """Give a scalar of each program the rank of a tile."""
    return x if x.ndim == ndim else x.reshape(-1, *[1] * (ndim - 1))


def _add_to_pointer(op: Op) -> Evaluate:
    itemsize = np.int64(op.types[0].itemsize)
    return lambda pointer, offset: pointer + np.multiply(offset, itemsize, dtype=np.int64)


def _range(op: Op) -> Evaluate:
    value = np.arange(op.integer("start"), op.integer("end"), dtype=np.int32)[None]
    return lambda: value


def _splat(op: Op) -> Evaluate:
    shape = (-1, *[1] * len(op.types[-1].shape))
    return lambda x: x.reshape(shape)


def _expand(op: Op) -> Evaluate:
    index = (*[slice(None)] * (1 + op.integer("axis")), None)
    return lambda x: x[index]


def _reshape(op: Op) -> Evaluate:
    before, after = (kind.shape for kind in op.types)
    return lambda x: whole(x, before).reshape(-1, *after)


def _transpose(op: Op) -> Evaluate:
    order = (0, *[1 + axis for axis in op.attribute("order") or ()])
    return lambda x: x.transpose(order)


def _concatenate(op: Op) -> Evaluate:
    shape = op.types[0].shape
    return lambda a, b: np.concatenate(np.broadcast_arrays(whole(a, shape), whole(b, shape)), 1)


def _gather(op: Op) -> Evaluate:
    shape, axis = op.types[0].shape, op.integer("axis")

    def gather(x: Array, index: Array) -> Array:
        valid = (index >= 0) & (index < shape[axis])
        found = np.take_along_axis(whole(x, shape), np.where(valid, index, 0), 1 + axis)
        return found if valid.all() else np.where(valid, found, undefined(op.types[0]))

    return gather


def _dot(op: Op) -> Evaluate:
    left, right, result = op.types
    dtype = np.float32 if result.element == "f16" else dtype_of(result)
    tf32 = left.element == "f32" and re.search(r"inputPrecision = tf32\b", op.text)

    def operand(x: Array, kind: Type) -> Array:
        # The tensor cores ignore the last 13 bits of a TF32 operand, and Triton does not round it first.
        return np.ascontiguousarray(whole(_keep_bits(x, 0xFFFFE000) if tf32 else x, kind.shape), dtype)

    return lambda a, b, total: (operand(a, left) @ operand(b, right) + total).astype(total.dtype, copy=False)


def _histogram(op: Op) -> Evaluate:
    source, (bins,) = op.types[0].shape, op.types[-1].shape

    def histogram(x: Array, mask: Any = True) -> Array:
        rows = whole(np.where(mask & (x >= 0) & (x < bins), x, bins), source)
        return np.stack([np.bincount(row, minlength=bins + 1)[:bins] for row in rows]).astype(np.int32)

    return histogram


def _external(op: Op) -> Evaluate | None:
    function, convert = libdevice.function(describe(op)), _converter(op.types[-1])
    return function and (lambda *operands: convert(function(*map(torch.tensor, operands)).numpy()))


def describe(op: Op) -> str:
    """The name of an op, or of the external function that it calls."""
    return found[1] if (found := re.search(r'symbol = "(\w+)"', op.text)) else op.name


_CASTS = ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi", "fptoui")

_BUILDERS: dict[str, Callable[[Op], Evaluate | None]] = {
    **{f"arith.{name}": _cast for name in _CASTS},
    "arith.bitcast": _bitcast,
    "arith.cmpf": _compare,
    "arith.cmpi": _compare,
    "arith.constant": _constant,
    "arith.select": _select,
    "tt.addptr": _add_to_pointer,
    "tt.bitcast": _bitcast,
    "tt.broadcast": lambda op: _same,
    "tt.cat": _concatenate,
    "tt.clampf": _clamp,
    "tt.dot": _dot,
    "tt.expand_dims": _expand,
    "tt.extern_elementwise": _external,
    "tt.fp_to_fp": _cast,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.int_to_ptr": lambda op: _same,
    "tt.join": lambda op: lambda a, b: np.stack(np.broadcast_arrays(a, b), -1),
    "tt.make_range": _range,
    "tt.ptr_to_int": lambda op: _same,
    "tt.reshape": _reshape,
    "tt.splat": _splat,
    "tt.split": lambda op: lambda x: (x[..., 0], x[..., -1]),
    "tt.trans": _transpose,
    "tt.unsplat": lambda op: np.ravel,
    "ub.poison": lambda op: lambda: undefined(op.types[-1]),
}


_ATOMICS = {"add": "addi", "fadd": "addf", "and": "andi", "or": "ori", "xor": "xori"}
_ATOMICS |= {"max": "maxsi", "min": "minsi", "umax": "maxui", "umin": "minui"}


def atomic(op: Op) -> Evaluate:
    """The function from what memory holds, and an atomic's operands, to what it will hold."""
    kind = op.text.split(",")[0].strip()
    if op.name == "tt.atomic_cas":
        return lambda old, expected, new: np.where(unsigned(old) == unsigned(expected), new, old)
    if kind == "exch":
        return lambda old, new: new
    function, convert = (_INTEGER | _FLOAT)[f"arith.{_ATOMICS[kind]}"], _converter(op.types[-1])
    return lambda old, operand: convert(function(old, operand))


def evaluator(op: Op) -> Evaluate | None:
    """The function from an op's operands to its result, or None if it needs more than its operands."""
    if op.name in _INTEGER:
        return _INTEGER[op.name]
    if op.name in _FLOAT:
        function = _FLOAT[op.name]
        if op.text.endswith(("bf16", "bf16>")):
            return lambda *operands: _round_to_bf16(function(*operands))
        return function
    return _BUILDERS[op.name](op) if op.name in _BUILDERS else None
