"""Time convolutions beside their peers, forward and forward plus backward, on the device present."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import importlib.util
import sys
import time
from pathlib import Path
from typing import Any

import torch

import convops
from convops.tools.bench import models, peers, report, suites, timing, workloads
from convops.tools.bench.cases import OURS, Case
from convops.tools.bench.measure import FORWARD, TRAINING, failure, measure, modes
from convops.tools.machine import devices

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m convops bench", description=__doc__)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    source(
        "--suite", nargs="+", choices=suites.SUITES, default=["workloads", "sequence"], help="built-in cases"
    )
    source("--file", type=Path, help="a JSON list of rows, like convops/tools/bench/workloads.json")
    source(
        "--shape",
        metavar="ROW",
        help='one row, as in \'{"x": [8, 64, 999], "weight": [64, 1, 5], "groups": 64}\'',
    )
    add("--only", nargs="+", metavar="NAME", help="the cases whose names match these patterns")
    add("--device", choices=devices(), default=devices()[0])
    add("--dtype", choices=_DTYPES, help="by default bfloat16 on CUDA, else float32")
    add("--threads", type=lambda text: int(positive(text)) or 1, help="torch's thread count")
    add("--kernel", help='force a family, "native" or "aten"')
    add(
        "--peers",
        nargs="*",
        choices=peers.BUILT,
        default=[peers.COMPILE],
        help="beside stock and installed libraries",
    )
    add("--minutes", type=positive, default=7.0, help="build no more of --peers after this long (default 7)")
    add(
        "--seconds",
        type=positive,
        default=0.2,
        help="of timing for each contender, case and pass (default 0.2)",
    )
    add(
        "--allocator", choices=("warm", "system"), default="warm", help="on the CPU, warm reuses freed memory"
    )
    add("--out", type=Path, default=Path("bench-results"), help="folder for results.json and results.png")
    return parser


def _chosen_cases(options: argparse.Namespace, device: torch.device) -> suites.Suite:
    if options.file:
        suite = suites.of_rows(workloads.load(options.file))
    elif options.shape:
        suite = suites.of_rows([workloads.from_option(options.shape)])
    elif "models" in options.suite and not all(
        map(importlib.util.find_spec, ("timm", "transformers", "diffusers"))
    ):
        raise ValueError(
            "the models suite needs timm, transformers and diffusers, which the models extra installs"
        )
    else:
        suite = {name: build for key in options.suite for name, build in suites.SUITES[key](device).items()}
    patterns = options.only or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(suite, pattern):
            raise ValueError(f"--only: no case matches {pattern!r}; the cases are {', '.join(suite)}")
    return {name: build for name, build in suite.items() if any(fnmatch.fnmatch(name, p) for p in patterns)}


def _modes(case: Case | models.Model) -> list[str]:
    return modes(case) if isinstance(case, Case) else [FORWARD, TRAINING]


class _Run:
    """Every case beside the ready-made peers first; then the slow-to-build ones while time lasts."""

    def __init__(self, options: argparse.Namespace, suite: suites.Suite) -> None:
        self.options, self.suite, self.deadline = options, suite, time.monotonic() + 60 * options.minutes
        self.device = torch.device(options.device)
        dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
        self.dtype = _DTYPES[dtype]
        warm = options.device == "cpu" and options.allocator == "warm" and timing.keep_freed_memory()
        machine = {
            "device": timing.device_name(self.device),
            "dtype": dtype,
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "convops": convops.__version__,
            "allocator": "freed memory is reused" if warm else "the system's",
        }
        self.ceilings = timing.ceilings(self.device, self.dtype, options.seconds)
        self.results: report.Results = {"machine": machine, "ceilings": self.ceilings, "cases": {}}

    def _step(self, number: int, name: str, what: str) -> None:
        report.write_json(self.results, self.options.out / "results.json")
        print(f"[{number}/{len(self.suite)}] {name}{what}", file=sys.stderr, flush=True)

    def _measure(self, case: Case, mode: str, names: list[str]) -> dict[str, Any]:
        return measure(case, mode, names, self.options.seconds, self.ceilings)

    def _is_in_time(self, peer: str, name: str) -> bool:
        if not (in_time := time.monotonic() < self.deadline):
            print(f"{peer} left out from {name} on; raise --minutes for the rest", file=sys.stderr)
        return in_time

    def _first_record(self, name: str, case: Case | models.Model, mode: str) -> dict[str, Any]:
        if isinstance(case, Case):
            return self._measure(case, mode, [peer for peer in case.contenders if peer != OURS])
        built = [peer for peer in self.options.peers if self._is_in_time(peer, name)]
        return models.measure(case, mode, built, self.options.seconds)

    def ready_made(self) -> None:
        for number, (name, build) in enumerate(self.suite.items(), 1):
            self._step(number, name, "")
            records, mode = self.results["cases"].setdefault(name, {}), FORWARD
            try:
                case = build(self.device, self.dtype)
                for mode in _modes(case):
                    records[mode] = self._first_record(name, case, mode)
            except (AssertionError, RuntimeError, peers.Unavailable) as error:  # wrong, refused, or too large
                records[mode] = failure(error)

    def built(self, peer: str) -> None:
        for number, (name, build) in enumerate(self.suite.items(), 1):
            records = self.results["cases"][name]
            if any("error" in record or "ratios" in record for record in records.values()):
                continue  # a whole model has been compiled already
            if not self._is_in_time(peer, name):
                return
            self._step(number, name, f" with {peer}")
            case = build(self.device, self.dtype)
            assert isinstance(case, Case)
            try:
                case.contenders[peer] = peers.BUILT[peer](case)
            except Exception as error:
                records[FORWARD]["peers"][peer] = failure(error)
                continue
            for mode in [FORWARD] if peer == peers.ONNX else _modes(case):
                records[mode]["peers"] |= self._measure(case, mode, [peer])["peers"]


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    with contextlib.ExitStack() as stack:
        try:
            suite = _chosen_cases(options, torch.device(options.device))
            if options.kernel:
                stack.enter_context(convops.use_kernel(options.kernel))
            options.out.mkdir(parents=True, exist_ok=True)
        except (ValueError, RuntimeError, OSError) as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
        if options.threads:
            torch.set_num_threads(options.threads)
        run, interrupted = _Run(options, suite), False
        try:
            run.ready_made()
            for peer in options.peers:
                run.built(peer)
        except KeyboardInterrupt:
            interrupted = True
    report.write_json(run.results, options.out / "results.json")
    print(report.heading(run.results), report.table(run.results), sep="\n")
    charted = report.write_chart(run.results, options.out / "results.png")
    print(
        f"Wrote {options.out / 'results.json'}",
        "and results.png" if charted else "(a chart needs matplotlib)",
    )
    failed = any("error" in record for case in run.results["cases"].values() for record in case.values())
    return 130 if interrupted else int(failed)
