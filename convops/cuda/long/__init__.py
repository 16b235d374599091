"""Long filters on the tensor cores, for 16-bit rows whose transform fits one program."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from triton import next_power_of_2

from convops.core import layout
from convops.core.family import FFTS, Family, Launch
from convops.core.problem import Fft, FftBackward
from convops.cuda import limits
from convops.cuda.launch import KernelLaunch
from convops.cuda.long import kernels
from convops.cuda.scalars import encode, varying
from convops.cuda.schedule import Schedule

# By the tokens in a tile: its rows, its columns, and the warps over which it stays in registers.
_TILES = {256: (16, 16, 1), 512: (32, 16, 2), 1024: (64, 16, 4), 2048: (64, 32, 4)}
_BLOCK = 256


def _size(p: Fft | FftBackward) -> int:
    """It holds the gradient of every tap, too."""
    return max(next_power_of_2(max(p.input.shape[2], p.weight.shape[1])), min(_TILES))


def _largest(arch: str) -> int:
    """The largest tile that does not spill."""
    if arch.startswith("gfx1") or not limits.has_tensor_cores(arch):  # operands are held several times over
        return 256
    return 1024 if arch.startswith(("sm_8", "sm_12")) else 2048  # those multiply from registers alone


def _declines(p: Fft | FftBackward) -> str | None:
    if p.input.dtype not in (torch.float16, torch.bfloat16):
        return f"its products keep 16 bits of mantissa, too few for {p.input.dtype}"
    if _size(p) > (most := _largest(p.arch)):
        return f"a program's registers hold at most {most} tokens and taps"
    if p.circular and p.input.shape[2] != _size(p):
        return f"it wraps round only at a power of two from {min(_TILES)}"
    if math.prod(p.input.shape[:2]) >= 2**22:
        return "it has more rows than a grid has programs"
    return limits.unsupported_dtype(p)


def _defers(p: Fft | FftBackward) -> str | None:
    return None if limits.has_tensor_cores(p.arch) else f"Triton has no tensor-core products for {p.arch}"


def _row_arguments(p: Fft | FftBackward, schedule: Schedule) -> dict[str, Any]:
    """Neighbouring threads take neighbouring tokens, so a tensor that lies otherwise is copied."""
    (batch, channels, length), (filters, taps) = p.input.shape, p.weight.shape
    names = [name for name, spec in schedule.specs.items() if len(spec.shape) == 3]
    for name in names:
        if length > 1 and (spec := schedule.specs[name]).strides[2] != 1:
            schedule.copy(name, layout.dense(spec.shape, spec.dtype))
    strides = {name: schedule.specs[name].squeezed.strides[:2] for name in names}
    strides["result"] = strides.get(p.RESULTS[0], (0, 0))
    multiple = (
        limits.VECTOR if math.gcd(length, *itertools.chain(*strides.values())) % limits.VECTOR == 0 else 1
    )
    return {
        "sizes": (*encode((batch, channels // filters)), varying(length, multiple), *encode((filters, taps))),
        "strides": kernels.RowStrides(
            *(encode(strides.get(name, (0, 0)), multiple) for name in kernels.RowStrides._fields)
        ),
        "skip_stride": p.skip.strides[0] if p.skip else 1,
    }


def _plan(p: Fft | FftBackward) -> Launch:
    schedule, (rows, columns, warps) = Schedule(p), _TILES[_size(p)]
    (batch, channels, _), filters = p.input.shape, p.weight.shape[0]

    options = {"num_warps": warps if limits.has_tensor_cores(p.arch) else 8}
    if p.arch.startswith("sm_10"):  # left to itself, ptxas spills there to fit one more program
        options["maxnreg"] = 255

    def add(kernel: Any, programs: int, **arguments: Any) -> None:
        schedule.add(
            KernelLaunch(kernel, [programs], arguments | {"ROWS": rows, "COLUMNS": columns}, **options)
        )

    schedule.allocate("left", layout.dense((8, rows * rows), torch.bfloat16))
    schedule.allocate("twiddles", layout.dense((2, rows * columns), torch.float32))
    schedule.allocate("right", layout.dense((4, columns * columns), torch.bfloat16))
    schedule.allocate("spectra", layout.dense((filters, 2 * rows * columns), torch.float32))
    add(kernels.tabulate_roots, rows * rows // _BLOCK, TWIST=int(not p.circular), BLOCK=_BLOCK)
    add(kernels.transform_filters, filters, sizes=encode((p.taps, *p.weight.strides)))
    schedule.partial_sums("weight_parts", "grad_weight", batch * channels // filters)
    schedule.partial_sums("skip_parts", "grad_skip", batch)
    kernel = kernels.filter_rows if isinstance(p, Fft) else kernels.differentiate_rows
    add(kernel, batch * channels, **_row_arguments(p, schedule))
    return schedule


FAMILY = Family("long", FFTS, _plan, _declines, _defers)
