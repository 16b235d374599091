"""Other libraries' interfaces, on our ops. Each module loads when it is first named."""

import importlib
import sys
from typing import Any

from convops.interop import stock, tuners

# Stored pickles name these modules by their former place.
sys.modules.update({f"{__name__}.stock": stock, f"{__name__}.tuners": tuners})


def __getattr__(name: str) -> Any:
    if name in ("causal_conv1d", "flashfftconv", "transformers"):
        return importlib.import_module(f"convops.compat.{name}")
    raise AttributeError(f"module 'convops.compat' has no attribute {name!r}")
