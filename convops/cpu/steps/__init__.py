"""The plan for steps.cpp: a small 1d convolution at a few positions, such as a step of a speech model.

Setting up a call of ATen or of BLAS takes longer than all the arithmetic of such a problem.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from convops.core import layout
from convops.core.family import ADJOINT, FORWARD, Family, Launch
from convops.core.problem import Conv, Spec
from convops.cpu import launch
from convops.cpu.records import Activation, Layout, Threads

_SOURCE = "steps/steps.cpp"
_MOST_TERMS = 2**12  # of one sum, which is not taken in parts
# In the whole batch. Windows are gathered and outputs scattered one element at a time.
_FEW_PRODUCTS, _FEW_POSITIONS, _FEW_ELEMENTS = 2**21, 32, 2**14


class Plan(NamedTuple):
    """In the terms of `Relation`. A filter has `inputs` × `taps` elements, and a group has `filters`."""

    threads: Threads
    activation: Activation
    batch: int
    groups: int
    filters: int
    inputs: int
    taps: int
    x_length: int
    y_length: int
    stride: int
    offset: int
    dilation: int
    input: Layout
    weight: Layout
    bias: Layout
    residual: Layout
    output: Layout
    # For a step of a stream alone, whose input is `held` frames of a past and then a chunk.
    held: int = 0
    kept: int = 0
    past: Layout = Layout.of(None)
    chunk: Layout = Layout.of(None)
    state: Layout = Layout.of(None)


def _declines(p: Conv) -> str | None:
    if p.rank > 1 or p.depthwise or p.dtypes != {torch.float32}:
        return "it takes 1d convolutions in float32, and no depthwise ones"
    w = p.weight
    if not layout.same_addresses(w.shape, w.strides, layout.like(w).strides):
        return "the weight is not dense"
    if (w.shape[0] // p.groups if p.transposed else w.numel // w.shape[0]) > _MOST_TERMS:
        return f"an output is a sum of over {_MOST_TERMS} terms"
    return launch.unsupported(p)


def _defers(p: Conv) -> str | None:
    if p.compiled:
        return "what it saves is the setting up of an eager call"
    _, w, y = p.xwy
    positions = y.numel // y.shape[1]
    moved = y.numel + positions * p.groups * w.numel // w.shape[0]
    if positions * w.numel > _FEW_PRODUCTS or (positions > _FEW_POSITIONS and moved > _FEW_ELEMENTS):
        return "it is large enough to pay for a call of a library"
    return None


def _plan(p: Conv) -> Launch:
    x, w, y = p.xwy
    plan = Plan(
        threads=launch.threads(y.shape[2] * w.numel // p.groups),
        activation=Activation.of(p.activation, p.negative_slope),
        batch=x.shape[0],
        groups=p.groups,
        filters=w.shape[0] // p.groups,
        inputs=w.shape[1],
        taps=w.shape[2],
        x_length=x.shape[2],
        y_length=y.shape[2],
        stride=p.stride[0],
        offset=p.offset[0],
        dilation=p.dilation[0],
        input=Layout.of(p.input),
        weight=Layout.of(w.squeezed),
        bias=Layout.of(launch.as_sample(p.bias)),
        residual=Layout.of(p.residual),
        output=Layout.of(p.output),
    )
    convolve: Any = launch.bind(_SOURCE, "convolve", plan, 5, TRANSPOSED=int(p.transposed))

    def of_stream(past: Spec | None, chunk: Spec, state: Spec) -> Launch:
        held = p.input.shape[2] - chunk.shape[2]
        step = plan._replace(
            input=Layout.of(layout.dense(p.input.shape, torch.float32)),
            held=held,
            kept=state.shape[2],
            past=Layout.of(past if held else None),
            chunk=Layout.of(chunk),
            state=Layout.of(state),
        )
        return launch.bind(_SOURCE, "step", step, 6, TRANSPOSED=int(p.transposed))

    convolve.of_stream = of_stream  # for ops/stream.py
    return convolve  # type: ignore[no-any-return]


FAMILY = Family("steps", (FORWARD, ADJOINT), _plan, _declines, _defers)
