"""What the depthwise family accepts, and how it cuts real layers. Nothing is compiled or run."""

import math
import random

import pytest
import torch

import convops
from convops.core import layout, settings
from convops.core.problem import Conv, WeightGrad
from convops.cuda import depthwise
from convops.cuda.depthwise import split, stencil
from convops.cuda.depthwise.stencil import Dimension
from convops.cuda.depthwise.tiling import SMALL, spatial, tilings
from convops.cuda.limits import MULTIPROCESSORS
from convops.testing.cuda import Compiler

LAYOUTS = pytest.mark.parametrize("last", [False, True], ids=["channels-first", "channels-last"])


def problems(shape, taps, last, filters=None, dtype=torch.bfloat16):
    """The forward and the weight gradient of a layer that keeps its size."""
    rank, filters = len(shape) - 2, filters or (shape[1], 1)
    x, y = (layout.dense((shape[0], n, *shape[2:]), dtype, last) for n in (shape[1], filters[0]))
    w = layout.dense((*filters, *[taps] * rank), dtype)
    relation = {"stride": (1,) * rank, "dilation": (1,) * rank, "offset": (taps // 2,) * rank}
    relation |= {"groups": shape[1] // filters[1], "device": torch.device("meta")}
    epilogue = {"bias": None, "residual": None, "activation": None, "negative_slope": 0.0}
    return (
        Conv(input=x, weight=w, output=y, transposed=False, **epilogue, **relation),
        WeightGrad(input=x, grad_output=y, grad_weight=w, **relation),
    )


@pytest.mark.parametrize(
    ("channels", "filters", "dtype", "reason"),
    [
        (8, (8, 2), torch.float32, "one input channel in a group, not 2"),
        (1, (4, 1), torch.float32, "several groups"),
        (2, (32, 1), torch.float32, "multiplier up to 15, not 16"),
        (8, (8, 1), torch.float64, "not torch.float64"),
    ],
)
def test_refusals_give_their_reason(channels, filters, dtype, reason):
    cases = problems((2, channels, 9, 9), 3, False, filters, dtype)
    for problem in cases:
        assert reason in depthwise.FAMILY.declines(problem)


@pytest.mark.parametrize("stride", [2, 3, 4])
@pytest.mark.parametrize("taps", [2, 3, 5, 8])
def test_a_strided_adjoint_multiplies_no_zeros(taps, stride):
    axis, _ = stencil.cut(Dimension(taps, stride, 1, 1, transposed=True), 2 * stride, taps)
    assert axis.products == 2 * taps  # as many as the forward has for the tile's two inputs


def test_a_halo_takes_the_narrowest_aligned_access():
    assert stencil.pieces(range(-1, 11), 8) == ((-1, 1), (0, 8), (8, 4))


@LAYOUTS
@pytest.mark.parametrize("taps", [3, 5, 7])
@pytest.mark.parametrize("side", [7, 14, 28, 56, 112, 32, 64])
def test_tiles_fit_common_planes(side, taps, last):
    for problem in problems((256, 72, side, side), taps, last):
        tiling, sizes = tilings(problem)[0], spatial((side, side))
        covered = math.prod(tiling.tiles(sizes)) * math.prod(axis.tile for axis in tiling.axes)
        assert covered <= side**2 * (1 if side in (14, 28, 56, 112) else 1.15)
        assert tiling.style.channels == 4 if last else tiling.style.columns > 1 or side == 7


def test_small_problems_get_a_small_tile():
    assert [tilings(problem)[0].style for problem in problems((1, 64, 12, 12), 3, True)] == [SMALL] * 2


@LAYOUTS
@pytest.mark.parametrize("taps", [3, 7])
@pytest.mark.parametrize(("channels", "side"), [(72, 56), (96, 112), (120, 28), (144, 56), (384, 14)])
def test_a_weight_gradient_fills_the_card_with_few_partial_sums(channels, side, taps, last):
    _, problem = problems((128, channels, side, side), taps, last)
    work = split.split(problem, tilings(problem)[0])
    assert work.teams * work.parts >= 2 * MULTIPROCESSORS
    assert work.parts * problem.grad_weight.numel * 8 < 0.05 * problem.input.numel * 4


class VariantCounter(Compiler):
    def launch(self, launch, tensors):
        self.launches.append((launch.name, self.variant(launch, tensors)))


@LAYOUTS
@pytest.mark.parametrize(("rank", "taps"), [(1, 11), (2, 3), (2, 7)])
def test_a_hundred_sizes_share_four_variants(rank, taps, last):
    sizes, counter = random.Random(0), VariantCounter("sm_90")
    with settings.changed(emulator=counter), convops.use_kernel("depthwise"):
        for _ in range(100):
            shape = (sizes.randint(1, 64), 96, *(sizes.randint(2, 200) for _ in range(rank)))
            for problem in problems(shape, taps, last):
                specs = problem.operands + problem.results
                depthwise.FAMILY.plan(problem)(
                    *(spec and layout.allocate(spec, problem.device) for spec in specs)
                )
    for kernel in ("depthwise_convolve", "depthwise_weight_grad"):
        assert 1 < len({variant for name, variant in counter.launches if name == kernel}) <= 4
