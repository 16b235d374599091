"""The two modules of the flashfftconv package, on our ops, with its arguments and checkpoint keys."""

from __future__ import annotations

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops import functional
from convops.compat.precision import as_given
from convops.functional import Padding

__all__ = ["FlashDepthWiseConv1d", "FlashFFTConv"]

_FFT_TABLE = re.compile(r"twid\w*|f_\w+_i?fft\w*")


class FlashDepthWiseConv1d(torch.nn.Module):
    """A depthwise convolution of (B, D, L) input, or of (B, L, D) if not `is_bhl`.

    `weights` and `bias` are a Conv1d's. The parameter `weights` is (D, K) and shares the given tensor's
    memory, or is a (K, D) copy if not `is_bhl`. As in the original, the parameters keep the dtype and device
    that they are given with: `device` and `dtype` are unused.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        padding: Padding,
        weights: Tensor,
        bias: Tensor | None,
        is_bhl: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if weights.shape not in ((channels, 1, kernel_size), (channels, kernel_size)):
            raise ValueError(
                f"FlashDepthWiseConv1d: weights has shape {tuple(weights.shape)}, but must have "
                f"{(channels, 1, kernel_size)}: channels, 1, kernel_size"
            )
        self.d, self.k, self.padding, self.is_bhl = channels, kernel_size, padding, is_bhl
        filters = weights.detach().flatten(1)
        self.weights = torch.nn.Parameter(
            filters if is_bhl else filters.T.clone(memory_format=torch.contiguous_format)
        )
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone())

    def forward(self, input: Tensor) -> Tensor:
        x, filters = (input, self.weights) if self.is_bhl else (input.mT, self.weights.T)
        with as_given(input):
            output = functional.conv1d(
                x, filters[:, None], self.bias, 1, self.padding, 1, self.d, channels_last=not self.is_bhl
            )
        return output if self.is_bhl else output.mT

    def extra_repr(self) -> str:
        return f"{self.d}, kernel_size={self.k}, padding={self.padding}, is_bhl={self.is_bhl}"


class FlashFFTConv(torch.nn.Module):
    """postgate × the first L samples of the circular convolution, of size `seqlen`, of pregate × u with k.

    It is causal where seqlen ≥ L + len(k) − 1, and wraps round otherwise. The result has the dtype of `u`
    and the precision of `fft_conv1d`, so `dtype` and `use_32_butterfly` have no effect.
    """

    def __init__(
        self, seqlen: int, dtype: torch.dtype = torch.float16, use_32_butterfly: bool = True
    ) -> None:
        super().__init__()
        if seqlen < 1:
            raise ValueError(f"FlashFFTConv: seqlen is {seqlen}, but must be positive")
        self.seqlen, self.dtype, self.use_32_butterfly = seqlen, dtype, use_32_butterfly

    def forward(
        self, u: Tensor, k: Tensor, pregate: Tensor | None = None, postgate: Tensor | None = None
    ) -> Tensor:
        if k.dim() > 2 and k.shape[:-2].numel() == 1:  # Hyena's is (1, H, L)
            k = k.flatten(0, -2)
        length, k = u.shape[-1], k[..., : self.seqlen]
        if length > self.seqlen:
            raise RuntimeError(f"FlashFFTConv: u has a length of {length}, more than seqlen={self.seqlen}")
        if length + k.shape[-1] - 1 <= self.seqlen:
            return functional.fft_conv1d(u, k, pre_gate=pregate, post_gate=postgate)
        if length < self.seqlen:
            margin = (0, self.seqlen - length)
            u = F.pad(u, margin)
            pregate, postgate = (
                None if gate is None else F.pad(gate, margin) for gate in (pregate, postgate)
            )
        output = functional.fft_conv1d(u, k, circular=True, pre_gate=pregate, post_gate=postgate)
        return output if length == self.seqlen else output[..., :length].contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The original saves its FFT tables, which have no use here and must not fail a strict load."""
        kept = {
            key: value
            for key, value in state_dict.items()
            if not _FFT_TABLE.fullmatch(key.removeprefix(prefix))
        }
        super()._load_from_state_dict(kept, prefix, *args)

    def extra_repr(self) -> str:
        return f"seqlen={self.seqlen}"
