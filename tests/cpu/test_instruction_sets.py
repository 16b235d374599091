"""The one source on each instruction set and compiler, whichever this machine would choose."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from convops.cpu import build
from tests.cpu import arm64, sweep

QUICKER_TO_COMPILE = (
    "-fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0"
)
IN_REGISTERS = "BACKWARD=0 ALONG_TIME=1 TAPS=3 DILATION=1 ACTIVATION=0 PRE_GATE=1 POST_GATE=0 RESIDUAL=0"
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
        "from convops.cpu import build; from tests.cpu import sweep;"
        "assert build.instruction_set() == build.AVX2;"
        "build.FLAGS += ('-O0',); sweep.sweep_each_source()"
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
        sweep.sweep(sweep.on_sheets, 6)
        sweep.sweep_width((21, 1), torch.float16, "channels_last", 4)
        sweep.specialised_lines(3, torch.bfloat16, "channels_last", activation="silu", masked=True, count=3)
        sweep.sweep(sweep.update, 10)
        sweep.sweep(sweep.product, 3)
        sweep.decode(3, 4, "contiguous", (torch.float16, torch.float32))
    assert sources == {str(path.relative_to(build.SOURCES)) for path in build.SOURCES.rglob("*.cpp")}


@pytest.mark.slow
def test_clang_on_this_processor(clang, monkeypatch, restart):
    monkeypatch.setenv("CXX", f"{clang} -Wall -Werror")
    sweep.sweep(sweep.update, 30)
    sweep.specialised_lines(3, torch.bfloat16, "contiguous", count=3)
    sweep.decode(4, 4, "contiguous", (torch.bfloat16, torch.float16))


@on_linux_x86
@pytest.mark.parametrize("instructions", [build.AVX512, build.AVX512_BF16], ids=["plain", "bf16"])
@pytest.mark.slow
def test_avx512_builds_on_any_processor(instructions, tmp_path):
    defines = tuple(pair.split("=") for pair in f"ELEMENT=float MASKED=0 {IN_REGISTERS}".split())
    flags, built = build.arguments(defines, instructions), tmp_path / "lines.o"
    subprocess.run(["g++", *flags, "-c", build.SOURCES / "kernels/lines.cpp", "-o", built], check=True)
    listing = subprocess.run(["objdump", "-d", built], capture_output=True, text=True, check=True).stdout
    assert "vmovntps %zmm" in listing and ("vcvtneps2bf16" in listing) == (instructions != build.AVX512)


def test_apple_silicon_gets_vector_instructions(clang):
    defines = tuple(pair.split("=") for pair in f"ELEMENT=Float16 MASKED=1 {IN_REGISTERS}".split())
    command = [clang, "--target=arm64-apple-macos12", *build.arguments(defines, build.NEON)]
    command += ["-Wall", "-Werror", "-S", "-o-", build.SOURCES / "kernels/lines.cpp"]
    assembly = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "fmla" in assembly and "fcvtl" in assembly
