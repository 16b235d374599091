"""The private torch APIs that send a custom op's CPU tensors to its CUDA kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from convops.core.torch_private import FakeTensor, Keys, tree_leaves

_Key = torch._C.DispatchKey
_NOT_CUSTOM = ("aten", "prims", "convops", "_native")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


@functools.lru_cache(1)
def _with_python_kernels(registered: frozenset[str]) -> list[str]:
    """The custom ops whose kernel for CUDA, their own or one for all devices, is in Python."""
    names = []
    for entry in registered:
        namespace, name, key = entry.split("/")
        if key in ("CUDA", "CompositeExplicitAutograd") and namespace not in _NOT_CUSTOM:
            name = f"{namespace}::{name}"
            if torch._C._dispatch_has_kernel(name) and (key == "CUDA" or not _has_kernel(name, "CUDA")):
                names.append(name)
    return names


def _choose(name: str, devices: Callable[[], list[str]], keys: Keys, /, *args: Any, **kwargs: Any) -> Any:
    namespace, _, name = name.partition("::")
    packet, _, overload = name.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    keys = keys.remove(_Key.BackendSelect)
    is_fake = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
    if keys.highestPriorityTypeId().name in devices() and not is_fake:
        keys = Keys(_Key.CUDA)
    return op.redispatch(keys, *args, **kwargs)


@contextlib.contextmanager
def cuda_kernels_take(devices: Callable[[], list[str]]) -> Iterator[None]:
    """Custom ops whose CUDA kernel is in Python run it for tensors on `devices()`: "CPU", "Meta" or none.

    That includes ops which are defined inside. A kernel in C++ would hand the host's addresses to a GPU.
    """
    register = torch.library.Library.impl
    libraries: dict[str, Any] = {}

    def divert() -> None:
        for name in _with_python_kernels(frozenset(torch.library._impls)):
            if not _has_kernel(name, "BackendSelect"):  # the last stop before a device's kernel
                if (namespace := name.partition("::")[0]) not in libraries:
                    libraries[namespace] = torch._C._dispatch_library("IMPL", namespace, "", __file__, 0)
                libraries[namespace].impl(
                    name, "BackendSelect", functools.partial(_choose, name, devices), True
                )

    def register_and_divert(library: Any, *args: Any, **kwargs: Any) -> None:
        register(library, *args, **kwargs)
        if library.ns not in _NOT_CUSTOM:
            divert()

    try:
        divert()
        with mock.patch.object(torch.library.Library, "impl", register_and_divert):
            yield
    finally:
        for library in libraries.values():
            library.reset()
