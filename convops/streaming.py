"""`stream`: the states of a model's layers, kept between calls and apart from the model.

Pickles name `Stream`, `Slot` and the two hooks, so they are never renamed.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from convops.core.streams import blocks, recomputation, torch_private
from convops.core.streams.memory import EMPTY, Memory
from convops.core.torch_private import never_compile, set_call_hooks


class Slot:
    """Pickles of release 3263bcd keep a layer's `state` and `restarted` in one of these."""


@dataclasses.dataclass
class _Call:
    """The outermost call in progress of a module that holds layers of a stream."""

    module: Module | None  # None for a call of the stream, which needs no hooks
    thread: int | None = None  # None if Dynamo traced its beginning
    frame: FrameType | None = None  # which runs the hooks and the forward
    handled: BaseException | None = None  # the exception that its caller was handling
    recursions: int = 0


_lock = threading.RLock()  # a generator's block may be ended by the garbage collector
_hooked: dict[Module, int] = {}  # by how many open streams
_undo: ContextVar[contextlib.ExitStack | None] = ContextVar("convops.unchanged", default=None)
# The blocks that Dynamo is tracing, with the layers used in each. A graph holds both ends of a block or
# neither, so outside a trace this is empty.
_traced: list[tuple[Stream, list[Module]]] = []


class Stream:
    """One stream through a model: call it as you would the model, or use it in `with` blocks."""

    def __init__(self, model: Callable[..., Any], states: Mapping[str, Tensor]) -> None:
        root: Any = model if isinstance(model, Module) else model.__self__  # type: ignore[attr-defined]
        self._model, self._name = model, f"stream of {type(root).__name__}"
        modules = dict(root.named_modules(remove_duplicate=False))
        self._memories: dict[Module, Memory] = {}
        self._holders: dict[Module, str] = {}  # the modules around the layers, and their prefixes
        for name, module in modules.items():
            if isinstance(module, Stateful):
                self._memories.setdefault(module, Memory(self._name, [])).names.append(name)
                for end in range(len(path := name.split(".") if name else [])):
                    if path[end] != "_orig_mod":  # torch.compile's wrapper, which Dynamo takes for the model
                        self._holders.setdefault(modules[".".join(path[:end])], ".".join([*path[:end], ""]))
            elif _forgets(module):
                raise ValueError(
                    f"{self._name}: layer {name!r} pads causally, but would begin again at each chunk; use a "
                    "stream layer with its weights or, in place of an adapter, torch.nn.utils.parametrize"
                )
        if not self._memories:
            raise ValueError(
                f"stream: this {type(root).__name__} has no layer that carries a state; those are "
                "convops.nn.CausalConv1d, and StreamConv1d to StreamConvTranspose3d"
            )
        self._layers = dict.fromkeys(self._memories)  # for blocks, which must not keep the states alive
        self._continue_from(states)
        self._call: _Call | None = None
        self._block: blocks.Block | None = None
        self._blank: Stream | None = None
        self._made_within = [] if is_dynamo_compiling() else _recordings()

    def _continue_from(self, states: Mapping[str, Tensor]) -> None:
        by_name = {memory.names[0]: memory for memory in self._memories.values()}
        for key, state in states.items():
            name, use = key, "1"
            if key not in by_name and isinstance(key, str) and "#" in key:
                name, _, use = key.rpartition("#")
            if name not in by_name or not use.isdecimal() or int(use) < 1:
                raise ValueError(f"stream: states has the key {key!r}, which names no stream layer")
            if not isinstance(state, Tensor):
                raise TypeError(f"stream: states[{key!r}] is a {type(state).__name__}, but must be a tensor")
            slots = by_name[name].slots
            slots.extend([EMPTY] * (int(use) - len(slots)))
            slots[int(use) - 1] = (state, None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model with this stream's states, for that call alone."""
        is_traced = is_dynamo_compiling()
        self._begin(_Call(None, None if is_traced else threading.get_ident()))
        block, succeeded = None, False
        try:
            block = self._open(is_call=True)
            output, succeeded = self._model(*args, **kwargs), True
            return output
        finally:
            _close(block)
            self._end(succeeded)

    @property
    def states(self) -> dict[str, Tensor]:
        """The frames that each layer holds, if any, by its name in the model; a second use adds "#2"."""
        found = {}
        for memory in self._memories.values():
            name = memory.names[0]
            for use, (state, restarted) in enumerate(memory.slots, 1):
                if restarted is not None:
                    raise RuntimeError(
                        f"states: rows of layer {name!r} were reset, and wait for a first frame; fork or "
                        "pickle the stream itself, or give it that frame first"
                    )
                if state is not None:
                    found[name if use == 1 else f"{name}#{use}"] = state
        return found

    def reset(self, rows: int | Sequence[int] | Tensor | None = None) -> None:
        """Begin again, in the whole batch or in some rows of it: indices, or a mask."""
        if not is_dynamo_compiling() and recomputation.replays(self):
            return
        memories = self._memories.items()
        restarted = [[] if rows is None else memory.restarted(layer, rows) for layer, memory in memories]
        for memory, slots in zip(self._memories.values(), restarted, strict=True):
            memory.slots, memory.is_counted = slots, memory.is_counted and rows is not None

    def detach(self) -> None:
        """Keep the states, and let no gradient flow through them to earlier chunks."""
        for memory in self._memories.values():
            memory.slots = [(None if state is None else state.detach(), rows) for state, rows in memory.slots]

    def fork(self) -> Stream:
        """A second stream on the same model, which continues from the same point. No state is copied."""
        if not is_dynamo_compiling() and not set(_recordings()) <= set(self._made_within):
            raise RuntimeError(
                f"{self._name}: it is forked inside a checkpoint, whose recomputation would fork it at a "
                "later point; fork it outside, and call the fork inside"
            )
        twin = Stream(self._model, {})
        twin._hold(self._held())
        return twin

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, Any]) -> Stream:
        """A fork; but copied along with its model, it goes on with the copy."""
        if not memo:
            return self.fork()
        twin = Stream.__new__(Stream)
        twin.__setstate__({**self.__getstate__(), "copies": memo})  # the model's turn may come later
        return twin

    def _stand_in(self) -> Stream:
        """A twin without states, for a graph to hold. The stream's states hold the graph."""
        if self._blank is None:
            self._blank = Stream(self._model, {})
            self._blank._blank = self._blank
        return self._blank

    def _held(self) -> dict[str, Any]:
        return {memory.names[0]: (memory.slots, memory.is_counted) for memory in self._memories.values()}

    def _hold(self, held: dict[str, Any]) -> None:
        for memory in self._memories.values():
            memory.slots, memory.is_counted = held.get(memory.names[0], ([], False))

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model, "held": self._held()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_slots" in state:  # as release 3263bcd stored it
            held = {name: ([(slot.state, slot.restarted)], False) for name, slot in state["_slots"].items()}
            state = {"model": (state["_holders"] or [state["_layers"][""]])[0], "held": held}
        self._stored = state

    def __getattr__(self, name: str) -> Any:
        """A stored stream is set up at first use: while it loads, a model that holds it is still empty."""
        if "_stored" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"'Stream' object has no attribute {name!r}")
        model, copies = self._stored["model"], self._stored.get("copies", {})
        is_copied = id(getattr(model, "__self__", model)) in copies
        Stream.__init__(self, copy.deepcopy(model, copies) if is_copied else model, {})
        self._hold(vars(self).pop("_stored")["held"])
        if is_copied:
            self.detach()
        return getattr(self, name)

    def _begin(self, call: _Call) -> None:
        if call.thread is None:
            self._call = call
        else:
            with _lock:
                if self._live_call():
                    raise RuntimeError(
                        f"{self._name}: it is in a call already, and takes one chunk at a time; make a "
                        "stream for each signal, or fork this one"
                    )
                self._call = call
        for memory in self._memories.values():
            memory.pending = []

    def _end(self, succeeded: bool) -> None:
        """Every layer moves on, or none does."""
        assert self._call is not None
        prefix = "" if self._call.module is None else self._holders[self._call.module]
        used = [(memory, memory.pending) for memory in self._memories.values() if memory.pending]
        try:
            for memory, slots in used if succeeded else ():
                memory.check_uses(len(slots), prefix)
            for memory, slots in used if succeeded else ():
                memory.slots, memory.is_counted = slots, True
        finally:
            for memory in self._memories.values():
                memory.pending = None
            self._call = None

    def _live_call(self) -> _Call | None:
        """torch runs no hook for KeyboardInterrupt and its like, so such a call is found to have ended."""
        call = self._call
        if call and call.frame and call.thread == threading.get_ident() and call.frame not in blocks.frames():
            self._end(succeeded=False)
        return self._call

    def _open(self, is_call: bool) -> blocks.Block | None:
        if is_dynamo_compiling():
            _traced.append((self, []))
            return None
        if (undo := _undo.get()) is not None:
            undo.callback(self._hold, self._held())
        return blocks.begin(blocks.Block(self, self._name, self._layers, is_call))

    def __enter__(self) -> Stream:
        if is_dynamo_compiling():
            self._open(is_call=False)
            return self
        with _lock:
            if self._block is not None:
                raise RuntimeError(f"{self._name}: it is open already; make one for each signal, or fork it")
            self._block = self._open(is_call=False)
            self._count_hooks(1)
        return self

    def __exit__(self, *details: Any) -> None:
        if is_dynamo_compiling():
            return _close(None)
        with _lock:
            self._live_call()
            self._count_hooks(-1)
            _close(self._block)
            self._block = None

    def _count_hooks(self, change: int) -> None:
        """All open streams share one pair of hooks on a module."""
        for module in self._holders:
            if count := _hooked.pop(module, 0) + change:
                _hooked[module] = count
            set_call_hooks(module, (_begin_call, _end_call) if count else None)


def _close(block: blocks.Block | None) -> None:
    if block is None and is_dynamo_compiling():
        _traced.pop()
    elif block is not None:
        blocks.end(block)


def _recordings() -> list[int]:
    """The ids of the checkpoints, and of the autograd Function, whose forward is in progress."""
    found = (torch_private.recorded_function(), *torch_private.checkpoints())
    return [id(each) for each in found if each is not None]


def _forgets(module: Any) -> bool:
    """Whether it is a plain layer of ours that looks back in time."""
    if not hasattr(module, "_convops_run"):
        return False
    match module.padding:
        case "causal":
            return bool(module.kernel_size[0] > 1 or module.stride[0] > 1)
        case [[before, after], *_]:  # the same, spelled as a pair
            return bool(before == 0 < after if module.transposed else after == 0 < before)
    return False


def _visible_streams(_: Any) -> list[Stream]:
    return [b.stream for b in blocks.visible() if b.stream and not recomputation.replays(b.stream)]


class _Context:
    streams = torch_private.untraced_property(_visible_streams)  # the innermost first


_context = _Context()


def _open_streams() -> list[Stream]:
    return [*(stream for stream, _ in reversed(_traced)), *_context.streams]


def _stream_of(module: Module) -> Stream | None:
    for stream in _open_streams():
        if module in stream._holders:
            return stream
    return None


def _begin_call(module: Module, args: Any) -> None:
    is_traced = is_dynamo_compiling()
    if is_traced and all(s._call is not None and s._call.module is not module for s in _open_streams()):
        return  # blocks that are compiled one by one can then share a graph
    if (stream := _stream_of(module)) is None:
        return
    thread = None if is_traced else threading.get_ident()
    call = stream._call if is_traced else stream._live_call()
    if call is not None and (is_traced or call.thread in (thread, None)):
        call.recursions += call.module is module
    elif is_traced:
        stream._begin(_Call(module))
    else:
        stream._begin(_Call(module, thread, sys._getframe(2), sys.exc_info()[1]))


def _end_call(module: Module, args: Any, output: Any) -> None:
    is_traced = is_dynamo_compiling()  # Dynamo stores the states only once a graph has run to its end
    for stream in _open_streams():
        call = stream._call
        if call is None or call.module is not module:
            continue
        if is_traced or call.thread in (threading.get_ident(), None):
            call.recursions -= 1
            if call.recursions < 0:
                stream._end(succeeded=is_traced or sys.exc_info()[1] is call.handled)


def _stream_around(layer: Module) -> Stream | None:
    if (block := blocks.around(layer)) is None:
        for caller in _visible_streams(None):
            if (call := caller._live_call()) and call.thread == threading.get_ident():
                raise RuntimeError(
                    f"{caller._name}: the model calls a {type(layer).__name__} that was not among its "
                    "modules when the stream was made; register it, and make the stream afterwards"
                )
        return None
    stream: Stream = block.stream
    stream._live_call()
    if (node := torch_private.recorded_function()) is not None and id(node) not in stream._made_within:
        raise RuntimeError(
            f"{stream._name}: it is called inside {node.name().removesuffix('Backward')}, through which no "
            "gradient can reach the states; for a checkpoint, pass use_reentrant=False"
        )
    return stream


def _memory_for_a_graph(layer: Module) -> Memory | None:
    if (stream := _stream_around(layer)) is None:
        return None
    if torch_private.checkpoints():
        raise RuntimeError(
            f"{stream._name}: a compiled graph cannot be computed again on the states that it first had; "
            "compile around the checkpoint, not inside it"
        )
    return stream._memories[layer]


class Stateful(Module):
    """A layer whose state the stream around it keeps."""

    _convops_memory = torch_private.untraced_property(_memory_for_a_graph)


def memory_of(layer: Stateful) -> Memory | None:
    """For one use of a layer, what it remembers in the stream around the call. None if there is no stream."""
    if not is_dynamo_compiling():
        stream = _stream_around(layer)
        return None if stream is None else recomputation.memory_for(stream, stream._memories[layer])
    for stream, used in reversed(_traced):
        if layer in stream._memories:
            if stream._call is None:  # no hook can be added during a trace
                if any(other is layer for other in used):
                    # Dynamo then runs the block uncompiled, unless the graph must be whole.
                    raise RuntimeError(
                        f"{stream._name}: a compiled `with s:` cannot tell a second use of a layer from a "
                        "second chunk; call s(chunk) instead"
                    )
                used.append(layer)
            return stream._memories[layer]
    return layer._convops_memory  # type: ignore[no-any-return]


# Where a graph breaks, these run as they are. Dynamo would otherwise compile each by itself.
_function: Any
for _function in (_begin_call, _end_call, _memory_for_a_graph, _visible_streams):
    never_compile(_function)
for _function in (Stream.__init__, Stream.__call__, Stream.__enter__, Stream.__exit__):
    never_compile(_function)


@contextlib.contextmanager
def unchanged() -> Iterator[None]:
    """Calls inside do not count: every stream that is open, or is used there, is put back afterwards."""
    with contextlib.ExitStack() as undo:
        for each in _open_streams():
            undo.callback(each._hold, each._held())
        undo.callback(_undo.reset, _undo.set(undo))
        yield


def stream(model: Callable[..., Any], states: Mapping[str, Tensor] | None = None) -> Stream:
    """A stream through a model: `s(chunk)` calls the model, and each layer continues from its last chunk.

    So does any call inside `with s:`, in that `contextvars` context. A call that raises leaves every layer
    where it was.

    Args:
        model: a module, or a method of one, such as `codec.encode`.
        states: where to continue from, as `s.states` gave it. By default the stream begins.
    """
    if not isinstance(model, Module) and not isinstance(getattr(model, "__self__", None), Module):
        raise TypeError(
            f"stream: model is a {type(model).__name__}, but must be a torch.nn.Module or a method of one"
        )
    return Stream(model, {} if states is None else states)
