"""Small steps of streams, written out for Inductor.

A call of an op, ours or ATen's, takes longer than all the arithmetic of such a step. As products and sums,
the steps of a whole model become loops of one function.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from convops.compiler import gains, nodes
from convops.core import activations, geometry, layout
from convops.core.schemas import Values
from convops.meta.stream import FORWARD
from convops.ops import stream

# A lone window lies like a filter. Several are gathered, which Inductor does one element at a time.
_MOST_PRODUCTS, _MOST_GATHERED_PRODUCTS = 2**17, 2**14


def _as_sums(op: str, tensors: Values, scalars: Values) -> Tensor:
    """`conv_forward` in 1d."""
    (x, w, bias, _), ((size,), (stride,), (offset,), (dilation,), groups, *epilogue) = tensors, scalars
    (channels_last, activation, slope), span = epilogue, geometry.span(w.shape[2], dilation)
    x = F.pad(x, (offset, geometry.covered(size, span, stride) - offset - x.shape[2]))
    windows = x.unfold(2, span + 1, stride)[..., ::dilation].unflatten(1, (groups, -1))
    rows, filters = windows.transpose(2, 3).flatten(3), w.flatten(1).unflatten(0, (groups, -1))
    z = (rows[:, :, None] * filters[:, :, None]).sum(-1).flatten(1, 2)
    z = z if bias is None else z + bias[:, None]
    z = z if activation is None else activations.ACTIVATIONS[activation].apply(z, slope)
    return layout.arranged(z, channels_last)


def step(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return stream.composite(FORWARD, *args, **kwargs, run=_as_sums)


def _is_small(node: Node) -> bool:
    results, operands = nodes.value(node), node.all_input_nodes
    if results is None or not all(map(nodes.is_tensor, operands)):
        return False
    output, weight = results[0], nodes.tensor(nodes.arguments(node, "input", "weight")["weight"])
    for tensor in (output, *nodes.value(operands)):
        if not (tensor.is_cpu and tensor.dtype == torch.float32 and type(tensor.numel()) is int):
            return False
    most = _MOST_PRODUCTS if output.shape[-1] == 1 else _MOST_GATHERED_PRODUCTS
    products = output.numel() * weight.shape[1:].numel()
    return weight.dim() == 3 and 0 < products <= most and not output.requires_grad


def write_out(graph: Graph) -> None:
    """Change the graph in place, unless a kernel is forced or a device emulated."""
    if gains.situation()[:2] == (None, None):
        for node in graph.nodes:
            if nodes.spelling(node) == f"convops::{FORWARD}" and _is_small(node):
                node.target = step
