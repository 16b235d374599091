"""The depthwise1d family on shapes that the shared suite is too small to reach."""

import pytest
import torch

import convops
from convops.core import settings
from convops.cuda.short import FAMILIES
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.cuda.interpreter import ends_of_grids
from convops.testing.layouts import LAYOUTS
from tests.targets import TARGETS

ops = torch.ops.convops
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@pytest.fixture(params=[t for t in TARGETS if t.backend == "cuda" and t.kernel], ids=str)
def target(request):
    with request.param.active(), convops.use_kernel("depthwise1d"):
        yield request.param


def operands(target, layout, shape, taps, dtype=torch.bfloat16):
    x, channels = LAYOUTS[layout](target.randn(*shape, dtype=dtype)), shape[1]
    return x, target.randn(channels, 1, taps, dtype=dtype), target.randn(channels, dtype=dtype)


def exact(*tensors):
    """Small integers, whose sums no dtype rounds, so that a single wrong element shows."""
    return [tensor.copy_(tensor.round()) for tensor in tensors]


def assert_exact(x, w, b, padding, dilation=1, arrange_grad=None):
    leaves = [t.requires_grad_() for t in exact(x, w.float(), b.float())]
    wide = [t.detach().cpu().double().requires_grad_() for t in leaves]
    kwargs = {"padding": (padding,), "dilation": dilation, "groups": len(w)}
    y, expected = convops.conv1d(*leaves, **kwargs), reference(convops.conv1d, *wide, **kwargs)
    grad = torch.randint_like(y, -2, 3)
    grad = arrange_grad(grad) if arrange_grad else grad
    found = (y, *torch.autograd.grad(y, leaves, grad))
    known = (expected, *torch.autograd.grad(expected, wide, grad.cpu().double()))
    for got, wanted in zip(found, known, strict=True):
        assert torch.equal(got.cpu().double(), wanted)


@pytest.mark.parametrize(
    ("taps", "padding", "dtype"),
    [(4, (3, 0), torch.bfloat16), (3, (2, 2), torch.float16), (3, (0, 1), torch.float32)],
    ids=["in phase", "shifted", "shifted fp32"],
)
def test_rows_of_every_length_and_alignment(target, taps, padding, dtype):
    for length in (*range(3, 52, 3), 16, 203, 1000, 1003, 1536):
        assert_exact(*operands(target, "contiguous", (3, 9, length), taps, dtype), padding)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("channels_last", (3, 520, 150)),
        ("channels_last", (70, 24, 9)),
        ("channel_slice", (2, 70, 45)),
        ("contiguous", (600, 64, 24)),
        ("contiguous", (2, 520, 4099)),
    ],
    ids=str,
)
def test_several_tiles_in_every_dimension(target, layout, shape):
    assert_exact(*operands(target, layout, shape, 4), (3, 0))


@both_layouts
@pytest.mark.parametrize(
    ("taps", "dilation", "padding"),
    [(1, 1, (0, 9)), (8, 1, (4, 3)), (4, 3, (9, 0)), (2, 2, (-5, 30)), (3, 1, (21, -4))],
)
def test_any_offset_and_size(target, layout, taps, dilation, padding):
    assert_exact(*operands(target, layout, (2, 8, 90), taps), padding, dilation)


@both_layouts
@pytest.mark.parametrize("other", ["contiguous", "channels_last", "expanded"])
def test_grad_output_lies_as_it_likes(target, layout, other):
    assert_exact(*operands(target, layout, (2, 72, 80), 4), (3, 0), arrange_grad=LAYOUTS[other])


@both_layouts
def test_the_epilogue_is_fused_and_the_activation_recomputed(target, layout):
    x, w, b = operands(target, layout, (2, 16, 301), 5)
    kwargs = {"padding": 1, "groups": 16, "activation": "silu"}
    steps = convops.explain(convops.conv1d, x, w, b, **kwargs).steps
    assert [(step.op, step.family) for step in steps] == [
        ("conv_forward", "depthwise1d"),
        ("conv_backward", "depthwise1d"),
    ]
    target.check(convops.conv1d, x, w, b, **kwargs)
    residual = LAYOUTS[layout](target.randn(2, 16, 303))
    assert_matches_reference(
        convops.conv_transpose1d, (x, w, b), kwargs | {"residual": residual}, gradients=False
    )


@both_layouts
@pytest.mark.parametrize("length", [64, 67])
def test_a_nan_reaches_only_the_windows_and_the_taps_that_hold_it(target, layout, length):
    x, w, b = operands(target, layout, (2, 8, length), 4)
    x[0, 3, -1] = x[1, 5, 20] = torch.nan
    y = convops.conv1d(x, w.requires_grad_(), b, padding="causal", groups=8)
    assert y.isnan().nonzero().tolist() == [[0, 3, length - 1]] + [[1, 5, t] for t in range(20, 24)]
    (grad,) = torch.autograd.grad(y, w, torch.ones_like(y))
    assert grad[:, 0].isnan().nonzero().tolist() == [[3, 3]] + [[5, k] for k in range(4)]


@both_layouts
def test_every_tiling_gives_the_same_results(target, layout):
    x, w, b = operands(target, layout, (3, 520, 1003), 4)
    tensors = exact(torch.randn_like(x), x, w.float(), b.float())
    args = (*tensors, [1], [3], [1], 520, None, 0.0, [True] * 3)
    step = convops.explain(ops.conv_backward, *args).steps[0]
    (family,) = [family for family in FAMILIES if step.op in family.ops]
    expected, emulator = ops.conv_backward(*args), settings.current().emulator
    for launch in family.variants(step.problem):
        results = [torch.empty_like(result) for result in expected]
        emulator.run(launch, step.problem, (*tensors, *results)) if emulator else launch(*tensors, *results)
        assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize(
    ("kwargs", "taps", "reason"),
    [({"stride": 2}, 3, "stride 1"), ({}, 9, "not 9 over 8"), ({"dilation": 5}, 3, "not 3 over 10")],
)
def test_it_says_why_it_declines(target, kwargs, taps, reason):
    with pytest.raises(RuntimeError, match=reason):
        convops.conv1d(*operands(target, "contiguous", (1, 2, 30), taps), groups=2, **kwargs)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((1, 1, 2**31 + 4099), (0, 1, 2)),
        ((65540, 8, 4096), (0, 1, 2)),
        ((1, 1536, 1399013), (0, 2, 1)),
        ((2**24, 8, 17), (0, 2, 1)),
    ],
    ids=str,
)
def test_the_last_elements_past_32_bits(shape, order):
    """Only the ends of each grid run, so the rest of each tensor is never touched."""
    x = torch.empty_permuted(shape, order, dtype=torch.bfloat16)
    w, b, tail = torch.randn(shape[1], 1, 4), torch.randn(shape[1]), x[-1:, -1:, -12:].normal_()

    def results(call, x, w, b):
        geometry = ([1], [3], [1], len(w))
        y = call(ops.conv_forward, x, w, b, None, x.shape[2:], *geometry, x.stride(1) == 1, None, 0.0)
        grad_x = call(ops.conv_backward, x, x, w, b, *geometry, None, 0.0, [True, False, False])[0]
        return y[-1, -1, -8:], grad_x[-1, -1, -8:]

    with ends_of_grids(40), convops.use_kernel("depthwise1d"):
        found = results(lambda op, *args: op(*args), x, w, b)
    for got, wanted in zip(found, results(reference, tail, w[-1:], b[-1:]), strict=True):
        assert_near(got, wanted)
