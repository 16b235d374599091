"""What this machine has."""

from __future__ import annotations

import importlib.util
import os
import platform
from pathlib import Path

import torch

import convops


def devices() -> list[str]:
    """The device types present, the best first."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    return [name for name, available in present.items() if available]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int:
    """The bytes that the host has, or that a container is given of them. Windows is taken to have 8 GiB."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**33
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # it says "max" if there is no limit
        return total


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def versions() -> str:
    parts = [f"convops {convops.__version__}", f"torch {torch.__version__}"]
    if has_triton():
        parts.append(f"Triton {importlib.import_module('triton').__version__}")
    parts += [f"Python {platform.python_version()}", platform.platform()]
    if torch.cuda.is_available():
        parts.append(f"{'MIOpen' if torch.version.hip else 'cuDNN'} {torch.backends.cudnn.version()}")
        parts += [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return ", ".join(parts)
