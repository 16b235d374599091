"""The parts of Triton's language that other people's kernels use, and ours do not."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from convops.testing import emulate

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


@pytest.fixture(autouse=True)
def _emulated():
    with emulate("cuda"):
        yield


@triton.jit
def _scatters(x, index, total, largest, bits, n):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    v, at = tl.load(x + i, i < n), tl.load(index + i, i < n)
    tl.atomic_add(total + at, v, i < n)
    tl.atomic_max(largest + at, v, i < n)
    tl.atomic_or(bits + at, 1 << (i % 31), i < n)


def test_atomics_may_meet_in_one_place():
    x, index = torch.randn(50) - 1, torch.randint(5, (50,))
    total, largest, bits = torch.zeros(5), torch.full((5,), -torch.inf), torch.zeros(5, dtype=torch.int32)
    _scatters[4,](x, index, total, largest, bits, 50)
    torch.testing.assert_close(total, torch.zeros(5).index_add(0, index, x))
    assert largest.tolist() == [x[index == k].max() for k in range(5)]
    assert bits.tolist() == [sum({1 << i % 31 for i in range(50) if index[i] == k}) for k in range(5)]


@triton.jit
def _compacts(x, y, count):
    v = tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8))
    tl.store(y + tl.atomic_add(count + 0 * v, 1, v > 0), v, v > 0)


def test_an_atomic_gives_each_lane_its_own_old_value():
    x, y, count = torch.randint(-9, 9, (32,)), torch.zeros(32, dtype=torch.int64), torch.zeros(1).int()
    _compacts[4,](x, y, count)
    assert sorted(y[:count].tolist()) == sorted(x[x > 0].tolist())


@triton.jit
def _sums(x, y, lock, HOW: tl.constexpr):
    program, i = tl.program_id(0), tl.arange(0, 8)
    v = tl.load(x + program * 8 + i)
    if HOW == "zeroed by the first":
        if program == 0:
            tl.store(y + i, 0.0)
        tl.atomic_add(y + i, v)
    elif HOW == "stored":
        tl.store(y + i, v)
    elif HOW == "by the last":
        tl.store(x + program * 8 + i, v)
        if tl.atomic_add(lock, 1) == 3:
            tl.store(y + i, tl.sum(tl.load(x + tl.arange(0, 4)[:, None] * 8 + i), 0))
            tl.store(lock, 0)
    else:
        if HOW != "unlocked":
            own = program if HOW == "under separate locks" else 0
            while tl.atomic_cas(lock + own, 0, 1, sem="relaxed" if HOW == "relaxed" else "acquire") == 1:
                pass
        tl.store(y + i, tl.load(y + i) + v)
        if HOW != "unlocked" and HOW != "never freed":
            tl.debug_barrier()
            tl.atomic_xchg(lock + own, 0)


def summed(how):
    x, y = torch.randn(4, 8), torch.zeros(8)
    _sums[4,](x, y, torch.zeros(4, dtype=torch.int32), how)
    return y, x.sum(0)


@pytest.mark.parametrize("how", ["under a lock", "by the last"])
def test_atomics_put_programs_in_order(how):
    torch.testing.assert_close(*summed(how))


@pytest.mark.parametrize(
    "how", ["unlocked", "relaxed", "under separate locks", "zeroed by the first", "stored"]
)
def test_a_race_names_the_tensor_the_program_and_the_line(how):
    with pytest.raises(AssertionError, match=r"has a race.* of y, .*in program \(\d, 0, 0\), at \w+.py:\d+"):
        summed(how)


def test_an_endless_wait_raises():
    with pytest.raises(NotImplementedError, match="never freed"):
        summed("never freed")


@triton.jit
def _centres(x, mean):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    first = tl.load(x + tl.program_id(0) * 8)
    v = tl.load(x + i, i % 8 < 5)
    tl.store(x + i, v - first - tl.sum(v), i % 8 < 3)
    tl.store(mean, 1.0)


def test_what_is_harmless_on_a_gpu_passes():
    """Masked lanes without `other`, a write after a reduction, and programs that store one value."""
    x, flag = torch.arange(16.0).view(2, 8), torch.zeros(1)
    expected = x[:, :3] - x[:, :1] - x[:, :5].sum(1, keepdim=True)
    _centres[2,](x, flag)
    assert torch.equal(x[:, :3], expected) and flag.item() == 1


@triton.jit
def _multiplies(a, b, y, M, K, CHECKED: tl.constexpr):
    left = tl.make_block_ptr(a, (M, K), (K, 1), (tl.program_id(0) * 16, 0), (16, 16), (1, 0))
    right = tl.make_block_ptr(b, (K, 16), (16, 1), (0, 0), (16, 16), (1, 0))
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(0, K, 16):
        tile = tl.load(left, boundary_check=CHECKED)
        total += tl.dot(tile, tl.load(right, boundary_check=(0,), padding_option="zero"))
        left, right = tl.advance(left, (0, 16)), tl.advance(right, (16, 0))
    out = tl.make_block_ptr(y, (M, 16), (16, 1), (tl.program_id(0) * 16, 0), (16, 16), (1, 0))
    tl.store(out, total, boundary_check=(0,))


@pytest.mark.skipif(TRITON >= (3, 9), reason="Triton 3.9 has removed them")
@pytest.mark.filterwarnings("ignore:.*make_block_ptr")
def test_block_pointers():
    a, b, y = torch.randn(20, 40).half(), torch.randn(40, 16).half(), torch.empty(20, 16)
    _multiplies[2,](a, b, y, 20, 40, (0, 1))
    torch.testing.assert_close(y, a.float() @ b.float())
    with pytest.raises(AssertionError, match=r"reads outside its tensor: .* of a, .*program \(1, 0, 0\)"):
        _multiplies[2,](a, b, y, 20, 40, (1,))


@triton.jit
def _transposes(source, y, M, N):
    target = tl.make_tensor_descriptor(y, (N, M), (M, 1), (16, 8))
    row = tl.program_id(0) * 8
    target.store((0, row), source.load((row, 0)).T)


def test_tensor_descriptors():
    x, y = torch.randn(20, 12), torch.empty(12, 20)
    _transposes[3,](TensorDescriptor.from_tensor(x, [8, 16]), y, 20, 12)
    assert torch.equal(y, x.T)


@triton.jit
def _applies(x, y, FUNCTION: tl.constexpr):
    i = tl.arange(0, 32)
    tl.store(y + i, FUNCTION(tl.load(x + i)))


@triton.jit
def _special(v):
    return libdevice.tanh(v) + libdevice.pow(tl.abs(v), v) + libdevice.log1p(v * v) + libdevice.erf(v)


@triton.jit
def _rounds(v):
    halves = tl.floor(4 * v) / 2
    return libdevice.round(halves) + 10 * libdevice.rint(halves) + libdevice.isinf(1 / halves)


def rounded(x):
    halves = (4 * x).floor() / 2
    return (halves.abs() + 0.5).floor() * halves.sign() + 10 * halves.round() + (halves == 0)


@triton.jit
def _larger_size(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def _decays(a, x, b, y):
    return a * b, tl.where(b < 0, 0.0, x * b) + y


@triton.jit
def _combines(v):
    return tl.reduce(v, 0, _larger_size) + tl.associative_scan((0 * v + 0.5, v), 0, _decays)[1]


def combined(x):
    return x[x.abs().argmax()] + (0.5 ** (torch.arange(32)[:, None] - torch.arange(32))).tril() @ x


@triton.jit
def _sorts(v):
    return tl.flip(tl.sort(v), 0) + tl.histogram(tl.abs(4 * v).to(tl.int32), 32, v > 0)


@triton.jit
def _quantizes(v):
    return (v * 300).to(tl.float8e4nv).to(tl.float32) + v.to(tl.float8e5).to(tl.float32)


def quantized(x):
    return (x * 300).clamp(-448, 448).to(torch.float8_e4m3fn).float() + x.to(torch.float8_e5m2).float()


@triton.jit(noinline=True)
def _capped(n):
    if n > 1:
        return n * 0 + 1, n
    return n, n


@triton.jit
def _calls(v):
    for i in range(4):
        capped, n = _capped(i)
        v += capped * n
    return v


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (_special, lambda x: x.tanh() + x.abs() ** x + (x * x).log1p() + x.erf()),
        (_rounds, rounded),
        (_combines, combined),
        (_sorts, lambda x: x.sort(descending=True)[0] + (4 * x[x > 0]).long().bincount(minlength=32)),
        (_quantizes, quantized),
        (_calls, lambda x: x + 6),
    ],
)
def test_functions_give_what_torch_gives(function, formula):
    x, y = torch.randn(32), torch.empty(32)
    _applies[1,](x, y, function)
    torch.testing.assert_close(y, formula(x))


@triton.jit
def _assembly(v):
    return tl.inline_asm_elementwise("mov.f32 $0, $1;", "=r,r", [v], tl.float32, True, 1)


@triton.jit
def _bessel(v):
    return libdevice.j0(v)


@triton.jit
def _follows(v):
    return tl.load(v.to(tl.int64).to(tl.pointer_type(tl.float32)))


@pytest.mark.parametrize(
    ("function", "name"), [(_assembly, "inline_asm"), (_bessel, "__nv_j0f"), (_follows, "int_to_ptr")]
)
def test_what_is_not_covered_is_named(function, name):
    with pytest.raises(NotImplementedError, match=name):
        _applies[1,](torch.ones(32), torch.empty(32), function)


@triton.jit
def _insists(v):
    tl.device_print("100%s", tl.max(v))
    tl.device_assert(v > 0, "100%s positive")
    return v


def test_prints_show_and_assertions_hold(capsys):
    _applies[1,](torch.full((32,), 2.5), torch.empty(32), _insists)
    assert "2.5" in capsys.readouterr().out
    with pytest.raises(AssertionError, match='fails its assertion "100%s positive"'):
        _applies[1,](torch.zeros(32), torch.empty(32), _insists)
