"""Activation checkpointing: a recomputation gets the states that the first pass got, and advances nothing."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from typing import Any

from convops.core.streams import blocks, torch_private
from convops.core.streams.blocks import Block
from convops.core.streams.memory import Memory, Slot

# During a recomputation, by each stream's stand-in: the slots of the first pass that are still to come.
REPLAYED: contextvars.ContextVar[dict[Any, Iterator[Slot]] | None]
REPLAYED = contextvars.ContextVar("convops.replayed", default=None)


class _Replay:
    """Takes the place of a checkpoint's function, and so lives as long as the graph that may need it.

    It holds nothing that holds a graph, as the garbage collector cannot see a cycle through one.
    """

    def __init__(self, checkpoint: Any) -> None:
        self.recompute = checkpoint.recompute_fn
        outside = (b for b in reversed(blocks.visible()) if b.stream and checkpoint not in b.checkpoints)
        self.around = [(block.stream._stand_in(), block.name, block.layers) for block in outside]
        self.slots: dict[Any, list[Slot]] = {}

    def __call__(self, *args: Any) -> Any:
        return contextvars.copy_context().run(self._run, *args)

    def _run(self, *args: Any) -> Any:
        blocks.OPEN.set(tuple(Block(*fields, is_call=True) for fields in self.around))
        REPLAYED.set({stream: iter(slots) for stream, slots in self.slots.items()})
        return self.recompute(*args)


def replays(stream: Any) -> bool:
    """Not if the stream was made inside the checkpoint, as the recomputation then makes another."""
    replayed = REPLAYED.get()
    return replayed is not None and stream._stand_in() in replayed


def memory_for(stream: Any, memory: Memory) -> Memory:
    """What serves one use of a layer: its memory or, in a recomputation, a copy of what that held."""
    if (replayed := REPLAYED.get()) and stream._stand_in() in replayed:
        memory = Memory(memory.stream, memory.names)
        memory.slots, memory.pending = [next(replayed[stream._stand_in()])], []
    for checkpoint in torch_private.checkpoints():
        if not isinstance(checkpoint.recompute_fn, _Replay):
            checkpoint.recompute_fn = _Replay(checkpoint)
        state, rows = memory.next_slot()
        state = None if state is None else state.detach().requires_grad_(state.requires_grad)
        checkpoint.recompute_fn.slots.setdefault(stream._stand_in(), []).append((state, rows))
    return memory
