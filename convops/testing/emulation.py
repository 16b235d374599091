"""Running, or compiling, another device's kernels on this machine's CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from convops.core import settings


@contextlib.contextmanager
def emulate(device: str) -> Iterator[None]:
    """Make CPU tensors take the path of "cuda" or "mps": its selection, launchers and real kernels.

    Under "cuda" that holds for any Triton kernel, and for any custom op whose CUDA kernel is in Python.
    A stray access or a race raises AssertionError, as does a result that one of our ops leaves unwritten.
    ATen on the CPU stands in for the device's vendor library. Keep problems small.
    """
    if device == "cuda":
        from convops.testing.cuda import Interpreter, standing_in

        context = standing_in(Interpreter())
    elif device == "mps":
        from convops.testing.mps import StandIn

        context = settings.changed(emulator=StandIn(), strict=True)
    else:
        raise ValueError(f"emulate: device is {device!r}, but must be 'cuda' or 'mps'")
    with context:
        yield


@contextlib.contextmanager
def compile_for(target: str) -> Iterator[list[Any]]:
    """Make CPU and meta tensors take the CUDA path, compiling each Triton kernel for `target`, running none.

    `target` is "sm_75", "sm_90", "gfx942" or the like, and families are chosen as on that card. Yields a list
    that gains one entry per launch, with `.kernel` (Triton's CompiledKernel) and `.grid`. Results hold no
    meaningful values.
    """
    from convops.testing.cuda import Compiler, standing_in

    compiler = Compiler(target)
    with standing_in(compiler):
        yield compiler.launches
