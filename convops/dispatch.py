"""The body of every device implementation: ask `meta`, choose a family, fill the results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from convops import degenerate, formulas, layout, meta, selection, settings, torch_private
from convops.family import CAUSAL_UPDATE, Backend, Family
from convops.meta import contents, signature
from convops.problem import Problem, Spec
from convops.schemas import PRIMITIVES
from convops.selection import Choice
from convops.settings import Emulator, Settings

BACKENDS: dict[str, Backend] = {}  # by device type; the registry fills it


@dataclasses.dataclass
class Plan:
    op: str
    problem: Problem
    results: tuple[Any, ...]  # a Spec or None each
    families: Sequence[Family]
    default: Choice
    measured: Choice | None = None


@functools.lru_cache(signature.CACHE_SIZE)
def _plan(
    op: str,
    backend: Backend,
    forced: str | None,
    strict: bool,
    tf32: bool,
    tensors: signature.Signatures,
    scalars: tuple[Any, ...],
) -> Plan:
    problem = meta.describe(op, tensors, scalars, backend.name)
    problem = dataclasses.replace(problem, tf32=tf32 and tensors[0][2] == torch.float32)
    available = degenerate.families(problem) or backend.families()
    families = [family for family in (*available, formulas.FAMILY) if op in family.ops]
    return Plan(
        op, problem, problem.results, families, selection.choose(op, families, problem, forced, strict)
    )


def forget_plans() -> None:
    _plan.cache_clear()


def plan_for(op: str, backend: Backend, args: tuple[Any, ...], active: Settings) -> Plan:
    count = len(PRIMITIVES[op].OPERANDS)
    strict = active.strict or active.emulator is not None
    tensors, scalars = signature.of_dense(args[:count]), signature.frozen(args[count:])
    return _plan(op, backend, active.kernel, strict, backend.tf32(), tensors, scalars)


def backend_for(device_type: str, emulator: Emulator | None) -> Backend | None:
    if emulator is not None and (device_type == "cpu" or (device_type == "meta" and not emulator.computes)):
        return BACKENDS[emulator.device]
    return BACKENDS.get(device_type)


def _adopt(tensor: Tensor, spec: Spec, operands: Sequence[Tensor | None]) -> Tensor:
    """Take over another library's result if it lies in memory as promised, and copy it otherwise."""
    assert tensor.shape == spec.shape, f"got a result of shape {tensor.shape}, not {spec.shape}"
    strides = tensor.stride()
    if (
        tensor.dtype == spec.dtype
        and (strides == spec.strides or layout.same_addresses(spec.shape, strides, spec.strides))
        and tensor.untyped_storage().nbytes() == tensor.nbytes
        and not (operands and any(t is not None and torch_private.share_storage(tensor, t) for t in operands))
    ):
        if strides == spec.strides and tensor._base is None:
            return tensor
        return tensor.new_empty(0).set_(tensor.untyped_storage(), 0, spec.shape, spec.strides)
    return layout.allocate(spec, tensor.device).copy_(tensor)


def _execute(plan: Plan, choice: Choice, operands: tuple[Any, ...], emulator: Emulator | None) -> list[Any]:
    kind, device = choice.family.kind, plan.problem.device
    if kind == "native" or (kind == "aten" and emulator is not None and not emulator.computes):
        results = [None if spec is None else layout.allocate(spec, device) for spec in plan.results]
        if emulator is None:
            choice.launch(*operands, *results)
        elif kind == "native":
            emulator.run(choice.launch, plan.problem, (*operands, *results))
        return results
    with torch_private.autocast_disabled():
        made = choice.launch(*operands)
    if kind == "aten":  # one result, which is never a view of an operand
        return [_adopt(made[0], plan.results[0], ())]
    return [
        None if spec is None else _adopt(t, spec, operands)
        for t, spec in zip(made, plan.results, strict=True)
    ]


def _measured(plan: Plan, backend: Backend, operands: tuple[Any, ...], active: Settings) -> Choice:
    if plan.measured is None and (clock := backend.clock()) is not None:
        choices = list(selection.candidates(plan.families, plan.problem, active.kernel))
        plan.measured = selection.fastest(
            choices, lambda choice: _execute(plan, choice, operands, active.emulator), clock, plan.problem
        )
    return plan.measured or plan.default


def _returned(results: list[Any], like: Tensor) -> Any:
    """A schema has no optional results, so an absent one is an empty tensor."""
    if len(results) == 1:
        return results[0]
    return tuple([like.new_empty(0) if result is None else result for result in results])


def run(op: str, device_type: str, *args: Any) -> Any:
    """The CUDA, MPS and CPU implementation of every primitive."""
    active = settings.current()
    if active.emulator is not None and device_type not in ("cpu", "meta"):
        active = active._replace(emulator=None)
    backend = backend_for(device_type, active.emulator)
    assert backend is not None
    plan = plan_for(op, backend, args, active)
    operands = args[: len(plan.problem.OPERANDS)]
    contents.check(op, operands, indices=backend.name == "cpu")
    choice = plan.default
    if op == CAUSAL_UPDATE:  # never timed, which would repeat its writes
        increment_version(args[1])  # so that a backward which saved the state notices
    elif backend.measures():
        choice = _measured(plan, backend, operands, active)
    return _returned(_execute(plan, choice, operands, active.emulator), args[0])


def predict(op: str, *args: Any) -> Any:
    """The Meta and fake implementation of every primitive."""
    count = len(PRIMITIVES[op].OPERANDS)
    if not isinstance(args[0], torch_private.FakeTensor):
        if backend_for("meta", settings.current().emulator) is not None:
            return run(op, "meta", *args)
        contents.check(op, args[:count], indices=False)
    problem = meta.describe(op, signature.signatures(args[:count]), signature.frozen(args[count:]))
    results = [None if spec is None else layout.allocate(spec, problem.device) for spec in problem.results]
    return _returned(results, args[0])
