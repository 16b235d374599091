"""For tools that take a layer to be linear in its weight, which one with an activation is not.

Pickles of a tuned model name the two hooks, so they are never renamed.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from convops.core import activations
from convops.core.problem import GATES

_METHODS = ("lora", "ia3", "hra")  # others call `_conv_forward`, and would activate their own term
_SOUND = ("convops.nn", "convops.interop.converted", "torch.nn.modules.conv")  # modules of a layer's methods
_SEQUENCE_KEYWORDS = ("initial_state", "return_final_state", "cu_seqlens", "seq_idx", *GATES)


def is_called_from(package: str) -> bool:
    """Whether an attribute is being set from a package. `fuse_conv_bn_eval` leaves no other trace."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__setattr__" and frame.f_back is not None:  # a subclass's
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")


def _before_tuner(tuner: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    for name in _SEQUENCE_KEYWORDS:
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise RuntimeError(
                f"{type(tuner.base_layer).__name__}: {name} cannot be given while peft wraps the layer, as "
                "its adapter would ignore it"
            )
    return args, {**kwargs, "activate": False}


def _after_tuner(tuner: Any, args: Any, output: Tensor) -> Tensor:
    layer = tuner.base_layer
    name = activations.canonical(layer.activation)
    slope = layer._convops_options().get("negative_slope", activations.DEFAULT_SLOPE)
    return output if name is None else activations.ACTIVATIONS[name].apply(output, slope)


def _on_adoption(parent: torch.nn.Module, name: str, child: Any) -> None:
    """peft adds its adapter's output to the layer's, so the activation has to follow the sum."""
    if name != "base_layer" or not type(parent).__module__.startswith("peft."):
        return
    layer = child.get_base_layer() if hasattr(child, "get_base_layer") else child
    if hasattr(layer, "_set_stream_options"):
        raise RuntimeError(
            f"{type(layer).__name__}: peft cannot adapt a stream layer, as its adapter would carry no state "
            "and see later frames; adapt the weight with torch.nn.utils.parametrize instead"
        )
    if not hasattr(layer, "_convops_is_plain") or layer._convops_is_plain() or hasattr(parent, name):
        return
    methods = (getattr(type(layer), method).__module__ for method in ("forward", "_conv_forward"))
    is_sound = layer is child and all(module in _SOUND for module in methods)
    if not is_sound and layer.activation is None:
        return
    if not is_sound or (layer.activation and type(parent).__module__.split(".")[2] not in _METHODS):
        raise RuntimeError(
            f"{type(layer).__name__}: with activation={layer.activation!r}, peft can adapt it only by one of "
            f"{', '.join(_METHODS)}, and with convops.nn's own forward; apply the activation after a plain "
            "layer instead"
        )
    parent.register_forward_pre_hook(_before_tuner, with_kwargs=True)
    parent.register_forward_hook(_after_tuner, prepend=True)


@functools.cache
def watch() -> None:
    """From now on, notice when peft wraps a layer of ours."""
    torch.nn.modules.module.register_module_module_registration_hook(_on_adoption)
