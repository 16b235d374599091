"""The depthwise family's values. The shared suite covers its smallest tile; these cases cover the rest."""

from typing import NamedTuple

import pytest
import torch

import convops
from convops.cuda.depthwise import plans, tiling
from convops.ops import shortcut
from convops.testing import emulate, reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.cuda.interpreter import ends_of_grids
from convops.testing.layouts import LAYOUTS, channels_last
from tests.targets import Target

ops = torch.ops.convops

TARGETS = [Target("cuda", "depthwise", emulated=True)]
TARGETS += [Target("cuda", "depthwise")] * torch.cuda.is_available()
PRIMITIVES = ["forward", "adjoint", "weight_grad"]


@pytest.fixture(params=TARGETS, ids=str)
def randn(request, monkeypatch):
    """Forces the family, gives small tensors the tiles of large ones, and makes tensors for it."""
    monkeypatch.setattr(tiling, "_SMALL_PROBLEM", 0)
    shortcut.forget()
    with request.param.active():
        yield lambda *shape, dtype=torch.bfloat16: request.param.randn(*shape, dtype=dtype)
    shortcut.forget()


class Case(NamedTuple):
    x: tuple
    y: tuple
    taps: tuple
    offset: tuple
    last: bool  # channels-last
    stride: tuple | None = None
    dilation: tuple | None = None
    dtype: torch.dtype = torch.bfloat16

    def tensors(self, randn):
        x, y = randn(*self.x, dtype=self.dtype), randn(*self.y, dtype=self.dtype)
        w = randn(self.y[1], 1, *self.taps, dtype=self.dtype)
        return (channels_last(x), w, channels_last(y)) if self.last else (x, w, y)

    def call(self, primitive, x, w, y, bias=None, residual=None, activation=None):
        ones = (1,) * len(self.taps)
        shared = (self.stride or ones, self.offset, self.dilation or ones, self.x[1], self.last)
        if primitive == "weight_grad":
            return ops.conv_weight_grad, (x, y, self.taps, *shared, w.dtype)
        op, input, result = (ops.conv_forward, x, y) if primitive == "forward" else (ops.conv_adjoint, y, x)
        return op, (input, w, bias, residual, result.shape[2:], *shared, activation, 0.2)


def same(shape, taps, last, **options):
    return Case(shape, shape, taps, tuple(n // 2 for n in taps), last, **options)


CASES = {
    "channels-last 3x3, ragged tiles": same((3, 72, 11, 15), (3, 3), True),
    "channels-last 7x7, groups of lanes": same((2, 96, 9, 27), (7, 7), True, dtype=torch.float16),
    "channels-last in pairs, stride 2": Case((2, 6, 21, 30), (2, 6, 11, 15), (3, 3), (0, 1), True, (2, 2)),
    "channels-last 5x5, stride 2": Case((2, 8, 14, 14), (2, 8, 7, 7), (5, 5), (1, 1), True, (2, 2)),
    "rows of eights, 3d": same((2, 3, 3, 9, 24), (3, 3, 3), False),
    "rows of fours, stride 2": Case((3, 5, 30, 40), (3, 5, 15, 20), (3, 3), (1, 1), False, (2, 2)),
    "rows of pairs, cropped": Case((3, 5, 19, 34), (3, 5, 17, 30), (2, 3), (-1, -2), False),
    "odd rows, dilated": Case((3, 5, 17, 19), (3, 5, 16, 21), (2, 3), (1, 4), False, dilation=(2, 3)),
    "a line whose last chunk is short": same((2, 3, 1200), (19,), False, dtype=torch.float32),
    "strides beyond a tile": Case(
        (2, 4, 9, 5, 90), (2, 4, 3, 5, 3), (5, 1, 7), (2, 0, -3), True, (4, 1, 34), (2, 1, 6)
    ),
    "a channel multiplier": Case((2, 4, 9, 8), (2, 12, 9, 8), (2, 2), (1, 0), True),
}


def check(op, args):
    assert_matches_reference(op, args, gradients=False)


@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize("name", CASES)
def test_values(randn, name, primitive):
    check(*CASES[name].call(primitive, *CASES[name].tensors(randn)))


@pytest.mark.parametrize("last", [False, True], ids=["channels-first", "channels-last"])
def test_a_wide_epilogue_mixes_dtypes(randn, last):
    case = same((2, 8, 5, 16), (2, 3) if last else (1, 27), last)
    x, w, y = case.tensors(randn)
    check(*case.call("forward", x, w.float(), y, randn(8, dtype=torch.float16), y.float(), "leaky_relu"))


def at_an_odd_address(tensor):
    return tensor.new_empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def in_a_wider_tensor(tensor):
    return channels_last(torch.cat([tensor] * 2, 1))[:, : tensor.shape[1]]


AWKWARD = {
    "the other layout": LAYOUTS["contiguous"],
    "expanded": lambda tensor: tensor[0, 0, 0, 0].expand(tensor.shape),
    "an odd address": at_an_odd_address,
    "a slice of the channels": in_a_wider_tensor,
}


@pytest.mark.parametrize("primitive", ["adjoint", "weight_grad"])
@pytest.mark.parametrize("name", AWKWARD)
def test_grad_output_may_lie_anyhow(randn, name, primitive):
    case = same((2, 8, 8, 9), (1, 2), True)
    x, w, y = case.tensors(randn)
    check(*case.call(primitive, x, w, AWKWARD[name](y)))


@pytest.mark.parametrize("primitive", ["forward", "weight_grad"])
@pytest.mark.parametrize("last", [False, True], ids=["channels-first", "channels-last"])
def test_every_variant_is_right(randn, monkeypatch, last, primitive):
    case = same((2, 4, 15, 20), (1, 2), last)
    call, ranked = case.call(primitive, *case.tensors(randn)), tiling.tilings
    for rank in (1, 2):
        monkeypatch.setattr(plans, "tilings", lambda problem, rank=rank: ranked(problem)[rank:])
        shortcut.forget()
        check(*call)


@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize(
    "name", ["rows of pairs, cropped", "a line whose last chunk is short", "strides beyond a tile"]
)
def test_a_nan_reaches_only_the_windows_that_hold_it(randn, name, primitive):
    x, w, y = CASES[name].tensors(randn)
    source = y if primitive == "adjoint" else x
    source[0, 0, ..., -1] = source[1, 1, ..., source.shape[-1] // 2] = torch.nan
    op, args = CASES[name].call(primitive, x, w, y)
    assert torch.equal(op(*args).isnan().cpu(), reference(op, *args).isnan().cpu())


def test_a_weight_gradient_sums_over_steps_copies_and_parts():
    case = same((64, 8, 32, 32), (3, 3), True)
    with emulate("cuda"), convops.use_kernel("depthwise"):
        check(*case.call("weight_grad", *case.tensors(lambda *shape, dtype: torch.randn(shape, dtype=dtype))))


@pytest.mark.parametrize("last", [False, True], ids=["channels-first", "channels-last"])
def test_offsets_pass_32_bits(last):
    case = same((2**17 + 8, 4, 64, 64), (1, 2), last)
    memory_format = torch.channels_last if last else torch.contiguous_format
    x = torch.empty(case.x, dtype=case.dtype, memory_format=memory_format)
    w = torch.randn(4, 1, *case.taps, dtype=case.dtype)
    x[-1].normal_()
    with ends_of_grids(8) as furthest, convops.use_kernel("depthwise"):
        op, args = case.call("forward", x, w, x)
        assert_near(op(*args)[-1:], reference(op, x[-1:], *args[1:]))
        assert furthest["input"] == furthest["output"] == x.numel() - 1


def test_a_weight_gradient_reaches_past_32_bits():
    case = same((3, 4, 8, 8), (1, 2), True)
    near = case.tensors(lambda *shape, dtype: torch.randn(shape, dtype=dtype))
    x, y = (
        torch.empty_strided(t.shape, (2**30 + 64, *t.stride()[1:]), dtype=t.dtype).copy_(t) for t in near[::2]
    )
    op, args = case.call("weight_grad", x, near[1], y)
    with ends_of_grids(8) as furthest, convops.use_kernel("depthwise"):
        assert_near(op(*args), reference(op, *near[::2], *args[2:]))
    assert min(furthest["input"], furthest["grad_output"]) > 2**31


def test_a_tap_far_out_in_the_padding_reads_nothing():
    x, w = torch.randn(1, 2, 4, 4), torch.randn(2, 1, 2, 1)
    with emulate("cuda"), convops.use_kernel("depthwise"):
        result = convops.conv2d(x, w, padding=((2**30, 0), (0, 0)), dilation=(2**30, 1), groups=2)
    assert_near(result, x * w[:, :, 1])
