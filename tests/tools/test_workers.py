"""Jobs in child processes: whatever becomes of one, the others run."""

import functools
import os
import time

import pytest

from convops.tools.workers import FAILED, NOT_REACHED, PASSED, Job, Pool

pytestmark = pytest.mark.slow  # each new worker imports torch


def job(name, function, *args, **fields):
    return Job("test", name, functools.partial(function, *args), **fields)


def test_a_worker_is_kept_until_its_job_fails_crashes_or_hangs():
    jobs = [job("first", os.getpid), job("late", os.getpid, start_by=0), job("second", os.getpid)]
    jobs += [job("error", int, "x"), job("crash", os.abort), job("last", os.getpid)]
    with Pool(1, "cpu") as pool:
        found = {outcome.job.name: outcome for outcome in pool.run(jobs)}
        pool.patience = 0.2
        (hung,) = pool.run([job("hang", time.sleep, 600)])
    statuses = [found[each.name].status for each in jobs]
    assert statuses == [PASSED, NOT_REACHED, PASSED, FAILED, FAILED, PASSED]
    assert found["first"].detail == found["second"].detail != found["last"].detail
    assert "ValueError: invalid literal" in found["error"].detail
    assert "Fatal Python error: Aborted" in found["crash"].detail
    assert (hung.status, "did not finish" in hung.detail) == (FAILED, True)
    with pytest.raises(ProcessLookupError):
        os.kill(found["last"].detail, 0)


def test_a_device_that_takes_no_worker_is_named_once():
    with Pool(1, "no such device") as pool:
        first, second = pool.run([job("first", os.getpid), job("second", os.getpid)])
    assert (first.status, second.status) == (FAILED, NOT_REACHED)
    assert "no such device" in first.detail


def test_the_deadline_ends_a_job_without_blaming_it():
    with Pool(2, "cpu") as pool:
        outcomes = pool.run([job("a", time.sleep, 600, width=1), job("b", os.getpid)], time.monotonic() + 0.2)
        assert [outcome.status for outcome in outcomes] == [NOT_REACHED] * 2
