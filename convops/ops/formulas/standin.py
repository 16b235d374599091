"""A formula in place of its op, for the transforms that have to see inside."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convops import meta
from convops.core import layout, settings, torch_private
from convops.core.problem import Spec
from convops.core.schemas import split
from convops.meta import contents, signature
from convops.ops import formulas


def _as_promised(result: Tensor | None, spec: Spec | None, like: Tensor) -> Tensor:
    if result is None or spec is None:
        return like.new_empty(0)
    # The copy keeps a result from being a view of another, or of an operand.
    return layout.arranged(result.to(spec.dtype, copy=True), layout.is_channels_last(spec))


def decomposed(op: str, *args: Any) -> Any:
    """What the fused op `op` returns, with the same checks, dtypes and strides."""
    tensors, scalars = split(op, args)
    problem = meta.describe(op, signature.signatures(tensors), signature.frozen(scalars))
    contents.check_storage(op, **dict(zip(problem.OPERANDS, tensors, strict=True)))
    indices = [t for t in tensors if t is not None and not t.is_floating_point()]
    if settings.current().emulator is None and all(map(torch_private.has_values, indices)):
        for check in contents.index_checks(problem):
            check([torch.func.debug_unwrap(t) if any(t is i for i in indices) else t for t in tensors])
    made = zip(formulas.FORMULAS[op](*tensors, *scalars), problem.results[: problem.returns], strict=False)
    results = [_as_promised(result, spec, args[0]) for result, spec in made]
    return results[0] if len(results) == 1 else tuple(results)
