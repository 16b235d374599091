"""What is kept away from cuDNN, and who takes it instead."""

import pytest
import torch

import convops
from convops.testing import emulate

pytest.importorskip("triton")


def explain(x, w, dtype=torch.bfloat16, **kwargs):
    op = getattr(convops, f"conv{len(x) - 2}d")
    tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape in (x, w)]
    with emulate("cuda"):
        return convops.explain(op, *tensors, **kwargs).steps


@pytest.mark.parametrize(
    ("x", "w", "kwargs", "reason"),
    [
        ((1, 16, 124, 1282, 722), (16, 16, 1, 3, 3), {}, "2 GiB"),
        ((50000, 8, 1, 3840), (16, 8, 1, 1), {}, "elements"),
        (
            (2**16, 8, 16),
            (8, 8, 1),
            {"stride": 2**10, "padding": [(2**13, 0)]},
            "elements",
        ),  # the padded copy
    ],
)
def test_the_gemm_takes_over_past_32_bit_indexing(x, w, kwargs, reason):
    for step in explain(x, w, **kwargs):
        assert step.family == "gemm"
    with convops.use_kernel("aten"), pytest.raises(RuntimeError, match=reason):
        explain(x, w, **kwargs)


def test_a_large_batch_of_ordinary_samples_stays_with_cudnn():
    assert {step.family for step in explain((4096, 64, 64, 64), (64, 64, 3, 3))} == {"aten"}


def test_aten_keeps_the_dtypes_that_the_gemm_lacks():
    assert {step.family for step in explain((50000, 8, 1, 3840), (16, 8, 1, 1), torch.float64)} == {"aten"}
