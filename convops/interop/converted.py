"""What a converted layer does.

Its class has `Converted` first, then the class that it had, then `Forward` or `Transposed`, and last our
layer and torch.nn's. Wherever torch's own code is patched, or a program is being exported, it runs that code.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.fx import Proxy
from torch.nn import Module

from convops.core import activations, layout, settings, torch_private
from convops.core.family import Run
from convops.core.torch_private import is_watched, onednn_enabled
from convops.interop import layouts, sources, stock, torch_tools, tracing
from convops.interop.sources import Pins, hold
from convops.interop.stock import convolution
from convops.ops.shortcut import kept

# Those of our layers, and the types of value by which a stranger's attribute of the same name is told apart.
_OPTIONS: dict[str, Any] = {
    "activation": str | None,
    "negative_slope": int | float,
    "channels_last": bool | None,
}

_GETATTR = Module.__getattr__  # `torch.fx` replaces it while it traces
_MOST_LAYERS = 8192  # of those that have ever kept a shortcut
_NOTHING = (None,) * 4


class Converted:
    _convops_origin: tuple[type, ...]  # the class before, and what else makes this one

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """peft makes an adapter by calling a layer's type. That builds a stock layer, and converts it."""
        cls, self.__class__ = type(self), stock_class(type(self))
        self.__init__(*args, **kwargs)
        self.__class__ = cls


def on_bases(cls: type, *bases: type) -> type:
    """A copy of a class that torch made for one layer. Deep copies of the layer share the original."""
    return type(cls.__name__, bases, dict(vars(cls)))


def stock_class(cls: type) -> type:
    if not issubclass(cls, Converted):
        return cls
    if "_convops_origin" in vars(cls):
        return cls._convops_origin[0]
    return on_bases(cls, *map(stock_class, cls.__bases__))  # parametrized or sharded since


def check_revertible(caller: str, layer: Any) -> None:
    if (activation := vars(layer).get("_convops_chosen", {}).get("activation")) is not None:
        raise RuntimeError(
            f"{caller}: a converted {type(layer).__name__} has activation={activation!r}, which a stock "
            "layer would drop; set its activation to None, and apply that after the layer"
        )


def set_class(layer: Any, cls: Any) -> None:
    """The options that were set on a layer go with it into a converted class, and into no other."""
    own = vars(layer)
    chosen = {name: own.pop(name) for name in own.pop("_convops_chosen", ()) if name in own}
    if cls is not type(layer):
        layer.__class__ = cls
    if chosen and issubclass(cls, Converted):
        own.update(chosen, _convops_chosen=cls._convops_chosen | chosen)


def is_transposed(base: type) -> bool:
    return "Transpose" in base.__name__


def _function_name(base: type) -> str:
    return base.__name__.replace("Transpose", "_transpose").lower()


def torch_pins(base: Any) -> Pins:
    """The functions of torch's that a converted layer stands in for. One that is patched never matches."""
    methods = {name: getattr(base, name) for name in ("forward", "_conv_forward")}
    pins = [
        (base, name, f if sources.is_shipped(f, base.__module__) else None) for name, f in methods.items()
    ]
    return *pins, (F, _function_name(base), getattr(torch, _function_name(base)))


def members(cls: type, base: Any, pins: Pins, keep_layout: bool) -> dict[str, Any]:
    """The class attributes of a converted `cls`, which derives from torch.nn's `base`."""
    rank, function = int(base.__name__[-2]), _function_name(base)
    state = ["stride", "padding", "dilation", "groups", "output_padding", "padding_mode", "_convops_chosen"]
    state += ("__class__._conv_forward", "__class__.__getattr__", f"_convops_functions.{function}")
    state += ("_convops_base.forward", "_convops_base._conv_forward")
    return {
        "_convops_origin": (cls, keep_layout),
        "_convops_base": base,
        "_convops_rank": rank,
        "_convops_pins": pins,
        "_convops_chosen": {"channels_last": None} if keep_layout and rank == 1 else {},
        "_convops_state": operator.attrgetter(*state),
    }


def _keep(layer: int, state: Any, has_bias: bool, matches: Callable[..., bool], run: Run) -> None:
    if len(kept) > _MOST_LAYERS:
        kept.clear()
    kept[layer] = state, has_bias, matches, run


def _finished(input: Tensor, output: Tensor, options: dict[str, Any]) -> Tensor:
    """Stock's output, with the options that were chosen for the layer."""
    if (name := activations.canonical(options.get("activation"))) is not None:
        slope = options.get("negative_slope", activations.DEFAULT_SLOPE)
        output = activations.ACTIVATIONS[name].apply(output, slope)
    if "channels_last" not in options:
        return output
    last = options["channels_last"]
    return layout.arranged(output, layout.is_channels_last(input) if last is None else last)


def adapted(cls: Any, forward: Callable[..., Tensor], pins: Pins) -> Callable[..., Tensor]:
    """Our forward for a class, which gives way to the class's own if that is patched later."""

    def adapter(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._convops_chosen or not hold(pins) or torch_tools.is_exporting():
            return _finished(x, cls.forward(self, x, *args, **kwargs), self._convops_chosen)
        return forward(self, x, *args, **kwargs)

    adapter.__module__ = forward.__module__
    return adapter


class _Calls:
    _convops_base: ClassVar[Any]
    _convops_rank: ClassVar[int]
    _convops_pins: ClassVar[Pins]
    _convops_chosen: ClassVar[dict[str, Any]]  # the options. A layer has its own once one is set on it.
    _convops_state: ClassVar[Any]  # reads all the attributes on which a call depends, but for its tensors
    _convops_functions = F

    def forward(self: Any, input: Tensor, output_size: Any = None, activate: bool = True) -> Tensor:
        """Repeats the layer's latest shortcut, if nothing has changed.

        After a kernel each line of Python runs from a cold cache, so this calls as few functions as it can.
        It also spares stock's search for the parameters, which pays for most of the guards.
        """
        if output_size is not None or activate is False or is_watched(input) or input.is_nested:
            if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
                torch_private.retype_traced_modules(stock_class)  # quantizers find their work by that
            is_leaf = isinstance(input, Proxy) and output_size is None and activate is True
            leaf = tracing.as_leaf(self, input) if is_leaf else None
            return self._convops_forward(input, output_size, activate) if leaf is None else leaf
        own = self.__dict__
        switches = (onednn_enabled(), is_grad_enabled(), settings.current(), settings.PLAIN)
        state = (self._convops_state(self), "_conv_forward" in own, switches)
        latest, had_bias, matches, run = kept.get(id(self), _NOTHING)
        if (has_changed := state != latest) and not self._convops_is_direct():
            return self._convops_forward(input, None, True)
        given = own["_parameters"]
        weight = given["weight"] if "weight" in given and "weight" not in own else self.weight
        bias = given["bias"] if "bias" in given and "bias" not in own else self.bias
        if not (has_changed or weight.is_nested):
            if bias is None and not had_bias and matches(input, weight):
                return run(input, weight, bias)
            if bias is not None and had_bias and not bias.is_nested and matches(input, weight, bias):
                return run(input, weight, bias)
        keep = None if input is weight else functools.partial(_keep, id(self), state, bias is not None)
        steps = (self.stride, self.padding, self.dilation, self.groups)
        extra = self.output_padding if self.transposed else None
        return convolution(input, weight, bias, *steps, extra, self._convops_rank, keep)

    def _convops_is_direct(self: Any) -> bool:
        """Whether `forward` amounts to one `convolution` of the parameters."""
        cls = type(self)
        ours = self._convops_base if self.transposed else Forward
        is_replaced = "_conv_forward" in vars(self) or cls._conv_forward is not ours._conv_forward
        is_hidden = cls.__getattr__ is not _GETATTR or any(hasattr(cls, name) for name in self._parameters)
        is_special = self._convops_chosen or self.padding_mode != "zeros"
        return not (is_replaced or is_hidden or is_special) and hold(self._convops_pins)

    def _convops_options(self: Any) -> dict[str, Any]:
        padding = self.padding
        if self.padding_mode != "zeros":  # stock then reads this list, in F.pad's order, and not `padding`
            amounts = self._reversed_padding_repeated_twice
            padding = [amounts[i : i + 2] for i in range(len(amounts) - 2, -1, -2)]
        return {"padding": padding, **self._convops_chosen}

    def _convops_run_with(
        self: Any, options: dict[str, Any], input: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        if "channels_last" not in options:
            steps = (self.stride, self.padding, self.dilation, self.groups, options.get("output_padding"))
            input, last = layouts.choose(input, weight, stock.steps_of(steps))
            options = {**options, "channels_last": last}
        return self._convops_run(input, weight, bias, **options)

    def _convops_takes(self: Any, name: str, value: Any) -> bool:
        """Whether setting an attribute chooses an option. A subclass, or the model, may have its own."""
        if hasattr(self, name):
            return name in vars(self).get("_convops_chosen", ())
        return isinstance(value, _OPTIONS[name])

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name in _OPTIONS and self._convops_takes(name, value):
            if name == "activation" and activations.canonical(value) not in (None, *activations.ACTIVATIONS):
                known = ", ".join(activations.ACTIVATIONS)
                raise ValueError(f"{type(self).__name__}: activation {value!r} is not one of {known}")
            vars(self)["_convops_chosen"] = {**self._convops_chosen, name: value}
        if name == "qconfig" and value is not None:  # eager-mode quantization goes by the exact type
            check_revertible("quantization", self)
            set_class(self, stock_class(type(self)))
            setattr(self, name, value)
        elif self._convops_chosen:
            super().__setattr__(name, value)
        else:  # our layer has nothing to check, and `weight_norm` comes here at every call
            torch.nn.Module.__setattr__(self, name, value)

    def __delattr__(self: Any, name: str) -> None:
        torch.nn.Module.__delattr__(self, name)
        if name in vars(self).get("_convops_chosen", ()):
            others = {key: value for key, value in self._convops_chosen.items() if key != name}
            vars(self)["_convops_chosen"] = type(self)._convops_chosen | others

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot compile a converted layer: call convops.revert(model) first")


class Forward(_Calls):
    def _convops_forward(self: Any, input: Tensor, output_size: Any, activate: bool) -> Tensor:
        if not (output_size is None or isinstance(output_size, Proxy)):
            raise TypeError(f"{type(self).__name__}: only a transposed layer takes an output_size")
        if activate is False:
            options = {**self._convops_chosen, "activation": None}
            return self._convops_slowly(options, input, self.weight, self.bias)
        return self._convops_base.forward(self, input)

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._convops_chosen or not hold(self._convops_pins):
            return self._convops_slowly(self._convops_chosen, input, weight, bias)
        return stock.conv_forward(self, input, weight, bias)

    def _convops_slowly(
        self: Any, options: dict[str, Any], input: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        if not hold(self._convops_pins) or torch_tools.is_exporting():
            return _finished(input, self._convops_base._conv_forward(self, input, weight, bias), options)
        return self._convops_run_with({**options, "padding_mode": self.padding_mode}, input, weight, bias)


class Transposed(_Calls):
    def _convops_forward(self: Any, input: Tensor, output_size: Any, activate: bool) -> Tensor:
        options = {**self._convops_chosen, "activation": None} if activate is False else self._convops_chosen
        if not hold(self._convops_pins) or torch_tools.is_exporting():
            sizes = () if output_size is None else (output_size,)
            return _finished(input, self._convops_base.forward(self, input, *sizes), options)
        extra = (
            self.output_padding
            if output_size is None
            else tuple(self._output_padding_for(input, output_size))
        )
        if options:
            return self._convops_run_with({**options, "output_padding": extra}, input, self.weight, self.bias)
        return stock.transposed_forward(self, input, output_padding=extra)
