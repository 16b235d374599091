"""The CUDA kernel families, in order of preference."""

from convops.cuda import banded, causal, depthwise, depthwise1d, gemm, vendor

FAMILIES = (
    *causal.FAMILIES,
    # Long depthwise filters are bound by arithmetic, so they go to the tensor cores.
    *banded.FAMILIES,
    # Short ones are bound by memory, so they get wide accesses and a fused epilogue.
    *depthwise1d.FAMILIES,
    *depthwise.FAMILIES,
    # Accepts every problem in its dtypes, but defers to cuDNN on plain dense ones.
    *gemm.FAMILIES,
    vendor.FAMILY,
)
