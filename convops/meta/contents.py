"""The checks that a cached problem cannot settle: storage, the values of indices, and shared memory."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from convops.core import layout, torch_private
from convops.core.problem import CausalUpdate, Problem, Spec

Check = Callable[[Sequence[Any]], None]  # of a problem's operands

_STATE = CausalUpdate.OPERANDS.index("state")


def check_storage(op: str, **tensors: Tensor | None) -> None:
    """Sharding and offloading shrink the storage under a tensor, and most of ATen would read past it."""
    if torch.compiler.is_dynamo_compiling():
        return
    for name, given in tensors.items():
        if given is not None and (tensor := torch_private.stored(given)) is not None and tensor.numel():
            extent = tensor.numel() if tensor.is_contiguous() else Spec.of(tensor).extent
            needed = (tensor.storage_offset() + extent) * tensor.itemsize
            if (held := tensor.untyped_storage().nbytes()) < needed:
                raise RuntimeError(
                    f"{op}: {name} needs {needed} bytes of storage, but has {held}; "
                    "was it freed or offloaded?"
                )


def _storage_check(op: str, problem: Problem) -> Check:
    """The same for a problem's operands, with all worked out that their shapes settle."""
    specs = enumerate(problem.operands)
    needs = [(at, spec.extent, spec.dtype.itemsize) for at, spec in specs if spec and spec.numel]

    def check(operands: Sequence[Any]) -> None:
        for at, extent, itemsize in needs:
            tensor = operands[at]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + extent) * itemsize:
                check_storage(op, **{problem.OPERANDS[at]: tensor})

    return check


def _check_offsets(input: Tensor, cu_seqlens: Tensor) -> None:
    offsets, length = cu_seqlens.tolist(), input.shape[2]
    if offsets[0] != 0 or offsets[-1] > length:
        raise RuntimeError(
            f"causal_conv1d: cu_seqlens runs from {offsets[0]} to {offsets[-1]}, but must run from 0 to at "
            f"most the input's length, {length}"
        )
    for i, (start, end) in enumerate(pairwise(offsets)):
        if end < start:
            raise RuntimeError(
                f"causal_conv1d: cu_seqlens falls from {start} to {end} at {i + 1}, but must rise"
            )


def _check_rows(state: Tensor, state_indices: Tensor | None, cache_seqlens: Tensor | None) -> None:
    op = "causal_conv1d_update"
    named = None if state_indices is None else state_indices.tolist()
    if named is not None:
        rows = [row for row in named if row >= 0]
        if rows and max(rows) >= len(state):
            raise RuntimeError(f"{op}: state_indices holds {max(rows)}, but state has {len(state)} rows")
        if len(set(rows)) < len(rows):
            raise RuntimeError(f"{op}: state_indices names row {Counter(rows).most_common(1)[0][0]} twice")
    if cache_seqlens is not None:
        positions = [n for b, n in enumerate(cache_seqlens.tolist()) if named is None or named[b] >= 0]
        if (least := min(positions, default=0)) < 0:
            raise RuntimeError(f"{op}: cache_seqlens holds {least}, but must not be negative")


def _share_bytes(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage have a byte in common. Interleaved slices need not."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    starts = [int(t.storage_offset()) * t.itemsize for t in (a, b)]
    ends = [start + Spec.of(t).extent * t.itemsize for start, t in zip(starts, (a, b), strict=True)]
    if max(starts) >= min(ends):
        return False
    marks = torch.zeros(max(ends) - min(starts), dtype=torch.bool, device="cpu")
    first, second = (
        marks.as_strided(
            (*t.shape, t.itemsize), (*(s * t.itemsize for s in t.stride()), 1), start - min(starts)
        )
        for start, t in zip(starts, (a, b), strict=True)
    )
    first.fill_(True)
    return bool(second.any())


def _check_state_is_writable(operands: Sequence[Any]) -> None:
    state = operands[_STATE]
    if state.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "causal_conv1d_update: state is an inference tensor, which cannot be written outside "
            "InferenceMode; pass a clone, or call under torch.inference_mode()"
        )
    for at, tensor in enumerate(operands):
        shared = at != _STATE and tensor is not None and layout.share_storage(state, tensor)
        if shared and _share_bytes(state, tensor):
            name = CausalUpdate.OPERANDS[at]
            raise RuntimeError(f"causal_conv1d_update: state overlaps {name}, but is written in place")


def index_checks(problem: Problem) -> list[Check]:
    """Those that read the problem's index tensors on the host."""

    def on(check: Callable[..., None], *names: str) -> list[Check]:
        pick = operator.itemgetter(*map(problem.OPERANDS.index, names))
        return [lambda operands: check(*pick(operands))]

    if isinstance(problem, CausalUpdate) and (problem.state_indices or problem.cache_seqlens):
        return on(_check_rows, "state", "state_indices", "cache_seqlens")
    return on(_check_offsets, "input", "cu_seqlens") if getattr(problem, "cu_seqlens", None) else []


def checks(op: str, problem: Problem, indices: bool) -> list[Check]:
    """All that every call's operands must pass, in order."""
    writes = [_check_state_is_writable] if isinstance(problem, CausalUpdate) else []
    return [_storage_check(op, problem), *writes, *(index_checks(problem) if indices else [])]
