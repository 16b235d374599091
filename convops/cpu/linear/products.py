"""The plan for linear/products.cpp: a few rows times a large matrix of filters."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from convops.core.problem import Conv
from convops.cpu import launch
from convops.cpu.records import Threads

_FILTERS, _COLUMNS = 4, 1024  # about what an item of each product takes


class Plan(NamedTuple):
    threads: Threads
    groups: int
    rows: int  # of a group
    filters: int
    length: int  # of a filter


def takes(p: Conv) -> bool:
    return launch.unsupported(p) is None


def plan(p: Conv) -> Callable[[Tensor, Tensor], Tensor]:
    """For stacks of matrices: rows @ filters.mT or, in the adjoint, rows @ filters. The result is float32."""
    _, w, y = p.xwy
    rows, filters, length = y.numel // y.shape[1], w.shape[0] // p.groups, w.numel // w.shape[0]
    work_per_item = rows * (filters * min(length, _COLUMNS) if p.transposed else _FILTERS * length)
    record = Plan(launch.threads(work_per_item), p.groups, rows, filters, length)
    entry = "adjoint" if p.transposed else "forward"
    run = launch.bind(f"linear/{entry}.cpp", entry, record, 3, ELEMENT=launch.ELEMENTS[w.dtype])
    make, shape = (torch.zeros, (rows, length)) if p.transposed else (torch.empty, (rows, filters))

    def product(left: Tensor, weight: Tensor) -> Tensor:
        result = make(p.groups, *shape, dtype=torch.float32, device=p.device)
        run(left.float().contiguous(), weight.contiguous(), result)
        return result

    return product
