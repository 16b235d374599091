"""Calling a compiled kernel: its `Call` struct, which is packed once per problem, and the data pointers."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from convops.core import activations, torch_private
from convops.core.family import KernelUnavailable, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Conv, Ints, Problem, Spec, WeightGrad
from convops.cpu import compiler

Depthwise = Conv | WeightGrad | Backward

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ELEMENTS = dict(zip(FLOATS, ("float", "BFloat16", "Float16"), strict=True))
_TYPES = (*FLOATS, torch.int32, torch.int64, torch.bool)  # Layout::Type in tensor.h
ACTIVATIONS = (None, *activations.ACTIVATIONS)  # Activation::Kind in activations.h

# Prefetching costs instructions, which only pays for tensors that the last-level cache does not keep.
CACHED_BYTES = 1 << 23
# Waking a thread takes some microseconds, about as long as this many multiply-adds.
WORK_PER_THREAD = 1 << 17
# A backward pass has about this many items, enough for the threads of a large machine.
BACKWARD_ITEMS = 64


def unsupported(problem: Problem) -> str | None:
    if compiler.instruction_set() is None:
        return "the kernels need Linux or macOS, on arm64 or on x86-64 with AVX2"
    if others := problem.dtypes - set(FLOATS):
        return f"the kernels take float32, bfloat16 and float16, not {others.pop()}"
    return None


def _instructions() -> compiler.InstructionSet:
    instructions = compiler.instruction_set()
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


def _layout(spec: Spec | None) -> Ints:
    """A `Layout` of tensor.h. A dimension of size 1 gets a stride that merges it with the next."""
    if spec is None:
        return (0,) * 6
    strides, following = [], 1
    dims = [(1, 0)] * (5 - len(spec.shape)) + list(zip(spec.shape, spec.strides, strict=True))[2:]
    for size, stride in reversed(dims):
        strides.append(following if size == 1 else stride)
        following = strides[-1] * size
    return (_TYPES.index(spec.dtype), *spec.strides[:2], *reversed(strides))


@functools.cache
def _parallel_for() -> int:
    try:
        return torch_private.c_function_address("torch_parallel_for")
    except (OSError, AttributeError) as error:
        raise KernelUnavailable(f"torch's thread pool was not found: {error}") from None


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
    run = compiler.library(source, tuple(defines.items()), _instructions())[entry]
    run.argtypes = [ctypes.c_void_p] * (1 + len(tensors))
    fields = [*plan, *(field for spec in tensors for field in _layout(spec))]
    grain = ceil_div(WORK_PER_THREAD, max(work_per_item, 1))
    call = struct.pack(
        f"Pqqd{len(fields)}q", _parallel_for(), grain, ACTIVATIONS.index(activation), slope, *fields
    )

    def launch(*tensors: Tensor | None) -> None:
        if run(call, *[None if tensor is None else tensor.data_ptr() for tensor in tensors]):
            raise torch.OutOfMemoryError("convops: not enough memory for the scratch space of a CPU kernel")

    return launch
