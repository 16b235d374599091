import math

import pytest
import torch

import convops
from convops.core.problem import GATES
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS
from tests.cpu import sweep

pytestmark = pytest.mark.usefixtures("native")
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@pytest.mark.parametrize("kind", [sweep.causal, sweep.update], ids=lambda f: f.__name__)
def test_random_calls_match_the_reference(kind):
    sweep.sweep(kind, 120)


@pytest.mark.parametrize(
    ("taps", "dtype", "layout", "options"),
    [
        (3, torch.bfloat16, "channels_last", {"gates": GATES, "activation": "silu", "dilation": 2}),
        (5, torch.float32, "contiguous", {"dilation": 5}),
        pytest.param(
            2, torch.float16, "contiguous", {"gates": GATES[:2], "masked": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_short_filters_in_registers_match_the_reference_and_the_bits_of_panels(taps, dtype, layout, options):
    sweep.specialised_1d(taps, dtype, layout, **options)


def test_long_filters_in_phases_match_the_reference_and_the_bits_of_direct_sums():
    for taps, gates in [(9, ()), (10, GATES), (31, ()), (40, ()), (70, GATES[:1])]:
        sweep.specialised_1d(taps, torch.float32, "contiguous", gates, "silu" if gates else None, count=4)


def test_an_infinity_reaches_only_the_taps_that_read_it_in_phases():
    x, w = torch.rand(1, 3, 100), torch.rand(3, 1, 11, requires_grad=True)
    x[0, 1, -1] = math.inf
    x.requires_grad_()  # a lone weight gradient goes to the depthwise kernel
    with sweep.specialised_from(0), sweep.bound_kernels() as kernels:
        grad, _ = torch.autograd.grad(convops.conv1d(x, w, groups=3).sum(), (w, x))
    assert [kernel.macros["POLYPHASE"] for kernel in kernels] == [1, 1]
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


@pytest.mark.parametrize("op", [convops.conv1d, convops.conv_transpose1d], ids=lambda op: op.__name__)
def test_long_channels_last_filters_go_through_panels_of_several_blocks(op):
    x, w = LAYOUTS["channels_last"](torch.randn(2, 75, 300)).bfloat16(), torch.randn(75, 1, 14).bfloat16()
    options = {"groups": 75, "padding": [(9, 2)], "activation": "silu" if op is convops.conv1d else None}
    with sweep.planned_as_large(), sweep.bound_kernels() as kernels:
        assert_matches_reference(op, (x, w, torch.randn(75)), options)
    assert kernels[0].source == "causal/packed_forward.cpp" and kernels[0].plan.panel_blocks > 1
