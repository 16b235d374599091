"""What becomes of a kernel that Triton cannot build on this machine."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Hashable, Iterator

import torch
import triton

from convops.core.family import KernelUnavailable

_DRIVER = "Triton's driver"

# Triton keeps no failure, so each new shape would wait for a compiler to fail again.
_failures: dict[Hashable, tuple[str, str]] = {}


def _is_lack_of_memory(error: Exception) -> bool:
    """Triton's loader reports the card's as a plain RuntimeError."""
    is_hosts = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return is_hosts or isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


@contextlib.contextmanager
def _kept(key: Hashable, subject: str, complaint: str) -> Iterator[None]:
    if key in _failures:
        raise KernelUnavailable(*_failures[key])
    try:
        yield
    except triton.OutOfResources:  # fewer pipeline stages may fit
        raise
    except Exception as error:  # the front end, LLVM, ptxas, the C compiler and the loader each have one
        if _is_lack_of_memory(error):  # which may pass
            raise
        cause: BaseException = error
        while isinstance(cause, triton.CompilationError) and cause.__cause__:  # one for each inlined call
            cause = cause.__cause__
        _failures[key] = f"{complaint}: {type(cause).__name__}: {str(cause).strip()}", subject
        raise KernelUnavailable(*_failures[key]) from error


@contextlib.contextmanager
def build(name: str, variant: Hashable) -> Iterator[None]:
    """Around compiling and loading a variant of a kernel, but not its launch, whose errors may pass."""
    with _kept(_DRIVER, _DRIVER, f"{_DRIVER}, which needs a C compiler and Python's headers, did not start"):
        triton.runtime.driver.active.get_current_target()
    with _kept(variant, name, f"Triton cannot build {name}"):
        yield
