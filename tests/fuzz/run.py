"""The long search for faults. Cases run in child processes, so that a crash is one more finding."""

import argparse
import collections
import concurrent.futures
import ctypes
import importlib
import json
import math
import os
import platform
import random
import subprocess
import sys

from tests.targets import TARGETS

_BATCH = 2500
_TARGETS = {str(target): target for target in TARGETS}


def _route(op, problem, family):
    """A kernel family and op; for ATen, also the class of problem if it runs channels-last."""
    from convops.cpu.families import ATEN_POLICY
    from convops.fallback import aten

    if family.kind == "aten" and aten.runs_channels_last(problem, ATEN_POLICY):
        kind = "depthwise" if problem.depthwise else "grouped" if problem.groups > 1 else "dense"
        return f"aten channels-last {problem.rank}d {kind} {op}"
    return f"{family.name} {op}"


def _child(target, seeds):
    """Prints a line of JSON before each case, for each failure, and at the end."""
    from convops.core import settings
    from convops.dispatch import plans
    from tests.fuzz.cases import check

    if platform.libc_ver()[0] == "glibc":  # fill new memory with NaNs, so that reading it unwritten shows
        ctypes.CDLL(None).mallopt(-6, 256)  # M_PERTURB
    if target.backend == "cuda" and target.emulated:  # by its estimate, it would leave such small cases alone
        importlib.import_module("convops.cuda.banded")._DIRECT = math.inf
    reached, plan_for = collections.Counter(), plans.plan_for

    def counting(op, *rest):
        plan = plan_for(op, *rest)
        reached[_route(op, plan.problem, plan.default.family)] += 1
        return plan

    plans.plan_for = counting
    with settings.changed(strict=True), target.active():
        for seed in seeds:
            print(json.dumps({"seed": seed}), flush=True)
            try:
                check(random.Random(seed), target)
            except AssertionError as error:
                print(json.dumps({"failure": f"seed {seed}: {error}"}), flush=True)
    print(json.dumps({"reached": reached}))


def _batch(name, start, end):
    failures, reached = [], collections.Counter()
    while start < end:
        command = [
            sys.executable,
            "-m",
            "tests.fuzz.run",
            f"{name}={end - start}",
            f"--seed={start}",
            "--child",
        ]
        child = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        lines = [json.loads(line) for line in child.stdout.splitlines() if line.startswith("{")]
        failures += [line["failure"] for line in lines if "failure" in line]
        reached.update(lines[-1].get("reached", {}) if lines else {})
        last = max((line["seed"] for line in lines if "seed" in line), default=end)
        if child.returncode:
            failures.append(f"seed {last}: the child ended with {child.returncode}: {child.stderr[-600:]}")
        start = last + 1
    return failures, reached


def _unreached(target, reached):
    from convops.dispatch import plans

    families = plans.BACKENDS[target.backend].families()
    wanted = [f for f in families if f.kind == (target.kernel or "native")]
    routes = {f"{family.name} {op}" for family in wanted for op in family.ops}
    if target.kernel == "aten":
        kinds = ("depthwise", "grouped", "dense")
        routes |= {
            f"aten channels-last {n}d {kind} {op}"
            for n in (1, 2, 3)
            for kind in kinds
            for op in wanted[0].ops
        }
    return sorted(routes - set(reached))


def main():
    defaults = [f"{name}={2000 if target.emulated else 25000}" for name, target in _TARGETS.items()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "counts", nargs="*", metavar="TARGET=CASES", default=defaults, help=" ".join(defaults)
    )
    parser.add_argument("--seed", type=int, default=0, help="the first; TARGET=1 --seed N repeats one case")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    status, start = 0, options.seed
    for name, count in (item.split("=") for item in options.counts):
        end = start + int(count)
        if options.child:
            return _child(_TARGETS[name], range(start, end))
        step = min(_BATCH, -(-int(count) // options.jobs))
        failures, reached = [], collections.Counter()
        with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
            batches = [
                pool.submit(_batch, name, first, min(first + step, end)) for first in range(start, end, step)
            ]
            for found, routes in (batch.result() for batch in batches):
                failures += found
                reached += routes
                print(*found, sep="\n", end="\n" * bool(found), flush=True)
        missed = _unreached(_TARGETS[name], reached) if int(count) >= 1000 else []
        unreached = f"; never reached: {', '.join(missed)}" if missed else ""
        print(f"{name}: {count} cases, {len(failures)} failed{unreached}")
        print("  " + ", ".join(f"{route} {n}" for route, n in sorted(reached.items())), flush=True)
        status, start = status | bool(failures or missed), end
    return status


if __name__ == "__main__":
    sys.exit(main())
