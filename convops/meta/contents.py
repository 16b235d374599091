"""The checks that a cached problem cannot settle: the values of indices, and shared memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from convops.core import family, torch_private
from convops.core.problem import CausalUpdate, Spec


def check_offsets(input: Tensor, cu_seqlens: Tensor) -> None:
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


def check_rows(state: Tensor, state_indices: Tensor | None, cache_seqlens: Tensor | None) -> None:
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


def check_state_is_writable(operands: Sequence[Any]) -> None:
    state = operands[1]
    if state.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "causal_conv1d_update: state is an inference tensor, which cannot be written outside "
            "InferenceMode; pass a clone, or call under torch.inference_mode()"
        )
    for i, tensor in enumerate(operands):
        shared = i != 1 and tensor is not None and torch_private.share_storage(state, tensor)
        if shared and _share_bytes(state, tensor):
            name = CausalUpdate.OPERANDS[i]
            raise RuntimeError(f"causal_conv1d_update: state overlaps {name}, but is written in place")


def check_indices(op: str, operands: Sequence[Any]) -> None:
    if op == family.CAUSAL_UPDATE:
        check_rows(operands[1], *operands[4:])
    elif op in (family.CAUSAL, family.CAUSAL_BACKWARD) and operands[-2] is not None:
        check_offsets(operands[-6], operands[-2])


def check(op: str, operands: Sequence[Any], indices: bool) -> None:
    if op == family.CAUSAL_UPDATE:
        check_state_is_writable(operands)
    if indices:
        check_indices(op, operands)
