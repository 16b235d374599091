"""When the GEMM leaves a problem to cuDNN by default.

The two are compared by a model, which measured selection overrides. A route takes the longer of its
arithmetic and of one pass over its tensors, and then any further passes that it needs. Our product is taken
to be slower than cuDNN's by the published gap, so we win only by the passes that cuDNN needs and we do not:
a padded copy, and one each for the bias, the residual and the activation. Both copy a channels-first
input to channels-last, so that is left out.
"""

from __future__ import annotations

import math

from convops.core.problem import Conv, Spec, WeightGrad
from convops.cuda.gemm import tiling
from convops.fallback import aten

# Round figures for an H100: what a copy and a large 16-bit matrix product sustain.
_BYTES_PER_SECOND = 3.0e12
_MULTIPLY_ADDS_PER_SECOND = 3.0e14
# PyTorch's own Triton convolution took 1.35 times cuDNN's time on a dense channels-last problem
# (pytorch/pytorch#174752). The rest is a margin for one figure standing in for all shapes.
_GAP = 1.5
# Below this, launches take longer than the work, and cuDNN's come from C++.
_SHORTEST_SECONDS = 10e-6
# From this width a group fills a tile of cuDNN's, which then runs it as well as a dense problem.
_WIDE_GROUP = 64


def _bytes(spec: Spec | None) -> int:
    return 0 if spec is None else spec.numel * spec.dtype.itemsize


def _passes_saved(problem: Conv | WeightGrad) -> int:
    """The bytes that the ATen route moves around cuDNN's kernel."""
    x, _, _ = problem.xwy
    moved = 2 * _bytes(x) if any(frame.before or frame.after for frame in aten.frames(problem)) else 0
    if isinstance(problem, Conv):
        steps = (problem.bias, problem.residual, problem.activation)
        moved += 2 * _bytes(problem.output) * sum(step is not None for step in steps)
    return moved


def _product_seconds(problem: Conv | WeightGrad) -> float:
    """What cuDNN's kernel is taken to need."""
    x, w, y = problem.xwy
    arithmetic = y.numel * math.prod(w.shape[1:]) * (x.dtype.itemsize // 2) / _MULTIPLY_ADDS_PER_SECOND
    return max(arithmetic, (_bytes(x) + _bytes(w) + _bytes(y)) / _BYTES_PER_SECOND)


def defers(problem: Conv | WeightGrad) -> str | None:
    if problem.groups > 1 and max(tiling.Grouping.of(problem).group) < _WIDE_GROUP:
        return None  # bundles keep our accesses wide however narrow the groups are
    if problem.depthwise:
        return None  # of a single channel; cuDNN would be free to use TF32
    if not tiling.arithmetic(problem).tensor_cores:
        return "exact fp32 products cannot use the tensor cores, and cuDNN has tuned kernels for them"
    saved, product = _passes_saved(problem) / _BYTES_PER_SECOND, _product_seconds(problem)
    if not saved:
        return "published figures put cuDNN ahead on plain dense problems"
    if product + saved < _SHORTEST_SECONDS:
        return "the problem is too small to hide Triton's launch"
    if saved < (_GAP - 1) * product:
        return "cuDNN's lead in arithmetic should outweigh the memory passes that fusing saves"
    return None
