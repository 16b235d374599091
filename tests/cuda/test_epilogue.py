"""The activations and the split sum that the Triton families share."""

import pytest
import torch

from convops.core import layout
from convops.core.activations import ACTIVATIONS
from convops.testing import emulate
from convops.testing.compare import assert_near

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from convops.cuda.epilogue import activate, activate_backward  # noqa: E402
from convops.cuda.launch import KernelLaunch  # noqa: E402
from convops.cuda.schedule import plan_sum  # noqa: E402

SLOPE = 0.1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def apply(arguments, values, gradients, slope, ACTIVATION: tl.constexpr):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    z = tl.load(arguments + index)
    tl.store(values + index, activate(z, ACTIVATION, slope))
    tl.store(gradients + index, activate_backward(tl.full(z.shape, 1.0, tl.float32), z, ACTIVATION, slope))


def evaluate(name, rows):
    z = rows.to(DEVICE)
    values, gradients = torch.empty_like(z), torch.empty_like(z)
    with emulate("cuda"):
        KernelLaunch(apply, (len(z),), {"slope": SLOPE, "ACTIVATION": name})(z, values, gradients)
    return values.cpu(), gradients.cpu()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_accurate_at_every_scale_and_at_the_kinks(name):
    noise = torch.linspace(-1, 1, 64)
    scales = [noise * scale for scale in (1e-20, 1e-3, 0.2, 1, 8, 3e38)]
    tails = [noise / 4 + centre for centre in (-5, 10)]
    rows = torch.stack([*scales, *tails, torch.tensor([0.0, -3, 3, 6]).repeat(16)])
    formula = ACTIVATIONS[name]
    for z, values, gradients in zip(rows.double(), *evaluate(name, rows), strict=True):
        assert_near(values, formula.apply(z, SLOPE), what=f"the values from {z[0]:g}")
        expected = formula.backward(torch.ones_like(z), z, SLOPE)
        assert_near(gradients, expected, what=f"the gradients from {z[0]:g}")


@pytest.mark.parametrize(
    ("parts", "dtype", "channels_last"),
    [(1, torch.float32, False), (13, torch.float16, True), (70, torch.float32, True)],
)
def test_parts_are_summed_into_either_layout(parts, dtype, channels_last):
    spec = layout.dense((23, 11, 3, 3), dtype, channels_last)
    partials, result = torch.randn(parts, *spec.shape, device=DEVICE), layout.allocate(spec, DEVICE)
    with emulate("cuda"):
        plan_sum(parts, spec)(partials, result, None, None)
    assert_near(result, partials.double().sum(0))
