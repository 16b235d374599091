"""A GPU checks no index. The stand-in raises on a stray access, a race or an unwritten output."""

import itertools
import random

import pytest
import torch

from convops import causal_conv1d, causal_conv1d_update
from convops.testing import reference
from convops.testing.compare import assert_near

EXTREMES = [-(2**31), 2**31 - 1]


def indices(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("width", [4, 11])
def test_any_offsets_stay_in_bounds_and_leave_nothing_unwritten(shaders, width, gated):
    x, w = shaders.randn(1, 2, 11).requires_grad_(), shaders.randn(2, width)
    state = shaders.randn(2, 2, width - 1).requires_grad_()
    options = {"initial_state": state, "return_final_state": True}
    options |= dict.fromkeys(("pre_gate", "post_gate", "residual") * gated, x)
    for offsets in itertools.product([4, 11, *EXTREMES], repeat=3):
        results = causal_conv1d(x, w, cu_seqlens=indices(shaders, offsets), **options)
        grads = torch.autograd.grad(results, (x, state), results)
        assert all(t.isfinite().all() for t in (*results, *grads))


@pytest.mark.parametrize("kind", ["packed", "tree", "rows"])
def test_any_indices_of_an_update_stay_in_bounds_and_do_not_race(shaders, kind):
    rng, sequences, length = random.Random(0), 5, 14

    def wrong(most, count=sequences):
        return [rng.choice(EXTREMES) if rng.random() < 0.1 else rng.randint(-1, most) for _ in range(count)]

    x, w = shaders.randn(1 if kind == "packed" else sequences, 2, length), shaders.randn(2, 3)
    for _ in range(40):
        named = {"state_indices": wrong(6), rng.choice(["rewind", "cache_seqlens"]): wrong(7)}
        if kind == "tree":
            named["parents"] = [wrong(length, length) for _ in range(sequences)]
        else:
            named["write_indices"] = wrong(6)
        if kind == "packed":
            named["cu_seqlens"] = wrong(length + 1, sequences + 1)
        options = {name: indices(shaders, values) for name, values in named.items()}
        state, dilation = shaders.randn(6, 2, 5), rng.randint(1, 2)
        fresh = indices(shaders, wrong(2)) > 0
        output = causal_conv1d_update(x, state, w, dilation=dilation, has_initial_state=fresh, **options)
        assert output.isfinite().all()


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("state_indices", [2, 3], [2, -1]),
        ("write_indices", [3, 2], [-1, 2]),
        ("rewind", [-1, 3], [0, 2]),
        ("cache_seqlens", [-(2**31), -1], [2, 4]),
        ("parents", [[0, 2, -2], [-1, 0, 2**31 - 1]], [[-1, -1, -1], [-1, 0, -1]]),
    ],
)
def test_an_index_out_of_range_acts_as_documented(shaders, name, wrong, right):
    x, w, state = shaders.randn(2, 3, 3), shaders.randn(3, 4), shaders.randn(3, 3, 5)
    rows = {"state_indices": indices(shaders, [0, 1])}
    expected, new_state = reference(
        causal_conv1d_update, x, state, w, **rows | {name: indices(shaders, right)}
    )
    assert_near(causal_conv1d_update(x, state, w, **rows | {name: indices(shaders, wrong)}), expected)
    assert torch.equal(state.cpu().double(), new_state)


def test_a_row_named_twice_is_updated_by_the_first_alone(shaders):
    x, w, state = shaders.randn(40, 3), shaders.randn(3, 4), shaders.randn(40, 3, 3)
    rows = indices(shaders, range(40))
    twice, skipped = rows.clone(), rows.clone()
    twice[[1, 39]], skipped[[1, 39]] = rows[[0, 22]], -1
    expected, new_state = reference(causal_conv1d_update, x, state, w, state_indices=skipped)
    assert_near(causal_conv1d_update(x, state, w, state_indices=twice), expected)
    assert torch.equal(state.cpu().double(), new_state)
