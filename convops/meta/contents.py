"""The checks that a cached problem cannot settle: storage, the values of indices, and shared memory."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor

from convops.core import torch_private
from convops.core.problem import CausalUpdate, Problem, Spec

Check = Callable[[Sequence[Any]], None]  # of a problem's operands

_STATE = CausalUpdate.OPERANDS.index("state")
_UPDATE = "causal_conv1d_update"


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


def storage_check(op: str, names: Sequence[str], specs: Sequence[Spec | None]) -> Check:
    """The same for tensors like these, with all worked out that their shapes settle."""
    needs = [(at, spec.extent, spec.dtype.itemsize) for at, spec in enumerate(specs) if spec and spec.numel]

    def check(operands: Sequence[Any]) -> None:
        for at, extent, itemsize in needs:
            tensor = operands[at]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + extent) * itemsize:
                check_storage(op, **{names[at]: tensor})

    return check


def check_offsets(op: str, offsets: list[int], length: int) -> None:
    if offsets[0] != 0 or offsets[-1] > length:
        raise RuntimeError(
            f"{op}: cu_seqlens runs from {offsets[0]} to {offsets[-1]}, but must run from 0 to at "
            f"most the input's length, {length}"
        )
    for i, (start, end) in enumerate(pairwise(offsets)):
        if end < start:
            raise RuntimeError(f"{op}: cu_seqlens falls from {start} to {end} at {i + 1}, but must rise")


def _check_rows(name: str, rows: Sequence[int], pool: int, are_written: bool) -> None:
    if rows and max(rows) >= pool:
        raise RuntimeError(f"{_UPDATE}: {name} holds {max(rows)}, but state has {pool} rows")
    if are_written and len(set(rows)) < len(rows):
        raise RuntimeError(f"{_UPDATE}: {name} names row {Counter(rows).most_common(1)[0][0]} twice")


def _check_writes(read: Sequence[int], written: Sequence[int], pool: int) -> None:
    _check_rows("write_indices", [row for row in written if row >= 0], pool, are_written=True)
    read_but_not_written = {row for row, target in zip(read, written, strict=True) if row != target}
    if clashes := read_but_not_written.intersection(written):
        raise RuntimeError(f"{_UPDATE}: write_indices names row {min(clashes)}, which another sequence reads")


def _check_range(name: str, values: Sequence[int], low: int, high: int, meaning: str) -> None:
    for value in (min(values), max(values)) if values else ():
        if not low <= value <= high:
            raise RuntimeError(
                f"{_UPDATE}: {name} holds {value}, but must be from {low} to {high}, {meaning}"
            )


def _check_sequences(p: CausalUpdate, operands: Sequence[Any]) -> None:
    """A sequence that is empty or has a negative row takes no part, so its indices may hold anything."""
    _, _, _, _, state_indices, cache_seqlens, _, _, _, cu_seqlens, _, write_indices, rewind, parents = (
        operands
    )
    pool = p.state.shape[0]
    read = range(pool) if state_indices is None else state_indices.tolist()
    taking_part = None
    if cu_seqlens is not None:
        check_offsets(_UPDATE, offsets := cu_seqlens.tolist(), p.input.shape[2])
        taking_part = [row >= 0 and a < b for row, (a, b) in zip(read, pairwise(offsets), strict=True)]
    elif read and min(read) < 0:
        taking_part = [row >= 0 for row in read]
    if taking_part is not None:
        read = list(compress(read, taking_part))

    _check_rows("state_indices", read, pool, write_indices is None and parents is None)
    if cache_seqlens is not None and (least := min(_values(cache_seqlens, taking_part), default=0)) < 0:
        raise RuntimeError(f"{_UPDATE}: cache_seqlens holds {least}, but must not be negative")
    if write_indices is not None:
        _check_writes(read, _values(write_indices, taking_part), pool)
    if rewind is not None:
        spare = p.state.shape[2] - p.span
        _check_range("rewind", _values(rewind, taking_part), 0, spare, "the state's length less the span")
    if parents is not None:
        for t, column in enumerate(zip(*_values(parents, taking_part), strict=True)):
            _check_range(f"parents[:, {t}]", column, -1, t - 1, "an earlier token or none")


def _values(indices: Tensor, wanted: list[bool] | None) -> list[Any]:
    return indices.tolist() if wanted is None else list(compress(indices.tolist(), wanted))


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


def _check_state_is_writable(others: Sequence[int], operands: Sequence[Any]) -> None:
    state = operands[_STATE]
    if state.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "causal_conv1d_update: state is an inference tensor, which cannot be written outside "
            "InferenceMode; pass a clone, or call under torch.inference_mode()"
        )
    storage = state.untyped_storage()
    for at in others:
        if operands[at].untyped_storage() is storage and _share_bytes(state, operands[at]):
            name = CausalUpdate.OPERANDS[at]
            raise RuntimeError(f"causal_conv1d_update: state overlaps {name}, but is written in place")


def index_checks(problem: Problem) -> list[Check]:
    """Those that read the problem's index tensors on the host."""
    p: Any = problem
    if isinstance(p, CausalUpdate):
        is_indexed = p.state_indices or p.cache_seqlens or p.serves
        return [functools.partial(_check_sequences, p)] if is_indexed else []
    if not getattr(p, "cu_seqlens", None):
        return []
    at = p.OPERANDS.index("cu_seqlens")
    return [lambda operands: check_offsets("causal_conv1d", operands[at].tolist(), p.input.shape[2])]


def checks(op: str, problem: Problem, indices: bool) -> list[Check]:
    """All that every call's operands must pass, in order."""
    others = [at for at, spec in enumerate(problem.operands) if spec and at != _STATE]
    writes = [functools.partial(_check_state_is_writable, others)] if problem.OVERWRITTEN else []
    return [
        storage_check(op, problem.OPERANDS, problem.operands),
        *writes,
        *(index_checks(problem) if indices else []),
    ]
