"""The devices, real and emulated, over which the shared suite runs."""

import importlib.util

import torch

from convops.testing.target import Target, tf32

__all__ = ["CPU", "EMULATED_CUDA", "EMULATED_MPS", "TARGETS", "Target", "tf32"]

CPU = Target("cpu")
# Forcing our own kernels means that a broken one cannot fall through to ATen.
EMULATED_CUDA = Target("cuda", "native", emulated=True)
EMULATED_MPS = Target("mps", "native", emulated=True)

TARGETS = [CPU, Target("cpu", "aten"), EMULATED_MPS]
if importlib.util.find_spec("triton"):
    TARGETS.append(EMULATED_CUDA)
if torch.cuda.is_available():
    TARGETS += [Target("cuda"), Target("cuda", "native")]
if torch.backends.mps.is_available():
    TARGETS += [Target("mps"), Target("mps", "native")]
