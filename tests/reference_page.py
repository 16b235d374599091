"""Writes docs/reference.md from the docstrings of the public names: `python -m tests.reference_page`."""

import importlib
import inspect
import textwrap
from pathlib import Path

from tests.release.interface import PUBLIC

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
_RETURNED = {"convops.streaming": ["Stream"]}  # classes that a user gets, and never names
_HEAD = """# Reference

Every public name, from its docstring. `python -m tests.reference_page` writes this page.
[ops.md](ops.md) has the ops of `torch.ops.convops`.
"""


def _signature(name, function):
    """Without annotations, whose spelling changes with Python's version."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"
    return textwrap.fill(text, 110, subsequent_indent="    ")


def _entry(name, value):
    """The summary is prose, and the rest keeps its layout."""
    assert value.__doc__, f"{name} has no docstring"
    summary, _, rest = inspect.cleandoc(value.__doc__).partition("\n\n")
    return f"{summary}\n\n```text\n{_signature(name, value)}\n\n{rest}".rstrip() + "\n```\n"


def _methods(cls):
    """Those that the package documents for a class."""
    members = (
        (name, getattr(cls, name)) for name in dir(cls) if not name.startswith("_") or name == "__call__"
    )
    ours = (
        (name, value)
        for name, value in members
        if inspect.isfunction(value) and value.__module__.startswith("convops")
    )
    return [(name, value) for name, value in ours if value.__doc__]


def text():
    parts, seen = [_HEAD], set()
    for path, names in (PUBLIC | _RETURNED).items():
        module = importlib.import_module(path)
        values = {name: getattr(module, name) for name in (module.__all__ if names is None else names)}
        values = {name: value for name, value in values.items() if callable(value) and value not in seen}
        seen.update(values.values())
        parts += [f"## `{path}`\n"] * bool(values)
        for name, value in values.items():
            parts += [f"### `{name}`\n", _entry(name, value)]
            for method, function in _methods(value) if inspect.isclass(value) else ():
                parts += [f"#### `{name}.{method}`\n", _entry(method, function)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
