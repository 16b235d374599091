"""Workloads: convolutions taken from real models, or from a user's JSON file of the same form."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convops import functional
from convops.core import geometry, layout
from convops.core.activations import DEFAULT_SLOPE
from convops.core.problem import Ints
from convops.meta.checks import MAX_ELEMENTS, MAX_STEP

BUILT_IN = Path(__file__).with_name("workloads.json")
LAYOUTS = ("channels_first", "channels_last")


class WorkloadError(ValueError):
    """A workload file or row that cannot be used. The message names the row and the field."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """`from_row` gives each step one value, and the padding one (before, after) pair, per dimension."""

    x: Ints
    weight: Ints
    name: str = ""
    source: str = ""
    stride: Ints = (1,)
    padding: Any = (0,)
    dilation: Ints = (1,)
    groups: int = 1
    transposed: bool = False
    output_padding: Ints = (0,)
    bias: bool = False
    activation: str | None = None
    layout: str = LAYOUTS[0]
    padding_mode: str = "zeros"
    negative_slope: float = DEFAULT_SLOPE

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
        names = ["stride", "padding", "dilation", "groups", "activation", "negative_slope"]
        names.append("output_padding" if self.transposed else "padding_mode")
        op = getattr(functional, f"conv{'_transpose' if self.transposed else ''}{self.rank}d")
        return op, args, {name: getattr(self, name) for name in names}


def _plain(value: Any) -> Any:
    """JSON has no tuples and one kind of number, and names are written in any case."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.strip().lower() if isinstance(value, str) else value


def _is_shape(value: Any, ranks: Ints) -> bool:
    is_list = isinstance(value, tuple) and len(value) in ranks
    return is_list and all(type(n) is int and n > 0 for n in value) and math.prod(value) <= MAX_ELEMENTS


def _has_boolean(value: Any) -> bool:
    return any(map(_has_boolean, value)) if isinstance(value, tuple) else isinstance(value, bool)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """json would keep the last of two values."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"a row has {key!r} twice, as {fields[key]!r} and as {value!r}")
        fields[key] = value
    return fields


def _parsed(row: dict[str, Any]) -> Workload:
    """This checks what the tensors are made from, and what the function would misread. It judges the rest."""
    known = [field.name for field in dataclasses.fields(Workload)]
    for key in row:
        if key not in known:
            raise WorkloadError(f"unknown field {key!r}; the fields are {', '.join(known)}")
    fields = {key: v if key in ("name", "source") else _plain(v) for key, v in row.items() if v is not None}
    w = Workload(**dict.fromkeys(("x", "weight")) | fields)  # type: ignore[arg-type]

    def require(key: str, valid: bool, rule: str) -> None:
        if not valid:
            raise WorkloadError(f"{key} is {repr(row[key]) if key in row else 'missing'}, but must be {rule}")

    rule = f"positive integers, with a product up to {MAX_ELEMENTS}"
    require("weight", _is_shape(w.weight, (3, 4, 5)), f"a list of 3 to 5 {rule}")
    count = len(w.weight)
    require(
        "x", _is_shape(w.x, (count - 1, count)), f"like weight, or without a batch, a list of {count} {rule}"
    )
    require("groups", type(w.groups) is int and 0 < w.groups <= MAX_STEP, "a positive integer")
    require("layout", w.layout in LAYOUTS, " or ".join(LAYOUTS))
    require("activation", isinstance(w.activation, str | None), "a string")
    is_finite = type(w.negative_slope) in (int, float) and abs(w.negative_slope) <= sys.float_info.max
    require("negative_slope", is_finite, "a finite number")
    for key in ("stride", "padding", "dilation", "output_padding"):  # Python would take true for 1
        require(key, not _has_boolean(getattr(w, key)), "made of integers, not of true or false")
    for key in ("name", "source", "padding_mode"):
        require(key, isinstance(getattr(w, key), str), "a string")
    for key in ("transposed", "bias"):
        require(key, getattr(w, key) in (True, False), "true or false")
    is_unpadded = w.output_padding in (0, (0,), (0,) * (count - 2))
    require("output_padding", w.transposed or is_unpadded, "0 unless transposed is true")
    require("padding_mode", not w.transposed or w.padding_mode == "zeros", "zeros if transposed is true")
    shapes = "_".join("x".join(map(str, shape)) for shape in (w.x, w.weight))
    return dataclasses.replace(w, x=(1, *w.x)[-count:], name=w.name or shapes)


def _spelled_out(w: Workload) -> Workload:
    def each(value: Any) -> Any:
        values = value if isinstance(value, tuple) else (value,)
        return values * (w.rank // len(values))

    stride, dilation = each(w.stride), each(w.dilation)
    padding = [item if isinstance(item, tuple) else (item, item) for item in each(w.padding)]
    for dim in range(w.rank if isinstance(w.padding, str) else 0):
        steps = geometry.span(w.weight[2 + dim], dilation[dim]), stride[dim]
        if w.transposed:
            padding[dim] = geometry.named_cropping(w.padding, dim, *steps)
        else:
            padding[dim] = geometry.named_padding(w.padding, dim, w.x[2 + dim], *steps)
    return dataclasses.replace(
        w, stride=stride, padding=tuple(padding), dilation=dilation, output_padding=each(w.output_padding)
    )


def from_row(row: Any) -> Workload:
    """A checked workload from one row. Only `x` and `weight` are required."""
    if not isinstance(row, dict):
        raise WorkloadError(f"a row must be an object with the fields x and weight, got {row!r:.60}")
    workload = _parsed(row)
    try:
        op, args, kwargs = workload.call("meta", torch.float32)
        op(*args, **kwargs)
    except RuntimeError as error:
        raise WorkloadError(str(error).splitlines()[0]) from None
    return _spelled_out(workload)


def from_option(text: str) -> Workload:
    """The row that a command was given as `--shape`."""
    try:
        return from_row(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise WorkloadError(f"--shape: {error}") from None


def load(path: str | os.PathLike[str] | None = None) -> list[Workload]:
    """The rows of a JSON file, by default the built-in ones."""
    path = BUILT_IN if path is None else Path(path)
    try:
        # From bytes, json detects a BOM and UTF-16.
        rows = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise WorkloadError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise WorkloadError(f"{path}: is not valid JSON: {error}") from None
    if not isinstance(rows, (list, dict)) or not rows:
        raise WorkloadError(f"{path}: must hold a row, or a list of one or more rows, got {rows!r:.60}")

    workloads: dict[str, Workload] = {}
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        name = f" ({row['name']})" if isinstance(row, dict) and "name" in row else ""
        try:
            workload = from_row(row)
            if workload.name in workloads and not row.get("name"):
                workload = dataclasses.replace(workload, name=f"{workload.name}_row{number}")
            if workloads.setdefault(workload.name, workload) is not workload:
                raise WorkloadError(f"name {workload.name!r} is taken by an earlier row")
        except WorkloadError as error:
            raise WorkloadError(f"{path}: row {number}{name}: {error}") from None
    return list(workloads.values())
