"""Launch plans for the two depthwise kernels."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from triton import cdiv

from convops.core import layout
from convops.core.family import Launch
from convops.core.problem import Conv, Ints, Spec, WeightGrad
from convops.cuda.depthwise import split, stencil
from convops.cuda.depthwise.convolve import depthwise_convolve
from convops.cuda.depthwise.stencil import Patch, Stencil, rectangle
from convops.cuda.depthwise.tiling import Tiling, is_small, leader, multiplier, roles, spatial, tilings
from convops.cuda.depthwise.weight_grad import Counts, depthwise_weight_grad
from convops.cuda.launch import KernelLaunch
from convops.cuda.limits import VECTOR_BYTES, largest_index
from convops.cuda.scalars import Scalar, Scalars, constant, encode, fixed, index_type, varying
from convops.cuda.schedule import Schedule

_LANES = 128


def launches(problem: Conv | WeightGrad) -> Iterator[Launch]:
    """A launch for each tiling, best first.

    A problem does not record addresses. At an odd one Triton would narrow the accesses by itself, but it
    would then spread a lane over several threads and pass every value through shared memory. So such a
    call takes a tiling with no wide accesses.
    """
    copies = _copies(problem)
    copied: Any = dataclasses.replace(problem, **copies)  # type: ignore[arg-type]
    as_given = [i for i, name in enumerate(problem.OPERANDS) if name != "weight" and name not in copies]
    wide = [i for i in as_given if problem.operands[i]]

    def plan(tiling: Tiling) -> Launch:
        schedule = Schedule(problem)
        for name, spec in copies.items():
            schedule.copy(name, spec)
        (_convolve if isinstance(problem, Conv) else _correlate)(schedule, copied, tiling)
        return schedule

    narrow = functools.cache(lambda: plan(tilings(copied, aligned=False)[0]))

    def by_address(launch: Launch, *tensors: Any) -> None:
        (narrow() if any(tensors[i].data_ptr() % VECTOR_BYTES for i in wide) else launch)(*tensors)

    for tiling in tilings(copied):
        is_narrow = tiling.style.channels == tiling.style.columns == 1
        yield plan(tiling) if is_narrow else functools.partial(by_address, plan(tiling))


def _copies(problem: Conv | WeightGrad) -> dict[str, Spec]:
    """The operands to copy into the lanes' layout. Against its grain, a warp would use 2 bytes in 32."""
    channels_last = layout.is_channels_last(leader(problem))
    return {
        name: layout.dense(spec.shape, spec.dtype, channels_last)
        for name, spec in zip(problem.OPERANDS, problem.operands, strict=True)
        if spec is not None and name not in ("weight", "bias") and not is_small(problem)
        if layout.is_channels_last(spec) != channels_last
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


def _strides(spec: Spec, tiling: Tiling) -> Scalars:
    """(batch, channel, depth, height, width), with what the compiler must know to widen accesses."""
    style = tiling.style

    def described(dim: int) -> Scalar:
        stride, is_width = spec.strides[dim], dim == len(spec.shape) - 1
        is_unit = style.channels > 1 if dim == 1 else is_width and style.along_rows
        if (is_unit and stride == 1) or (is_width and stride == spec.shape[1] and _knows_channels(tiling)):
            return fixed(stride)
        return varying(stride if spec.shape[dim] > 1 else 0, max(style.channels, style.columns))

    batch, channel, *others = map(described, range(len(spec.shape)))
    return batch, channel, *[fixed(0)] * (3 - len(others)), *others


def _packed_strides(taps: Ints, channels: int, tiling: Tiling) -> Scalars:
    """Likewise of a contiguous (*taps, channels) workspace."""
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
    """With the arguments that both kernels take, and the kernel's `own`."""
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
        "input_strides": _strides(problem.input, tiling),
        "FORM": constant(form),
        "INDEX": index_type(largest_index(problem), reach),
    }
    # Given no limit, ptxas may aim at a lower one for the sake of occupancy, and spill to meet it.
    return KernelLaunch(kernel, (programs,), shared | own, form.lanes // 32, num_stages=1, maxnreg=255)


def _group(vectors: int, output: Spec) -> int:
    """How many lanes in a row share a tile."""
    if not layout.is_channels_last(output):
        return 1
    # From 8 lanes up they read whole pairs of 32-byte sectors; the fewer, the more patches overlap.
    common = math.gcd(vectors, 16)
    return common if common >= 8 else vectors


def _convolve(schedule: Schedule, problem: Conv, tiling: Tiling) -> None:
    style, weight, (batch, channels, *sizes) = tiling.style, problem.weight, problem.output.shape
    taps, tiles = spatial(problem.weight.shape[2:]), tiling.tiles(spatial(tuple(sizes)))
    vectors = channels // style.channels
    group, lanes = _group(vectors, problem.output), batch * vectors * math.prod(tiles)
    if style.channels > 1:  # in fp32 with its channels adjacent, so that a warp reads a tap in one piece
        packed = layout.dense((*weight.shape[1:], channels), torch.float32)
        schedule.copy("weight", Spec(weight.shape, (1, *packed.strides[:-1]), packed.dtype))
        weight_strides = _packed_strides(taps, channels, tiling)
    else:  # they follow from the layer, never from the input, and as constants they fold into the loads
        weight_strides = fixed(0), varying(weight.strides[0]), *map(fixed, spatial(weight.strides[2:], 0))
    members = fixed(group) if style.along_rows else varying(group)
    own = {
        "lanes": (*encode((lanes, vectors // group)), *_per_dimension(tiles[-problem.rank :]), members),
        "output_sizes": _per_dimension(tuple(sizes)),
        "weight_strides": weight_strides,
        "residual_strides": problem.residual and _strides(problem.residual, tiling),
        "output_strides": _strides(problem.output, tiling),
        "bias_stride": problem.bias.strides[0] if problem.bias else 0,
        "slope": problem.negative_slope,
        "ACTIVATION": problem.activation,
    }
    schedule.add(_launch(depthwise_convolve, cdiv(lanes, _LANES), problem, tiling, own))


def _correlate(schedule: Schedule, problem: WeightGrad, tiling: Tiling) -> None:
    batch, channels = problem.grad_output.shape[:2]
    sizes, taps = spatial(problem.grad_output.shape[2:]), spatial(problem.grad_weight.shape[2:])
    tiles, work = tiling.tiles(sizes), split.split(problem, tiling)
    folds = (work.copies - 1).bit_length()
    own = {
        "owners": (fixed(0), *(fixed(axis.trips) for axis in tiling.axes), varying(work.group)),
        "tiles": (varying(batch * math.prod(tiles)), *_per_dimension(tiles[-problem.rank :])),
        "counts": encode(Counts(work.team, work.teams, work.copies, folds, work.steps, channels)),
        "overlaps": tuple(
            fixed(0) if axis.tile == whole else varying(-size % axis.tile, whole)
            for axis, size, whole in zip(tiling.axes, sizes, (1, 1, tiling.style.columns), strict=True)
        ),
        "tile_sizes": tuple(fixed(axis.tile) for axis in tiling.axes),
        "grad_strides": _strides(problem.grad_output, tiling),
        "partial_strides": _packed_strides(taps, channels, tiling),
    }
    count = math.prod(taps)  # a dense depthwise weight has the same addresses in both layouts
    by_tap = Spec((count, channels), (1, count), problem.grad_weight.dtype)
    schedule.partial_sums("partials", "grad_weight", work.parts, by_tap)
    schedule.add(_launch(depthwise_weight_grad, work.teams * work.parts, problem, tiling, own))
