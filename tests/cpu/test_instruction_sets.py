"""The one source on each instruction set and compiler, whichever this machine would choose."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import convops
from convops.cpu import build
from convops.ops import shortcut
from tests.cpu import arm64, dense_sweep, long_sweep, sweep

QUICKER_TO_COMPILE = (
    "-fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0"
)
on_linux_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs an x86-64 processor"
)


@on_linux_x86
@pytest.mark.slow
def test_avx2_under_address_sanitizer():
    asked = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    environment = {
        "ATEN_CPU_CAPABILITY": "avx2",
        "CXX": f"g++ -fsanitize=address {QUICKER_TO_COMPILE}",
        "LD_PRELOAD": f"{asked.stdout.strip()} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=8",
    }
    script = (
        "from convops.cpu import build; from tests.cpu import dense_sweep, long_sweep, sweep;"
        "assert build.instruction_set() == build.AVX2;"
        "build.FLAGS += ('-O0',); sweep.sweep_each_source(); dense_sweep.sweep(10); long_sweep.sweep(20)"
    )
    root, environment = Path(__file__).parents[2], os.environ | environment
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:4000]


@on_linux_x86
@pytest.mark.parametrize("name", ["gcc", "clang"])
@pytest.mark.slow
def test_the_arm64_build_matches_the_reference_under_emulation(
    name, request, arm64_gcc, qemu, tmp_path, restart
):
    command = (
        [arm64_gcc] if name == "gcc" else [request.getfixturevalue("clang"), "--target=aarch64-linux-gnu"]
    )
    with arm64.emulated([*command, "-Wall", "-Werror"], qemu, tmp_path) as sources:
        sweep.sweep(sweep.convolution, 40)
        sweep.sweep(sweep.grouped, 15)
        sweep.sweep(sweep.in_planar_layout, 6)
        sweep.sweep_width((21, 1), torch.float16, "channels_last", 4)
        sweep.specialised_1d(3, torch.bfloat16, "channels_last", activation="silu", masked=True, count=3)
        sweep.sweep(sweep.update, 10)
        sweep.sweep(sweep.commuted, 4)
        sweep.sweep(sweep.product, 6)
        sweep.steps()
        dense_sweep.sweep(10)
        long_sweep.sweep(12)
        sweep.decode(3, 4, "contiguous", (torch.float16, torch.float32))
    assert sources == {str(path.relative_to(build.SOURCES)) for path in build.SOURCES.rglob("*.cpp")}


@pytest.mark.slow
def test_clang_on_this_processor(clang, monkeypatch, restart):
    monkeypatch.setenv("CXX", f"{clang} -Wall -Werror")
    sweep.sweep(sweep.update, 30)
    sweep.specialised_1d(3, torch.bfloat16, "contiguous", count=3)
    sweep.decode(4, 4, "contiguous", (torch.bfloat16, torch.float16))
    sweep.sweep(sweep.convolution, 20)
    dense_sweep.sweep(10)
    long_sweep.sweep(12)


def assembly(compiler, instructions, op, *args, **kwargs):
    """Of the kernel that a call would get on another processor."""
    shortcut.forget()
    with (
        mock.patch.object(build, "instruction_set", lambda: instructions),
        mock.patch.object(build, "library", mock.MagicMock()) as library,
        convops.use_kernel("native"),
    ):
        convops.explain(op, *args, **kwargs)
    shortcut.forget()
    source, defines, _ = library.call_args_list[0].args
    flags = [*build.arguments(defines, instructions), "-Wall", "-Werror", "-S", "-o-", build.SOURCES / source]
    return subprocess.run([*compiler, *flags], stdout=subprocess.PIPE, text=True, check=True).stdout


def gated_filter(dtype):
    x = torch.empty(1, 64, 4096, dtype=dtype)
    return lambda *target: assembly(*target, convops.causal_conv1d, x, torch.empty(64, 3), pre_gate=x)


@on_linux_x86
@pytest.mark.slow
def test_avx512_builds_on_any_processor():
    for instructions in (build.AVX512, build.AVX512_BF16):
        listing = gated_filter(torch.bfloat16)(["g++"], instructions)
        assert "vmovntdq %ymm" in listing and ("vcvtneps2bf16" in listing) == (instructions != build.AVX512)
    x, w = torch.empty(1, 64, 28, 28), torch.empty(64, 64, 3, 3)
    assert "vdpbf16ps" in assembly(["g++"], build.AVX512_BF16, convops.conv2d, x, w[:, :1], groups=64)
    assert "%zmm31" in assembly(["g++"], build.AVX512_BF16, convops.conv2d, x, w)


def test_apple_silicon_gets_vector_instructions(clang):
    listing = gated_filter(torch.float16)([clang, "--target=arm64-apple-macos12"], build.NEON)
    assert "fmla" in listing and "fcvtl" in listing


# What turns the sources into portable code with the lanes, the registers and the pairs of AVX-512 BF16.
AS_IF_AVX512 = [
    ("simd/vector.h", "#if defined(__AVX512F__)\nconstexpr int LANES", "#if 1\nconstexpr int LANES"),
    ("simd/vector.h", 'asm("" : "+v"(values));', 'asm("" : "+m"(values));'),
    ("simd/vector.h", "HAS_BFLOAT16 = false", "HAS_BFLOAT16 = true"),
    (
        "simd/vector.h",
        'asm("fcvtl %0.4s, %1.4h" : "=w"(values) : "w"(*(const Shorts*)from));',
        "for (int i = 0; i < LANES; i++) values[i] = ((const _Float16*)from)[i];",
    ),
    (
        "simd/vector.h",
        'asm("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(values));',
        "for (int i = 0; i < LANES; i++) ((_Float16*)&narrow)[i] = values[i];",
    ),
    (
        "depthwise/pairs.h",
        "sum = multiply_add(a, b, sum);",
        "if (PAIRED) sum += (Floats)((Bits)a << 16) * (Floats)((Bits)b << 16);"
        "sum += PAIRED ? (Floats)((Bits)a >> 16 << 16) * (Floats)((Bits)b >> 16 << 16) : a * b;",
    ),
]


@on_linux_x86
@pytest.mark.slow
def test_sixteen_lanes_and_pairs_match_the_reference_on_any_processor(tmp_path, monkeypatch, restart):
    sources = shutil.copytree(build.SOURCES, tmp_path / "sources")
    for name, real, portable in AS_IF_AVX512:
        text = (sources / name).read_text()
        assert text.count(real) == 1, real
        (sources / name).write_text(text.replace(real, portable))
    monkeypatch.setenv("CONVOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "g++")
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setattr(build, "instruction_set", lambda: build.InstructionSet(16, ("-O0",)))
    monkeypatch.setattr(build, "multiplies_pairs_faster", lambda: True)
    sweep.sweep(sweep.in_pairs, 25)
    for kind in (sweep.grouped, sweep.in_planar_layout, sweep.commuted):
        sweep.sweep(kind, 12)
    assert any(plan.streams for plan in sweep.sweep_width((3, 1), torch.float32, "channels_last", 12))
    sweep.specialised_1d(13, torch.float32, "contiguous", count=3)
    dense_sweep.sweep(10)
    long_sweep.sweep(12)
