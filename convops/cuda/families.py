"""The CUDA kernel families, in order of preference."""

from convops.cuda import banded, depthwise, gemm, long, short, vendor
from convops.fallback import aten

_FAMILIES = (
    # Long depthwise filters are bound by arithmetic, so they go to the tensor cores.
    banded.FAMILY,
    # Short ones are bound by memory, so they get wide accesses and a fused epilogue.
    *short.FAMILIES,
    depthwise.FAMILY,
    # Accepts every problem in its dtypes, but defers to cuDNN wherever that is safe.
    *gemm.FAMILIES,
    long.FAMILY,
    *vendor.FAMILIES,
)
FAMILIES = (*_FAMILIES, aten.joint_backward(vendor.POLICY, _FAMILIES))
