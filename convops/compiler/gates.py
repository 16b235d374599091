"""Gates, an activation and a residual around a causal filter, which the causal op does in the same pass.

Models keep tokens as (B, L, C), and cast for safety, so transpositions and idle casts may lie between.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from convops.compiler import calls, nodes, sites
from convops.compiler.nodes import Order, is_tensor, spelling, tensor, value
from convops.compiler.sites import Site
from convops.core import geometry, layout
from convops.core.activations import DEFAULT_SLOPE

# Beyond this, other kernels than the causal op's are faster, and its backward would repeat too much.
_MOST_SPAN = 7
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")


def _is_causal(site: Site) -> bool:
    input, call = tensor(site.call["input"]), site.call
    if site.name != "conv1d" or input.dim() != 3 or call.get("padding_mode", "zeros") != "zeros":
        return False
    is_other_slope = call.get("negative_slope", DEFAULT_SLOPE) != DEFAULT_SLOPE
    if call.get("activation") and (call.get("residual") or is_other_slope):
        return False
    (stride,), (offset,), (dilation,), groups = calls.resolve(site.name, value(call))[1].shared
    span = geometry.span(tensor(call["weight"]).shape[2], dilation)
    conditions = (stride == 1, offset == span, span <= _MOST_SPAN, groups == input.shape[1])
    return all(map(layout.certainly, conditions)) and sites.have_one_shape(call["input"], site.last)


def _passes_on(node: Node, source: Any) -> bool | None:
    """If a node gives the values of `source`, whether it swaps the last two dimensions. Otherwise None."""
    if node.args[:1] != (source,) or not (is_tensor(node) and is_tensor(source)):
        return None
    name, given = spelling(node), value(node.args[1:])
    if name in _CASTS:
        return False if layout.share_storage(tensor(node), tensor(source)) else None
    dims = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    order = [dim % 3 for dim in dims if isinstance(dim, int)]
    is_swap = name in ("transpose", "swapaxes", "movedim") and sorted(order) == [1, 2]
    return True if name == "mT" or is_swap or (name == "permute" and order == [0, 2, 1]) else None


def _is_worth_reading(operand: Any, like: Node, flipped: bool, site: Site) -> bool:
    """Not if it would be computed only for us, where Inductor never stores it; nor if it lies crosswise."""
    if not (isinstance(operand, Node) and is_tensor(operand) and sites.have_one_shape(operand, like)):
        return False
    found, input = tensor(operand), tensor(site.call["input"])
    is_alike = layout.is_channels_last(found.mT if flipped else found) == layout.is_channels_last(input)
    is_lazy = nodes.is_pointwise(operand) and len(operand.users) == 1
    return is_alike and not is_lazy and (found.dtype, found.device) == (input.dtype, input.device)


def _with_pre_gate(site: Site) -> tuple[dict[Node, str], dict[str, Any]] | None:
    node, flipped, between = site.call["input"], False, []
    if (*site.node.args, *site.node.kwargs.values()).count(node) > 1:  # it is our op's residual too
        return None
    while sites.only_user(node) and node.args and (swaps := _passes_on(node, node.args[0])) is not None:
        between.append(node)
        node, flipped = node.args[0], flipped != swaps
    if spelling(node) != "mul" or len(node.args) != 2 or node.kwargs:
        return None
    if not all(_is_worth_reading(factor, node, flipped, site) for factor in node.args):
        return None
    for user in list(node.users):  # a factor knows the sizes as well
        if spelling(user) in ("size", "sym_size", "shape"):
            user.replace_input_with(node, node.args[0])
    if sites.only_user(node) is None:
        return None
    gates = {name: (factor, flipped) for name, factor in zip(("input", "pre_gate"), node.args, strict=True)}
    return dict.fromkeys([*between, node], sites.PRE_GATE), {"gates": site.gates | gates}


def _followers(site: Site) -> Iterator[tuple[dict[Node, str], dict[str, Any]]]:
    """Each step that the causal op can take next, with the nodes that lead to it, in the op's own order."""
    last, flipped, between = site.last, False, []
    gates: dict[str, Any] = site.gates
    is_activated = site.call.get("activation") is not None
    while "residual" not in gates and (user := sites.only_user(last)):
        if not is_tensor(user) or tensor(user).dtype != tensor(site.node).dtype:
            return
        if (swaps := _passes_on(user, last)) is not None:
            last, flipped = user, flipped != swaps
            between.append(user)
            continue
        factor, term = (sites.other_operand(last, user, name) for name in ("mul", "add"))
        changes = None if is_activated or "post_gate" in gates else sites.activation_of(user)
        if changes and changes["negative_slope"] == DEFAULT_SLOPE:
            word, is_activated = changes["activation"], True
        elif "post_gate" not in gates and _is_worth_reading(factor, last, flipped, site):
            word, changes, gates = "post-gate", {}, gates | {"post_gate": (factor, flipped)}
        elif _is_worth_reading(term, last, flipped, site):
            word, changes, gates = "residual", {}, gates | {"residual": (term, flipped)}
        else:
            return
        yield dict.fromkeys([*between, user], word), changes | {"gates": gates, "flipped": flipped}
        last, between = user, []


def grown(site: Site, order: Order, taken: set[Node]) -> Site:
    """As a call of the causal op, if that absorbs more."""
    if not _is_causal(site) or tensor(site.call["input"]).dtype != tensor(site.node).dtype:
        return site
    gated = site
    if (residual := site.call.get("residual")) is not None:  # with no activation, before it is after it
        gated = site.with_arguments(residual=None, gates={"residual": (residual, False)})
    if (step := _with_pre_gate(gated)) is not None:
        gated = sites.extended(gated, *step, order, taken) or gated
    for step in _followers(gated):
        if (larger := sites.extended(gated, *step, order, taken)) is None:
            break
        gated = larger
    return gated if len(gated.absorbed) > len(site.absorbed) else site
