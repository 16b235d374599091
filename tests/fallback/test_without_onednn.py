"""The ATen route of a torch without oneDNN, as on a Mac."""

import pytest
import torch

import convops
from convops.testing import reference
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS


@pytest.fixture(autouse=True)
def _without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with convops.use_kernel("aten"):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "batch, taps, groups", [(16, (3, 3), 1), (33, (5, 5), 2), (16, (1, 1), 1), (17, (3,), 1), (16, (3, 3), 4)]
)
def test_a_nan_stays_in_its_windows_in_a_large_batch(batch, taps, groups, layout, dtype):
    x = LAYOUTS[layout](torch.randn(batch, 4, *[12] * len(taps), dtype=dtype))
    args = x, torch.randn(4, 4 // groups, *taps, dtype=dtype), torch.randn(4, dtype=dtype)
    op, options = getattr(convops, f"conv{len(taps)}d"), {"padding": "same", "groups": groups}
    assert_matches_reference(op, args, options)
    x[(-1, 1, *[5] * len(taps))] = torch.nan
    assert torch.equal(op(*args, **options).isnan(), reference(op, *args, **options).isnan())


def test_a_nan_stays_in_its_windows_in_the_gradient_of_a_transposed_layer():
    x, grad = torch.randn(16, 4, 10, 10, requires_grad=True), torch.randn(16, 4, 12, 12)
    grad[0, 0, 5, 5] = torch.nan
    convops.conv_transpose2d(x, torch.randn(4, 4, 3, 3)).backward(grad)
    assert x.grad.isnan().sum() == 4 * 9


def test_a_huge_value_changes_no_bit_outside_its_windows():
    x, w = torch.randn(16, 4, 40), torch.randn(4, 4, 3)
    before = convops.conv1d(x, w, padding="causal")
    x[..., 21] = 1e30
    assert torch.equal(convops.conv1d(x, w, padding="causal")[..., :21], before[..., :21])


def test_16_bits_are_summed_in_float32():
    x, w = torch.rand(600, 2, 4, 4).bfloat16(), torch.rand(2, 2, 3, 3).bfloat16()
    assert_matches_reference(convops.conv2d, (x, w), arrange_grad=torch.abs)
