"""The peers' kernels ignore autocast: they give the input's dtype, and never round a weight."""

from __future__ import annotations

import contextlib

import torch


def as_given(input: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()
