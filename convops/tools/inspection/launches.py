"""The static figures of one kernel launch."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convops.testing.cuda.targets import Target
from convops.tools.inspection import amdgcn, sass
from convops.tools.inspection.cards import CARDS
from convops.tools.inspection.traffic import Region, Stray, Traffic
from convops.tools.inspection.walk import Lost, Walk

# A walk costs about its steps times its threads. Short kernels get larger samples.
_WALK_EFFORT = 4e7
_FEWEST_PROGRAMS, _MOST_PROGRAMS = 16, 512


class Bytes(NamedTuple):
    """The loads, or the stores, of one tensor by a whole launch."""

    by_width: dict[int, float]  # requested, by the bits of one thread's access
    distinct: float  # in the 32-byte sectors of each program, counted once however often it asks

    @property
    def requested(self) -> float:
        return sum(self.by_width.values())


class Counts(NamedTuple):
    """What a whole launch executes, scaled up from the programs that were walked."""

    instructions: dict[str, float]  # by name. A warp's instruction counts once for each of its lanes.
    multiply_adds: float | None  # on the tensor cores
    loads: dict[str, Bytes]
    stores: dict[str, Bytes]
    bytes_per_round_trip: float  # the distinct bytes that a program loads, over the times that it waits
    programs_walked: int


def sample(programs: int, count: int) -> Any:
    """Evenly spaced ids. A step coprime to their number spreads them over every axis folded into a grid."""
    if programs <= count:
        return np.arange(programs)
    step = next(step for step in range(programs // count, programs) if math.gcd(step, programs) == 1)
    count = round(programs / step)
    return (np.arange(count) * step + step // 2) % programs


class LaunchReport:
    """Each figure is worked out when it is first asked for."""

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int],
        arguments: Sequence[Any],
        regions: Sequence[Region | None],
        target: Target,
    ) -> None:
        self.kernel, self.grid, self.target = kernel, tuple(grid), target
        self.name: str = kernel.name
        self.programs = math.prod(grid)
        self._arguments, self._regions = arguments, regions

    @property
    def tile(self) -> dict[str, Any]:
        """The kernel's compile-time parameters."""
        source = self.kernel.src
        return {p.name: source.constants[p.num,] for p in source.fn.params if p.is_constexpr}

    @functools.cached_property
    def code(self) -> Any:
        """Has `registers`, `spilled` and `shared` (both in bytes), `warps` and the instructions' `names`."""
        return (sass if self.target.nvidia else amdgcn).Code(self.kernel)

    @property
    def resident(self) -> int:
        """How many programs one multiprocessor can hold."""
        return int(self.code.resident(self.target.threads, self.target.shared))

    @property
    def occupancy(self) -> float:
        return float(self.resident * self.code.warps * self.target.lanes / self.target.threads)

    @property
    def programs_per_multiprocessor(self) -> float:
        return self.programs / CARDS[self.target.name].multiprocessors

    @property
    def waves(self) -> float:
        return self.programs_per_multiprocessor / self.resident

    @property
    def bytes_in_flight(self) -> float:
        """The loads that one multiprocessor has outstanding, if its programs do nothing but wait."""
        return self.counts.bytes_per_round_trip * min(self.resident, self.programs_per_multiprocessor)

    def _walk(self, count: int) -> Walk:
        programs = sample(self.programs, count)
        walk: Walk = self.code.start(self._arguments, self.grid, programs, Traffic(self._regions))
        try:
            walk.run()
        except (Lost, Stray) as error:
            raise Lost(f"cannot follow the machine code of {self.name}: {error}") from None
        return walk

    @functools.cached_property
    def counts(self) -> Counts:
        """Raises `Lost` if the machine code cannot be followed."""
        walk = self._walk(_FEWEST_PROGRAMS)
        affordable = min(_MOST_PROGRAMS, int(_WALK_EFFORT / (walk.steps * walk.thread.size)))
        if min(affordable, self.programs) > walk.shape[0] and affordable >= 2 * _FEWEST_PROGRAMS:
            walk = self._walk(affordable)
        scale = self.programs / walk.shape[0]
        flows: dict[bool, dict[str, Bytes]] = collections.defaultdict(dict)
        for (name, store), flow in walk.traffic.flows.items():
            by_width = {bits: scale * size for bits, size in sorted(flow.requested.items(), reverse=True)}
            flows[store][name] = Bytes(by_width, scale * flow.compact())
        products = [(self.code.multiply_adds(name), count) for name, count in walk.executed.items()]
        unknown = any(each is None for each, _ in products)
        loaded = sum(flow.distinct for flow in flows[False].values())
        return Counts(
            instructions={name: scale * walk.lanes * count for name, count in walk.executed.most_common()},
            multiply_adds=None if unknown else scale * sum(map(math.prod, products)),
            loads=flows[False],
            stores=flows[True],
            bytes_per_round_trip=loaded / scale / max(1, walk.time.sum()),
            programs_walked=walk.shape[0],
        )
