"""The float64 reference. It shares no code with the ops and calls no convolution: it sums tap by tap.

Every function is differentiable, so autograd through it gives the reference gradients. Arguments are
taken to be valid.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convops.testing.oracle import causal, conv, fft, stream


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.cpu()
    if value.is_complex():
        return value.to(torch.complex128)
    return value.double() if value.is_floating_point() else value.long()


def op_name(op: Any) -> str:
    """The name of an op given as a string, a convops function, or one of `torch.ops.convops`."""
    return str(op if isinstance(op, str) else op.__name__).partition(".")[0]


def is_dispatcher_op(op: Any) -> bool:
    return hasattr(op, "overloadpacket") or hasattr(op, "overloads")


_REFERENCES: dict[str, Callable[..., Any]] = {
    **{f"conv{rank}d": conv.conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": conv.conv_transpose for rank in (1, 2, 3)},
    "conv_forward": conv.conv_forward,
    "conv_adjoint": conv.conv_adjoint,
    "conv_weight_grad": conv.conv_weight_grad,
    "conv_backward": conv.conv_backward,
    "causal_forward": causal.causal_forward,
    "causal_backward": causal.causal_backward,
    "causal_gated_backward": causal.causal_gated_backward,
    "causal_update": causal.causal_update,
    "causal_conv1d": causal.causal_conv1d,
    "causal_conv1d_update": causal.causal_conv1d_update,
    "fft_forward": fft.fft_forward,
    "fft_backward": fft.fft_backward,
    "fft_conv1d": fft.fft_conv1d,
    "stream_conv": stream.stream_conv,
    "stream_conv_transpose": stream.stream_conv_transpose,
}


def reference(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `op(*args, **kwargs)` should give, on the CPU in float64 (or complex128, or int64).

    `op` is a convops function, one of `torch.ops.convops`, or a name. The result is differentiable with
    respect to the arguments. An update leaves its state alone and returns `(output, new_state)`. Nothing
    is rounded on the way, not even a gated input.
    """
    name = op_name(op)
    if name not in _REFERENCES:
        raise ValueError(f"reference: {name!r} is not one of {', '.join(_REFERENCES)}")
    result = _REFERENCES[name](
        *map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()}
    )
    if name == "causal_conv1d" and is_dispatcher_op(op) and isinstance(result, Tensor):
        return result, result.new_empty(0)
    return result
