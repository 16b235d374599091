"""Filters that are packed once, for a frozen graph.

A *recipe* is a string, so that it can be an op's argument, which says how. Packed filters are only a cache: a
compiled program may outlive this release or move to another processor, and then they are passed over.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from pathlib import Path

import torch
from torch import Tensor

from convops.core import axes, builds
from convops.core.family import KernelUnavailable, Launch
from convops.core.problem import Compiled, Conv, Spec
from convops.cpu import launch
from convops.cpu.dense import cost, plans, tiling
from convops.cpu.dense.axes import split
from convops.cpu.dense.layer import Layer
from convops.cpu.dense.tiling import Tiling


@functools.cache
def _version() -> str:
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".py", ".h"))
    return builds.digest(b"".join(path.read_bytes() for path in sources))


def _frozen(problem: Conv) -> Layer:
    return Layer.of(dataclasses.replace(problem, compiled=Compiled(is_trained=False, is_frozen=True)))


def recipe(problem: Conv) -> str:
    """The transforms that are best at this problem's sizes. They serve any other input too."""
    layer = _frozen(problem)
    return json.dumps([_version(), layer, [(axis.points, axis.taps) for axis in cost.best(layer).axes]])


def _read(recipe: str) -> tuple[Layer, list[list[int]]]:
    _, (along, dims, *rest), transforms = json.loads(recipe)
    return Layer(tuple(axes.Axis(*axis) for axis in along), tuple(dims), *rest), transforms


def _tiled(layer: Layer, transforms: list[list[int]]) -> Tiling:
    depth, height, width = (split(layer.axes[n], layer.transposed, n == 2, *transforms[n]) for n in range(3))
    return tiling.tiled(layer, (depth, height, width))


def allocate(weight: Tensor, recipe: str) -> Tensor:
    layer, transforms = _read(recipe)
    return weight.new_empty(tiling.packed_floats(layer, _tiled(layer, transforms)), dtype=torch.float32)


def pack(weight: Tensor, recipe: str) -> Tensor:
    """Without a kernel it gives NaN, for which any kernel that meets it later turns to the weight."""
    (layer, transforms), packed = _read(recipe), allocate(weight, recipe).zero_()
    try:
        plans.bind(plans.record(layer, _tiled(layer, transforms), Spec.of(weight)), "pack")(weight, packed)
    except KernelUnavailable:
        packed.fill_(math.nan)
    return packed


def _packed_for(layer: Layer) -> tuple[object, ...]:
    """All that the order of packed filters depends on. A dynamic graph may change a stride."""
    steps = [(axis.taps, axis.stride, axis.dilation) for axis in layer.axes]
    return layer.lanes, layer.dims, layer.groups, layer.channels, layer.filters, steps


def plan(problem: Conv, recipe: str) -> Launch | None:
    """A launch that takes the packed filters after the output, or None if they are of no use."""
    if json.loads(recipe)[0] != _version() or problem.empty or launch.unsupported(problem):
        return None
    layer, (made_for, transforms) = _frozen(problem), _read(recipe)
    if _packed_for(layer) != _packed_for(made_for):
        return None
    try:
        return plans.launcher(problem, _tiled(layer, transforms))
    except KernelUnavailable:  # the plain call says so
        return None
