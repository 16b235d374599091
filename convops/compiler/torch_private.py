"""The private names of Dynamo and Inductor that the compiler uses. Each function imports what it needs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from unittest import mock

import torch


def _graph_in_the_making() -> Any:
    tracer = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(tracer and getattr(tracer.tls, "current_tx", None), "output", None)


def is_tracing() -> bool:
    return _graph_in_the_making() is not None


def around_backend(context: Callable[[], Any]) -> None:
    """Have the back end compile the graph that Dynamo is tracing, and that one alone, inside a context."""
    output = _graph_in_the_making()
    if output.compiler_fn is not None and not hasattr(output, "convops_context"):
        output.compiler_fn, output.convops_context = context()(output.compiler_fn), context


def config() -> Any:
    from torch._inductor import config

    return config


def pass_base() -> Any:
    """The class of the passes whose results Inductor may cache."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def inductor(mode: str | None, options: Any) -> Any:
    """The default back end. It checks the options, and has them as `config`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def reset_cuda_graphs() -> None:
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is not None:
        trees.reset_cudagraph_trees()


@functools.cache  # so that Dynamo sees when it has this guard already
def _guard_builder(read: Callable[[], Any], value: Any) -> Callable[..., None]:
    def build(builder: Any, guard: Any) -> None:
        stack = [guard.user_stack] if hasattr(guard, "user_stack") else []  # which later releases take
        text = [f"{read.__name__}() == {value}"]
        builder.guard_manager.root.add_lambda_guard(lambda frame: bool(read() == value), text, *stack)

    return functools.partial(build)


def guard_on(read: Callable[[], Any]) -> None:
    """Have the graph that is being traced, if any, run only while `read()` gives what it gives now."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    if is_tracing():
        install_guard(GlobalStateSource().make_guard(_guard_builder(read, read())))


def is_inductor_compiling() -> bool:
    state = sys.modules.get("torch._inductor.virtualized")
    return state is not None and not isinstance(state.V.fake_mode, state.NullHandler)


def values_kept_when_freezing() -> contextlib.AbstractContextManager[Any]:
    """To remove `nn.Identity` layers, torch 2.11 copies even a graph without layers, and drops its values."""
    from torch._inductor.fx_passes import pre_grad

    def remove(gm: Any, original: Any = pre_grad.remove_identity) -> Any:
        return original(gm) if gm.graph.find_nodes(op="call_module") else gm

    is_needed = torch.__version__ < "2.14"
    return mock.patch.object(pre_grad, "remove_identity", remove) if is_needed else contextlib.nullcontext()


class Compiled(NamedTuple):
    """What `torch.compile` was given."""

    function: Callable[..., Any]
    backend: Any  # None for Inductor
    dynamic: bool | None
    freezing: bool


def as_compiled(function: Any) -> Compiled | None:
    """None unless `torch.compile`, or a module's `compile`, made this function or module."""
    if isinstance(function, torch.nn.Module):
        function = function._compiled_call_impl or function.forward
    owner, function = (
        ((function.__self__,), function.__func__) if inspect.ismethod(function) else ((), function)
    )
    if not inspect.isfunction(function) or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    context = inspect.getclosurevars(function).nonlocals.get("self")
    wrapper: Any = getattr(context, "callback", None)
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    if isinstance(wrapper, torch._TorchCompileInductorWrapper):
        backend, options = None, wrapper.config
    elif isinstance(wrapper, torch._TorchCompileWrapper):
        backend, options = wrapper.compiler_fn, wrapper.kwargs.get("options", {})
    else:
        return None
    freezing = options.get("freezing", config().freezing)
    original = functools.partial(function._torchdynamo_orig_callable, *owner)
    return Compiled(original, backend, wrapper.dynamic, freezing)


def _lies_channels_last(buffer: Any) -> bool:
    """Whether Inductor has settled on that layout, perhaps with gaps."""
    from torch._inductor import ir

    if not ir.is_storage_and_layout(buffer) or isinstance(buffer.get_layout(), ir.FlexibleLayout):
        return False
    return bool(buffer.get_stride()[1] == 1 and buffer.get_size()[1] != 1)


def free_layouts(ops: Iterable[Any]) -> None:
    """Let Inductor change the layouts of these ops' images, as it does those of `aten.convolution`.

    It runs a network of images channels-last however it came, and we go along to save two copies. Other
    tensors keep the order of strides that they were traced with.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def constrain(node: Any, *args: Any) -> tuple[Any, dict[str, Any]]:
        names = [argument.name for argument in node.target._schema.arguments]
        arguments = dict(zip(names, args, strict=True))
        rank = len(arguments["input"].get_size()) - 2
        is_preferred = rank == 2 and node in V.graph.nodes_prefer_channels_last
        is_last = is_preferred or (rank > 1 and _lies_channels_last(arguments["input"]))
        last = ("input", "grad_output", "residual") if is_last else ()
        if is_last and "residual" in arguments:  # elsewhere it is the layout of a weight
            arguments["channels_last"] = True
        for name, traced in zip(names, node.args, strict=True):
            value = arguments[name]
            if not isinstance(value, ir.IRNode) or (name in last and _lies_channels_last(value)):
                continue
            order = ir.get_stride_order(traced.meta["val"].stride(), V.graph.sizevars.shape_env)
            if name in last:
                order = [len(order) - 1, 0, *range(len(order) - 2, 0, -1)]
            arguments[name] = ir.ExternKernel.require_stride_order(value, order)
        return tuple(arguments.values()), {}

    for op in ops:
        lowering.make_fallback(op, layout_constraint=constrain)


def hints(tree: Any) -> Any:
    """Nested tuples, with each symbolic size replaced by the one that it was traced with."""
    if isinstance(tree, tuple):
        return tuple(map(hints, tree))
    return tree.node.hint if isinstance(tree, torch.SymInt) else tree


def force_strides(tensor: torch.Tensor, strides: Any) -> torch.Tensor:
    """A copy if need be, which Inductor keeps even where the traced strides make it look needless."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order(tensor, strides)  # type: ignore[no-any-return]
