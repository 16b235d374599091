"""`opcheck`: torch's own, and then exact agreement of real, meta and fake results over mixed layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from convops.core import torch_private
from convops.core.problem import Spec
from convops.testing.compare import is_differentiable, tensors_in
from convops.testing.layouts import LAYOUTS, contiguous

Layout = Callable[[Tensor], Tensor]
Outcome = list[Spec] | Exception


def _twin(tensor: Tensor, device: torch.device | str) -> Tensor:
    """An uninitialised tensor with the same strides and storage offset."""
    spec, offset = Spec.of(tensor), int(tensor.storage_offset())
    room = torch.empty(offset + max(spec.extent, 0), dtype=tensor.dtype, device=device)
    return room.as_strided(spec.shape, spec.strides, offset).detach()


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which `clone` keeps for dense tensors only."""
    twin, flat = (
        _twin(tensor, tensor.device),
        ((max(Spec.of(tensor).extent, 0) if tensor.numel() else 0,), (1,)),
    )
    twin.as_strided(*flat).copy_(tensor.detach().as_strided(*flat))
    return twin


class _Call:
    """A call whose tensors can be exchanged."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.arguments = op, (tuple(args), kwargs)
        self.tensors = tensors_in(self.arguments)
        declared = {argument.name: argument for argument in torch_private.schema(op).arguments}
        given = [*zip(declared, args, strict=False), *kwargs.items()]
        self.names = [name for name, value in given for _ in tensors_in(value)]
        self.written = [bool((alias := declared[name].alias_info) and alias.is_write) for name in self.names]

    def mixtures(self) -> Iterator[list[Layout]]:
        """As given; then each layout for one tensor at a time, the others as given, and for all at once."""
        count = len(self.tensors)
        yield [_copy] * count
        for layout in LAYOUTS.values():
            # Expanding changes values, which indices cannot bear, and cannot be written to.
            able = [
                i
                for i, tensor in enumerate(self.tensors)
                if layout.__name__ != "expanded" or (is_differentiable(tensor) and not self.written[i])
            ]
            for chosen in [*([i] for i in able), able]:
                yield [layout if i in chosen else _copy for i in range(count)]

    def outcome(self, tensors: list[Tensor], grad_layout: Layout | None) -> Outcome:
        """The results' specs; with a layout for grad_output, the gradients' too."""
        leaves = [t.requires_grad_(grad_layout is not None and is_differentiable(t)) for t in tensors]
        supply = iter(leaves)
        args, kwargs = torch_private.tree_map_only(Tensor, lambda _: next(supply), self.arguments)
        try:
            results = tensors_in(self.op(*args, **kwargs))
            if grad_layout is not None and (outputs := [t for t in results if t.requires_grad]):
                grads = [grad_layout(torch.ones_like(t)) for t in outputs]
                wanted = [t for t in leaves if t.requires_grad]
                results += tensors_in(torch.autograd.grad(outputs, wanted, grads, allow_unused=True))
        except Exception as error:
            return error
        return [Spec.of(t) for t in results]


def _describe(outcome: Outcome | Spec) -> str:
    if isinstance(outcome, Exception):
        return f"raises {type(outcome).__name__}: {outcome}"
    if isinstance(outcome, Spec):
        return f"has shape {outcome.shape}, strides {outcome.strides} and dtype {outcome.dtype}"
    return f"gives {len(outcome)} tensors"


def _is_concrete(spec: Spec) -> bool:
    return all(isinstance(n, int) for n in spec.shape + spec.strides)


def _disagreement(real: Outcome, other: Outcome, kind: str) -> str | None:
    if isinstance(real, Exception) and isinstance(other, Exception):
        return None
    if isinstance(real, Exception) or isinstance(other, Exception) or len(real) != len(other):
        return f"the real op {_describe(real)}, but the {kind} one {_describe(other)}"
    for i, (actual, predicted) in enumerate(zip(real, other, strict=True)):
        if _is_concrete(predicted) and actual != predicted:
            return f"real result {i} {_describe(actual)}, but the {kind} one {_describe(predicted)}"
    return None


def _compare(call: _Call, layouts: list[Layout], grad_layout: Layout | None) -> None:
    tensors = [layout(tensor.detach()) for layout, tensor in zip(layouts, call.tensors, strict=True)]
    # Backward on fake tensors of an absent accelerator fails, and no rule here depends on the device.
    with torch_private.fake_mode():
        on = [t.device if grad_layout is None else "cpu" for t in tensors]
        predictions = {
            "fake": call.outcome([_twin(*pair) for pair in zip(tensors, on, strict=True)], grad_layout)
        }
    # A size that depends on the data has no value on meta.
    if isinstance(predictions["fake"], Exception) or all(map(_is_concrete, predictions["fake"])):
        predictions["meta"] = call.outcome([_twin(t, "meta") for t in tensors], grad_layout)
    real = call.outcome(tensors, grad_layout)
    if isinstance(real, AssertionError):  # an emulator's finding
        raise real
    for kind, predicted in predictions.items():
        if problem := _disagreement(real, predicted, kind):
            described = [
                f"{name} {'as given' if layout is _copy else layout.__name__} (strides {tensor.stride()})"
                for name, layout, tensor in zip(call.names, layouts, tensors, strict=True)
            ]
            described += [] if grad_layout is None else [f"grad_output {grad_layout.__name__}"]
            raise AssertionError(f"{call.op}: {problem}, with {', '.join(described)}")


def assert_strides_agree(op: Any, args: Any, kwargs: dict[str, Any], gradients: bool = False) -> None:
    call = _Call(torch_private.resolve_overload(op, args, kwargs), args, kwargs)
    seen = set()
    for layouts in call.mixtures():
        key = tuple(layout(t.detach()).stride() for layout, t in zip(layouts, call.tensors, strict=True))
        if key not in seen:
            seen.add(key)
            _compare(call, layouts, contiguous if gradients else None)
    for grad_layout in LAYOUTS.values() if gradients else ():
        _compare(call, [_copy] * len(call.tensors), grad_layout)


def opcheck(op: Any, args: Any, kwargs: dict[str, Any] | None = None) -> None:
    """Check any custom op's registration, raising AssertionError.

    It runs `torch.library.opcheck`, and then lays each tensor argument out in several ways (channels-last,
    permuted, sliced, expanded, odd strides on dimensions of size 1). Each time the real, meta and fake
    results must agree in shape, dtype and every stride, or all must raise. The arguments are not written.
    """
    kwargs = kwargs or {}
    op = torch_private.resolve_overload(op, args, kwargs)
    assert_strides_agree(op, args, kwargs)
    copies = torch_private.tree_map_only(
        Tensor, lambda t: _copy(t).requires_grad_(t.requires_grad), (tuple(args), kwargs)
    )
    try:
        torch.library.opcheck(op, *copies)
    except Exception as error:
        raise AssertionError(f"{op}: {error}") from error
