"""Convolutions for PyTorch, each registered once, with CUDA, MPS, CPU and Meta implementations."""

import importlib
from typing import Any

from convops import compat, export, nn, registry  # noqa: F401
from convops.conversion import convert, revert
from convops.diagnostics import explain, use_kernel
from convops.functional import (
    causal_conv1d,
    causal_conv1d_update,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    fft_conv1d,
    stream_conv,
    stream_conv_transpose,
)
from convops.streaming import stream

__version__ = "0.1.0"

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "explain",
    "fft_conv1d",
    "nn",
    "revert",
    "stream",
    "stream_conv",
    "stream_conv_transpose",
    "use_kernel",
]


def __getattr__(name: str) -> Any:
    if name == "testing":  # loaded on demand, to keep the import short
        return importlib.import_module(f"convops.{name}")
    raise AttributeError(f"module 'convops' has no attribute {name!r}")
