"""The fused backward of depthwise 3×3 filters. The shared suite covers its smallest tile."""

import random
from typing import NamedTuple

import pytest
import torch

import convops
from convops.cuda.depthwise import split, tiling
from convops.ops import shortcut
from convops.testing import emulate, reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.cuda.interpreter import ends_of_grids
from convops.testing.layouts import channels_last
from tests.targets import Target

op = torch.ops.convops.conv_backward

TARGETS = [Target("cuda", "depthwise", emulated=True)]
TARGETS += [Target("cuda", "depthwise")] * torch.cuda.is_available()


@pytest.fixture(params=TARGETS, ids=str)
def target(request, monkeypatch):
    """Gives small tensors the tiles of large ones."""
    monkeypatch.setattr(tiling, "_SMALL_PROBLEM", 0)
    shortcut.forget()
    with request.param.active():
        yield request.param
    shortcut.forget()


class Case(NamedTuple):
    """All that a kernel is compiled for. Every other size, and the padding above, are given at run time."""

    last: bool  # channels-last
    widths: tuple  # of the input and the output
    before: int
    stride: tuple = (1, 1)
    activation: str | None = None
    wanted: tuple = (True, True, True)
    dtype: torch.dtype = torch.float32

    def arguments(self, target, batch=3, heights=(5, 5), above=1):
        x, y = (
            target.randn(batch, 6, *size, dtype=self.dtype) for size in zip(heights, self.widths, strict=True)
        )
        x, y = (channels_last(x), channels_last(y)) if self.last else (x, y)
        w, b = target.randn(6, 1, 3, 3), target.randn(6)
        return y, x, w, b, self.stride, (above, self.before), (1, 1), 6, self.activation, 0.2, self.wanted


CASES = {
    "channels-last": Case(True, (13, 13), 1, activation="leaky_relu", dtype=torch.bfloat16),
    "channels-last, stride 2, far more padding": Case(True, (11, 12), 6, (2, 2)),
    "rows of fours, cropped": Case(False, (16, 12), -1, wanted=(True, True, False), dtype=torch.float16),
    "rows of pairs, stride 2": Case(False, (14, 7), 0, (2, 2), "silu"),
    "odd rows, one stride": Case(False, (9, 11), 2, (2, 1), wanted=(False, True, True)),
}


def check(args):
    assert convops.explain(op, *args).steps[0].family == "depthwise"
    assert_matches_reference(op, args, gradients=False)


@pytest.mark.parametrize("name", CASES)
def test_any_heights_and_padding_above(target, name):
    sizes = random.Random(name)
    for above in (-2, 0, 1, 2, 5):
        check(CASES[name].arguments(target, sizes.randint(1, 4), sizes.choices(range(3, 10), k=2), above))


@pytest.mark.parametrize("name", ["channels-last", "rows of pairs, stride 2"])
def test_a_lane_goes_on_from_one_image_into_the_next(target, monkeypatch, name):
    monkeypatch.setattr(split, "MULTIPROCESSORS", 2)
    check(CASES[name].arguments(target, batch=400, heights=(5, 4)))


@pytest.mark.parametrize("name", list(CASES)[:4])
def test_a_nan_reaches_only_the_windows_that_hold_it(target, name):
    y, x, *rest = CASES[name].arguments(target, heights=(7, 3))
    x[0, 0, 0, 0] = x[1, 1, -1, -1] = x[1, 2, 3, -1] = x[2, 3, 2, 4] = y[1, 4, 1, 4] = torch.nan
    for found, expected in zip(op(y, x, *rest), reference(op, y, x, *rest), strict=True):
        assert torch.equal(found.isnan().cpu(), expected.isnan().cpu())


def test_an_odd_address_and_a_weight_in_any_order(target):
    y, x, w, b, *rest = CASES["channels-last, stride 2, far more padding"].arguments(target)
    x = x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)
    check((y, x, w.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0), b[:1].expand(6), *rest))


def test_offsets_pass_32_bits():
    y, x, *rest = Case(False, (4, 2), 1, (2, 2)).arguments(Target("cpu"))
    far = [torch.empty_strided(t.shape, (2**30 + 64, *t.stride()[1:])).copy_(t) for t in (y, x)]
    with ends_of_grids(8) as furthest, convops.use_kernel("depthwise"):
        for found, expected in zip(op(*far, *rest), reference(op, y, x, *rest), strict=True):
            assert_near(found, expected)
    assert min(furthest["input"], furthest["grad_output"]) > 2**31


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({4: (3, 1)}, "strides of 1 and 2, not 3"),
        ({6: (1, 2)}, "undilated 3×3"),
        ({5: (1, 40)}, "windows that all miss it"),
    ],
)
def test_refusals_give_their_reason(change, reason):
    args = [change.get(i, value) for i, value in enumerate(CASES["channels-last"].arguments(Target("cpu")))]
    with emulate("cuda"):
        assert reason in dict(convops.explain(op, *args).steps[0].passed_over)["depthwise"]
