"""The long convolution through torch.fft: its formulas, and a family that runs them on slices of channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import layout
from convops.core.family import FFTS, Family, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Fft, FftBackward

_SLICES = 16
# Elements in a slice, at least. The CPU's FFT plans anew at each call, and a GPU must outlast its launches.
_SMALLEST_ON_CPU, _SMALLEST = 1 << 18, 1 << 21


class _Transforms:
    """For one call. Rows are (B, G, C / G, L), in at least fp32, so that a filter broadcasts over its own."""

    def __init__(self, input: Tensor, weight: Tensor, circular: bool) -> None:
        self.dtype = torch.promote_types(input.dtype, torch.float32)
        self.groups = (weight.shape[0], input.shape[1] // weight.shape[0])
        length, taps = input.shape[2], weight.shape[1]
        if isinstance(length + taps, int):
            taps = min(taps, max(length, 1))
            least = max(length + taps - 2, 0)  # large prime factors are slow, so it is rounded up
            size = min(odd << (least // odd).bit_length() for odd in (1, 3, 5, 9, 15))
            weight = weight[:, :taps]
        else:
            size = length + taps  # rounding would specialise on them
        self.size, self.taps, self.weight = length if circular else size, taps, weight[:, None].to(self.dtype)

    def rows(self, tensor: Tensor, gate: Tensor | None) -> Tensor:
        return _gated(tensor.to(self.dtype), gate).unflatten(1, self.groups)

    def spectrum(self, signal: Tensor) -> Tensor:
        # rfft can pad, but where it need not, its gradient is a strided view. That of F.pad is always dense.
        padded = F.pad(signal, (0, self.size - signal.shape[-1]))
        if layout.is_empty(padded):  # FFT libraries refuse an empty batch
            return torch.complex(padded, padded)[..., : self.size // 2 + 1]
        return torch.fft.rfft(padded)

    def signal(self, spectrum: Tensor, length: int) -> Tensor:
        if layout.is_empty(spectrum):
            return F.pad(spectrum.real, (0, length - spectrum.shape[-1]))
        return torch.fft.irfft(spectrum, self.size)[..., :length]

    def filtered(self, spectrum: Tensor, rows: Tensor, skip: Tensor | None) -> Tensor:
        z = self.signal(spectrum, rows.shape[-1])
        return (z if skip is None else z + skip.to(self.dtype).reshape(*self.groups, 1) * rows).flatten(1, 2)


def _gated(tensor: Tensor, gate: Tensor | None) -> Tensor:
    return tensor if gate is None else tensor * gate.to(tensor.dtype)


def _conjugate(z: Tensor) -> Tensor:
    """`conj` gives a lazy view, which batched forward mode refuses, and vmap loops over `conj_physical`."""
    return torch.complex(z.real, -z.imag)


def forward(
    input: Tensor, weight: Tensor, pre_gate: Any, post_gate: Any, skip: Any, circular: bool
) -> tuple[Tensor]:
    t = _Transforms(input, weight, circular)
    u = t.rows(input, pre_gate)
    return (_gated(t.filtered(t.spectrum(u) * t.spectrum(t.weight), u, skip), post_gate),)


def backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    pre_gate: Any,
    post_gate: Any,
    skip: Any,
    circular: bool,
    output_mask: Sequence[bool],
) -> tuple[Any, ...]:
    t = _Transforms(input, weight, circular)
    grads: dict[str, Any] = dict.fromkeys(FftBackward.RESULTS)
    primals = zip(Fft.OPERANDS, (input, weight, pre_gate, post_gate, skip), output_mask, strict=True)
    wanted = {name for name, primal, wants in primals if wants and primal is not None}
    u, g = t.rows(input, pre_gate), t.rows(grad_output, post_gate)
    of_u, of_g, of_weight = t.spectrum(u), t.spectrum(g), t.spectrum(t.weight)
    if "weight" in wanted:
        sums = t.signal((of_g * _conjugate(of_u)).sum((0, 2)), t.taps)
        grads["grad_weight"] = F.pad(sums, (0, weight.shape[1] - t.taps))
    if "skip" in wanted:
        grads["grad_skip"] = (g * u).sum((0, 3)).flatten()
    if "post_gate" in wanted:
        grads["grad_post_gate"] = _gated(t.filtered(of_u * of_weight, u, skip), grad_output)
    if wanted & {"input", "pre_gate"}:
        grad_u = t.filtered(of_g * _conjugate(of_weight), g, skip)
        grads["grad_input"] = _gated(grad_u, pre_gate)
        grads["grad_pre_gate"] = _gated(grad_u, input) if "pre_gate" in wanted else None
    return tuple(grads.values())


def _slices(p: Fft | FftBackward) -> Iterator[tuple[slice, slice]]:
    """Some filters with their channels, or one filter with some of its channels."""
    (batch, channels, length), filters = p.input.shape, p.weight.shape[0]
    smallest = _SMALLEST_ON_CPU if p.device.type == "cpu" else _SMALLEST
    most, sharing = max(channels // _SLICES, ceil_div(smallest, batch * length)), channels // filters
    step = max(most // sharing, 1)
    for first in range(0, filters, step):
        end = min(first + step, filters) * sharing
        for channel in range(first * sharing, end, most):
            yield slice(first, first + step), slice(channel, min(channel + most, end))


def _plan(p: Fft | FftBackward) -> Launch:
    formula: Any = forward if isinstance(p, Fft) else backward
    sharing = p.input.shape[1] // p.weight.shape[0]

    def launch(*operands: Any) -> list[Any]:
        results, total = [spec and layout.allocate(spec, p.device) for spec in p.results], None
        for filters, channels in _slices(p):
            places = {1: (channels,), 2: (filters,), 3: (slice(None), channels)}  # by a tensor's rank
            made = formula(*[None if t is None else t[places[t.dim()]] for t in operands], *p.scalars)
            for result, piece in zip(results, made, strict=True):
                if result is None:
                    continue
                if result.dim() == 2:  # a filter's gradient is summed over the slices that share it
                    piece = total = total + piece if channels.start % sharing else piece
                result[places[result.dim()]] = piece
        return results

    return launch


FAMILY = Family("aten", FFTS, _plan, kind="aten")
