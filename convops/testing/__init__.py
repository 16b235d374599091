"""A toolkit for testing any custom op or Triton kernel, and convops itself, with or without a GPU."""

from convops.testing.checks import layout_table, opcheck
from convops.testing.emulation import compile_for, emulate
from convops.testing.oracle import reference
from convops.testing.samples import sample_inputs

__all__ = ["compile_for", "emulate", "layout_table", "opcheck", "reference", "sample_inputs"]
