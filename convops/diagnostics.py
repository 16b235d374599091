"""Seeing and forcing the choice of kernel: `explain` and `use_kernel`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops import compiler, streaming
from convops.core import family, settings, torch_private
from convops.core.problem import Problem
from convops.core.schemas import PRIMITIVES, split
from convops.dispatch import plans, selection
from convops.ops import formulas


@contextlib.contextmanager
def use_kernel(name: str) -> Iterator[None]:
    """Force a kernel family on this thread: "native" (any of our own), "aten", or a name from `explain`.

    A call that it cannot serve raises. In eager mode it also holds for the backward of calls made inside
    it; a compiled model obeys the setting that is active when it runs, and may compile again for it.
    """
    if name not in (selection.NATIVE, selection.ATEN):
        known = {f.name for backend in plans.BACKENDS.values() for f in backend.families()}
        known.add(formulas.FAMILY.name)
        if name not in known:
            names = ", ".join(sorted(known | {selection.NATIVE}))
            raise RuntimeError(f"use_kernel: {name!r} is not one of {names}")
    with settings.changed(kernel=name):
        yield


class Step(NamedTuple):
    """One primitive of a call."""

    phase: str  # "forward" or "backward"
    op: str
    device: str
    family: str
    kind: str  # "native", "aten" or "composed"
    passed_over: tuple[tuple[str, str], ...]
    depth: int  # how many composed ops it is part of
    problem: Problem


_NOTES = {family.BACKWARD: " (conv_adjoint and conv_weight_grad)"}


class Explanation(str):
    """The report as text, with its `steps` and, for a compiled model, the `rewrites` that precede them."""

    steps: list[Step]
    rewrites: list[Any]

    def __new__(cls, steps: list[Step], rewrites: Sequence[Any] = ()) -> Explanation:
        lines = [str(rewrite) for rewrite in rewrites]
        for step in steps:
            indent = "  " * step.depth
            lines.append(
                f"{step.phase:9}{indent}{step.op}{_NOTES.get(step.op, '')} on {step.device}: {step.family}"
            )
            lines += [f"{'':9}{indent}    not {name}: {reason}" for name, reason in step.passed_over]
        self = super().__new__(cls, "\n".join(lines) or "this call runs no convops kernel")
        self.steps, self.rewrites = steps, list(rewrites)
        return self

    def __repr__(self) -> str:
        return str(self)


class _Recorder(torch_private.TorchDispatchMode):
    """Asks selection about each primitive, while fake tensors stand in for the data."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = torch_private.fake_mode()
        self.steps: list[Step] = []
        self.phase, self.depth = "forward", 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_private.schema(func).is_mutable:  # fake mode would write a real tensor, such as a counter
            args = torch_private.tree_map_only(Tensor, self._faked, args)
        namespace, _, name = func.name().partition("::")
        if namespace == "convops" and name in PRIMITIVES:
            self._record(name, args)
        elif func is torch.ops.convops_private.conv_packed.default:
            with settings.changed(kernel="dense"):
                self._record(args[-2], args[:-3])
        elif namespace == "convops":  # in inference mode, composites arrive whole
            with self:
                return func.decompose(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _faked(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, torch_private.FakeTensor) else self.fake.from_tensor(tensor)

    def _record(self, op: str, args: tuple[Any, ...]) -> None:
        active, device = settings.current(), args[0].device.type
        backend = plans.backend_for(
            "cpu" if device == "meta" and active.emulator else device, active.emulator
        )
        if backend is None:
            raise RuntimeError(
                f"explain: {device} tensors run no kernel; call it inside convops.testing.emulate"
            )
        operands, scalars = split(op, args)
        plan = plans.plan_for(op, backend, operands, scalars, active)
        choice = (plan.measured if backend.measures() else None) or plan.default
        chosen = choice.family
        step = (chosen.name, chosen.kind, choice.passed_over, self.depth, plan.problem)
        self.steps.append(Step(self.phase, op, backend.name, *step))
        if chosen.kind == "composed":
            self.depth += 1
            with self, torch.no_grad():
                choice.launch(*operands)
            self.depth -= 1


class _RecorderOfGraphs(_Recorder):
    """Dynamo stands aside for any other mode."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _trace(fn: Callable[..., Any], arguments: Any, backward: bool, rewrites: list[Any]) -> list[Step]:
    rewritten = compiler.rewritten(fn, rewrites)
    recorder = _Recorder() if rewritten is None else _RecorderOfGraphs()
    leaves: list[Tensor] = (
        [p for p in fn.parameters() if p.requires_grad] if isinstance(fn, torch.nn.Module) else []
    )
    marked = bool(leaves) or any(t.requires_grad for t in _tensors(arguments))

    def stand_in(tensor: Tensor) -> Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        differentiable = tensor.is_floating_point() or tensor.is_complex()
        if tensor.requires_grad or (backward and differentiable and not marked):
            leaves.append(twin.requires_grad_())
        return twin

    with recorder.fake, streaming.unchanged():
        args, kwargs = torch_private.tree_map_only(Tensor, stand_in, arguments)
        with recorder:
            outputs = [t for t in _tensors((rewritten or fn)(*args, **kwargs)) if t.requires_grad]
            if not backward:
                return recorder.steps
            recorder.steps, recorder.phase = [], "backward"
            if outputs and leaves:
                torch.autograd.grad(
                    outputs, leaves, [torch.empty_like(t) for t in outputs], allow_unused=True
                )
    return recorder.steps


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(tree) if isinstance(leaf, Tensor)]


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernel family runs each primitive of `fn(*args, **kwargs)`, and why each earlier one does not.

    `fn` is an op, a function or a module. Nothing is computed or written. The backward is that of the
    tensors which require a gradient, or of all of them if none does. If `fn` is compiled, the report starts
    with what becomes of each convolution in its graphs. The text may change between releases.
    """
    rewrites: list[Any] = []
    steps = _trace(fn, (args, kwargs), False, rewrites)
    if not any(step.op == family.CAUSAL_UPDATE for step in steps):
        with torch.inference_mode(False), torch.enable_grad():
            steps += _trace(fn, (args, kwargs), True, [])
    return Explanation(steps, rewrites)
