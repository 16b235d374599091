"""Compiling a kernel for this processor at its first use, and keeping it in the user's cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from convops.core import activations, builds
from convops.core.family import KernelUnavailable
from convops.cpu import records

SOURCES = Path(__file__).parent
# No fast-math: NaN and the order of sums are part of the contract. Only multiply-adds are fused.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-ffp-contract=fast",
    "-fno-exceptions",
    "-fno-rtti",
    "-fvisibility=hidden",
    "-fPIC",
)
COMPILERS = ("c++", "g++", "clang++")
_ADVICE = "Install g++ or clang++ (on macOS, with `xcode-select --install`), or set CXX to one that works"
TIMEOUT = 120  # seconds; a kernel takes a few

Defines = tuple[tuple[str, int | str], ...]


class InstructionSet(NamedTuple):
    lanes: int  # floats in a vector; vector.h derives the same from the flags
    flags: tuple[str, ...]


NEON = InstructionSet(4, ())
AVX2 = InstructionSet(8, ("-mavx2", "-mfma", "-mf16c"))
AVX512 = InstructionSet(16, (*AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mbmi2"))
AVX512_BF16 = InstructionSet(16, (*AVX512.flags, "-mavx512bf16"))


@functools.cache
def instruction_set() -> InstructionSet | None:
    """The best that torch itself uses, so ATEN_CPU_CAPABILITY holds here too. None if there is no kernel."""
    if sys.platform == "win32":
        return None
    if platform.machine() in ("arm64", "aarch64"):
        return NEON
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return AVX512_BF16 if torch.cpu.get_capabilities().get("avx512_bf16") else AVX512
    return AVX2 if capability == "AVX2" else None


def multiplies_pairs_faster() -> bool:
    """Than floats. Processors that have matrix units for bfloat16 do not."""
    return instruction_set() == AVX512_BF16 and not torch.cpu.get_capabilities().get("amx_bf16")


def splits_vectors() -> bool:
    """Whether each operation on a vector runs as two halves, as AVX-512 does on Zen 4."""
    has = torch.cpu.get_capabilities().get
    return instruction_set() == AVX512_BF16 and bool(has("sse4a")) and not has("avx512_vp2intersect")


def arguments(defines: Defines, instructions: InstructionSet) -> list[str]:
    macros = (*activations.MACROS.items(), ("SHARED_RECORDS", records.SHARED), *defines)
    return [*FLAGS, *instructions.flags, *(f"-D{name}={value}" for name, value in macros)]


@functools.cache
def _sources_digest() -> str:
    return builds.digest(
        b"".join(path.read_bytes() for path in sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")]))
    )


def _cached(folder: Path, name: str) -> ctypes.CDLL | None:
    path = builds.find(folder, name)
    with contextlib.suppress(OSError):
        return None if path is None else ctypes.CDLL(str(path))
    return None


def _compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise KernelUnavailable(f"CXX is not a valid command: {error}") from None
    if chosen:
        return chosen
    for name in COMPILERS:
        if shutil.which(name):
            return [name]
    raise KernelUnavailable(f"no C++ compiler was found. {_ADVICE}")


class WaitNotice:
    """Says what is going on, once, when a process has waited so many seconds for the compiler in all."""

    def __init__(self, seconds: float) -> None:
        self.left, self.has_spoken = seconds, False

    def _speak(self) -> None:
        if not self.has_spoken:
            self.has_spoken = True
            logging.getLogger("convops").warning(
                "convops is compiling its CPU kernels for this processor. They are cached for later runs."
            )

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        timer, began = threading.Timer(max(self.left, 0), self._speak), time.monotonic()
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self.left -= time.monotonic() - began


NOTICE = WaitNotice(3)
# By its command, why a compiler failed before it had read a source. A Mac without the Command Line Tools has
# such a stub for one, which opens a dialog each time that it is run.
unusable: dict[tuple[str, ...], str] = {}


def _compile(source: str, flags: list[str], output: Path) -> None:
    compiler = _compiler()
    if reason := unusable.get(tuple(compiler)):
        raise KernelUnavailable(reason)
    command = [*compiler, *flags, "-shared", str(SOURCES / source), "-o", str(output)]
    try:
        with NOTICE.waiting():
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT, check=False
            )
    except OSError as error:
        raise KernelUnavailable(f"the C++ compiler {compiler[0]} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise KernelUnavailable(f"the C++ compiler {compiler[0]} did not finish in {TIMEOUT} s") from None
    if done.returncode != 0:
        messages = done.stderr.decode(errors="replace")
        lines = messages.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        reason = f"the C++ compiler {compiler[0]} failed: {cause}"
        if str(SOURCES) not in messages:
            reason = unusable[tuple(compiler)] = f"{reason.rstrip('.')}. {_ADVICE}"
        raise KernelUnavailable(reason)


def _build(source: str, flags: list[str], name: str, folder: Path | None) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="convops-", dir=folder) as workshop:
        path = Path(workshop, f"{name}.so")
        _compile(source, flags, path)
        try:
            if folder is not None:
                path = builds.publish(path, folder, name)
            return ctypes.CDLL(str(path))
        except OSError:
            if folder is not None:  # it may be full, or mounted noexec
                raise
            raise KernelUnavailable(
                f"the C++ compiler {_compiler()[0]} made no library that loads; if the temporary folder "
                "forbids running code, set CONVOPS_CACHE_DIR to one that allows it"
            ) from None


def _load(source: str, flags: list[str]) -> ctypes.CDLL:
    identity = (_sources_digest(), flags, os.environ.get("CXX"), sys.platform, platform.machine())
    name = f"{Path(source).stem}-{builds.digest(repr(identity).encode())}"
    refusal = None
    if (folder := builds.folder("cpu")) is not None:
        try:
            return _cached(folder, name) or _build(source, flags, name, folder)
        except OSError as error:
            refusal = f"{folder} cannot hold a kernel ({error.strerror or 'it forbids running code'})"
    try:
        loaded = _build(source, flags, name, None)
    except OSError as error:
        raise KernelUnavailable(
            f"neither the cache nor a temporary folder can hold a kernel: {error.strerror or error}"
        ) from None
    if refusal:  # only now is it known that the fault was the folder's
        builds.pass_over(refusal)
    return loaded


@functools.cache
def library_or_reason(source: str, defines: Defines, instructions: InstructionSet) -> ctypes.CDLL | str:
    """A failure is kept too, or each new shape would wait for the compiler to fail again."""
    try:
        return _load(source, arguments(defines, instructions))
    except KernelUnavailable as error:
        return str(error)


def library(source: str, defines: Defines, instructions: InstructionSet) -> ctypes.CDLL:
    """A source file, compiled with these macros. Raises `KernelUnavailable` with the reason."""
    outcome = library_or_reason(source, defines, instructions)
    if isinstance(outcome, str):
        raise KernelUnavailable(outcome)
    return outcome
