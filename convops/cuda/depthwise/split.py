"""Dealing a weight gradient out to programs, so that they fill the card and leave few partial sums."""

from __future__ import annotations

import math
from typing import NamedTuple

from triton import cdiv

from convops.core import layout
from convops.core.problem import WeightGrad
from convops.cuda.depthwise.tiling import Tiling, spatial
from convops.cuda.limits import MULTIPROCESSORS

LANES = 256
_SECTOR_BYTES = 32
_WAVE = 2 * MULTIPROCESSORS
_PARTIAL_TRAFFIC = 0.045  # the most that writing and reading the partial sums may add


class Split(NamedTuple):
    """How the work is dealt out. A program is one of `teams` in one of `parts` of the tiles."""

    group: int  # owners in a row that differ only in their channels
    team: int
    teams: int
    parts: int
    steps: int

    @property
    def copies(self) -> int:
        return LANES // self.team


def split(problem: WeightGrad, tiling: Tiling) -> Split:
    style, (batch, channels, *sizes) = tiling.style, problem.grad_output.shape
    itemsize, vectors = problem.input.dtype.itemsize, channels // style.channels
    tiles = batch * math.prod(tiling.tiles(spatial(tuple(sizes))))
    chunks = math.prod(axis.trips for axis in tiling.axes)
    channels_last = layout.is_channels_last(problem.input)
    traffic = (problem.input.numel + problem.grad_output.numel) * itemsize
    most_parts = max(1, int(_PARTIAL_TRAFFIC * traffic / (2 * 4 * problem.grad_weight.numel)))

    def splits(group: int) -> list[Split]:
        team = min(group * chunks, LANES)
        teams = cdiv(cdiv(vectors, group) * group * chunks, team)
        rounds = cdiv(tiles, LANES // team)
        # The fewest parts that fill so many waves, and the most that do not overflow them.
        wanted = {n for waves in (1, 2, 3, 4) for n in (waves * _WAVE // teams, cdiv(waves * _WAVE, teams))}
        steps = {cdiv(rounds, max(1, min(parts, most_parts))) for parts in wanted}
        return [Split(group, team, teams, cdiv(rounds, n), n) for n in sorted(steps)]

    def cost(split: Split) -> tuple[float, int]:
        programs = split.teams * split.parts
        # Starting and folding take about as long as two steps. A sector that is read in part costs as
        # much as a whole one, but serves all the chunks.
        time = cdiv(programs, _WAVE) * (split.steps + 2) * (2 if programs < _WAVE else 1)
        if channels_last and split.group < vectors:
            used = split.group * style.channels * itemsize
            time *= 1 + (_SECTOR_BYTES - math.gcd(used, _SECTOR_BYTES)) / used / chunks
        return time, -split.group

    groups = range(1, min(vectors, max(1, LANES // chunks)) + 1)
    if not channels_last:  # more channels only where one has too few tiles to keep a program busy
        groups = groups[: max(1, 8 * LANES // (tiles * chunks))]
    return min((split for group in groups for split in splits(group)), key=cost)
