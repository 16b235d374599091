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
        "fft_gated_1024": partial(cases.fft, (4 if device.type == "cpu" else 64, 768, 1024)),
    }


def _families(device: torch.device) -> Suite:
    """One case for each kind of depthwise problem, at sizes for a CPU."""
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
    return of_rows(both)


def _dense(device: torch.device) -> Suite:
    """Each kind of dense layer, from few channels on large inputs to many on small ones."""
    up = {"stride": 2, "transposed": True}
    layers: list[tuple[str, list[int], int, dict[str, Any]]] = [
        *(("3x3", [4, 32 << n, 112 >> n, 112 >> n], 3, {}) for n in range(5)),
        ("3x3", [1, 128, 96, 96], 3, {}),
        ("3x3", [1, 512, 32, 32], 3, {}),
        *(("3x3x3", [1, 32 << n, *[size] * 3], 3, {}) for n, size in enumerate((32, 20, 12))),
        *((f"1d_k{k}", [1, c, 2**19 // c], k, {}) for k in (3, 7, 11) for c in (32, 128)),
        ("1d_k5", [4, 256, 500], 5, {}),
        ("1d_k7_d3", [1, 64, 8192], 7, {"dilation": 3}),
        ("5x5", [4, 64, 32, 32], 5, {}),
        ("7x7", [2, 64, 32, 32], 7, {}),
        ("3x3_d2", [2, 128, 33, 33], 3, {"dilation": 2}),
        ("3x3_s2", [4, 128, 56, 56], 3, {"stride": 2}),
        ("3x3_g4", [8, 128, 28, 28], 3, {"groups": 4}),
        ("4x4_up", [4, 128, 28, 28], 4, up),
    ]

    def row(
        name: str, x: list[int], k: int, layout: str, stride: int = 1, dilation: int = 1, **fields: Any
    ) -> Workload:
        rank, channels = len(x) - 2, x[1]
        fields |= {"name": f"dense_{name}_{channels}x{x[-1]}_{layout}", "x": x, "bias": True}
        fields |= {
            "weight": [channels, channels // fields.get("groups", 1), *[k] * rank],
            "layout": f"channels_{layout}",
        }
        fields |= {"stride": [stride] * rank, "dilation": [dilation] * rank}
        return workloads.from_row(fields | {"padding": [[dilation * (k - 1) // 2] * 2] * rank})

    return of_rows(
        row(name, x, k, layout, **fields) for name, x, k, fields in layers for layout in ("first", "last")
    )


def _long(device: torch.device) -> Suite:
    """Filters as long as their input, on the same number of elements; then short ones, for the crossover."""
    scale = 1 if device.type == "cpu" else 16
    shapes = [
        (16, 512, 256),
        (4, 512, 1024),
        (2, 256, 4096),
        (1, 160, 12000),
        (2, 32, 32768),
        (1, 16, 131072),
    ]
    suite: Suite = {
        f"long_{length}_{layout}": partial(
            cases.fft, (batch * scale, channels, length), channels_last=layout == "last"
        )
        for batch, channels, length in shapes
        for layout in ("first", "last")
    }
    return suite | {
        f"taps_{taps}": partial(cases.fft, (2 * scale, 256, 4096), taps=taps)
        for taps in (4, 8, 16, 32, 64, 256)
    }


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
    "dense": _dense,
    "long": _long,
    "streams": streams.suite,
    "models": _models,
}
