"""opcheck finds a wrong backward, and blames no right one."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from convops.testing import opcheck

numbers = itertools.count()
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
WIDENS = pytest.mark.parametrize("widens", [True, False])


def define(forward, backward=None, only=None):
    """Without a `backward` it has the true one. With `only`, it takes no other dtype."""

    @torch.library.custom_op(f"gradients::op{next(numbers)}", mutates_args=())
    def op(x: Tensor) -> Tensor:
        assert only in (None, x.dtype)
        return forward(x).clone(memory_format=torch.contiguous_format)

    @torch.enable_grad()
    def true(x, grad):
        return torch.autograd.grad(forward(x := x.detach().requires_grad_()), x, grad)[0]

    op.register_fake(lambda x: x.new_empty(forward(x).shape))
    op.register_autograd(
        lambda ctx, grad: (backward or true)(*ctx.saved_tensors, grad),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


def verdict(op, x):
    return str(opcheck(op, (x.requires_grad_(),), test_utils=(), raise_exception=False)["test_gradients"])


def twice(x):
    return x * 2


@DTYPES
@WIDENS
def test_a_wrong_backward_is_named(dtype, widens):
    op = define(twice, lambda x, grad: grad * 7, None if widens else dtype)
    with pytest.raises(
        AssertionError, match=r"gradient of x from result 0 is .* finite differences .* x as given"
    ):
        opcheck(op, (torch.randn(3, 4, dtype=dtype, requires_grad=True),), test_utils=())


def but_one(x, grad):
    grad = grad.contiguous() * 2
    grad[7, 11] = 0
    return grad


@pytest.mark.parametrize(
    ("forward", "backward", "x"),
    [
        (twice, lambda x, grad: grad * 2.02, torch.randn(3, 4)),
        (twice, but_one, torch.randn(30, 40)),
        (twice, lambda x, grad: None, torch.randn(3, 4)),
        (twice, lambda x, grad: grad * torch.nan, torch.randn(3, 4)),
        (twice, lambda x, grad: grad.flip(0) * 2, torch.randn(3, 4)),
        (twice, lambda x, grad: grad * (2 if x.itemsize > 2 else 7), torch.randn(3, 4).bfloat16()),
        (torch.relu, lambda x, grad: grad, torch.randn(3, 4)),
        (torch.relu, lambda x, grad: grad * 7, torch.zeros(3, 4)),
        (torch.mean, lambda x, grad: torch.zeros_like(x), torch.randn(30, 40).bfloat16()),
        (lambda x: x * x, lambda x, grad: 2 * x * grad, torch.randn(3, 4, dtype=torch.complex64)),
    ],
    ids=["1%", "one", "none", "nan", "flipped", "16 bits", "no mask", "at a kink", "zero", "not conjugated"],
)
def test_subtler_faults_are_found(forward, backward, x):
    assert "but finite differences give" in verdict(define(forward, backward), x)


def as_if_contiguous(x):
    return x.as_strided(x.shape, (4, 1)) if x.untyped_storage().nbytes() == x.nbytes else x


@pytest.mark.parametrize(
    ("backward", "problem", "culprit"),
    [
        (
            lambda x, grad: x.cos() * grad.view(-1).view(x.shape),
            "raises RuntimeError",
            "grad_output permuted",
        ),
        (lambda x, grad: x.cos() * as_if_contiguous(grad), "has other values", "grad_output channels_last"),
        (lambda x, grad: as_if_contiguous(x).cos() * grad, "has other values", "x channels_last"),
    ],
)
def test_a_backward_must_take_every_layout(backward, problem, culprit):
    lines = verdict(define(torch.sin, backward), torch.randn(3, 4)).splitlines()
    assert all(line.startswith(f"the gradient of x from result 0 {problem}") for line in lines)
    assert any(culprit in line for line in lines)


def test_the_result_and_the_argument_are_named():
    @torch.library.custom_op("gradients::pair", mutates_args=())
    def pair(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a + b, a - b

    pair.register_fake(lambda a, b: (a + b, a - b))
    pair.register_autograd(lambda ctx, first, second: (first + second, first + second))
    args = [torch.randn(5, requires_grad=True) for _ in range(2)]
    (line,) = str(opcheck(pair, args, raise_exception=False)["test_gradients"]).splitlines()
    assert line.startswith("the gradient of b from result 1 is")


def test_a_surrogate_passes_when_it_is_declared():
    op, x = define(torch.round, lambda x, grad: grad), torch.randn(3, 4, requires_grad=True)
    assert "finite differences give 0" in verdict(op, x)
    assert "test_gradients" not in opcheck(op, (x,), gradients=False, raise_exception=False, test_utils=())


RIGHT = {
    "relu": torch.relu,
    "sort": lambda x: x.sort(stable=True)[0],
    "norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "log": torch.log,
    "rounds inside": lambda x: x.bfloat16().tanh().to(x.dtype) * 1.1,
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize(
    ("dtype", "widens"), [(torch.float32, False), (torch.float16, True), (torch.bfloat16, False)]
)
def test_a_right_backward_passes_at_kinks_and_ties_too(name, dtype, widens):
    op = define(RIGHT[name], only=None if widens else dtype)
    assert verdict(op, torch.randn(4, 6).to(dtype)) == "SUCCESS"
    assert verdict(op, torch.randint(-1, 2, (4, 6)).to(dtype)).startswith(("SUCCESS", "SKIPPED"))


def test_what_rounding_hides_is_said_to_be_skipped():
    op = define(lambda x: x + 1000, lambda x, grad: grad * 2, torch.bfloat16)
    assert verdict(op, torch.randn(3, 4).bfloat16()).startswith("SKIPPED the gradient of x from result 0")


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_torchvisions_ops_pass(dtype):
    import torchvision  # noqa: F401

    def leaves(*tensors):
        return [tensor.to(dtype).requires_grad_() for tensor in tensors]

    x, weight, mask = torch.randn(2, 2, 5, 5), torch.randn(3, 2, 3, 3), torch.rand(2, 9, 5, 5)
    boxes = torch.tensor([[0, 1, 1, 4, 3.5], [1, 0, 2, 3, 4]], dtype=dtype)
    calls = [("roi_align", (*leaves(x), boxes, 1.0, 3, 3, 2, True))]
    for offset in (torch.randn(2, 18, 5, 5), torch.zeros(2, 18, 5, 5)):  # a whole number is a kink
        calls.append(("deform_conv2d", (*leaves(x, weight, offset, mask, torch.randn(3)), *[1] * 8, True)))
    for name, args in calls:
        results = opcheck(getattr(torch.ops.torchvision, name), args, raise_exception=False)
        assert set(results.values()) == {"SUCCESS"} and "test_gradients" in results
