"""At a Metal family's first use on a machine, a few tiny calls of it are held to the float64 reference.

The machine's own compiler builds the shaders, so no test elsewhere can vouch for them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convops.core import builds, family, settings
from convops.core.family import Family, KernelUnavailable, Launch
from convops.testing import compare

_PASSED = "passed"


def _calls(op: str, name: str, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """The primitive's arguments: in both layouts, with a short filter and a long one, and ragged tiles."""
    generator = torch.Generator().manual_seed(0)

    def tensor(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if last and len(shape) > 2 else values

    for last in (False, True):
        if op in family.CONVOLUTIONS:
            groups, stride = 2 if name == "direct" else 6, 2 if last else 1
            x, y = tensor(2, 6, 6, 18), tensor(2, 6, 6 // stride, 18 // stride)
            w, b = tensor(6, 6 // groups, 3, 3), tensor(6)
            steps = ([stride] * 2, [1, 1], [1, 1], groups)
            yield {
                family.FORWARD: (x, w, b, y, y.shape[2:], *steps, last, "silu", 0.0),
                family.ADJOINT: (y, w, None, None, x.shape[2:], *steps, last, None, 0.0),
                family.WEIGHT_GRAD: (x, y, w.shape[2:], *steps, last, dtype),
                family.BACKWARD: (y, x, w, b, *steps, "silu", 0.0, [True] * 3),
            }[op]
        else:
            taps = 4 if last else 11
            x, y, gate = (tensor(2, 6, 19) for _ in range(3))
            w, b, state = tensor(6, taps), tensor(6), tensor(2, 6, taps - 1)
            shared = (x, w, b, state, None, None, 1, "silu")
            yield {
                family.CAUSAL: (*shared, True),
                family.CAUSAL_BACKWARD: (y, None, *shared),
                family.CAUSAL_GATED_BACKWARD: (y, None, *shared, False, gate, gate),
                family.CAUSAL_UPDATE: (x, state, w, b, None, None, 1, "silu"),
            }[op]


def _try(op: str, name: str, device: torch.device, dtype: torch.dtype, active: settings.Settings) -> str:
    with settings.changed(kernel=name, emulator=active.emulator, strict=True):
        for args in _calls(op, name, device, dtype):
            try:
                compare.assert_matches_reference(getattr(torch.ops.convops, op), args, gradients=False)
            except AssertionError as error:
                return str(error)
    return _PASSED


@functools.cache
def _circumstances() -> str:
    """All that a verdict depends on. A Mac's `version` names its chip."""
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".metal"))
    facts = (torch.__version__, platform.version(), os.environ.get("PYTORCH_MPS_FAST_MATH"))
    return builds.digest(repr(facts).encode() + b"".join(path.read_bytes() for path in sources))


@functools.cache
def _verdict(op: str, name: str, device: torch.device, dtype: torch.dtype) -> str:
    folder = builds.folder("metal")
    file = folder and folder / f"{name}-{op}-{device.type}-{dtype}-{_circumstances()}.txt"
    if file and file.is_file() and (remembered := file.read_text()):
        return remembered
    with ThreadPoolExecutor(1) as pool:  # a new thread is under none of the caller's modes and transforms
        verdict = pool.submit(_try, op, name, device, dtype, settings.current()).result()
    if file:
        with contextlib.suppress(OSError):
            file.write_text(verdict)
    return verdict


def _plan(metal: Family, op: str, problem: Any) -> Launch:
    launch, dtype = metal.plan(problem), problem.input.dtype
    if settings.current().strict or problem.device.type == "meta":  # strict callers compare for themselves
        return launch
    try:
        verdict = _verdict(op, metal.name, problem.device, dtype)
    except KernelUnavailable:
        raise
    except RuntimeError as error:  # such as a refused launch. It may pass, and so is not remembered.
        verdict = f"it raised {error}"
    if verdict != _PASSED:
        message = f"the Metal family {metal.name} is wrong on this machine, in {op} of {dtype}: {verdict}"
        raise KernelUnavailable(message, subject=f"Metal {metal.name}")
    return launch


def on_trial(*families: Family) -> list[Family]:
    """The families, one op at a time, each unavailable if it fails."""
    return [
        dataclasses.replace(metal, ops=(op,), plan=functools.partial(_plan, metal, op))
        for metal in families
        for op in metal.ops
    ]
