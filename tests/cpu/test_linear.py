import pytest
import torch

import convops
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS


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
