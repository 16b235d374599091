"""The pass: grow each convolution by its neighbours, choose its route, and put one call in their place."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from convops import meta
from convops.compiler import calls, gains, gates, layouts, nodes, sites, torch_private
from convops.compiler.nodes import Order, is_tensor, tensor, value
from convops.compiler.sites import Site
from convops.core import family, layout
from convops.core.problem import Conv, Spec
from convops.core.torch_private import tree_leaves
from convops.meta import signature

_PRIMITIVES = {f"convops::{op}": op for op in (family.FORWARD, family.ADJOINT)}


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


def _problem(op: str, tensors: Any, scalars: Any) -> Conv:
    """With the sizes that it was traced with, which adds no guard. They decide speed only."""
    problem = meta.describe(op, torch_private.hints(tensors), torch_private.hints(signature.frozen(scalars)))
    assert isinstance(problem, Conv)
    return problem


def _problem_of(site: Site) -> Conv:
    """In the result's dtype, which autocast may have chosen."""
    resolved, primitive = calls.resolve(site.name, value(site.call))
    output, input, weight = (tensor(node) for node in (site.node, site.call["input"], site.call["weight"]))
    x = Spec.of(input) if resolved.batched else Spec.of(input).batched
    tensors = (*((*spec[:2], output.dtype, output.device) for spec in (x, Spec.of(weight))), None, None)
    return _problem(primitive.op, tensors, primitive.scalars)


def _obstacle(node: Node, order: Order) -> str | None:
    if any(value(n) is None for n in (node, *node.all_input_nodes)):
        return "an earlier pass has left no sizes for its operands"
    tensors = [n for n in (node, *node.all_input_nodes) if isinstance(value(n), torch.Tensor)]
    if not all(map(is_tensor, tensors)):
        return "its tensors are not plain ones"
    if has_free_unbacked_symbols(tree_leaves(value(tensors))):
        return "its sizes depend on values"
    if not tensor(node).is_floating_point():
        return "it is not in real floats"
    return "its memory is addressed by strides" if any(map(order.is_raw, tensors)) else None


def _facts(node: Node, is_ours: bool, frozen: bool) -> gains.Facts:
    operands = value(node.all_input_nodes)
    sizes = (n for t in operands for n in (t.shape[1:] if isinstance(t, torch.Tensor) else [t]))
    return gains.Facts(is_ours, tensor(node).requires_grad, frozen, all(isinstance(n, int) for n in sizes))


def _choose(site: Site, order: Order, taken: set[Node], frozen: bool) -> tuple[Site, str | None, str]:
    if reason := _obstacle(site.node, order):
        return site, None, reason
    if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value(site.scalars))):
        return site, None, "one of its integers is a tensor's or NumPy's"
    grown, facts = sites.grown(site, order, taken), _facts(site.node, site.is_ours, frozen)
    try:
        route, reason = gains.route(_problem_of(grown), facts)
        if route != gains.OURS and grown.absorbed:  # any other route takes the call as it was written
            return site, *gains.route(_problem_of(site), facts)
        if route == gains.OURS:
            grown = gates.grown(grown, order, taken)
    except RuntimeError as refusal:  # of the few calls that stock takes beyond our limits
        return site, None, str(refusal)
    return grown, route, reason


def _replace(site: Site, route: str, frozen: bool, replaced: dict[Node, Node]) -> None:
    graph, last, call = site.node.graph, site.last, site.call
    result, dims = tensor(last), layouts.order_of(tensor(last))
    # Told in so many words, as the input may no longer lie as it did.
    is_last = layout.is_channels_last(result if result.dim() > site.rank + 1 else Spec.of(result).batched)
    if "gates" in call:  # a product that was the input has been absorbed
        call = call | {"input": None, "gates": {"input": (call["input"], False)} | site.gates}
    call = nodes.map_arg(call, lambda node: replaced.get(node, node)) | {
        "channels_last": is_last or site.keeps_layout
    }
    with graph.inserting_before(last):
        for name in ("input", "weight") if site.rank > 1 and result.requires_grad else ():
            if call[name].op == "placeholder" and tensor(call[name]).requires_grad:
                call = call | {name: graph.call_function(calls.keeping_layout, (call[name],))}
        if "gates" in call:
            new = graph.call_function(calls.gated, (), call)
        else:
            new = graph.call_function(calls.convolve, (site.name, route, frozen), call)
        new.meta = dict(last.meta)
        if not site.keeps_layout:
            new = graph.call_function(calls.in_order, (new, dims))
            new.meta = dict(last.meta)
    last.replace_all_uses_with(new)
    replaced[last] = new


def _give_way(node: Node, order: Order, frozen: bool) -> None:
    """A primitive that the program calls itself, as one that was exported and decomposed does."""
    if node.kwargs or _obstacle(node, order):
        return
    op, args = _PRIMITIVES[nodes.spelling(node)], value(node.args)
    problem = _problem(op, signature.signatures(args[:4]), args[4:])
    if route := gains.route(problem, _facts(node, True, frozen))[0]:
        node.target, node.args = calls.run, (op, route, frozen, *node.args)


def rewrite(graph: Graph, stock: bool, freezing: bool) -> list[Rewrite]:
    """Change the graph in place: our convolutions and, if `stock`, torch's too."""
    found = [site for node in graph.nodes if (site := Site.at(node)) and (stock or site.is_ours)]
    primitives = [node for node in graph.nodes if nodes.spelling(node) in _PRIMITIVES]
    if not found and not primitives:
        return []
    order, frozen = Order(graph), freezing and not torch.is_grad_enabled()
    chosen: list[tuple[Site, str | None, str]] = []
    taken: set[Node] = set()
    for site in found:
        chosen.append(_choose(site, order, taken, frozen))
        taken.update(chosen[-1][0].absorbed)
    moved = layouts.keep_channels_last([site for site, route, _ in chosen if route == gains.OURS], order)
    report = [
        Rewrite(
            nodes.layer(s.node),
            s.name,
            route,
            (*dict.fromkeys(s.absorbed.values()), *["transposition"] * s.keeps_layout),
            why,
        )
        for s, route, why in chosen
    ]

    replaced: dict[Node, Node] = {}
    for site, route, _ in sorted(chosen, key=lambda choice: order.position[choice[0].last]):
        if route is not None:
            _replace(site, route, frozen, replaced)
            taken.add(site.node)
    for node in sorted(taken, key=order.position.__getitem__, reverse=True):
        graph.erase_node(node)
    layouts.restore({replaced.get(node, node) for node in moved if node in replaced or node not in taken})
    for node in primitives:
        _give_way(node, order, frozen)
    return report
