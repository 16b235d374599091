"""Shader arguments, defined once: a NamedTuple gives both the Metal struct and the values that fill it.

PyTorch binds a tuple of ints as consecutive 64-bit words, so every field takes one word, and a narrower
field is its low half. A field is a `float`, an `Offset`, another such NamedTuple, or an `int`, which becomes
the shader's `Index`: 32 bits where the problem allows, since Apple GPUs multiply 64-bit integers in pieces.
"""

from __future__ import annotations

import functools
import struct
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from convops.core.activations import ACTIVATIONS
from convops.core.geometry import ceil_div, reciprocal

Offset = Annotated[int, "always 64 bits"]

_SCALARS: dict[Any, str] = {int: "Index", Offset: "long", float: "float"}

ACTIVATION_CODES = {name: code for code, name in enumerate([None, *ACTIVATIONS])}


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def _structs(kind: type) -> Iterator[str]:
    members = []
    for name, field in _fields(kind).items():
        if field in _SCALARS:
            members.append(f"  alignas(8) {_SCALARS[field]} {name};\n")
        else:
            yield from _structs(field)
            members.append(f"  {field.__name__} {name};\n")
    yield f"struct {kind.__name__} {{\n{''.join(members)}}};\n"


@functools.cache
def declarations(*kinds: type) -> str:
    """The Metal structs for these NamedTuples and all that they hold, each after those that it needs."""
    return "".join(dict.fromkeys(text for kind in kinds for text in _structs(kind)))


def _float_bits(value: float) -> int:
    # Native packing, unlike "<f", rounds a double beyond float32's range to infinity.
    return int(struct.unpack("I", struct.pack("f", value))[0])


def words(arguments: tuple[Any, ...]) -> Iterator[int]:
    for value, field in zip(arguments, _fields(type(arguments)).values(), strict=True):
        if field in _SCALARS:
            yield _float_bits(value) if field is float else int(value)
        else:
            yield from words(value)


class Divisor(NamedTuple):
    """A number, with what it takes to divide by it in a multiplication and a shift."""

    value: int
    reciprocal: Offset
    shift: int

    @classmethod
    def of(cls, value: int) -> Divisor:
        return cls(value, *reciprocal(value))


class Digit(NamedTuple):
    """One coordinate of a thread: its number // unit % radix."""

    unit: Divisor
    radix: Divisor


def digits(radices: Mapping[str, int]) -> tuple[dict[str, Digit], int]:
    """Number the points of a box, the first dimension the fastest. Also gives the number of points."""
    found, unit = {}, 1
    for name, radix in radices.items():
        found[name] = Digit(Divisor.of(unit), Divisor.of(radix))
        unit *= radix
    return found, unit


class Tiling(NamedTuple):
    """A dimension cut into tiles of `length` positions, `step` apart. `step` tiles interleave in a block."""

    phase: Digit
    block: Digit
    step: Divisor
    length: int
    size: int


class Cut(NamedTuple):
    """A `Tiling` before its two digits have their places among a thread's others."""

    size: int
    step: int
    length: int

    @property
    def radices(self) -> dict[str, int]:
        return {"phase": min(self.step, self.size), "block": ceil_div(self.size, self.step * self.length)}

    def placed(self, found: Mapping[str, Digit]) -> Tiling:
        return Tiling(found["phase"], found["block"], Divisor.of(self.step), self.length, self.size)
