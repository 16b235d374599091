"""Operands that wide accesses cannot reach as they lie: those in the other layout or at an odd address."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from convops.core import layout
from convops.core.family import Launch
from convops.core.problem import Conv, Spec, WeightGrad
from convops.cuda.depthwise.tiling import Tiling, is_small, leader, tilings
from convops.cuda.launch import scratch
from convops.cuda.limits import VECTOR_BYTES

Planner = Callable[[Any, Tiling], Launch]


def launches(plan: Planner, problem: Conv | WeightGrad) -> Iterator[Launch]:
    """A launch for each tiling, best first."""
    copies = _copies(problem)
    problem = dataclasses.replace(problem, **copies)  # type: ignore[arg-type]
    for tiling in tilings(problem):
        launch = _by_address(plan, problem, tiling)
        yield _after_copies(launch, problem, copies) if copies else launch


def _copies(problem: Conv | WeightGrad) -> dict[str, Spec]:
    """The operands to copy into the lanes' layout. Against its grain, a warp would use 2 bytes in 32."""
    channels_last = layout.is_channels_last(leader(problem))
    return {
        name: layout.dense(spec.shape, spec.dtype, channels_last)
        for name, spec in zip(problem.OPERANDS, problem.operands, strict=True)
        if spec is not None and name not in ("weight", "bias") and not is_small(problem)
        if layout.is_channels_last(spec) != channels_last
    }


def _after_copies(launch: Launch, problem: Conv | WeightGrad, copies: dict[str, Spec]) -> Launch:
    specs = [copies.get(name) for name in problem.OPERANDS + problem.RESULTS]

    def copied(tensor: Tensor, spec: Spec) -> Tensor:
        room = scratch((spec.numel,), spec.dtype, tensor.device)
        return room.as_strided(spec.shape, spec.strides).copy_(tensor)

    return lambda *tensors: launch(
        *(
            tensor if spec is None else copied(tensor, spec)
            for tensor, spec in zip(tensors, specs, strict=True)
        )
    )


def _by_address(plan: Planner, problem: Conv | WeightGrad, tiling: Tiling) -> Launch:
    """Launch a tiling, or one with no wide accesses if a tensor starts at an odd address.

    A problem does not record addresses. Triton would narrow the accesses by itself, but it would then
    spread a lane over several threads and pass every value through shared memory.
    """
    launch = plan(problem, tiling)
    if tiling.style.channels == tiling.style.columns == 1:
        return launch
    narrow = functools.cache(lambda: plan(problem, tilings(problem, aligned=False)[0]))
    wide = [i for i, name in enumerate(problem.OPERANDS) if name != "weight" and problem.operands[i]]

    def checked(*tensors: Any) -> None:
        (narrow() if any(tensors[i].data_ptr() % VECTOR_BYTES for i in wide) else launch)(*tensors)

    return checked
