"""The private Triton APIs that compile for an absent GPU. None touches Triton's driver or loaded kernels."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from convops.cuda import triton_private
from convops.cuda.triton_private import _BUFFER_BYTES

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
def backend_of(arch: int | str) -> Any:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    if isinstance(arch, int):
        return make_backend(GPUTarget("cuda", arch, 32))
    return make_backend(GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32))


@functools.cache
def _binder(kernel: Any, arch: int | str) -> Any:
    from triton.runtime.jit import create_function_from_signature

    return create_function_from_signature(kernel.signature, kernel.params, backend_of(arch))


def _explains_unknown_versions(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (AttributeError, ImportError, TypeError) as error:
            if triton_private.KNOWN_VERSION:
                raise
            raise RuntimeError(
                f"compiling without a GPU needs Triton 3.6 to 3.9, but this is {triton.__version__}"
            ) from error

    return explained


def _unaligned(kind: Any, note: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_unaligned, kind, note))
    return note if kind == "constexpr" else None


def _flatten(kind: Any, value: Any) -> list[Any]:
    if isinstance(kind, tuple):
        return [leaf for pair in zip(kind, value, strict=True) for leaf in _flatten(*pair)]
    if kind.startswith("tensordesc"):  # as it is passed to a card without TMA
        sizes = [*value.shape, *value.strides]
        rounding = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
        return [value.base, *sizes, value.padding == "nan", *rounding, *sizes]
    if kind == "constexpr":
        return []
    return [value.base if isinstance(value, triton.TensorWrapper) else value]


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
        return [leaf for _, leaf in self.named_values(values)]

    def named_values(self, values: Sequence[Any]) -> list[tuple[str, Any]]:
        parameters = zip(self._bound, self._specialization, values, strict=True)
        return [(name, leaf) for name, (kind, _), value in parameters for leaf in _flatten(kind, value)]

    @_explains_unknown_versions
    def source(self, options: Mapping[str, Any]) -> tuple[Any, Any]:
        """What the compiler takes. It raises for an option that a launch would refuse."""
        if self.kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as Source
        else:
            from triton.compiler import ASTSource as Source

        parsed, *source = self.kernel._pack_args(
            backend_of(self.arch), dict(options), self._bound, self._specialization, options
        )
        return Source(self.kernel, *source), parsed

    @_explains_unknown_versions
    def compile(self, options: Mapping[str, Any]) -> Any:
        source, parsed = self.source(options)
        return triton.compile(source, target=backend_of(self.arch).target, options=parsed.__dict__)

    @_explains_unknown_versions
    def ttir(self) -> str:
        """The kernel's typed, inlined IR: the compiler's first stage, which takes a fraction of its time."""
        from triton.runtime.cache import get_cache_manager

        source, options = self.source({"sanitize_overflow": False, "debug": True, "enable_fp_fusion": True})
        file, precision = self.kernel.fn.__code__.co_filename, triton.knobs.language.fp32_default
        key = f"convops {triton.__version__} {file} {precision} {source.hash()} {self._key[1:]}"
        cache, name = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()), "inlined.ttir"
        if cache.get_file(name) is None:
            with _front_end:
                cache.put(self._inlined(source, options), name, binary=False)
        return Path(cache.get_file(name)).read_text()

    def _inlined(self, source: Any, options: Any) -> str:
        from triton._C.libtriton import ir, passes

        backend = backend_of(self.arch)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        module = source.make_ir(backend.target, options, functions, backend.get_module_map(), context)
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # later front ends lower block pointers
            passes.ttir.add_rewrite_tensor_pointer(manager)
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
        passes.common.add_cse(manager)
        passes.common.add_symbol_dce(manager)
        manager.run(module, "emulate")
        return str(module.str())
