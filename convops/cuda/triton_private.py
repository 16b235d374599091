"""Every use of a Triton API that is private, or that is not promised to stay as it is."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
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


# What follows compiles for a GPU that is absent. It touches neither Triton's driver nor its loaded kernels.

_front_end = threading.Lock()  # in Triton 3.6 it saves and restores the process's warning filters


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A tensor as Triton's binder sees it. A meta tensor is taken to lie in an aligned storage."""

    dtype: torch.dtype
    misalignment: int = 0
    small: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> Pointer:
        address = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
        return cls(tensor.dtype, int(address) % 16, tensor.untyped_storage().nbytes() <= _BUFFER_BYTES)

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return _BUFFER_BYTES + (not self.small)


@functools.cache
def _backend(arch: int | str) -> Any:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    if isinstance(arch, int):
        return make_backend(GPUTarget("cuda", arch, 32))
    return make_backend(GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32))


@functools.cache
def _binder(kernel: Any, arch: int | str) -> Any:
    from triton.runtime.jit import create_function_from_signature

    return create_function_from_signature(kernel.signature, kernel.params, _backend(arch))


def _explains_unknown_versions(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (AttributeError, ImportError, TypeError) as error:
            if KNOWN_VERSION:
                raise
            raise RuntimeError(
                f"compiling without a GPU needs Triton 3.6 to 3.9, but this is {triton.__version__}"
            ) from error

    return explained


def _unaligned(kind: Any, note: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_unaligned, kind, note))
    return note if kind == "constexpr" else None


class Variant:
    """A kernel specialised on its arguments just as a launch would. Equal variants share their code.

    Without `aligned`, what Triton notes of multiples of 16 is dropped. That changes no value computed.
    """

    @_explains_unknown_versions
    def __init__(self, kernel: Any, values: Sequence[Any], arch: int | str, aligned: bool = True) -> None:
        self.kernel, self.arch = kernel, arch
        values = [Pointer.of(value) if isinstance(value, Tensor) else value for value in values]
        self._bound, self._specialization, _ = _binder(kernel, arch)(*values)
        if not aligned:
            self._specialization = [(kind, _unaligned(kind, note)) for kind, note in self._specialization]
        self._key = (kernel, arch, repr(self._specialization))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self._key == other._key

    def runtime_values(self, values: Sequence[Any]) -> list[Any]:
        """The arguments that reach the compiled code: tuples are flattened, and constants left out."""

        def flatten(kind: Any, value: Any) -> list[Any]:
            if isinstance(kind, tuple):
                return [leaf for pair in zip(kind, value, strict=True) for leaf in flatten(*pair)]
            return [] if kind == "constexpr" else [value]

        return flatten(tuple(kind for kind, _ in self._specialization), values)

    def _source(self, options: Mapping[str, Any]) -> tuple[Any, Any]:
        if self.kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as Source
        else:
            from triton.compiler import ASTSource as Source

        parsed, *source = self.kernel._pack_args(
            _backend(self.arch), dict(options), self._bound, self._specialization, options
        )
        return Source(self.kernel, *source), parsed

    @_explains_unknown_versions
    def compile(self, options: Mapping[str, Any]) -> Any:
        source, parsed = self._source(options)
        return triton.compile(source, target=_backend(self.arch).target, options=parsed.__dict__)

    @_explains_unknown_versions
    def ttir(self) -> str:
        """The kernel's typed, inlined IR: the compiler's first stage, which takes a fraction of its time."""
        from triton.runtime.cache import get_cache_manager

        source, options = self._source({"sanitize_overflow": False, "enable_fp_fusion": True})
        key = f"convops {triton.__version__} {source.hash()} {self._key[1:]}"
        cache, name = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()), "inlined.ttir"
        if cache.get_file(name) is None:
            with _front_end:
                cache.put(self._inlined(source, options), name, binary=False)
        return Path(cache.get_file(name)).read_text()

    def _inlined(self, source: Any, options: Any) -> str:
        from triton._C.libtriton import ir, passes

        backend = _backend(self.arch)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        module = source.make_ir(backend.target, options, functions, backend.get_module_map(), context)
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        passes.common.add_cse(manager)
        passes.common.add_symbol_dce(manager)
        manager.run(module, "emulate")
        return str(module.str())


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
