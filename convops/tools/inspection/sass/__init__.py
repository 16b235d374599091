"""NVIDIA's machine code."""

from convops.tools.inspection.sass import arithmetic, movement  # noqa: F401  (they fill the table of semantics)
from convops.tools.inspection.sass.code import Code

__all__ = ["Code"]
