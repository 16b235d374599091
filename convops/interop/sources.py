"""Whether another library's function is still the one that we know, so that ours may stand in for it.

A function is known by a digest of its source and of its helpers', provided that what runs is that source.
Since a patch may come later, the answer is a list of attributes, which each call compares anew.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

Pins = tuple[tuple[Any, str, Any], ...]  # each a class or a module, a name in it, and the value that we know

# Their decorators only route a call, or prepare it. What stands in leaves them the calls that need that.
_DECORATORS = ("kernels.", "transformers.integrations.", "transformers.utils.deprecation.")


def hold(pins: Pins) -> bool:
    for holder, name, value in pins:  # noqa: SIM110  (a generator would show in the time of a small call)
        if getattr(holder, name) is not value:
            return False
    return True


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.cache
def _shipped(module: str) -> frozenset[CodeType]:
    try:
        return frozenset(_nested(sys.modules[module].__spec__.loader.get_code(module)))  # type: ignore[union-attr]
    except (AttributeError, KeyError, ImportError):
        return frozenset()


def is_shipped(function: Any, module: str) -> bool:
    """Whether a function runs code from a module's file. A wrapper copies its names, but not this."""
    is_there = inspect.isfunction(function) and function.__globals__.get("__name__") == module
    return is_there and function.__code__ in _shipped(module)


@functools.cache
def _definition(code: CodeType) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]


def _spelling(node: Any) -> str:
    """As `ast.dump`, but the same in every Python: later ones add fields that are empty here."""
    if isinstance(node, ast.AST):
        fields = (
            f"{name}={_spelling(value)}"
            for name, value in ast.iter_fields(node)
            if value is not None and value != []
        )
        return f"{type(node).__name__}({', '.join(fields)})"
    return f"[{', '.join(map(_spelling, node))}]" if isinstance(node, list) else repr(node)


def _undecorated(function: Any) -> Any:
    if hasattr(function, "kernel_layer_name"):  # the kernels package has made a module of it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    while inspect.isfunction(function) and f"{function.__globals__.get('__name__')}.".startswith(_DECORATORS):
        function = getattr(function, "__wrapped__", None)
    return function


def _statements(holder: Any, name: str, pins: dict[tuple[Any, str], Any]) -> Iterator[str]:
    """Those of a function, and of the functions that it calls by a bare name. It adds each to `pins`."""
    pins[holder, name] = getattr(holder, name)
    function = _undecorated(pins[holder, name])
    if not is_shipped(function, getattr(function, "__module__", "")):
        raise LookupError(name)
    definition, module = _definition(function.__code__), sys.modules[function.__module__]
    body = definition.body[ast.get_docstring(definition) is not None :]
    yield from map(_spelling, body)
    calls = (node.func for statement in body for node in ast.walk(statement) if isinstance(node, ast.Call))
    for called in calls:
        if isinstance(called, ast.Name) and hasattr(module, called.id) and (module, called.id) not in pins:
            yield from _statements(module, called.id, pins)


def identify(holder: Any, name: str) -> tuple[str | None, Pins]:
    """A method's digest, which comments and formatting do not change, and what it rests on."""
    pins: dict[tuple[Any, str], Any] = {}
    try:
        text = "\n".join(_statements(holder, name, pins))
    except (LookupError, OSError):  # something is patched, or has no source
        return None, ()
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return digest, tuple((*place, value) for place, value in pins.items())
