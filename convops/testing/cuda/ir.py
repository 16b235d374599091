"""Reads Triton's IR from its text, which varies far less between releases than its Python bindings do."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*?)(?: loc\((#loc\d*|unknown)\))?$')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*)|\b|(?=!))(!tt\.ptr<)?(bf16|f8\w+|[if]\d+)\b")
_PARAMETER = re.compile(r"(%[\w.$-]+): ([^ ,)]+)")
_STRING = re.compile(r'"[^"]*"')
_SYMBOL = re.compile(r'@("[^"]*"|[^(]+)')
_JUMP = re.compile(r"(\^\w+)(?:\(([^:]*):)?")


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str  # of a pointer, what it points to
    pointer: bool

    @property
    def itemsize(self) -> int:
        return max(1, int(self.element.lstrip("bfi").partition("E")[0]) // 8)


@functools.lru_cache(4096)
def types_in(text: str) -> tuple[Type, ...]:
    return tuple(
        Type(tuple(map(int, sizes.split("x")[:-1])), element, bool(pointer))
        for sizes, pointer, element in _TYPE.findall(text)
    )


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # all that follows the name
    location: str | None
    regions: list[list[Block]] = dataclasses.field(default_factory=list)

    @property
    def types(self) -> tuple[Type, ...]:
        """The types that end the statement. The last is usually that of the result."""
        return types_in(self.text.rpartition(" : ")[2])

    @property
    def symbol(self) -> str:
        """The function that it defines or calls."""
        return str(_SYMBOL.findall(self.text)[0])

    def attribute(self, name: str) -> list[int] | None:
        found = re.search(rf"\b{re.escape(name)} = (?:dense<\[?|array<i32: )?(-?\d+(?:, -?\d+)*)", self.text)
        return [int(number) for number in found[1].split(",")] if found else None

    def integer(self, name: str) -> int:
        (number,) = self.attribute(name) or []
        return number

    def jumps(self) -> list[tuple[str, list[str]]]:
        """Each block that the op may branch to, with the values that it passes."""
        return [(label, _VALUE.findall(values)) for label, values in _JUMP.findall(self.text)]

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield from op.walk()


@dataclasses.dataclass(eq=False)
class Block:
    label: str
    parameters: list[str]
    ops: list[Op] = dataclasses.field(default_factory=list)


class Module(NamedTuple):
    functions: list[Op]  # the kernel, and then what could not be inlined. Each one's region is its body.
    parameter_types: list[Type]  # the kernel's
    locations: dict[str, str]

    def source_line(self, op: Op) -> str:
        """Where an op was written, and then the calls that led there."""

        def lines(location: str) -> list[str]:
            text = self.locations.get(location, "")
            if found := re.match(r'"([^"]*)":(\d+)', text):
                return [f"{os.path.basename(found[1])}:{found[2]}"]
            return [line for inner in re.findall(r"#loc\d*", text) for line in lines(inner)]

        return ", called from ".join(lines(op.location or "")) or "an unknown line"


def _result_names(text: str | None) -> list[str]:
    if text is None:
        return []
    name, _, count = text.partition(":")
    return [f"{name}#{i}" for i in range(int(count))] if count else text.split(", ")


def _open_region(op: Op) -> Block:
    """Start an op's next region. Loops and functions name the parameters of their first in their header."""
    parameters = []
    if op.name == "tt.func":
        parameters, op.operands = op.operands, []
    elif op.name in ("scf.for", "scf.while") and not op.regions:
        parameters = re.findall(r"(%[\w.$-]+) = ", op.text)
        op.operands = [name for name in op.operands if name not in parameters]
    op.regions.append([Block("", parameters)])
    return op.regions[-1][-1]


def parse(text: str) -> Module:
    locations: dict[str, str] = {}
    module = Op("module", [], [], "", None)
    open_ops = [module]
    block = _open_region(module)
    for line in map(str.strip, text.splitlines()):
        if line.startswith("#loc"):
            name, _, location = line.partition(" = loc(")
            locations[name] = location
        elif line.startswith("^"):
            region = open_ops[-1].regions[-1]
            if not block.ops:  # the region's first block has a label after all
                region.pop()
            block = Block(re.split(r"[(:]", line)[0], [name for name, _ in _PARAMETER.findall(line)])
            region.append(block)
        elif line.startswith("}") and line.endswith("{"):
            block = _open_region(open_ops[-1])
        elif line.startswith("}") and len(open_ops) > 1:
            op = open_ops.pop()
            ending, _, location = line.partition(" loc(")
            op.text, op.location = op.text + ending, location[:-1]
            block = open_ops[-1].regions[-1][-1]
        elif not line.startswith("module") and (found := _STATEMENT.match(line)):
            results, name, rest, location = found.groups()
            op = Op(name, _result_names(results), _VALUE.findall(_STRING.sub("", rest)), rest, location)
            block.ops.append(op)
            if line.endswith("{"):
                open_ops.append(op)
                block = _open_region(op)
    functions = sorted(module.regions[0][0].ops, key=lambda op: not op.text.startswith(" public"))
    kinds = [types_in(kind)[0] for _, kind in _PARAMETER.findall(functions[0].text)]
    return Module(functions, kinds, locations)
