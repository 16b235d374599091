"""Sparing a sequence model its transpositions, without changing a stride that anything relies on.

Stock's 1d convolutions give contiguous results, even of a transposed (B, L, C) tensor that the model goes on
to transpose back. Ours can keep that layout. The pointwise ops and views that follow then have other strides
too; wherever one of those reaches any other op, it gets its traced strides back, by a copy that Inductor
usually fuses away.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from convops.compiler import calls, nodes, torch_private
from convops.compiler.nodes import Order, spelling, value
from convops.compiler.sites import Site
from convops.core import layout

_TRANSPOSITIONS = {"transpose", "permute", "movedim", "swapaxes", "mT"}
# These work whatever the strides, and may pass them on.
_FOLLOWING = _TRANSPOSITIONS | {"getitem", "slice", "chunk", "split", "truediv", "to", "float", "type_as"}
_FOLLOWING |= {"batch_norm", "dropout", "glu"}
# These give the same strides whatever they are given.
_ENDING = {"linear", "layer_norm", "contiguous", "size", "sym_size", "shape"}


def order_of(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost."""
    shape, strides = (torch_private.hints(sizes) for sizes in (tensor.shape, tensor.stride()))
    return sorted(range(tensor.dim()), key=lambda dim: (-strides[dim], shape[dim] == 1))


def _follows(node: Node) -> bool:
    return spelling(node) in _FOLLOWING or nodes.is_pointwise(node)


def _followers(start: Node, results: dict[Node, Node]) -> set[Node]:
    found, waiting = set(), [start]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [results.get(user, user) for user in node.users if user in results or _follows(user)]
    return found


def keep_channels_last(sites: Sequence[Site], order: Order) -> set[Node]:
    """Choose the sites that keep their input's layout, and return the nodes whose strides may then change."""
    sites = [site for site in sites if site.rank == 1 and nodes.tensor(site.last).dim() == 3]
    results = {node: site.last for site in sites for node in (site.node, *site.absorbed)}
    moved: set[Node] = set()
    for site in sites:
        input, flipped, result = site.call["input"], site.call.get("flipped"), value(site.last)
        source = site.gates["input"][0] if "input" in site.gates else input
        is_transposed = source in moved or layout.is_channels_last(value(input))
        if not is_transposed or layout.is_channels_last(result.mT if flipped else result):
            continue
        followers = _followers(site.last, results)
        # A copy would not see a later write, nor pass one on.
        is_safe = not any(
            order.is_written_after(node, node) or order.is_raw(node) or has_free_unbacked_symbols(value(node))
            for node in followers - moved
        )
        if is_safe and (flipped or any(spelling(node) in _TRANSPOSITIONS for node in followers)):
            site.keeps_layout = True
            moved |= followers
    return moved


def restore(moved: set[Node]) -> None:
    for node in moved:
        takes_any = (calls.convolve, calls.gated, calls.in_order)
        users = [u for u in node.users if not (u in moved or spelling(u) in _ENDING or u.target in takes_any)]
        if users and isinstance(value(node), Tensor):
            with node.graph.inserting_after(node):
                restored = node.graph.call_function(calls.in_order, (node, order_of(value(node))))
            restored.meta = dict(node.meta)
            for user in users:
                user.replace_input_with(node, restored)
