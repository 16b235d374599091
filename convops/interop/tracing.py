"""Converted layers under `torch.fx`, whose passes know a layer as a leaf of torch.nn's exact type."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch.fx import Graph

from convops.core import torch_private
from convops.interop import stock

_METHODS: dict[bool, tuple[str, Any]] = {
    False: ("_conv_forward", stock.conv_forward),
    True: ("forward", stock.transposed_forward),
}
_paths: weakref.WeakKeyDictionary[Graph, set[str]] = (
    weakref.WeakKeyDictionary()
)  # the layers that await a twin


def _is_plain(layer: Any) -> bool:
    """Whether it is a converted layer of torch.nn's own class, with no option and no method of its own."""
    cls = vars(type(layer)).get("_convops_base")
    is_exact = cls is not None and layer._convops_origin[0] is cls
    return is_exact and not layer._convops_chosen and vars(layer).keys().isdisjoint(dict(_METHODS.values()))


def _twin(layer: Any) -> Any:
    """A layer of stock's type, with the same parameters, that still runs on our ops."""
    twin = object.__new__(layer._convops_base)
    name, method = _METHODS[layer.transposed]
    vars(twin).update(vars(layer), **{name: functools.partial(method, twin)})
    return twin


def is_twins(layer: Any, name: str) -> bool:
    """Whether a method on the instance is what makes it a twin."""
    return (name, getattr(vars(layer).get(name), "func", None)) in _METHODS.values()


def untwin(layer: Any) -> None:
    for name, _ in _METHODS.values():
        if is_twins(layer, name):
            delattr(layer, name)


def _with_twins(traced: Any, paths: Any, next_transform: Any, code: list[str]) -> list[str]:
    """Runs when the graph gets its module, whose containers are its own. The model is left as it is."""
    module: Any = getattr(traced(), "owning_module", None)
    while module is not None and paths:
        parent, _, name = paths.pop().rpartition(".")
        with contextlib.suppress(AttributeError):  # a pass has removed the call
            container = module.get_submodule(parent)
            if type(container) in (type(module), torch.nn.Module) and _is_plain(getattr(container, name)):
                setattr(container, name, _twin(getattr(container, name)))
    return code if next_transform is None else next_transform(code)


def as_leaf(layer: Any, input: Any) -> Any:
    """The call of a layer that is being traced, as one node. None if the tracer must look inside."""
    tracer: Any = input.tracer
    if not _is_plain(layer) or torch_private.has_hooks(layer) or not isinstance(tracer, torch.fx.Tracer):
        return None
    if not (path := tracer.path_of_module(layer)):
        return None
    if (graph := tracer.graph) not in _paths:
        paths = _paths[graph] = set()
        graph.on_generate_code(
            lambda before: functools.partial(_with_twins, weakref.ref(graph), paths, before)
        )
    _paths[graph].add(path)
    return tracer.create_proxy("call_module", path, (input,), {})
