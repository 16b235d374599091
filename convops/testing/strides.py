"""`opcheck`: torch's own, and then agreement of real, meta and fake results over mixed layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convops.core import torch_private
from convops.core.layout import same_addresses
from convops.core.problem import Spec
from convops.testing.compare import bound, is_differentiable, tensors_in
from convops.testing.layouts import LAYOUTS, contiguous, expanded

Layout = Callable[[Tensor], Tensor]
Outcome = list[Tensor] | Exception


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
                if layout is not expanded or (is_differentiable(tensor) and not self.written[i])
            ]
            for chosen in [*([i] for i in able), able]:
                yield [layout if i in chosen else _copy for i in range(count)]

    def laid_out(self, layouts: Sequence[Layout]) -> list[Tensor]:
        return [layout(tensor.detach()) for layout, tensor in zip(layouts, self.tensors, strict=True)]

    def outcome(self, tensors: list[Tensor], grad_layout: Layout | None) -> Outcome:
        """The results; with a layout for grad_output, the gradients too; and the arguments written."""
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
        return results + [t for t, written in zip(leaves, self.written, strict=True) if written]


def _describe(outcome: Outcome | Spec) -> str:
    if isinstance(outcome, Exception):
        return f"raises {type(outcome).__name__}: {outcome}"
    if isinstance(outcome, Spec):
        return f"has shape {outcome.shape}, strides {outcome.strides} and dtype {outcome.dtype}"
    return f"gives {len(outcome)} tensors"


def _is_concrete(tensor: Tensor) -> bool:
    return all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride()))


@dataclass
class _Check:
    call: _Call
    may_refuse: bool = False  # whether real, meta and fake may all raise for a layout other than the given
    size_one_strides: bool = True
    atol: float | None = None
    rtol: float | None = None

    def disagreement(self, real: Outcome, other: Outcome, kind: str) -> str | None:
        if isinstance(real, Exception) and isinstance(other, Exception):
            return None
        if isinstance(real, Exception) or isinstance(other, Exception) or len(real) != len(other):
            return f"the real op {_describe(real)}, but the {kind} one {_describe(other)}"
        for i, pair in enumerate(zip(real, other, strict=True)):
            actual, predicted = map(Spec.of, pair)
            if not _is_concrete(pair[1]) or actual == predicted:
                continue
            is_alike = (actual.shape, actual.dtype) == (predicted.shape, predicted.dtype)
            if self.size_one_strides or not (is_alike and same_addresses(*actual[:2], predicted.strides)):
                return f"real result {i} {_describe(actual)}, but the {kind} one {_describe(predicted)}"
        return None

    def are_close(self, actual: Tensor, expected: Tensor) -> bool:
        """By default it allows for another order of summation, and for TF32 in one layout alone."""
        if actual.shape != expected.shape or actual.is_meta or not actual.numel():
            return actual.shape == expected.shape
        if not is_differentiable(actual):
            return torch.equal(actual, expected)
        inputs = [t for t in self.call.tensors if is_differentiable(t) and t.numel()]
        limit = max(bound(t.dtype) for t in (actual, *inputs))
        actual, expected, *inputs = (
            t.detach().cpu().to(torch.complex128 if t.is_complex() else torch.float64)
            for t in (actual, expected, *(inputs if actual.numel() < 4 else ()))
        )
        # The terms of a result with few elements may happen to cancel.
        terms = max((float(t.nan_to_num(0, 0, 0).norm()) for t in inputs), default=0.0)
        usual = min(100 * limit, 0.05) * float(expected.nan_to_num(0, 0, 0).abs().max()) + limit * terms
        atol = usual if self.atol is None and self.rtol is None else self.atol or 0.0
        return torch.allclose(actual, expected, self.rtol or 0.0, atol, equal_nan=True)

    def difference(self, real: Outcome, layouts: list[Layout], grad_layout: Layout | None) -> str | None:
        """How results differ from those for the same values in plain memory, if the op is repeatable."""
        plain = [(lambda t: contiguous(expanded(t))) if each is expanded else _copy for each in layouts]
        seed = torch.get_rng_state()
        expected = self.call.outcome(self.call.laid_out(plain), grad_layout and contiguous)
        if isinstance(real, Exception) or isinstance(expected, Exception):
            return None
        if not torch.equal(seed, torch.get_rng_state()):
            return None
        for i, pair in enumerate(zip(real, expected, strict=True)):
            # Expanding makes ties, which an index may break either way.
            if (is_differentiable(pair[0]) or expanded not in layouts) and not self.are_close(*pair):
                again = [
                    self.call.outcome(self.call.laid_out(plain), grad_layout and contiguous) for _ in range(3)
                ]
                if all(
                    isinstance(results, list) and self.are_close(results[i], pair[1]) for results in again
                ):
                    return f"result {i} has other values than for equal arguments in another layout"
        return None

    def compare(self, layouts: list[Layout], grad_layout: Layout | None) -> None:
        call, tensors = self.call, self.call.laid_out(layouts)
        # Backward on fake tensors of an absent accelerator fails, and no rule here depends on the device.
        with torch_private.fake_mode():
            on = [t.device if grad_layout is None else "cpu" for t in tensors]
            predictions = {
                "fake": call.outcome([_twin(*pair) for pair in zip(tensors, on, strict=True)], grad_layout)
            }
        # A size that depends on the data has no value on meta.
        if isinstance(predictions["fake"], Exception) or all(map(_is_concrete, predictions["fake"])):
            predictions["meta"] = call.outcome([_twin(t, "meta") for t in tensors], grad_layout)
        real, as_given = call.outcome(tensors, grad_layout), all(layout is _copy for layout in layouts)
        if isinstance(real, AssertionError):  # an emulator's finding
            raise real
        problems = [self.disagreement(real, predicted, kind) for kind, predicted in predictions.items()]
        if isinstance(real, Exception) and (as_given or not self.may_refuse):
            problems.append(f"the op {_describe(real)}")
        if not as_given and not any(problems):
            problems.append(self.difference(real, layouts, grad_layout))
        if problem := next(filter(None, problems), None):
            described = [
                f"{name} {'as given' if layout is _copy else layout.__name__} (strides {tensor.stride()})"
                for name, layout, tensor in zip(call.names, layouts, tensors, strict=True)
            ]
            described += [] if grad_layout is None else [f"grad_output {grad_layout.__name__}"]
            raise AssertionError(f"{call.op}: {problem}, with {', '.join(described)}")


def assert_strides_agree(
    op: Any, args: Any, kwargs: dict[str, Any], gradients: bool = False, **options: Any
) -> None:
    call = _Call(torch_private.resolve_overload(op, args, kwargs), args, kwargs)
    check, seen = _Check(call, **options), set()
    for layouts in call.mixtures():
        key = tuple(tensor.stride() for tensor in call.laid_out(layouts))
        if key not in seen:
            seen.add(key)
            check.compare(layouts, contiguous if gradients else None)
    for grad_layout in LAYOUTS.values() if gradients else ():
        check.compare([_copy] * len(call.tensors), grad_layout)


def opcheck(
    op: Any,
    args: Any,
    kwargs: dict[str, Any] | None = None,
    *,
    test_utils: str | Sequence[str] | None = None,
    raise_exception: bool = True,
    atol: float | None = None,
    rtol: float | None = None,
    size_one_strides: bool = True,
) -> dict[str, Any] | None:
    """Check any custom op's registration, raising AssertionError. The arguments are not written.

    Beside `torch.library.opcheck`, it lays each tensor argument out in several ways (channels-last, permuted,
    sliced, expanded, odd strides on dimensions of size 1). Each time the real, meta and fake results must
    agree in shape, dtype and every stride, or all must raise; and a repeatable op must give the same values.

    Args:
        test_utils: which of torch's checks to run, by default its own choice. Ours always runs.
        raise_exception: if false, return each check's "SUCCESS" or exception, with ours as "test_layouts".
        atol, rtol: for comparing values, in torch's checks and ours.
        size_one_strides: whether the stride of a dimension of size 1 counts.
    """
    kwargs = kwargs or {}
    ours: Any = "SUCCESS"
    tolerances: dict[str, Any] = {"atol": atol, "rtol": rtol}
    op = torch_private.resolve_overload(op, args, kwargs)
    try:
        assert_strides_agree(
            op, args, kwargs, may_refuse=True, size_one_strides=size_one_strides, **tolerances
        )
    except AssertionError as error:
        if raise_exception:
            raise
        ours = error
    copies = torch_private.tree_map_only(
        Tensor, lambda t: _copy(t).requires_grad_(t.requires_grad), (tuple(args), kwargs)
    )
    chosen: dict[str, Any] = {} if test_utils is None else {"test_utils": test_utils}
    try:
        results = torch.library.opcheck(
            op, copies[0], copies[1], raise_exception=raise_exception, **chosen, **tolerances
        )
    except Exception as error:
        raise AssertionError(f"{op}: {error}") from error
    return None if raise_exception else {**results, "test_layouts": ours}
