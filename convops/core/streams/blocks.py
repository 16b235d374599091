"""Which stream a call belongs to: that of the innermost block of its `contextvars` context.

A generator has no context of its own. Its blocks stay open for its consumer while it is suspended, and are
lost if it is resumed in another context. Only the call stack shows either, so a block notes its generator.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any

from convops.core.streams import torch_private


@dataclasses.dataclass(eq=False)
class Block:
    """A `with` block of a stream, or one call of it."""

    stream: Any  # None once it has ended: copies of a context outlive it, and must not keep its states
    name: str  # the stream's, in errors
    layers: Container[Any]
    is_call: bool
    generator: FrameType | None = None
    backward: int = dataclasses.field(default_factory=torch_private.current_backward)
    checkpoints: list[Any] = dataclasses.field(default_factory=torch_private.checkpoints)  # those around it


OPEN: contextvars.ContextVar[tuple[Block, ...]] = contextvars.ContextVar("convops.streams", default=())
_in_generators: set[Block] = set()  # of all contexts


def frames() -> Iterator[FrameType]:
    """The call stack, from the caller outwards."""
    frame = inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_generator(frame: FrameType) -> bool:
    """One that `contextlib` drives is a context manager, whose block is meant for its caller."""
    suspends = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    return bool(suspends) and (frame.f_back is None or frame.f_back.f_globals is not vars(contextlib))


def begin(block: Block) -> Block:
    block.generator = None if block.is_call else next(filter(_is_generator, frames()), None)
    if block.generator is not None:
        _in_generators.add(block)
    OPEN.set((*OPEN.get(), block))
    return block


def end(block: Block) -> None:
    """In any order, and in any context."""
    if block.generator is not None:
        _in_generators.discard(block)
        block.layers = ()  # its consumer's context may keep it, and has done no wrong
    block.stream, block.generator, block.checkpoints = None, None, []
    OPEN.set(tuple([other for other in OPEN.get() if other is not block and other.layers]))


def visible() -> list[Block]:
    """The innermost first. What a backward computes again has nothing to do with the blocks around it."""
    backward = torch_private.current_backward()
    return [block for block in reversed(OPEN.get()) if block.backward == backward]


def _is_left_open(block: Block, layer: Any) -> bool:
    """Whether its generator is suspended at a `yield`."""
    if block.generator is None or block.generator.f_back is not None:
        return False
    may_await_this_call = block.generator.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
    return not may_await_this_call or sum(layer in other.layers for other in visible()) > 1


def _check_generators(layer: Any, block: Block | None) -> None:
    rivals = {other.generator: other for other in _in_generators.copy() if layer in other.layers}
    if not rivals or torch_private.current_backward() != -1:
        return
    if (running := next(filter(rivals.__contains__, frames()), None)) is not None:
        doubtful = None if block and block.generator is running else rivals[running]
    else:
        doubtful = block if block and _is_left_open(block, layer) else None
    if doubtful:
        raise RuntimeError(
            f"{doubtful.name}: a generator has yielded inside `with s:`, so it is not known which stream "
            "this call belongs to; call s(chunk) instead, with no block"
        )


def around(layer: Any) -> Block | None:
    """The block in which the layer is being called, if any."""
    found = None
    for block in reversed(OPEN.get()):
        if layer in block.layers and block.backward == torch_private.current_backward():
            found = block
            break
    if _in_generators and not (found and found.is_call):
        _check_generators(layer, found)
    if found is not None and found.stream is None:
        raise RuntimeError(
            f"{found.name}: this task or thread was started inside `with s:`, and that block has ended; wait "
            "for it inside the block, or have it call s(chunk)"
        )
    return found
