"""The MPS kernel families, in order of preference."""

from convops import aten

FAMILIES = (aten.family(aten.Policy(lambda problem: False, needs_zero_offset=True)),)
