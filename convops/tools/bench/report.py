"""The results as a table, as JSON and as a chart."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from convops.tools.bench.cases import OURS, STOCK
from convops.tools.bench.measure import FORWARD, TRAINING
from convops.tools.bench.models import INDUCTOR, OVER_ONNX, WAYS

Results = dict[str, Any]  # "machine", "ceilings", and "cases": name -> mode -> record


def ceilings(found: dict[str, float]) -> str:
    copy, matmul = found["bytes_per_second"] / 1e9, found["flops"] / 1e9
    return f"ceilings: copy {copy:.0f} GB/s, matmul {matmul:.0f} GFLOP/s"


def heading(results: Results) -> str:
    machine = results["machine"]
    return (
        f"{machine['device']}, {machine['dtype']}, {machine['threads']} thread(s), torch {machine['torch']}, "
        f"allocator: {machine['allocator']}\n{ceilings(results['ceilings'])}"
    )


def _records(results: Results) -> list[tuple[str, str, dict[str, Any]]]:
    return [
        (name, mode, record) for name, modes in results["cases"].items() for mode, record in modes.items()
    ]


def _shown(value: float | None, form: str, unit: float = 1) -> str:
    return "-" if value is None else form.format(value / unit)


def aligned(rows: list[list[str]], words: int) -> list[str]:
    """The first columns hold words, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (enumerate(zip(row, widths, strict=True)) for row in rows)
    return ["  ".join(cell.ljust(n) if i < words else cell.rjust(n) for i, (cell, n) in row) for row in cells]


def _compiled_figures(ways: dict[str, Any]) -> list[str]:
    if INDUCTOR not in ways:
        return ["-"] * 5
    stock, ours = ways[INDUCTOR], ways["backend"]
    before, after = (way["seconds"] * way["share_of_convolutions"] for way in (stock, ours))
    return [
        f"{stock['seconds'] * 1e3:.1f}",
        f"{stock['share_of_convolutions']:.0%}",
        *(
            f"{saved / stock['seconds']:.0%}"
            for saved in (before - after, stock["seconds"] - ours["seconds"])
        ),
        f"{ours['compile_seconds'] / stock['compile_seconds']:.2f}x" if "compile_seconds" in ours else "-",
    ]


def _models(records: list[tuple[str, str, dict[str, Any]]]) -> list[str]:
    shown = [*WAYS, *[OVER_ONNX] * any(OVER_ONNX in record["ratios"] for *_, record in records)]
    ways = ["eager all" if way == OURS else way for way in shown]
    rows = [
        ["model", "pass", *ways, "Inductor ms", "in convolutions", "saved there", "saved in all", "compiling"]
    ]
    for name, mode, record in records:
        ratios = (_shown(record["ratios"].get(way), "{:.2f}x") for way in shown)
        rows.append(
            [
                name,
                "inference" if mode == FORWARD else "training",
                *ratios,
                *_compiled_figures(record["ways"]),
            ]
        )
    return [
        *aligned(rows, 2),
        "Stock's time over ours, both compiled or both eager. Shares are of Inductor's time.",
    ]


def table(results: Results) -> str:
    models = [row for row in _records(results) if "ratios" in row[2]]
    calls = [row for row in _records(results) if "ratios" not in row[2]]
    return "\n".join([*(_calls(calls) if calls else ()), *(_models(models) if models else ())])


def _nearer_share(record: dict[str, Any]) -> float | None:
    return max((record[key] for key in ("share_of_copy", "share_of_matmul") if key in record), default=None)


def _calls(records: list[tuple[str, str, dict[str, Any]]]) -> list[str]:
    peers = list(dict.fromkeys(peer for *_, record in records for peer in record.get("peers", ())))
    rows = [
        ["case", "pass", "kernels", "ms", *peers, "of nearer", "of copy", "of matmul", "peak MB", "stock's"]
    ]
    notes = []
    for name, mode, record in records:
        if "error" in record:
            notes.append(f"FAILED {name}, {mode}: {record['error']}")
            continue
        others = record["peers"]
        notes += [
            f"{peer} on {name}, {mode}: {got['error']}" for peer, got in others.items() if "error" in got
        ]
        rows.append(
            [
                name,
                "fwd" if mode == FORWARD else "fwd+bwd",
                ",".join(record["kernels"]) or "-",
                f"{record['seconds'] * 1e3:.3f}",
                *(_shown(others.get(peer, {}).get("speedup"), "{:.2f}x") for peer in peers),
                _shown(_nearer_share(record), "{:.0%}"),
                *(_shown(record.get(f"share_of_{ceiling}"), "{:.0%}") for ceiling in ("copy", "matmul")),
                *(_shown(of.get("peak_bytes"), "{:.1f}", 1e6) for of in (record, others.get(STOCK, {}))),
            ]
        )
    legend = [
        "A peer's column is its time over ours: above 1x, convops is faster.",
        "Shares are of the speeds of the two ceilings; the nearer is the one that bounds the case.",
    ]
    return [*aligned(rows, 3), *legend, *notes]


def write_json(results: Results, path: Path) -> None:
    write_text(json.dumps(results, indent=1) + "\n", path)


def write_text(text: str, path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        os.replace(partial, path)  # so a run that is stopped leaves a whole file
    finally:
        partial.unlink(missing_ok=True)


def _speedup(record: dict[str, Any]) -> float | None:
    """Of a compiled model, the back end's over Inductor; and else ours over stock eager."""
    eager: float | None = record.get("peers", {}).get(STOCK, {}).get("speedup")
    return record.get("ratios", {}).get("backend") or eager


def write_chart(results: Results, path: Path) -> bool:
    """The speed-up over stock for each case. Returns False where matplotlib is not installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return False
    names = list(results["cases"])
    figure = Figure(figsize=(8, 1.6 + 0.3 * len(names)), layout="constrained")
    axes = figure.add_subplot(xscale="log", yticks=range(len(names)), yticklabels=names)
    for mode, shift, colour in ((FORWARD, -0.2, "#2166ac"), (TRAINING, 0.2, "#e08214")):
        records = {row + shift: results["cases"][name].get(mode, {}) for row, name in enumerate(names)}
        found = {y: _speedup(record) for y, record in records.items()}
        ratios = {y: ratio for y, ratio in found.items() if ratio}
        shares = (_shown(_nearer_share(records[y]), " ({:.0%})").rstrip("-") for y in ratios)
        bars = axes.barh(
            list(ratios), [r - 1 for r in ratios.values()], 0.4, left=1, color=colour, label=mode
        )
        axes.bar_label(
            bars,
            [f"{ratio:.2f}{share}" for ratio, share in zip(ratios.values(), shares, strict=True)],
            padding=2,
            fontsize=7,
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.14)
    is_compiled = any("backend" in record.get("ratios", ()) for *_, record in _records(results))
    label = (
        "Inductor's time over the back end's"
        if is_compiled
        else "stock eager's time over ours (share of the nearer ceiling)"
    )
    axes.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}×" if is_compiled and x > 1 else "")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_title(heading(results), fontsize=8)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
    return True
