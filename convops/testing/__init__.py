"""A toolkit for testing convops, and code built on it, with or without a GPU."""

from convops.testing.emulation import compile_for, emulate
from convops.testing.oracle import reference
from convops.testing.samples import sample_inputs
from convops.testing.strides import opcheck

__all__ = ["compile_for", "emulate", "opcheck", "reference", "sample_inputs"]
