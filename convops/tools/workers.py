"""Jobs in child processes, so that a crash, a hang or a lost CUDA context is one more finding."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

PASSED, FAILED, SKIPPED, NOT_REACHED = "passed", "failed", "skipped", "not reached"
_UNFIT = "unfit"  # a worker's answer if it cannot start on the device


class Skip(Exception):
    """A job does not apply to this machine."""


class Job(NamedTuple):
    stage: str
    name: str
    work: Callable[[], Any]  # it and its result are pickled
    width: int = sys.maxsize  # the most workers there may be while it runs. Only a lone one has all threads.
    start_by: float = math.inf  # on the monotonic clock


class Outcome(NamedTuple):
    job: Job
    status: str
    detail: Any = None  # the result, or else the reason
    seconds: float = 0.0


def _settle(device: str) -> None:
    """A GPU reports a fault only when it is waited for. And the other workers need its memory."""
    torch.ones(1, device=device).item()
    if device != "cpu":
        torch.get_device_module(device).synchronize()
        torch.get_device_module(device).empty_cache()


def _does_not_apply(error: Exception) -> bool:
    return isinstance(error, (Skip, torch.OutOfMemoryError)) or "MPS backend out of memory" in str(error)


def _serve(pipe: Any, log: str, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    os.dup2(
        os.open(log, os.O_WRONLY | os.O_APPEND | getattr(os, "O_TEMPORARY", 0)), 2
    )  # Windows needs the last
    faulthandler.enable()
    threads, blame = torch.get_num_threads(), _UNFIT
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            job = pipe.recv()
            try:
                torch.set_num_threads(threads if job.width == 1 else 1)
                _settle(device)
                blame = FAILED
                result = job.work()
                _settle(device)
                pipe.send((PASSED, result))
            except Exception as error:
                is_skipped = blame == FAILED and _does_not_apply(error)
                pipe.send((SKIPPED, str(error)) if is_skipped else (blame, traceback.format_exc()))


class _Worker:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")  # no GPU survives a fork
        self.log = tempfile.NamedTemporaryFile(prefix="convops-")  # noqa: SIM115
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.log.name, device), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, job: Job) -> None:
        self.job, self.began = job, time.monotonic()
        self.log.truncate(0)
        with contextlib.suppress(OSError):  # it has died, which its answer will show
            self.pipe.send(job)

    def answer(self) -> tuple[str, Any]:
        try:
            status, detail = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(10)
            said = self.log.read().decode(errors="replace")[-8000:]
            return FAILED, f"{said}the process ended with {self.process.exitcode}"
        return status, detail

    def stop(self) -> None:
        self.process.kill()
        self.process.join(10)  # a hung GPU may hold it for ever
        self.pipe.close()
        self.log.close()


class Pool(contextlib.AbstractContextManager["Pool"]):
    """Up to `count` workers on a device. A job that takes over `patience` seconds has hung.

    A worker whose job has failed is replaced, since nothing tells what state that has left the device in.
    """

    def __init__(self, count: int, device: str, patience: float = 600.0) -> None:
        self.count, self.device, self.patience = count, device, patience
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def __exit__(self, *_: object) -> None:
        for worker in self._idle + self._busy:
            worker.stop()

    def _start(self, job: Job) -> bool:
        width = min(self.count, job.width, *(worker.job.width for worker in self._busy))
        if len(self._busy) >= width:
            return False
        while len(self._idle) + len(self._busy) > width:
            self._idle.pop().stop()
        self._busy.append(self._idle.pop() if self._idle else _Worker(self.device))
        self._busy[-1].start(job)
        return True

    def _finished(self, deadline: float) -> Iterator[Outcome]:
        soonest = min(deadline, *(worker.began + self.patience for worker in self._busy))
        pipes = [worker.pipe for worker in self._busy]
        ready = multiprocessing.connection.wait(pipes, max(0.0, soonest - time.monotonic()))
        for worker in list(self._busy):
            seconds = time.monotonic() - worker.began
            if worker.pipe in ready:
                status, detail = worker.answer()
            elif seconds >= self.patience:
                status, detail = FAILED, f"it did not finish in {self.patience:.0f} s"
            elif time.monotonic() >= deadline:
                status, detail = NOT_REACHED, None
            else:
                continue
            self._busy.remove(worker)
            if status in (PASSED, SKIPPED):
                self._idle.append(worker)
            else:
                worker.stop()
            yield Outcome(worker.job, status, detail, seconds)

    def run(self, jobs: Iterable[Job], deadline: float = math.inf) -> Iterator[Outcome]:
        """Start the jobs in order, and yield one outcome for each as it ends. None runs past `deadline`."""
        waiting = collections.deque(jobs)
        while waiting or self._busy:
            if waiting and (not self.count or time.monotonic() >= min(deadline, waiting[0].start_by)):
                yield Outcome(waiting.popleft(), NOT_REACHED)
            elif waiting and self._start(waiting[0]):
                waiting.popleft()
            else:
                for outcome in self._finished(deadline):
                    if outcome.status != _UNFIT:
                        yield outcome
                        continue
                    # The device is full, or is set to serve one process, so make do with those there are.
                    self.count = len(self._idle + self._busy)
                    if self.count:
                        waiting.appendleft(outcome.job)
                    else:
                        yield outcome._replace(status=FAILED)
