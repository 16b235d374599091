"""Workloads: convolutions taken from real models, or from a user's JSON file of the same form."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convops import functional
from convops.core import activations, layout
from convops.core.problem import Ints
from convops.meta.checks import MAX_ELEMENTS

BUILT_IN = Path(__file__).with_name("workloads.json")
LAYOUTS = ("channels_first", "channels_last")


class WorkloadError(ValueError):
    """A workload file or row that cannot be used. The message names the row and the field."""


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    source: str
    x: Ints
    weight: Ints
    stride: Ints
    padding: tuple[tuple[int, int], ...]  # (before, after) per spatial dimension
    dilation: Ints
    groups: int
    transposed: bool
    output_padding: Ints
    bias: bool
    activation: str | None
    layout: str

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    def call(
        self, device: str | torch.device, dtype: torch.dtype
    ) -> tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]:
        """The public function, its (input, weight, bias) and its keywords. Every device gets equal values."""
        device, generator = torch.device(device), torch.Generator().manual_seed(0)

        def tensor(shape: Ints, channels_last: bool, deviation: float) -> Tensor:
            result = layout.allocate(layout.dense(shape, dtype, channels_last), device)
            if device.type == "meta":
                return result
            return result.copy_(torch.empty(shape).normal_(std=deviation, generator=generator))

        channels_last = self.layout == "channels_last"
        fan_in = self.x[1] // self.groups * math.prod(self.weight[2:])
        channels = self.weight[1] * self.groups if self.transposed else self.weight[0]
        args = (
            tensor(self.x, channels_last, 1),
            # `Module.to(memory_format=...)` leaves the weights of 1d convolutions alone.
            tensor(self.weight, channels_last and self.rank > 1, max(fan_in, 1) ** -0.5),
            tensor((channels,), False, 1) if self.bias else None,
        )
        names = ["stride", "padding", "dilation", "groups", "activation"]
        if self.transposed:
            names.append("output_padding")
        op = getattr(functional, f"conv{'_transpose' if self.transposed else ''}{self.rank}d")
        return op, args, {name: getattr(self, name) for name in names}


def _are_ints(value: Any, lengths: Ints, least: int) -> bool:
    return (
        isinstance(value, (list, tuple))
        and len(value) in lengths
        and all(type(item) is int and least <= item < 2**31 for item in value)
    )


def _are_pairs(value: Any, count: int) -> bool:
    is_list = isinstance(value, (list, tuple))
    return is_list and len(value) == count and all(_are_ints(pair, (2,), -(2**31)) for pair in value)


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    """Every field of a row, checked on its own, with defaults filled in and lists made tuples."""
    known = [field.name for field in dataclasses.fields(Workload)]
    for key in row:
        if key not in known:
            raise WorkloadError(f"unknown field {key!r}; the fields are {', '.join(known)}")
    fields: dict[str, Any] = {}

    def take(key: str, valid: Callable[[Any], bool], rule: str, default: Any = None) -> None:
        value = row.get(key, default)
        if not valid(value):
            raise WorkloadError(f"{key} is {repr(value) if key in row else 'missing'}, but must be {rule}")
        fields[key] = _tuples(value)

    def take_ints(key: str, count: int, least: int, default: Any = None) -> None:
        rule = f"a list of length {count}, of integers from {least} up"
        take(key, lambda value: _are_ints(value, (count,), least), rule, default)

    take("x", lambda value: _are_ints(value, (3, 4, 5), 1), "a list of 3 to 5 positive integers")
    rank = len(fields["x"]) - 2
    take_ints("weight", rank + 2, 1)
    for key, least in (("stride", 1), ("dilation", 1), ("output_padding", 0)):
        take_ints(key, rank, least, [least] * rank)
    rule = f"a list of length {rank}, of [before, after] pairs of integers"
    take("padding", lambda value: _are_pairs(value, rank), rule, [[0, 0]] * rank)
    take("groups", lambda value: _are_ints([value], (1,), 1), "a positive integer", 1)
    for key in ("transposed", "bias"):
        take(key, lambda value: isinstance(value, bool), "true or false", False)
    names = (*activations.ACTIVATIONS, *activations.ALIASES)
    take("activation", lambda value: value in (None, *names), f"null or one of {', '.join(names)}")
    take("layout", lambda value: value in LAYOUTS, " or ".join(LAYOUTS), LAYOUTS[0])
    shapes = "_".join("x".join(map(str, fields[key])) for key in ("x", "weight"))
    take("name", lambda value: isinstance(value, str) and value != "", "a non-empty string", shapes)
    take("source", lambda value: isinstance(value, str), "a string", "")
    if any(fields["output_padding"]) and not fields["transposed"]:
        raise WorkloadError(f"output_padding is {row['output_padding']}, but needs transposed to be true")
    return fields


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, (list, tuple)) else value


def from_row(row: Any) -> Workload:
    """A checked workload from one row. Only `x` and `weight` are required."""
    if not isinstance(row, dict):
        raise WorkloadError(f"a row must be an object with the fields x and weight, got {row!r:.60}")
    workload = Workload(**_fields(row))
    for key in ("x", "weight"):
        if math.prod(row[key]) > MAX_ELEMENTS:
            raise WorkloadError(f"{key} is {row[key]}, beyond the limit of {MAX_ELEMENTS} elements")
    try:  # The op's own rules judge the geometry.
        op, args, kwargs = workload.call("meta", torch.float32)
        op(*args, **kwargs)
    except RuntimeError as error:
        raise WorkloadError(str(error).splitlines()[0]) from None
    return workload


def load(path: str | os.PathLike[str] | None = None) -> list[Workload]:
    """The rows of a JSON file, by default the built-in ones."""
    path = BUILT_IN if path is None else Path(path)
    try:
        rows = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise WorkloadError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise WorkloadError(f"{path}: is not valid JSON: {error}") from None
    if not isinstance(rows, list) or not rows:
        raise WorkloadError(f"{path}: must hold a list of one or more rows, got {rows!r:.60}")

    workloads: dict[str, Workload] = {}
    for number, row in enumerate(rows, 1):
        name = f" ({row['name']})" if isinstance(row, dict) and "name" in row else ""
        try:
            workload = from_row(row)
            if workloads.setdefault(workload.name, workload) is not workload:
                raise WorkloadError(f"name {workload.name!r} is taken by an earlier row")
        except WorkloadError as error:
            raise WorkloadError(f"{path}: row {number}{name}: {error}") from None
    return list(workloads.values())
