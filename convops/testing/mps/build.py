"""Type-checking a shader with clang, and compiling it for this CPU into a cache on disk."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from convops.core import builds
from convops.testing.mps import translate

_HERE = Path(__file__).parent
_PRELUDE = ("-nostdinc", "-include", str(_HERE / "metal_stdlib.h"))
_CLANGS = ("clang++", "clang", *(f"clang++-{version}" for version in range(30, 13, -1)))
# Metal 3.1 is C++14 without variable-length arrays. A long that narrows unasked is a lost offset.
_TYPE_CHECK = (
    *("-x", "c++", "-std=c++14", "-fsyntax-only", "-DTYPE_CHECK"),
    *(f"-Werror={name}" for name in ("c++17-extensions", "c++20-extensions", "vla", "shorten-64-to-32")),
    *(f"-Werror={name}" for name in ("uninitialized", "return-type")),
)
_NATIVE = (
    "-x",
    "c++",
    "-std=c++17",
    "-w",
    "-fno-exceptions",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-c",
)
_SANITIZERS = "-fsanitize=signed-integer-overflow,integer-divide-by-zero,bounds"


def _run(*command: str | Path, source: str = "") -> None:
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if done.returncode:
        raise SyntaxError(done.stderr[:4000])


@functools.cache
def type_checker() -> str | None:
    return next(filter(None, map(shutil.which, _CLANGS)), None)


@functools.cache
def _compiler() -> str:
    for compiler in filter(None, map(shutil.which, ("g++", "c++", *_CLANGS))):
        return compiler
    raise RuntimeError("emulate('mps') needs a C++ compiler, but neither g++ nor clang++ is on the PATH")


@functools.cache
def _cache() -> Path:
    """The user's cache or, failing that, a temporary folder."""
    if (folder := builds.folder("metal")) is not None and os.access(folder, os.W_OK):
        return folder
    folder = Path(tempfile.mkdtemp(prefix="convops-metal-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _cached(suffix: str, key: str, make: Callable[[Path], None]) -> Path:
    """The file that `make` writes for this key. It appears whole or not at all, and is remade if damaged."""
    own = [path.read_bytes() for path in sorted(_HERE.glob("*.*"))]
    name = builds.digest(repr((key, own, _compiler(), platform.system(), platform.machine())).encode())
    if (path := builds.find(_cache(), name)) is not None:
        return path
    with tempfile.TemporaryDirectory(dir=_cache()) as workshop:
        make(made := Path(workshop) / f"made{suffix}")
        return builds.publish(made, _cache(), name)


def _compile_runtime(target: Path) -> None:
    _run(_compiler(), *_NATIVE, "-O2", _HERE / "runtime.cpp", "-o", target)


def load(source: str) -> ctypes.PyDLL:
    """The shader with its own copy of the runtime. Calls hold the GIL, because that has global state."""
    clang = type_checker()
    if clang is None:
        warnings.warn("no clang was found, so the Metal type check was left out", stacklevel=1)

    def make(target: Path) -> None:
        if clang is not None:
            _run(clang, *_TYPE_CHECK, *_PRELUDE, "-", source=translate.for_type_check(source))
        shader, code = target.with_suffix(".o"), translate.for_running(source)
        _run(_compiler(), *_NATIVE, *_PRELUDE, _SANITIZERS, "-O0", "-", "-o", shader, source=code)
        # Linked apart, so that the sanitizers call the runtime's handlers and not a library's.
        runtime = _cached(".o", "runtime", _compile_runtime)
        _run(_compiler(), "-shared", "-nodefaultlibs", shader, runtime, "-lm", "-lc", "-o", target)

    return ctypes.PyDLL(str(_cached(".so", f"{clang} {source}", make)))
