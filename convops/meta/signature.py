"""Hashable stand-ins for a call's tensors, so that validation and planning run once per problem."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from convops.core.problem import Spec

T = TypeVar("T")
Signatures = tuple[Any, ...]

CACHE_SIZE = 4096  # problems; a large model has a few hundred
_REQUIRED = ("input", "weight", "grad_output", "state")
_STRIDED = torch.strided


def of_dense(tensors: Sequence[Tensor | None]) -> Signatures:
    return tuple([None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors])


def signatures(tensors: Sequence[Tensor | None]) -> Signatures:
    """The same where the dispatcher has not sorted out other kinds of tensor. Those give their layout."""
    for t in tensors:
        if t is not None and (t.layout is not _STRIDED or t.is_nested):
            return tuple(("nested" if t.is_nested else t.layout) if u is t else () for u in tensors)
    return of_dense(tensors)


def frozen(scalars: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([tuple(value) if type(value) is list else value for value in scalars])


def specs(op: str, names: Sequence[str], tensors: Signatures) -> tuple[torch.device, list[Any]]:
    """The one device that the tensors are on, and a `Spec` or None for each."""
    present = [(name, tensor) for name, tensor in zip(names, tensors, strict=True) if tensor is not None]
    for name, tensor in present:
        if not isinstance(tensor, tuple):
            raise RuntimeError(f"{op}: {name} has layout {tensor}, but must be a dense, strided tensor")
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is None and name in _REQUIRED:  # the dispatcher lets None pass for any Tensor
            raise RuntimeError(f"{op}: {name} is None, but must be a tensor")
    first, device = present[0][0], present[0][1][3]
    for name, tensor in present:
        if tensor[3] != device:
            raise RuntimeError(f"{op}: {name} is on {tensor[3]}, but {first} is on {device}")
    return device, [None if t is None else Spec(tuple(t[0]), t[1], t[2]) for t in tensors]


def memoized(function: Callable[..., T]) -> Callable[..., T]:
    """Cache in a bounded cache, except where an argument is symbolic and so has no hash."""
    cached = functools.lru_cache(CACHE_SIZE)(function)

    def call(*args: Any) -> T:
        try:
            return cached(*args)
        except TypeError:
            pass
        return function(*args)

    return call
