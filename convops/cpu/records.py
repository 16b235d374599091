"""How a plan crosses into C++: a NamedTuple is the one declaration, and the struct is generated from it.

A field is an int, a bool, a float, an IntEnum, another record, or a tuple of a fixed number of one of those.
Every scalar takes 8 bytes, so there is no padding. A kernel that names an absent field fails to build.
"""

from __future__ import annotations

import enum
import functools
import struct
import typing
from typing import Any, NamedTuple

import torch

from convops.core import activations
from convops.core.problem import Spec

Kind = enum.IntEnum("Kind", ["NONE", *map(str.upper, activations.ACTIVATIONS)], start=0)  # type: ignore[misc]
Type = enum.IntEnum("Type", "FLOAT32 BFLOAT16 FLOAT16 INT32 INT64 BOOL", start=0)
_TYPES = {getattr(torch, member.name.lower()): member for member in Type}


class Threads(NamedTuple):
    parallel_for: int  # the address of torch_parallel_for
    grain: int  # the fewest items that are worth a thread


class Activation(NamedTuple):
    kind: Kind
    slope: float

    @classmethod
    def of(cls, name: str | None, slope: float = activations.DEFAULT_SLOPE) -> Activation:
        return cls(Kind[(name or "none").upper()], slope)


class Layout(NamedTuple):
    """Strides in elements, for three spatial dimensions. Those that a tensor lacks come first."""

    type: Type
    batch_stride: int
    channel_stride: int
    stride: tuple[int, int, int]

    @classmethod
    def of(cls, spec: Spec | None) -> Layout:
        """A dimension of size 1 gets a stride that merges it with the next."""
        if spec is None:
            return cls(Type.FLOAT32, 0, 0, (0, 0, 0))
        strides, following = [], 1
        dims = [(1, 0)] * (5 - len(spec.shape)) + list(zip(spec.shape, spec.strides, strict=True))[2:]
        for size, stride in reversed(dims):
            strides.append(following if size == 1 else stride)
            following = strides[-1] * size
        return cls(_TYPES[spec.dtype], spec.strides[0], spec.strides[1], (strides[2], strides[1], strides[0]))


@functools.cache
def _fields(record: Any) -> list[tuple[str, Any, int | None]]:
    """Each field's name and type and, for an array, its length."""
    hints = ((name, hint, typing.get_args(hint)) for name, hint in typing.get_type_hints(record).items())
    return [(name, items[0], len(items)) if items else (name, hint, None) for name, hint, items in hints]


def _declare(record: Any, declared: dict[Any, str]) -> None:
    members = []
    for name, kind, length in _fields(record):
        if issubclass(kind, enum.IntEnum):
            spelling = f"enum {kind.__name__} : Int {{{', '.join(kind.__members__)}}}"
        elif issubclass(kind, tuple):
            _declare(kind, declared)
            spelling = kind.__name__
        else:
            spelling = {int: "Int", bool: "Int", float: "double"}[kind]
        members.append(f"{spelling} {name}{f'[{length}]' if length else ''};")
    declared.setdefault(record, f"struct {record.__name__} {{ {' '.join(members)} }};")


def declarations(*records: Any, without: tuple[Any, ...] = ()) -> str:
    """The C++ of these records and of those within them."""
    declared = dict.fromkeys(without, "")
    for record in records:
        _declare(record, declared)
    return " ".join(filter(None, declared.values()))


def pack(record: Any) -> bytes:
    packed = []
    for (name, kind, length), field in zip(_fields(record.__class__), record, strict=True):
        values = field if length else [field]
        assert len(values) == (length or 1), f"{name} must have {length} items"
        for value in values:
            assert not issubclass(kind, tuple) or type(value) is kind, f"{name} must be a {kind.__name__}"
            packed.append(pack(value) if issubclass(kind, tuple) else struct.pack("qd"[kind is float], value))
    return b"".join(packed)


# Every kernel is built with these, which simd/ is written on.
SHARED_RECORDS = (Threads, Activation, Layout)
SHARED = declarations(*SHARED_RECORDS)
