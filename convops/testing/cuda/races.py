"""Which accesses of a launch have no order between them.

Each access leaves a stamp on its element: its program, the barriers that this had passed, and its lane.
A program's threads run apart between barriers, so only accesses by one lane are in order there. Programs are
in order only if an atomic of one released, and an atomic of the other then acquired, the same address.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from convops.testing.cuda.operations import Array

_PROGRAM, _EPOCH = 40, 20  # where they start in a stamp. A tile has at most 2**20 lanes.
_FIELD = 2**_EPOCH - 1
_SEVERAL = -1  # the stamp of several programs. That of several lanes has all of a lane's bits set.

READ, WRITE, ATOMIC = "reads", "writes", "updates atomically"


def program_of(stamp: int) -> int:
    return (int(stamp) >> _PROGRAM) - 1


class Order:
    """The last stamp of each kind of access on each element, and what the running program waited for."""

    def __init__(self, programs: int) -> None:
        self._programs = programs
        self._stamps: dict[tuple[object, str], Array] = {}
        self._released: dict[int, Array] = {}  # by address, what a program that acquires it comes after
        self.start()

    def start(self) -> None:
        """Other programs run from here on."""
        self._epoch = 0
        self._after: Array | None = None  # by program, how many of its epochs lie before the running one

    def barrier(self) -> None:
        self._epoch = (self._epoch + 1) & _FIELD

    def synchronize(self, program: int, addresses: Array, acquire: bool, release: bool) -> None:
        """For a program that runs alone."""
        self.barrier()
        known = np.zeros(self._programs, np.int32) if self._after is None else self._after.copy()
        known[program] = self._epoch
        for address in set(addresses.tolist()):
            earlier = self._released.get(address)
            both = known if earlier is None else np.maximum(known, earlier)
            if acquire and earlier is not None:
                self._after = known = both
            if release:
                self._released[address] = both

    def stamps(self, programs: Array, lanes: Array) -> Array:
        """A program counts from 1 here, so that the untouched pages of an array of zeros mean nobody."""
        return ((programs + 1) << _PROGRAM | self._epoch << _EPOCH) | lanes

    def _unordered(self, earlier: Array, stamps: Array) -> tuple[Array, Array] | None:
        """Where an earlier access was another program's, and where another lane's. None if there was none."""
        if not earlier.any():
            return None
        difference = (earlier ^ stamps).view(np.uint64)
        programs = (earlier != 0) & (difference >= 2**_PROGRAM)
        if self._after is not None:
            waited_for = self._after[np.maximum((earlier >> _PROGRAM) - 1, 0)]
            programs &= (earlier != _SEVERAL) & (earlier >> _EPOCH & _FIELD >= waited_for)
        return programs, (difference != 0) & (difference <= _FIELD)

    def clashes(self, memory: object, verb: str, index: Array, stamps: Array) -> tuple[Array, Array] | None:
        """Where accesses come in no order with the earlier ones of this kind."""
        table = self._stamps.get((memory, verb))
        return None if table is None else self._unordered(table[index], stamps)

    def note(self, memory: object, size: int, verb: str, index: Array, stamps: Array) -> list[Any]:
        """Stamp these elements. Returns where another program did the same before, and where one does now."""
        if (table := self._stamps.get((memory, verb))) is None:
            table = self._stamps[memory, verb] = np.zeros(size, np.int64)
        before = self._unordered(table[index], stamps)
        table[index] = stamps
        after = table[index]
        now = None if (after == stamps).all() else self._unordered(after, stamps)
        for programs, lanes in filter(None, (before, now)):
            table[index[lanes]] |= _FIELD
            table[index[programs]] = _SEVERAL
        return [found[0] if found else np.False_ for found in (before, now)]
