"""The real launch path, through Triton's own binder, compiler and kernel loader, down to a fake driver."""

import concurrent.futures
import contextlib
import subprocess
import sys
import threading
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from convops.core import settings
from convops.cuda import triton_private
from convops.cuda.launch import KernelLaunch
from convops.testing import emulate


class Launched(NamedTuple):
    grid: tuple
    device: int
    stream: str
    function: tuple  # the kernel's metadata, and the device that it was loaded on
    arguments: tuple


class FakeDriver(threading.local):
    """Each thread has its own current device and streams, as with CUDA."""

    def __init__(self, launches, loads):
        self.launches, self.loads, self.utils = launches, loads, self
        self.device, self.stream, self.shared_memory = 0, "default", 227 * 1024

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return f"{self.stream} of {device}"

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_memory}

    def load_binary(self, name, binary, shared, device):
        self.loads.append(device)
        return "module", device, 32, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            self.launches.append(Launched((x, y, z), self.device, stream, (metadata, function), arguments))

        return launch

    @contextlib.contextmanager
    def on(self, device):
        before, self.device = self.device, device
        try:
            yield
        finally:
            self.device = before


class GpuTensor:
    """It has no values, so a launch that synchronised to read one would fail."""

    is_cuda = True

    def __init__(self, address=4096, device=0, dtype=torch.float16, nbytes=1024):
        self.dtype, self.data_ptr, self.get_device = dtype, lambda: address, lambda: device
        self.untyped_storage, self.nbytes = lambda: self, lambda: nbytes


def address(pointer):
    return pointer.data_ptr() if isinstance(pointer, GpuTensor) else pointer


def _scale(x, bias, y, n, sizes, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n) * sizes[0], i < n)


def _product(x, y, n):
    i = tl.arange(0, 64)
    tile, total = i[:, None] * 64 + i[None, :], tl.zeros((64, 64), tl.float32)
    for k in range(n):
        total = tl.dot(tl.load(x + k * 4096 + tile), tl.load(x - k * 4096 + tile), total)
    tl.store(y + tile, total)


def scale():
    return KernelLaunch(triton.jit(_scale), (3, 2), {"sizes": (5, 1), "n": 100}, num_warps=2)


@pytest.fixture
def driver(monkeypatch):
    fake, loaded = FakeDriver([], []), []
    monkeypatch.setattr(settings, "PLAIN", False)
    monkeypatch.setattr(triton.runtime.driver, "_active", fake)
    monkeypatch.setattr(torch.cuda, "current_device", fake.get_current_device)
    monkeypatch.setattr(torch.cuda, "device", fake.on)
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: loaded.append(fn.jit_function)
    yield fake
    triton.knobs.runtime.jit_post_compile_hook = None
    for kernel in loaded:  # or they would be unloaded from the real driver later
        for compiled in [k for cache, *_ in kernel.device_caches.values() for k in cache.values()]:
            compiled.module = None
    triton.compiler.compiler.max_shared_mem.cache_clear()


def test_the_launcher_gets_what_tritons_own_launch_would_give_it(driver):
    launch, x, y = scale(), GpuTensor(4096), GpuTensor(8192)
    launch(x, None, y)
    launch(x, None, y)
    launch.kernel[3, 2](x, None, y, 100, (5, 1), num_warps=2, num_stages=3, enable_fp_fusion=True)
    first, ours, theirs = driver.launches
    assert first == theirs
    assert ours.arguments == (4096, None, 8192, 100, (5, 1), 64)
    assert ours == theirs._replace(arguments=(4096, None, 8192, *theirs.arguments[3:]))
    assert driver.loads == [0]


def test_it_launches_on_the_tensors_device_and_its_current_stream(driver):
    launch = scale()
    for device, driver.stream in [(1, "default"), (0, "default"), (1, "capturing")]:
        launch(GpuTensor(device=device), None, GpuTensor(device=device))
    assert [(one.device, one.function[1], one.stream) for one in driver.launches] == [
        (1, 1, "default of 1"),
        (0, 0, "default of 0"),
        (1, 1, "capturing of 1"),
    ]
    assert driver.device == 0


def test_a_kernel_serves_only_pointers_like_those_it_was_compiled_for(driver):
    launch, y = scale(), GpuTensor()
    for x in (GpuTensor(16), GpuTensor(32), GpuTensor(34), GpuTensor(16, dtype=torch.float32)):
        launch(x, None, y)
    launch(y, y, y)
    aligned, again, *others = (one.function[0].hash for one in driver.launches)
    assert aligned == again
    assert len({aligned, *others}) == 4


def test_on_rocm_a_storage_past_2_gb_gets_a_kernel_of_its_own(monkeypatch):
    monkeypatch.setattr(triton_private, "_ON_ROCM", True)
    small, large = (triton_private.pointer_traits([GpuTensor(nbytes=n)]) for n in (2**31 - 1, 2**31))
    assert small != large


def test_a_cached_launch_does_not_bind_arguments_again(driver):
    launch, x = scale(), GpuTensor()
    launch(x, None, x)
    launch.kernel.run = None
    launch(GpuTensor(64), None, x)
    assert [one.arguments[0] for one in driver.launches] == [x, 64]


@pytest.mark.parametrize(
    "switch", [(settings, "PLAIN", True), (triton_private, "KNOWN_VERSION", False)], ids=["asked", "unknown"]
)
def test_every_launch_takes_the_public_path_if_asked_or_if_triton_is_unknown(driver, monkeypatch, switch):
    monkeypatch.setattr(*switch)
    monkeypatch.delattr(triton_private, "direct_runner")
    launch, x = scale(), GpuTensor(device=1)
    for _ in range(2):
        launch(x, None, x)
    seen = [(one.grid, one.stream, one.arguments) for one in driver.launches]
    assert seen == [((3, 2, 1), "default of 1", (x, None, x, 100, (5, 1), 64))] * 2


def test_an_unknown_triton_that_cannot_be_emulated_says_so(monkeypatch):
    monkeypatch.setattr(triton_private, "KNOWN_VERSION", False)
    monkeypatch.delattr(triton.JITFunction, "_pack_args")
    launch = KernelLaunch(triton.jit(_scale), (1,), {"sizes": (5,), "n": 7, "BLOCK": 2})
    with emulate("cuda"), pytest.raises(RuntimeError, match=r"needs Triton 3\.6 to 3\.9"):
        launch(torch.ones(7), None, torch.ones(7))


def test_pipeline_stages_are_dropped_until_shared_memory_fits(driver):
    driver.shared_memory = 40 * 1024  # a stage takes 16 KB
    KernelLaunch(triton.jit(_product), (1,), {"n": 9}, num_stages=3)(GpuTensor(), GpuTensor())
    assert driver.launches[0].function[0].num_stages == 2
    driver.shared_memory = 1024
    with pytest.raises(RuntimeError, match="even without pipelining, but the device has 1024"):
        KernelLaunch(triton.jit(_product), (1,), {"n": 9}, num_stages=1)(*[GpuTensor(device=1)] * 2)


def test_threads_share_one_launch(driver):
    launch = scale()

    def work(n):
        driver.stream = f"thread {n}"
        launch(GpuTensor(16 * n, device=n % 2), None, GpuTensor(device=n % 2))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(32)))
    assert sorted(driver.loads) == [0, 1]
    seen = sorted((address(one.arguments[0]), one.function[1], one.stream) for one in driver.launches)
    assert seen == [(16 * n, n % 2, f"thread {n} of {n % 2}") for n in range(32)]


def test_misuse_is_named():
    kernel, x = triton.jit(_scale), torch.ones(1)
    with pytest.raises(TypeError, match="_scale has no parameter m"):
        KernelLaunch(kernel, (1,), {"m": 1})
    with pytest.raises(TypeError, match="_scale is given no value for sizes"):
        KernelLaunch(kernel, (1,), {"n": 1})
    with pytest.raises(TypeError, match=r"takes the tensors \('x', 'bias', 'y'\), but got 2"):
        scale()(x, x)
    with pytest.raises(RuntimeError, match="needs CUDA tensors, but got one on cpu"):
        scale()(x, None, x)


def test_importing_convops_does_not_load_triton():
    code = "import sys, convops, convops.testing; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
