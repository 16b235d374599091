"""Reading a graph from before functionalization, which still has views, in-place ops and changes of mode."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convops.core import torch_private

_MODULES = {
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._ops.aten",
    "_operator",
}
_AUGMENTED = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
_AUGMENTED |= {"ilshift", "irshift", "imatmul"}
# What stands before a layer's name in the path by which Dynamo reached it.
_WRAPPERS = {"L", "G", "getattr", "function", "func", "args", "self", "__self__"}


def value(argument: Any) -> Any:
    """An argument as it was traced: with fake tensors and symbolic sizes in place of nodes."""
    return map_arg(argument, lambda node: node.meta.get("example_value", node.meta.get("val")))


def is_tensor(argument: Any) -> bool:
    """Whether it is a plain one: no subclass, not wrapped by torch.func, and neither sparse nor nested."""
    found = value(argument)
    is_fake = isinstance(argument, Node) and isinstance(found, torch_private.FakeTensor)
    return is_fake and found.layout == torch.strided and not found.is_nested


def spelling(node: Node) -> str:
    """One name for torch's function, method, operator and ATen op, with "_" after it if it works in place.

    Another library's op has its namespace before its name.
    """
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    if node.target is getattr:
        return str(node.args[1])
    name, module = getattr(node.target, "__name__", "").partition(".")[0], node.target.__module__
    if module not in _MODULES:
        return f"{str(module).removeprefix('torch._ops.')}::{name}"
    if name in _AUGMENTED:
        return f"{name[1:]}_"
    return f"{name}_" if _is_told_to_write(node) else name


def _is_told_to_write(node: Node) -> bool:
    names = getattr(getattr(node.target, "__code__", None), "co_varnames", ())
    return bool(arguments(node, *names).get("inplace"))


def arguments(node: Node, *names: str) -> dict[str, Any]:
    keywords = {"input" if name == "self" else name: given for name, given in node.kwargs.items()}
    return dict(zip(names, node.args, strict=False)) | keywords


def norm_arguments(node: Node) -> dict[str, Any]:
    pairs = [("running_mean", "running_var"), ("weight", "bias")]
    first, second = pairs if node.target.__module__ == "torch.nn.functional" else pairs[::-1]
    return arguments(node, "input", *first, *second, "training", "momentum", "eps")


@functools.cache
def has_tag(name: str, tag: torch.Tag) -> bool:
    """Whether an ATen op of this name has it."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    return isinstance(packet, torch_private.OpPacket) and any(
        tag in getattr(packet, overload).tags for overload in packet.overloads()
    )


def is_pointwise(node: Node) -> bool:
    """Whether it makes a new tensor, element by element."""
    name = spelling(node)
    return not name.endswith("_") and has_tag(name, torch.Tag.pointwise)


def _written(node: Node) -> list[Node]:
    """What it may write. Of other libraries' ops, and of those with a graph inside, that is everything."""
    name = spelling(node)
    if (
        ("::" in name and not name.startswith("convops::conv"))
        or name.startswith("_")
        or "out" in node.kwargs
    ):
        return node.all_input_nodes
    if name == "instance_norm" or (name == "batch_norm" and norm_arguments(node).get("training")):
        return node.all_input_nodes[1:]  # its running statistics are among them
    return node.all_input_nodes[:1] if name.endswith("_") or name == "setitem" else []


def _storages(argument: Node) -> list[Any]:
    found = (t for t in torch_private.tree_leaves(value(argument)) if isinstance(t, torch_private.FakeTensor))
    return [t.untyped_storage() for t in found if t.layout == torch.strided]


class Order:
    """What may not be moved past what, as the graph stood before any change."""

    def __init__(self, graph: Graph) -> None:
        self.position: dict[Node, int] = {}
        self.region: dict[Node, int] = {}  # a change of grad mode, autocast or stream starts a new one
        self._last_write: dict[Any, int] = {}
        self._raw: set[Any] = set()
        region = 0
        for position, node in enumerate(graph.nodes):
            name = spelling(node)
            region += node.op == "call_function" and (value(node) is None or name.startswith("_"))
            self.position[node], self.region[node] = position, region
            for storage in (storage for target in _written(node) for storage in _storages(target)):
                self._last_write[storage] = position
            if name.startswith("as_strided") or has_tag(name, torch.Tag.inplace_view):
                self._raw.update(_storages(node.all_input_nodes[0]))
        returned = Counter(s for node in graph.output_node().all_input_nodes for s in _storages(node))
        self._last_write |= {storage: len(self.position) for storage, count in returned.items() if count > 1}

    def is_written_after(self, tensor: Node, node: Node) -> bool:
        """The caller may write one result and expect it in another, so those that share memory count."""
        return any(self._last_write.get(storage, -1) > self.position[node] for storage in _storages(tensor))

    def is_raw(self, tensor: Node) -> bool:
        """Whether its memory is addressed by strides, or its shape is changed in place."""
        return not self._raw.isdisjoint(_storages(tensor))


def layer(node: Node) -> str:
    """The path of the innermost module that made the node, or else the node's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if "__import_" not in path]
    names = re.findall(r"\w+", paths[-1].rpartition("cell_contents")[2]) if paths else []
    inside = itertools.dropwhile(lambda name: name in _WRAPPERS, names)
    return ".".join(name for name in inside if name != "_modules") or node.name


def tensor(node: Node) -> Tensor:
    found: Tensor = value(node)
    return found
