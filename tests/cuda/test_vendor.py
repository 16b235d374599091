"""What goes to cuDNN on each card, what is kept away from it, and who takes that instead."""

from types import SimpleNamespace

import pytest
import torch

import convops
from convops import cuda
from convops.compiler import gains
from convops.testing import compile_for
from convops.tools.bench import workloads
from tests.targets import tf32

pytest.importorskip("triton")

from convops.cuda.gemm import tiling


def explain(x, w, dtype=torch.bfloat16, card="sm_90", **kwargs):
    op = getattr(convops, f"conv{len(x) - 2}d")
    tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape in (x, w)]
    with compile_for(card):
        return convops.explain(op, *tensors, **kwargs).steps


def families(steps):
    return {step.family for step in steps} - {"composed"}


@pytest.mark.parametrize("row", workloads.load(), ids=lambda row: row.name)
def test_depthwise_layers_are_ours_and_all_others_cudnns_however_they_are_run(row):
    is_depthwise, (op, args, kwargs) = row.weight[:2] == (row.groups, 1), row.call("meta", torch.bfloat16)
    with compile_for("sm_90"):
        steps = convops.explain(op, *args, **kwargs).steps
        route, _ = gains.route(steps[0].problem, gains.Facts(True, True, False, True))
    assert {step.kind for step in steps} - {"composed"} == {"native" if is_depthwise else "aten"}
    assert route == (gains.OURS if is_depthwise else gains.ATEN)
    kind = getattr(torch.nn, f"Conv{'Transpose' * row.transposed}{row.rank}d")
    channels = row.x[1], steps[0].problem.output.shape[1]
    layer = kind(*channels, row.weight[2:], row.stride, groups=row.groups, device="meta")
    assert bool(convops.convert(layer, layers="faster").converted) == is_depthwise


HUGE = [
    ((1, 16, 124, 1282, 722), (16, 16, 1, 3, 3), {}, "2 GiB"),
    ((50000, 8, 1, 3840), (16, 8, 1, 1), {}, "elements"),
    ((2**16, 8, 3000), (8, 8, 3), {"stride": 2, "padding": [(2000, 0)]}, "elements"),  # the padded copy
]


@pytest.mark.parametrize(("x", "w", "kwargs", "reason"), HUGE)
def test_past_32_bit_indexing_the_gemm_takes_over_or_else_cudnn_gets_parts(x, w, kwargs, reason):
    assert families(explain(x, w, **kwargs)) == {"gemm"}
    steps = explain(x, w, torch.float16, "sm_75", **kwargs)
    assert families(steps) == {"halves", "aten"}
    assert reason in dict(steps[0].passed_over)["aten"]


def test_a_large_batch_of_ordinary_samples_stays_with_cudnn():
    assert families(explain((4096, 64, 64, 64), (64, 64, 3, 3))) == {"aten"}


def test_aten_keeps_the_dtypes_that_the_gemm_lacks():
    assert families(explain((50000, 8, 1, 3840), (16, 8, 1, 1), torch.float64)) == {"aten"}


@pytest.mark.parametrize(
    ("card", "family"),
    [("sm_75", "depthwise"), ("sm_80", "banded"), ("gfx90a", "banded"), ("gfx1100", "banded")],
)
def test_a_long_filter_is_a_product_only_on_tensor_cores(card, family):
    steps = explain((64, 128, 56, 56), (128, 1, 13, 13), torch.float16, card, groups=128, padding=6)
    assert families(steps) == {family}


@pytest.mark.parametrize("card", ["sm_75", "sm_80", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1100"])
def test_tf32_is_asked_only_of_cards_that_have_it(card):
    with tf32(True):
        problem = explain((8, 64, 99), (64, 16, 3), torch.float32, card, groups=4)[0].problem
    assert (tiling.arithmetic(problem).precision == "tf32") == (card in ("sm_80", "sm_120", "gfx942"))


@pytest.mark.parametrize(("hip", "names"), [(None, ["sm_75", "sm_120"]), ("7.1", ["gfx90a", "gfx1100"])])
def test_each_device_is_asked_for_its_own_card(monkeypatch, request, hip, names):
    cards = [
        SimpleNamespace(major=7, minor=5, gcnArchName="gfx90a:sramecc+:xnack-"),
        SimpleNamespace(major=12, minor=0, gcnArchName="gfx1100"),
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.version, "hip", hip)
    cuda._arch_of.cache_clear()
    request.addfinalizer(cuda._arch_of.cache_clear)
    assert [cuda.BACKEND.arch(torch.device("cuda", index)) for index in range(2)] == names
