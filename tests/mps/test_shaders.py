"""What the shared suite does not reach: large indices, split sums, special values, and the use of memory."""

import itertools

import pytest
import torch

import convops
from convops import causal_conv1d, causal_conv1d_update
from convops.core.activations import ACTIVATIONS
from convops.mps import launch
from convops.mps.arguments import Divisor
from convops.ops import shortcut
from convops.testing import emulate, reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
fused_and_wide = pytest.mark.parametrize("width", [4, 11])


def test_a_reciprocal_divides_exactly():
    for value in (1, 2, 3, 7, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1):
        _, reciprocal, shift = Divisor.of(value)
        assert 0 < reciprocal < 2**32
        last = (2**31 - 1) // value * value
        for n in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert (n + (n * reciprocal >> 32)) >> shift == n // value


def test_every_op_has_a_shader_of_its_own():
    x, state = torch.randn(2, 4, 9), torch.randn(2, 4, 3)
    with emulate("mps"):
        steps = convops.explain(convops.conv1d, x, torch.randn(8, 1, 3), groups=4).steps
        steps += convops.explain(causal_conv1d_update, x, state, torch.randn(4, 4)).steps
        for width in (4, 11):
            steps += convops.explain(causal_conv1d, x, torch.randn(4, width)).steps
    assert {step.family for step in steps} == {"depthwise", "causal", "composed"}
    assert len({step.op for step in steps if step.kind == "native"}) == 6


def far_apart(tensor, dim):
    """The same values, with the ends of one dimension over 2³¹ elements apart. Few pages are touched."""
    strides = list(tensor.stride())
    strides[dim] = 2**31 // (tensor.shape[dim] - 1) + 1000
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_pass_32_bits(dim):
    x, state = (far_apart(torch.randn(3, 4, n).bfloat16(), dim) for n in (10, 3))
    w = torch.randn(4, 4).bfloat16()
    with emulate("mps"), convops.use_kernel("native"):
        assert_matches_reference(convops.conv1d, (x, w[:, None]), {"padding": 1, "groups": 4})
        assert_matches_reference(causal_conv1d, (x, w), {"initial_state": state, "activation": "silu"})
        assert_matches_reference(causal_conv1d, (x, torch.randn(4, 9).bfloat16()), {"post_gate": x})
        assert_matches_reference(causal_conv1d_update, (x, state, w))
        assert_matches_reference(causal_conv1d_update, (x, state, w[:, :1]), {"pre_gate": x})  # in tiles


@pytest.mark.parametrize("step", [2**25 - 1, 2**29, 2**31 - 1])
def test_positions_pass_32_bits(shaders, step):
    """Only the second tap of the first window, and the first of the second, meet the input."""
    x, w = shaders.randn(1, 2, 3).requires_grad_(), shaders.randn(2, 1, 2).requires_grad_()
    y = torch.ops.convops.conv_forward(x, w, None, None, [3], [step], [step - 1], [step], 2, False, None, 0.0)
    expected = torch.stack([w[:, 0, 1] * x[0, :, 1], w[:, 0, 0] * x[0, :, 1], 0 * x[0, :, 1]], 1)[None]
    assert_near(y, expected)
    for got, wanted in zip(
        *(torch.autograd.grad(t.square().sum(), (x, w)) for t in (y, expected)), strict=True
    ):
        assert_near(got, wanted)


@fused_and_wide
def test_causal_positions_pass_32_bits(shaders, width):
    x, w = shaders.randn(1, 2, 5).requires_grad_(), shaders.randn(2, width)
    y = causal_conv1d(x, w, dilation=2**27)
    assert_near(y, x * w[:, -1:])
    assert_near(torch.autograd.grad(y, x, x)[0], x * w[:, -1:])


@both_layouts
def test_sums_split_over_threadgroups_are_right_and_repeatable(shaders, layout):
    x = LAYOUTS[layout](shaders.randn(3, 2, 1500))
    calls = [
        (convops.conv1d, (x, shaders.randn(2, 1, 7)), {"groups": 2}),
        (convops.conv1d, (x, shaders.randn(3, 2, 2)), {}),
        (causal_conv1d, (x, shaders.randn(2, 4), shaders.randn(2)), {}),
        (causal_conv1d, (x, shaders.randn(2, 9), shaders.randn(2)), {}),
    ]
    for op, args, kwargs in calls:
        assert_matches_reference(op, args, kwargs)
        weight = args[1].requires_grad_()
        first, second = (torch.autograd.grad(op(*args, **kwargs).square().sum(), weight)[0] for _ in range(2))
        assert torch.equal(first, second)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_their_digits_in_the_tails_and_keep_nan(shaders, activation):
    values = torch.cat([torch.arange(-100, 101) / 20 + 0.01, torch.tensor([-1e4, -90, -45, 45, 90, 1e4])])
    x, one = values.view(1, 1, -1), torch.ones(1, 1)
    wide, ours = x.double().requires_grad_(), x.to(shaders.device).requires_grad_()
    expected = reference(causal_conv1d, wide, one, activation=activation)
    actual = causal_conv1d(ours, one.to(shaders.device), activation=activation)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2e-5, atol=1e-12)
    got, wanted = (torch.autograd.grad(y.sum(), t)[0] for y, t in ((actual, ours), (expected, wide)))
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=2e-5, atol=5e-7)
    nan = torch.full_like(ours, torch.nan)
    assert causal_conv1d(nan, one.to(shaders.device), activation=activation).isnan().all()


@both_layouts
@pytest.mark.parametrize(("groups", "stride", "unseen_row"), [(1, 3, 2), (2, 3, 2), (2, 2, 12)])
def test_a_nan_reaches_only_the_windows_that_hold_it(shaders, layout, groups, stride, unseen_row):
    x, w = torch.randn(1, 2, 13, 15), torch.randn(2, 2 // groups, 2, 2)
    x[0, 0, 3, 7] = x[0, 1, unseen_row, :] = x[0, 1, :, 14] = torch.nan  # the last two lie in no window
    ours = [LAYOUTS[layout](t.to(shaders.device)).requires_grad_() for t in (x, w)]
    theirs = [t.double().requires_grad_() for t in (x, w)]
    actual = convops.conv2d(*ours, stride=stride, groups=groups)
    expected = reference(convops.conv2d, *theirs, stride=stride, groups=groups)
    assert torch.equal(actual.isnan().cpu(), expected.isnan())
    got, wanted = (torch.autograd.grad(y.sum(), t[1])[0] for y, t in ((actual, ours), (expected, theirs)))
    assert torch.equal(got.isnan().cpu(), wanted.isnan())


@fused_and_wide
def test_a_nan_in_one_sequence_reaches_no_gradient_of_another(shaders, width):
    x, w = shaders.randn(1, 2, 20), shaders.randn(2, width).requires_grad_()
    x[..., 5:9] = torch.nan
    ids = torch.tensor([[0] * 5 + [-1] * 4 + [1] * 11], dtype=torch.int32, device=shaders.device)
    y = causal_conv1d(x.requires_grad_(), w, activation="silu", seq_idx=ids)
    assert all(t.isfinite().all() for t in torch.autograd.grad(y, (x, w), x.detach()))


def test_shapes_and_geometry_compile_nothing_new(monkeypatch):
    sources = set()
    monkeypatch.setattr(launch._Compiler, "function", lambda self, shader, source: sources.add(source))
    shortcut.forget()
    try:
        with emulate("mps"):
            for n, activation in zip(range(9, 40), itertools.cycle(ACTIVATIONS)):
                x = LAYOUTS["channels_last" if n % 2 else "contiguous"](torch.empty(n, n, n, 50 - n))
                w, bias = torch.empty(n, 1, 1 + n % 7, 1 + n % 5), torch.empty(n) if n % 3 else None
                convops.explain(convops.conv2d, x, w, bias, 1 + n % 3, n % 4, 1, n, activation=activation)
    finally:
        shortcut.forget()
    assert len(sources) == 7  # add_parts, two tiles of convolve and of weight_grad, two fused strides
