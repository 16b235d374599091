"""What the Triton families share in deciding whether, and how widely, to run a problem."""

from __future__ import annotations

import math

import torch

from convops.core.problem import CausalBase, Problem, Relation, Spec

# An H100's. Plans are shared by all targets, so that a result does not depend on the card's size.
MULTIPROCESSORS = 132
VECTOR_BYTES = 16  # the widest access of a thread
VECTOR = VECTOR_BYTES // 2  # 16-bit elements in it

DTYPES = {torch.float16, torch.bfloat16, torch.float32}

# The AMD cards whose matrix instructions Triton uses: MFMA on CDNA, and WMMA from RDNA 3 on.
_AMD_WITH_TENSOR_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def _is_before(arch: str, capability: int) -> bool:
    return arch.startswith("sm_") and int(arch[3:]) < capability


def has_tensor_cores(arch: str) -> bool:
    """As far as Triton goes: it leaves those of Volta and Turing idle, and multiplies in scalar code."""
    return arch.startswith(_AMD_WITH_TENSOR_CORES) if arch.startswith("gfx") else not _is_before(arch, 80)


def has_tf32(arch: str) -> bool:
    """On any other AMD card, Triton refuses to compile a product that asks for it."""
    return arch == "gfx942" if arch.startswith("gfx") else has_tensor_cores(arch)


def unsupported_dtype(problem: Problem) -> str | None:
    if others := sorted(str(dtype) for dtype in problem.dtypes - DTYPES):
        return f"runs fp16, bf16 and fp32, not {' or '.join(others)}"
    return None


def run_of(spec: Spec, dim: int, *multiples: int) -> int:
    """The widest access along a dimension that stays whole and aligned, and that divides all `multiples`."""
    others = list(spec.squeezed.strides)
    del others[dim]
    return math.gcd(VECTOR, spec.shape[dim], *others, *multiples) if spec.strides[dim] == 1 else 1


def largest_index(problem: Problem) -> int:
    """Of the elements' offsets, the counts of elements and the coordinates in the padding."""
    specs = [spec for spec in problem.operands + problem.results if spec is not None]
    indices = [max(spec.extent, spec.numel) for spec in specs]
    if isinstance(problem, Relation):
        sizes = zip(*(spec.shape[2:] for spec in specs if len(spec.shape) > 2), strict=True)
        steps = zip(sizes, problem.stride, problem.dilation, problem.offset, strict=True)
        indices += [
            max(size) * max(stride, dilation) + abs(offset) for size, stride, dilation, offset in steps
        ]
    elif isinstance(problem, CausalBase):
        indices.append(problem.span + problem.dilation)
    return max(indices)
