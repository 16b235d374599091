"""The card that stands for each target, with the figures of its data sheet."""

from __future__ import annotations

from typing import NamedTuple

_REACHABLE = 0.9  # the share of its nominal bandwidth that a card gives a plain copy


class Card(NamedTuple):
    name: str
    multiprocessors: int
    gigahertz: float  # boost
    terabytes_per_second: float
    lanes_per_clock: int = 128  # the instructions that one multiprocessor can issue, counted by thread

    @property
    def instructions_per_byte(self) -> float:
        """What the card can issue while its memory moves a byte. Past it, no kernel is bound by memory."""
        issued = self.multiprocessors * self.lanes_per_clock * self.gigahertz * 1e9
        return issued / (_REACHABLE * self.terabytes_per_second * 1e12)


CARDS = {
    "sm_80": Card("A100 SXM 80 GB", 108, 1.41, 2.039),
    "sm_86": Card("A10", 72, 1.695, 0.6),
    "sm_89": Card("RTX 4090", 128, 2.52, 1.008),
    "sm_90": Card("H100 SXM", 132, 1.98, 3.35),
    "sm_100": Card("B200", 148, 1.965, 8.0),
    "sm_120": Card("RTX 5090", 170, 2.41, 1.792),
    "gfx90a": Card("MI210", 104, 1.7, 1.638, 64),
    "gfx942": Card("MI300X", 304, 2.1, 5.3, 64),
}
