"""The functions of NVIDIA's libdevice, as torch computes them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, special

_AS_IN_TORCH = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2
    expm1 floor fmod hypot isfinite isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt signbit
    sin sinh sqrt tan tanh trunc"""

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    **dict.fromkeys(("fabs", "llabs"), torch.abs),
    **dict.fromkeys(("rint", "llrint", "nearbyint", "float2int_rn"), torch.round),
    **dict.fromkeys(("round", "llround"), lambda x: x.trunc() + (2 * x.frac()).nan_to_num().trunc()),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), lambda a, b, c: a.double() * b + c),
    **dict.fromkeys(("fdivide", "fdiv_rn", "ddiv_rn"), torch.div),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), torch.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), torch.sub),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), torch.mul),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), torch.reciprocal),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), torch.sqrt),
    "cbrt": lambda x: x.sign() * x.double().abs() ** (1 / 3),
    "cospi": lambda x: torch.cos(math.pi * x.double()),
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "erfcx": special.erfcx,
    "exp10": lambda x: 10**x,
    "finite": torch.isfinite,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "powi": torch.pow,
    "saturate": lambda x: x.nan_to_num().clamp(0, 1),
    "sinpi": lambda x: torch.sin(math.pi * x.double()),
}


def function(symbol: str) -> Callable[..., Tensor] | None:
    """A last f or d gives a symbol's type. The fast forms get the exact result."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    return _FUNCTIONS.get(name) or (_FUNCTIONS.get(name[:-1]) if name.endswith(("f", "d")) else None)
