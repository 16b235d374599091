"""Calling a compiled kernel: its `Call` struct, which is packed once per problem, and the data pointers."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core import activations, torch_private
from convops.core.family import KernelUnavailable, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Conv, Problem, Spec, WeightGrad
from convops.cpu import build, records

Depthwise = Conv | WeightGrad | Backward

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ELEMENTS = dict(zip(FLOATS, ("float", "BFloat16", "Float16"), strict=True))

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
    names = ("input", "residual", "output", "grad_output", "grad_input")
    return [spec for name in names if (spec := getattr(problem, name, None)) is not None]


def outgrows_cache(images: Sequence[Spec]) -> bool:
    return sum(spec.numel * spec.dtype.itemsize for spec in images) > CACHED_BYTES


def parts(pieces: int, groups: int, work: int) -> int:
    """Into how many parts a backward cuts the `pieces` of each group. Each costs a copy of the sums."""
    return max(1, min(pieces, ceil_div(BACKWARD_ITEMS, groups), work // groups // WORK_PER_THREAD))


def as_weight(spec: Spec | None) -> Spec | None:
    """A (C, I, *taps) weight as a batch of I samples."""
    return spec and Spec(
        (*spec.shape[1::-1], *spec.shape[2:]), (*spec.strides[1::-1], *spec.strides[2:]), spec.dtype
    )


def as_sample(spec: Spec | None) -> Spec | None:
    """A bias or a (C, K) weight as a batch of one sample."""
    return spec and spec.batched


def as_indices(spec: Spec | None) -> Spec | None:
    """Indices of shape (n,) or (B, n) as (B, 1, n)."""
    if spec is None:
        return None
    rows, stride = (spec.shape[0], spec.strides[0]) if len(spec.shape) == 2 else (1, 0)
    return Spec((rows, 1, spec.shape[-1]), (stride, 0, spec.strides[-1]), spec.dtype)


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


def kernel(
    source: str,
    defines: dict[str, int | str],
    *,
    entry: str = "run",
    work_per_item: int,
    activation: str | None,
    slope: float = activations.DEFAULT_SLOPE,
    plan: Sequence[int],
    tensors: Sequence[Spec | None],
) -> Launch:
    """A function of `tensors`. `plan` has the fields of the source's `Plan` that follow the activation."""
    packed = [records.pack(threads(work_per_item)), records.pack(records.Activation.of(activation, slope))]
    packed += [struct.pack(f"{len(plan)}q", *plan), *(records.pack(records.Layout.of(t)) for t in tensors)]
    return _bound(source, entry, defines, b"".join(packed), len(tensors))
