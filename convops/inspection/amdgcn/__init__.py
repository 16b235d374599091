"""AMD's machine code."""

from convops.inspection.amdgcn.code import Code

__all__ = ["Code"]
