"""Running and compiling Triton kernels without a GPU."""

from convops.testing.cuda.compiler import Compiler
from convops.testing.cuda.interception import standing_in
from convops.testing.cuda.interpreter import Interpreter

__all__ = ["Compiler", "Interpreter", "standing_in"]
