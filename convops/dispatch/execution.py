"""Running a chosen family, so that its results have the strides which `meta` promised."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core import layout, torch_private
from convops.core.family import Launch, Run
from convops.core.problem import Problem, Spec
from convops.core.settings import Emulator
from convops.dispatch.selection import Choice


def _adopt(tensor: Tensor, spec: Spec, operands: Sequence[Tensor | None]) -> Tensor:
    """Take over another library's result if it lies in memory as promised, and copy it otherwise."""
    assert tensor.shape == spec.shape, f"got a result of shape {tensor.shape}, not {spec.shape}"
    strides = tensor.stride()
    if (
        tensor.dtype == spec.dtype
        and (strides == spec.strides or layout.same_addresses(spec.shape, strides, spec.strides))
        and tensor.untyped_storage().nbytes() == tensor.nbytes
        and not (operands and any(t is not None and layout.share_storage(tensor, t) for t in operands))
    ):
        if tensor._base is None:
            return tensor if strides == spec.strides else tensor.as_strided_(spec.shape, spec.strides)
        return tensor.new_empty(0).set_(tensor.untyped_storage(), 0, spec.shape, spec.strides)
    return layout.allocate(spec, tensor.device).copy_(tensor)


def returned(results: list[Any], like: Tensor) -> Any:
    """A schema has no optional results, so an absent one is an empty tensor."""
    if len(results) == 1:
        return results[0]
    return tuple([like.new_empty(0) if result is None else result for result in results])


def _filling(launch: Launch, problem: Problem) -> Run:
    specs: tuple[Any, ...] = problem.results
    device, returns = problem.device, problem.returns

    def execute(*operands: Any) -> Any:
        results = [None if spec is None else layout.allocate(spec, device) for spec in specs]
        launch(*operands, *results)
        return returned(results[:returns], operands[0])

    def execute_one(*operands: Any) -> Tensor:  # a tiny call is all Python
        result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        launch(*operands, result)
        return result

    if len(specs) > 1:
        return execute
    ((shape, strides, dtype),) = specs
    return execute_one


def _adopting_one(launch: Launch, spec: Any) -> Run:
    """For ATen, whose result is never a view of an operand, and from call to call may change only strides."""
    fitted = False

    def execute(*operands: Any) -> Tensor:
        nonlocal fitted
        (made,) = launch(*operands)
        if fitted and made.stride() == spec.strides:
            return made
        result = _adopt(made, spec, ())
        fitted = result is made
        return result

    return execute


def _adopting(launch: Launch, specs: tuple[Any, ...]) -> Run:
    def execute(*operands: Any) -> Any:
        made = zip(launch(*operands), specs, strict=False)  # the op may return fewer
        return returned([spec and _adopt(t, spec, operands) for t, spec in made], operands[0])

    return execute


def executor(problem: Problem, choice: Choice, emulator: Emulator | None) -> Run:
    """From the operands to what the op returns. Autocast must be off for any but a native family."""
    kind, launch = choice.family.kind, choice.launch
    if kind == "native":
        emulated = emulator and (lambda *tensors: emulator.run(launch, problem, tensors))
        return _filling(emulated or launch, problem)
    if kind == "composed":  # its calls meet one state of the thread, and so find their shortcuts
        return _adopting(
            functools.partial(torch_private.unrecorded, launch), problem.results[: problem.returns]
        )
    if emulator is not None and not emulator.computes:
        return _filling(lambda *_: None, problem)
    is_single = len(problem.results) == 1
    return _adopting_one(launch, problem.results[0]) if is_single else _adopting(launch, problem.results)
