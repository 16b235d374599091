"""What the shared suite does not reach: large indices, split sums, special values, and the use of memory."""

import itertools
import math

import pytest
import torch

import convops
from convops import causal_conv1d, causal_conv1d_update
from convops.core import settings
from convops.core.activations import ACTIVATIONS
from convops.mps import launch
from convops.mps.arguments import Divisor
from convops.ops import shortcut
from convops.testing import emulate, reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from convops.testing.mps import StandIn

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
    x, state = (far_apart(torch.randn(3, 4, n).bfloat16(), dim) for n in (9, 3))
    w = torch.randn(4, 4).bfloat16()
    with emulate("mps"), convops.use_kernel("native"):
        assert_matches_reference(convops.conv1d, (x, w[:, None]), {"padding": 1, "groups": 4})
        assert_matches_reference(causal_conv1d, (x, w), {"initial_state": state, "activation": "silu"})
        assert_matches_reference(causal_conv1d, (x, torch.randn(4, 9).bfloat16()))
        assert_matches_reference(causal_conv1d_update, (x, state, w))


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
@pytest.mark.parametrize("groups", [1, 2])
def test_a_nan_reaches_only_the_windows_that_hold_it(shaders, layout, groups):
    x, w = torch.randn(1, 2, 12, 12), torch.randn(2, 2 // groups, 2, 2)
    x[0, 0, 3, 7] = x[0, 1, 2, :] = x[0, 1, :, 11] = torch.nan  # the last two lie in no window
    ours = [LAYOUTS[layout](t.to(shaders.device)).requires_grad_() for t in (x, w)]
    theirs = [t.double().requires_grad_() for t in (x, w)]
    actual = convops.conv2d(*ours, stride=3, groups=groups)
    expected = reference(convops.conv2d, *theirs, stride=3, groups=groups)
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


@fused_and_wide
def test_any_offsets_stay_in_bounds_and_leave_nothing_unwritten(shaders, width):
    x, w = shaders.randn(1, 2, 11).requires_grad_(), shaders.randn(2, width)
    state = shaders.randn(2, 2, width - 1).requires_grad_()
    for offsets in itertools.product([-(2**31), 4, 11, 2**31 - 1], repeat=3):
        cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=shaders.device)
        results = causal_conv1d(x, w, initial_state=state, return_final_state=True, cu_seqlens=cu_seqlens)
        grads = torch.autograd.grad(results, (x, state), results)
        assert all(t.isfinite().all() for t in (*results, *grads))


def test_a_row_named_twice_is_updated_by_the_first_alone(shaders):
    x, w, state = shaders.randn(40, 3), shaders.randn(3, 4), shaders.randn(40, 3, 3)
    rows = torch.arange(40, dtype=torch.int32, device=shaders.device)
    twice, skipped = rows.clone(), rows.clone()
    twice[[1, 39]], skipped[[1, 39]] = rows[[0, 22]], -1
    expected, new_state = reference(causal_conv1d_update, x, state, w, state_indices=skipped)
    assert_near(causal_conv1d_update(x, state, w, state_indices=twice), expected)
    assert torch.equal(state.cpu().double(), new_state)


def test_a_negative_ring_position_wraps(shaders):
    x, w, state = shaders.randn(1, 3), shaders.randn(3, 4), shaders.randn(1, 3, 5)
    position = torch.tensor([-(2**31)], dtype=torch.int32, device=shaders.device)
    expected, _ = reference(causal_conv1d_update, x, state, w, cache_seqlens=position % 5)
    assert_near(causal_conv1d_update(x, state, w, cache_seqlens=position), expected)


class Watching(StandIn):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def memory_of(self, tensor):
        memory = super().memory_of(tensor)
        self.seen[memory.name] = memory
        return memory


@both_layouts
@pytest.mark.parametrize(
    ("size", "taps", "stride", "dilation", "most_loads"),
    [
        ((64,), (7,), 1, 1, 2.5),
        ((64,), (3,), 1, 4, 1.5),
        ((16, 16), (3, 3), 1, 1, 3.75),
        ((16, 16), (3, 3), 2, 1, 6.4),
        ((16, 16), (7, 7), 1, 1, 12.25),
        ((4, 8, 8), (3, 3, 3), 1, 1, 11.25),
    ],
    ids=str,
)
def test_depthwise_threads_reuse_inputs_and_follow_memory(layout, size, taps, stride, dilation, most_loads):
    x, w = LAYOUTS[layout](torch.randn(1, 32, *size)), torch.randn(32, 1, *taps)
    with settings.changed(emulator=(watching := Watching())):
        y = getattr(convops, f"conv{len(size)}d")(x, w, None, stride, "same", dilation, 32)
    assert watching.seen["input"].reads / y.numel() <= most_loads < math.prod(taps)
    writers = torch.tensor(watching.seen["output"].cells["writer"].copy())  # in the order of memory
    assert (writers.diff().abs() <= 1).float().mean() >= 0.75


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
    assert len(sources) == 5  # two tiles of convolve and of weight_grad, and add_parts
