"""The private names of torch that streams use."""

from __future__ import annotations

import ctypes
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _autograd, _is_fwd_grad_enabled

current_backward = torch._C._current_graph_task_id  # −1 outside any


def untraced_property(read: Callable[[Any], Any]) -> Any:
    """A property that Dynamo does not look into: its guards and a graph's inputs read it at every call.

    Dynamo treats so the properties that are defined in C, and knows those by the type of their getter.
    """
    as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
        ("PyInstanceMethod_New", ctypes.pythonapi)
    )
    return property(as_method(read))


def checkpoints() -> list[Any]:
    """The non-reentrant checkpoints whose forward is in progress. Each has a `recompute_fn`."""
    if _autograd._top_saved_tensors_default_hooks(True) is None:
        return []
    stack = []
    while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:  # only the top can be read
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    packs = (pack for pack, _ in stack if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."))
    return [pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents for pack in packs]


def recorded_function() -> Any:
    """The node of the autograd Function whose forward is in progress, if it will get a backward."""
    if _is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            node = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(node, torch.autograd.function.BackwardCFunction) and node.next_functions:
                return node
    return None
