"""torch.fft, a slice of the channels at a time."""

import pytest
import torch

import convops
from convops.fallback import fft
from convops.testing.compare import assert_matches_reference
from convops.tools.bench import cases, timing


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(fft, "_SMALLEST_ON_CPU", 1)
    with convops.use_kernel("aten"):
        yield


@pytest.mark.parametrize("filters", [1, 10, 25, 50])
def test_slices_may_hold_several_filters_or_part_of_one(filters):
    x, pre, post = torch.randn(3, 2, 50, 11)
    kwargs = {"pre_gate": pre, "post_gate": post, "skip": torch.randn(50)}
    assert_matches_reference(convops.fft_conv1d, (x, torch.randn(filters, 13)), kwargs)


def test_a_training_step_needs_a_fifth_of_the_memory():
    cpu = torch.device("cpu")
    case = cases.fft((2, 64, 256), cpu, torch.float32)
    leaves, grad = [t.requires_grad_() for t in case.tensors], torch.randn(2, 64, 256)

    def beyond_results(function):
        peak = timing.peak_bytes(lambda: torch.autograd.grad(function(*leaves), leaves, grad), cpu)
        return peak - sum(t.nbytes for t in (grad, *leaves))

    assert beyond_results(case.contenders[cases.OURS]) < beyond_results(case.contenders[cases.STOCK]) / 5
