"""What `convert` knows of other libraries' layers. They are found by name, so that none is imported.

timm's call stock convolution directly, and get a forward of ours. Some of transformers' never run at all.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from convops.compat import mixers, stock


def _convolve(layer: Any, input: Tensor, weight: Tensor, same: bool) -> Tensor:
    padding = "same" if same else layer.padding
    return stock.convolution(
        input, weight, layer.bias, layer.stride, padding, layer.dilation, layer.groups, None, 2
    )


def _standardized(layer: Any, gain: Tensor | None) -> Tensor:
    """Each filter with zero mean and unit variance, through the op that timm uses, to round alike."""
    weight = layer.weight
    filters = weight.reshape(1, weight.shape[0], -1)
    return F.batch_norm(filters, None, None, gain, training=True, eps=layer.eps).reshape(weight.shape)


def _same(self: Any, x: Tensor) -> Tensor:
    return _convolve(self, x, self.weight, same=True)


def _std(self: Any, x: Tensor) -> Tensor:
    return _convolve(self, x, _standardized(self, None), getattr(self, "same_pad", False))


def _scaled_std(self: Any, x: Tensor) -> Tensor:
    weight = _standardized(self, self.gain.flatten() * self.scale)
    return _convolve(self, x, weight, getattr(self, "same_pad", False))


_FORWARDS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("timm", "Conv2dSame"): _same,
    ("timm", "Conv2dSameExport"): _same,
    ("timm", "StdConv2d"): _std,
    ("timm", "StdConv2dSame"): _std,
    ("timm", "ScaledStdConv2d"): _scaled_std,
    ("timm", "ScaledStdConv2dSame"): _scaled_std,
}


def forward_for(cls: type) -> Callable[..., Tensor] | None:
    """What stands in for the forward that a class has, whether its own or inherited."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    if mixers.is_gated(owner):
        return mixers.forward
    return _FORWARDS.get((owner.__module__.partition(".")[0], owner.__qualname__))


def is_only_read(parent: Any, layer: Any) -> bool:
    """Whether a transformers mixer hands this layer's weight to its causal functions, and never calls it."""
    if getattr(layer, "in_channels", None) != layer.groups:
        return False
    methods = (
        inspect.unwrap(m) for cls in type(parent).__mro__ for m in vars(cls).values() if inspect.isfunction(m)
    )
    return any(
        "causal_conv1d_forward" in getattr(method, "__globals__", ())
        and {"causal_conv1d_forward", "causal_conv1d_fn"} & set(method.__code__.co_names)
        for method in methods
    )


def undo_apply(module: Any) -> None:
    """Give back their own forward to the functions that `compat.transformers.apply` replaced."""
    for function in getattr(module, "_kernel_funcs", {}).values():
        if getattr(vars(function).get("forward"), "__module__", None) == "convops.compat.transformers":
            del function.forward
            vars(function).pop("_kernel_repo", None)
