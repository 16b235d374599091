"""The CUDA back end. Triton loads with its families, at first use."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from convops.core import settings
from convops.core.family import Backend, Clock, Family


@cache
def _families() -> tuple[Family, ...]:
    if importlib.util.find_spec("triton") is None:
        from convops.cuda import vendor

        warnings.warn("convops is using cuDNN for everything: Triton is not installed", RuntimeWarning, 1)
        return (vendor.FAMILY,)
    from convops.cuda.families import FAMILIES

    return FAMILIES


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


BACKEND = Backend("cuda", _families, _tf32, _measures, _clock)
