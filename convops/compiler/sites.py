"""A convolution in a graph, and the nodes around it that our op can do in the same pass."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from convops.compiler import nodes, torch_private
from convops.compiler.nodes import Order, is_tensor, spelling, tensor, value
from convops.core import activations, layout
from convops.core.activations import DEFAULT_SLOPE
from convops.core.problem import Conv

_CONVOLUTION = re.compile(r"(convops::)?(conv(_transpose)?[123]d)")
_FORWARD = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
# The backward of a smooth activation repeats the convolution, which only a short filter does for nothing.
_MOST_TAPS_TO_RECOMPUTE = 9
PAD, PRE_GATE = "pad", "pre-gate"  # the words for what comes before a convolution


@dataclasses.dataclass
class Site:
    node: Node
    name: str  # of the public op
    is_ours: bool
    # The arguments of that op, and of `calls.convolve`, by name. They hold nodes of the graph.
    call: dict[str, Any]
    absorbed: dict[Node, str] = dataclasses.field(default_factory=dict)  # with a word for each
    keeps_layout: bool = False  # whether its result is channels-last where the traced one was not

    @classmethod
    def at(cls, node: Node) -> Site | None:
        if node.op != "call_function" or not (match := _CONVOLUTION.fullmatch(spelling(node))):
            return None
        call = nodes.arguments(node, *(_TRANSPOSED if match[3] else _FORWARD))
        return cls(node, match[2], bool(match[1]), call)

    @property
    def rank(self) -> int:
        return int(self.name[-2])

    @property
    def transposed(self) -> bool:
        return "transpose" in self.name

    @property
    def scalars(self) -> list[Any]:
        return [given for name, given in self.call.items() if name not in Conv.OPERANDS]

    @property
    def last(self) -> Node:
        """The node whose value the rewritten call gives."""
        after = (node for node, word in reversed(self.absorbed.items()) if word not in (PAD, PRE_GATE))
        return next(after, self.node)

    @property
    def gates(self) -> dict[str, tuple[Node, bool]]:
        """For a call of the causal op: tensors by its names for them, and whether each is (B, L, C)."""
        return self.call.get("gates", {})  # type: ignore[no-any-return]

    def with_arguments(self, **changes: Any) -> Site:
        return dataclasses.replace(self, call=self.call | changes)

    @property
    def reads(self) -> Iterator[tuple[Node, Node]]:
        """Each tensor that it takes from outside, and the node that read it."""
        own = (self.node, *self.absorbed)
        return ((t, node) for node in own for t in node.all_input_nodes if t not in own)


def _is_size(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt))


def _pad(site: Site, node: Node) -> dict[str, Any] | None:
    if site.transposed or site.call.get("padding_mode", "zeros") != "zeros":
        return None
    if spelling(node) not in ("pad", "constant_pad_nd"):
        return None
    call = nodes.arguments(node, "input", "pad", *["mode"] * (spelling(node) == "pad"), "value")
    if call.get("mode", "constant") != "constant" or call.get("value") not in (None, 0):
        return None
    # Where a negative amount has cropped, the convolution's own padding must not read what was there.
    fits = isinstance(call["pad"], (tuple, list)) and len(call["pad"]) <= 2 * site.rank
    fits = fits and is_tensor(call["input"]) and all(_is_size(n) and n >= 0 for n in value(call["pad"]))
    return {"input": call["input"], "pad": call["pad"]} if fits else None


def _slices(node: Node, dims: int) -> list[Any] | None:
    """An index for each dimension, if the node takes a subscript."""
    name = spelling(node)
    if name == "getitem":
        index: list[Any] = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
        at = index.index(...) if ... in index else len(index)
        before, after = index[:at], index[at + 1 :]
        return before + [slice(None)] * (dims - len(before) - len(after)) + after
    if name == "slice":
        call = nodes.arguments(node, "input", "dim", "start", "end", "step")
        index = [slice(None)] * dims
        index[call.get("dim", 0)] = slice(call.get("start"), call.get("end"), call.get("step"))
        return index
    return None


def _crop(site: Site, node: Node) -> dict[str, Any] | None:
    before, after = tensor(site.last), tensor(node)
    index = _slices(node, before.dim())
    if index is None or "crop" in site.call or site.call.get("residual") is not None:
        return None
    if not all(isinstance(item, slice) and item.step in (None, 1) for item in index):
        return None
    bounds = [(item.start, item.stop) for item in index[-site.rank :]]
    is_spatial = all(
        layout.certainly(a == b) for a, b in zip(before.shape[: -site.rank], after.shape, strict=False)
    )
    is_sized = all(bound is None or _is_size(value(bound)) for pair in bounds for bound in pair)
    return {"crop": bounds} if is_spatial and is_sized and after.numel() != 0 else None


def other_operand(first: Node, node: Node, *names: str) -> Node | None:
    """The second tensor of a sum or a product, unless that is the one which it overwrites."""
    name = spelling(node)
    if name.rstrip("_") not in names or len(node.args) != 2 or node.kwargs:
        return None
    other = node.args[1] if node.args[0] is first else None if name.endswith("_") else node.args[0]
    is_usable = isinstance(other, Node) and other is not first and is_tensor(other)
    return other if is_usable and tensor(other).is_floating_point() else None  # type: ignore[return-value, arg-type]


def _is_linear(site: Site) -> bool:
    return site.call.get("residual") is None and site.call.get("activation") is None


def _per_channel(site: Site, node: Node) -> dict[str, Any] | None:
    """A batch norm with fixed statistics, or the product and the sum that it is often written as."""
    output, step = tensor(site.last), None
    if not _is_linear(site) or output.dim() != site.rank + 2:
        return None
    if site.transposed and not layout.certainly(value(site.call.get("groups", 1)) == output.shape[1]):
        return None
    if spelling(node) == "batch_norm":
        call = nodes.norm_arguments(node)
        if call["input"] is site.last and not call.get("training") and call["running_mean"] is not None:
            step = {name: call.get(name) for name in ("running_mean", "running_var", "weight", "bias")} | {
                "eps": call.get("eps", 1e-5)
            }
    elif (other := other_operand(site.last, node, "add", "mul")) is not None:
        shape, wanted = tensor(other).shape, (1, output.shape[1], *[1] * site.rank)
        is_ranked = len(shape) in (site.rank + 1, site.rank + 2)
        if is_ranked and all(
            layout.certainly(a == b) for a, b in zip(shape[::-1], wanted[::-1], strict=False)
        ):
            step = {"bias" if spelling(node).startswith("add") else "weight": other}
    return step and {"affine": [*site.call.get("affine", ()), step]}


def have_one_shape(a: Node, b: Node) -> bool:
    shapes = tensor(a).shape, tensor(b).shape
    return len(shapes[0]) == len(shapes[1]) and all(
        layout.certainly(m == n) for m, n in zip(*shapes, strict=True)
    )


def _residual(site: Site, node: Node) -> dict[str, Any] | None:
    if not _is_linear(site) or (other := other_operand(site.last, node, "add")) is None:
        return None
    return {"residual": other} if have_one_shape(other, site.last) else None


def activation_of(node: Node) -> dict[str, Any] | None:
    name, slope = spelling(node).rstrip("_"), DEFAULT_SLOPE
    if name == "hardtanh":
        call = nodes.arguments(node, "input", "min_val", "max_val")
        name = "relu6" if (call.get("min_val"), call.get("max_val")) == (0, 6) else name
    elif name == "gelu" and nodes.arguments(node, "input", "approximate").get("approximate") == "tanh":
        name = "gelu_tanh"
    elif name == "leaky_relu":
        slope = nodes.arguments(node, "input", "negative_slope").get("negative_slope", slope)
    elif name == "elu":  # ours has no alpha and no scales; a flag among them is `inplace`
        others = (*node.args[1:], *node.kwargs.values())
        name = name if all(isinstance(n, bool) or n == 1 for n in others) else ""
    if name not in activations.ACTIVATIONS or isinstance(slope, Node) or "out" in node.kwargs:
        return None
    return {"activation": name, "negative_slope": float(slope)}


def _activation(site: Site, node: Node) -> dict[str, Any] | None:
    if site.call.get("activation") is not None or (found := activation_of(node)) is None:
        return None
    if tensor(node).requires_grad and not activations.output_suffices(*found.values()):
        taps = math.prod(torch_private.hints(tensor(site.call["weight"]).shape[1:]))
        if site.transposed or site.call.get("residual") is not None or taps > _MOST_TAPS_TO_RECOMPUTE:
            return None
    return found


_FOLLOWERS = {"crop": _crop, "batch norm": _per_channel, "residual": _residual, "activation": _activation}


def only_user(node: Node) -> Node | None:
    for user in list(node.users):
        is_query = user.target is getattr or spelling(user) in ("size", "sym_size", "stride")
        if is_query and not user.users:  # Dynamo leaves these behind
            node.graph.erase_node(user)
    return next(iter(node.users)) if len(node.users) == 1 else None


def extended(
    site: Site, words: dict[Node, str], changes: dict[str, Any], order: Order, taken: set[Node]
) -> Site | None:
    """With more nodes. It runs where its last node stood, so nothing may write its operands."""
    larger = dataclasses.replace(site, call=site.call | changes, absorbed=site.absorbed | words)
    if any(
        node in taken or order.region[node] != order.region[site.node] or order.is_raw(node) for node in words
    ):
        return None
    return None if any(order.is_written_after(t, reader) for t, reader in larger.reads) else larger


def grown(site: Site, order: Order, taken: set[Node]) -> Site:
    """With all that a convolution's epilogue can absorb."""
    source = site.call["input"]
    if only_user(source) is site.node and (changes := _pad(site, source)):
        site = extended(site, {source: PAD}, changes, order, taken) or site
    while (
        (user := only_user(site.last)) and is_tensor(user) and tensor(user).dtype == tensor(site.node).dtype
    ):
        found = ((word, changes) for word, match in _FOLLOWERS.items() if (changes := match(site, user)))
        word, changes = next(found, ("", None))
        # We may save an activation's output for backward, where stock saves its input.
        is_saved = word == "activation" and tensor(user).requires_grad
        if not changes or (is_saved and order.is_written_after(user, user)):
            break
        if (larger := extended(site, {user: changes.get("activation", word)}, changes, order, taken)) is None:
            break
        site = larger
    return site
