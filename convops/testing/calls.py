"""A call of anyone's op, which can be made again with its tensors in other layouts or with other values."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops.core import torch_private
from convops.core.problem import Spec
from convops.testing.compare import is_differentiable, tensors_in
from convops.testing.layouts import LAYOUTS, expanded

Layout = Callable[[Tensor], Tensor]


def twin(tensor: Tensor, device: torch.device | str) -> Tensor:
    """An uninitialised tensor with the same strides and storage offset."""
    spec, offset = Spec.of(tensor), int(tensor.storage_offset())
    room = torch.empty(offset + max(spec.extent, 0), dtype=tensor.dtype, device=device)
    return room.as_strided(spec.shape, spec.strides, offset).detach()


def as_given(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which `clone` keeps for dense tensors only."""
    result, extent = twin(tensor, tensor.device), Spec.of(tensor).extent if tensor.numel() else 0
    result.as_strided((extent,), (1,)).copy_(tensor.detach().as_strided((extent,), (1,)))
    return result


def as_real(tensor: Tensor) -> Tensor:
    """Flat, in float64 on the CPU, with two entries for a complex number."""
    tensor = tensor.detach().cpu().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def grad_output(result: Tensor) -> Tensor:
    """Random, but the same each time, and in every precision. It is 0 where the result is not finite."""
    if result.is_meta or isinstance(result, torch_private.FakeTensor):
        return result.new_empty(result.shape)
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randn(*result.shape, 2, generator=generator, dtype=torch.bfloat16, device="cpu").float()
    values = (torch.view_as_complex(pairs) if result.is_complex() else pairs[..., 0]).to(result)
    return torch.where(result.detach().isfinite(), values, 0)


class Part(NamedTuple):
    """A result or a written argument. With `argument`, the gradient that the result gives to that."""

    result: str
    argument: str | None = None

    def __str__(self) -> str:
        return self.result if self.argument is None else f"the gradient of {self.argument} from {self.result}"


THE_OP = Part("the op")  # all that there is of a call that raised
Outcome = dict[Part, Any]  # a tensor each, or what was raised instead


@dataclasses.dataclass
class Findings:
    faults: list[str] = dataclasses.field(default_factory=list)
    skipped: dict[Part, str] = dataclasses.field(default_factory=dict)  # and why


class Mixture(NamedTuple):
    """A layout for each tensor and, if there is to be a backward, for grad_output."""

    layouts: tuple[Layout, ...]
    of_grad: Layout | None = None


class Call:
    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """`op` is an overload of torch.ops, or else a function that writes to no argument."""
        self.op, self.arguments = op, (tuple(args), kwargs)
        self.tensors = tensors_in(self.arguments)
        if isinstance(op, torch_private.Op):
            declared = torch_private.schema(op).arguments
            order, written = [a.name for a in declared], {a.name for a in declared if a.is_write}
        else:
            order, written = list(inspect.signature(op).parameters), set()
        order += [f"argument {i}" for i in range(len(order), len(args))]
        self.names, self.written = [], []
        for name, value in [*zip(order, args, strict=False), *kwargs.items()]:
            for i, _ in enumerate(tensors_in(value)):
                self.names.append(name if isinstance(value, Tensor) else f"{name}[{i}]")
                self.written.append(name in written)
        self.tracked = [tensor.requires_grad for tensor in self.tensors]
        self.tensors = [tensor.detach() for tensor in self.tensors]

    def on(self, tensors: list[Tensor]) -> Call:
        other = copy.copy(self)
        other.tensors = tensors
        return other

    def nudged(self, seed: int) -> Call:
        """With the tracked arguments moved by up to a sixteenth, which takes them off any kink or tie."""
        generator = torch.Generator().manual_seed(seed)

        def nudge(x: Tensor) -> Tensor:
            by = torch.rand(x.shape, generator=generator, device="cpu").to(x.device) / 16
            return torch.empty_like(x).copy_(torch.where(x == 0, by, x * (1 - by)))

        return self.on(
            [nudge(t) if moves else t for t, moves in zip(self.tensors, self.tracked, strict=True)]
        )

    def mixtures(self, backward: bool) -> Iterator[Mixture]:
        """As given; then each layout for one tensor at a time, for all at once, and for grad_output."""
        given, usual = (as_given,) * len(self.tensors), LAYOUTS["contiguous"] if backward else None
        yield Mixture(given, usual)
        for layout in LAYOUTS.values():
            # Expanding changes values, which indices cannot bear, and cannot be written to.
            able = [
                i
                for i, tensor in enumerate(self.tensors)
                if layout is not expanded or (is_differentiable(tensor) and not self.written[i])
            ]
            for chosen in [[i] for i in able] + [able] * (len(able) > 1):
                yield Mixture(tuple(layout if i in chosen else as_given for i in range(len(given))), usual)
            if backward and layout is not usual:
                yield Mixture(given, layout)

    def laid_out(self, mixture: Mixture) -> list[Tensor]:
        return [layout(t) for layout, t in zip(mixture.layouts, self.tensors, strict=True)]

    def describe(self, mixture: Mixture) -> str:
        described = [
            f"{name} {'as given' if layout is as_given else layout.__name__} (strides {tensor.stride()})"
            for name, layout, tensor in zip(self.names, mixture.layouts, self.laid_out(mixture), strict=True)
        ]
        return ", ".join(described + ([f"grad_output {mixture.of_grad.__name__}"] if mixture.of_grad else []))

    def results(self, tensors: Sequence[Tensor]) -> dict[Part, Tensor]:
        supply = iter(tensors)
        args, kwargs = torch_private.tree_map_only(Tensor, lambda _: next(supply), self.arguments)
        return {Part(f"result {i}"): t for i, t in enumerate(tensors_in(self.op(*args, **kwargs)))}

    def _forward(self, mixture: Mixture) -> tuple[dict[str, Tensor], Outcome]:
        """The leaves by name, and the results and written arguments."""
        tensors, leaves, written = [], {}, {}
        for i, (name, tensor) in enumerate(zip(self.names, self.laid_out(mixture), strict=True)):
            if self.tracked[i] and mixture.of_grad:
                leaves[name] = tensor.requires_grad_()
                if self.written[i]:  # which a leaf cannot be
                    tensor = twin(tensor, tensor.device).copy_(tensor)
            if self.written[i]:
                written[Part(f"what it writes to {name}")] = tensor.detach()
            tensors.append(tensor)
        return leaves, self.results(tensors) | written

    @torch.enable_grad()
    def outcome(self, mixture: Mixture) -> Outcome:
        try:
            leaves, results = self._forward(mixture)
        except Exception as error:
            return {THE_OP: error}
        found = dict(results)
        for i, part in enumerate([part for part in found if leaves and found[part].requires_grad]):
            assert mixture.of_grad is not None
            try:
                if i:  # a backward may overwrite what its forward saved
                    leaves, results = self._forward(mixture)
                grad = mixture.of_grad(grad_output(results[part]))
                grads = torch.autograd.grad(results[part], list(leaves.values()), grad, allow_unused=True)
            except Exception as error:
                found[Part(part.result, " and ".join(leaves))] = error
            else:
                pairs = zip(leaves, grads, strict=True)
                found |= {Part(part.result, name): grad for name, grad in pairs if grad is not None}
        return found
