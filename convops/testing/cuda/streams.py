"""A stand-in for the streams and graphs of `torch.cuda`, for code that runs under `emulate("cuda")`."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from convops.core import torch_private
from convops.testing.compare import tensors_in


class Graph(torch_private.TorchDispatchMode):
    """Replays the ops that ran inside it, on the same memory, and refuses any that the host waits for."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            raise RuntimeError(f"{func} waits for the device, which is not permitted during a capture")
        results = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, results))
        return results

    @torch.no_grad()
    def replay(self) -> None:
        for func, args, kwargs, results in self.calls:
            for kept, new in zip(tensors_in(results), tensors_in(func(*args, **kwargs)), strict=True):
                kept.copy_(new)


def runtime() -> Any:
    """All work runs at once, whatever its stream. Calls are held to the signatures of torch's own."""
    cuda, like = torch.cuda, mock.create_autospec
    return SimpleNamespace(
        Stream=like(cuda.Stream),
        current_stream=like(cuda.current_stream, return_value=like(cuda.Stream, instance=True)),
        stream=like(cuda.stream, side_effect=contextlib.nullcontext),
        CUDAGraph=Graph,
        graph=like(cuda.graph, side_effect=lambda graph: graph),
    )
