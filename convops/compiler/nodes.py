"""Reading the nodes of Dynamo's graph, which spells one op in many ways."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from convops.core import layout, torch_private

_TORCH = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._ops.aten", "_operator")
# What stands before a layer's name in the path by which Dynamo reached it.
_WRAPPERS = {"L", "G", "getattr", "function", "func", "args", "self", "__self__"}


def value(argument: Any) -> Any:
    """An argument as it was traced: with fake tensors and symbolic sizes in place of nodes."""
    return map_arg(argument, lambda node: node.meta.get("example_value", node.meta.get("val")))


def tensor(node: Node) -> Tensor:
    return cast(Tensor, value(node))


def is_plain(found: Any) -> bool:
    """Whether it is a tensor, but no subclass, not wrapped by torch.func, and neither sparse nor nested."""
    return (
        isinstance(found, torch_private.FakeTensor) and found.layout == torch.strided and not found.is_nested
    )


def is_tensor(argument: Any) -> bool:
    """Whether it is a node that gives a plain tensor of floats, whose sizes do not depend on values."""
    found = value(argument)
    return is_plain(found) and found.is_floating_point() and not has_free_unbacked_symbols(found)


def are_equal(sizes: Any, others: Any) -> bool:
    return len(sizes) == len(others) and all(
        layout.certainly(m == n) for m, n in zip(sizes, others, strict=True)
    )


def spelling(node: Node) -> str:
    """One name for torch's function, method, operator and ATen op. Another library's has its namespace."""
    if node.op != "call_function":
        return str(node.target) if node.op == "call_method" else ""
    if node.target is getattr:
        return str(node.args[1])
    name, module = getattr(node.target, "__name__", "").partition(".")[0], node.target.__module__
    if module not in _TORCH:
        return f"{str(module).removeprefix('torch._ops.')}::{name}"
    return {"iadd": "add_", "imul": "mul_"}.get(name, name)


def arguments(node: Node, *names: str) -> dict[str, Any]:
    keywords = {"input" if name == "self" else name: given for name, given in node.kwargs.items()}
    return dict(zip(names, node.args, strict=False)) | keywords


def is_query(node: Node) -> bool:
    """Whether it asks for a tensor's sizes or strides, and so reads no value."""
    return spelling(node) in ("size", "sym_size", "shape", "stride", "sym_stride")


def only_user(node: Node) -> Node | None:
    users = [user for user in node.users if not is_query(user)]
    return users[0] if len(users) == 1 else None


def constants(graph: Graph) -> set[Node]:
    """What freezing folds: all that follows from parameters and buffers, which are then no arguments."""
    found: set[Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes[: 1 if spelling(node) in ("to", "type_as") else None]
        if node.op != "placeholder" and found.issuperset(sources):
            found.add(node)
    return found


@functools.cache
def has_tag(name: str, tag: torch.Tag) -> bool:
    """Whether an ATen op of this name has it."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    return isinstance(packet, torch_private.OpPacket) and any(
        tag in getattr(packet, overload).tags for overload in packet.overloads()
    )


def layer(node: Node) -> str:
    """The path of the innermost module that made the node, or else the node's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if "__import_" not in path]
    names = re.findall(r"\w+", paths[-1].rpartition("cell_contents")[2]) if paths else []
    inside = itertools.dropwhile(lambda name: name in _WRAPPERS, names)
    return ".".join(name for name in inside if name != "_modules") or node.name
