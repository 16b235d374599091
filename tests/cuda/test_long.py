"""The long convolution as matrix products."""

import random

import pytest
import torch

import convops
from convops.testing import compile_for, fuzz
from convops.testing.target import families_of
from convops.tools.inspection import amdgcn, sass
from tests.targets import TARGETS, Target

NATIVE = [target for target in TARGETS if (target.backend, target.kernel) == ("cuda", "native")]


@pytest.fixture(params=NATIVE, ids=str)
def target(request):
    with request.param.active(), convops.use_kernel("long"):
        yield request.param


@pytest.mark.parametrize(
    ("shape", "weight", "circular"),
    [((2, 4, 75), (2, 300), False), pytest.param((1, 2, 2048), (2, 90), True, marks=pytest.mark.slow)],
)
def test_values_and_every_gradient(target, shape, weight, circular):
    x, pre, post = (target.randn(*shape, dtype=torch.float16) for _ in range(3))
    gates = {"pre_gate": pre.mT.contiguous().mT, "post_gate": post, "skip": target.randn(shape[1])}
    target.check(convops.fft_conv1d, x, target.randn(*weight), circular=circular, **gates)


def test_a_filter_that_rejects_most_of_its_input_keeps_the_bound(target):
    """Single 16-bit operands would round the offset, and miss it many times over."""
    x, w = (
        20 + target.randn(1, 2, 256, dtype=torch.float16),
        torch.tensor([[1.0, -1.0]], device=target.device),
    )
    target.check(convops.fft_conv1d, x, w, circular=True)


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_bfloat16_keeps_its_range(target, scale):
    x, w = (scale * target.randn(*shape, dtype=torch.bfloat16) for shape in ((1, 2, 40), (2, 40)))
    target.check(convops.fft_conv1d, x, w)


@pytest.mark.slow
def test_random_calls(target):
    def is_ours(*call):
        return families_of(*call) == {"long"}

    assert (
        sum(fuzz.check(random.Random(seed), target, [fuzz.long_filter], is_ours) for seed in range(12)) >= 4
    )


@pytest.mark.parametrize(
    ("length", "dtype", "circular"),
    [(2049, torch.float16, False), (64, torch.float32, False), (300, torch.float16, True)],
)
def test_the_rest_goes_to_torch_fft(length, dtype, circular):
    args = torch.empty(1, 2, length, dtype=dtype), torch.empty(2, 9)
    with Target("cuda", emulated=True).active():
        assert families_of(convops.fft_conv1d, args, {"circular": circular}) == {"aten"}


def spills(gpu, length):
    """By kernel, the bytes that a gated training step spills."""
    shapes = [(4, 64, length)] * 3 + [(64, length), (64,)]
    x, pre, post, w, skip = (
        torch.empty(s, dtype=torch.bfloat16, device="meta", requires_grad=True) for s in shapes
    )
    with compile_for(gpu) as launches, convops.use_kernel("long"):
        convops.fft_conv1d(x, w, pre_gate=pre, post_gate=post, skip=skip).backward(torch.empty_like(x))
    code = (sass if gpu.startswith("sm_") else amdgcn).Code
    return {launch.kernel.name: code(launch.kernel).spilled for launch in launches}


@pytest.mark.parametrize(("gpu", "length"), [("sm_80", 1024), ("sm_90", 2048)])
@pytest.mark.slow
def test_the_largest_tile_does_not_spill(gpu, length):
    spilled = spills(gpu, length)
    assert "differentiate_rows" in spilled
    assert not any(spilled.values()), spilled
