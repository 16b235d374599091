"""A plan as a list of launches on named tensors, with the copies before them and the sums after."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from convops.core import layout
from convops.core.problem import Ints, Problem, Spec
from convops.cuda import workspace
from convops.cuda.indexing import Access
from convops.cuda.launch import KernelLaunch, scratch
from convops.cuda.limits import VECTOR
from convops.cuda.scalars import constant, encode, index_type

_COPY_TILE = 8192  # 32 elements a thread: four 128-bit loads of each are in flight
_COPY_SIDE = 64  # 128 bytes of 16-bit values, which is a whole cache line
_SUM_TILE = 2048  # 16 fp32 values a thread, likewise four loads

_Step = tuple[KernelLaunch, Callable[..., tuple[Tensor | None, ...]]]


def _step(launch: KernelLaunch, first: int, second: int, *others: int) -> _Step:
    """A launch, and what picks its tensors from the slots."""
    return launch, operator.itemgetter(first, second, *others)


class Schedule:
    """Call it with a problem's operands and results. Their names are those of the problem's fields.

    A name may be given to workspace, which later launches then get in the tensor's place.
    """

    def __init__(self, problem: Problem) -> None:
        names = problem.OPERANDS + problem.RESULTS
        self.specs: dict[str, Spec] = {name: spec for name in names if (spec := getattr(problem, name))}
        self._problem, self._slots = problem, {name: slot for slot, name in enumerate(names)}
        self._workspace: list[tuple[Ints, torch.dtype]] = []
        self._launches: list[_Step] = []
        self._finishing: list[_Step] = []

    def add(self, launch: KernelLaunch, **names: str | None) -> None:
        """Each pointer gets the tensor of its own name or of the one in `names`, or else None."""
        wanted = (names.get(pointer, pointer) for pointer in launch.pointers)
        self._launches.append(_step(launch, *(self._slots.get(name or "", -1) for name in wanted)))

    def allocate(self, name: str, spec: Spec) -> int:
        self.specs[name] = spec
        self._slots[name] = len(self._problem.OPERANDS + self._problem.RESULTS) + len(self._workspace)
        self._workspace.append(((spec.extent,), spec.dtype))
        return self._slots[name]

    def copy(self, name: str, dense: Spec, bundle: int = 1) -> None:
        """Stand a dense copy in for a tensor. An operand is copied now, and a result back at the end."""
        back, slot = name in self._problem.RESULTS, self._slots[name]
        launch = plan_copy(self.specs[name], dense, bundle, back)
        (self._finishing if back else self._launches).append(_step(launch, slot, self.allocate(name, dense)))

    def partial_sums(self, name: str, result: str, parts: int, view: Spec | None = None) -> None:
        """Allocate `parts` fp32 copies of a result, or of a view of it, and sum them into it at the end.

        If the problem has a `grad_bias`, the same launch sums as many copies of that, named `bias_parts`.
        """
        specs, slots = [], []
        for copies, total, seen_as in ((name, result, view), ("bias_parts", "grad_bias", None)):
            if total in self.specs:
                specs.append(seen_as or self.specs[total])
                dense = layout.dense((parts, *specs[-1].shape), torch.float32)
                slots += [self.allocate(copies, dense), self._slots[total]]
        if specs:
            self._finishing.append(_step(plan_sum(parts, *specs), *(*slots, -1, -1)[:4]))

    def __call__(self, *tensors: Tensor | None) -> None:
        device = self._problem.device
        slots = (*tensors, *[scratch(shape, dtype, device) for shape, dtype in self._workspace], None)
        for launch, pick in self._launches + self._finishing:
            launch(*pick(slots))


def merged(spec: Spec, dims: Iterable[int]) -> tuple[Ints, Ints]:
    """The sizes and strides of some dimensions, with those joined that are contiguous with each other."""
    joined: list[tuple[int, int]] = []
    for size, stride in ((spec.shape[dim], spec.strides[dim]) for dim in dims if spec.shape[dim] > 1):
        outer = joined.pop()[0] if joined and joined[-1][1] == size * stride else 1
        joined.append((outer * size, stride))
    return tuple(size for size, _ in joined), tuple(stride for _, stride in joined)


def plan_copy(tensor: Spec, dense: Spec, bundle: int = 1, back: bool = False) -> KernelLaunch:
    """`launch(tensor, dense)`. The copy has any dtype and order, and its fastest dimension may be longer.

    That dimension ends the columns of a tile, and the tensor's own fastest ends its rows, so both are
    accessed in runs. With a `bundle`, the slowest dimension numbers the groups.
    """
    tensor = tensor.squeezed
    *outer, last = sorted((d for d, n in enumerate(dense.shape) if n > 1), key=lambda d: -dense.strides[d])
    nearest = min((last, *outer), key=lambda dim: tensor.strides[dim] or math.inf)
    cut = len(outer) if nearest == last else outer.index(nearest) + 1
    row_sizes, row_strides = merged(tensor, outer[:cut]) if outer else ((1,), (0,))
    sizes, strides = merged(tensor, outer[cut:])
    sizes, strides = (*sizes, dense.shape[last]), (*strides, tensor.strides[last])
    rows, columns = math.prod(row_sizes), math.prod(sizes)

    along_rows = nearest != last
    whole = math.gcd(row_sizes[-1], *row_strides[:-1], *strides) % VECTOR == 0
    in_runs = along_rows and row_strides[-1] == 1 and whole and bundle == 1
    across = min(next_power_of_2(columns), _COPY_SIDE if rows > 16 else _COPY_TILE // 16)
    down = _COPY_TILE // max(across, 16)
    matrix = workspace.Matrix(rows, columns, tensor.shape[last], rows // tensor.shape[0] if bundle > 1 else 1)
    arguments = {
        "rows": workspace.Dimensions(encode(row_sizes), encode(row_strides)),
        "columns": workspace.Dimensions(encode(sizes), encode(strides)),
        "matrix": encode(matrix),
        "ROWS": down,
        "COLUMNS": across,
        "TENSOR": constant(Access(along_rows, VECTOR if in_runs else 1)),
        "DENSE": constant(Access(False, math.gcd(VECTOR, columns))),
        "BUNDLE": bundle,
        "BACK": back,
        "INDEX": index_type(tensor.extent, dense.numel),
    }
    grid = (cdiv(rows, down) * cdiv(columns, across),)
    return KernelLaunch(workspace.copy_layout, grid, arguments, num_warps=8)


def plan_sum(parts: int, result: Spec, bias: Spec | None = None) -> KernelLaunch:
    """`launch(partials, result, bias_partials, grad_bias)` sums contiguous fp32 (parts, *shape) tensors.

    It does so in a fixed order, which atomics would not give. The result has any dtype and strides. Only
    its address is taken from the tensor, so the spec may describe a permuted view of it. Without a `bias`,
    the last two tensors are None.
    """
    shape, strides = merged(result, range(len(result.shape))) if result.numel > 1 else ((1,), (1,))
    # Many parts come with few elements, which narrow tiles spread over more multiprocessors.
    rows = 1 if parts <= 8 else 8 if parts <= 64 else 64
    elements, channels = _SUM_TILE // rows, bias.numel if bias else 0
    arguments = {
        "parts": parts,
        "count": result.numel,
        "shape": shape,
        "strides": strides,
        "channels": channels,
        "PARTS": rows,
        "ELEMENTS": elements,
        "INDEX": index_type((parts + rows) * (result.extent + _SUM_TILE)),
    }
    grid = (cdiv(result.numel, elements) + cdiv(channels, elements),)
    return KernelLaunch(workspace.sum_parts, grid, arguments)
