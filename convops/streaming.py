"""`stream`: where the stream layers of a model keep their states between calls, apart for each thread.

A model that is pickled while a stream is open names the two hooks, so they are never renamed.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops.core import geometry, torch_private

Contents = tuple[Tensor | None, Tensor | None]  # of a slot


class Slot:
    """What one layer remembers in one stream."""

    def __init__(self, state: Tensor | None = None) -> None:
        self.state = state
        self.restarted: Tensor | None = None  # a mask of the rows that wait for a first frame to replicate

    def before(self, input: Tensor, rank: int) -> Tensor | None:
        """The state with which to go into a chunk."""
        if self.state is None or self.restarted is None or input.dim() != rank + 2:
            return self.state
        first = input[:, :, :1]
        if first.shape != self.state[:, :, :1].shape:  # the chunk is empty, or the op will refuse it
            return self.state
        # Autograd cannot save a mask that was made in inference mode.
        return torch.where(self.restarted.clone(), first, self.state)

    def after(self, input: Tensor, state: Tensor, rank: int) -> None:
        self.state = None if state.shape[-rank] == 0 else state
        if self.restarted is not None and input.shape[-rank] > 0:
            self.restarted = None


class Open(threading.local):
    """A stack for each thread, with the innermost last: of a layer's slots, or of streams."""

    def __init__(self) -> None:
        self.stack: list[Any] = []

    def __deepcopy__(self, memo: Any) -> Open:
        return Open()


def _is_streamed(module: torch.nn.Module) -> bool:
    return isinstance(vars(module).get("_convops_slots"), Open)


class _Call(NamedTuple):
    """The outermost call in progress of a module that holds stream layers, and what to go back to."""

    module: torch.nn.Module
    handled: BaseException | None  # the exception that its caller was handling
    slots: list[Contents]


_streams = Open()
_hooked: dict[torch.nn.Module, int] = {}  # by how many open streams
_lock = threading.Lock()


# A whole graph needs neither hook, as Dynamo stores the states only when it has run to its end.
def _begin_call(module: torch.nn.Module, args: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for each in _streams.stack:
            each._begin(module)


def _end_call(module: torch.nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for each in _streams.stack:
            each._end(module)


# A model whose graph breaks does need them, and Dynamo would compile each by itself, to nothing.
torch_private.never_compile(_begin_call)
torch_private.never_compile(_end_call)


def _count_stream(module: torch.nn.Module, change: int) -> None:
    """All open streams share one pair of hooks."""
    if count := _hooked.pop(module, 0) + change:
        _hooked[module] = count
    torch_private.set_call_hooks(module, (_begin_call, _end_call) if count else None)


def _mask(rows: Any, batch: int, name: str) -> Tensor:
    rows = torch.as_tensor(rows)
    if rows.numel() and (rows.is_floating_point() or rows.is_complex() or rows.dim() > 1):
        raise ValueError(f"reset: rows is {rows}, but must be indices into the batch or a mask of it")
    if rows.dtype == torch.bool:
        if rows.shape != (batch,):
            raise ValueError(f"reset: rows has shape {tuple(rows.shape)}, but {name} has {batch} rows")
        return rows.clone()
    indices = rows.long().cpu().flatten()
    for row in indices.tolist():
        if not -batch <= row < batch:
            raise ValueError(f"reset: rows holds {row}, but {name} has {batch} rows")
    return torch.zeros(batch, dtype=torch.bool, device="cpu").index_fill_(0, indices, True)


def _restarted(name: str, layer: Any, slot: Slot, rows: Any) -> Contents:
    """What a slot holds once these rows begin again."""
    state, name = slot.state, f"layer {name!r}" if name else "the layer"
    if state is None:
        return None, None
    if state.dim() != len(layer.stride) + 2:
        raise ValueError(f"reset: rows were given, but {name} streams an unbatched input")
    mask = _mask(rows, len(state), name)
    if layer.start == "replicate" and state.shape[2] == 0:  # no row has begun
        return None, None
    span = geometry.span(layer.kernel_size[0], layer.dilation[0])
    if waiting := state.shape[2] - geometry.history(span, layer.stride[0], layer.transposed):
        if mask.all():
            return None, None
        if mask.any():
            raise RuntimeError(
                f"reset: {name} is {waiting} frames into a stride of {layer.stride[0]}, and all rows share "
                "that phase; restart some of them only after a whole number of the model's strides"
            )
        return state, slot.restarted
    mask = mask.to(state.device).view(-1, *[1] * (state.dim() - 1))
    if layer.start == "replicate":
        return state, mask if slot.restarted is None else mask | slot.restarted
    return state.clone().masked_fill_(mask, 0), None


class Stream:
    """One stream through a model. It keeps its states between `with` blocks, and may be entered again."""

    def __init__(self, model: torch.nn.Module, states: Mapping[str, Tensor]) -> None:
        self._layers: dict[str, Any] = {name: m for name, m in model.named_modules() if _is_streamed(m)}
        if not self._layers:
            raise ValueError(
                f"stream: this {type(model).__name__} has no layer that carries a state; those are "
                "convops.nn.StreamConv1d to StreamConvTranspose3d"
            )
        for name, state in states.items():
            if name not in self._layers:
                raise ValueError(f"stream: states has the key {name!r}, which names no stream layer")
            if not isinstance(state, Tensor):
                raise TypeError(f"stream: states[{name!r}] is a {type(state).__name__}, but must be a tensor")
        self._slots = {name: Slot(states.get(name)) for name in self._layers}
        paths = [name.split(".") for name in self._layers if name]
        names = {".".join(path[:end]) for path in paths for end in range(len(path))}
        self._holders = [module for name, module in model.named_modules() if name in names]
        self._call: _Call | None = None
        self._is_open = False

    @property
    def states(self) -> dict[str, Tensor]:
        """The frames that each layer holds, by its name in the model. One that holds none is left out."""
        for name, slot in self._slots.items():
            if slot.restarted is not None:
                raise RuntimeError(f"states: rows of layer {name!r} were reset, and wait for a first frame")
        return {name: slot.state for name, slot in self._slots.items() if slot.state is not None}

    def reset(self, rows: int | Sequence[int] | Tensor | None = None) -> None:
        """Begin again, in the whole batch or in some rows of it: indices, or a mask."""
        self._hold(
            [
                (None, None) if rows is None else _restarted(name, self._layers[name], slot, rows)
                for name, slot in self._slots.items()
            ]
        )

    def detach(self) -> None:
        """Keep the states, and let no gradient flow through them to earlier chunks."""
        for slot in self._slots.values():
            slot.state = None if slot.state is None else slot.state.detach()

    def _held(self) -> list[Contents]:
        return [(slot.state, slot.restarted) for slot in self._slots.values()]

    def _hold(self, contents: list[Contents]) -> None:
        for slot, content in zip(self._slots.values(), contents, strict=True):
            slot.state, slot.restarted = content

    def _begin(self, module: torch.nn.Module) -> None:
        # A call that was interrupted never ended.
        if (self._call is None or self._call.module is module) and module in self._holders:
            self._call = _Call(module, sys.exc_info()[1], self._held())

    def _end(self, module: torch.nn.Module) -> None:
        if self._call is not None and self._call.module is module:
            call, self._call = self._call, None
            if sys.exc_info()[1] is not call.handled:
                self._hold(call.slots)

    def _set_open(self, is_open: bool) -> None:
        with _lock:
            if is_open and self._is_open:
                raise RuntimeError("stream: this stream is open already; make one for each thread")
            self._is_open, self._call = is_open, None
            for module in self._holders:
                _count_stream(module, 1 if is_open else -1)
        (_streams.stack.append if is_open else _streams.stack.remove)(self)

    def __enter__(self) -> Stream:
        if not torch.compiler.is_dynamo_compiling():
            self._set_open(True)
        for name, layer in self._layers.items():
            layer._convops_slots.stack.append(self._slots[name])
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        # torch runs no hook for KeyboardInterrupt, SystemExit and their like.
        if kind is not None and not issubclass(kind, Exception) and self._call is not None:
            self._hold(self._call.slots)
        for name, layer in self._layers.items():
            layer._convops_slots.stack.remove(self._slots[name])
        if not torch.compiler.is_dynamo_compiling():
            self._set_open(False)


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """Calls inside do not count: the streams that are open on this thread are put back afterwards."""
    with contextlib.ExitStack() as stack:
        for each in _streams.stack:
            stack.callback(each._hold, each._held())
        yield


def stream(model: torch.nn.Module, states: Mapping[str, Tensor] | None = None) -> Stream:
    """Inside `with stream(model) as s`, each stream layer of the model continues from its last call.

    That holds on this thread alone. If a call of the model, or of a module in it, raises, every layer is
    left where it was before the call.

    Args:
        states: where to continue from, as `s.states` gave it. By default the stream begins.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"stream: model is a {type(model).__name__}, but must be a torch.nn.Module")
    return Stream(model, {} if states is None else states)
