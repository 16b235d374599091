"""Holding a call, and its gradients, to the reference within the documented bounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convops.core import torch_private
from convops.testing.oracle import op_name, reference

_BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class KernelFault(AssertionError):
    """What an emulator has found, as against an op's own assertion."""


def bound(dtype: torch.dtype, gradient: bool = False) -> float:
    """The largest ‖error‖ / ‖reference‖ allowed. Integers are exact."""
    real = dtype.to_real()
    return _BOUNDS.get(real, 0.0) * (2 if gradient and real.itemsize == 2 else 1)


def assert_near(
    actual: Tensor, expected: Tensor, limit: float | None = None, what: str = "the result", scale: float = 0.0
) -> None:
    """Require a norm-wise relative error within `limit`, by default the bound for the actual dtype.

    `scale` is the size of the terms, for a result of few elements in which they may happen to cancel.
    """
    limit = bound(actual.dtype) if limit is None else limit
    if actual.shape != expected.shape:
        raise AssertionError(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    wide = torch.complex128 if actual.is_complex() else torch.float64
    smallest = torch.finfo(actual.dtype).tiny if actual.is_floating_point() else 0.0
    actual, expected = actual.detach().cpu().to(wide), expected.detach().cpu().to(wide)
    error, size = (
        float(torch.linalg.vector_norm(actual - expected)),
        float(torch.linalg.vector_norm(expected)),
    )
    # Below the smallest normal number a dtype has no relative precision to hold it to.
    if not error <= limit * max(size, scale, smallest * actual.numel() ** 0.5):
        raise AssertionError(
            f"{what} is off by {error:.3g} where its norm is {size:.3g}; {limit:g} of it is allowed"
        )


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide_leaf(tensor: Tensor) -> Tensor:
    if not is_differentiable(tensor):
        return tensor
    return (
        tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64).requires_grad_()
    )


def assert_matches_reference(
    op: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any] | None = None,
    *,
    gradients: bool = True,
    arrange_grad: Callable[[Tensor], Tensor] = lambda grad: grad,
    floor: float = 0.0,
    scale: float = 0.0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Check, and return, the results of a call and the gradient of every floating argument.

    An update's state is written. `arrange_grad` gives each grad_output its layout. No bound is tighter than
    `floor`, which is for TF32.
    """
    updates = op_name(op).endswith("update")
    gradients = gradients and not updates
    call = (tuple(args), kwargs or {})
    ours = torch_private.tree_map_only(
        Tensor, lambda t: t.detach().requires_grad_(gradients and is_differentiable(t)), call
    )
    theirs = torch_private.tree_map_only(Tensor, _wide_leaf, call)
    with torch.set_grad_enabled(gradients):
        expected = tensors_in(reference(op, *theirs[0], **theirs[1]))
        actual = tensors_in(op(*ours[0], **ours[1])) + ([ours[0][1]] if updates else [])
    # A result is no more precise than the activations that it is computed from.
    narrowest = tensors_in(ours)[0].dtype
    for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        is_gradient = op_name(op).endswith(("backward", "grad"))
        limit = max(bound(got.dtype, is_gradient), bound(narrowest, is_gradient), floor)
        assert_near(got, wanted, limit, f"result {i}", scale)
        if gradients and wanted.requires_grad and wanted.numel() and not got.requires_grad:
            raise AssertionError(f"result {i} is cut off from the graph, but the reference's has a gradient")
    pairs = [
        (got, wanted)
        for got, wanted in zip(actual, expected, strict=True)
        if got.requires_grad and wanted.requires_grad
    ]
    if not pairs:
        return actual, []
    generator = torch.Generator().manual_seed(0)
    grads = [
        arrange_grad(torch.randn(got.shape, generator=generator, dtype=got.dtype).to(got.device))
        for got, _ in pairs
    ]
    leaves = [[t for t in tensors_in(side) if t.requires_grad] for side in (ours, theirs)]
    found = torch.autograd.grad([got for got, _ in pairs], leaves[0], grads, materialize_grads=True)
    wide_grads = [_wide_leaf(grad).detach() for grad in grads]
    known = torch.autograd.grad(
        [wanted for _, wanted in pairs], leaves[1], wide_grads, materialize_grads=True
    )
    for i, (got, wanted, primal) in enumerate(zip(found, known, leaves[0], strict=True)):
        what = f"the gradient of tensor {i}, of shape {tuple(primal.shape)},"
        assert_near(got, wanted, max(bound(got.dtype, True), bound(narrowest, True), floor), what, scale)
    return actual, list(found)
