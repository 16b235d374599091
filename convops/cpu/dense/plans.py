"""From a problem and its tiling to a launch of dense.cpp."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from convops.core.family import Launch
from convops.core.problem import Conv, Spec, WeightGrad
from convops.cpu import launch, records
from convops.cpu.dense import cost, points, tiling
from convops.cpu.dense.layer import Layer
from convops.cpu.dense.tiling import Tiling


class Operand(NamedTuple):
    layout: records.Layout
    extent: int


class Plan(NamedTuple):
    threads: records.Threads
    activation: records.Activation
    batch: int
    groups: int
    channels: int  # of one group
    filters: int
    tiling: Tiling
    direct: Tiling  # for what the guard refuses
    input: Operand
    weight: Operand  # as (filters, channels, *taps), also in the adjoint
    group_stride: int  # of the weight
    bias: Operand
    residual: Operand
    output: Operand  # or its gradient


def _operand(spec: Spec | None) -> Operand:
    return Operand(records.Layout.of(spec), spec.extent if spec else 0)


def record(layer: Layer, chosen: Tiling, weight: Spec, problem: Conv | WeightGrad | None = None) -> Plan:
    """Packing needs no problem."""
    w, p = layer.along_axes(weight), problem
    group_stride = w.shape[0] // layer.groups * w.strides[0]
    if layer.transposed:
        w = Spec((*w.shape[1::-1], *w.shape[2:]), (*w.strides[1::-1], *w.strides[2:]), w.dtype)
    input = bias = residual = output = None
    activation = records.Activation.of(None)
    if isinstance(p, Conv):
        input, bias, residual, output = p.input, p.bias and p.bias.batched, p.residual, p.output
        activation = records.Activation.of(p.activation, p.negative_slope)
    elif p is not None:
        input, output = p.operands
    return Plan(
        threads=launch.threads(layer.multiply_adds),
        activation=activation,
        batch=layer.batch,
        groups=layer.groups,
        channels=layer.channels,
        filters=layer.filters,
        tiling=chosen,
        direct=tiling.direct(layer),
        input=_operand(input and layer.along_axes(input)),
        weight=_operand(w),
        group_stride=group_stride,
        bias=_operand(bias),
        residual=_operand(residual and layer.along_axes(residual)),
        output=_operand(output and layer.along_axes(output)),
    )


def bind(plan: Plan, entry: str) -> Launch:
    tensors = {"pack": 2, "convolve": 6, "weight_grad": 3}[entry]
    return launch.bind("dense/dense.cpp", entry, plan, tensors, POINTS=points.MACRO)


def launcher(problem: Conv | WeightGrad, chosen: Tiling) -> Launch:
    """A convolution's launch may take its packed filters after the output."""
    layer, weight = Layer.of(problem), problem.xwy[1]
    if isinstance(problem, WeightGrad):
        return bind(record(layer, chosen, weight, problem), "weight_grad")

    @functools.cache
    def on(threads: int) -> Launch:
        return bind(record(layer, tiling.for_threads(layer, chosen, threads), weight, problem), "convolve")

    def convolve(input: Any, weight: Any, bias: Any, residual: Any, output: Any, packed: Any = None) -> None:
        on(torch.get_num_threads())(input, weight, bias, residual, output, packed)

    on(torch.get_num_threads())  # so that a kernel which cannot be built is known now
    return convolve


def plan(problem: Conv | WeightGrad) -> Launch:
    return launcher(problem, cost.best(Layer.of(problem)))
