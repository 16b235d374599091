"""Makes anyone's Triton kernels, and the code that launches them, meet the emulated card.

The patches are the process's, and last while any thread emulates. Other threads pass through them.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton

from convops.core import settings
from convops.testing.compare import tensors_in
from convops.testing.cuda import autotuning, torch_private, triton_private
from convops.testing.cuda.card import Card

_MULTIPROCESSORS = 4  # few, so that a persistent kernel loops on a small problem


def _card() -> Card | None:
    return emulator if isinstance(emulator := settings.current().emulator, Card) else None


def _either(original: Callable[..., Any], emulated: Callable[..., Any]) -> Callable[..., Any]:
    """`emulated` gets the card and the original before the arguments. Tensors on a real GPU stay there."""

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if (card := _card()) is None:
            return original(*args, **kwargs)
        if any(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
            with settings.changed(emulator=None):
                return original(*args, **kwargs)
        return emulated(card, original, *args, **kwargs)

    return either


def _launch(card: Card, _: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = kernel.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
    bound.apply_defaults()
    if not warmup:
        grid = (*map(int, grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
        card.check_grid(kernel.__name__, grid, kwargs.get("num_warps", 4))
    return card.launch_any(kernel, list(bound.arguments.values()), None if warmup else grid, kwargs)


class _Driver:
    """What launchers and `tl.target_info` ask of Triton's driver. A real one answers the rest."""

    def __init__(self, card: Card, real: Callable[[Any], Any], config: Any) -> None:
        self._real, target = functools.partial(real, config), card.target
        self.get_current_target = lambda: triton_private.backend_of(target.arch).target
        if not torch.cuda.is_available():
            properties = {"multiprocessor_count": _MULTIPROCESSORS, "max_shared_mem": target.shared}
            properties |= {"max_num_regs": 2**16, "warpSize": target.lanes}
            self.utils = SimpleNamespace(get_device_properties=lambda device: properties)
            self.get_current_device, self.get_active_torch_device = lambda: 0, lambda: torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


def _properties(card: Card, _: Any, device: Any = None) -> Any:
    target = card.target
    major, minor = (
        divmod(int(target.arch), 10) if target.nvidia else (int(card.arch[3:-2]), int(card.arch[-2]))
    )
    return SimpleNamespace(
        name=f"emulated {card.arch}",
        major=major,
        minor=minor,
        multi_processor_count=_MULTIPROCESSORS,
        max_threads_per_multi_processor=target.threads,
        shared_memory_per_block=min(target.shared, 48 * 1024),
        shared_memory_per_block_optin=target.shared,
        warp_size=target.lanes,
    )


def _devices() -> list[str]:
    return [] if (card := _card()) is None else ["CPU"] if card.computes else ["CPU", "Meta"]


def _patch(stack: contextlib.ExitStack) -> None:
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (triton.JITFunction, "run", _launch),
        (triton.runtime.Autotuner, "run", autotuning.run),
    ]
    if not torch.cuda.is_available():
        patches += [
            (torch.cuda, "get_device_properties", _properties),
            (torch.cuda, "current_device", lambda card, _: 0),
            (torch.cuda.device, "__init__", lambda card, original, context, device: original(context, -1)),
        ]
    for owner, name, emulated in patches:
        stack.enter_context(mock.patch.object(owner, name, _either(getattr(owner, name), emulated)))
    config: Any = type(triton.runtime.driver)
    stack.enter_context(mock.patch.object(config, "active", property(_either(config.active.fget, _Driver))))
    stack.enter_context(torch_private.cuda_kernels_take(_devices))


_lock, _patches, _users = threading.Lock(), contextlib.ExitStack(), 0


@contextlib.contextmanager
def standing_in(card: Card) -> Iterator[None]:
    global _users
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so kernels would run unchecked in Triton's interpreter")
    try:
        with _lock:
            _users += 1
            if _users == 1:
                _patch(_patches)
        with settings.changed(emulator=card, strict=True):
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()
