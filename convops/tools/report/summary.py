"""A report as text."""

from __future__ import annotations

import collections
from typing import Any

from convops.tools.bench import report
from convops.tools.report.timings import CASES, CEILINGS, HOST, MODELS
from convops.tools.workers import FAILED, NOT_REACHED, PASSED, SKIPPED

Document = dict[str, Any]  # "machine", "verdict", "seconds", and "stages": stage -> job -> record

_STATUSES = (PASSED, FAILED, SKIPPED, NOT_REACHED)


def results(document: Document, stage: str) -> dict[str, Any]:
    jobs = document["stages"].get(stage, {})
    return {name: record.get("detail") for name, record in jobs.items() if record["status"] == PASSED}


def counts(*stages: dict[str, Any]) -> collections.Counter[str]:
    return collections.Counter(record["status"] for jobs in stages for record in jobs.values())


def cause(detail: str) -> str:
    """The line of a traceback that names the last exception, or the last line of anything else."""
    _, is_traceback, frames = detail.rpartition("Traceback (most recent call last):\n")
    lines = [line for line in frames.splitlines() if line[:1].strip()]
    return lines[0 if is_traceback else -1][:300] if lines else ""


def _findings(document: Document) -> list[str]:
    """One fault tends to fail many jobs, so each cause is given once."""
    jobs_by_cause = collections.defaultdict(list)
    for stage, jobs in document["stages"].items():
        for name, record in jobs.items():
            if record["status"] in (FAILED, SKIPPED):
                jobs_by_cause[record["status"].upper(), cause(record["detail"])].append(f"{stage}: {name}")
    return [
        f"{status} {names[0]}{f', and {len(names) - 1} more' * (len(names) > 1)}\n  {why}"
        for (status, why), names in sorted(jobs_by_cause.items(), key=lambda item: item[0][0])
    ]


def _host(cases: dict[str, Any]) -> list[str]:
    timed = [(name, mode, seconds) for name, modes in cases.items() for mode, seconds in modes.items()]
    contenders = list(dict.fromkeys(contender for *_, seconds in timed for contender in seconds))
    rows = [
        [name, mode, *(f"{seconds[c] * 1e6:.1f}" if c in seconds else "-" for c in contenders)]
        for name, mode, seconds in timed
    ]
    return report.aligned([["the host's µs a call", "pass", *contenders], *rows], 2) if rows else []


def text(document: Document) -> str:
    machine = document["machine"]
    heading = [
        ", ".join(str(machine[key]) for key in keys if machine.get(key))
        for keys in (("device", "arch", "dtype"), ("versions",))
    ]
    rows = [[stage, *(str(counts(jobs)[s]) for s in _STATUSES)] for stage, jobs in document["stages"].items()]
    ceilings = map(report.ceilings, results(document, CEILINGS).values())
    parts = [
        [*heading, f"{document['verdict']}, after {document['seconds']:.0f} s"],
        report.aligned([["stage", *_STATUSES], *rows], 1),
        _findings(document),
        [*ceilings, report.table({"cases": results(document, CASES)})],
        _host(results(document, HOST)),
        [report.table({"cases": results(document, MODELS)})],
    ]
    return "\n\n".join("\n".join(filter(None, part)) for part in parts if any(part)) + "\n"
