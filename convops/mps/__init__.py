"""The MPS back end."""

from convops.core.family import Backend, Family


def _families() -> tuple[Family, ...]:
    from convops.mps.families import FAMILIES

    return FAMILIES


BACKEND = Backend("mps", _families, bound_by_memory=True)
