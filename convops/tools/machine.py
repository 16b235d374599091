"""What this machine has."""

from __future__ import annotations

import importlib.util
import platform

import torch

import convops


def devices() -> list[str]:
    """The device types present, the best first."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    return [name for name, available in present.items() if available]


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def versions() -> str:
    parts = [f"convops {convops.__version__}", f"torch {torch.__version__}"]
    if has_triton():
        parts.append(f"Triton {importlib.import_module('triton').__version__}")
    parts += [f"Python {platform.python_version()}", platform.platform()]
    if torch.cuda.is_available():
        parts.append(f"cuDNN {torch.backends.cudnn.version()}")
        parts += [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return ", ".join(parts)
