import pytest
import torch

from convops import fft_conv1d
from convops.testing.compare import assert_near
from convops.testing.layouts import LAYOUTS
from tests.cpu import long_sweep
from tests.memory import new_memory_holding_nans

pytestmark = pytest.mark.usefixtures("native")


def step(tensors, grad, circular=False):
    """The output, and the gradient of each tensor."""
    leaves = [t.detach().requires_grad_() for t in tensors]
    output = fft_conv1d(
        *leaves[:2], circular=circular, pre_gate=leaves[2], post_gate=leaves[3], skip=leaves[4]
    )
    return [output, *torch.autograd.grad(output, leaves, grad)]


def operands(shape, weight, layout="contiguous"):
    x, pre, post, grad = (LAYOUTS[layout](torch.randn(shape)) for _ in range(4))
    return [x, torch.randn(weight), pre, post, torch.randn(shape[1])], grad


def test_random_calls_match_the_reference():
    with new_memory_holding_nans():
        long_sweep.sweep(60)


@pytest.mark.parametrize(
    ("shape", "weight", "circular", "layout"),
    [
        ((2, 2, 16384), (2, 16384), False, "contiguous"),  # deeper than the first-level cache
        ((1, 2, 5999), (1, 7000), False, "contiguous"),  # a radix of 3
        ((1, 9, 20011), (3, 700), True, "channels_last"),  # many blocks
        ((2, 130, 300), (130, 300), False, "channels_last"),  # whole cache lines of channels
        ((9, 64, 520), (2, 530), False, "contiguous"),  # a filter's rows in parts
    ],
)
def test_sizes_beyond_the_reference_match_float64(shape, weight, circular, layout):
    """That goes through torch.fft, which the shared suite holds to the reference."""
    tensors, grad = operands(shape, weight, layout)
    with new_memory_holding_nans():
        found = step(tensors, grad, circular)
    for got, wanted in zip(found, step([t.double() for t in tensors], grad.double(), circular), strict=True):
        assert_near(got, wanted, 2e-6)


def test_a_row_has_the_same_bits_in_any_batch_and_layout():
    (x, w, pre, post, skip), grad = operands((3, 20, 333), (10, 40), "channels_last")
    rows = [t[1:2, 5:6].contiguous() for t in (x, pre, post, grad)]
    whole, alone = (
        step([x, w, pre, post, skip], grad),
        step([rows[0], w[2:3], *rows[1:3], skip[5:6]], rows[3]),
    )
    assert all(torch.equal(whole[i][1:2, 5:6], alone[i]) for i in (0, 1, 3, 4))


def test_every_thread_count_gives_the_same_bits():
    tensors, grad = operands((9, 64, 520), (2, 520))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(step(tensors, grad))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_millions_of_equal_terms_keep_the_bound():
    length, value = 4_000_000, torch.tensor(0.7)
    x, w, skip = (
        value.expand(1, 1, length),
        torch.ones(1, 3, requires_grad=True),
        torch.ones(1, requires_grad=True),
    )
    fft_conv1d(x, w, skip=skip).sum().backward()
    assert_near(
        torch.cat([skip.grad, w.grad[0]]), value.double() * (length - torch.tensor([0, 0, 1, 2])), 2e-6
    )
