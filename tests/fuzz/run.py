"""The long search for faults. Cases run in child processes, so that a crash is one more finding."""

import argparse
import collections
import functools
import importlib
import math
import os
import random
import sys

from convops.core import settings
from convops.core.problem import Relation
from convops.cpu.families import ATEN_POLICY
from convops.dispatch import plans
from convops.fallback import aten
from convops.testing import fuzz
from convops.tools.workers import PASSED, Job, Pool
from tests.fuzz import differential
from tests.memory import new_memory_holding_nans
from tests.targets import TARGETS

_TARGETS = {str(target): target for target in TARGETS}
# Whole programs under the compiler's pass: with AOTAutograd alone behind it, and with Inductor.
_PROGRAMS = {"programs": 4000, "programs-inductor": 300}


def _route(op, problem, family):
    """A kernel family and op; for ATen, also the class of problem if it runs channels-last."""
    if (
        family.kind == "aten"
        and isinstance(problem, Relation)
        and aten.runs_channels_last(problem, ATEN_POLICY)
    ):
        kind = "depthwise" if problem.depthwise else "grouped" if problem.groups > 1 else "dense"
        return f"aten channels-last {problem.rank}d {kind} {op}"
    return f"{family.name} {op}"


@functools.cache
def _instrumented(target):
    """Prepares a worker. Gives the count of routes, which every plan then adds to."""
    if target.backend == "cuda" and target.emulated:  # by its estimate, it would leave such small cases alone
        importlib.import_module("convops.cuda.banded")._DIRECT = math.inf
    reached, plan_for = collections.Counter(), plans.plan_for

    def counting(op, *rest):
        plan = plan_for(op, *rest)
        reached[_route(op, plan.problem, plan.default.family)] += 1
        return plan

    plans.plan_for = counting
    return reached


def _case(target, seed):
    reached = _instrumented(target)
    reached.clear()
    with settings.changed(strict=True), target.active(), new_memory_holding_nans():
        fuzz.check(random.Random(seed), target)
    return reached


def _unreached(target, reached, count):
    if target is None:
        shares = {"rewritten": 0.6, "fused": 0.35}
        return [f"{share:.0%} {name}" for name, share in shares.items() if reached[name] < share * count]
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
    defaults += [f"{name}={count}" for name, count in _PROGRAMS.items()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "counts", nargs="*", metavar="TARGET=CASES", default=defaults, help=" ".join(defaults)
    )
    parser.add_argument("--seed", type=int, default=0, help="the first; TARGET=1 --seed N repeats one case")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    status, start = 0, options.seed
    for name, count in (item.split("=") for item in options.counts):
        end = start + int(count)
        target, failures, reached = _TARGETS.get(name), 0, collections.Counter()
        if name in _PROGRAMS:
            case = functools.partial(differential.check, inductor=name != "programs")
        else:
            case = functools.partial(_case, _TARGETS[name])
        jobs = (Job(name, f"seed {n}", functools.partial(case, n)) for n in range(start, end))
        with Pool(options.jobs, target.device if target else "cpu") as pool:
            for outcome in pool.run(jobs):
                if outcome.status == PASSED:
                    reached += outcome.detail
                else:
                    failures += 1
                    print(f"{outcome.job.name}: {outcome.status}: {outcome.detail}", flush=True)
        missed = _unreached(target, reached, int(count)) if int(count) >= 1000 else []
        unreached = f"; never reached: {', '.join(missed)}" if missed else ""
        print(f"{name}: {count} cases, {failures} failed{unreached}")
        print("  " + ", ".join(f"{route} {n}" for route, n in sorted(reached.items())), flush=True)
        status, start = status | bool(failures or missed), end
    return status


if __name__ == "__main__":
    sys.exit(main())
