"""Long filters by an FFT of our own, with the gates and the product of spectra in one pass over each row."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from convops.core import layout
from convops.core.family import FFTS, Family, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Fft, FftBackward
from convops.cpu import launch, records
from convops.cpu.long import twiddles

_PANEL = 16  # channels: a cache line of float32
_RUN = 4096  # elements that are read in a row, for the processor to prefetch
_PANELS_IN_A_PART = 8  # at least, since each part transforms its filters anew and has sums of its own
_LONGEST_PLAIN_SUM = 256


class Plan(NamedTuple):
    threads: records.Threads
    batch: int
    filters: int
    sharing: int  # the channels of one filter
    length: int
    taps: int
    circular: bool
    vectors: int  # in half a window
    lead: int  # in vectors
    panel: int
    filter_block: int
    parts: int
    compensates: bool
    grad_output: records.Layout
    input: records.Layout
    weight: records.Layout
    pre_gate: records.Layout
    post_gate: records.Layout
    skip: records.Layout
    result: records.Layout
    grad_weight: records.Layout
    grad_pre_gate: records.Layout
    grad_post_gate: records.Layout


def _half_window(row: int, lead: int, lanes: int) -> tuple[int, int]:
    """The cheapest, in vectors, and the blocks of a row. It ignores other rows, so a row's bits do too."""
    sizes = (odd * lanes << n for odd in (1, 3) for n in range((row + lead).bit_length()))
    blocks = {size: ceil_div(row, 2 * size - lead) for size in sizes if 2 * size > lead}
    # Each block is transformed twice and the filter once; copies and calls cost as much as a few levels.
    return min(blocks.items(), key=lambda pair: (2 * pair[1] + 1) * (pair[0] * (math.log2(pair[0]) + 8) + 64))


def _record(p: Fft | FftBackward) -> Plan:
    (batch, channels, length), filters, lanes = p.input.shape, p.weight.shape[0], launch.lanes()
    lead, sharing = ceil_div(p.taps - 1, lanes), channels // filters
    vectors, blocks = _half_window(ceil_div(length, lanes), lead, lanes)
    specs = dict(zip(p.OPERANDS + p.RESULTS, p.operands + p.results, strict=True))
    specs |= {name: launch.as_sample(specs.get(name)) for name in ("weight", "skip", "grad_weight")}
    specs["result"] = p.results[0]
    is_turned = any(spec and layout.is_channels_last(spec) for spec in specs.values())
    widest = _PANEL if channels >= 8 * _PANEL else lanes  # few channels are spread over more threads
    panel = widest if is_turned else min(ceil_div(_RUN, length), widest)
    filter_block = min(panel // math.gcd(panel, sharing), filters)
    panels = batch * ceil_div(filter_block * sharing, panel)
    work = batch * channels * blocks * vectors * lanes * 64
    parts = launch.parts(panels // _PANELS_IN_A_PART, ceil_div(filters, filter_block), work)
    if parts > 1:
        specs["grad_weight"] = layout.dense((parts, filters, p.taps), torch.float32)
    return Plan(
        threads=launch.threads(work * filter_block // filters // parts),
        batch=batch,
        filters=filters,
        sharing=sharing,
        length=length,
        taps=p.taps,
        circular=p.circular,
        vectors=vectors,
        lead=lead,
        panel=panel,
        filter_block=filter_block,
        parts=parts,
        compensates=batch * sharing * blocks > _LONGEST_PLAIN_SUM * parts,
        **{name: records.Layout.of(specs.get(name)) for name in Plan._fields[-10:]},
    )


def _plan(p: Fft | FftBackward) -> Launch:
    plan, lanes = _record(p), launch.lanes()
    run = launch.bind("long/long.cpp", "run", plan, 13)

    def forward(*tensors: Any) -> None:
        run(*twiddles.tables(plan.vectors, lanes), None, *tensors, None, None, None, None)

    def floats(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device="cpu")

    def backward(*tensors: Any) -> None:
        *others, grad_weight, grad_pre_gate, grad_post_gate, grad_skip = tensors
        in_parts = grad_weight is not None and plan.parts > 1
        of_parts = floats(plan.parts, plan.filters, plan.taps) if in_parts else grad_weight
        of_rows = None if grad_skip is None else floats(*p.input.shape[:2])
        run(*twiddles.tables(plan.vectors, lanes), *others, of_parts, grad_pre_gate, grad_post_gate, of_rows)
        if in_parts:
            grad_weight[:, : plan.taps] = of_parts.sum(0)
        if grad_weight is not None and plan.taps < p.weight.shape[1]:
            grad_weight[:, plan.taps :] = 0
        if of_rows is not None:
            grad_skip.copy_(of_rows.sum(0))

    return forward if isinstance(p, Fft) else backward


FAMILY = Family("long", FFTS, _plan, launch.unsupported)
