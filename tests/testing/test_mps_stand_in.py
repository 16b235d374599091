"""The Metal stand-in finds planted faults, and passes their correct twins."""

import contextlib
import os
import stat
from types import SimpleNamespace

import pytest
import torch

from convops.core import settings
from convops.testing import emulate
from convops.testing.mps import StandIn, build

BARRIER = "metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);"
SHARED = "threadgroup float room[4];"
# Each runs as two threadgroups of four, with x and y of 8 floats and n.value = 2³¹ − 1.
CORRECT = {
    "copy": "y[i] = x[i];",
    "reverse": f"{SHARED} room[lane] = x[i]; {BARRIER} y[i] = room[3 - lane];",
    "accumulate": "y[i] = x[i]; y[i] += x[i];",
    "strided": "y[i] = x[2 * i];",
}
FAULTS = {
    "read_past": ("y[i] = x[i + 1];", "out-of-bounds read of input at offset 8"),
    "read_before": ("y[i] = (x + -1)[i];", "out-of-bounds read of input at offset -1"),
    "write_past": ("y[i + 1] = x[i];", "out-of-bounds write of output at offset 8"),
    "skip": ("if (i != 5) y[i] = x[i];", "1 elements of output are left unwritten"),
    "read_result": ("y[i] += x[i];", "read of unwritten output"),
    "two_writers": ("y[i / 2] = x[i];", "race on output"),
    "two_threadgroups": (f"y[lane] = x[i]; {BARRIER}", "race on output"),
    "read_neighbour": ("y[i] = x[i]; if (i > 0) y[i] += float(y[i - 1]);", "race on output"),
    "no_barrier": (f"{SHARED} room[lane] = x[i]; y[i] = room[0];", "race on threadgroup memory"),
    "weak_barrier": (
        f"{SHARED} room[lane] = x[i]; {BARRIER.replace('mem_threadgroup', 'mem_none')} y[i] = room[0];",
        "race on threadgroup memory",
    ),
    "overwrite_while_read": (
        f"{SHARED} room[lane] = x[i]; {BARRIER} y[i] = room[3]; if (lane == 3) room[3] = 0.0f;",
        "race on threadgroup memory",
    ),
    "left_by_another_threadgroup": (
        f"{SHARED} if (i < 4) room[lane] = x[i]; {BARRIER} y[i] = room[lane];",
        "read of unwritten threadgroup memory",
    ),
    "past_shared": (f"{SHARED} room[lane + 1] = x[i];", "out-of-bounds write of threadgroup memory"),
    "too_much_shared": ("threadgroup float room[8193]; room[i] = x[i];", "too much threadgroup memory"),
    "early_return": (f"y[i] = x[i]; if (lane == 2) return; {BARRIER}", "barrier is not reached"),
    "two_barriers": (f"if (lane < 2) {{ {BARRIER} }}\nelse {{ {BARRIER} }}", "barrier is not reached"),
    "past_local": ("float own[4] = {}; y[i] = own[i];", "out-of-bounds index into a local array"),
    "overflow": ("y[i] = x[int(n.value) * (i + 1) % 2];", "integer overflow"),
    "divide_by_zero": ("y[i] = x[i / i];", "division by zero"),
}


def kernel(name, body, x="device const float*", y="device float*"):
    return f"""
kernel void {name}({x} x [[buffer(0)]], {y} y [[buffer(1)]], constant Number& n [[buffer(2)]],
                   uint place [[thread_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {{
  const int i = int(place), lane = int(index);
  {body}
}}"""


def shader(*kernels):
    return "#include <metal_stdlib>\nstruct Number { long value; };" + "".join(kernels)


@pytest.fixture(scope="module")
def library():
    bodies = CORRECT | {name: body for name, (body, _) in FAULTS.items()}
    kernels = [kernel(name, body) for name, body in bodies.items()]
    for name in ("half", "bfloat"):
        kernels.append(kernel(f"to_{name}", f"y[i] = {name}(x[i]);", y=f"device {name}*"))
        kernels.append(kernel(f"from_{name}", "y[i] = float(x[i]);", x=f"device const {name}*"))
    return StandIn.compile_shader(shader(*kernels))


def run(launch, x=None, dtype=torch.float32, size=8):
    """Call `launch(x, y)` as the plan of a problem with one operand and one result."""
    x, y = torch.arange(8.0) if x is None else x, torch.empty(size, dtype=dtype)
    with emulate("mps"):
        settings.current().emulator.run(
            launch, SimpleNamespace(OPERANDS=("input",), RESULTS=("output",), OVERWRITTEN=()), (x, y)
        )
    return y


def launcher(function, constants=(2**31 - 1,), threads=(8,), group_size=(4,)):
    return lambda x, y: function(x, y, constants, threads=threads, group_size=group_size)


def test_correct_kernels_pass(library):
    assert run(launcher(library.copy), torch.arange(10.0)[2:]).tolist() == list(range(2, 10))
    assert run(launcher(library.reverse)).tolist() == [3, 2, 1, 0, 7, 6, 5, 4]
    assert run(launcher(library.accumulate)).tolist() == list(range(0, 16, 2))
    assert run(launcher(library.strided), torch.arange(16.0)[1::2]).tolist() == list(range(1, 16, 2))
    assert run(launcher(library.copy, threads=(7,)), size=7).tolist() == list(range(7))


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(library, name):
    with pytest.raises(AssertionError, match=FAULTS[name][1]):
        run(launcher(getattr(library, name)))
    assert run(launcher(library.reverse))[0] == 3  # and leaves nothing behind


def test_a_read_in_the_gap_of_a_view_is_found(library):
    with pytest.raises(AssertionError, match="out-of-bounds read of input at offset 1"):
        run(launcher(library.copy), torch.arange(16.0)[::2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: (x, y), "nothing is bound to buffer 2"),
        (lambda x, y: (x, x, 0), "write to input, which is read-only"),
        (lambda x, y: (torch.empty(8), y, 0), "read of unwritten workspace"),
        (lambda x, y: (x, y.view(torch.int32), 0), "through a pointer of another type"),
        (lambda x, y: (x.half(), y, 0), "buffer 0 has a wider type than workspace"),
        (lambda x, y: (x.double(), y, 0), "no shader can take"),
        (lambda x, y: (x, y, 0.5), "declared with 8 bytes, but is bound to 4"),
        (lambda x, y: (x, y, (1, 2)), "declared with 8 bytes, but is bound to 16"),
        (lambda x, y: (x, y, None), "cannot bind None"),
        (lambda x, y: (x, y, ()), "cannot bind"),
        (lambda x, y: (x, y, (1, 0.5)), "cannot bind"),
        (lambda x, y: (x, y, [0] * 513), "over 4096 bytes"),
        (lambda x, y: (x, y, *[0] * 30), "over 31 buffers"),
    ],
)
def test_a_wrong_binding_is_found(library, arguments, message):
    with pytest.raises(AssertionError, match=message):
        run(lambda x, y: library.copy(*arguments(x, y), threads=(8,), group_size=(4,)))


@pytest.mark.parametrize(
    ("threads", "group_size"), [((0,), (4,)), ((2**32,), (4,)), ((8,), (1025,)), ((8, 1), (4,))], ids=str
)
def test_a_wrong_grid_is_found(library, threads, group_size):
    with pytest.raises(AssertionError, match="has threads="):
        run(launcher(library.copy, threads=threads, group_size=group_size))


@pytest.mark.parametrize(("name", "dtype"), [("half", torch.float16), ("bfloat", torch.bfloat16)])
def test_16_bit_floats_convert_as_in_torch(library, name, dtype):
    def convert(function, x, dtype):
        return run(launcher(function, threads=(len(x),), group_size=(1024,)), x, dtype, len(x))

    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = convert(getattr(library, f"from_{name}"), every, torch.float32)
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = torch.cat([wide, ties, ties.nextafter(2 * ties), torch.tensor([65519.9, 65520, 3.4e38])])
    narrow = convert(getattr(library, f"to_{name}"), x, dtype)
    torch.testing.assert_close(narrow, x.to(dtype), rtol=0, atol=0, equal_nan=True)


NOT_METAL = {
    "double": kernel("k", "y[i] = float(double(x[i]));"),
    "lambda": kernel("k", "y[i] = [&]() { return x[i]; }();"),
    "no address space": kernel("k", "float own = 0.0f; float* p = &own;"),
    "no address space for a reference": "inline void f(const Number& n) {}",
    "a variable at program scope": "\nconstexpr int N = 4;",
    "another header": "\n#include <cmath>",
    "not ASCII": "// a × b",
    "float to bfloat": kernel("k", "y[i] = x[i];", y="device bfloat*"),
    "mixed min": kernel("k", "y[i] = x[metal::min(i, n.value)];"),
    "erf": kernel("k", "y[i] = metal::erf(x[i]);"),
    "fast tanh": kernel("k", "y[i] = metal::tanh(x[i]);"),
    "simdgroup function": kernel("k", "y[i] = metal::simd_sum(x[i]);"),
    "one slot twice": kernel("k", "").replace("buffer(1)", "buffer(0)"),
    "slot 31": kernel("k", "").replace("buffer(1)", "buffer(31)"),
}
ILL_TYPED = {
    "device to threadgroup": kernel("k", "threadgroup float* p = y;"),
    "constant to thread": "inline void f(thread const Number& n) {}" + kernel("k", "f(n);"),
    "narrowed offset": kernel("k", "const int offset = n.value;"),
    "C++17": kernel("k", "if constexpr (true) y[i] = x[i];"),
}


@pytest.mark.parametrize("name", NOT_METAL)
def test_what_metal_forbids_fails_to_build(name):
    with pytest.raises(SyntaxError):
        StandIn.compile_shader(shader(NOT_METAL[name]))


@pytest.mark.parametrize("name", ILL_TYPED)
def test_clang_checks_types(clang, name):
    with pytest.raises(SyntaxError, match="error"):
        StandIn.compile_shader(shader(ILL_TYPED[name]))


def test_without_clang_shaders_still_run(monkeypatch):
    monkeypatch.setattr(build, "type_checker", lambda: None)
    with pytest.warns(UserWarning, match="no clang was found, so the Metal type check was left out"):
        library = StandIn.compile_shader(shader(kernel("copy", CORRECT["copy"])))
    assert run(launcher(library.copy)).tolist() == list(range(8))


def test_a_build_is_kept_unless_it_fails_or_gets_damaged(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "_cache", lambda: tmp_path)

    def fails(target):
        target.write_text("half")
        raise SyntaxError

    with contextlib.suppress(SyntaxError):
        build._cached(".so", "key", fails)
    assert not os.listdir(tmp_path)
    path = build._cached(".so", "key", lambda target: target.write_text("whole"))
    assert build._cached(".so", "key", fails).read_text() == "whole"
    assert os.listdir(tmp_path) == [path.name]
    path.write_text("who")
    assert build._cached(".so", "key", lambda target: target.write_text("whole")).read_text() == "whole"


def test_the_cache_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVOPS_CACHE_DIR", str(tmp_path))
    folder = build._cache.__wrapped__()
    assert (folder.parent, stat.S_IMODE(folder.stat().st_mode)) == (tmp_path, 0o700)
    folder.chmod(0o777)
    instead = build._cache.__wrapped__()
    assert (instead != folder, stat.S_IMODE(instead.stat().st_mode)) == (True, 0o700)
