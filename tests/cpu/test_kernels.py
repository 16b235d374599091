import contextlib
import math

import pytest
import torch

import convops
from convops.core.activations import ACTIVATIONS
from convops.cpu import build
from convops.ops import shortcut
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from tests.cpu import sweep

pytestmark = pytest.mark.usefixtures("native")
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def with_gradients(op, *tensors, **kwargs):
    leaves = [t.detach().requires_grad_() for t in tensors]
    output = op(*leaves, **kwargs)
    return output, *torch.autograd.grad(output, leaves, output.detach().cos())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_at_every_magnitude(activation):
    magnitudes = torch.cat([torch.logspace(-12, 12, 400), torch.linspace(0.01, 20, 400)])
    z = torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan])])[None, None].requires_grad_()
    output = convops.conv1d(z, torch.ones(1, 1, 1), activation=activation)
    wide = z.detach().double().requires_grad_()
    expected = ACTIVATIONS[activation].apply(wide, 0.01)
    # The second bound is for the tails, where the float64 formulas cancel.
    torch.testing.assert_close(output.double(), expected, rtol=1e-5, atol=1e-13, equal_nan=True)
    grad, expected_grad = (
        torch.autograd.grad(y.sum(), x)[0][..., :-1] for y, x in ((output, z), (expected, wide))
    )
    torch.testing.assert_close(grad.double(), expected_grad, rtol=1e-5, atol=2e-6)


@both_layouts
@pytest.mark.parametrize(
    ("op", "size", "taps", "kwargs"),
    [
        (convops.conv2d, (30, 37), (1, 3, 3), {"groups": 40, "padding": 1}),
        (convops.causal_conv1d, (900,), (4,), {"dilation": 2}),
    ],
    ids=["depthwise", "causal"],
)
def test_every_thread_count_gives_the_same_bits(layout, op, size, taps, kwargs):
    tensors = (LAYOUTS[layout](torch.randn(3, 40, *size)), torch.randn(40, *taps), torch.randn(40))
    results = []
    with sweep.planned_as_large():
        for count in (1, 2, 5):
            with threads(count):
                results.append(with_gradients(op, *tensors, **kwargs, activation="silu"))
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


@pytest.mark.parametrize(
    ("source", "shape", "taps", "options"),
    [
        ("causal/window_backward.cpp", (1, 1, 10**7), (4,), None),
        ("causal/packed_backward.cpp", (1, 1, 10**7), (9,), None),
        ("causal/packed_backward.cpp", (1, 1, 10**7), (2,), {"dilation": 60000}),
        ("causal/packed_backward.cpp", (250000, 1, 40), (2,), None),
        ("depthwise/depthwise.cpp", (1, 1, 2 * 10**7), (1, 2), {"stride": 2}),
        ("depthwise/depthwise.cpp", (1, 1, 3200, 3200), (1, 3, 3), {}),
        ("depthwise/depthwise.cpp", (1, 1, 5 * 10**6, 2), (1, 2, 1), {}),
        ("depthwise/depthwise.cpp", (160000, 1, 9, 9), (1, 2, 2), {}),
    ],
    ids=[
        "window",
        "polyphase",
        "a long span",
        "short rows",
        "one row",
        "one plane",
        "one column",
        "small images",
    ],
)
def test_a_sum_of_ten_million_equal_terms_keeps_its_digits(source, shape, taps, options):
    """Their rounding errors do not cancel. The last tap reads no padding."""
    x, w, bias = torch.full(shape, 0.7), torch.ones(1, *taps), torch.ones(1)
    op = convops.causal_conv1d if len(taps) == 1 else getattr(convops, f"conv{len(shape) - 2}d")
    with sweep.bound_kernels() as kernels:
        output = op(x, w.requires_grad_(), bias.requires_grad_(), **options or {})
        grad_weight, grad_bias = torch.autograd.grad(output, (w, bias), torch.full_like(output, 0.3))
    assert kernels[-1].source == source
    expected = output.numel() * torch.tensor([0.3 * 0.7, 0.3], dtype=torch.float64)
    for actual, exact in zip((grad_weight.flatten()[-1], grad_bias[0]), expected, strict=True):
        assert_near(actual, exact, limit=5e-6)


@pytest.mark.parametrize("strides", [(2**31 + 5, 64, 1), (2**31 + 5, 1, 16), (64, 2**27 + 2**24, 1)], ids=str)
def test_offsets_pass_2_to_the_31(strides):
    x = torch.empty_strided((2, 16, 64), strides, dtype=torch.bfloat16)  # few of its pages are ever touched
    x.copy_(torch.randn(x.shape))
    w = torch.randn(16, 1, 3).bfloat16()
    assert_matches_reference(convops.conv1d, (x, w), {"groups": 16, "stride": 2})
    assert_matches_reference(convops.causal_conv1d, (x, w), {"dilation": 2})


@pytest.mark.parametrize("op", [convops.conv1d, convops.conv_transpose1d], ids=lambda op: op.__name__)
@pytest.mark.parametrize("stride", [1, 3])
def test_wide_uneven_padding_through_aten(op, stride):
    x, w = LAYOUTS["channels_last"](torch.randn(2, 8, 50)), torch.randn(8, 4, 40)
    with convops.use_kernel("aten"):
        assert_matches_reference(op, (x, w), {"groups": 2, "stride": stride, "padding": [(24, 19)]})


def test_every_image_and_filter_shares_one_library(monkeypatch):
    asked, library = set(), build.library
    monkeypatch.setattr(build, "library", lambda *key: asked.add(key) or library(*key))
    shortcut.forget()
    for i in range(30):
        x = LAYOUTS["channels_last" if i % 2 else "contiguous"](
            torch.randn(1 + i % 3, 3 + 7 * i, 15 + i, 40 - i)
        )
        x, w = x.to(sweep.DTYPES[i % 3]), torch.randn(3 + 7 * i, 1, 1 + i % 4, 1 + i % 11)
        options = {"padding": i % 3, "stride": 1 + i % 2, "activation": list(ACTIVATIONS)[i % 9]}
        with_gradients(convops.conv2d, x, w, groups=len(w), **options)
    assert len(asked) == 1


class Filtered(torch.utils.data.Dataset):
    x, w = torch.arange(4096.0).sin().view(2, 8, 256), torch.arange(24.0).cos().view(8, 1, 3)

    def __len__(self):
        return 4

    def __getitem__(self, i):
        with sweep.planned_as_large():
            return convops.conv1d(self.x + i, self.w, groups=8)


@pytest.mark.filterwarnings("ignore")  # about forking with threads, which is the point
def test_forked_loader_workers_run_kernels_after_the_parent_used_its_threads():
    with threads(2):
        expected = [Filtered()[i] for i in range(4)]
        loader = torch.utils.data.DataLoader(
            Filtered(), None, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        assert all(torch.equal(a, b) for a, b in zip(loader, expected, strict=True))
