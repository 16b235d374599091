"""`python -m convops inspect`."""

from __future__ import annotations

import argparse
import fnmatch
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from convops import diagnostics
from convops.core.schemas import PRIMITIVES
from convops.tools import machine
from convops.tools.bench import workloads
from convops.tools.bench.report import write_json
from convops.tools.bench.workloads import Workload, WorkloadError
from convops.tools.inspection.calls import MIXERS, Mixer

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CHIEF_TARGETS = ("sm_80", "sm_90", "sm_100", "sm_120", "gfx942")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m convops inspect",
        description="Compile the Triton kernels for a GPU that need not be present, and count what they do.",
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="names of rows, with * as a wildcard (default: all)")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--workloads", metavar="FILE", help="a JSON file of rows, in place of the built-in ones")
    source("--shape", metavar="JSON", help="""one row, such as '{"x": [8, 64, 99], "weight": [64, 64, 3]}'""")
    add("--target", action="append", help=f"{', '.join(_CHIEF_TARGETS)} or all; repeatable (default: sm_90)")
    add("--dtype", choices=_DTYPES, default="bf16")
    add("--kernel", metavar="FAMILY", help="force a family; 'native' shows our kernels for dense rows too")
    add("--op", action="append", choices=PRIMITIVES, metavar="OP", help="only this primitive; repeatable")
    add("--peers", action="store_true", help="add Inductor's templates and, if installed, fla-core's kernels")
    add("--details", action="store_true", help="add instructions by opcode, and bytes by tensor and width")
    add("--json", metavar="FILE", type=Path, help="also write every figure to this file")
    return parser


def _rows(options: argparse.Namespace) -> list[Workload | Mixer]:
    rows: list[Workload | Mixer]
    if options.shape is None:
        rows = [*workloads.load(options.workloads), *(MIXERS if options.workloads is None else ())]
    else:
        rows = [workloads.from_option(options.shape)]
    names = [row.name for row in rows]
    for pattern in options.rows:
        if not fnmatch.filter(names, pattern):
            raise WorkloadError(f"no row is named {pattern!r}; the rows are {', '.join(names)}")
    return [row for row in rows if any(fnmatch.fnmatch(row.name, p) for p in options.rows or ["*"])]


def _records(row: Workload | Mixer, target: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from convops.tools.inspection import peers, reports, table

    for report in reports.inspect_workload(row, target, _DTYPES[options.dtype], options.kernel):
        if options.op is None or report.op in options.op:
            yield table.record(report)
            if options.peers:
                yield from map(table.record, peers.peers_of(report))


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if not machine.has_triton():
        parser.error("Triton is not installed, and the kernels cannot be compiled without it")
    import triton

    from convops.tools.inspection import cards, table

    results: list[dict[str, Any]] = []
    document = {"triton": triton.__version__, "dtype": options.dtype, "results": results}
    try:
        named = [_CHIEF_TARGETS if name == "all" else [name] for name in options.target or ["sm_90"]]
        targets = list(dict.fromkeys(name for names in named for name in names))
        if unknown := [name for name in targets if name not in cards.CARDS]:
            raise ValueError(f"target is {unknown[0]!r}, but must be one of {', '.join(cards.CARDS)}")
        rows = _rows(options)
        with diagnostics.use_kernel(options.kernel or "native"):  # refuses an unknown name
            pass
        if options.json:
            write_json(document, options.json)
    except OSError as error:
        parser.error(f"{options.json}: cannot be written: {error.strerror}")
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    print(table.LEGEND)
    status = 0
    for row in rows:
        for target in targets:
            print(
                table.header(f"{row.name}, {options.dtype}, {target} ({cards.CARDS[target].name})"),
                flush=True,
            )
            result: dict[str, Any] = {"row": row.name, "target": target, "primitives": []}
            try:
                for record in _records(row, target, options):
                    result["primitives"].append(record)
                    print(*table.lines(record, options.details), sep="\n", flush=True)
            except (RuntimeError, AssertionError, triton.TritonError) as error:
                result["error"], status = str(error), 1
                print(f"{row.name}: {error}", file=sys.stderr, flush=True)
            results.append(result)
            if options.json:
                write_json(document, options.json)
    return status
