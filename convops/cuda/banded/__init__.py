"""Long depthwise filters on the tensor cores, as products with a banded (Toeplitz) matrix."""

from __future__ import annotations

import math

import torch

from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family
from convops.core.problem import Conv, WeightGrad
from convops.cuda.banded import plans
from convops.cuda.banded.geometry import Geometry
from convops.cuda.limits import has_tensor_cores, unsupported_dtype

_FEWEST_TAPS = 16

# Costs per output, in the time that an H100 takes to issue one instruction for one thread.
_PRODUCT = 1.5 / 16  # the tensor cores do 16 multiply-adds in that time, of which two thirds are within reach
_AROUND_PRODUCTS = 25  # addressing, the check for non-finite sums and the store
_COPY = 40  # reading and writing one 16-bit element at the speed of memory
_DIRECT, _DIRECT_TAP = 10, 1.5  # a kernel that sums tap by tap, with its loads and conversions


def _geometry(problem: Conv | WeightGrad) -> Geometry:
    tiling = plans.tilings(problem)[0]
    return Geometry(problem, tiling.patch, tiling.patches)


def _declines(problem: Conv | WeightGrad) -> str | None:
    _, weight, _ = problem.xwy
    if not problem.depthwise:
        return "runs depthwise convolutions only"
    if (taps := math.prod(weight.shape[2:])) < _FEWEST_TAPS:
        return f"a filter of {taps} taps is bound by memory without the tensor cores"
    if problem.rank > 2:
        return "runs 1d and 2d convolutions only"
    if set(problem.stride + problem.dilation) != {1}:
        return "runs stride 1 and dilation 1 only"
    if problem.input.dtype not in (torch.float16, torch.bfloat16):
        return f"the tensor cores multiply fp16 and bf16 exactly, but not {problem.input.dtype}"
    if isinstance(problem, Conv) and weight.dtype != problem.input.dtype:
        return f"would have to round a {weight.dtype} weight to {problem.input.dtype}"
    geometry = _geometry(problem)
    coordinates = *geometry.source.shape, *geometry.target.shape, *map(abs, problem.offset)
    if max(coordinates) >= 2**29 or geometry.tiles >= 2**23 or taps >= 2**22:
        return "counts positions, patches and taps in 32 bits"
    return unsupported_dtype(problem)


def _defers(problem: Conv | WeightGrad) -> str | None:
    if not has_tensor_cores(problem.arch):
        return f"Triton has no tensor-core products for {problem.arch}"
    geometry = _geometry(problem)
    window, taps = geometry.window, math.prod(geometry.taps)
    products = geometry.tiles * geometry.tile_area * problem.groups
    products *= window.rows * window.vectors * geometry.vector
    per_output = products / geometry.target.numel
    cost, direct = _AROUND_PRODUCTS + _PRODUCT * per_output, _DIRECT + _DIRECT_TAP * taps
    if cost > direct:
        return f"would spend {per_output:.0f} multiply-adds an output on {taps} taps"
    if cost + _COPY * sum(spec in geometry.staged for spec in (geometry.source, geometry.target)) > direct:
        return f"{taps} taps do not pay for a copy to aligned, channels-first rows"
    return None


FAMILY = Family(
    "banded",
    (FORWARD, ADJOINT, WEIGHT_GRAD),
    plan=lambda problem: plans.plan(problem, plans.tilings(problem)[0]),
    declines=_declines,
    defers=_defers,
    variants=lambda problem: [plans.plan(problem, tiling) for tiling in plans.tilings(problem)[1:]],
)
