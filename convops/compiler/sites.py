"""A convolution in a graph, and the neighbours that our op can do in the same pass.

Each step looks at one node and gives the site with that node absorbed, or None. A step only says that the
values would be the same. Whether the nodes may run as one is for `memory.py` to say.
"""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any

import torch
from torch.fx import Node

from convops.compiler import nodes, torch_private
from convops.compiler.nodes import are_equal, is_tensor, spelling, tensor, value
from convops.core import activations
from convops.core.activations import DEFAULT_SLOPE

_CONVOLUTION = re.compile(r"(convops::)?(conv(_transpose)?[123]d)")
_FORWARD = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_COPIES = ("contiguous", "clone", "to", "type", "type_as", "float", "half", "bfloat16")
# The backward of a smooth activation repeats the convolution, which only a short filter does for nothing.
_MOST_TAPS_TO_RECOMPUTE = 9


@dataclasses.dataclass(frozen=True)
class Site:
    node: Node
    name: str  # of the public op
    is_ours: bool
    call: dict[str, Any]  # the arguments of that op and of `calls.convolve`, which hold nodes of the graph
    last: Node  # the node whose value the call gives
    own: dict[Node, str]  # all that the call replaces, with a word for each neighbour that does any work

    @classmethod
    def at(cls, node: Node) -> Site | None:
        if node.op != "call_function" or not (match := _CONVOLUTION.fullmatch(spelling(node))):
            return None
        call = nodes.arguments(node, *(_TRANSPOSED if match[3] else _FORWARD))
        return cls(node, match[2], bool(match[1]), call, node, {node: ""})

    @property
    def rank(self) -> int:
        return int(self.name[-2])

    @property
    def transposed(self) -> bool:
        return "transpose" in self.name

    @property
    def flipped(self) -> tuple[str, ...]:
        """The names of the tensors that the graph has as (B, L, C). The result's is "output"."""
        return self.call.get("flipped", ())  # type: ignore[no-any-return]

    @property
    def filters(self) -> list[Node]:
        """What the filters are made of: the weight, and all that scales it."""
        scales = (
            step.get(name) for step in self.call.get("affine", ()) for name in ("running_var", "weight")
        )
        return [self.call["weight"], *filter(None, scales)]

    def has(self, *names: str) -> bool:
        return any(self.call.get(name) is not None for name in names)

    def before(self, words: dict[Node, str], **changes: Any) -> Site:
        return dataclasses.replace(self, call=self.call | changes, own=words | self.own)

    def then(self, node: Node, word: str, **changes: Any) -> Site:
        """A tensor among the changes lies as the result does."""
        if "output" in self.flipped:
            changes.setdefault(
                "flipped", (*self.flipped, *(k for k in changes if isinstance(changes[k], Node)))
            )
        return dataclasses.replace(self, call=self.call | changes, last=node, own=self.own | {node: word})


def _is_size(argument: Any) -> bool:
    return isinstance(value(argument), (int, torch.SymInt))


def pad(site: Site) -> Site | None:
    node = site.call["input"]
    if spelling(node) not in ("pad", "constant_pad_nd") or nodes.only_user(node) is not site.node:
        return None
    call = nodes.arguments(node, "input", "pad", *["mode"] * (spelling(node) == "pad"), "value")
    modes = call.get("mode", "constant"), site.call.get("padding_mode", "zeros")
    if site.transposed or modes != ("constant", "zeros") or call.get("value") not in (None, 0):
        return None
    # Where a negative amount has cropped, the convolution's own padding must not read what was there.
    fits = isinstance(call["pad"], (tuple, list)) and len(call["pad"]) <= 2 * site.rank
    fits = fits and is_tensor(call["input"]) and all(_is_size(n) and value(n) >= 0 for n in call["pad"])
    return site.before({node: "pad"}, input=call["input"], pad=call["pad"]) if fits else None


def _subscript(node: Node, dims: int) -> list[Any]:
    """An index for each dimension, if the node takes any."""
    if spelling(node) == "getitem":
        index: list[Any] = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
        at = index.index(...) if ... in index else len(index)
        before, after = index[:at], index[at + 1 :]
        return before + [slice(None)] * (dims - len(before) - len(after)) + after
    call = nodes.arguments(node, "input", "dim", "start", "end", "step")
    if spelling(node) != "slice":
        return []
    index = [slice(None)] * dims
    index[call.get("dim", 0)] = slice(call.get("start"), call.get("end"), call.get("step"))
    return index


def crop(site: Site, node: Node) -> Site | None:
    before, after = tensor(site.last), tensor(node)
    index = _subscript(node, before.dim())
    if not index or site.has("crop", "residual", "gated") or site.flipped:
        return None
    if not all(isinstance(item, slice) and item.step in (None, 1) for item in index):
        return None
    bounds = [(item.start, item.stop) for item in index[-site.rank :]]
    is_spatial = are_equal(before.shape[: -site.rank], after.shape[: -site.rank])
    is_sized = all(bound is None or _is_size(bound) for pair in bounds for bound in pair)
    return site.then(node, "crop", crop=bounds) if is_spatial and is_sized and after.numel() != 0 else None


def other_operand(first: Node, node: Node, name: str) -> Node | None:
    """The second tensor of a sum or a product."""
    if spelling(node).rstrip("_") != name or len(node.args) != 2 or node.kwargs:
        return None
    other: Any = node.args[node.args[0] is first]
    return other if other is not first and is_tensor(other) else None


def _batch_norm(site: Site, node: Node) -> dict[str, Any] | None:
    pairs = [("running_mean", "running_var"), ("weight", "bias")]
    first, second = pairs if node.target.__module__ == "torch.nn.functional" else pairs[::-1]
    call = nodes.arguments(node, "input", *first, *second, "training", "momentum", "eps")
    if call["input"] is not site.last or call.get("training") or call["running_mean"] is None:
        return None
    return {name: call.get(name) for name in (*first, *second)} | {"eps": call.get("eps", 1e-5)}


def affine(site: Site, node: Node) -> Site | None:
    """A batch norm with fixed statistics, or the product and the sum that it is often written as."""
    output = tensor(site.last)
    if site.has("residual", "activation", "gated") or site.flipped or output.dim() != site.rank + 2:
        return None
    step = _batch_norm(site, node) if spelling(node) == "batch_norm" else None
    per_channel = (output.shape[1], *[1] * site.rank)
    for name, role in (("mul", "weight"), ("add", "bias")):
        other = other_operand(site.last, node, name)
        if other and any(are_equal(tensor(other).shape, s) for s in (per_channel, (1, *per_channel))):
            step = {role: other}
    return site.then(node, "batch norm", affine=(*site.call.get("affine", ()), step)) if step else None


def residual(site: Site, node: Node) -> Site | None:
    other = other_operand(site.last, node, "add")
    if other is None or site.has("residual", "activation", "gated"):
        return None
    is_alike = are_equal(tensor(other).shape, tensor(site.last).shape)
    return site.then(node, "residual", residual=other) if is_alike else None


def _activation_of(node: Node) -> tuple[str, Any]:
    name = spelling(node).rstrip("_")
    if name == "leaky_relu":
        return name, nodes.arguments(node, "input", "negative_slope").get("negative_slope", DEFAULT_SLOPE)
    if name == "hardtanh":
        call = nodes.arguments(node, "input", "min_val", "max_val")
        name = "relu6" if (call.get("min_val"), call.get("max_val")) == (0, 6) else name
    elif name == "gelu" and nodes.arguments(node, "input", "approximate").get("approximate") == "tanh":
        name = "gelu_tanh"
    elif name == "elu":  # ours has no alpha and no scales; a flag among them is `inplace`
        others = (*node.args[1:], *node.kwargs.values())
        name = name if all(isinstance(n, bool) or n == 1 for n in others) else ""
    return name, DEFAULT_SLOPE


def activation(site: Site, node: Node) -> Site | None:
    name, slope = _activation_of(node)
    if name not in activations.ACTIVATIONS or isinstance(slope, Node) or site.has("activation", "gated"):
        return None
    if nodes.arguments(node, "input").get("input") is not site.last:  # it is only the `out`
        return None
    if tensor(node).requires_grad and not activations.output_suffices(name, slope):
        taps = math.prod(torch_private.hints(tensor(site.call["weight"]).shape[1:]))
        if site.transposed or site.has("residual") or taps > _MOST_TAPS_TO_RECOMPUTE:
            return None
    return site.then(node, name, activation=name, negative_slope=float(slope))


def passes_on(node: Node, source: Any) -> bool | None:
    """If a node gives the values of `source`, whether it turns (B, C, L) into (B, L, C). Otherwise None."""
    if node.args[:1] != (source,) or not (is_tensor(node) and is_tensor(source)):
        return None
    name, given, (after, before) = spelling(node), value(node.args[1:]), value((node, source))
    if name in _COPIES:
        return False if (after.dtype, after.device) == (before.dtype, before.device) else None
    dims = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    order = [dim % 3 if isinstance(dim, int) else -1 for dim in dims]
    is_swap = name in ("transpose", "swapaxes", "movedim") and sorted(order) == [1, 2]
    is_swap = is_swap or name == "mT" or (name == "permute" and order == [0, 2, 1])
    return True if is_swap and before.dim() == 3 else None


def rearrangement(site: Site, node: Node) -> Site | None:
    """Models keep tokens as (B, L, C), and copy or cast for safety."""
    swaps = passes_on(node, site.last)
    if swaps is None or (swaps and site.rank > 1):
        return None
    flipped = tuple(sorted(set(site.flipped) ^ {"output"})) if swaps else site.flipped
    return site.then(node, "transposition" * swaps, flipped=flipped)
