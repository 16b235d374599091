"""What the GEMM decides before it launches: its tiles, copies and parts."""

import math

import pytest
import torch

import convops
from convops.testing import emulate
from convops.tools.bench import workloads

pytest.importorskip("triton")

from convops.cuda.gemm import convolve_plan, correlate_plan, tiling

ROWS = {row.name: row for row in workloads.load()}


def steps(name):
    """The first step of each primitive, in the forward and backward of a row."""
    op, args, kwargs = ROWS[name].call("meta", torch.bfloat16)
    with emulate("cuda"), convops.use_kernel("gemm"):
        return {step.op: step for step in reversed(convops.explain(op, *args, **kwargs).steps)}


def planned(name, op="conv_forward"):
    problem = steps(name)[op].problem
    gemm = convolve_plan.describe(problem)
    return problem, gemm, convolve_plan.choose_tile(problem, gemm)


@pytest.mark.parametrize("op", ["conv_forward", "conv_adjoint"])
@pytest.mark.parametrize("name", ["resnet50_stem", "wav2vec2_conv0", "regnety032_gw24", "encodec_up_k10_s5"])
def test_thin_problems_fill_half_of_their_tiles(name, op):
    problem, gemm, tile = planned(name, op)
    products = math.prod(gemm.programs(tile)) * tiling.steps(gemm.extents, tile.box)
    done = products * tile.rows * tile.phases * tile.channels * tile.depth
    y = problem.input if problem.transposed else problem.output
    assert y.numel * math.prod(problem.weight.shape[1:]) >= done / 2


def test_a_strided_adjoint_gives_each_phase_its_own_programs():
    _, gemm, _ = planned("ldm_vae_down_asym", "conv_adjoint")
    assert (gemm.phases, gemm.extents, gemm.pads_weight) == ((2, 2), (2, 2, 256), False)


@pytest.mark.parametrize(
    ("name", "copied"),
    [("resnet50_3x3", False), ("wav2vec2_conv0", False), ("r3d18_3x3x3", True), ("resnet50_stem", True)],
)
def test_the_input_is_copied_only_to_widen_its_accesses(name, copied):
    _, gemm, _ = planned(name)
    assert gemm.input.copied == copied


@pytest.mark.parametrize("name", ["resnet50_3x3", "hifigan_res_k11_d5", "resnext50_g32"])
def test_large_rows_get_enough_programs(name):
    _, gemm, tile = planned(name)
    assert math.prod(gemm.programs(tile)) >= tiling.ENOUGH_PROGRAMS


@pytest.mark.parametrize("tiles", [1, 9, 36, 200, 1000])
@pytest.mark.parametrize("count", [1, 7, 400, 100_000])
def test_a_long_sum_is_split_into_enough_parts_and_none_is_empty(tiles, count):
    tile = correlate_plan.choose_tile(steps("resnet50_3x3")["conv_weight_grad"].problem)
    parts = correlate_plan.choose_parts(tiles, count, tile)
    assert (parts - 1) * math.ceil(count / parts) < count
    if count < 8 or tiles >= tiling.ENOUGH_PROGRAMS:
        assert parts == 1
    elif count == 100_000:
        assert tiling.ENOUGH_PROGRAMS <= tiles * parts < 3 * tiling.ENOUGH_PROGRAMS
