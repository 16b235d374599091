"""The GPUs that kernels can be compiled for, and what each of them allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_KB = 1024


class Target(NamedTuple):
    name: str
    shared: int  # bytes of shared memory for one program
    threads: int  # resident on one multiprocessor

    @property
    def nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def arch(self) -> int | str:
        return int(self.name[3:]) if self.nvidia else self.name

    @property
    def lanes(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    def grid_fault(self, grid: Sequence[int], num_warps: int) -> str | None:
        # AMD's dispatch packet counts threads, not programs, in 32 bits.
        first = 2**31 - 1 if self.nvidia else (2**32 - 1) // (num_warps * self.lanes)
        limits = (first, 65535, 65535)
        if len(grid) == 3 and all(0 <= n <= limit for n, limit in zip(grid, limits, strict=True)):
            return None
        return f"has the grid {tuple(grid)}, but {self.name} allows at most {limits}"


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 64 * _KB, 1024),
        Target("sm_80", 163 * _KB, 2048),
        Target("sm_86", 99 * _KB, 1536),
        Target("sm_89", 99 * _KB, 1536),
        Target("sm_90", 227 * _KB, 2048),
        Target("sm_100", 227 * _KB, 2048),
        Target("sm_120", 99 * _KB, 1536),
        Target("gfx90a", 64 * _KB, 2048),
        Target("gfx942", 64 * _KB, 2048),
        Target("gfx950", 160 * _KB, 2048),
        Target("gfx1100", 64 * _KB, 1024),
    )
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"target is {name!r}, but must be one of {', '.join(TARGETS)}")
    return TARGETS[name]
