"""How ATen is called on CUDA, where it runs cuDNN, and what is kept away from it."""

from __future__ import annotations

import dataclasses
import math

import torch

from convops.core.problem import Conv, WeightGrad
from convops.cuda import limits
from convops.fallback import aten, fft, halves

_INT32_LIMIT = 2**31


def _channels_last(problem: Conv | WeightGrad) -> bool:
    # Channels-first depthwise problems get ATen's own kernels, which unlike cuDNN's never round to TF32.
    return aten.wants_channels_last(problem) and not (problem.depthwise and problem.tf32)


def unsafe(problem: Conv | WeightGrad) -> str | None:
    """Past 32-bit indexing, ATen has refused valid calls and cuDNN has returned wrong values.

    The wrong values came from a sample of under 2³¹ elements but over 2³¹ bytes, so both are limits.
    """
    if problem.dtypes - limits.DTYPES:
        return None  # the faults are known in these dtypes alone
    x, w, y = problem.xwy
    sample = max(x.shape[1] * math.prod(aten.framed_size(problem)), math.prod(y.shape[1:]))
    if max(sample * x.shape[0], w.numel) >= _INT32_LIMIT:
        return "a tensor would have 2³¹ elements or more, where cuDNN and ATen are unreliable"
    if sample * torch.promote_types(x.dtype, w.dtype).itemsize >= _INT32_LIMIT:
        return "a sample would take 2 GiB or more, where cuDNN has returned wrong values"
    return None


def _declines_halving(problem: Conv | WeightGrad) -> str | None:
    return halves.indivisible(problem) if unsafe(problem) else "cuDNN can run it whole"


POLICY = aten.Policy(_channels_last)
# Where the GEMM cannot take over from cuDNN, cuDNN gets the problem in parts.
FAMILIES = (
    aten.family(POLICY, unsafe),
    dataclasses.replace(halves.FAMILY, declines=_declines_halving),
    fft.FAMILY,
)
