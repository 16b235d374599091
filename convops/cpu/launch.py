"""Calling a compiled kernel: its plan, which is packed once per problem, and the data pointers."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core import torch_private
from convops.core.family import KernelUnavailable, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Problem, Spec
from convops.cpu import build, records

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ELEMENTS = dict(zip(FLOATS, ("float", "BFloat16", "Float16"), strict=True))

IMAGES = ("input", "residual", "output", "grad_output", "grad_input")

CACHE_LINE = 64  # bytes
# Prefetching costs instructions, which only pays for tensors that the last-level cache does not keep.
CACHED_BYTES = 1 << 23
# Waking a thread takes some microseconds, about as long as this many multiply-adds.
WORK_PER_THREAD = 1 << 17
# A backward pass has about this many items, enough for the threads of a large machine.
BACKWARD_ITEMS = 64


def unsupported(problem: Problem) -> str | None:
    if build.instruction_set() is None:
        return "the kernels need Linux or macOS, on arm64 or on x86-64 with AVX2"
    if others := problem.dtypes - set(FLOATS):
        return f"the kernels take float32, bfloat16 and float16, not {others.pop()}"
    return None


def _instructions() -> build.InstructionSet:
    instructions = build.instruction_set()
    assert instructions is not None, "a family must decline first"
    return instructions


def lanes() -> int:
    """The channels in a block."""
    return _instructions().lanes


def images_of(problem: Problem) -> list[Spec]:
    """The tensors that have the shape of x or of y, the input first."""
    return [spec for name in IMAGES if (spec := getattr(problem, name, None)) is not None]


def outgrows_cache(images: Sequence[Spec]) -> bool:
    return sum(spec.numel * spec.dtype.itemsize for spec in images) > CACHED_BYTES


def prefetch_interval() -> int:
    """The multiply-adds of vectors between bursts of simd/prefetch.h, as timed on Zen 5, 4 and 3."""
    return 40 if lanes() == 16 and not build.splits_vectors() else 20


def parts(tiles: int, ranges: int, work: int) -> int:
    """Into how many parts a backward cuts the tiles of each range of channels. Each has sums of its own."""
    return max(1, min(tiles, ceil_div(BACKWARD_ITEMS, ranges), work // ranges // WORK_PER_THREAD))


def as_sample(spec: Spec | None) -> Spec | None:
    """A bias or a (C, K) weight as a batch of one sample."""
    return spec and spec.batched


def layout_of(name: str, spec: Spec | None) -> records.Layout:
    """A problem's tensor as the kernels index it: by sample, channel and position."""
    if spec is None:
        return records.Layout.of(None)
    (*rows, length), (*row_strides, step) = spec.shape, spec.strides
    if not spec.dtype.is_floating_point:  # indices, of shape (n,) or (B, n)
        spec = Spec((math.prod(rows), 1, length), (sum(row_strides), 0, step), spec.dtype)
    elif len(spec.shape) < 3:
        spec = as_sample(spec)
    elif name.endswith("weight"):  # a (C, I, *taps) weight is I samples
        shape, strides = ((b, a, *rest) for a, b, *rest in (spec.shape, spec.strides))
        spec = Spec(shape, strides, spec.dtype)
    return records.Layout.of(spec)


@functools.cache
def _parallel_for() -> int:
    try:
        return torch_private.c_function_address("torch_parallel_for")
    except (OSError, AttributeError) as error:
        raise KernelUnavailable(f"torch's thread pool was not found: {error}") from None


def threads(work_per_item: int) -> records.Threads:
    return records.Threads(_parallel_for(), ceil_div(WORK_PER_THREAD, max(work_per_item, 1)))


def _bound(source: str, entry: str, defines: dict[str, int | str], plan: bytes, tensors: int) -> Launch:
    run = build.library(source, tuple(defines.items()), _instructions())[entry]
    run.argtypes = [ctypes.c_void_p] * (1 + tensors)

    def launch(*tensors: Tensor | None) -> None:
        if run(plan, *[None if tensor is None else tensor.data_ptr() for tensor in tensors]):
            raise torch.OutOfMemoryError("convops: not enough memory for the scratch space of a CPU kernel")

    return launch


def bind(source: str, entry: str, plan: Any, tensors: int, **defines: int | str) -> Launch:
    """`entry(plan, *pointers)` of a source file, as a function of so many tensors. `plan` is a record."""
    declared = records.declarations(type(plan), without=records.SHARED_RECORDS)
    return _bound(source, entry, defines | {"PLAN_RECORDS": declared}, records.pack(plan), tensors)


def bind_by_name(
    source: str, entry: str, plan: Any, names: Sequence[str], problem: Problem, **defines: int | str
) -> Launch:
    """The same as a function of a problem's tensors. The entry takes `names`; those it lacks are null."""
    run, given = bind(source, entry, plan, len(names), **defines), problem.OPERANDS + problem.RESULTS
    if tuple(names) == given:
        return run
    pick = operator.itemgetter(*(given.index(name) if name in given else -1 for name in names))
    return lambda *tensors: run(*pick((*tensors, None)))
