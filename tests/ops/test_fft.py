import functools

import pytest
import torch

from convops import causal_conv1d, fft_conv1d
from convops.testing import reference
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


def gated(x, w, pre, post, skip, op=fft_conv1d):
    return op(x, w, pre_gate=pre, post_gate=post, skip=skip)


def operands(length=6, taps=8, **options):
    rows = (2, 4, length)
    return [torch.randn(shape, **options) for shape in (rows, (2, taps), rows, rows, (4,))]


@pytest.mark.parametrize(("length", "taps"), [(0, 3), (1, 4), (20, 33), (33, 20)])
def test_shared_filters_of_any_length_with_a_skip(target, length, taps):
    x, w, pre, post, skip = (t.to(target.device) for t in operands(length, taps))
    target.check(fft_conv1d, x.bfloat16(), w, pre_gate=pre, post_gate=post, skip=skip)


@pytest.mark.parametrize("wanted", range(5))
def test_a_lone_gradient(wanted):
    tensors = operands()
    leaf = tensors[wanted].requires_grad_()
    outputs = gated(*tensors), gated(*tensors, op=functools.partial(reference, "fft_conv1d"))
    assert_near(*(torch.autograd.grad(y.square().sum(), leaf)[0] for y in outputs))


def test_a_nan_stays_in_its_row(target):
    tensors = [t.to(target.device, torch.bfloat16) for t in operands(20, 33)]
    x, grad = tensors[0].requires_grad_(), torch.ones_like(tensors[0])
    others = torch.arange(8, device=target.device).view(2, 4) != 5
    results = []
    for value in (1.0, torch.nan):
        x.data[1, 1, 3] = grad[1, 1, 3] = value
        y = gated(*tensors)
        results.append(torch.stack([y[others], torch.autograd.grad(y, x, grad)[0][others]]))
    assert y[1, 1, 3].isnan()
    assert torch.equal(*results)


def test_backward_keeps_the_operands_alone():
    tensors, saved = operands(requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
        gated(*tensors)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in tensors]


def test_second_derivatives_forward_mode_and_vmap():
    tensors = operands(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        gated, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(gated, tensors, fast_mode=True)
    x, _, *rest = tensors
    weights = torch.randn(3, 2, 4, dtype=torch.float64)
    assert_near(
        torch.vmap(lambda w: gated(x, w, *rest))(weights), torch.stack([gated(x, w, *rest) for w in weights])
    )


def test_an_input_from_inference_mode_trains_a_filter():
    with torch.inference_mode():
        x = torch.randn(2, 3, 9)
    w = torch.randn(3, 9, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(fft_conv1d(t, w).sum(), w)[0] for t in (x, x.clone())))
