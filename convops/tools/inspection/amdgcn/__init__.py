"""AMD's machine code."""

from convops.tools.inspection.amdgcn.code import Code

__all__ = ["Code"]
