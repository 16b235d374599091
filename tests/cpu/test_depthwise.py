import math
from unittest import mock

import pytest
import torch

import convops
from convops.core import settings
from convops.cpu import build, depthwise, launch
from convops.testing import reference
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS
from tests.cpu import sweep

pytestmark = pytest.mark.usefixtures("native")
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        (sweep.convolution, 120),
        (sweep.grouped, 40),
        (sweep.in_planar_layout, 60),
        (sweep.commuted, 30),
        (sweep.in_pairs, 20),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_random_calls_match_the_reference(kind, count):
    sweep.sweep(kind, count)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [((3, 1), torch.float32), ((5, 2), torch.float32), ((7, 1), torch.float32), ((3, 1), torch.bfloat16)],
    ids=str,
)
def test_channels_last_images_are_read_and_written_in_place(width, dtype):
    plans = sweep.sweep_width(width, dtype, "channels_last", 14)
    assert any(plan.input.in_place and plan.output.in_place for plan in plans)
    assert any(plan.streams for plan in plans) == (launch.lanes() == 16 and dtype == torch.float32)
    if (width, dtype) == ((3, 1), torch.float32):
        assert any(plan.grad_output.in_place and plan.grad_input.in_place for plan in plans)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        pytest.param((2, 3), torch.float16, id="fewer taps than the stride"),
        pytest.param((11, 2), torch.float32, id="several segments for each phase"),
        pytest.param((35, 1), torch.float32, id="runs that are half padding"),
    ],
)
def test_filters_of_one_width_match_the_reference(width, dtype):
    assert sweep.sweep_width(width, dtype, None, 12)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_in_the_planar_layout_a_nan_reaches_neither_the_next_row_nor_the_next_channel(padding, activation):
    x, w = torch.rand(2, 3, 9, 21), torch.rand(3, 1, 3, 3)
    x[0, 0, 4, -1] = x[1, 1, 5, 0] = math.nan

    def finite(op):
        leaves = [t.detach().requires_grad_() for t in (x, w)]
        output = op(*leaves, groups=3, padding=padding, activation=activation)
        return [t.isfinite() for t in (output, *torch.autograd.grad(output, leaves, torch.ones_like(output)))]

    expected = finite(lambda *args, **kwargs: reference(convops.conv2d, *args, **kwargs))
    with sweep.planned_as_large(), sweep.planar_wherever_possible(), sweep.bound_kernels() as kernels:
        assert all(map(torch.equal, finite(convops.conv2d), expected))
    assert [kernel.plan.planar for kernel in kernels] == [True, True]  # forward and backward


@both_layouts
@pytest.mark.parametrize(
    ("size", "taps", "dtype"),
    [((70,), 3, torch.float32), ((9, 21), 3, torch.float32), ((11, 21), 5, torch.bfloat16)],
    ids=["1d", "2d", "in pairs of rows"],
)
def test_an_infinity_reaches_only_what_its_windows_hold(layout, size, taps, dtype):
    op = getattr(convops, f"conv{len(size)}d")
    x, w = (
        LAYOUTS[layout](torch.rand(2, 19, *size).to(dtype)),
        torch.rand(19, 1, *[taps] * len(size)).to(dtype),
    )
    x[1, 5][(-1,) * len(size)] = x[0, 18][(0,) * len(size)] = x[0, 7][(7,) * len(size)] = math.inf

    def finite(op):
        leaves = [t.detach().requires_grad_() for t in (x, w)]
        output = op(*leaves, groups=19)
        return [t.isfinite() for t in (output, *torch.autograd.grad(output.sum(), leaves))]

    expected = finite(lambda *args, **kwargs: reference(op, *args, **kwargs))
    with sweep.planned_as_large():
        assert all(map(torch.equal, finite(op), expected))


def test_an_infinity_passes_a_wide_filter_that_does_not_reach_it():
    x, w = LAYOUTS["channels_last"](torch.rand(1, 16, 3, 9)), torch.rand(16, 1, 1, 11)
    x[0, 2, 1, 0] = math.inf
    with sweep.bound_kernels() as kernels:
        output = convops.conv2d(x, w, groups=16, padding="same")
    assert kernels[0].plan.commutes
    assert (~output.isfinite()).nonzero().tolist() == [[0, 2, 1, column] for column in range(6)]


@both_layouts
@pytest.mark.parametrize("op", [convops.conv2d, convops.conv_transpose2d], ids=lambda op: op.__name__)
def test_an_image_of_one_column_runs_along_its_height(layout, op):
    x, w = LAYOUTS[layout](torch.randn(2, 19, 70, 1)), torch.randn(19, 1, 5, 1)
    assert_matches_reference(op, (x, w, torch.randn(19)), {"groups": 19, "padding": (2, 0)})


@pytest.mark.parametrize(
    ("x", "weight", "is_ours"),
    [
        ((4, 32, 28, 28), (64, 1, 3, 3), True),
        ((4, 128, 28, 28), (128, 4, 3, 3), True),
        ((4, 16, 28, 28), (16, 8, 3, 3), False),
        ((4, 512, 28, 28), (512, 16, 3, 3), False),
        ((1, 32, 4, 4), (64, 1, 3, 3), False),
    ],
    ids=["a multiplier", "groups of 4", "two groups", "groups of 16", "a small call"],
)
@sweep.with_onednn
def test_small_groups_are_ours_where_they_fill_the_lanes(x, weight, is_ours):
    with settings.changed(kernel=None):
        report = convops.explain(
            convops.conv2d, torch.empty(x), torch.empty(weight), groups=x[1] // weight[1]
        )
    assert {step.family == "vector" for step in report.steps if step.kind != "composed"} == {is_ours}


@sweep.with_onednn
def test_few_channels_defer_to_onednn_only_where_it_wins():
    x, w = LAYOUTS["channels_last"](torch.randn(1, 3, 128, 128)), torch.randn(3, 1, 3, 3)
    with settings.changed(kernel=None):
        steps = convops.explain(convops.conv2d, x, w, groups=3).steps
        assert [step.family for step in steps] == ["aten", "vector"]
        assert convops.explain(convops.conv2d, x.contiguous(), w, groups=3).steps[0].family == "vector"
        assert convops.explain(convops.conv2d, x, w, groups=3, activation="relu").steps[0].family == "vector"
        x, w = torch.empty(8, 64, 32, 64).permute(0, 3, 1, 2), torch.empty(64, 1, 3, 3)
        assert convops.explain(convops.conv2d, x, w, groups=64).steps[0].family == "vector"
        assert convops.explain(convops.conv2d, x, w, None, 2, 1, groups=64).steps[0].family == "aten"


@pytest.mark.parametrize(
    ("x", "weight", "stride"),
    [
        ((1, 3, 128, 128), (3, 1, 3, 3), 1),
        ((2, 64, 64, 64), (64, 1, 3, 3), 2),
        ((4, 16, 28, 28), (16, 8, 3, 3), 1),
        ((1, 32, 4, 4), (64, 1, 3, 3), 1),
    ],
    ids=["few channels", "a stride", "two groups", "a small call"],
)
def test_nothing_is_left_to_a_onednn_that_is_off(x, weight, stride, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    args = LAYOUTS["channels_last"](torch.empty(x)), torch.empty(weight), None, stride, 1
    with settings.changed(kernel=None):
        assert convops.explain(convops.conv2d, *args, groups=x[1] // weight[1]).steps[0].family == "vector"


@pytest.mark.parametrize(
    ("channels", "width", "taps", "defers"),
    [(72, 56, 3, True), (144, 56, 3, False), (72, 28, 3, False), (144, 28, 5, True), (144, 28, 7, False)],
)
@sweep.with_onednn
def test_light_bfloat16_filters_defer_only_where_onednn_has_a_faster_kernel(channels, width, taps, defers):
    x, w = torch.empty(2, 9, width, channels).movedim(-1, 1), torch.empty(channels, 1, taps, taps)
    problem = convops.explain(convops.conv2d, x.bfloat16(), w.bfloat16(), groups=channels).steps[0].problem
    for instructions in (build.AVX2, build.AVX512_BF16):
        with mock.patch.object(build, "instruction_set", return_value=instructions):
            assert bool(depthwise.FAMILY.defers(problem)) == (defers and instructions == build.AVX512_BF16)


@pytest.mark.parametrize(("channels", "width", "defers"), [(72, 56, True), (144, 56, False), (72, 28, False)])
@sweep.with_onednn
def test_a_float32_3x3_on_long_rows_of_few_channels_defers_only_with_avx2(channels, width, defers):
    x, w = torch.empty(8, 56, width, channels).movedim(-1, 1), torch.empty(channels, 1, 3, 3)
    problem = convops.explain(convops.conv2d, x, w, groups=channels).steps[0].problem
    for instructions in (build.AVX2, build.AVX512_BF16):
        with mock.patch.object(build, "instruction_set", return_value=instructions):
            assert bool(depthwise.FAMILY.defers(problem)) == (defers and instructions == build.AVX2)


def test_a_dilation_far_beyond_the_input_needs_no_memory():
    x, w, far = torch.randn(2, 5, 60), torch.randn(5, 1, 3), 2**29
    output = convops.conv1d(x, w, groups=5, dilation=far, padding=far)
    torch.testing.assert_close(output, x * w[:, :, 1])
