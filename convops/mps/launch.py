"""Building a shader for one problem, and launching it through `torch.mps.compile_shader`."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convops.core import activations, layout, settings
from convops.core.family import KernelUnavailable
from convops.core.geometry import ceil_div
from convops.core.problem import SERVING, Problem, Spec
from convops.mps.arguments import ACTIVATION_CODES, Tiling, declarations, words

# Four SIMD groups: enough to share a reduction, and well below the limit of a kernel with many registers.
THREADS = 128
# A problem gets 32-bit indices if no tensor, grid or position of a window reaches this.
INDEX_LIMIT = 2**31 - 1

_SHADERS = Path(__file__).parent / "shaders"
_FLOATS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}
_TYPES = {**_FLOATS, torch.int32: "int", torch.int64: "long", torch.bool: "bool"}
_INDICES = ("seq_idx", "state_indices", "cache_seqlens", *SERVING)
_USUAL_DTYPES = dict.fromkeys(_INDICES, torch.int32) | {"has_initial_state": torch.bool}


def unsupported_dtype(problem: Problem) -> str | None:
    others = problem.dtypes - _FLOATS.keys()
    return f"the shaders take float32, float16 and bfloat16, not {others.pop()}" if others else None


def prefers_channels_last(source: Spec, other: Spec) -> bool:
    """Whether neighbouring threads should take neighbouring channels. `source` is read most, so it leads."""
    return layout.is_channels_last(source) or (source.strides[-1] != 1 and layout.is_channels_last(other))


@functools.cache
def _text(file: str) -> str:
    """A shader with our own includes in place, because Metal is given a single string."""
    text = (_SHADERS / file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _text(match[1]), text, flags=re.MULTILINE)


def _source(shader: str, types: Mapping[str, str], constants: Mapping[str, int], arguments: type) -> str:
    codes = {(name or "identity").upper(): code for name, code in ACTIVATION_CODES.items()}
    lines = [
        "#include <metal_stdlib>",
        *(f"#define {name} {value}" for name, value in activations.MACROS.items()),
        *(f"typedef {metal} {name.title().replace('_', '')};" for name, metal in types.items()),
        *(f"constant constexpr int {name} = {value:d};" for name, value in {**codes, **constants}.items()),
        declarations(Tiling, arguments),
        _text(f"{shader}.metal"),
    ]
    return "\n".join(lines)


class _Compiler:
    """Builds each source once, whether or not that succeeds."""

    def __init__(self, compile_shader: Callable[[str], Any]) -> None:
        self.compile_shader = compile_shader
        self.built: dict[str, tuple[Any, Any] | Exception] = {}
        self.complaints: dict[str, str] = {}

    def _build(self, shader: str, source: str) -> tuple[Any, Any]:
        library = self.compile_shader(source)
        function = getattr(library, shader)  # this makes the pipeline, which can fail too
        if (most := function.max_threads_per_threadgroup) < THREADS:
            raise RuntimeError(f"it needs threadgroups of {THREADS}, and this GPU allows it {most}")
        return library, function  # the library owns what the function runs

    def function(self, shader: str, source: str) -> Any:
        if source not in self.built:
            try:
                self.built[source] = self._build(shader, source)
            except Exception as error:  # SyntaxError or RuntimeError, by the stage and the torch version
                self.built[source] = error.with_traceback(None)
        built = self.built[source]
        if isinstance(built, Exception):
            # Selection warns once for each message, so all variants of a shader give the first one's.
            complaint = f"the Metal shader {shader} failed to build: {built}"
            raise KernelUnavailable(self.complaints.setdefault(shader, complaint)) from built
        return built[1]


_compiler = functools.cache(_Compiler)


@functools.cache
def _filler(device: torch.device) -> Tensor:
    """What is bound for an absent tensor, since PyTorch refuses None. No shader touches it.

    Metal validates even such a buffer: it must be aligned for its type, and have room for an element.
    """
    return torch.empty(1, dtype=torch.int64, device=device)


class Kernel:
    """A shader bound to one problem. Calling it passes a tensor, or None, for each of `tensors`.

    Each tensor's name gives the shader a type: `GradOutput` for "grad_output". An absent one is given as
    the dtype to pretend, so that it makes no further variant. `reach` bounds every position that the shader
    computes, those outside a tensor included.
    """

    def __init__(
        self,
        shader: str,
        device: torch.device,
        tensors: Mapping[str, Spec | torch.dtype],
        arguments: tuple[Any, ...],
        threads: int,
        reach: int = 0,
        **constants: int,
    ) -> None:
        self.words = tuple(words(arguments))
        self.grid = (THREADS, ceil_div(threads, THREADS))
        extents = (spec.extent for spec in tensors.values() if isinstance(spec, Spec))
        types = {name: _TYPES[t.dtype if isinstance(t, Spec) else t] for name, t in tensors.items()}
        types["index"] = "int" if max(threads + THREADS, reach, *extents) < INDEX_LIMIT else "long"
        source = _source(shader, types, {"THREADS": THREADS, **constants}, type(arguments))
        emulator = None if device.type == "mps" else settings.current().emulator
        compile_shader = getattr(emulator, "compile_shader", torch.mps.compile_shader)
        self.function = _compiler(compile_shader).function(shader, source)

        self.device = device
        places = (at if isinstance(t, Spec) else -1 for at, t in enumerate(tensors.values()))
        self.bound = operator.itemgetter(*places)

    def __call__(self, *tensors: Tensor | None) -> None:
        bound = self.bound((*tensors, _filler(self.device)))
        self.function(*bound, self.words, threads=self.grid, group_size=(THREADS, 1))


def tensors_of(problem: Problem) -> dict[str, Spec | torch.dtype]:
    """A problem's operands and results for `Kernel`."""
    first = problem.operands[0]
    assert first is not None
    return {
        name: getattr(problem, name) or _USUAL_DTYPES.get(name, first.dtype)
        for name in problem.OPERANDS + problem.RESULTS
    }
