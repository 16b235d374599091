"""The devices, real and emulated, over which the shared suite runs."""

import contextlib
import dataclasses
import importlib.util

import torch

import convops
from convops.testing import emulate
from convops.testing.compare import assert_matches_reference


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    kernel: str | None = None
    emulated: bool = False

    def __str__(self):
        return "-".join(filter(None, ["emulated" * self.emulated, self.backend, self.kernel]))

    @property
    def device(self):
        return "cpu" if self.emulated else self.backend

    @contextlib.contextmanager
    def active(self):
        with contextlib.ExitStack() as stack:
            if self.emulated:
                stack.enter_context(emulate(self.backend))
            if self.kernel:
                stack.enter_context(convops.use_kernel(self.kernel))
            if self.backend == "cuda":
                stack.enter_context(tf32(False))
            yield

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)

    def check(self, op, *args, **kwargs):
        """Values and all gradients, against the float64 reference."""
        assert_matches_reference(op, args, kwargs)


@contextlib.contextmanager
def tf32(allowed):
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = before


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
