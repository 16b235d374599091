"""What the plans of the two GEMMs share: the precision, the bundling of groups, and the shapes of tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from convops.core import layout
from convops.core.problem import Conv, Ints, Spec, WeightGrad
from convops.cuda import limits, scalars
from convops.cuda.indexing import Access
from convops.cuda.limits import VECTOR, run_of
from convops.cuda.schedule import merged

# Two programs on a multiprocessor let one's prologue and stores overlap the other's products.
ENOUGH_PROGRAMS = 2 * limits.MULTIPROCESSORS
MMA_DEPTH = 16  # the fewest terms that a tensor core sums at once
WARPGROUP_ROWS = 64  # the rows of a Hopper warpgroup's product


class Arithmetic(NamedTuple):
    precision: str  # of fp32 products, as `tl.dot` names it
    tensor_cores: bool
    depth: int  # the most terms that one step of a loop sums
    width: int  # the longest side of a tile of results


def arithmetic(problem: Conv | WeightGrad) -> Arithmetic:
    """Operands of two dtypes meet in fp32, which holds both exactly."""
    left, right = (spec.dtype for spec in problem.operands[:2] if spec)
    # A depth of 128 bytes fills a row of shared memory's widest swizzle.
    if left == right != torch.float32 and limits.has_tensor_cores(problem.arch):
        return Arithmetic("ieee", True, 64, 128)
    if problem.tf32 and limits.has_tf32(problem.arch) and not problem.depthwise:
        return Arithmetic("tf32", True, 32, 128)
    return Arithmetic("ieee", False, 32, 64)  # plain multiply-adds keep both operands in registers


def index_type(problem: Conv | WeightGrad, bundle: int) -> tl.dtype:
    _, weight, _ = problem.xwy
    return scalars.index_type(limits.largest_index(problem), weight.numel * bundle)


class Channels(NamedTuple):
    """The widths of a bundle of groups, and of the whole tensors, which may end within a bundle."""

    input: int
    output: int
    all_inputs: int
    all_outputs: int


class Group(NamedTuple):
    """The channels of one group."""

    input: int
    output: int


class Grouping(NamedTuple):
    """Narrow groups run in bundles, each as one group with a block-diagonal weight.

    Alone, a group of 4 channels would use a quarter of every 32-byte sector that it fetched.
    """

    group: Group
    bundle: int  # groups in a bundle
    bundles: int
    channels: Channels

    @classmethod
    def of(cls, problem: Conv | WeightGrad, width: int = MMA_DEPTH) -> Grouping:
        output = problem.output if isinstance(problem, Conv) else problem.grad_output
        totals = (problem.input.shape[1], output.shape[1])
        group = Group(*(total // problem.groups for total in totals))
        bundle = max(1, min(problem.groups, width // triton.next_power_of_2(max(group))))
        channels = Channels(group.input * bundle, group.output * bundle, *totals)
        return cls(group, bundle, triton.cdiv(problem.groups, bundle), channels)


def side(size: int, least: int, most: int) -> int:
    """The side of a tile, a power of two, that covers `size` at the least cost."""
    sides = [2**power for power in range(most.bit_length()) if 2**power >= least]
    # Each tile fetches the other operand again, which costs about as much as 32 more lanes.
    return min(sides, key=lambda n: (triton.cdiv(size, n) * (n + 32), -n))


def boxes(rank: int, volume: int) -> Iterator[Ints]:
    """Every box of this volume whose sides are powers of two, the longest last sides first."""
    sides = [2**power for power in reversed(range(volume.bit_length()))]
    return (box[::-1] for box in itertools.product(sides, repeat=rank) if math.prod(box) == volume)


def steps(sizes: Ints, box: Ints) -> int:
    return math.prod(-(-size // side) for size, side in zip(sizes, box, strict=True))


def warps(results: int) -> int:
    """At most 64 sums a thread. Twice as many spill before Hopper, where operands take registers too."""
    return max(4, results // (32 * 64))


def access(spec: Spec, channels: Ints, positions: int = 1) -> Access:
    """How to reach a tile of (positions, channels) of an activation tensor.

    The tile's channels begin and end at multiples of all `channels`, and its positions are consecutive in
    runs of `positions`.
    """
    channel_stride, position_stride = spec.strides[1], spec.strides[-1]
    if channel_stride and (channel_stride == 1 or channel_stride < position_stride):
        return Access(False, run_of(spec, 1, *channels))
    # Runs that depend on a length come in two sizes only, since each size is compiled separately.
    return Access(True, VECTOR if run_of(spec, -1, positions) == VECTOR else 1)


def flattened(spec: Spec) -> Spec:
    """With its positions as one dimension, if they lie that way, so that a run may cross from row to row."""
    sizes, strides = merged(spec, range(2, len(spec.shape)))
    return Spec(spec.shape[:2] + sizes, spec.strides[:2] + strides, spec.dtype) if len(sizes) == 1 else spec


def repacked(spec: Spec, dim: int, width: int) -> Spec:
    """A dense copy whose fastest dimension is `dim`, padded to `width`."""
    dense = layout.dense((*spec.shape[:dim], *spec.shape[dim + 1 :], width), spec.dtype)
    shape, strides = ((*of[:dim], of[-1], *of[dim:-1]) for of in (dense.shape, dense.strides))
    return Spec(shape, strides, spec.dtype)


class Operand(NamedTuple):
    """An activation tensor as a kernel gets it."""

    spec: Spec
    width: int  # the channels of a bundle, padding included
    copied: bool = False


def plan_operand(spec: Spec, channels: int, reuse: int) -> Operand:
    """An activation tensor whose bundles are `channels` wide, copied to channels-last where that pays.

    A GEMM reads at offsets that shift with the tap, so only channels can form aligned runs. The copy pays
    when it widens the accesses, and each element meets a vector's worth of others (`reuse`).
    Awkward ungrouped channels, such as a stem's 3, are padded in the copy.
    """
    spec, padding = spec.squeezed, 0
    if channels == spec.shape[1] and channels % 4:
        padding = -channels % min(VECTOR, triton.next_power_of_2(channels))
    width, total = channels + padding, spec.shape[1] + padding
    if reuse >= VECTOR and run_of(spec, 1, width) < math.gcd(VECTOR, width, total):
        return Operand(repacked(spec, 1, total).squeezed, width, copied=True)
    return Operand(spec, channels)
