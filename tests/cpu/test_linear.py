import torch

import convops
from convops.testing.compare import assert_matches_reference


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
