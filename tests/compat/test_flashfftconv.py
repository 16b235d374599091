import pytest
import torch

import convops
from convops.compat.flashfftconv import FlashDepthWiseConv1d, FlashFFTConv
from convops.testing import reference
from convops.testing.compare import assert_near, bound


@pytest.mark.parametrize("is_bhl", [True, False])
@pytest.mark.parametrize(("channels", "width", "padding"), [(6, 3, 2), (6, 4, 0), (1, 5, 1), (4, 1, 3)])
@pytest.mark.parametrize(
    ("input_dtype", "weight_dtype"),
    [(torch.float32, torch.float16), (torch.bfloat16, torch.float32), (torch.float16, torch.float16)],
)
def test_depthwise_values_and_gradients(is_bhl, channels, width, padding, input_dtype, weight_dtype):
    conv = torch.nn.Conv1d(channels, channels, width, groups=channels, dtype=weight_dtype)
    layer = FlashDepthWiseConv1d(channels, width, padding, conv.weight, conv.bias, is_bhl)
    as_bhl = (lambda t: t) if is_bhl else (lambda t: t.mT)
    x = as_bhl(torch.randn(2, channels, 11, dtype=input_dtype)).contiguous().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    assert out.dtype == input_dtype and out.is_contiguous()
    expected = reference(convops.conv1d, as_bhl(x), conv.weight, conv.bias, padding=padding, groups=channels)
    assert_near(as_bhl(out), expected)
    grad = torch.randn_like(out)
    dx, dweights, dbias = torch.autograd.grad(out, (x, layer.weights, layer.bias), grad)
    known = torch.autograd.grad(expected, (x, conv.weight, conv.bias), as_bhl(grad))
    for got, wanted in zip((dx, as_bhl(dweights)[:, None], dbias), known, strict=True):
        assert_near(got, wanted, max(bound(input_dtype, True), bound(weight_dtype, True)))


@pytest.mark.parametrize(("is_bhl", "shape"), [(True, (6, 3)), (False, (3, 6))])
def test_depthwise_checkpoints_load(is_bhl, shape):
    conv = torch.nn.Conv1d(6, 6, 3, groups=6)
    layer = FlashDepthWiseConv1d(6, 3, padding=1, weights=conv.weight, bias=conv.bias, is_bhl=is_bhl)
    assert (layer.weights.data_ptr() == conv.weight.data_ptr()) == is_bhl
    checkpoint = {"weights": torch.randn(shape), "bias": torch.randn(6)}
    layer.load_state_dict(checkpoint)
    torch.testing.assert_close(dict(layer.state_dict()), checkpoint)


def circular(u, k, size):
    lags = (torch.arange(u.shape[-1])[:, None] - torch.arange(u.shape[-1])) % size
    taps = torch.nn.functional.pad(k, (0, size - k.shape[-1]))
    return torch.einsum("hts,bhs->bht", taps[:, lags].double(), u.double())


@pytest.mark.parametrize(("length", "taps"), [(8, 8), (16, 16), (12, 12), (4, 10), (8, 16), (7, 3)])
@pytest.mark.parametrize("gated", [False, True])
def test_the_fft_convolution_is_circular_in_its_own_size(length, taps, gated):
    u, pre, post = (torch.randn(2, 3, length, requires_grad=True) for _ in range(3))
    k = torch.randn(3, taps, requires_grad=True)
    tensors = (u, k, pre, post) if gated else (u, k)
    out = FlashFFTConv(16)(*tensors)
    expected = post * circular(pre * u, k, 16) if gated else circular(u, k, 16)
    assert_near(out, expected)
    assert out.is_contiguous()
    grad = torch.randn_like(out)
    for pair in zip(*(torch.autograd.grad(y, tensors, grad) for y in (out, expected)), strict=True):
        assert_near(*pair)


def test_the_fft_convolution_keeps_a_16_bit_input_dtype():
    u, k = torch.randn(2, 3, 8).bfloat16(), torch.randn(3, 8)
    out = FlashFFTConv(16, dtype=torch.bfloat16)(u, k)
    assert out.dtype == torch.bfloat16
    assert_near(out, circular(u, k, 16))


def test_fft_tables_in_a_checkpoint_are_ignored_and_nothing_else_is():
    model = torch.nn.ModuleDict({"conv": FlashFFTConv(512)})
    tables = ["f_sqrt_N_ifft", "f_16_fft_real", "twiddle_factors_fft_16_1K", "twid"]
    checkpoint = {f"conv.{name}": torch.zeros(2) for name in [*tables, "weight"]}
    assert model.load_state_dict(checkpoint, strict=False).unexpected_keys == ["conv.weight"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"weights has shape \(3, 6\)"):
        FlashDepthWiseConv1d(6, 3, 1, torch.randn(3, 6), None)
    with pytest.raises(RuntimeError, match="length of 9, more than seqlen=8"):
        FlashFFTConv(8)(torch.randn(1, 2, 9), torch.randn(2, 3))


@pytest.mark.parametrize("seqlen", [8, 16])
def test_hyenas_filter_has_a_leading_dimension(seqlen):
    conv, u, k = FlashFFTConv(seqlen), torch.randn(2, 3, 8), torch.randn(1, 3, 8, requires_grad=True)
    output, expected = conv(u, k), conv(u, k[0])
    assert torch.equal(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), k) for y in (output, expected)))
