"""The six convolutions against the reference, on every target."""

import pytest
import torch

import convops
from convops.core.activations import ACTIVATIONS
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
# (input channels, output channels, groups)
GROUPINGS = {"dense": (3, 5, 1), "grouped": (4, 6, 2), "depthwise": (5, 5, 5), "multiplier": (2, 4, 2)}
SIZES = {1: (13,), 2: (6, 7), 3: (3, 4, 5)}
TAPS = {1: (4,), 2: (3, 2), 3: (2, 1, 3)}


def arguments(target, rank, grouping, transposed=False, dtype=torch.float32, batch=2):
    inputs, outputs, groups = GROUPINGS[grouping]
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    op = getattr(convops, f"conv{'_transpose' * transposed}{rank}d")
    shapes = (batch, inputs, *SIZES[rank]), (*channels, *TAPS[rank]), (outputs,)
    return op, [target.randn(*shape, dtype=dtype) for shape in shapes], groups


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_stride_dilation_and_groups(target, rank, grouping, transposed):
    op, tensors, groups = arguments(target, rank, grouping, transposed)
    extra = {"output_padding": (1, 0, 2)[:rank]} if transposed else {}
    steps = {"stride": (2, 1, 3)[:rank], "dilation": (2, 3, 1)[:rank]}
    target.check(op, *tensors, padding=(1, 2, 0)[:rank], groups=groups, **steps, **extra)


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("grouping", ["dense", "depthwise"])
@pytest.mark.parametrize(
    ("padding", "stride"),
    [
        ("valid", 1),
        ("same", 1),
        ("same", (2, 3)),
        ("same_lower", 2),
        ("causal", 1),
        ("causal", 2),
        (((2, 0), (0, 3)), 1),
        (((-1, 2), (3, -2)), 2),
        (((-3, -1), 1), 1),
        (((0, 1), (-8, 9)), 1),
    ],
    ids=str,
)
def test_every_form_of_padding(target, padding, stride, grouping, transposed):
    op, tensors, groups = arguments(target, 2, grouping, transposed, batch=1)
    if padding == ((-3, -1), 1) and not transposed:
        tensors[1] = tensors[1][:, :, :2]
    target.check(op, *tensors, stride, padding, groups=groups)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("rank", "padding"), [(1, "causal"), (1, ((-2, 3),)), (2, "same"), (3, (1, 2, 0))], ids=str
)
def test_padding_modes(target, rank, padding, mode):
    op, (x, w, b), groups = arguments(target, rank, "depthwise", batch=1)
    target.check(op, LAYOUTS["channels_last"](x), w, b, 1, padding, groups=groups, padding_mode=mode)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("rank", "grouping", "residual"), [(1, "depthwise", 0), (2, "depthwise", 0), (1, "dense", 1)]
)
def test_epilogue(target, rank, grouping, residual, activation):
    op, tensors, groups = arguments(target, rank, grouping)
    kwargs = {"padding": "same", "groups": groups, "activation": activation, "negative_slope": 0.2}
    if residual:
        kwargs["residual"] = LAYOUTS["permuted"](target.randn(2, len(tensors[2]), *SIZES[rank]))
    target.check(op, *tensors, **kwargs)
    assert_matches_reference(op, tensors, kwargs, gradients=False)  # inference always fuses


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("rank", [1, 2])
def test_depthwise_residual(target, rank, transposed):
    op, tensors, groups = arguments(target, rank, "depthwise", transposed)
    residual = LAYOUTS["sliced"](torch.randn_like(tensors[0]))
    target.check(op, *tensors, padding="same", groups=groups, residual=residual, activation="relu")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", ["conv1d", "conv2d", "conv_transpose3d"])
@pytest.mark.slow_on_triton
def test_single_positions(target, op, layout):
    ones = [1] * int(op[-2])
    x, residual = (LAYOUTS[layout](target.randn(3, channels, *ones)) for channels in (5, 4))
    w = LAYOUTS[layout](target.randn(*((5, 4) if "transpose" in op else (4, 5)), *ones))
    target.check(getattr(convops, op), x, w)
    target.check(getattr(convops, op), x, w, target.randn(4), stride=2, residual=residual, activation="relu")


def test_leaky_relu_with_a_negative_slope(target):
    op, tensors, groups = arguments(target, 1, "depthwise")
    target.check(op, *tensors, groups=groups, activation="leaky_relu", negative_slope=-0.5)


MIXTURES = [(1, 1, 1), (2, 2, 2), (2, 0, 0), (1, 2, 0), (0, 1, 2)]


# Depthwise 1d and 2d have kernels of their own. Grouped ones share theirs, so their ranks take turns.
@pytest.mark.parametrize(
    ("dtypes", "rank", "grouping"),
    [(dtypes, rank, "depthwise") for dtypes in MIXTURES for rank in (1, 2)]
    + [(dtypes, 1 + i % 2, "grouped") for i, dtypes in enumerate(MIXTURES)],
    ids=str,
)
@pytest.mark.slow_on_triton
def test_dtypes_mix(target, dtypes, rank, grouping):
    op, tensors, groups = arguments(target, rank, grouping)
    tensors = [tensor.to(FLOATS[i]) for tensor, i in zip(tensors, dtypes, strict=True)]
    (output,), _ = assert_matches_reference(
        op, tensors, {"padding": 1, "groups": groups, "activation": "silu"}
    )
    assert output.dtype == tensors[0].dtype


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rank", "grouping"), [(1, "depthwise"), (2, "depthwise"), (3, "depthwise"), (2, "grouped")]
)
@pytest.mark.slow_on_triton
def test_any_strides(target, rank, grouping, layout):
    op, tensors, groups = arguments(target, rank, grouping, batch=1 + (layout != "odd_unit_strides"))
    arrange = LAYOUTS[layout]
    kwargs = {"padding": "same", "groups": groups}
    assert_matches_reference(op, [arrange(t) for t in tensors], kwargs)
    assert_matches_reference(op, tensors, kwargs, arrange_grad=arrange)


def test_an_empty_batch_needs_nothing_to_wrap_round(target):
    x, w = target.randn(0, 2, 1), target.randn(3, 2, 2)
    target.check(convops.conv1d, x, w, padding=((2, -1),), padding_mode="circular")


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
def test_unbatched_input(target, transposed):
    op, (x, w, b), groups = arguments(target, 2, "grouped", transposed)
    target.check(op, x[0], w, b, padding="same", groups=groups, residual=target.randn(6, *SIZES[2]))


@pytest.mark.parametrize(
    ("op", "x", "w", "padding"),
    [
        (convops.conv2d, (0, 3, 5, 5), (4, 3, 3, 3), 1),
        (convops.conv2d, (3, 0, 5, 5), (4, 0, 3, 3), 0),
        (convops.conv1d, (2, 3, 0), (4, 3, 2), 2),
        (convops.conv1d, (2, 3, 0), (4, 3, 2), "same"),
        (convops.conv_transpose2d, (2, 3, 2, 2), (3, 4, 1, 1), 1),
        (convops.conv_transpose1d, (2, 0, 5), (0, 4, 3), 0),
    ],
)
def test_empty_tensors(target, op, x, w, padding):
    target.check(op, target.randn(*x), target.randn(*w), target.randn(4), padding=padding, activation="tanh")


@pytest.mark.parametrize("grouping", ["grouped", "depthwise"])
def test_primitives_take_any_rank(target, grouping):
    inputs, outputs, groups = GROUPINGS[grouping]
    x, w = target.randn(1, inputs, 2, 2, 3, 2), target.randn(outputs, inputs // groups, 2, 1, 2, 2)
    geometry = [2, 2, 2, 1], [1, 1, 2, 1], [1, 0, 1, 0], [1, 1, 1, 1], groups
    target.check(torch.ops.convops.conv_forward, x, w, None, None, *geometry, True, "silu", 0.0)
