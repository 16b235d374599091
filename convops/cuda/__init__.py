"""The CUDA back end. Triton loads with its families, at first use."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from convops.core import settings
from convops.core.family import Backend, Clock, Family


@cache
def _families() -> tuple[Family, ...]:
    try:
        from convops.cuda.families import FAMILIES
    except Exception as error:  # Triton may also be too old, or broken by a second build installed over it
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        if settings.current().strict and not is_absent:
            raise
        reason = "Triton is not installed" if is_absent else f"the Triton kernels do not load: {error!r}"
        warnings.warn(f"convops is using cuDNN for everything: {reason}", RuntimeWarning, 1)
        from convops.cuda import vendor

        return vendor.FAMILIES
    return FAMILIES


@cache
def _arch_of(index: int | None) -> str:
    if not torch.cuda.is_available():  # the tensors are fake
        return ""
    card = torch.cuda.get_device_properties(index)
    # ROCm appends features to the name, as in "gfx90a:sramecc+:xnack-".
    return str(card.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


def _arch(device: torch.device) -> str:
    if device.type == "cuda":
        return _arch_of(device.index)
    emulator = settings.current().emulator
    return "" if emulator is None else emulator.arch


def _tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def _measures() -> bool:
    # Timings vary from run to run, and so would the winner and with it the last bits.
    cudnn = torch.backends.cudnn
    return cudnn.benchmark and not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())


def _time_with_events(work: Callable[[], Any], device: torch.device) -> float:
    repeats = 3  # back to back, so that the host's time overlaps the device's
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        start.record()
        for _ in range(repeats):
            work()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _clock() -> Clock | None:
    if settings.current().emulator is not None or torch.cuda.is_current_stream_capturing():
        return None
    return _time_with_events


BACKEND = Backend("cuda", _families, _tf32, _measures, _clock, _arch, bound_by_memory=True)
