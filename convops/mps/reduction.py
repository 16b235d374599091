"""Planning a deterministic sum: within a thread, then within a threadgroup, then over threadgroups."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from convops.core import layout
from convops.core.geometry import ceil_div
from convops.core.problem import Spec
from convops.mps.arguments import Digit, digits
from convops.mps.launch import THREADS, Kernel

_SIMD_WIDTH = 32
# About eight threadgroups for each core of the largest Apple GPUs.
_THREADGROUPS = 640
# A thread's items: enough to outweigh the threadgroup's sum, and few enough for an accurate fp32 sum.
_FEWEST_ITEMS, _MOST_ITEMS = 2, 4096


class Reduction(NamedTuple):
    """Each of `results` is a sum over `items`.

    A threadgroup is a table with a result to a column, and its rows take different items. It takes one
    block of the results and one part of the items.
    """

    column: Digit
    row: Digit
    block: Digit
    part: Digit
    results: int
    items: int
    item_step: int

    @property
    def parts(self) -> int:
        return self.part.radix.value

    @property
    def threads(self) -> int:
        return self.part.unit.value * self.parts

    @property
    def reach(self) -> int:
        return self.items + self.item_step


def _power_of_two_from(n: int) -> int:
    return 1 << (n - 1).bit_length()


def plan_reduction(results: int, items: int, neighbouring_results: int) -> Reduction:
    """`neighbouring_results` says how many consecutive results read neighbouring memory; if 1, items do."""
    columns = min(_power_of_two_from(neighbouring_results), _SIMD_WIDTH)
    rows = min(THREADS // columns, _power_of_two_from(items))
    columns = THREADS // rows
    blocks = ceil_div(results, columns)
    parts = min(ceil_div(_THREADGROUPS, blocks), ceil_div(items, rows * _FEWEST_ITEMS))
    parts = max(parts, ceil_div(items, rows * _MOST_ITEMS))
    table = {"column": columns, "row": rows} if neighbouring_results > 1 else {"row": rows, "column": columns}
    found, _ = digits({**table, "block": blocks, "part": parts})
    return Reduction(**found, results=results, items=items, item_step=parts * rows)


class PartsArguments(NamedTuple):
    parts: int
    elements: int


class Partials:
    """The fp32 parts of a dense result, each laid out as the result is, and the kernel that adds them."""

    def __init__(self, parts: int, result: Spec, device: torch.device) -> None:
        self.spec, self.device = layout.dense((parts, result.numel), torch.float32), device
        tensors = {"partials": self.spec, "result": result}
        self.add = Kernel("add_parts", device, tensors, PartsArguments(parts, result.numel), result.numel)

    def allocate(self) -> Tensor:
        return layout.allocate(self.spec, self.device)
