"""Who can reach whose memory, in a graph that still has views, writes and changes of mode.

Nothing here knows which ops write. The fake tensors that Dynamo traced with say what shares a storage, and
any node that is given a tensor counts as writing it. A node of which they say nothing may do anything.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from convops.compiler.nodes import has_tag, is_plain, is_query, spelling, value
from convops.core.torch_private import tree_leaves


def _tensors(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def storages(nodes: Iterable[Node]) -> set[Any]:
    return {t.untyped_storage() for node in nodes for t in _tensors(node) if is_plain(t)}


def _after(node: Node, end: Node) -> Iterator[Node]:
    while node is not end:
        node = node.next
        yield node


class Memory:
    def __init__(self, graph: Graph) -> None:
        self._end = graph.output_node()
        # An op such as `transpose_` has changed the fake tensor, which no longer shows how it was before.
        reshaping = (node for node in graph.nodes if has_tag(spelling(node), torch.Tag.inplace_view))
        self._reshaped = storages(node.all_input_nodes[0] for node in reshaping)
        self._given = storages(node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
        for node in graph.nodes:  # Inductor drops a clone, and keeps for backward what was cloned
            if spelling(node) == "clone" and self._given & storages(node.all_input_nodes):
                self._given |= storages([node])

    def is_known(self, node: Node) -> bool:
        """A change of grad mode, autocast or stream has no value, and so is not."""
        is_plain_value = value(node) is not None and all(map(is_plain, _tensors(node)))
        return is_plain_value and not self._reshaped & storages([node])

    def _reaches(self, node: Node, memory: set[Any]) -> bool:
        given = [] if is_query(node) else node.all_input_nodes
        return not all(map(self.is_known, given)) or bool(memory & storages(given))

    def may_fuse(self, own: Collection[Node], last: Node) -> bool:
        """Whether these nodes write only what they made, and could as well all run where `last` does."""
        reads = [(node, given) for node in own for given in node.all_input_nodes if given not in own]
        if not all(map(self.is_known, (*own, *(given for _, given in reads)))):
            return False
        return not storages(own) & storages(given for _, given in reads) and all(
            node in own or (self.is_known(node) and not self._reaches(node, storages([given])))
            for reader, given in reads
            for node in _after(reader, last)
        )

    def is_private(self, operand: Node, own: Collection[Node]) -> bool:
        """Whether neither the caller nor any other node can write it, once one of `own` has read it."""
        memory = storages([operand])
        readers = (node for node in own if operand in node.all_input_nodes)
        later = (node for reader in readers for node in _after(reader, self._end) if node not in own)
        return not memory & self._given and not any(self._reaches(node, memory) for node in later)

    def is_returned(self, node: Node) -> bool:
        return bool(storages([node]) & storages(self._end.all_input_nodes))
