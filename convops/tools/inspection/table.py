"""Reports as plain data, which is what the JSON holds, and that data as a table."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

from convops.tools.inspection.launches import Bytes, LaunchReport
from convops.tools.inspection.reports import Report
from convops.tools.inspection.walk import Lost

Record = dict[str, Any]


def _flows(flows: dict[str, Bytes]) -> Record:
    return {
        name: {
            "requested_by_bits": {str(bits): round(size) for bits, size in flow.by_width.items()},
            "distinct": round(flow.distinct),
        }
        for name, flow in flows.items()
    }


def _plain(value: Any) -> Any:
    value = getattr(value, "value", value)  # out of a tl.constexpr
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, (int, float, type(None))) else str(value)


def _launch_record(launch: LaunchReport, outputs: int, walked: bool) -> Record:
    record = {
        "kernel": launch.name,
        "tile": _plain(launch.tile),
        "warps": launch.code.warps,
        "stages": launch.kernel.metadata.num_stages,
        "grid": launch.grid,
        "registers": launch.code.registers,
        "spilled_bytes": launch.code.spilled,
        "shared_bytes": launch.code.shared,
        "occupancy": launch.occupancy,
        "programs_per_multiprocessor": launch.programs_per_multiprocessor,
        "waves": launch.waves,
    }
    if walked:
        counts = launch.counts
        record |= {
            "programs_walked": counts.programs_walked,
            "instructions_per_output": sum(counts.instructions.values()) / outputs,
            "bytes_in_flight": launch.bytes_in_flight,
            "loads": _flows(counts.loads),
            "stores": _flows(counts.stores),
        }
    return record


def record(report: Report) -> Record:
    """A figure that cannot be had is absent, and `note` says why."""
    result: Record = {"op": report.op, "family": report.family, "budget": report.budget}
    result |= {"outputs": report.outputs, "minimum_bytes": report.minimum_bytes}
    if not report.launches:
        return result | {"note": "no Triton kernel runs; --kernel native shows ours", "launches": []}
    try:
        result |= {
            "instructions_per_output": report.instructions_per_output,
            "instruction_mix": report.instruction_mix,
            "requested_over_minimum": report.requested(),
            "distinct_over_minimum": report.distinct(),
            "scratch_over_minimum": report.distinct("scratch"),
            "tile_use": report.tile_use,
        }
    except Lost as error:
        result["note"] = str(error)
    launches = [_launch_record(launch, report.outputs, "note" not in result) for launch in report.launches]
    return result | {"extra_memory": report.extra_memory, "launches": launches}


def _widths(flows: Record) -> str:
    """The width that moves the most bytes, with its share unless that is nearly all."""
    totals: dict[str, int] = {}
    for flow in flows.values():
        for bits, size in flow["requested_by_bits"].items():
            totals[bits] = totals.get(bits, 0) + size
    if not totals:
        return ""
    bits = max(totals, key=totals.__getitem__)
    share = totals[bits] / sum(totals.values())
    return bits if share >= 0.95 else f"{bits}:{share:.0%}"


_COLUMNS: tuple[tuple[str, str, Any], ...] = (
    ("instr/out", "instructions_per_output", "{:.1f}".format),
    ("budget", "budget", "{:.0f}".format),
    ("requested", "requested_over_minimum", "{:.2f}x".format),
    ("distinct", "distinct_over_minimum", "{:.2f}x".format),
    ("regs", "registers", str),
    ("spill", "spilled_bytes", str),
    ("shared", "shared_bytes", lambda size: f"{size / 1024:.0f}K"),
    ("occup", "occupancy", "{:.0%}".format),
    (" waves", "waves", "{:.1f}".format),
    ("in flight", "bytes_in_flight", lambda size: f"{size / 1024:.0f}K"),
    ("  loads", "loads", _widths),
    (" stores", "stores", _widths),
)
_NAME_WIDTH, _DETAIL_WIDTH = 34, 126

LEGEND = """\
Static counts from the machine code, not timings. Under each primitive are its launches.
  instr/out  instructions per element of the output or grad_output; under the budget, memory is the limit
  requested  bytes that warps ask for, over the minimum; distinct counts a sector once for each program
  in flight  bytes of loads outstanding on a multiprocessor
  loads      like stores, the width in bits that moves the most bytes, and its share"""


def _line(name: str, figures: Record) -> str:
    cells = [
        (show(figures[key]) if key in figures else "").rjust(len(title)) for title, key, show in _COLUMNS
    ]
    return " ".join([name[:_NAME_WIDTH].ljust(_NAME_WIDTH), *cells]).rstrip()


def _detail(text: str) -> str:
    return textwrap.fill(text, _DETAIL_WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)


def _settings(tile: Record) -> Iterator[str]:
    """A tile's settings, the outermost first. The JSON also has lists of structures, and what is off."""
    for name, value in tile.items():
        if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            yield f"{name}={'x'.join(map(str, value))}"
        elif value and not isinstance(value, (list, dict)):
            yield f"{name}={value}"
    for name, value in tile.items():
        if isinstance(value, dict) and (inner := " ".join(_settings(value))):
            yield f"{name}({inner})"


def header(title: str) -> str:
    return f"\n{title}\n" + " ".join([" " * _NAME_WIDTH, *(column[0] for column in _COLUMNS)])


def lines(primitive: Record, details: bool) -> Iterator[str]:
    yield _line(f"{primitive['op']}: {primitive['family']}", primitive)
    notes = [primitive["note"]] if "note" in primitive else []
    if primitive.get("extra_memory"):
        notes.append(f"workspace is {primitive['extra_memory']:.1%} of the output")
    if primitive.get("scratch_over_minimum"):
        notes.append(f"its traffic adds {primitive['scratch_over_minimum']:.1%}")
    if primitive.get("tile_use"):
        notes.append(f"{primitive['tile_use']:.0%} of the tensor cores' work is needed")
    if details and "instruction_mix" in primitive:
        notes.append(
            " ".join(f"{name}={n:.2f}" for name, n in primitive["instruction_mix"].items() if n > 0.05)
        )
    if notes:
        yield _detail("; ".join(notes))
    for launch in primitive["launches"]:
        yield _line(f"  {launch['kernel']}", launch)
        shape = {key: launch[key] for key in ("grid", "warps", "stages")}
        tile = " ".join(_settings(shape | launch["tile"]))
        yield _detail(textwrap.shorten(tile, 2 * _DETAIL_WIDTH - 30, placeholder=" ..."))
        for verb in ("loads", "stores") if details and "loads" in launch else ():
            for name, flow in launch[verb].items():
                sizes = [f"{size:,} B by {bits} bits" for bits, size in flow["requested_by_bits"].items()]
                yield _detail(f"{verb} {name}: {', '.join(sizes)}; {flow['distinct']:,} B distinct")
