"""The global memory that a walk sees: it tallies each access by tensor, and refuses one that strays."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convops.testing.cuda.memory import base_address, slot_of

SECTOR = 32  # bytes: the least that moves between a multiprocessor and the L2 cache
_PROGRAM_SHIFT = 44


class Region(NamedTuple):
    """What a pointer argument points to."""

    name: str
    size: int  # in bytes, gaps included
    contents: Any = None  # an index tensor's bytes. All else reads as zeros.


@dataclasses.dataclass
class Flow:
    """The loads, or the stores, of one tensor."""

    # Bytes by the width in bits of a thread's access. Lanes of a warp that name one address count once.
    requested: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    sectors: list[Any] = dataclasses.field(default_factory=list)  # each tagged with its program

    def compact(self) -> int:
        """Drop repeats, and return the bytes of the distinct sectors that each program touches."""
        self.sectors = [_distinct(np.sort(np.concatenate(self.sectors)))]
        return SECTOR * len(self.sectors[0])


def _distinct(ordered: Any) -> Any:
    return ordered[np.r_[True, ordered[1:] != ordered[:-1]]]


class Stray(Exception):
    """An address outside every tensor: the walk has miscomputed it."""


class Traffic:
    def __init__(self, regions: Sequence[Region | None]) -> None:
        self.regions = regions
        self.flows: dict[tuple[str, bool], Flow] = collections.defaultdict(Flow)  # by (tensor, is a store)

    def access(self, store: bool, address: Any, size: int, live: Any) -> list[Any]:
        words = [np.int64(0)] * -(-size // 4)
        ordered = np.sort(np.where(live, address, -1), axis=2)
        kept = ordered != -1
        kept[..., 1:] &= ordered[..., 1:] != ordered[..., :-1]
        addresses = ordered[kept]
        if not len(addresses):
            return words
        programs = np.arange(len(kept)).repeat(kept.sum((1, 2)))
        first, last = slot_of(int(addresses.min())), slot_of(int(addresses.max()))
        for slot in [first] if first == last else np.unique(slot_of(addresses)).tolist():
            region = self.regions[slot] if 0 <= slot < len(self.regions) else None
            own = slice(None) if first == last else slot_of(addresses) == slot
            offsets = addresses[own] - base_address(slot) if region else addresses
            if region is None or offsets.min() < 0 or offsets.max() + size > region.size:
                raise Stray(f"an access falls outside {region.name if region else 'every tensor'}")
            flow = self.flows[region.name, store]
            flow.requested[8 * size] += size * len(offsets)
            flow.sectors.append(_distinct(programs[own] << _PROGRAM_SHIFT | offsets // SECTOR))
            if len(flow.sectors) % 1024 == 0:
                flow.compact()
            if region.contents is not None and not store:
                at = np.where(live & (slot_of(address) == slot), address - base_address(slot), 0)
                found = region.contents.view("<u4").astype(np.int64)
                words = [found[at // 4 + word] for word in range(len(words))]
        return words
