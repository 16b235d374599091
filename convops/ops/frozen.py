"""The two ops of a frozen graph's dense layer. Inductor folds the first into a constant."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convops import meta
from convops.core import layout
from convops.core.problem import Conv
from convops.core.schemas import SCHEMAS
from convops.meta import contents, signature

_CALL = SCHEMAS["conv_forward"].partition(")")[0]


def _packed() -> Any:
    from convops.cpu.dense import packed

    return packed


def _primitive(*args: Any) -> Any:
    *call, _, op, _ = args
    return getattr(torch.ops.convops, op).default(*call)


@functools.lru_cache(signature.CACHE_SIZE)
def _plan(op: str, recipe: str, tensors: Any, scalars: Any) -> tuple[Conv, Any, Any]:
    problem = meta.describe(op, tensors, scalars)
    assert isinstance(problem, Conv)
    return problem, contents.checks(op, problem, indices=False), _packed().plan(problem, recipe)


def _convolve(*args: Any) -> Any:
    operands, (packed, op, recipe) = args[:4], args[-3:]
    problem, admission, launch = _plan(op, recipe, signature.of_dense(operands), signature.frozen(args[4:-3]))
    if launch is None or packed.data_ptr() % 64:  # the kernel loads whole, aligned vectors
        return _primitive(*args)
    for check in admission:
        check(operands)
    output: Tensor = layout.allocate(problem.output, problem.device)
    launch(*operands, output, packed)
    return output


# Each one's schema, its CPU kernel and its fake one. `op` is the primitive whose call this is.
OPS: dict[str, tuple[str, Callable[..., Any], Callable[..., Any]]] = {
    "pack_filters": (
        "(Tensor weight, str recipe) -> Tensor",
        lambda weight, recipe: _packed().pack(weight, recipe),
        lambda weight, recipe: _packed().allocate(weight, recipe),
    ),
    "conv_packed": (f"{_CALL}, Tensor packed, str op, str recipe) -> Tensor", _convolve, _primitive),
}
