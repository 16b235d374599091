"""The CPU's kernel families, in order of preference."""

from convops import aten

FAMILIES = (aten.family(aten.Policy()),)
