"""The interface of the causal-conv1d package, on our ops: its modules, functions and argument order."""

import sys
import warnings

from convops.compat.causal_conv1d import causal_conv1d_interface, causal_conv1d_varlen, cpp_functions
from convops.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update
from convops.compat.causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

__version__ = "1.7.0"  # the release whose interface this is

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "cpp_functions",
    "install",
]


def install() -> None:
    """Make `import causal_conv1d`, and its submodules, give these modules for the rest of the process.

    Call it before importing the code that uses them. It writes nothing to disk.
    """
    package = sys.modules[__name__]
    if sys.modules.get("causal_conv1d") not in (None, package):
        warnings.warn(
            "causal_conv1d was imported before install(); the code that imported it keeps using it",
            stacklevel=2,
        )
    for module in (package, causal_conv1d_interface, causal_conv1d_varlen, cpp_functions):
        sys.modules[module.__name__.removeprefix("convops.compat.")] = module
