"""Running and compiling the Triton kernels without a GPU."""

from convops.testing.cuda.compiler import Compiler
from convops.testing.cuda.interpreter import Interpreter

__all__ = ["Compiler", "Interpreter"]
