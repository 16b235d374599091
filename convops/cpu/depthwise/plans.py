"""The plan for depthwise.cpp. A 1d filter at stride 1 may go to the causal kernels instead."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from convops.core.activations import DEFAULT_SLOPE
from convops.core.axes import Axis, axes_of
from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Conv, Spec, WeightGrad
from convops.cpu import launch
from convops.cpu.causal import prefill
from convops.cpu.depthwise import blocked, planar
from convops.cpu.records import Activation, Layout, Threads

Depthwise = Conv | WeightGrad | Backward

# Tensors of fewer bytes are likely to be in a cache, and are not prefetched.
NEAR_BYTES = 1 << 20
_MOST_TILES_IN_A_PART = 128  # which are summed in float32
_FEWEST_ITEMS, _FEWEST_SHARED_GROUPS = 16, 64


class Image(NamedTuple):
    """A tensor of the shape of x or of y."""

    layout: Layout
    in_place: bool  # or else it goes through a packed panel


class Plan(NamedTuple):
    """Both entry points take this one record, so that they share a library."""

    threads: Threads
    activation: Activation
    transposed: bool
    batch: int
    groups: int
    x_channels: int  # of a group
    y_channels: int
    axes: tuple[Axis, Axis, Axis]

    tile: tuple[int, int, int]  # in positions of y
    tile_groups: int
    panel_groups: int
    parts: int  # into which the backward cuts the tiles of a group
    planar: bool
    margin: int  # the zeros after a planar column
    paired: bool  # see pairs.h
    commutes: bool  # see convolution.h
    prefetch_interval: int  # the least work between bursts; 0 if nothing is prefetched
    streams: bool  # whether the result goes round the caches

    input: Image
    residual: Image
    output: Image
    grad_output: Image
    grad_input: Image
    weight: Layout
    bias: Layout
    grad_weight: Layout
    grad_bias: Layout


def _in_place(p: Depthwise, axes: Sequence[Axis], is_planar: bool, is_paired: bool) -> set[str]:
    """The names of the images that are not packed. What is changed element by element needs a panel."""
    if isinstance(p, Conv):
        sources, results = ["input"], [] if p.residual else ["output"]
    else:
        sources = ["input"] if isinstance(p, Backward) and p.activation else ["input", "grad_output"]
        results = ["grad_input"] if isinstance(p, Backward) and p.grad_input else []
    if is_planar:
        return set(results)
    read = {name for name in sources if not is_paired and blocked.reads_in_place(p, axes, getattr(p, name))}
    return read | {name for name in results if blocked.has_vectors(p, getattr(p, name))}


def _tensors(p: Depthwise, in_place: set[str], is_planar: bool) -> dict[str, Any]:
    def layout(name: str) -> Layout:
        spec = getattr(p, name, None)
        return launch.layout_of(name, planar.transposed(spec) if is_planar else spec)

    images = {name: Image(layout(name), name in in_place) for name in launch.IMAGES}
    return images | {name: layout(name) for name in ("weight", "bias", "grad_weight", "grad_bias")}


def _streams(p: Depthwise, in_place: set[str]) -> bool:
    """Only a vector that is a whole cache line is worth it, in a result that is too large for the caches."""
    result = launch.images_of(p)[-1]
    is_whole = launch.lanes() == 16 and result.dtype == torch.float32 and p.groups % 16 == 0
    is_written = bool(in_place & {"output", "grad_input"}) and blocked.has_vectors(p, result)
    return is_whole and is_written and launch.outgrows_cache([result])


def _prefetch_interval(p: Depthwise) -> int:
    is_far = sum(spec.numel * spec.dtype.itemsize for spec in launch.images_of(p)) > NEAR_BYTES
    return launch.prefetch_interval() if is_far else 0


def _tile_groups(p: Depthwise, most: int, unit: int, items: int) -> int:
    """A small batch is shared out by its groups, since other boxes would give other bits."""
    shared = max(ceil_div(p.groups, items), 1 if unit == 1 else _FEWEST_SHARED_GROUPS)
    return min(most, ceil_div(shared, unit) * unit)


def _plan_of(p: Depthwise) -> Plan:
    depth, height, width = axes_of(p)
    is_planar = planar.suits(p, (depth, height, width))
    axes = (depth, width, height) if is_planar else (depth, height, width)
    is_paired = not is_planar and blocked.is_paired(p, axes)
    in_place = _in_place(p, axes, is_planar, is_paired)

    batch, (x_channels, y_channels) = p.input.shape[0], blocked.channels_of_group(p)
    work = batch * p.groups * x_channels * y_channels * math.prod(axis.y_size * axis.taps for axis in axes)
    most_groups, *tile = (planar.tile if is_planar else blocked.tile)(p, axes)
    boxes = batch * math.prod(ceil_div(axis.y_size, n) for axis, n in zip(axes, tile, strict=True))
    wanted = ceil_div(min(_FEWEST_ITEMS, work // launch.WORK_PER_THREAD + 1), boxes)
    tile_groups = _tile_groups(p, most_groups, 1 if is_planar else launch.lanes(), wanted)
    ranges = ceil_div(p.groups, tile_groups)
    parts = boxes
    if not isinstance(p, Conv):
        parts = max(launch.parts(boxes, ranges, work), ceil_div(boxes, _MOST_TILES_IN_A_PART))

    return Plan(
        threads=launch.threads(work // (parts * ranges)),
        activation=Activation.of(getattr(p, "activation", None), getattr(p, "negative_slope", DEFAULT_SLOPE)),
        transposed=isinstance(p, Conv) and p.transposed,
        batch=batch,
        groups=p.groups,
        x_channels=x_channels,
        y_channels=y_channels,
        axes=axes,
        tile=(tile[0], tile[1], tile[2]),
        tile_groups=tile_groups,
        panel_groups=1 if is_planar else min(blocked.panel_groups(p, axes), tile_groups),
        parts=parts,
        planar=is_planar,
        margin=planar.margin(width) if is_planar else 0,
        paired=is_paired,
        commutes=not is_planar and blocked.commutes(width),
        prefetch_interval=_prefetch_interval(p),
        streams=_streams(p, in_place),
        **_tensors(p, in_place, is_planar),
    )


def _without_unit_width(p: Depthwise) -> Depthwise:
    """The kernels run along the last dimension, so one that only holds a single position is dropped."""
    if p.rank == 1 or axes_of(p)[2]._replace(stride=1, dilation=1) != Axis():
        return p
    changes: dict[str, Any] = {name: getattr(p, name)[:-1] for name in ("stride", "offset", "dilation")}
    for name, spec in zip(p.OPERANDS + p.RESULTS, p.operands + p.results, strict=True):
        if spec is not None and len(spec.shape) > 1:
            changes[name] = Spec(spec.shape[:-1], spec.strides[:-1], spec.dtype)
    return _without_unit_width(dataclasses.replace(p, **changes))


def plan(problem: Depthwise) -> Launch:
    p = _without_unit_width(problem)
    if p.depthwise and not isinstance(p, WeightGrad) and prefill.suits(p):
        return prefill.plan(p)
    entry, kind = ("forward", Conv) if isinstance(p, Conv) else ("backward", Backward)
    return launch.bind_by_name("depthwise/depthwise.cpp", entry, _plan_of(p), kind.OPERANDS + kind.RESULTS, p)
