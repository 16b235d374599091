"""The implicit GEMM, which runs any convolution in fp16, bf16 or fp32."""

from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family
from convops.core.problem import Conv, WeightGrad
from convops.cuda import limits, vendor
from convops.cuda.gemm import convolve_plan, correlate_plan


def _defers(problem: Conv | WeightGrad) -> str | None:
    if not vendor.unsafe(problem):
        return "cuDNN is safe at this size, and no timing has shown this kernel to be faster"
    if not limits.has_tensor_cores(problem.arch):
        return f"Triton has no tensor-core products for {problem.arch}"
    return None


FAMILIES = tuple(
    Family("gemm", ops, plans.plan, limits.unsupported_dtype, _defers, plans.variants)
    for ops, plans in (((FORWARD, ADJOINT), convolve_plan), ((WEIGHT_GRAD,), correlate_plan))
)
