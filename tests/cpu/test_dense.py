"""Toom-Cook: every transform and way of blocking, the guard, and the choice of the family."""

import itertools
import math
import random

import pytest
import torch

import convops
from convops.cpu import launch
from convops.cpu.dense import cost, points, tiling
from convops.cpu.dense.axes import choices, split
from convops.ops import shortcut
from convops.testing import fuzz, reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.target import families_of
from convops.testing.windows import assert_confined_to_windows
from tests.cpu import dense_sweep
from tests.targets import CPU, Target

DENSE = Target("cpu", "dense")


@pytest.fixture
def forced():
    with DENSE.active():
        yield


def last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def test_any_tiling_matches_the_reference():
    used = dense_sweep.sweep(120)
    assert {t.packs_once for t in used} == {True, False} and any(t.parts > 1 for t in used)
    assert all(
        any(getattr(a, field) > 1 and a.points > 1 for t in used for a in t.axes)
        for field in ("pieces", "phases", "dilation", "stride")
    )


@pytest.mark.parametrize("count", [n for n in points.PAIRS if n > 2])
def test_each_number_of_points_rounds_as_predicted(count, forced):
    x, w = torch.randn(2, 32, 300), torch.randn(32, 32, 2)
    with dense_sweep.tiled_by(
        lambda layer: tiling.tiled(
            layer, (*tiling.direct(layer).axes[:2], split(layer.axes[2], layer.transposed, True, count, 2))
        )
    ):
        (y,), _ = assert_matches_reference(convops.conv1d, (x, w))
    assert_near(y, reference("conv1d", x, w), 3e-7 * points.amplification(count, 2))


def test_random_large_calls_reach_the_family_and_keep_to_their_windows():
    def is_ours(op, args, kwargs):
        return "dense" in families_of(op, args, kwargs)

    seeds = range(120 if launch.lanes() == 16 else 24)  # wider vectors take fewer of these calls
    checked = (seed for seed in seeds if fuzz.check(random.Random(seed), CPU, [fuzz.dense], is_ours))
    assert len(list(itertools.islice(checked, 12))) == 12


@pytest.mark.parametrize(
    ("shape", "taps"), [((1, 32, 400), (7,)), ((1, 32, 24, 24), (3, 3)), ((1, 16, 8, 8, 8), (3, 3, 3))]
)
def test_outliers_stay_within_their_windows_under_the_largest_transform(shape, taps, forced):
    x, w, op = (
        last(torch.randn(shape)),
        torch.randn(16, shape[1], *taps),
        getattr(convops, f"conv{len(taps)}d"),
    )
    with dense_sweep.tiled_by(
        lambda layer: max(cost.candidates(layer), key=lambda t: tiling.volume(t.axes, "amplification"))
    ):
        for seed in range(25):
            assert_confined_to_windows(
                op, x, w, torch.randn(16), {"padding": "causal", "groups": 1}, random.Random(seed)
            )


def test_ordinary_values_are_transformed_and_not_repaired(forced):
    """The direct sum of small whole numbers is exact, and the transformed one is not."""
    x, w = (
        torch.randint(-3, 4, (2, 32, 20, 20)).float(),
        torch.randint(-3, 4, (32, 32, 3, 3)).float().requires_grad_(),
    )
    y = convops.conv2d(x, w, padding=1)
    (grad,) = torch.autograd.grad(y, w, x)
    assert (y != y.round()).any(1).all() and (grad != grad.round()).float().mean() > 0.5


@pytest.mark.parametrize("value", [math.inf, math.nan, 1e36])
def test_a_wild_weight_gives_what_the_direct_sum_does(value, forced):
    x, w = torch.rand(1, 32, 16, 16) + 1, torch.randn(80, 32, 3, 3)
    w[70, 5, 0, 2] = value
    expected = reference("conv2d", x, w).float()
    torch.testing.assert_close(convops.conv2d(x, w), expected, rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("value", [1e4, 1e12, math.nan])
def test_an_outlier_reaches_only_the_gradients_of_the_taps_that_meet_it(value, forced):
    x, w = torch.randn(2, 32, 20, 20), torch.randn(32, 32, 3, 3, requires_grad=True)
    x[0, :, 0, 0] = value
    grad, wide = torch.randn(2, 32, 18, 18), w.detach().double().requires_grad_()
    (found,) = torch.autograd.grad(convops.conv2d(x, w), w, grad)
    (expected,) = torch.autograd.grad(reference("conv2d", x.double(), wide), wide, grad.double())
    assert_near(found.flatten(2)[..., 1:], expected.flatten(2)[..., 1:])
    torch.testing.assert_close(
        found[..., 0, 0], expected[..., 0, 0].float(), rtol=1e-3, atol=1e-4 * min(1e12, value), equal_nan=True
    )


def test_garbage_under_a_masked_loss_does_not_reach_the_weights_gradient(forced):
    x, w, grad = torch.randn(2, 32, 500), torch.randn(32, 32, 5, requires_grad=True), torch.randn(2, 32, 500)
    x[..., 301:], grad[..., 301:] = 1e9, 0
    wide = w.detach().double().requires_grad_()
    (found,) = torch.autograd.grad(convops.conv1d(x, w, padding="causal"), w, grad)
    assert_near(
        found,
        *torch.autograd.grad(reference("conv1d", x.double(), wide, padding="causal"), wide, grad.double()),
    )


@pytest.mark.parametrize(
    "values", [torch.rand, lambda *shape: torch.full(shape, 0.3)], ids=["uniform", "equal"]
)
def test_a_long_weight_gradient_keeps_the_bound(values, forced):
    x, w = values(1, 1, 10**7 + 2), torch.ones(1, 1, 3, requires_grad=True)
    grad = values(1, 1, 10**7)
    (found,) = torch.autograd.grad(convops.conv1d(x, w), w, grad)
    assert_near(found.flatten(), x.double().flatten().unfold(0, 10**7, 1) @ grad.double().flatten())


@pytest.mark.parametrize(("x", "filters"), [((1, 64, 40, 40), 64), ((1, 160, 9, 9), 192)])
def test_every_thread_count_gives_the_same_bits(x, filters):
    x, w = torch.randn(x, requires_grad=True), torch.randn(filters, x[1], 3, 3, requires_grad=True)
    x.detach()[..., 3, 3] *= 1e3
    assert families_of(convops.conv2d, (x, w), {"padding": 1}) == {"dense"}
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 8):
            torch.set_num_threads(threads)
            y = convops.conv2d(x, w, padding=1)
            results.append((y, *torch.autograd.grad(y, (x, w), y)))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


@pytest.mark.parametrize("threads", [2, 8])
@pytest.mark.parametrize(("channels", "size"), [(64, 56), (512, 7)])
def test_one_sample_is_shared_among_all_threads(channels, size, threads):
    layer = dense_sweep.layer_of(convops.conv2d, (1, channels, size, size), (channels, channels, 3, 3))
    shared = tiling.for_threads(layer, cost.best(layer), threads)
    assert math.ceil(tiling.volume(shared.axes, "tiles") / shared.block) * shared.parts >= threads


@pytest.mark.parametrize(
    ("batch", "channels", "size", "packs_once"), [(2, 64, 40, True), (1, 512, 14, False)]
)
def test_filters_are_packed_once_where_tiles_outnumber_them(batch, channels, size, packs_once):
    layer = dense_sweep.layer_of(convops.conv2d, (batch, channels, size, size), (channels, channels, 3, 3))
    assert batch * tiling.volume(cost.best(layer).axes, "tiles") <= 128
    assert cost.best(layer).packs_once == packs_once


def test_scratch_space_does_not_grow_with_the_input():
    layers = [dense_sweep.layer_of(convops.conv2d, (n, 64, 128, 128), (64, 64, 3, 3)) for n in (1, 10, 1000)]
    assert all(cost.best(layer).block <= 128 for layer in layers)


def test_a_weight_changed_through_data_shows():
    layer, x = convops.nn.Conv2d(32, 32, 3, bias=False), torch.randn(2, 32, 30, 30)
    assert families_of(layer, (x,), {}) == {"dense"}
    before = [layer(x) for _ in range(2)][-1]
    layer.weight.data.mul_(2)
    assert torch.equal(layer(x), 2 * before)


@pytest.mark.parametrize(
    ("x", "w", "is_taken"),
    [
        ((4, 64, 56, 56), (64, 64, 3, 3), True),
        ((1, 128, 4000), (128, 128, 7), True),
        ((1, 32, 24, 24, 24), (32, 32, 3, 3, 3), True),
        ((4, 64, 56, 56), (64, 64, 1, 1), False),
        ((4, 3, 224, 224), (8, 3, 3, 3), False),
        ((1, 16, 6, 6), (16, 16, 3, 3), False),
    ],
)
def test_it_is_chosen_where_it_multiplies_less(x, w, is_taken):
    shortcut.forget()
    op, args = getattr(convops, f"conv{len(x) - 2}d"), (torch.empty(x), torch.empty(w))
    assert (convops.explain(op, *args, padding="same").steps[0].family == "dense") == is_taken


@pytest.mark.parametrize(("depth", "is_taken"), [(1, False), (4, True)])
def test_a_weight_gradient_that_would_be_computed_twice_is_left_to_aten(depth, is_taken):
    x, grad = torch.empty(2, 2, 64, depth, 48, 48)
    args = (x, grad, *([n] * 3 for n in (3, 1, 1, 1)), 1, False, torch.float32)
    assert (families_of(torch.ops.convops.conv_weight_grad, args, {}) == {"dense"}) == is_taken


def test_a_stride_of_two_skips_the_products_of_absent_taps():
    layer = dense_sweep.layer_of(convops.conv1d, (1, 32, 400), (32, 32, 3), stride=2)
    assert {a.outputs: a.products for a in choices(layer.axes[2], False, True)}[4] == 9
