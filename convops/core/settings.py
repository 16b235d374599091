"""The process's one switch, and each thread's settings: the forced kernel family, the emulated device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from convops.core import torch_private
from convops.core.family import Launch
from convops.core.problem import Problem

# Every call goes through the dispatcher, and every Triton kernel through Triton's own launcher.
PLAIN = os.environ.get("CONVOPS_PLAIN") == "1"


class Emulator:
    """Makes CPU tensors take another device's path. `convops.testing` has the implementations.

    Plans are cached under `device` and `arch`, and shared by all such emulators, so a plan holds nothing
    that belongs to one of them; a launcher finds the active one in `current().emulator`.
    """

    device: str  # "cuda" or "mps"
    arch: str = ""  # the card that it stands for
    computes: bool = True  # if not, meta tensors take the path too and ATen is not called

    def run(self, launch: Launch, problem: Problem, tensors: tuple[Any, ...]) -> None:
        """Call a native `launch(*tensors)`; the tensors are the problem's operands, then its results."""
        raise NotImplementedError


class Settings(NamedTuple):
    kernel: str | None = None
    emulator: Emulator | None = None
    strict: bool = False  # a kernel that cannot be built is an error, not a warning


DEFAULT = Settings()
_KEY = "convops.core.settings"
_ever_changed = False  # in any thread; most programs never do, and are spared the look-up


def current() -> Settings:
    settings: Settings = torch_private.thread_state(_KEY, DEFAULT) if _ever_changed else DEFAULT
    return settings


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """Change fields for this thread, and for the autograd threads that run a backward it starts."""
    global _ever_changed
    _ever_changed = True
    with torch_private.thread_state_set(_KEY, current()._replace(**changes)):
        yield
