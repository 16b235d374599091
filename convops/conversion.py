"""`convert` and `revert`: switching a model's convolutions by changing each layer's class, and only that.

The layer stays the same object, so its parameters, ties, hooks and state_dict are untouched. Its new
class puts our layer between the old class and torch.nn's in the method resolution order, where a
subclass's `super().forward` finds it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from convops import meta, nn
from convops.core import family, layout
from convops.core.problem import Problem
from convops.dispatch import plans
from convops.fallback import degenerate
from convops.interop import adapters, converted, tracing
from convops.interop.sources import Pins

_OURS: dict[type, type] = {
    torch.nn.Conv1d: nn.Conv1d,
    torch.nn.Conv2d: nn.Conv2d,
    torch.nn.Conv3d: nn.Conv3d,
    torch.nn.ConvTranspose1d: nn.ConvTranspose1d,
    torch.nn.ConvTranspose2d: nn.ConvTranspose2d,
    torch.nn.ConvTranspose3d: nn.ConvTranspose3d,
}
_ENTRY_POINTS = ("forward", "_conv_forward")

Choice = Callable[[str, Any], bool]


class _Pickled(converted.Converted):
    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _unpickle, self._convops_origin, self.__getstate__()


def _unpickle(stock: type, keep_layout: bool) -> Any:
    """Pickles of converted models name this function: it keeps its module, name and arguments for ever."""
    return object.__new__(stock if _torch_base(stock) is None else _converted_class(stock, keep_layout))


def _torch_base(cls: type) -> Any:
    return next((base for base in cls.__mro__ if base in _OURS), None)


@functools.cache
def _class_with(stock: type, keep_layout: bool, pins: Pins, adapter: Any) -> type:
    base = _torch_base(stock)
    members = {"__module__": __name__, **converted.members(stock, base, pins, keep_layout)}
    if adapter is not None:
        members["forward"] = converted.adapted(stock, *adapter)
    calls = converted.Transposed if converted.is_transposed(base) else converted.Forward
    return type(stock.__name__, (_Pickled, *[stock] * (stock is not base), calls, _OURS[base]), members)


def _converted_class(stock: type, keep_layout: bool) -> type:
    pins = converted.torch_pins(_torch_base(stock))
    return _class_with(stock, keep_layout, pins, adapters.forward_for(stock))


def _hands_on(method: Any) -> bool:
    """Whether an override leaves the convolution to the method that it overrides."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    names = () if code is None else code.co_names
    return "_conv_forward" in names or ("super" in names and "forward" in names)


def _obstacle(parent: torch.nn.Module, layer: torch.nn.Module) -> str | None:
    cls = converted.stock_class(type(layer))
    base = _torch_base(cls)
    if base is None:
        return "it is not a subclass of a torch.nn convolution"
    if adapters.is_only_read(parent, layer):
        return "the model reads its weight and never calls it: use convops.compat.transformers.apply"
    if issubclass(cls, _OURS[base]):
        return "it is a convops layer already"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    for name in _ENTRY_POINTS:
        if name in vars(layer) and not tracing.is_twins(layer, name):
            return f"its {name} was replaced on the instance"
    for holder, name, value in converted.torch_pins(base):
        if getattr(holder, name) is not value:
            return f"{holder.__name__}.{name} is patched"
    if adapters.forward_for(cls) is None:
        if adapters.is_known(owner := adapters.forward_owner(cls)):
            return f"{owner.__name__}.forward is patched, or is not a version that convops knows"
        for owner in cls.__mro__[: cls.__mro__.index(base)]:
            for name in _ENTRY_POINTS:
                if name in vars(owner) and not _hands_on(vars(owner)[name]):
                    return f"{owner.__name__} has a {name} of its own, for which there is no adapter"
    return None


def _new_class(layer: torch.nn.Module, keep_layout: bool) -> type:
    cls = converted.stock_class(type(layer))
    if parametrize.is_parametrized(layer):  # removing a parametrization restores the first base
        return converted.on_bases(cls, _converted_class(cls.__bases__[0], keep_layout))
    return _converted_class(cls, keep_layout)


def _is_convolution(module: torch.nn.Module) -> bool:
    """Quantized, scripted and home-made convolutions count too, so that the report can name them."""
    return all(hasattr(module, name) for name in ("kernel_size", "groups")) and (
        _torch_base(type(module)) is not None or hasattr(module, "weight")
    )


@dataclasses.dataclass(repr=False)
class Report:
    """What `convert` did, by each layer's name in the model. The text may change between releases."""

    converted: dict[str, str]  # the layer's class
    skipped: dict[str, str]  # the reason

    def __repr__(self) -> str:
        rows = [("converted", *row) for row in self.converted.items()]
        rows += [("skipped", *row) for row in self.skipped.items()]
        width = max((len(name) for _, name, _ in rows), default=0)
        lines = [f"  {outcome:9}  {name or '(the model)':{width}}  {note}" for outcome, name, note in rows]
        return "\n".join([f"{len(self.converted)} converted, {len(self.skipped)} skipped", *lines])


def check_model(caller: str, model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{caller}: model is a {type(model).__name__}, but must be a torch.nn.Module")


def _sizeable_calls(layer: Any, like: torch.Tensor) -> Iterator[tuple[str, Problem]]:
    """A layer's forward on about 4,096 positions, in each layout."""
    rank, groups, widths = len(layer.kernel_size), layer.groups, (layer.out_channels, layer.in_channels)
    y_size = (round(4096 ** (1 / rank)),) * rank
    x_size = tuple(n * stride for n, stride in zip(y_size, layer.stride, strict=True))
    op, size, sizes, (first, second) = (
        (family.ADJOINT, y_size, x_size, widths[::-1])
        if layer.transposed
        else (family.FORWARD, x_size, y_size, widths)
    )
    shapes = (1, layer.in_channels, *size), (first, second // groups, *layer.kernel_size)
    for last in (False, True):
        tensors = [(*layout.dense(shape, like.dtype, last), like.device) for shape in shapes]
        scalars = (sizes, tuple(layer.stride), (0,) * rank, tuple(layer.dilation), groups, last, None, 0.0)
        yield op, meta.describe(op, (*tensors, None, None), scalars)


def _is_faster(name: str, layer: Any) -> bool:
    """Whether a family other than the vendor's would take it, as far as can be told without its input."""
    # Reading `weight` would run its parametrizations, and spectral norm's has a state.
    tensor = next(layer.parameters(), None)
    tensor = layer.weight if tensor is None else tensor
    if (backend := plans.BACKENDS.get(tensor.device.type)) is None:  # on meta, what wins on every device
        return bool(layer.in_channels == layer.out_channels == layer.groups > 1)
    for op, problem in _sizeable_calls(layer, tensor):
        able = (
            f
            for f in degenerate.families(problem) or backend.families()
            if op in f.ops and not f.declines(problem)
        )
        if next((f.kind == "native" or f.name == "linear" for f in able if not f.defers(problem)), False):
            return True
    return False


def _selection(layers: Any) -> tuple[Choice, str]:
    """Which layers to convert, and why the others are not."""
    if callable(layers) and not isinstance(layers, (type, torch.nn.Module)):
        return layers, "the function given as layers did not choose it"
    if not isinstance(layers, str) or layers not in ("all", "faster"):
        error = ValueError if isinstance(layers, str) else TypeError
        raise error(
            f'convert: layers is {layers!r}, but must be "all", "faster" or a function of (name, layer)'
        )
    return (
        _is_faster if layers == "faster" else lambda *_: True,
        "convops has no faster kernel for it on its device",
    )


def _change(caller: str, changes: list[tuple[Any, type]]) -> None:
    for layer, cls in changes:
        if not issubclass(cls, converted.Converted):
            converted.check_revertible(caller, layer)
    for layer, cls in changes:
        tracing.untwin(layer)
        converted.set_class(layer, cls)


def convert(model: torch.nn.Module, *, layers: str | Choice = "all", keep_layout: bool = False) -> Report:
    """Make a model's convolution layers run on convops, in place, and report on each.

    Parameters, ties, hooks, parametrizations, state_dict keys and isinstance checks stay as they are, and
    outputs have the layout that stock's would.

    Args:
        layers: "all"; "faster", those for which we have a faster kernel on the device that they are on; or a
            function of (name, layer) that says whether to convert it. The others are left, or made, stock.
        keep_layout: let a 1d layer give a channels-last output for a channels-last input, which saves a
            transposition. Stock's is contiguous, and a later `.view` may need that.
    """
    check_model("convert", model)
    (chooses, refusal), report, changes = _selection(layers), Report({}, {}), []
    for name, layer in model.named_modules():
        if not _is_convolution(layer):
            continue
        if (reason := _obstacle(model.get_submodule(name.rpartition(".")[0]), layer)) is not None:
            report.skipped[name] = reason
        elif not chooses(name, layer):
            changes.append((layer, converted.stock_class(type(layer))))
            report.skipped[name] = refusal
        else:
            changes.append((layer, _new_class(layer, bool(keep_layout))))
            report.converted[name] = type(layer).__name__
    _change("convert", changes)  # last, so that an error above leaves the model as it was
    return report


def revert(model: torch.nn.Module) -> None:
    """Undo `convert` and `compat.transformers.apply`, in place. Layers built from `convops.nn` stay."""
    check_model("revert", model)
    _change("revert", [(layer, converted.stock_class(type(layer))) for layer in model.modules()])
    for layer in model.modules():
        adapters.undo_apply(layer)
