"""Running, or compiling, another device's kernels on this machine's CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from convops.core import settings


@contextlib.contextmanager
def emulate(device: str) -> Iterator[None]:
    """Make CPU tensors take the path of "cuda" or "mps": its selection, launchers and real kernels.

    A kernel that touches memory outside its tensors, or leaves an element of a result unwritten, raises
    AssertionError. ATen on the CPU stands in for the device's vendor library. Keep problems small.
    """
    emulator: settings.Emulator
    if device == "cuda":
        from convops.testing.cuda import Interpreter

        emulator = Interpreter()
    elif device == "mps":
        from convops.testing.mps import StandIn

        emulator = StandIn()
    else:
        raise ValueError(f"emulate: device is {device!r}, but must be 'cuda' or 'mps'")
    with settings.changed(emulator=emulator, strict=True):
        yield


@contextlib.contextmanager
def compile_for(target: str) -> Iterator[list[Any]]:
    """Make CPU and meta tensors take the CUDA path, compiling each kernel for `target` and running none.

    `target` is "sm_75", "sm_90", "gfx942" or the like, and families are chosen as on that card. Yields a list
    that gains one entry per launch, with `.kernel` (Triton's CompiledKernel) and `.grid`. Results hold no
    meaningful values.
    """
    from convops.testing.cuda import Compiler

    compiler = Compiler(target)
    with settings.changed(emulator=compiler, strict=True):
        yield compiler.launches
