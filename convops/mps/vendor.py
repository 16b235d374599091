"""MPSGraph through ATen, kept away from its reported faults, and the CPU as the last resort.

The faults that come from strides cannot trigger, because MPSGraph only gets contiguous tensors that start
their storage, and `output_padding` is always below the stride. Those that come from sizes are declined.
"""

from __future__ import annotations

import dataclasses
import platform

import torch
from torch import Tensor

from convops.core.family import Family, Launch
from convops.core.problem import Conv, WeightGrad
from convops.fallback import aten, parts

# Channels-last backward passes have failed or crawled, and a forward cannot be told from a backward here:
# it is also the input gradient of a transposed convolution.
POLICY = aten.Policy(channels_last=lambda problem: False, needs_zero_offset=True)

_MOST_TAPS, _LARGEST_BATCH, _LARGEST_DIMENSION, _MOST_ELEMENTS = 255, 2**16 - 1, 2**16, 2**31 - 1


def _has_broken_primitives() -> bool:
    """macOS 26.0 to 26.2, by its kernel: a Python built for an older release is told another version."""
    return platform.system() == "Darwin" and platform.release().startswith(("25.0.", "25.1.", "25.2."))


def _fault(problem: Conv | WeightGrad) -> str | None:
    x, w, y = problem.xwy
    dtype = torch.promote_types(x.dtype, w.dtype).to_real()
    if not dtype.is_floating_point:
        return None  # the ATen route computes integers on the CPU
    framed = x._replace(shape=(*x.shape[:2], *aten.framed_size(problem)))
    if (taps := max(w.shape[2:])) > _MOST_TAPS:
        return (
            f"MPSGraph has given wrong values for a filter dimension above {_MOST_TAPS}, and this has {taps}"
        )
    if (batch := x.shape[0]) > _LARGEST_BATCH:
        return f"MPSGraph has given wrong values for a batch above {_LARGEST_BATCH}, and this is {batch}"
    if (size := max(*framed.shape, *y.shape)) > _LARGEST_DIMENSION:
        return f"MPSGraph has failed on a dimension above {_LARGEST_DIMENSION}, and this has one of {size}"
    if (elements := max(framed.numel, w.numel, y.numel)) > _MOST_ELEMENTS:
        return f"MPSGraph is not trusted beyond 32-bit indices, and this has a tensor of {elements} elements"
    if isinstance(problem, Conv) and problem.transposed and problem.rank == 3 and dtype != torch.float32:
        return f"ATen on MPS refuses a transposed 3d convolution in {dtype}"
    if (
        isinstance(problem, Conv)
        and not problem.transposed
        and problem.rank != 2
        and _has_broken_primitives()
    ):
        return (
            "before macOS 26.3, the Metal Performance Primitives under a 1d or 3d forward give wrong values"
        )
    return None


ATEN = aten.family(POLICY, declines=_fault)


def _plan_on_host(problem: Conv | WeightGrad) -> Launch:
    on_cpu = parts.summed(dataclasses.replace(problem, device=torch.device("cpu")), ATEN.plan)

    def launch(*operands: Tensor | None) -> tuple[Tensor]:
        (result,) = on_cpu(*(None if tensor is None else tensor.cpu() for tensor in operands))
        return (result.to(problem.device),)

    return launch


# For what MPSGraph would get wrong and no shader can take: complex numbers, or a shader that does not build.
HOST = Family("host", ATEN.ops, _plan_on_host, kind="aten")
