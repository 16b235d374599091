"""The three primitives on our own shaders: the depthwise family, and the direct one that takes anything.

Both use the same two shaders with different register tiles. A shader sees three spatial axes: `run`, along
which a thread slides its window, and `outer` and `middle`, over whose taps it loops. Any dimension may be
the run axis, and the geometry is a run-time value, so a new shape, stride or filter size compiles nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from convops.core import geometry
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Conv, Spec, WeightGrad
from convops.mps.arguments import ACTIVATION_CODES, Cut, Digit, Divisor, Offset, Tiling, digits
from convops.mps.launch import Kernel, prefers_channels_last, tensors_of, unsupported_dtype
from convops.mps.reduction import Partials, Reduction, plan_reduction

# Positions to a thread. Where they are neighbours in memory, a long tile would spread one load of a SIMD
# group over many cache lines; with several channels, it would take too many registers.
_LONG_TILE, _SHORT_TILE = 8, 4
# Positions of grad_output that a weight gradient takes at a time: likewise fewer where they are neighbours.
_LONG_SEGMENT, _SHORT_SEGMENT = 32, 8
# Output channels to a thread of the direct family: a further tap then costs 5 loads for 16 multiply-adds.
_DIRECT_CHANNELS = 4


class Axis(NamedTuple):
    """result[r] = Σ filter[k] · input[(r·stride + k·dilation − offset) / spread], where that divides."""

    input_size: int
    result_size: int
    taps: int
    stride: int
    dilation: int
    offset: int
    spread: Divisor

    @property
    def steps(self) -> tuple[int, int, int]:
        """The smallest steps over results and over taps that move equally far in the input, and how far."""
        common = math.lcm(self.stride, self.dilation, self.spread.value)
        results, taps = min(common // self.stride, self.result_size), min(common // self.dilation, self.taps)
        never_moves = results == self.result_size and taps == self.taps
        return results, taps, 0 if never_moves else common // self.spread.value

    @property
    def reuse(self) -> int:
        """How well a window would do along this axis: the results times the taps that share it."""
        results, taps, _ = self.steps
        return min(ceil_div(self.result_size, results), _LONG_TILE) * ceil_div(self.taps, taps)

    @property
    def reach(self) -> int:
        extent = self.result_size * self.stride + self.taps * self.dilation + abs(self.offset)
        return (extent + self.spread.value) * (_LONG_SEGMENT + 1)


_UNIT_AXIS = Axis(1, 1, 1, 1, 1, 0, Divisor.of(1))


class Geometry(NamedTuple):
    outer: Axis
    middle: Axis
    run: Axis
    strands: Divisor  # the step over taps along the run axis
    input_step: int
    inputs: int  # channels in a group
    outputs: int


class Strides(NamedTuple):
    sample: Offset
    channel: Offset
    outer: int
    middle: int
    run: int


class FilterStrides(NamedTuple):
    start: Offset  # of the first tap, which in an adjoint is the weight's last
    group: Offset
    output: Offset
    input: Offset
    outer: int
    middle: int
    run: int


class Results(NamedTuple):
    group: Digit
    channels: Digit
    outer: Digit
    middle: Digit
    run: Tiling


class Segments(NamedTuple):
    sample: Digit
    outer: Digit
    middle: Digit
    run: Tiling


class ConvolveArguments(NamedTuple):
    threads: int
    sample: Digit
    results: Results
    geometry: Geometry
    input: Strides
    weight: FilterStrides
    residual: Strides
    output: Strides
    bias_stride: Offset
    has_bias: int
    has_residual: int
    activation: int
    slope: float


class WeightGradArguments(NamedTuple):
    reduction: Reduction
    results: Results
    input_channel: Digit
    segments: Segments
    geometry: Geometry
    input: Strides
    grad_output: Strides
    grad_weight: FilterStrides
    part_stride: Offset


class _Space:
    """A problem's spatial dimensions, made up to three and given their roles."""

    def __init__(self, axes: Sequence[Axis], channels_last: bool) -> None:
        self.missing = 3 - len(axes)
        self.axes = [_UNIT_AXIS] * self.missing + list(axes)
        # A tie goes to an axis that leaves the fastest dimension in memory to neighbouring threads.
        candidates = [dim for dim in ((2, 1, 0) if channels_last else (1, 0, 2)) if dim >= self.missing]
        run = max(candidates, key=lambda dim: self.axes[dim].reuse)
        self.order = [*(dim for dim in range(3) if dim != run), run]
        self.run = self.axes[run]
        self.runs_along_memory = run == 2 and not channels_last
        self.reach = max(axis.reach for axis in axes)

    def _by_role(self, strides: Sequence[int]) -> list[int]:
        padded = [0] * self.missing + list(strides)
        return [padded[dim] for dim in self.order]

    def geometry(self, inputs: int, outputs: int) -> Geometry:
        outer, middle, run = (self.axes[dim] for dim in self.order)
        _, strands, input_step = run.steps
        return Geometry(outer, middle, run, Divisor.of(strands), input_step, inputs, outputs)

    def strides(self, spec: Spec | None) -> Strides:
        sample, channel, *spatial = spec.squeezed.strides if spec else [0] * (5 - self.missing)
        return Strides(sample, channel, *self._by_role(spatial))

    def filter_strides(self, weight: Spec, groups: int, transposed: bool = False) -> FilterStrides:
        output, input, *spatial = weight.squeezed.strides
        group = output * (weight.shape[0] // groups)
        if not transposed:
            return FilterStrides(0, group, output, input, *self._by_role(spatial))
        last = sum((taps - 1) * stride for taps, stride in zip(weight.shape[2:], spatial, strict=True))
        return FilterStrides(last, group, input, output, *self._by_role([-stride for stride in spatial]))

    def radices(self, size: str, cut: Cut) -> dict[str, int]:
        """Of the spatial digits, the last dimension first. `size` names the field of `Axis` to cover."""
        outer, middle, run = self.order
        by_dim = {
            outer: {"outer": getattr(self.axes[outer], size)},
            middle: {"middle": getattr(self.axes[middle], size)},
            run: cut.radices,
        }
        return {**by_dim[2], **by_dim[1], **by_dim[0]}


def _results(found: dict[str, Digit], cut: Cut) -> Results:
    return Results(found["group"], found["channels"], found["outer"], found["middle"], cut.placed(found))


def _convolution_axes(p: Conv) -> list[Axis]:
    sizes = zip(p.input.shape[2:], p.output.shape[2:], p.weight.shape[2:], strict=True)
    return [
        Axis(source, result, taps, 1, d, geometry.span(taps, d) - offset, Divisor.of(s))
        if p.transposed
        else Axis(source, result, taps, s, d, offset, Divisor.of(1))
        for (source, result, taps), s, d, offset in zip(sizes, p.stride, p.dilation, p.offset, strict=True)
    ]


def _plan_convolution(p: Conv, channels: int) -> Launch:
    channels_last = prefers_channels_last(p.input, p.output)
    space = _Space(_convolution_axes(p), channels_last)
    tile = _SHORT_TILE if space.runs_along_memory or channels > 1 else _LONG_TILE
    inputs, outputs = p.input.shape[1] // p.groups, p.output.shape[1] // p.groups
    cut = Cut(space.run.result_size, space.run.steps[0], tile)
    across = {"channels": ceil_div(outputs, channels), "group": p.groups}
    along = space.radices("result_size", cut)
    found, threads = digits(
        (across | along if channels_last else along | across) | {"sample": p.input.shape[0]}
    )
    arguments = ConvolveArguments(
        threads=threads,
        sample=found["sample"],
        results=_results(found, cut),
        geometry=space.geometry(inputs, outputs),
        input=space.strides(p.input),
        weight=space.filter_strides(p.weight, p.groups, p.transposed),
        residual=space.strides(p.residual),
        output=space.strides(p.output),
        bias_stride=p.bias.squeezed.strides[0] if p.bias else 0,
        has_bias=p.bias is not None,
        has_residual=p.residual is not None,
        activation=ACTIVATION_CODES[p.activation],
        slope=p.negative_slope,
    )
    reach = max(space.reach, 2 * p.weight.extent)  # a strand's stride may step past the last tap
    return Kernel(
        "convolve", p.device, tensors_of(p), arguments, threads, reach, TILE=tile, CHANNELS=channels
    )


def _plan_weight_grad(p: WeightGrad, channels: int) -> Launch:
    sizes = zip(p.input.shape[2:], p.grad_weight.shape[2:], p.grad_output.shape[2:], strict=True)
    axes = [
        Axis(source, taps, positions, d, s, offset, Divisor.of(1))
        for (source, taps, positions), s, d, offset in zip(sizes, p.stride, p.dilation, p.offset, strict=True)
    ]
    channels_last = prefers_channels_last(p.input, p.grad_output)
    space = _Space(axes, channels_last)
    tap_step, position_step, _ = space.run.steps
    tile = _SHORT_TILE if channels > 1 or space.run.result_size <= _SHORT_TILE * tap_step else _LONG_TILE
    inputs, outputs = p.input.shape[1] // p.groups, p.grad_output.shape[1] // p.groups

    taps = Cut(space.run.result_size, tap_step, tile)
    across = {"input": inputs, "channels": ceil_div(outputs, channels), "group": p.groups}
    along = space.radices("result_size", taps)
    of_result, results = digits(across | along if channels_last else along | across)
    segment = Cut(space.run.taps, position_step, _SHORT_SEGMENT if space.runs_along_memory else _LONG_SEGMENT)
    of_item, items = digits(space.radices("taps", segment) | {"sample": p.input.shape[0]})
    reduction = plan_reduction(results, items, math.prod(across.values()) if channels_last else 1)
    partials = Partials(p, reduction)

    arguments = WeightGradArguments(
        reduction=reduction,
        results=_results(of_result, taps),
        input_channel=of_result["input"],
        segments=Segments(of_item["sample"], of_item["outer"], of_item["middle"], segment.placed(of_item)),
        geometry=space.geometry(inputs, outputs),
        input=space.strides(p.input),
        grad_output=space.strides(p.grad_output),
        grad_weight=space.filter_strides(p.grad_weight, p.groups),
        part_stride=p.grad_weight.numel,
    )
    reach = max(space.reach, reduction.reach, 2 * p.grad_output.extent)
    constants = {"TILE": tile, "CHANNELS": channels}
    kernel = Kernel(
        "weight_grad", p.device, partials.tensors, arguments, reduction.threads, reach, **constants
    )

    return partials.summed(kernel)


def _plan(problem: Conv | WeightGrad, channels: int) -> Launch:
    if isinstance(problem, WeightGrad):
        return _plan_weight_grad(problem, channels)
    return _plan_convolution(problem, channels)


def _not_depthwise(problem: Conv | WeightGrad) -> str | None:
    _, weight, _ = problem.xwy
    multiplies_channels = weight.shape[1] == 1 and problem.groups > 1
    return unsupported_dtype(problem) if problem.depthwise or multiplies_channels else "it is not depthwise"


_OPS = (FORWARD, ADJOINT, WEIGHT_GRAD)
DEPTHWISE = Family("depthwise", _OPS, functools.partial(_plan, channels=1), _not_depthwise)
DIRECT = Family("direct", _OPS, functools.partial(_plan, channels=_DIRECT_CHANNELS), unsupported_dtype)
