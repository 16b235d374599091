"""The banded family's values and routes. Each case spans several patches, steps or programs."""

import pytest
import torch

import convops
from convops.cuda.banded import plans
from convops.ops import shortcut
from convops.testing import emulate, reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.cuda.interpreter import ends_of_grids
from convops.testing.layouts import LAYOUTS, channels_last
from tests.targets import Target

ops = torch.ops.convops

TARGETS = [Target("cuda", "banded", emulated=True)] + [Target("cuda", "banded")] * torch.cuda.is_available()


@pytest.fixture(params=TARGETS, ids=str)
def randn(request):
    """Forces the family, and makes 16-bit tensors for it."""
    with request.param.active():
        yield lambda *shape, dtype=torch.bfloat16: request.param.randn(*shape, dtype=dtype)


def geometry(offset, channels):
    return [1] * len(offset), offset, [1] * len(offset), channels


def primitives(x, w, y, offset):
    """The three calls that relate these tensors."""
    shared = geometry(offset, len(w))
    return [
        (ops.conv_forward, (x, w, None, None, y.shape[2:], *shared, False, None, 0.0)),
        (ops.conv_adjoint, (y, w, None, None, x.shape[2:], *shared, False, None, 0.0)),
        (ops.conv_weight_grad, (x, y, w.shape[2:], *shared, False, w.dtype)),
    ]


# (batch, channels), the size of x, taps, offset, the size of y
CASES = {
    "ragged rows": ((13, 8), [499], [31], [15], [499]),
    "ragged rows of two lengths": ((7, 8), [131], [16], [-3], [110]),
    "ragged rows, too few to stack": ((1, 8), [4321], [31], [30], [4321]),
    "enough channels to need no partial sums": ((4, 264), [40], [16], [8], [40]),
    "aligned rows": ((8, 3), [1048], [33], [32], [1040]),
    "rows that need a copy": ((8, 3), [77], [20], [9], [75]),
    "a long filter, read from a table": ((8, 2), [2048], [150], [149], [2048]),
    "a filter longer than the rows": ((8, 2), [40], [150], [70], [48]),
    "planes, read from a table": ((16, 2), [36, 56], [13, 13], [6, 6], [36, 56]),
    "planes smaller than the filter": ((16, 2), [14, 14], [27, 27], [13, 13], [14, 14]),
    "several blocks of taps": ((3, 2), [20, 28], [35, 34], [20, 3], [17, 36]),
    "odd planes, cropped": ((8, 2), [21, 37], [5, 9], [-2, -9], [22, 19]),
    "windows wholly in the padding": ((8, 2), [8, 16], [4, 4], [40, -50], [9, 24]),
}


def tensors(randn, case, dtype=torch.bfloat16):
    leading, x_size, taps, offset, y_size = CASES[case]
    shapes = (*leading, *x_size), (leading[1], 1, *taps), (*leading, *y_size)
    return *(randn(*shape, dtype=dtype) for shape in shapes), offset


@pytest.mark.parametrize("case", CASES)
def test_primitives_match_the_reference(randn, case):
    for op, args in primitives(*tensors(randn, case)):
        assert_matches_reference(op, args, gradients=False)


def test_fp16_sums_in_fp32(randn):
    for op, args in primitives(*tensors(randn, "ragged rows", torch.float16))[::2]:
        assert_near(op(*args), reference(op, *args), 2.0**-11)  # one rounding


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_with_an_epilogue(randn, layout):
    shapes = (8, 8, 9, 24), (8, 1, 4, 7), (8,), (8, 8, 9, 24)
    x, w, bias, residual = (LAYOUTS[layout](randn(*shape)) for shape in shapes)
    options = {"padding": "same", "groups": 8, "residual": residual, "activation": "leaky_relu"}
    assert_matches_reference(convops.conv2d, (x, w, bias), options, gradients=False)
    op, args = primitives(x, w, residual, [1, 3])[2]
    assert_matches_reference(op, args, gradients=False)


def test_gradients_of_ragged_rows_with_a_wider_epilogue(randn):
    bias, residual = randn(8, dtype=torch.float32), randn(8, 8, 75, dtype=torch.float32)
    options = {"padding": "causal", "groups": 8, "residual": residual, "activation": "silu"}
    assert_matches_reference(convops.conv1d, (randn(8, 8, 75), randn(8, 1, 31), bias), options)


@pytest.mark.parametrize(
    ("case", "variant"),
    [("ragged rows", 2), ("a long filter, read from a table", 1), ("planes, read from a table", 2)],
)
def test_other_tilings_agree(randn, monkeypatch, request, case, variant):
    usual = plans.tilings
    monkeypatch.setattr(plans, "tilings", lambda problem: usual(problem)[: variant + 1][-1:])
    shortcut.forget()
    request.addfinalizer(shortcut.forget)
    for op, args in primitives(*tensors(randn, case))[::2]:
        assert_matches_reference(op, args, gradients=False)


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize(
    ("leading", "size", "taps", "offset"),
    [((8, 8), [43], [31], [15]), ((8, 1), [10, 18], [5, 9], [2, 4]), ((8, 1), [7, 9], [5, 5], [2, 2])],
    ids=["ragged", "planes", "copied"],
)
def test_a_non_finite_input_reaches_only_its_windows(randn, value, leading, size, taps, offset):
    x, w, y = randn(*leading, *size), randn(leading[1], 1, *taps), randn(*leading, *size)
    x[1, 0].view(-1)[-1] = value  # beside the next channel, and where the last patch overhangs
    for op, args in primitives(x, w, y, offset)[::2]:
        actual, expected = op(*args).cpu(), reference(op, *args)
        finite = expected.isfinite()
        assert 0 < (~finite).sum() < w[0].numel()
        torch.testing.assert_close(actual[~finite].double(), expected[~finite], equal_nan=True)
        assert_near(actual[finite], expected[finite])


def test_relu_keeps_a_nan(randn):
    x = randn(8, 1, 64)
    x[0, 0, 40] = float("nan")
    output = convops.conv1d(x, randn(1, 1, 16), padding="causal", activation="relu")
    assert output.isnan().nonzero().tolist() == [[0, 0, i] for i in range(40, 56)]


@pytest.mark.parametrize(
    ("shape", "taps"),
    [((8, 2**16 + 8, 4099), [31]), ((8, 1, 2**28 + 64), [31]), ((8, 2**16 + 8, 64, 72), [3, 13])],
    ids=["ragged", "one channel", "planes"],
)
def test_the_last_outputs_past_32_bits(shape, taps):
    """Only the ends of the grid run, so the rest of each tensor is never touched."""
    x, w = torch.empty(shape, dtype=torch.bfloat16), torch.randn(shape[1], 1, *taps).bfloat16()
    tail = x[:, -1:, ..., -1024:]
    tail.normal_()
    offset = [n - 1 for n in taps]
    op, args = primitives(x, w, x, offset)[0]
    with ends_of_grids() as furthest, convops.use_kernel("banded"):
        actual = op(*args)
    assert furthest["input"] == furthest["output"] == x.numel() - 1 >= 2**31
    expected = reference(op, *primitives(tail, w[-1:], tail, offset)[0][1])
    assert_near(actual[-1, -1].flatten()[-64:], expected[-1, -1].flatten()[-64:])


@pytest.mark.parametrize(("size", "taps"), [([4099], [31]), ([64, 72], [3, 13])], ids=["ragged", "planes"])
def test_the_last_weight_gradient_past_32_bits(size, taps):
    x, w = torch.empty(8, 2**16 + 8, *size, dtype=torch.bfloat16), torch.empty(2**16 + 8, 1, *taps).bfloat16()
    tail, offset = x[:, -1:].normal_(), [n // 2 for n in taps]
    op, args = primitives(x, w, x, offset)[2]
    with ends_of_grids() as furthest, convops.use_kernel("banded"):
        actual = op(*args)
    assert furthest["input"] >= 2**31
    assert_near(actual[-1:], reference(op, *primitives(tail, w[-1:], tail, offset)[2][1]))


def test_the_layout_copies_past_32_bits():
    x = torch.empty(8, 2**20 + 8, 256, dtype=torch.bfloat16).transpose(1, 2)
    with ends_of_grids() as furthest, convops.use_kernel("banded"):
        convops.conv1d(x, torch.ones(256, 1, 31).bfloat16(), padding="same", groups=256)
    assert furthest["input"] == furthest["output"] == furthest["scratch"] == x.numel() - 1 >= 2**31


def steps(shape, taps, arrange=lambda x: x, dtype=torch.bfloat16, weight_dtype=None, **options):
    x = arrange(torch.empty(shape, dtype=dtype, device="meta")).requires_grad_()
    w = torch.empty(shape[1], 1, *taps, dtype=weight_dtype or dtype, device="meta", requires_grad=True)
    conv = getattr(convops, f"conv{len(taps)}d")
    with emulate("cuda"):
        found = convops.explain(conv, x, w, padding="same", groups=shape[1], **options).steps
    return [step for step in found if step.kind != "composed"]


@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((32, 1024, 499), [31], {}),
        ((1, 512, 30000), [16], {}),
        ((8, 256, 4096), [257], {"arrange": channels_last}),
        ((64, 128, 56, 56), [31, 31], {}),
        ((64, 512, 14, 14), [27, 27], {}),
        ((64, 1024, 7, 7), [13, 13], {}),
        ((32, 128, 56, 56), [13, 13], {"arrange": channels_last}),
    ],
)
def test_long_filters_take_this_route(shape, taps, options):
    taken = {step.op: step.family for step in steps(shape, taps, **options)}
    assert taken == dict.fromkeys(["conv_forward", "conv_adjoint", "conv_weight_grad"], "banded")


@pytest.mark.parametrize(
    ("shape", "taps", "options", "reason"),
    [
        ((32, 64, 512), [4], {}, "4 taps is bound by memory"),
        ((32, 64, 512), [31], {"stride": 2}, "stride 1"),
        ((32, 64, 512), [31], {"dilation": 2}, "dilation 1"),
        ((32, 64, 512), [31], {"dtype": torch.float32}, "not torch.float32"),
        ((32, 64, 512), [31], {"weight_dtype": torch.float32}, "round a torch.float32 weight"),
        ((32, 64, 512), [31], {"arrange": channels_last}, "do not pay for a copy"),
        ((1, 64, 8, 8), [7, 7], {}, "multiply-adds an output"),
        ((2, 8, 16, 16, 16), [7, 7, 7], {}, "1d and 2d"),
    ],
)
def test_other_problems_pass_with_a_reason(shape, taps, options, reason):
    assert reason in dict(steps(shape, taps, **options)[0].passed_over)["banded"]
