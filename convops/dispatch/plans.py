"""The body of every device implementation: ask `meta`, choose a family, fill the results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from convops import meta
from convops.core import layout, settings, torch_private
from convops.core.family import BACKWARD, CAUSAL_UPDATE, Backend, Family, KernelUnavailable, Run
from convops.core.problem import Problem, Spec
from convops.core.schemas import Values, split
from convops.core.settings import Emulator, Settings
from convops.dispatch import execution, selection
from convops.dispatch.selection import Choice
from convops.fallback import degenerate, onednn
from convops.meta import contents, signature

# The registry fills both.
BACKENDS: dict[str, Backend] = {}  # by device type
LAST_RESORTS: list[Family] = []  # after the families of any device


@dataclasses.dataclass
class Plan:
    problem: Problem
    admission: Sequence[contents.Check]  # what every call's operands go through first
    families: Sequence[Family]
    default: Choice
    measured: Choice | None = None
    latest: tuple[Choice, Run] | None = None  # what last ran without an emulator, and its executor


def _announce_write(operands: Sequence[Any]) -> None:
    """So that a backward which saved the state notices."""
    increment_version(operands[1])


@functools.lru_cache(signature.CACHE_SIZE)
def _plan(
    op: str,
    backend: Backend,
    forced: str | None,
    strict: bool,
    tf32: bool,
    has_onednn: bool,  # only a part of the key: families ask for themselves
    arch: str,
    tensors: signature.Signatures,
    scalars: tuple[Any, ...],
) -> Plan:
    problem = meta.describe(op, tensors, scalars, backend.name)
    problem = dataclasses.replace(problem, tf32=tf32 and tensors[0][2] == torch.float32, arch=arch)
    available = degenerate.families(problem) or backend.families()
    families = [family for family in (*available, *LAST_RESORTS) if op in family.ops]
    admission = contents.checks(op, problem, indices=backend.name == "cpu")
    if op == CAUSAL_UPDATE:
        admission.append(_announce_write)
    return Plan(problem, admission, families, selection.choose(op, families, problem, forced, strict))


def forget() -> None:
    _plan.cache_clear()
    _has_kernel.cache_clear()


def plan_for(op: str, backend: Backend, operands: Values, scalars: Values, active: Settings) -> Plan:
    tensors, scalars = signature.of_dense(operands), signature.frozen(scalars)
    arch = backend.arch(operands[0].device)
    switches = backend.tf32(), onednn.is_on()
    return _plan(op, backend, active.kernel, active.strict, *switches, arch, tensors, scalars)


def backend_for(device_type: str, emulator: Emulator | None) -> Backend | None:
    if emulator is not None and (device_type == "cpu" or (device_type == "meta" and not emulator.computes)):
        return BACKENDS[emulator.device]
    return BACKENDS.get(device_type)


def _execute(plan: Plan, choice: Choice, operands: tuple[Any, ...], emulator: Emulator | None) -> Any:
    if emulator is None and (latest := plan.latest) and latest[0] is choice:
        execute = latest[1]
    else:
        execute = execution.executor(plan.problem, choice, emulator)
        plan.latest = (choice, execute) if emulator is None else None
    if choice.family.kind == "native":
        return execute(*operands)
    with torch_private.autocast_disabled():
        return execute(*operands)


def _measured(plan: Plan, backend: Backend, operands: tuple[Any, ...], active: Settings) -> Choice:
    if plan.measured is None and (clock := backend.clock()) is not None:
        choices = list(selection.candidates(plan.families, plan.problem, active.kernel))
        attempt = functools.partial(_execute, plan, operands=operands, emulator=active.emulator)
        plan.measured = selection.fastest(choices, attempt, clock, plan.problem, active.strict)
    return plan.measured or plan.default


def _fall_back(op: str, plan: Plan, failed: Choice, error: KernelUnavailable, active: Settings) -> Choice:
    """Triton builds a kernel at its first launch, and only then is it known whether that can be done."""
    selection.excuse(error, active.strict or active.kernel is not None)
    plan.families = selection.without(plan.families, failed.family, str(error))
    plan.default, plan.measured = selection.choose(op, plan.families, plan.problem, None, False), None
    return plan.default


def _situation(device_type: str) -> tuple[Backend, Settings]:
    active = settings.current()
    if active.emulator is not None and device_type not in ("cpu", "meta"):
        active = active._replace(emulator=None)
    backend = backend_for(device_type, active.emulator)
    assert backend is not None
    return backend, active


def _measures(op: str, backend: Backend) -> bool:
    return op != CAUSAL_UPDATE and backend.measures()  # timing an update would repeat its writes


def run(op: str, device_type: str, *args: Any) -> Any:
    """The CUDA, MPS and CPU implementation of every primitive."""
    return _run(op, device_type, *split(op, args))


def _run(op: str, device_type: str, operands: Values, scalars: Values) -> Any:
    backend, active = _situation(device_type)
    plan = plan_for(op, backend, operands, scalars, active)
    for step in plan.admission:
        step(operands)
    choice = _measured(plan, backend, operands, active) if _measures(op, backend) else plan.default
    while True:
        try:
            return _execute(plan, choice, operands, active.emulator)
        except KernelUnavailable as error:
            choice = _fall_back(op, plan, choice, error, active)


def bound(op: str, tensors: Values, scalars: Values) -> Run:
    """`run` as a function of tensors like these, under the present settings and without autocast.

    It keeps a plan for each position of the device's switches, and goes through `run` again when one changes:
    by being measured, or by falling back from a kernel that only some addresses need.
    """
    device_type = tensors[0].device.type
    backend, active = _situation(device_type)
    tf32 = backend.tf32 if tensors[0].dtype == torch.float32 else bool
    measures = bool if op == CAUSAL_UPDATE else backend.measures
    has_onednn = onednn.is_on if device_type == "cpu" else bool
    kept: dict[tuple[bool, ...], tuple[Plan, Choice, Run]] = {}

    def keep(operands: Values) -> None:
        plan = plan_for(op, backend, operands, scalars, active)
        if choice := plan.measured if measures() else plan.default:
            execute = execution.executor(plan.problem, choice, active.emulator)
            kept[tf32(), has_onednn(), measures()] = plan, choice, execute

    def again(*operands: Any) -> Any:
        if known := kept.get((tf32(), has_onednn(), measuring := measures())):
            plan, choice, execute = known
            if choice is (plan.measured if measuring else plan.default):
                for step in plan.admission:
                    step(operands)
                try:
                    return execute(*operands)
                except KernelUnavailable as error:
                    _fall_back(op, plan, choice, error, active)
        result = _run(op, device_type, operands, scalars)
        keep(operands)
        return result

    keep(tensors)
    return again


@functools.lru_cache(signature.CACHE_SIZE)
def _has_kernel(op: str, backend: Backend, forced: str | None, tensors: Values, scalars: Values) -> bool:
    problem = meta.describe(op, tensors, scalars, backend.name)
    families = degenerate.families(problem) or backend.families()
    native = (family for family in families if op in family.ops and family.kind == "native")
    return any(selection.obeys(family, forced) and not family.declines(problem) for family in native)


def recomputes_for_free(output: Spec, tensors: Values, scalars: Values) -> bool:
    """Whether `conv_backward`, given a gradient like `output` and then these, is one pass bound by memory."""
    device, active = tensors[0].device, settings.current()
    backend = backend_for(device.type, active.emulator)
    if backend is None or not backend.bound_by_memory:
        return False
    try:
        operands = ((*output, device), *signature.of_dense(tensors))
        return _has_kernel(BACKWARD, backend, active.kernel, operands, scalars)
    except (TypeError, RuntimeError):  # sizes are symbolic, or the forward is about to refuse the call
        return False


def predict(op: str, *args: Any) -> Any:
    """The Meta and fake implementation of every primitive."""
    operands, scalars = split(op, args)
    is_meta = not isinstance(args[0], torch_private.FakeTensor)
    if is_meta and backend_for("meta", settings.current().emulator) is not None:
        return run(op, "meta", *args)
    problem = meta.describe(op, signature.signatures(operands), signature.frozen(scalars))
    for check in contents.checks(op, problem, indices=False) if is_meta else ():
        check(operands)
    results = [None if spec is None else layout.allocate(spec, problem.device) for spec in problem.results]
    return execution.returned(results[: problem.returns], args[0])
