"""`fft_conv1d`: a long convolution as a product of spectra."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import layout
from convops.meta import causal, contents
from convops.meta.signature import signatures


def _transform_size(length: int, taps: int) -> int:
    """The least size that does not wrap and is 2^a · {1, 3, 5, 9, 15}: large prime factors are slow."""
    least = length + taps - 1
    if not isinstance(least, int):
        return 2 * length  # rounding a symbolic length would specialise on it
    return min(odd << max((least - 1) // odd, 0).bit_length() for odd in (1, 3, 5, 9, 15))


def _spectrum(signal: Tensor, size: int) -> Tensor:
    # rfft can pad, but where it need not, its gradient is a strided view. That of F.pad is always dense.
    return torch.fft.rfft(F.pad(signal, (0, size - signal.shape[-1])))


def fft_conv1d(
    input: Tensor,
    weight: Tensor,
    *,
    circular: bool = False,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
) -> Tensor:
    causal.resolve_fft(signatures((input, weight, pre_gate, post_gate)))
    contents.check_storage("fft_conv1d", input=input, weight=weight, pre_gate=pre_gate, post_gate=post_gate)
    channels_last, length = layout.is_channels_last(input), input.shape[2]
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    signal, taps = layout.arranged(input, channels_last).to(dtype), layout.arranged(weight, False).to(dtype)
    if pre_gate is not None:
        signal = signal * pre_gate.to(dtype)
    if layout.is_empty(signal) or layout.is_empty(taps):  # FFT libraries refuse an empty batch
        output = signal * taps[:, :1]
    else:
        size = length if circular else _transform_size(length, weight.shape[1])
        spectrum = _spectrum(signal, size) * _spectrum(taps, size)
        output = torch.fft.irfft(spectrum, size)[..., :length]
    if post_gate is not None:
        output = output * post_gate.to(dtype)
    return layout.arranged(output.to(input.dtype, copy=True), channels_last)
