"""What a report runs on, and how much of it there is."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from convops.core import settings
from convops.cuda import limits
from convops.dispatch import plans
from convops.testing.target import Target
from convops.tools import machine
from convops.tools.bench import timing

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Rig:
    target: Target
    quick: bool
    name: str
    versions: str
    arch: str
    memory: int  # the bytes that tensors may take
    families: dict[str, str]  # the kind of each that can be forced, by name

    @property
    def device(self) -> torch.device:
        return torch.device(self.target.device)

    @property
    def dtype(self) -> torch.dtype:
        """The one that the device's users would take."""
        if self.target.backend != "cuda":
            return torch.float32
        return torch.bfloat16 if limits.has_tensor_cores(self.arch) else torch.float16

    def width(self, gibibytes: float) -> int:
        """How many jobs of this size fit at once, each with a context of its own."""
        return max(1, int(self.memory / GIB / (gibibytes + 0.75)))

    def work(self, function: Callable[..., Any], *args: Any, kernel: str | None = None) -> Callable[[], Any]:
        """`function(rig, *args)`, for a worker. No fallback stands in for a kernel there."""
        rig = dataclasses.replace(self, target=dataclasses.replace(self.target, kernel=kernel))
        return functools.partial(_strictly, function, rig, *args)


def _strictly(function: Callable[..., Any], rig: Rig, *args: Any) -> Any:
    torch.manual_seed(0)
    with settings.changed(strict=True), rig.target.active():
        return function(rig, *args)


def survey(target: Target, quick: bool) -> Rig:
    """For a worker, since asking a GPU takes a context on it, and may fail in any way."""
    backend, device = plans.BACKENDS[target.backend], torch.empty(0, device=target.device).device
    # The CPU and a Mac's GPU share their memory with all else.
    memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.memory() // 2
    name = f"{target.backend}, emulated on " * target.emulated + timing.device_name(device)
    with settings.changed(strict=True), target.active():
        families: dict[str, str] = {f.name: f.kind for f in backend.families() if f.kind != "composed"}
        return Rig(target, quick, name, machine.versions(), backend.arch(device), memory, families)
