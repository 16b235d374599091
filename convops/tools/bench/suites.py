"""The named lists of cases. Nothing is allocated until a case is built."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from convops.tools.bench import cases, mixers, models, streams, workloads
from convops.tools.bench.cases import Case
from convops.tools.bench.networks import NETWORKS
from convops.tools.bench.workloads import Workload

Suite = dict[str, Callable[[torch.device, torch.dtype], Case | models.Model]]

# What a CPU gets through in well under a second.
_CPU_ELEMENTS, _CPU_FLOPS = 2**23, 10**10


def _fitted(row: Workload, device: torch.device) -> Workload:
    if device.type != "cpu":
        return row
    share = min(1.0, _CPU_ELEMENTS / math.prod(row.x), _CPU_FLOPS / max(cases.flops(row), 1))
    return dataclasses.replace(row, x=(max(1, int(row.x[0] * share)), *row.x[1:]))


def of_rows(rows: Iterable[Workload], fitted_to: torch.device | None = None) -> Suite:
    return {
        row.name: partial(cases.convolution, _fitted(row, fitted_to) if fitted_to else row) for row in rows
    }


def _depthwise(name: str, x: list[int], k: int, layout: str = "first", **fields: Any) -> Workload:
    rank = len(x) - 2
    row = {"name": name, "x": x, "weight": [x[1], 1, *[k] * rank], "groups": x[1], "bias": True}
    return workloads.from_row(
        {**row, "padding": [[k // 2] * 2] * rank, "layout": f"channels_{layout}", **fields}
    )


def _causal(name: str, x: list[int], layout: str) -> Workload:
    return _depthwise(name, x, 4, layout, padding=[[3, 0]], activation="silu")


def _sequence(device: torch.device) -> Suite:
    rows = [_causal(f"causal_silu_{layout}", [8, 2048, 2048], layout) for layout in ("first", "last")]
    tokens = 4096 if device.type == "cpu" else 16384
    return {
        **{row.name: partial(cases.convolution, _fitted(row, device), causal_op=True) for row in rows},
        "causal_packed": partial(cases.packed, _causal("packed", [1, 2048, tokens], "last"), sequences=16),
        **{f"decode_b{batch}": partial(cases.decode, batch, 4096) for batch in (1, 32)},
        "lfm2_gated": partial(mixers.gated, 1 if device.type == "cpu" else 8, 4096),
        "lfm2_prefill": partial(mixers.prefill, 64, 8192),
        "lfm2_drafts": partial(mixers.drafts, 32, 4),
        "fft_gated": partial(cases.fft, (1 if device.type == "cpu" else 16, 768, 4096)),
    }


def _families(device: torch.device) -> Suite:
    """One case for each kind of problem, at sizes for a CPU."""
    dense = {"x": [8, 128, 28, 28], "padding": [[1, 1]] * 2, "bias": True, "layout": "channels_last"}
    both = [
        _depthwise(f"{name}_{layout}", x, k, layout, **fields)
        for name, x, k, fields in [
            ("1d_k3", [4, 512, 2048], 3, {}),
            ("1d_k5", [4, 512, 2048], 5, {}),
            ("1d_k31", [8, 1024, 499], 31, {}),
            ("3x3", [16, 72, 56, 56], 3, {}),
            ("3x3_s2_same", [4, 96, 112, 112], 3, {"stride": [2, 2], "padding": [[0, 1], [0, 1]]}),
            ("7x7", [8, 96, 56, 56], 7, {}),
            ("31x31", [1, 128, 56, 56], 31, {}),
            ("3x3x3", [1, 96, 8, 56, 56], 3, {}),
        ]
        for layout in ("first", "last")
    ]
    others: list[dict[str, Any]] = [
        {"name": "dense", "weight": [128, 128, 3, 3]},
        {"name": "grouped", "weight": [128, 32, 3, 3], "groups": 4},
        {"name": "transposed", "weight": [128, 64, 4, 4], "stride": [2, 2], "transposed": True},
    ]
    return of_rows([*both, *(workloads.from_row(dense | row) for row in others)])


def _models(device: torch.device) -> Suite:
    return {
        name + "_first" * (layout != network.layouts[0]): partial(models.build, network, layout == "last")
        for name, network in NETWORKS.items()
        for layout in network.layouts
    }


SUITES: dict[str, Callable[[torch.device], Suite]] = {
    "workloads": lambda device: of_rows(workloads.load(), device),
    "sequence": _sequence,
    "families": _families,
    "streams": streams.suite,
    "models": _models,
}
