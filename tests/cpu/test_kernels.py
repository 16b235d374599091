import contextlib
import math
from unittest import mock

import pytest
import torch

import convops
from convops.core import settings
from convops.core.activations import ACTIVATIONS
from convops.core.problem import GATES
from convops.cpu import build
from convops.cpu.depthwise import sheets
from convops.ops import shortcut
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from tests.cpu import sweep

slow = pytest.mark.slow
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@pytest.fixture(autouse=True)
def _native():
    with convops.use_kernel("native"):
        yield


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


@pytest.mark.parametrize("kind", [sweep.convolution, sweep.causal, sweep.update], ids=lambda f: f.__name__)
def test_random_calls_match_the_reference(kind):
    sweep.sweep(kind, 120)


@pytest.mark.parametrize("kind", [sweep.grouped, sweep.in_pairs], ids=lambda f: f.__name__)
def test_small_groups_and_pairs_of_rows_match_the_reference(kind):
    sweep.sweep(kind, 40)


@pytest.fixture
def sheet_plans():
    """Blocks of channels give the same values, so only a count shows that sheets ran."""
    with mock.patch.object(sheets, "tile", wraps=sheets.tile) as tile:
        yield tile


def test_sheets_match_the_reference(sheet_plans):
    sweep.sweep(sweep.on_sheets, 60)
    assert sheet_plans.call_count >= 60


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_on_sheets_a_nan_reaches_neither_the_next_row_nor_the_next_channel(padding, activation, sheet_plans):
    x, w = torch.rand(2, 3, 9, 21), torch.rand(3, 1, 3, 3)
    x[0, 0, 4, -1] = x[1, 1, 5, 0] = math.nan

    def finite(op):
        leaves = [t.detach().requires_grad_() for t in (x, w)]
        output = op(*leaves, groups=3, padding=padding, activation=activation)
        return [t.isfinite() for t in (output, *torch.autograd.grad(output, leaves, torch.ones_like(output)))]

    expected = finite(lambda *args, **kwargs: reference(convops.conv2d, *args, **kwargs))
    with sweep.planned_as_large(), sweep.sheets_wherever_possible():
        assert all(map(torch.equal, finite(convops.conv2d), expected))
    assert sheet_plans.call_count == 2  # forward and backward


@pytest.mark.parametrize(
    ("width", "dtype", "layout"),
    [
        pytest.param((3, 1), torch.float32, "channels_last", id="streamed results"),
        pytest.param((5, 2), torch.float32, "channels_last", id="read in place"),
        pytest.param((7, 1), torch.bfloat16, "channels_last", id="results rounded in registers"),
        pytest.param((2, 3), torch.float16, None, id="fewer taps than the stride"),
        pytest.param((11, 2), torch.float32, None, id="several segments for each phase"),
        pytest.param((35, 1), torch.float32, None, id="runs that are half padding"),
    ],
)
def test_filters_of_one_width_match_the_reference(width, dtype, layout):
    sweep.sweep_width(width, dtype, layout, 12)


@pytest.mark.parametrize(
    ("taps", "dtype", "layout", "options"),
    [
        (3, torch.bfloat16, "channels_last", {"gates": GATES, "activation": "silu", "dilation": 2}),
        (5, torch.float32, "contiguous", {"dilation": 5}),
        pytest.param(2, torch.float16, "contiguous", {"gates": GATES[:2], "masked": True}, marks=slow),
    ],
)
def test_short_filters_in_registers_match_the_reference_and_the_bits_of_tapes(taps, dtype, layout, options):
    sweep.specialised_lines(taps, dtype, layout, **options)


def test_long_filters_in_phases_match_the_reference_and_the_bits_of_plain_tapes():
    for taps, gates in [(9, ()), (10, GATES), (31, ()), (40, ()), (70, GATES[:1])]:
        sweep.specialised_lines(taps, torch.float32, "contiguous", gates, "silu" if gates else None, count=4)


def test_an_infinity_reaches_only_the_taps_that_read_it_in_phases():
    x, w = torch.rand(1, 3, 100), torch.rand(3, 1, 11, requires_grad=True)
    x[0, 1, -1] = math.inf
    with sweep.lines_specialised_from(0):
        (grad,) = torch.autograd.grad(convops.conv1d(x, w, groups=3).sum(), w)
    assert (~grad.isfinite()).nonzero().tolist() == [[1, 0, 10]]


@both_layouts
@pytest.mark.parametrize(("taps", "dilation"), [(31, 1), (3, 16)])
def test_a_long_span_gives_the_bits_of_decoding(layout, taps, dilation):
    x, w, bias = LAYOUTS[layout](torch.randn(2, 19, 250)), torch.randn(19, taps), torch.randn(19)
    state, options = torch.zeros(2, 19, dilation * (taps - 1)), {"dilation": dilation, "activation": "gelu"}
    steps = [
        convops.causal_conv1d_update(some, state, w, bias, **options) for some in x.split([1, 9, 240], 2)
    ]
    assert torch.equal(torch.cat(steps, 2), convops.causal_conv1d(x, w, bias, **options))


def test_drafts_in_one_pass():
    sweep.drafts(6, 3, "contiguous", (torch.bfloat16, torch.float32))


@pytest.mark.parametrize(
    ("columns", "taps", "layout", "dtypes"),
    [
        (4, 4, "contiguous", (torch.bfloat16, torch.bfloat16)),
        (7, 2, "contiguous", (torch.float32, torch.float32)),
        (3, 4, "channels_last", (torch.bfloat16, torch.float32)),
    ],
)
def test_decoding_in_registers(columns, taps, layout, dtypes):
    sweep.decode(columns, taps, layout, dtypes)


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


@both_layouts
@pytest.mark.parametrize(
    ("op", "size", "taps", "kwargs"),
    [
        (convops.conv2d, (30, 37), (1, 3, 3), {"groups": 40, "padding": 1}),
        (convops.causal_conv1d, (900,), (4,), {"dilation": 2}),
    ],
    ids=["tiles", "lines"],
)
def test_every_thread_count_gives_the_same_bits(layout, op, size, taps, kwargs):
    tensors = (LAYOUTS[layout](torch.randn(3, 40, *size)), torch.randn(40, *taps), torch.randn(40))
    results = []
    with sweep.planned_as_large():
        for count in (1, 2, 5):
            with threads(count):
                results.append(with_gradients(op, *tensors, **kwargs, activation="silu"))
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


@both_layouts
@pytest.mark.parametrize("op", ["tiles", "lines"])
def test_a_sum_of_a_million_positive_terms_keeps_its_digits(layout, op):
    x, w = LAYOUTS[layout](torch.rand(1, 2, 2**20)), torch.ones(2, 1, 3, requires_grad=True)
    output = (
        convops.conv1d(x, w, groups=2, stride=2) if op == "tiles" else convops.causal_conv1d(x, w, dilation=2)
    )
    (grad,) = torch.autograd.grad(output, w, torch.full_like(output, 0.3))
    last_taps = x[0, :, 2::2] if op == "tiles" else x[0]
    assert_near(grad[:, 0, -1], last_taps.double().sum(1) * 0.3)


@pytest.mark.parametrize("strides", [(2**31 + 5, 64, 1), (2**31 + 5, 1, 16), (64, 2**27 + 2**24, 1)], ids=str)
def test_offsets_pass_2_to_the_31(strides):
    x = torch.empty_strided((2, 16, 64), strides, dtype=torch.bfloat16)  # few of its pages are ever touched
    x.copy_(torch.randn(x.shape))
    w = torch.randn(16, 1, 3).bfloat16()
    assert_matches_reference(convops.conv1d, (x, w), {"groups": 16, "stride": 2})
    assert_matches_reference(convops.causal_conv1d, (x, w), {"dilation": 2})


@both_layouts
@pytest.mark.parametrize("op", [convops.conv2d, convops.conv_transpose2d], ids=lambda op: op.__name__)
def test_an_image_of_one_column_runs_along_its_height(layout, op):
    x, w = LAYOUTS[layout](torch.randn(2, 19, 70, 1)), torch.randn(19, 1, 5, 1)
    assert_matches_reference(op, (x, w, torch.randn(19)), {"groups": 19, "padding": (2, 0)})


@pytest.mark.parametrize(
    ("x", "weight", "family"),
    [
        ((4, 32, 28, 28), (64, 1, 3, 3), "vector"),
        ((4, 128, 28, 28), (128, 4, 3, 3), "vector"),
        ((4, 16, 28, 28), (16, 8, 3, 3), "aten"),
        ((4, 512, 28, 28), (512, 16, 3, 3), "aten"),
        ((1, 32, 4, 4), (64, 1, 3, 3), "aten"),
    ],
    ids=["a multiplier", "groups of 4", "two groups", "groups of 16", "a small call"],
)
def test_small_groups_are_ours_where_they_fill_the_lanes(x, weight, family):
    with settings.changed(kernel=None):
        report = convops.explain(
            convops.conv2d, torch.empty(x), torch.empty(weight), groups=x[1] // weight[1]
        )
    assert {step.family for step in report.steps if step.kind != "composed"} == {family}


def test_few_channels_defer_to_onednn_only_where_it_wins():
    x, w = LAYOUTS["channels_last"](torch.randn(1, 3, 128, 128)), torch.randn(3, 1, 3, 3)
    with settings.changed(kernel=None):
        steps = convops.explain(convops.conv2d, x, w, groups=3).steps
        assert [step.family for step in steps] == ["aten", "vector"]
        assert convops.explain(convops.conv2d, x.contiguous(), w, groups=3).steps[0].family == "vector"
        assert convops.explain(convops.conv2d, x, w, groups=3, activation="relu").steps[0].family == "vector"
        x, w = torch.empty(8, 64, 64, 64).permute(0, 3, 1, 2), torch.empty(64, 1, 3, 3)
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


@pytest.mark.parametrize(("channels", "width", "defers"), [(72, 56, True), (144, 56, False), (72, 28, False)])
def test_light_bfloat16_filters_defer_only_where_onednn_has_a_faster_kernel(channels, width, defers):
    x, w = (
        torch.randn(2, 6, width, channels).bfloat16().movedim(-1, 1),
        torch.randn(channels, 1, 3, 3).bfloat16(),
    )
    options = {"padding": 1, "groups": channels}
    family = "aten" if defers and build.instruction_set() == build.AVX512_BF16 else "vector"
    with settings.changed(kernel=None):
        assert convops.explain(convops.conv2d, x, w, **options).steps[0].family == family
        assert_matches_reference(convops.conv2d, (x, w), options)


@pytest.mark.parametrize("op", [convops.conv1d, convops.conv_transpose1d], ids=lambda op: op.__name__)
@pytest.mark.parametrize("stride", [1, 3])
def test_wide_uneven_padding_through_aten(op, stride):
    x, w = LAYOUTS["channels_last"](torch.randn(2, 8, 50)), torch.randn(8, 4, 40)
    with convops.use_kernel("aten"):
        assert_matches_reference(op, (x, w), {"groups": 2, "stride": stride, "padding": [(24, 19)]})


def test_a_dilation_far_beyond_the_input_needs_no_memory():
    x, w, far = torch.randn(2, 5, 60), torch.randn(5, 1, 3), 2**29
    output = convops.conv1d(x, w, groups=5, dilation=far, padding=far)
    torch.testing.assert_close(output, x * w[:, :, 1])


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
