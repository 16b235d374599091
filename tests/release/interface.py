"""What programs are written against: signatures, command-line flags and op schemas, as plain data."""

import argparse
import importlib
import inspect
from unittest import mock

import torch

import convops.__main__

_DROP_IN = "convops.compat.causal_conv1d"
# None stands for the module's `__all__`.
PUBLIC = {
    "convops": None,
    "convops.nn": None,
    "convops.testing": None,
    "convops.export": None,
    "convops.distributed": None,
    "convops.flops": [],
    "convops.compat.transformers": ["apply"],
    "convops.compat.flashfftconv": ["FlashDepthWiseConv1d", "FlashFFTConv"],
    _DROP_IN: None,
    f"{_DROP_IN}.causal_conv1d_interface": [
        "causal_conv1d_fn",
        "causal_conv1d_ref",
        "causal_conv1d_update",
        "causal_conv1d_update_ref",
    ],
    f"{_DROP_IN}.causal_conv1d_varlen": ["causal_conv1d_varlen_states"],
    f"{_DROP_IN}.cpp_functions": [f"causal_conv1d_{kind}_function" for kind in ("fwd", "bwd", "update")],
}
COMMANDS = ("demo", "check", "bench", "inspect", "report")


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """By dotted name, each parameter's name, kind and default."""
    found = {}
    for path, names in PUBLIC.items():
        module = importlib.import_module(path)
        for name in module.__all__ if names is None else names:
            if callable(value := getattr(module, name)):
                found[f"{path}.{name}"] = _parameters(value)
            for method in ("forward", "step"):
                if inspect.isclass(value) and hasattr(value, method):
                    found[f"{path}.{name}.{method}"] = _parameters(getattr(value, method))
    return found


class _Parsed(Exception):
    pass


def _parser(command):
    parse = argparse.ArgumentParser.parse_args

    def stop_at_the_command(parser, argv):
        if argv == [command]:
            return parse(parser, argv)
        raise _Parsed(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop_at_the_command):
        try:
            convops.__main__.main([command])
        except _Parsed as parsed:
            return parsed.args[0]


def flags():
    """By command and flag, how many values it takes and the names that it offers."""
    return {
        f"{command} {flag}": {
            "nargs": action.nargs,
            "choices": [choice for choice in action.choices or () if isinstance(choice, str)],
        }
        for command in COMMANDS
        for action in _parser(command)._actions
        for flag in action.option_strings or [action.dest]
    }


def schemas():
    ours = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("convops::"))
    return {str(schema).partition("(")[0]: str(schema) for schema in sorted(ours, key=str)}
