"""Every use of a Triton API that is private, or that is not promised to stay as it is."""

from __future__ import annotations

import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

# The releases whose launcher this file was read against. Others launch through `kernel[grid](...)`.
KNOWN_VERSION = (3, 6) <= tuple(int(part) for part in triton.__version__.split(".")[:2]) <= (3, 9)

_ON_ROCM = torch.version.hip is not None
_BUFFER_BYTES = 2**31 - 1  # up to this size, AMD kernels address a storage with 32-bit offsets


def pointer_traits(tensors: Sequence[Tensor | None]) -> list[Any]:
    """All that Triton specialises a kernel on, of its pointers."""
    traits: list[Any] = [None if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors]
    if _ON_ROCM:
        traits += [t.untyped_storage().nbytes() <= _BUFFER_BYTES for t in tensors if t is not None]
    return traits


def direct_runner(compiled: Any, grid: Sequence[int], scalars: tuple[Any, ...]) -> Callable[..., None]:
    """Launches a loaded kernel on the current stream, without Triton's binding and hashing of arguments."""
    run = compiled[grid]

    def runner(tensors: Sequence[Tensor | None]) -> None:
        # Given a tensor instead of its address, the launcher would ask the driver about each pointer.
        run(*[None if tensor is None else tensor.data_ptr() for tensor in tensors], *scalars)

    return runner


@functools.lru_cache(64)
def disassemble(cubin: bytes, part: str) -> str:
    """An NVIDIA binary's "res-usage", or its "sass", which is slow, from the tools that Triton ships."""
    tools = triton.knobs.nvidia
    environment = {**os.environ, "NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tools.cuobjdump.path, f"-{part}", file.name]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
