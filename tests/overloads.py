"""Every registered overload."""

import torch

from convops.core.schemas import SCHEMAS


def overload(name):
    packet, _, which = name.partition(".")
    return getattr(getattr(torch.ops.convops, packet), which or "default")


OPS = [overload(name) for name in sorted(SCHEMAS)]
DIFFERENTIABLE = [op for op in OPS if "update" not in str(op)]
