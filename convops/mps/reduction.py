"""Planning a deterministic sum: within a thread, then within a threadgroup, then over threadgroups."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from convops.core import layout
from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, CausalBackward, Spec, WeightGrad
from convops.mps.arguments import Digit, Offset, digits
from convops.mps.launch import THREADS, Kernel, tensors_of

_SIMD_WIDTH = 32
# About eight threadgroups for each core of the largest Apple GPUs.
_THREADGROUPS = 640
# A thread's items: enough to outweigh the threadgroup's sum, and few enough for an accurate fp32 sum.
_FEWEST_ITEMS, _MOST_ITEMS = 2, 1024
# With fewer items in all, some threadgroups are left out.
BUSY_ITEMS = _THREADGROUPS * THREADS * _FEWEST_ITEMS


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


class Parts(NamedTuple):
    """Each part has the weight's gradient, laid out as the result is, and then the bias's."""

    total: int
    stride: Offset
    weights: int
    biases: int


class Partials:
    """The gradients of a problem's weight and bias, which a kernel leaves in fp32 parts for one more to add.

    That kernel takes `tensors`: the problem's but for those two, and then the parts.
    """

    def __init__(self, p: WeightGrad | Backward | CausalBackward, reduction: Reduction) -> None:
        others = tensors_of(p)
        self.device, self.at = p.device, list(others).index("grad_weight")
        self.results = {name: others.pop(name, torch.float32) for name in ("grad_weight", "grad_bias")}
        weights, biases = (t.numel if isinstance(t, Spec) else 0 for t in self.results.values())
        self.parts = Parts(reduction.parts, weights + biases, weights, biases)
        self.spec = layout.dense((reduction.parts, self.parts.stride), torch.float32)
        self.tensors = others | {"partials": self.spec if self.spec.numel else torch.float32}

    def summed(self, kernel: Launch) -> Launch:
        """The launch of the whole problem."""
        at, spec, device = self.at, self.spec, self.device
        if not spec.numel:
            return lambda *tensors: kernel(*tensors[:at], *tensors[at + 2 :])
        add = Kernel("add_parts", device, {"partials": spec, **self.results}, self.parts, self.parts.stride)

        def launch(*tensors: Tensor | None) -> None:
            partials = layout.allocate(spec, device)
            kernel(*tensors[:at], *tensors[at + 2 :], partials)
            add(partials, *tensors[at : at + 2])  # a WeightGrad ends before its absent grad_bias

        return launch
