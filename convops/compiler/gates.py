"""The steps that only a short causal filter can take, as the causal op: gates, and a residual after them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from convops.compiler import calls, nodes, sites
from convops.compiler.nodes import are_equal, is_tensor, spelling, tensor, value
from convops.compiler.sites import Site
from convops.core import geometry, layout
from convops.core.activations import DEFAULT_SLOPE

# Beyond this, other kernels than the causal op's are faster, and its backward would repeat too much.
_MOST_SPAN = 7


def _is_causal(site: Site) -> bool:
    """Whether the causal op can do all that the site has."""
    input, call = tensor(site.call["input"]), site.call
    if site.name != "conv1d" or input.dim() != 3 or call.get("padding_mode", "zeros") != "zeros":
        return False
    has_early_residual = site.has("residual") and not site.has("gated")
    if site.has("activation") and (
        has_early_residual or call.get("negative_slope", DEFAULT_SLOPE) != DEFAULT_SLOPE
    ):
        return False
    _, (length,), ((stride,), (offset,), (dilation,), groups), *_ = calls.resolve(site.name, value(call))[1]
    channels, _, taps = tensor(call["weight"]).shape
    span = geometry.span(taps, dilation)
    is_alike = are_equal((stride, offset, groups, channels, length), (1, span, channels, *input.shape[1:]))
    return is_alike and layout.certainly(span <= _MOST_SPAN) and input.dtype == tensor(site.node).dtype


def _is_worth_reading(operand: Any, like: Node, flipped: bool, site: Site) -> bool:
    """Not if it would be computed only for us, where Inductor never stores it; nor if it lies crosswise."""
    if not (is_tensor(operand) and are_equal(tensor(operand).shape, tensor(like).shape) and _is_causal(site)):
        return False
    found, input = tensor(operand), tensor(site.call["input"])
    is_alike = layout.is_channels_last(found.mT if flipped else found) == layout.is_channels_last(input)
    is_lazy = nodes.has_tag(spelling(operand), torch.Tag.pointwise) and len(operand.users) == 1
    return is_alike and not is_lazy and found.dtype == input.dtype


def pre_gate(site: Site) -> Site | None:
    node, flipped, words = site.call["input"], False, {}
    while nodes.only_user(node) and node.args and (swaps := sites.passes_on(node, node.args[0])) is not None:
        words[node] = ""
        node, flipped = node.args[0], flipped != swaps
    if spelling(node) != "mul" or len(node.args) != 2 or node.kwargs or not nodes.only_user(node):
        return None
    if not all(_is_worth_reading(factor, node, flipped, site) for factor in node.args):
        return None
    # Our backward reads both factors, and stock keeps each only for the other's gradient.
    if tensor(site.last).requires_grad and not all(factor.requires_grad for factor in value(node.args)):
        return None
    factors = dict(zip(("input", "pre_gate"), node.args, strict=True))
    names = (*site.flipped, *(factors if flipped else ()))
    return site.before({node: "pre-gate"} | words, **factors, flipped=names, gated=True)


def post_gate(site: Site, node: Node) -> Site | None:
    gate = sites.other_operand(site.last, node, "mul")
    flipped = "output" in site.flipped
    if site.has("post_gate", "residual") or not _is_worth_reading(gate, site.last, flipped, site):
        return None
    return site.then(node, "post-gate", post_gate=gate, gated=True)


def late_residual(site: Site, node: Node) -> Site | None:
    term = sites.other_operand(site.last, node, "add")
    if site.has("residual") or not _is_worth_reading(term, site.last, "output" in site.flipped, site):
        return None
    return site.then(node, "residual", residual=term, gated=True)
