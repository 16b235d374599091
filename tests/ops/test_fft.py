import pytest
import torch

from convops import causal_conv1d, fft_conv1d
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize(("length", "taps"), [(1, 1), (16, 16), (17, 17), (61, 5), (97, 64)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_any_length_with_gates(dtype, length, taps, circular):
    x, pre, post = (
        LAYOUTS[name](torch.randn(2, 3, length, dtype=dtype))
        for name in ("channels_last", "sliced", "contiguous")
    )
    kwargs = {"circular": circular, "pre_gate": pre, "post_gate": post}
    assert_matches_reference(
        fft_conv1d, (x, torch.randn(3, taps, dtype=torch.promote_types(dtype, torch.float32))), kwargs
    )


def test_it_is_the_causal_convolution_with_the_filter_reversed():
    x, w = torch.randn(2, 3, 40), torch.randn(3, 9)
    assert_near(fft_conv1d(x, w), causal_conv1d(x, w.flip(1)))


def test_autocast_costs_no_digits():
    x, w = torch.randn(2, 3, 40), torch.randn(3, 40)
    with torch.autocast("cpu", torch.bfloat16):
        inside = fft_conv1d(x, w)
    assert torch.equal(inside, fft_conv1d(x, w))


@pytest.mark.parametrize(
    ("length", "taps", "circular"), [(16, 16, True), (16, 4, True), (1, 1, False), (9, 4, False)]
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_gradients_are_dense(layout, length, taps, circular):
    x, w = LAYOUTS[layout if length > 1 else "contiguous"](torch.randn(2, 3, length)), torch.randn(3, taps)
    _, grads = assert_matches_reference(fft_conv1d, (x, w), {"circular": circular})
    assert [grad.stride() for grad in grads] == [x.stride(), w.stride()]
