"""The values of the implicit GEMM, on a GPU if there is one and emulated otherwise."""

import dataclasses

import pytest
import torch

import convops
from convops.core import layout
from convops.fallback import degenerate
from convops.testing import layouts, reference
from convops.testing.compare import assert_matches_reference, assert_near, bound
from tests.targets import Target, tf32

pytest.importorskip("triton")

from convops.cuda import gemm
from convops.testing.cuda.interpreter import ends_of_grids

ops = torch.ops.convops
GEMM = Target("cuda", "gemm", emulated=not torch.cuda.is_available())
OPS = ("conv_forward", "conv_adjoint", "conv_weight_grad")


@pytest.fixture(autouse=True)
def forced():
    torch.manual_seed(0)
    with GEMM.active():
        yield


@dataclasses.dataclass
class Case:
    """x, y and the taps of one relation. A bare int serves every dimension."""

    x: tuple
    y: tuple
    taps: tuple
    stride: int | tuple = 1
    offset: int | tuple = 0
    dilation: int | tuple = 1
    groups: int = 1
    layout: str = "channels_last"
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    activation: str | None = None  # comes with a bias and a residual

    def tensors(self):
        arrange = layouts.LAYOUTS[self.layout]
        x, y = (arrange(GEMM.randn(*shape, dtype=self.dtype)) for shape in (self.x, self.y))
        shape = (self.y[1], self.x[1] // self.groups, *self.taps)
        return x, GEMM.randn(*shape, dtype=self.weight_dtype or self.dtype), y

    def call(self, op, x, w, y):
        steps = (self.stride, self.offset, self.dilation)
        geometry = [[n] * len(self.taps) if isinstance(n, int) else list(n) for n in steps]
        if op == "conv_weight_grad":
            return ops.conv_weight_grad, (x, y, self.taps, *geometry, self.groups, False, w.dtype)
        input, like = (x, y) if op == "conv_forward" else (y, x)
        epilogue = (GEMM.randn(like.shape[1]), like) if self.activation else (None, None)
        options = (self.groups, layout.is_channels_last(like), self.activation, 0.1)
        return getattr(ops, op), (input, w, *epilogue, like.shape[2:], *geometry, *options)


CASES = {
    "several_tiles_and_parts": Case((3, 72, 20, 20), (3, 136, 20, 20), (3, 3), offset=1, activation="gelu"),
    "channels_first_in_runs": Case(
        (2, 16, 640), (2, 24, 160), (8,), 4, 4, layout="contiguous", activation="relu"
    ),
    "stride_of_five_folded": Case(
        (2, 8, 53), (2, 8, 9), (10,), 5, 3, layout="contiguous", dtype=torch.float16
    ),
    "runs_across_rows": Case((3, 8, 6, 12), (3, 8, 4, 10), (3, 3), layout="contiguous", activation="tanh"),
    "stem": Case((2, 3, 21, 18), (2, 16, 11, 9), (7, 7), 2, 3),
    "one_channel": Case((2, 1, 203), (2, 24, 39), (10,), 5, layout="contiguous", dtype=torch.float32),
    "ragged_bundles": Case((2, 24, 17, 17), (2, 24, 17, 17), (3, 3), offset=1, groups=6, activation="silu"),
    "groups_of_24": Case((2, 72, 5, 6), (2, 72, 3, 3), (3, 3), 2, (0, 1), groups=3, dtype=torch.float16),
    "multiplier": Case((2, 9, 14), (2, 27, 12), (3,), groups=9, layout="sliced", dtype=torch.float32),
    "depthwise": Case((2, 18, 5, 4), (2, 18, 3, 2), (2, 3), 2, 1, groups=18, layout="permuted"),
    "phases_with_dilation": Case((1, 8, 25, 19), (1, 8, 4, 5), (4, 3), (6, 3), (5, -2), (4, 2)),
    "rank_3": Case(
        (2, 5, 4, 5, 6), (2, 7, 3, 2, 6), (2, 3, 1), (1, 2, 1), (1, 0, -1), layout="channel_slice"
    ),
    "long_filter": Case((1, 8, 40), (1, 8, 30), (301,), offset=150, weight_dtype=torch.float32),
    "windows_outside": Case((2, 8, 9, 3), (2, 8, 2, 4), (2, 2), (3, 4), (0, 40), activation="leaky_relu"),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference(case, op):
    assert_matches_reference(*case.call(op, *case.tensors()), gradients=False)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "case", [Case((2, 256, 70), (2, 256, 70), (3,)), Case((2, 48, 70), (2, 48, 70), (3,), groups=12)]
)
@pytest.mark.slow
def test_every_variant_matches_reference(case, op):
    function, args = case.call(op, *case.tensors())
    problem = convops.explain(function, *args).steps[0].problem
    variants = next(family for family in gemm.FAMILIES if op in family.ops).variants(problem)
    expected = reference(function, *args)
    assert variants or (case.groups > 1 and op == "conv_weight_grad")
    for launch in variants:
        result = layout.allocate(problem.results[0], GEMM.device).fill_(torch.nan)
        launch(*args[: len(problem.OPERANDS)], result)
        assert_near(result, expected)


@pytest.mark.parametrize("op", OPS)
def test_tf32_is_used_only_where_allowed(op):
    def error(case, allowed):
        function, args = case.call(op, *case.tensors())
        with tf32(allowed):
            actual, expected = function(*args).cpu(), reference(function, *args).cpu()
        return (actual - expected).norm() / expected.norm()

    dense = Case((2, 16, 32), (2, 16, 32), (3,), dtype=torch.float32)
    assert error(dense, False) < bound(torch.float32) < error(dense, True) < bound(torch.float16)
    assert error(dataclasses.replace(dense, groups=16), True) < bound(torch.float32)


def test_a_wider_weight_is_not_rounded():
    x = torch.ones(1, 2, 4, dtype=torch.bfloat16, device=GEMM.device)
    w = torch.tensor([[[1 + 2**-20], [-1]]], device=GEMM.device)
    assert convops.conv1d(x, w).flatten().tolist() == [2**-20] * 4


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("ragged_bundles", "conv_forward"),
        ("ragged_bundles", "conv_weight_grad"),
        ("depthwise", "conv_adjoint"),
        ("stem", "conv_forward"),
        ("stem", "conv_adjoint"),
        ("stem", "conv_weight_grad"),
    ],
)
def test_a_non_finite_value_reaches_only_the_windows_that_hold_it(name, op, value):
    case = CASES[name]
    x, w, y = case.tensors()
    function, args = case.call(op, x, w, y)
    args[0][1, 1, 1, 1] = value
    actual, expected = function(*args).cpu(), reference(function, *args).cpu()
    finite = expected.isfinite()
    assert not finite.all()
    assert torch.equal(actual.isfinite(), finite)
    assert_near(actual[finite], expected[finite])


def spread(tensor, dim=0, stride=2**31):
    """The same values, far apart in memory that is otherwise never touched."""
    strides = (*tensor.stride()[:dim], stride, *tensor.stride()[dim + 1 :])
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.slow
def test_long_steps_act_like_any_that_leave_the_input(op, monkeypatch):
    """The offset of a window's corner wraps around in 32 bits, and those of its taps wrap back."""
    monkeypatch.setattr(degenerate, "_SMALL_COPY", 2**62)  # or it would go tap by tap
    long, short = (Case((2, 8, 5, 6), (2, 8, 4, 3), (3, 2), (1, n), n, (n, 1)) for n in (2**13, 11))
    x, w, y = short.tensors()
    function, args = long.call(op, spread(x, 2, 2**20), w, spread(y, 2, 2**20))
    assert convops.explain(function, *args).steps[0].family == "gemm"
    assert_near(function(*args), reference(function, *short.call(op, x, w, y)[1]))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("arrangement", ["channels_last", "contiguous"])
def test_operands_past_32_bits(op, arrangement):
    case = Case((2, 8, 19), (2, 8, 9), (3,), 2, layout=arrangement)
    x, w, y = case.tensors()
    assert_matches_reference(*case.call(op, spread(x), w, spread(y)), gradients=False)


@pytest.mark.parametrize("op", [convops.conv1d, convops.conv_transpose1d])
def test_results_past_32_bits(op):
    batch, sample = 2**20 + 1, torch.randn(1, 256, 8, dtype=torch.bfloat16).mT
    x = torch.empty(batch, 256, 8, dtype=torch.bfloat16).mT
    x[0], x[-1] = sample, -sample
    w = layouts.channels_last(torch.randn(8, 8, 3, dtype=torch.bfloat16))
    with ends_of_grids(2) as furthest:
        y = op(x, w, padding=1)
    assert furthest["output"] == y.numel() - 1 > 2**31
    expected = reference(op, sample, w, padding=1)[0]
    assert_near(y[0], expected)
    assert_near(y[-1], -expected)
