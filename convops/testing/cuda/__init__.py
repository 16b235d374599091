"""Running and compiling the Triton kernels without a GPU."""

from convops.testing.cuda.compiler import Compiler

__all__ = ["Compiler"]
