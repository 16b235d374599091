"""The reference for the long convolution, which like the others sums tap by tap."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.testing.oracle.common import gradients, tracked


def fft_forward(
    input: Tensor, weight: Tensor, pre_gate: Any, post_gate: Any, skip: Any, circular: bool
) -> Tensor:
    u, (_, channels, length) = input if pre_gate is None else input * pre_gate, input.shape
    taps = weight.repeat_interleave(channels // len(weight), 0)[..., None].unbind(1)
    delayed = (u.roll(k, 2) if circular else F.pad(u, (k, 0))[..., :length] for k in range(len(taps)))
    z: Any = sum(copy * tap for copy, tap in zip(delayed, taps, strict=True))
    z = z if skip is None else z + skip[:, None] * u
    return z if post_gate is None else z * post_gate


@torch.enable_grad()
def fft_backward(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *given, circular, output_mask = arguments
    primals = tracked(*given)
    grads = gradients([fft_forward(*primals, circular)], [grad_output], primals)  # type: ignore[call-arg]
    return tuple(
        grad if wanted else grad.new_empty(0) for grad, wanted in zip(grads, output_mask, strict=True)
    )


def fft_conv1d(
    input: Tensor,
    weight: Tensor,
    *,
    circular: bool = False,
    pre_gate: Any = None,
    post_gate: Any = None,
    skip: Any = None,
) -> Tensor:
    return fft_forward(input, weight, pre_gate, post_gate, skip, circular)
