"""Other libraries' interfaces, on our ops. Each module loads when it is first named."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("causal_conv1d", "flashfftconv", "transformers"):
        return importlib.import_module(f"convops.compat.{name}")
    raise AttributeError(f"module 'convops.compat' has no attribute {name!r}")
