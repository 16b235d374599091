"""The implicit GEMM, which runs any convolution in fp16, bf16 or fp32."""

from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family
from convops.cuda import limits
from convops.cuda.gemm import convolve_plan, correlate_plan, preference

FAMILIES = tuple(
    Family("gemm", ops, plans.plan, limits.unsupported_dtype, preference.defers, plans.variants)
    for ops, plans in (((FORWARD, ADJOINT), convolve_plan), ((WEIGHT_GRAD,), correlate_plan))
)
