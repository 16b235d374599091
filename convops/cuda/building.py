"""What becomes of a kernel that Triton cannot build on this machine."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import triton

from convops.core.family import KernelUnavailable

_DRIVER = "Triton's driver"

# Triton keeps no failure, so each new shape would wait for a compiler to fail again.
_failures: dict[Hashable, tuple[str, str]] = {}


@contextlib.contextmanager
def _kept(key: Hashable, subject: str, complaint: str) -> Iterator[None]:
    if key in _failures:
        raise KernelUnavailable(*_failures[key])
    try:
        yield
    except triton.OutOfResources:  # fewer pipeline stages may fit
        raise
    except (
        Exception
    ) as error:  # the front end, LLVM, ptxas, the C compiler and the loader each have their own
        cause: BaseException = error
        while isinstance(cause, triton.CompilationError) and cause.__cause__:  # one for each inlined call
            cause = cause.__cause__
        _failures[key] = f"{complaint}: {type(cause).__name__}: {str(cause).strip()}", subject
        raise KernelUnavailable(*_failures[key]) from error


@contextlib.contextmanager
def first_launch(name: str, variant: Hashable) -> Iterator[None]:
    """Around the launch that builds a variant of a kernel. If that raises, the kernel has not run."""
    with _kept(_DRIVER, _DRIVER, f"{_DRIVER}, which needs a C compiler and Python's headers, did not start"):
        triton.runtime.driver.active.get_current_target()
    with _kept(variant, name, f"Triton cannot build {name}"):
        yield
