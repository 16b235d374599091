"""How the pass reaches Inductor, and how Inductor lays out the ops that stay ours."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from convops.compiler import gains, rewrite, torch_private
from convops.core import builds, family


@functools.cache
def _free_layouts() -> None:
    ops = [getattr(torch.ops.convops, name).default for name in family.CONVOLUTIONS]
    torch_private.free_layouts([*ops, torch.ops.convops_private.conv_packed.default])


@functools.cache
def _source_digest() -> str:
    """Inductor's caches know our ops by name alone, and would outlive a change to what they do."""
    return builds.digest(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    )


@dataclasses.dataclass
class _Pass(torch_private.pass_base()):  # type: ignore[misc]
    stock: bool  # whether it takes stock's convolutions too
    earlier: list[Any]  # the user's own passes, whose place it has taken

    def __call__(self, graph: torch.fx.Graph) -> None:
        for other in self.earlier:
            other(graph)
        torch_private.guard_on(gains.situation)
        _free_layouts()
        rewrite.rewrite(graph, self.stock, torch_private.config().freezing)

    def uuid(self) -> Any:
        if torch_private.is_inductor_compiling():  # for a graph from its cache, this is all of us that runs
            torch_private.guard_on(gains.situation)
        others = [other.uuid() if hasattr(other, "uuid") else None for other in self.earlier]
        return None if None in others else (_source_digest(), self.stock, gains.situation(), *others)


@contextlib.contextmanager
def with_pass(stock: bool = False, given: Any = None) -> Iterator[None]:
    """Inductor runs the pass inside this, after those given or else its own, and is as it was afterwards."""
    passes = given or torch_private.config().pre_grad_custom_pass or []
    if isinstance(passes, _Pass):
        passes = passes.earlier
    ours = _Pass(stock, list(passes) if isinstance(passes, (list, tuple)) else [passes])
    with torch_private.config().patch(pre_grad_custom_pass=ours), torch_private.values_kept_when_freezing():
        yield


def compile(graph: torch.fx.GraphModule, inputs: Any, mode: str | None, options: Any) -> Any:
    compiler = torch_private.inductor(mode, options)
    with with_pass(stock=True, given=compiler.config.pop("pre_grad_custom_pass", None)):
        return compiler(graph, inputs)


REWRITES: contextvars.ContextVar[list[rewrite.Rewrite]] = contextvars.ContextVar("rewrites")


@functools.cache  # Dynamo keeps graphs by back end, so there is one for each way in which they can differ
def explaining(stock: bool, freezing: bool, situation: Any) -> Callable[..., Any]:
    """A back end that runs the pass and compiles nothing. Running its graphs adds to `REWRITES`."""

    def backend(module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        graphs = [graph for graph in module.modules() if isinstance(graph, torch.fx.GraphModule)]
        report = [entry for graph in graphs for entry in rewrite.rewrite(graph.graph, stock, freezing)]
        for graph in graphs:
            graph.recompile()

        def run(*args: Any) -> Any:
            REWRITES.get().extend(report)
            return module(*args)

        return run

    return backend
