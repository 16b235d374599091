import random

import pytest
import torch

import convops
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from tests.compiler.graphs import Rewriting


def test_single_positions_are_a_matrix_product_unless_those_may_round(monkeypatch):
    args, products, mm = (torch.randn(64, 256, 1, 1), torch.randn(128, 256, 1, 1)), [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *matrices: products.append(1) or mm(*matrices))
    assert_matches_reference(convops.conv2d, args)
    assert len(products) == 3
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert_matches_reference(convops.conv2d, args)
    finally:
        matmul.fp32_precision = before
    assert len(products) == 3


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("size, taps", [((13,), (4,)), ((7, 9), (3, 2)), ((4, 6, 5), (2, 3, 5))])
def test_patches_are_a_matrix_product_with_any_remainder(size, taps, layout):
    rank, arrange = len(size), LAYOUTS[layout]
    x, w = arrange(torch.randn(2, 3, *size)), arrange(torch.randn(5, 3, *taps))
    y = getattr(convops, f"conv{rank}d")(x, w, stride=taps)
    with convops.use_kernel("linear"):
        options = {"stride": taps, "activation": "relu"}
        assert_matches_reference(getattr(convops, f"conv{rank}d"), (x, w, torch.randn(5)), options)
        assert_matches_reference(getattr(convops, f"conv_transpose{rank}d"), (y, w, torch.randn(3)), options)


@pytest.mark.parametrize("patch, family", [(16, "linear"), (2, "aten")])
def test_only_large_patches_leave_onednn(patch, family):
    x, w = torch.empty(2, 224, 224, 3).movedim(-1, 1), torch.empty(96, 3, patch, patch)
    assert convops.explain(convops.conv2d, x, w, stride=patch).steps[0].family == family


def test_any_convolution_is_a_matrix_product():
    for seed in range(60):
        draw = random.Random(seed)
        rank, groups = draw.randint(1, 3), draw.choice([1, 1, 2])
        taps, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
        offset, size = [draw.randint(-2, 4) for _ in taps], [draw.randint(1, 4) for _ in taps]
        inputs, outputs, batch = (draw.randint(1, 3) for _ in range(3))
        shapes = (
            (batch, groups * inputs, *[draw.randint(1, 9) for _ in taps]),
            (groups * outputs, inputs, *taps),
        )
        x, w, bias, residual = (
            draw.choice(list(LAYOUTS.values()))(torch.randn(shape, dtype=torch.float64))
            for shape in (*shapes, groups * outputs, (batch, groups * outputs, *size))
        )
        args = (x, w, bias, residual, size, stride, offset, dilation, groups, draw.random() < 0.5, "elu", 0.0)
        with convops.use_kernel("linear"):
            assert_matches_reference(torch.ops.convops.conv_forward.default, args)


@pytest.mark.parametrize(("length", "family"), [(4, "linear"), (400, "aten")])
@pytest.mark.parametrize("op", [convops.conv1d, convops.conv_transpose1d])
def test_few_positions_leave_onednn(op, length, family):
    steps = convops.explain(op, torch.empty(1, 256, length), torch.empty(256, 256, 4), None, 2, 1).steps
    assert {step.family for step in steps if step.kind != "composed"} == {family}


@pytest.mark.parametrize(("channels", "route"), [(256, "ours"), (8, "aten")])
def test_the_compiler_takes_no_overlapping_windows_for_patches(channels, route):
    x, w, backend = torch.randn(1, 4, channels).mT, torch.randn(channels, channels, 3), Rewriting()
    compiled = torch.compile(lambda x, w: convops.conv1d(x, w), backend=backend, dynamic=False)
    assert_near(compiled(x, w.requires_grad_()), reference("conv1d", x, w))
    assert [entry.route for entry in backend.report] == [route]
