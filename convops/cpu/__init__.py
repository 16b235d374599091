"""The CPU back end."""

from convops.core.family import Backend, Family


def _families() -> tuple[Family, ...]:
    from convops.cpu.families import FAMILIES

    return FAMILIES


BACKEND = Backend("cpu", _families)
