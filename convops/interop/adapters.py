"""What `convert` knows of other libraries' layers. They are found by name, so that none is imported.

timm's call stock convolution directly, and get a forward of ours. Some of transformers' never run at all.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.interop import sources, stock
from convops.interop.sources import Pins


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


# For each of timm's classes, the digest of the forward that we know, and ours.
_FORWARDS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "Conv2dSame": ("cf6121ee223a", _same),
    "Conv2dSameExport": ("abffe7a5fd0d", _same),
    "StdConv2d": ("8f99eb7462d3", _std),
    "StdConv2dSame": ("5b601d8a670c", _std),
    "ScaledStdConv2d": ("19e5ec4c3d76", _scaled_std),
    "ScaledStdConv2dSame": ("d99997b36c72", _scaled_std),
}


def forward_owner(cls: type) -> type:
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def is_known(cls: type) -> bool:
    return cls.__module__.startswith("timm.") and cls.__qualname__ in _FORWARDS


def forward_for(cls: type) -> tuple[Callable[..., Tensor], Pins] | None:
    """What may stand in for the forward that a class has, its own or inherited, and while what holds."""
    if not is_known(owner := forward_owner(cls)):
        return None
    (known, forward), (digest, pins) = _FORWARDS[owner.__qualname__], sources.identify(owner, "forward")
    pins += ((cls, "forward", vars(owner)["forward"]), (F, "conv2d", torch.conv2d))
    return (forward, pins) if digest == known else None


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
    functions = getattr(module, "_kernel_funcs", {})
    if hasattr(functions, "hook"):
        functions.hook.remove()
        module._kernel_funcs = functions = dict(functions)
    for function in functions.values():
        if getattr(vars(function).get("forward"), "__module__", None) == "convops.compat.transformers":
            del function.forward
            vars(function).pop("_kernel_repo", None)
