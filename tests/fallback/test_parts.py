"""Weight gradients over very many terms."""

import random

import pytest
import torch

import convops
from convops.fallback import parts
from convops.ops import shortcut
from convops.testing import emulate
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from convops.testing.target import tf32


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(parts, "LONGEST_RUN", 2)
    shortcut.forget()
    yield
    shortcut.forget()


@pytest.mark.parametrize(
    "kernel, shape",
    [("aten", (1, 10**7)), ("aten", (40, 50_000)), ("aten", (1, 100, 150, 200)), ("linear", (1, 2000, 2000))],
    ids=str,
)
def test_millions_of_positive_terms_keep_the_bound(kernel, shape):
    batch, *size = shape
    x = torch.rand(batch, 1, *size)
    w = torch.rand(2, 1, *[1] * (len(size) - 1), 2, requires_grad=True)
    with convops.use_kernel(kernel):
        y = getattr(convops, f"conv{len(size)}d")(x, w)
        grad = torch.rand_like(y)
        y.backward(grad)
    dims = [0, *range(2, x.dim())]
    taps = [(grad * window).sum(dims, dtype=torch.float64) for window in (x[..., :-1], x[..., 1:])]
    assert_near(w.grad.view(2, 2), torch.stack(taps, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("seed", range(9))
def test_the_parts_of_any_geometry_add_up(short_runs, seed, dtype):
    rng, rank = random.Random(seed), 1 + seed % 3

    def each(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    arrange = LAYOUTS[rng.choice(sorted(LAYOUTS))]
    x, w = torch.randn(rng.randint(1, 3), 4, *each(7, 9), dtype=dtype), torch.randn(6, 2, *each(1, 3))
    padding = list(zip(each(-1, 6), each(-1, 6), strict=True))
    options = {"stride": each(2, 3), "padding": padding, "dilation": each(1, 2), "groups": 2}
    with convops.use_kernel("linear" if seed % 2 and dtype == torch.float32 else "aten"):
        assert_matches_reference(getattr(convops, f"conv{rank}d"), (arrange(x), w.to(dtype)), options)


@pytest.mark.triton
def test_the_gemm_bounds_its_runs_even_if_the_weight_alone_fills_the_card():
    from convops.cuda.gemm import correlate_plan

    x, w = torch.empty(100, 2048, 10**4, device="meta"), torch.empty(2048, 2048, 1, device="meta")
    with emulate("cuda"), tf32(False), convops.use_kernel("gemm"):
        problem = convops.explain(convops.conv1d, x, w).steps[-1].problem
    assert correlate_plan.plan(problem).specs["partials"].shape[0] >= 10**6 / parts.LONGEST_RUN
