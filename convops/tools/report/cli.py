"""Test and time the best device present, the most telling first, and write down all that happens."""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from convops.testing.target import Target
from convops.tools import machine, workers
from convops.tools.bench.cli import positive
from convops.tools.bench.report import write_json, write_text
from convops.tools.report import hardware, summary, timings, values
from convops.tools.report.rig import GIB, Rig, survey
from convops.tools.workers import FAILED, NOT_REACHED, PASSED, Job, Outcome

_MOST_WORKERS, _MINUTES = 16, 7.5  # what the stages are sized for; fewer workers get longer
_WORKER_GIBIBYTES = 3  # of the host's memory
# The share of the time after which no job of a stage starts, so that a slow one leaves some for the rest.
_CHECK, _RANDOM, _HARDWARE, _REHEARSAL, _LAST_REHEARSAL, _CASES = 0.35, 0.5, 0.6, 0.7, 0.8, 0.92


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m convops report", description=__doc__)
    add, where = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    where("--device", choices=machine.devices(), default=machine.devices()[0])
    where("--emulate", choices=("cuda", "mps"), help="take its path on the CPU; implies --quick")
    add("--quick", action="store_true", help="a few small jobs of each stage, to try the command")
    add(
        "--jobs",
        type=lambda text: int(positive(text)) or 1,
        help="processes; by default one a core, up to 16",
    )
    add("--minutes", type=positive, help="stop after this long (default 7.5, and up to 30 with fewer jobs)")
    add("--out", type=Path, default=Path("convops-report"), help="folder for report.json and summary.txt")
    return parser


class _Report:
    """Both files are rewritten after every job, so whatever ends the run, they hold all that it found."""

    def __init__(self, folder: Path, minutes: float) -> None:
        self.folder, self.began, self.seconds = folder, time.monotonic(), 60 * minutes
        self.document: summary.Document = {"verdict": "unfinished", "seconds": 0, "machine": {}, "stages": {}}

    def write(self) -> None:
        self.document["seconds"] = round(time.monotonic() - self.began, 1)
        write_json(self.document, self.folder / "report.json")
        write_text(summary.text(self.document), self.folder / "summary.txt")

    def note(self, outcome: Outcome) -> None:
        job, status, detail, seconds = outcome
        record = {"status": status, "seconds": round(seconds, 2), **({"detail": detail} if detail else {})}
        self.document["stages"].setdefault(job.stage, {})[job.name] = record
        if status != NOT_REACHED:
            self.write()
            why = "" if status == PASSED else f": {summary.cause(detail)}"
            line = f"[{self.document['seconds']:4.0f} s] {job.stage}, {job.name}: {status}{why}"
            print(line, file=sys.stderr, flush=True)

    def at(self, share: float) -> float:
        return self.began + share * self.seconds

    def until(self, share: float, jobs: Iterable[Job]) -> list[Job]:
        return [job._replace(start_by=self.at(share)) for job in jobs]

    def run(self, pool: workers.Pool, jobs: Iterable[Job], share: float = 1.0) -> None:
        for outcome in pool.run(jobs, self.at(share)):
            self.note(outcome)


def _described(rig: Rig, count: int) -> dict[str, Any]:
    facts = {"device": rig.name, "arch": rig.arch, "dtype": str(rig.dtype), "versions": rig.versions}
    return facts | {
        "memory": rig.memory,
        "workers": count,
        "quick": rig.quick,
        "families": list(rig.families),
    }


def _stages(report: _Report, pool: workers.Pool, target: Target, quick: bool) -> None:
    first = Job("machine", str(target), functools.partial(survey, target, quick))
    (outcome,) = pool.run([first], report.at(1.0))
    if outcome.status != PASSED:
        return report.note(
            outcome._replace(status=FAILED, detail=outcome.detail or "there was no time for it")
        )
    rig: Rig = outcome.detail
    pool.count = min(pool.count, rig.width(0.5))
    report.document["machine"] = _described(rig, pool.count)
    in_parallel = [
        *report.until(_CHECK, values.checks(rig)),
        *report.until(_RANDOM, values.random_cases(rig)),
        *report.until(_HARDWARE, hardware.jobs(rig)),
        *report.until(_REHEARSAL, timings.rehearsals(rig)),
    ]
    report.run(pool, in_parallel, _LAST_REHEARSAL)
    report.run(pool, [timings.ceilings(rig)])
    ceilings = next(iter(summary.results(report.document, timings.CEILINGS).values()), None)
    alone = list(timings.timings(rig, summary.results(report.document, timings.REHEARSAL), ceilings))
    report.run(pool, report.until(_CASES, (job for job in alone if job.stage == timings.CASES)))
    report.run(pool, (job for job in alone if job.stage != timings.CASES))


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.emulate == "cuda" and not machine.has_triton():
        parser.error("Triton is not installed, and CUDA cannot be emulated without it")
    target = Target(options.emulate or options.device, emulated=options.emulate is not None)
    fitting = machine.memory() // (_WORKER_GIBIBYTES * GIB)
    count = options.jobs or max(1, min(_MOST_WORKERS, machine.cores(), fitting))
    minutes = options.minutes or _MINUTES * min(4, max(1, _MOST_WORKERS / count))
    report = _Report(options.out, minutes)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        report.write()
    except OSError as error:
        parser.error(f"{options.out}: cannot be written: {error.strerror}")
    print(f"{target}: up to {count} processes, for at most {minutes:g} minutes", file=sys.stderr, flush=True)
    try:
        with workers.Pool(count, target.device, patience=max(180.0, report.seconds / 4)) as pool:
            _stages(report, pool, target, options.quick or target.emulated)
    except KeyboardInterrupt:
        report.document["verdict"], status = "interrupted", 130
    else:
        counts = summary.counts(*report.document["stages"].values())
        verdict = "failed" if counts[FAILED] else "incomplete" if counts[NOT_REACHED] else "passed"
        report.document["verdict"], status = verdict, int(verdict != "passed")
    report.write()
    print(summary.text(report.document), f"Wrote report.json and summary.txt in {options.out}", sep="\n")
    return status
