"""The pass: grow each convolution by its neighbours, choose its route, and put one call in their place.

The rest of the graph cannot tell. Every value that goes had one user, which goes too. The value that stays
is new memory with the strides that it was traced with, so each later view, copy and write does as it did.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from convops.compiler import calls, gains, gates, nodes, sites, streams, torch_private
from convops.compiler.memory import Memory
from convops.compiler.nodes import is_tensor, tensor, value
from convops.compiler.sites import Site
from convops.core import activations, family, layout
from convops.core.problem import Conv, Spec
from convops.core.torch_private import tree_leaves
from convops.meta import signature

_PRIMITIVES = {f"convops::{op}": op for op in (family.FORWARD, family.ADJOINT)}
_FOLLOWERS = (
    *(sites.crop, sites.affine, sites.residual, sites.activation, sites.rearrangement),
    *(gates.post_gate, gates.late_residual),
)


class Rewrite(NamedTuple):
    """What the pass did with one convolution."""

    layer: str  # its name in the model, or else in the graph
    op: str
    route: str | None  # None if it was left as it was
    absorbed: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        outcome = {
            gains.OURS: "rewritten to our kernel",
            gains.PRODUCT: "rewritten to a matrix product",
            gains.ATEN: "handed to Inductor, where ATen is safe with it",
            None: "left as it is",
        }[self.route]
        absorbed = f", with its {', '.join(self.absorbed)}" * bool(self.absorbed)
        return f"{'compile':9}{self.layer} ({self.op}): {outcome}{absorbed}, as {self.reason}"


def _may_end(site: Site, memory: Memory) -> bool:
    """Not with a crop's view, which has gaps; nor with a result that only we keep, if the caller gets it."""
    is_view = site.has("crop") and any(
        word == "crop" and layout.share_storage(*value((node, site.last))) for node, word in site.own.items()
    )
    is_kept = site.call.get("activation") in ("relu6", "leaky_relu") and tensor(site.last).requires_grad
    return not is_view and not (is_kept and memory.is_returned(site.last))


def _grown(site: Site, memory: Memory) -> Site:
    """With its pad and all that follows. The pre-gate comes later, as it has no bearing on the route."""
    result = tensor(site.node)
    if (padded := sites.pad(site)) and memory.may_fuse(padded.own, padded.last):
        site = padded
    # Where only a neighbour has a gradient, stock keeps neither the input nor the weight for backward.
    is_trained = any(value(site.call[name]).requires_grad for name in ("input", "weight"))
    best = site
    while (user := nodes.only_user(site.last)) and is_tensor(user) and tensor(user).dtype == result.dtype:
        larger = next(filter(None, (step(site, user) for step in _FOLLOWERS)), None)
        if not larger or tensor(user).requires_grad > is_trained or not memory.may_fuse(larger.own, user):
            break
        site = larger
        best = site if _may_end(site, memory) else best
    return best


def _problem_of(site: Site) -> Conv:
    """With the traced sizes, which adds no guard, and the result's dtype, which autocast may have chosen."""
    resolved, primitive = calls.resolve(site.name, value(site.call))
    output, input, weight = value((site.node, site.call["input"], site.call["weight"]))
    x = Spec.of(input) if resolved.batched else Spec.of(input).batched
    filters = torch.promote_types(output.dtype, torch.float32) if site.has("affine") else output.dtype
    tensors = (*x[:2], output.dtype, output.device), (*Spec.of(weight)[:2], filters, output.device)
    return calls.problem(primitive.op, *torch_private.hints(((*tensors, None, None), primitive.scalars)))


def _obstacle(node: Node, memory: Memory) -> str | None:
    if not all(map(memory.is_known, (node, *node.all_input_nodes))):
        return "its tensors are not plain ones, or change their shapes in place"
    if not all(is_tensor(n) for n in (node, *node.all_input_nodes) if isinstance(value(n), torch.Tensor)):
        return "not all its tensors are real floats with sizes that are known beforehand"
    return None


def _is_frozen(node: Node, filters: list[Node], constants: set[Node]) -> bool:
    """Whether a call's filters can be packed once. A frozen graph may yet switch gradients on."""
    return constants.issuperset(filters) and not tensor(node).requires_grad


def _facts(node: Node, is_ours: bool, filters: list[Node], constants: set[Node]) -> gains.Facts:
    operands = value(node.all_input_nodes)
    sizes = (n for t in operands for n in (t.shape[1:] if isinstance(t, torch.Tensor) else [t]))
    is_static = all(isinstance(n, int) for n in sizes)
    return gains.Facts(is_ours, tensor(node).requires_grad, _is_frozen(node, filters, constants), is_static)


def _choose(site: Site, memory: Memory, constants: set[Node]) -> tuple[Site, str | None, str]:
    if reason := _obstacle(site.node, memory):
        return site, None, reason
    scalars = [given for name, given in site.call.items() if name not in Conv.OPERANDS]
    if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value(scalars))):
        return site, None, "one of its integers is a tensor's or NumPy's"

    def route_of(site: Site) -> tuple[str | None, str]:
        return gains.route(_problem_of(site), _facts(site.node, site.is_ours, site.filters, constants))

    try:
        grown = _grown(site, memory)
        route, reason = route_of(grown)
        if route != gains.OURS:  # any other route takes the call as it was written
            return site, *route_of(site)
    except RuntimeError as refusal:  # of the few calls that stock takes beyond our limits
        return site, None, str(refusal)
    gated = gates.pre_gate(grown)
    return gated if gated and memory.may_fuse(gated.own, gated.last) else grown, route, reason


def _kept_by_us_alone(site: Site, route: str) -> set[str]:
    """The operands that our backward reads, and that eager mode may not have kept for its own."""
    call = value(site.call)
    name, slope = call.get("activation"), call.get("negative_slope", 0)
    recomputes = site.has("gated") or (name and not activations.output_suffices(name, slope))
    kept = {"bias"} if recomputes and site.has("bias") and not site.has("affine") else set()
    if site.is_ours and (recomputes or site.has("affine")):  # eager keeps each for the other's gradient only
        kept |= {a for a, b in (("input", "weight"), ("weight", "input")) if not call[b].requires_grad}
    is_cast = site.has("affine") and call["weight"].dtype != tensor(site.node).dtype  # eager keeps the cast
    if is_cast or (site.is_ours and route == gains.ATEN and not call["input"].requires_grad):
        kept.add("weight")
    # Stock pads a copy where it cannot pad evenly. Our eager op copies only an inference tensor.
    may_copy = not (site.has("pre_gate") or (site.is_ours and call["input"].requires_grad))
    is_padded = site.has("pad") or (may_copy and calls.pads_unevenly(site.name, call))
    return kept - {"input"} if site.has("pre_gate") else kept | {"input"} if is_padded else kept


def _is_turned_later(node: Node) -> bool:
    """Whether some (B, C, L) value that comes of this one has its channels innermost, or is transposed."""
    reached, waiting = {node}, [node]
    while waiting:
        for user in filter(is_tensor, waiting.pop().users.keys() - reached):
            if layout.is_channels_last(tensor(user)):
                return True
            reached.add(user)
            waiting += [user] * nodes.are_equal(tensor(user).shape[:2], tensor(node).shape[:2])
    return False


def _replace(site: Site, route: str, frozen: bool, memory: Memory) -> None:
    last, call, flipped = site.last, dict(site.call), "output" in site.flipped
    result = tensor(last).mT if flipped else tensor(last)
    is_batched = result.dim() > site.rank + 1
    call["channels_last"] = layout.is_channels_last(result if is_batched else Spec.of(result).batched)
    if route == gains.OURS and site.rank == 1 and is_batched:
        call["follows_input"] = flipped or _is_turned_later(last)
        source = call["input"]
        if source.target is calls.convolve and len(source.users) == 1 and not site.has("gated"):
            source.update_kwarg("order", None)  # we take any strides, and nothing else sees these
    if result.requires_grad:
        call["copied"] = [
            name
            for name in sorted(_kept_by_us_alone(site, route))
            if not memory.is_private(call[name], site.own)
        ]
        call["leaves"] = [
            name for name in ("input", "weight") if site.rank > 1 and call[name].op == "placeholder"
        ]
    shape, strides = torch_private.hints((tensor(last).shape, tensor(last).stride()))
    call["order"] = sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))
    with last.graph.inserting_after(last):
        new = last.graph.call_function(calls.convolve, (site.name, route, frozen), call)
    new.meta = dict(last.meta)
    last.replace_all_uses_with(new)
    for node in reversed(list(last.graph.nodes)):
        if node in site.own and not node.users:  # one whose sizes are asked for is left to AOTAutograd
            node.graph.erase_node(node)


def _give_way(node: Node, memory: Memory, frozen: bool, constants: set[Node]) -> None:
    """A primitive that the program calls itself, as one that was exported and decomposed does."""
    if node.kwargs or _obstacle(node, memory):
        return
    op, args = _PRIMITIVES[nodes.spelling(node)], value(node.args)
    described = torch_private.hints((signature.signatures(args[:4]), signature.frozen(args[4:])))
    weight: Any = node.args[1]
    facts = _facts(node, True, [weight], constants)
    if route := gains.route(calls.problem(op, *described), facts)[0]:
        node.target, node.args = (
            calls.run,
            (op, route, facts.is_frozen if route == gains.OURS else frozen, *node.args),
        )


def rewrite(graph: Graph, stock: bool, freezing: bool) -> list[Rewrite]:
    """Change the graph in place: our convolutions and, if `stock`, torch's too."""
    streams.write_out(graph)
    for node in reversed(graph.nodes):
        if (nodes.is_query(node) or node.target is getattr) and not node.users:  # Dynamo leaves these behind
            graph.erase_node(node)
    memory, frozen, report = Memory(graph), freezing and not torch.is_grad_enabled(), []
    constants = nodes.constants(graph) if frozen else set()
    for node in list(graph.nodes):
        if nodes.spelling(node) in _PRIMITIVES:
            _give_way(node, memory, frozen, constants)
        elif (site := Site.at(node)) and (stock or site.is_ours):
            site, route, reason = _choose(site, memory, constants)
            absorbed = tuple(dict.fromkeys(filter(None, site.own.values())))
            report.append(Rewrite(nodes.layer(node), site.name, route, absorbed, reason))
            if route == gains.OURS:
                _replace(site, route, _is_frozen(site.last, site.filters, constants), memory)
            elif route is not None:
                _replace(site, route, frozen, memory)
    return report
