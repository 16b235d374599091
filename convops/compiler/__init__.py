"""What `torch.compile` does with convolutions: one pass over Dynamo's graph, before autograd.

The default back end runs it on our ops, and the "convops" back end on stock's too. Importing this loads
neither Dynamo nor Inductor.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from convops.compiler import torch_private


def notice_compilation() -> None:
    """Called when a convolution of ours meets fake tensors. If Inductor gets the graph, it runs the pass."""
    if torch_private.is_tracing():
        from convops.compiler import inductor

        torch_private.around_backend(inductor.with_pass)


def backend(graph: torch.fx.GraphModule, inputs: Any, *, mode: str | None = None, options: Any = None) -> Any:
    """`torch.compile(backend="convops")`, by its entry point."""
    from convops.compiler import inductor

    return inductor.compile(graph, inputs, mode, options)


backend.reset = torch_private.reset_cuda_graphs  # type: ignore[attr-defined]


def rewritten(function: Any, rewrites: list[Any]) -> Callable[..., Any] | None:
    """For `explain`: a compiled function as the pass leaves it, whose calls add to `rewrites`; or None."""
    compiled = torch_private.as_compiled(function)
    if compiled is None and isinstance(function, torch.nn.Module):
        parts = (name for name, part in function.named_modules() if torch_private.as_compiled(part))
        rewrites += [f"compile  {name}: shown uncompiled; explain it alone for more" for name in parts]
    if compiled is None or compiled.backend not in (None, backend):
        return None
    from convops.compiler import gains, inductor

    inductor.REWRITES.set(rewrites)
    explaining = inductor.explaining(compiled.backend is backend, compiled.freezing, gains.situation())
    options: dict[str, Any] = {"backend": explaining, "dynamic": bool(compiled.dynamic)}
    # Dynamo gives up on code that it compiles often. Only later releases count apart after a graph break.
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options["isolate_recompiles"] = True
    function = compiled.function  # under this name, Dynamo's paths to its layers are as `nodes.layer` expects

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, **options)  # type: ignore[no-any-return]
