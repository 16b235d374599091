"""Launch plans for the three depthwise kernels."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from triton import cdiv

from convops.core import layout
from convops.core.family import Launch
from convops.core.problem import Backward, Conv, Ints, Relation, Spec, WeightGrad
from convops.cuda.depthwise import split, stencil
from convops.cuda.depthwise.backward import Planes, depthwise_backward
from convops.cuda.depthwise.convolve import depthwise_convolve
from convops.cuda.depthwise.stencil import Patch, Stencil, rectangle
from convops.cuda.depthwise.sweep import Sweep, sweeps
from convops.cuda.depthwise.tiling import Style, Tiling, is_small, leader, multiplier, roles, spatial, tilings
from convops.cuda.depthwise.weight_grad import depthwise_weight_grad
from convops.cuda.launch import KernelLaunch
from convops.cuda.limits import VECTOR_BYTES, largest_index
from convops.cuda.scalars import Scalar, Scalars, constant, encode, fixed, index_type, varying
from convops.cuda.schedule import Schedule

_LANES = 128
_FILTER = ("weight", "bias")  # these are loaded an element at a time, wherever they lie


def launches(problem: Relation) -> Iterator[Launch]:
    """A launch for each tiling, best first.

    A problem does not record addresses. At an odd one Triton would narrow the accesses by itself, but it
    would then spread a lane over several threads and pass every value through shared memory. So such a
    call takes a tiling with no wide accesses.
    """
    copies = _copies(problem)
    copied: Any = dataclasses.replace(problem, **copies)  # type: ignore[arg-type]
    as_given = [i for i, name in enumerate(problem.OPERANDS) if name not in (*_FILTER, *copies)]
    wide = [i for i in as_given if problem.operands[i]]
    ranked: Any = sweeps if isinstance(problem, Backward) else tilings
    add: Any = {Conv: _convolve, WeightGrad: _correlate, Backward: _differentiate}[type(copied)]

    def plan(tiling: Tiling | Sweep) -> Launch:
        schedule = Schedule(problem)
        for name, spec in copies.items():
            schedule.copy(name, spec)
        add(schedule, copied, tiling)
        return schedule

    narrow = functools.cache(lambda: plan(ranked(copied, aligned=False)[0]))

    def by_address(launch: Launch, *tensors: Any) -> Any:
        for i in wide:
            if tensors[i].data_ptr() % VECTOR_BYTES:
                return narrow()(*tensors)
        return launch(*tensors)

    for tiling in ranked(copied):
        is_narrow = tiling.style.channels == tiling.style.columns == 1
        yield plan(tiling) if is_narrow else functools.partial(by_address, plan(tiling))


def _copies(problem: Relation) -> dict[str, Spec]:
    """The operands to copy into the lanes' layout. Against its grain, a warp would use 2 bytes in 32."""
    channels_last = layout.is_channels_last(leader(problem))
    return {
        name: layout.dense(spec.shape, spec.dtype, channels_last)
        for name, spec in zip(problem.OPERANDS, problem.operands, strict=True)
        if spec is not None and name not in _FILTER and not is_small(problem)
        if layout.is_channels_last(spec) != channels_last and spec.strides[1 if channels_last else -1]
    }


def _per_dimension(values: Ints) -> Scalars:
    """(depth, height, width). The arithmetic of a dimension that the problem lacks compiles to nothing."""
    return (fixed(1),) * (3 - len(values)) + tuple(map(varying, values))


def _knows_channels(tiling: Tiling) -> bool:
    """Whether the channel count is compiled in, so that a row's loads differ only in their immediates.

    That saves a tenth of the instructions, which is worth a kernel for each layer only where they set
    the speed: for a filter too long to be one chunk.
    """
    return tiling.style.channels > 1 and any(axis.trips > 1 for axis in tiling.axes)


def _strides(spec: Spec, style: Style, knows_channels: bool = False) -> Scalars:
    """(batch, channel, depth, height, width), with what the compiler must know to widen accesses."""

    def described(dim: int) -> Scalar:
        stride, is_width = spec.strides[dim], dim == len(spec.shape) - 1
        is_unit = style.channels > 1 if dim == 1 else is_width and style.along_rows
        if (is_unit and stride == 1) or (is_width and stride == spec.shape[1] and knows_channels):
            return fixed(stride)
        return varying(stride if spec.shape[dim] > 1 else 0, max(style.channels, style.columns))

    batch, channel, *others = map(described, range(len(spec.shape)))
    return batch, channel, *[fixed(0)] * (3 - len(others)), *others


def _tiled_strides(spec: Spec, tiling: Tiling) -> Scalars:
    return _strides(spec, tiling.style, _knows_channels(tiling))


def _filter_arguments(problem: Conv | Backward, style: Style) -> dict[str, Any]:
    """A weight's strides follow from the layer, never from the input. As constants they fold into loads."""
    step, _, *taps = problem.weight.strides
    channel = fixed(step) if style.channels > 1 and step > 1 else varying(step)
    return {
        "weight_strides": (fixed(0), channel, *map(fixed, spatial(tuple(taps), 0))),
        "bias_stride": encode(problem.bias.squeezed.strides if problem.bias else (0,)),
        "slope": problem.negative_slope,
        "ACTIVATION": problem.activation,
    }


def _packed_strides(taps: Ints, channels: int, tiling: Tiling) -> Scalars:
    """Those of a contiguous (*taps, channels) workspace."""
    steps = (taps[1] * taps[2] * channels, taps[2] * channels, channels)
    known = map(fixed, steps) if _knows_channels(tiling) else encode(steps, tiling.style.channels)
    return fixed(0), fixed(1), *known


def _stencil(problem: Conv | WeightGrad, tiling: Tiling) -> Stencil:
    (depth, height, width), tiled = tiling.axes, roles(problem)[0]
    products, gradient = stencil.products(height, width), isinstance(problem, WeightGrad)
    transposed, residual = getattr(problem, "transposed", False), getattr(problem, "residual", None)
    if gradient:
        sums, overhang = height.chunk * width.chunk, []
        always = [(p.tap, p.input, p.output) for p in products]
    else:
        sums = height.tile * width.tile
        always = [(p.output, p.input, p.tap) for p in products if not p.in_overhang]
        overhang = [(p.output, p.input, p.tap) for p in products if p.in_overhang]
    uneven = any(axis.ragged or axis.phases for axis in tiling.axes)
    return Stencil(
        depth,
        height,
        width,
        input=Patch(height.reads, stencil.pieces(width.reads, width.vector)),
        chunk=rectangle(height.chunk, width.chunk, masked=gradient or uneven),
        tile=rectangle(height.tile, width.tile, tiling.style.access(tiled.dtype.itemsize)),
        residual=rectangle(height.tile, width.tile, tiling.style.access((residual or tiled).dtype.itemsize)),
        terms=stencil.terms(sums, always),
        overhang=stencil.terms(sums, overhang),
        lanes=split.LANES if gradient else _LANES,
        channels=tiling.style.channels,
        fan_out=1 if transposed else multiplier(problem),
        fan_in=multiplier(problem) if transposed else 1,
    )


def _launch(kernel: Any, programs: int, problem: Conv | WeightGrad, tiling: Tiling, own: Any) -> KernelLaunch:
    """With the arguments that both tiled kernels take, and the kernel's `own`."""
    (tiled, weight), form = roles(problem), _stencil(problem, tiling)
    tiles, strides = tiling.tiles(spatial(tiled.shape[2:])), spatial(problem.input.strides[2:], 0)
    # A patch's corner may lie far out in the padding, where its offset exceeds that of any element.
    reach = 0
    for (axis, start), count, stride in zip(tiling.cuts, tiles, strides, strict=True):
        farthest = abs(start) + count * axis.tile_step + axis.trips * abs(axis.trip_step) + axis.reads[-1]
        reach += farthest * max(stride, 1) + axis.tap_step**2
    starts = tuple(varying(cut.start, cut.axis.vector) for cut in tiling.cuts[-problem.rank :])
    shared = {
        "starts": (fixed(0),) * (3 - problem.rank) + starts,
        "input_sizes": _per_dimension(problem.input.shape[2:]),
        "taps": tuple(map(fixed, spatial(weight.shape[2:]))),
        "input_strides": _tiled_strides(problem.input, tiling),
        "FORM": constant(form),
        "INDEX": index_type(largest_index(problem), reach),
    }
    return _by_lanes(kernel, problem, programs, form.lanes, shared | own)


def _by_lanes(kernel: Any, problem: Relation, programs: int, lanes: int, arguments: Any) -> KernelLaunch:
    """A thread for each lane. With more, Triton would part a lane's channels and trade them in memory."""
    warps = lanes // (64 if problem.arch.startswith("gfx9") else 32)
    # Given no limit, ptxas may aim at a lower one for the sake of occupancy, and spill to meet it.
    return KernelLaunch(kernel, (programs,), arguments, warps, num_stages=1, maxnreg=255)


def _group(vectors: int, output: Spec) -> int:
    """How many lanes in a row share a tile."""
    if not layout.is_channels_last(output):
        return 1
    # From 8 lanes up they read whole pairs of 32-byte sectors; the fewer, the more patches overlap.
    common = math.gcd(vectors, 16)
    return common if common >= 8 else vectors


def _convolve(schedule: Schedule, problem: Conv, tiling: Tiling) -> None:
    style, (batch, channels, *sizes) = tiling.style, problem.output.shape
    tiles = tiling.tiles(spatial(tuple(sizes)))
    vectors = channels // style.channels
    group, lanes = _group(vectors, problem.output), batch * vectors * math.prod(tiles)
    members = fixed(group) if style.along_rows else varying(group)
    own = {
        "lanes": (*encode((lanes, vectors // group)), *_per_dimension(tiles[-problem.rank :]), members),
        "output_sizes": _per_dimension(tuple(sizes)),
        "residual_strides": problem.residual and _tiled_strides(problem.residual, tiling),
        "output_strides": _tiled_strides(problem.output, tiling),
        **_filter_arguments(problem, style),
    }
    schedule.add(_launch(depthwise_convolve, cdiv(lanes, _LANES), problem, tiling, own))


def _counts(work: split.Split, channels: Scalar) -> Scalars:
    folds = (work.copies - 1).bit_length()
    return *encode((work.team, work.teams, work.copies, folds, work.steps)), channels


def _sum_parts(schedule: Schedule, weight: Spec, work: split.Split) -> None:
    taps = math.prod(weight.shape[2:])  # a dense depthwise weight has the same addresses in both layouts
    by_tap = Spec((taps, weight.shape[0]), (1, taps), weight.dtype)
    schedule.partial_sums("partials", "grad_weight", work.parts, by_tap)


def _correlate(schedule: Schedule, problem: WeightGrad, tiling: Tiling) -> None:
    batch, channels = problem.grad_output.shape[:2]
    sizes, taps = spatial(problem.grad_output.shape[2:]), spatial(problem.grad_weight.shape[2:])
    tiles, work = tiling.tiles(sizes), split.split(problem, tiling)
    own = {
        "owners": (fixed(0), *(fixed(axis.trips) for axis in tiling.axes), varying(work.group)),
        "tiles": (varying(batch * math.prod(tiles)), *_per_dimension(tiles[-problem.rank :])),
        "counts": _counts(work, varying(channels)),
        "overlaps": tuple(
            fixed(0) if axis.tile == whole else varying(-size % axis.tile, whole)
            for axis, size, whole in zip(tiling.axes, sizes, (1, 1, tiling.style.columns), strict=True)
        ),
        "tile_sizes": tuple(fixed(axis.tile) for axis in tiling.axes),
        "grad_strides": _tiled_strides(problem.grad_output, tiling),
        "partial_strides": _packed_strides(taps, channels, tiling),
    }
    _sum_parts(schedule, problem.grad_weight, work)
    schedule.add(_launch(depthwise_weight_grad, work.teams * work.parts, problem, tiling, own))


def _differentiate(schedule: Schedule, problem: Backward, sweep: Sweep) -> None:
    (x, weight, y), style, form = problem.xwy, sweep.style, sweep.form
    work, outputs = split.split_sweep(problem, sweep), (form.rows, form.columns)
    inputs = tuple(n * stride for n, stride in zip(outputs, problem.stride, strict=True))

    def planes(spec: Spec, style: Style, start: Ints, step: Ints) -> Planes:
        corner = varying(start[0]), varying(start[1], style.columns)
        return Planes(
            _per_dimension(spec.shape[2:]),
            _strides(spec, style, style.channels > 1),
            corner,
            tuple(map(fixed, step)),
        )

    # A patch that holds an element has its corner within 16 rows and columns of it.
    reach = max(spec.extent + 16 * sum(spec.squeezed.strides[2:]) for spec in (x, y))
    arguments = {
        "counts": _counts(work, varying(x.shape[1], style.channels)),
        "sweep": encode((x.shape[0], sweep.bands, sweep.lines)),
        "grad_output_planes": planes(y, sweep.grad_style, sweep.grad_output_start, outputs),
        "input_planes": planes(x, style, sweep.input_start, inputs),
        "grad_input_planes": planes(layout.like(x), style, sweep.grad_input_start, inputs),
        **_filter_arguments(problem, style),
        "FORM": constant(form),
        "LANES": split.LANES,
        "INDEX": index_type(largest_index(problem), reach, work.parts * work.copies * work.steps),
    }
    _sum_parts(schedule, weight, work)
    launch = _by_lanes(depthwise_backward, problem, work.teams * work.parts, split.LANES, arguments)
    schedule.add(launch, bias="bias" if problem.activation else None)
