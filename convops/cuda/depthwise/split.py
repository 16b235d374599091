"""Dealing a weight gradient out to programs, so that they fill the card and leave few partial sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from triton import cdiv

from convops.core import layout
from convops.core.problem import Backward, WeightGrad
from convops.cuda.depthwise.sweep import Sweep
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


class _Work(NamedTuple):
    channels: int  # of a lane
    chunks: int
    lines: int  # of tiles; a lane stays in one
    length: int  # of a line
    warm_up: int
    wave: int  # programs


def split(problem: WeightGrad, tiling: Tiling) -> Split:
    batch, _, *sizes = problem.grad_output.shape
    tiles = batch * math.prod(tiling.tiles(spatial(tuple(sizes))))
    work = _Work(tiling.style.channels, math.prod(axis.trips for axis in tiling.axes), 1, tiles, 0, _WAVE)
    return _split(problem, work, lambda programs: cdiv(programs, _WAVE) * (2 if programs < _WAVE else 1))


def split_sweep(problem: Backward, sweep: Sweep) -> Split:
    """A program takes a whole multiprocessor. On a card of another size, half a wave is lost on average."""
    length = problem.input.shape[0] * sweep.bands
    work = _Work(sweep.style.channels, 1, sweep.lines, length, sweep.form.warm_up, MULTIPROCESSORS)
    return _split(problem, work, lambda programs: cdiv(programs, MULTIPROCESSORS) + 0.5)


def _split(problem: WeightGrad | Backward, work: _Work, waves: Callable[[int], float]) -> Split:
    """`waves` is how long so many programs take, in the time of one."""
    channels, chunks, lines, length, warm_up, wave = work
    itemsize, vectors = problem.input.dtype.itemsize, problem.grad_output.shape[1] // channels
    channels_last = layout.is_channels_last(problem.input)
    traffic = (problem.input.numel + problem.grad_output.numel) * itemsize
    most_parts = max(1, int(_PARTIAL_TRAFFIC * traffic / (2 * 4 * problem.xwy[1].numel)))

    def splits(group: int) -> list[Split]:
        team = min(group * chunks, LANES)
        teams = cdiv(cdiv(vectors, group) * group * chunks, team)
        copies = LANES // team
        # The fewest parts that fill so many waves, and the most that do not overflow them.
        wanted = {parts for n in (1, 2, 3, 4) for parts in (n * wave // teams, cdiv(n * wave, teams))}
        steps = {cdiv(length, max(1, max(1, min(parts, most_parts)) * copies // lines)) for parts in wanted}
        return [Split(group, team, teams, cdiv(cdiv(length, n) * lines, copies), n) for n in sorted(steps)]

    def cost(split: Split) -> tuple[float, int]:
        # Starting and folding take about as long as two steps. A sector that is read in part costs as
        # much as a whole one, but serves all the chunks.
        time = waves(split.teams * split.parts) * (split.steps + warm_up + 2)
        if channels_last and split.group < vectors:
            used = split.group * channels * itemsize
            time *= 1 + (_SECTOR_BYTES - math.gcd(used, _SECTOR_BYTES)) / used / chunks
        return time, -split.group

    groups = range(1, min(vectors, max(1, LANES // chunks)) + 1)
    if not channels_last:  # more channels only where one has too few tiles to keep a program busy
        groups = groups[: max(1, 8 * (1 + warm_up) * LANES // (length * lines * chunks))]
    return min((split for group in groups for split in splits(group)), key=cost)
