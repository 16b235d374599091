import pytest
import torch

import convops
from convops.core import settings
from convops.core.family import KernelUnavailable
from convops.cpu.linear import products
from convops.fallback import onednn
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from tests.compiler.graphs import Rewriting
from tests.cpu import sweep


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


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_long_stems_weight_gradient_is_a_matrix_product(layout):
    x, grad = (LAYOUTS[layout](torch.rand(2, channels, 40_000)) for channels in (2, 96))
    op, args = torch.ops.convops.conv_weight_grad.default, (x, grad, [3], [1], [1], [1], 1, False, x.dtype)
    assert convops.explain(op, *args).steps[0].family == "linear"
    assert_near(op(*args), reference(op, *args))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_any_convolution_is_a_matrix_product(has_kernel, monkeypatch, restart):
    monkeypatch.setattr(products, "takes", lambda _: has_kernel)
    sweep.sweep(sweep.product, 40)


def test_few_positions_take_16_bit_weights_and_filters_of_several_panels():
    x, w = torch.randn(2, 41, 3).bfloat16(), torch.randn(41, 300, 8).bfloat16()
    assert convops.explain(convops.conv_transpose1d, x, w, stride=4).steps[0].family == "linear"
    options = {"stride": 4, "activation": "elu"}
    assert_matches_reference(convops.conv_transpose1d, (x, w, torch.randn(300)), options, gradients=False)


def test_without_a_compiler_few_positions_go_to_blas(monkeypatch, restart):
    monkeypatch.setenv("CXX", "absent-compiler")
    args = torch.randn(1, 512, 6), torch.randn(512, 512, 4)
    with pytest.raises(KernelUnavailable):
        convops.conv1d(*args)
    with settings.changed(strict=False):
        assert_matches_reference(convops.conv1d, args)


@pytest.mark.parametrize(("length", "is_product"), [(4, True), (400, False)])
@pytest.mark.parametrize("op", [convops.conv1d, convops.conv_transpose1d])
def test_few_positions_leave_onednn(op, length, is_product):
    steps = convops.explain(op, torch.empty(1, 1024, length), torch.empty(1024, 1024, 4), None, 2, 1).steps
    assert {step.family == "linear" for step in steps if step.kind != "composed"} == {is_product}


@pytest.mark.parametrize(
    ("channels", "length", "route"),
    [(512, 6, "ours"), pytest.param(8, 1000, "aten", marks=sweep.with_onednn)],
)
def test_the_compiler_takes_no_overlapping_windows_for_patches(channels, length, route):
    x, w, backend = torch.randn(1, length, channels).mT, torch.randn(channels, channels, 3), Rewriting()
    compiled = torch.compile(lambda x, w: convops.conv1d(x, w), backend=backend, dynamic=False)
    assert_near(compiled(x, w.requires_grad_()), reference("conv1d", x, w))
    assert [entry.route for entry in backend.report] == [route if onednn.is_on() or route == "ours" else None]
