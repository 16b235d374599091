"""A converted layer whose call ends on ATen makes that call itself, and loses none of our guarantees."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import convops
from convops.core import torch_private
from convops.cpu import depthwise
from convops.cpu.families import ATEN_POLICY
from convops.dispatch import plans
from convops.fallback import aten
from convops.ops import shortcut
from convops.testing import reference
from convops.testing.compare import assert_near


@pytest.fixture(autouse=True)
def _on_aten(monkeypatch):
    """A CPU whose only kernels of its own are the depthwise ones."""
    monkeypatch.setattr(torch_private, "_dual_level_was_compiled", False)  # it ends all shortcuts
    some = depthwise.FAMILY, aten.family(ATEN_POLICY)
    families = *some, aten.joint_backward(ATEN_POLICY, some)
    backend = dataclasses.replace(plans.BACKENDS["cpu"], families=lambda: families)
    monkeypatch.setitem(plans.BACKENDS, "cpu", backend)
    shortcut.forget()
    yield
    shortcut.forget()


def warmed(layer, *shape):
    """The layer, converted and run until it repeats itself, and its input."""
    convops.convert(layer)
    x = torch.randn(shape, requires_grad=True)
    for _ in range(3):
        layer(x)
    return layer, x


def expected(layer, x):
    name = type(layer).__name__.replace("Transpose", "_transpose").lower()
    steps = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")}
    return reference(name, x, layer.weight, layer.bias, **steps)


def is_atens(output):
    return output.grad_fn.name() == "ConvolutionBackward0"


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("bias", [False, True])
def test_a_repeated_call_is_atens_own_with_the_bits_of_the_first(kind, rank, bias, monkeypatch):
    layer = getattr(nn, f"{kind}{rank}d")(3, 4, 3, 2, 1, bias=bias)
    convops.convert(layer)
    x = torch.randn(1, 3, *[7] * rank, requires_grad=True)
    first, leaves = layer(x), (x, *layer.parameters())
    grad = torch.randn(*first.shape[::-1]).permute(*reversed(range(rank + 2)))
    grads = torch.autograd.grad(first, leaves, grad)
    monkeypatch.setattr(plans, "plan_for", lambda *_: pytest.fail("the call was dispatched"))
    for _ in range(2):
        output = layer(x)
        assert is_atens(output) and torch.equal(output, first)
        torch.testing.assert_close(torch.autograd.grad(output, leaves, grad), grads, rtol=0, atol=0)
    assert_near(first, known := expected(layer, x))
    for got, wanted in zip(grads, torch.autograd.grad(known, leaves, grad), strict=True):
        assert_near(got, wanted)


def test_a_call_that_dispatch_gives_to_a_kernel_of_ours_stays_ours():
    layer, x = warmed(nn.Conv2d(8, 8, 3, groups=8), 2, 8, 6, 6)
    for _ in range(3):
        assert not is_atens(layer(x))
        with convops.use_kernel("aten"):
            assert_near(layer(x), expected(layer, x))


def test_a_call_that_is_unsafe_as_stock_makes_it_stays_ours(monkeypatch):
    layer, x = warmed(nn.Conv2d(4, 4, 3, padding=1), 16, 4, 8, 8)
    assert not is_atens(layer(x.mT))
    x.data[0, 0, 3, 3] = torch.nan
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # NNPACK would spread it over a tile
    assert [int(layer(x).isnan().sum()) for _ in range(3)] == [4 * 9] * 3


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "stride", 2),
        lambda layer: setattr(layer, "padding", [2]),
        lambda layer: vars(layer).update(dilation=(2,)),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(4, 3, 2))),
        lambda layer: vars(layer).update(weight=torch.randn(4, 3, 3)),
    ],
)
def test_a_change_to_the_layer_shows_at_once(change):
    layer, x = warmed(nn.Conv1d(3, 4, 3), 2, 3, 9)
    change(layer)
    for _ in range(3):
        assert_near(layer(x), expected(layer, x))


def test_a_later_patch_of_the_instance_and_autocast_show_at_once():
    layer, x = warmed(nn.Conv1d(3, 4, 3), 2, 3, 9)
    for dtype in (torch.bfloat16,) * 3 + (torch.float16,):
        with torch.autocast("cpu", dtype):
            assert layer(x).dtype == dtype
    layer._conv_forward = lambda x, weight, bias: x
    assert layer(x) is x


def test_a_parametrization_runs_once_in_each_call():
    layer = nn.utils.parametrizations.spectral_norm(nn.Conv1d(3, 4, 3))
    stock, x = copy.deepcopy(layer), torch.randn(2, 3, 9)
    convops.convert(layer)
    for length in (9, 9, 9, 8):
        assert_near(layer(x[..., :length]), stock(x[..., :length]))


@pytest.mark.parametrize("name", ["input", "weight", "bias"])
def test_freed_storage_is_still_refused(name):
    layer, x = warmed(nn.Conv2d(3, 4, 3), 2, 3, 6, 6)
    output = layer(x)
    (x if name == "input" else getattr(layer, name)).untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match=f"{name} needs .* bytes of storage"):
        layer(x)
    with (
        contextlib.nullcontext() if name == "bias" else pytest.raises(RuntimeError, match="bytes of storage")
    ):
        output.backward(torch.ones_like(output))


def test_checkpointing_and_batched_and_higher_gradients_still_work():
    convops.convert(layer := nn.Conv1d(2, 2, 3).double())
    x = torch.randn(2, 2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)
    assert torch.autograd.gradcheck(layer, x, fast_mode=True, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradcheck(lambda x: checkpoint(layer, x, use_reentrant=False), x, fast_mode=True)


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.ones(2, 5, 9), "channels"),
        (torch.ones(2, 3, 2), "less than the kernel's"),
        (torch.ones(9), "must have 3 dimensions"),
        (torch.ones(2, 3, 9, device="meta"), "meta"),
    ],
)
def test_a_bad_call_gets_the_ops_error(input, message):
    layer, _ = warmed(nn.Conv1d(3, 4, 3), 2, 3, 9)
    with pytest.raises(RuntimeError, match=f"conv1d: .*{message}"):
        layer(input)
