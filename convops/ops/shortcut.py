"""Repeated eager calls, without the dispatcher.

An op passes through Python at three dispatch keys. After a large kernel all that code runs from cold
caches, and costs more than a small convolution. On plain tensors, with nothing watching or transforming
the call, each key decides what it did the last time. So the first such call goes through the op, and
leaves here a function with those decisions made, behind guards on all that they depend on.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from convops.core import schemas, settings, torch_private
from convops.core.family import Run
from convops.dispatch import plans

Values = tuple[Any, ...]
Casts = Callable[[Values, torch.dtype], Values]

# By primitive: from the tensors and the other arguments of a valid call to a `Run`. The registry fills it.
BINDERS: dict[str, Callable[[Values, Values], Run]] = {}

_MOST_CALLS = 4096  # a large model has a few hundred
_MOST_VARIANTS = 32  # of one key: its shapes, strides, dtypes and devices
_known: dict[Values, tuple[tuple[Callable[..., bool], Run], ...]] = {}
_filed = itertools.count(1)
kept: dict[int, Any] = {}  # what callers keep, by a key of theirs


def forget() -> None:
    """Have every call decided anew."""
    _known.clear()
    kept.clear()
    plans.forget()


def _primitive(name: str, tensors: Values, scalars: Values) -> Any:
    return getattr(torch.ops.convops, name).default(*schemas.joined(name, tensors, scalars))


def bind(name: str, tensors: Values, scalars: Values) -> Run:
    return BINDERS[name](tensors, scalars)


def is_recorded(tensors: Values) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _is_plain(scalar: Any) -> bool:
    """The dispatcher converts others, such as a slope in a tensor, whose value may then change."""
    if isinstance(scalar, tuple):
        return all(map(_is_plain, scalar))
    return scalar is None or isinstance(scalar, (int, float, str, torch.dtype))


def _after_casts(casts: Casts, device_type: str, name: str, rest: Values, *tensors: Any) -> Any:
    tensors = casts(tensors, torch.get_autocast_dtype(device_type))
    with torch_private.autocast_disabled():
        return call(name, tensors, *rest)


def call(
    name: str,
    tensors: Values,
    scalars: Values,
    through_op: Run = _primitive,
    bind: Run = bind,
    casts: Casts | None = None,
    keep: Callable[[Callable[..., bool], Run], None] | None = None,
    binds_first: bool = False,
) -> Any:
    """`through_op(name, tensors, scalars)`. Lists among the scalars are given as tuples.

    `bind` takes the same, and gives the function of the tensors that does it from then on, or None. `casts`
    is what the op does to the tensors under autocast; without it, such a call has no shortcut. `keep` gets
    the guard and the function of a shortcut that is taken, for a caller that can find them sooner. If `bind`
    checks a call as the op does, `binds_first` lets even the first call take the shortcut.
    """
    if settings.PLAIN or torch_private.is_watched(tensors[0]):
        return through_op(name, tensors, scalars)
    # A guard takes each tensor once, and aborts the process on a nested one.
    distinct: list[Any] = []
    places: dict[int, int] = {}
    roles = []
    for tensor in tensors:
        if tensor is None:
            roles.append(-1)
        elif getattr(tensor, "is_nested", True):
            return through_op(name, tensors, scalars)
        else:
            roles.append(place := places.setdefault(id(tensor), len(distinct)))
            if place == len(distinct):
                distinct.append(tensor)
    # The size only spreads a model's layers over more keys; the guards tell shapes apart.
    key = (name, scalars, tuple(roles), tensors[0].numel(), torch.is_grad_enabled(), settings.current())
    try:
        variants = _known.get(key, ())
    except TypeError:  # an argument is symbolic, or is of a type that the op refuses
        return through_op(name, tensors, scalars)
    for matches, run in variants:
        if matches(*distinct):
            if keep is not None:
                keep(matches, run)
            return run(*tensors)

    if not _is_plain(scalars):
        return through_op(name, tensors, scalars)
    result, bound = None if binds_first else through_op(name, tensors, scalars), None
    if guards := torch_private.guards_if_plain(distinct):
        bound = bind(name, tensors, scalars)
    elif casts and (guards := torch_private.guards_if_plain(distinct, autocast=True)):
        rest = (scalars, through_op, bind, None, None, binds_first)
        bound = functools.partial(_after_casts, casts, tensors[0].device.type, name, rest)
    if guards and bound:
        if next(_filed) % _MOST_CALLS == 0:
            _known.clear()
        _known[key] = ((guards, bound), *_known.get(key, ())[: _MOST_VARIANTS - 1])
    if not binds_first:
        return result
    return bound(*tensors) if bound else through_op(name, tensors, scalars)
