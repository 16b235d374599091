"""Instruments: the clock, the machine's ceilings, and peak memory."""

from __future__ import annotations

import ctypes
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from convops.core import torch_private

Work = Callable[[], Any]

_LEAST_ROUNDS, _MOST_ROUNDS, _MOST_WARM_UPS = 5, 50, 20
_SAMPLE_SECONDS = 2e-3  # far above the cost of reading either kind of clock


def _seconds(work: Work, repeats: int, device: torch.device) -> float:
    module = torch.get_device_module(device)
    module.synchronize()
    if device.type != "cuda":  # the events of MPS can hang, or come out of order
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        module.synchronize()
        return (time.perf_counter() - began) / repeats
    start, end = (module.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    module.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def _heap_end() -> int:
    if platform.libc_ver()[0] != "glibc":
        return 0
    sbrk = ctypes.CDLL(None).sbrk
    sbrk.argtypes, sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    return int(sbrk(0))


def _warm_up(work: Work) -> None:
    """A freed aligned block can be just too small for the next, so the heap may grow for several calls."""
    ends = [_heap_end()] * 2
    for _ in range(_MOST_WARM_UPS):
        work()
        ends.append(_heap_end())
        if ends[-1] == ends[-2] == ends[-3]:
            return


def rounds(works: dict[str, Work], device: torch.device, budget: float) -> dict[str, list[float]]:
    """Seconds a call, after a warm-up. Contenders take turns, so that drift touches all of them alike."""
    repeats = {}
    for name, work in works.items():
        _warm_up(work)
        repeats[name] = max(1, min(1000, int(_SAMPLE_SECONDS / max(_seconds(work, 1, device), 1e-7))))
    samples: dict[str, list[float]] = {name: [] for name in works}
    deadline = time.perf_counter() + budget * len(works)
    for round in range(_MOST_ROUNDS):
        if round >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in list(works)[:: 1 if round % 2 else -1]:
            samples[name].append(_seconds(works[name], repeats[name], device))
    return samples


def medians(works: dict[str, Work], device: torch.device, budget: float) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in rounds(works, device, budget).items()}


def rotating(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Copies to use in turn, enough of them that a call does not find its input in the last-level cache."""
    count = max(2, min(16, -(-(2**27) // max(tensor.nbytes, 1))))
    # A clone of a slice would be dense.
    blanks = (tensor.new_empty_strided(tensor.shape, tensor.stride()) for _ in range(count))
    return itertools.cycle(
        [blank.copy_(tensor.detach()).requires_grad_(tensor.requires_grad) for blank in blanks]
    )


def ceilings(device: torch.device, dtype: torch.dtype, budget: float) -> dict[str, float]:
    """Bytes a second of a copy, read plus written, and operations a second of a large matrix product.

    BLAS and the convolution library are tuned for different processors, so the product is run by both, the
    second time as a dense 3×3 convolution, and the faster counts.
    """
    source = torch.ones((2**27 if device.type == "cpu" else 2**30) // 4, device=device)
    target, batch = torch.empty_like(source), 2 if device.type == "cpu" else 128
    image = torch.randn(batch, 34, 34, 256, device=device).to(dtype).permute(0, 3, 1, 2)
    filters = torch.randn(512, 3, 3, 256, device=device).to(dtype)
    rows = torch.randn(batch * 32 * 32, 9 * 256, device=device).to(dtype)
    works = {
        "copy": lambda: target.copy_(source),
        "blas": lambda: rows @ filters.flatten(1).T,
        "conv": lambda: torch.conv2d(image, filters.permute(0, 3, 1, 2)),
    }
    seconds = medians(works, device, budget)
    flops = 2 * rows.numel() * len(filters) / min(seconds["blas"], seconds["conv"])
    return {"bytes_per_second": 2 * source.nbytes / seconds["copy"], "flops": flops}


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """The most that torch's allocator holds during a call, over what it held before. MPS keeps no peak."""
    if device.type == "cpu":
        return max(itertools.accumulate(torch_private.cpu_allocations(work), initial=0))
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from <malloc.h>


def _mallopt(option: int, value: int) -> bool:
    return platform.libc_ver()[0] == "glibc" and bool(ctypes.CDLL(None).mallopt(option, value))


def return_freed_memory() -> None:
    """Have glibc unmap every large block. The reference of a 31×31 filter otherwise strands 6 GB of them."""
    _mallopt(_MMAP_THRESHOLD, 2**17)


def keep_freed_memory() -> bool:
    """Have glibc reuse freed blocks. By default it maps each large one afresh, and page faults are timed."""
    return _mallopt(_MMAP_MAX, 0) and _mallopt(_TRIM_THRESHOLD, -1)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"{torch.backends.mps.get_name()} (mps)"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({device.type})"
