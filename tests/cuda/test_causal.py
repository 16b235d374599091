"""The causal family on shapes that the shared suite is too small to reach, and on its general kernels."""

import itertools

import pytest
import torch

import convops
from convops import causal_conv1d, causal_conv1d_update
from convops.core.problem import GATES
from convops.testing import emulate, reference
from convops.testing.compare import assert_near
from convops.testing.cuda.interpreter import ends_of_grids
from convops.testing.layouts import LAYOUTS
from tests.targets import TARGETS

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
# 12 taps are too many for the bulk's registers.
both_paths = pytest.mark.parametrize("width", [4, 12], ids=["short", "long"])


@pytest.fixture(params=[t for t in TARGETS if t.backend == "cuda" and t.kernel], ids=str)
def target(request):
    with request.param.active(), convops.use_kernel("causal"):
        yield request.param


def operands(target, layout, shape, width, dtype=torch.float32):
    x = LAYOUTS[layout](target.randn(*shape, dtype=dtype))
    return x, target.randn(shape[1], width), target.randn(shape[1])


def indices(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


@both_layouts
@both_paths
def test_packed_sequences_with_states_across_tiles(target, layout, width):
    lengths = [0, 1, 2, 3, 4, 5, 6, 7, 0, 484, 1, 511, 13, 24, 700, 2, 0]
    offsets = indices(target, [0, *itertools.accumulate(lengths)])
    tensors = operands(target, layout, (1, 136 if width == 4 else 40, sum(lengths)), width)
    state = target.randn(len(lengths), len(tensors[1]), width - 1)
    kwargs = {"cu_seqlens": offsets, "initial_state": state, "return_final_state": True}
    target.check(causal_conv1d, *tensors, activation="silu", **kwargs)


@both_layouts
@both_paths
def test_seq_idx_across_tiles(target, layout, width):
    """Some tiles hold one id, and others ids that change, return and are negative."""
    ids = torch.cat([torch.zeros(2, 600), torch.randint(-1, 2, (2, 100)), torch.ones(2, 600)], 1)
    ids[1, 2:9] = 5
    tensors = operands(target, layout, (2, 8, 1300), width)
    kwargs = {"seq_idx": ids.to(target.device, torch.int64), "initial_state": target.randn(2, 8, width - 1)}
    target.check(causal_conv1d, *tensors, activation="sigmoid", **kwargs)


@pytest.mark.parametrize(
    ("layout", "length"), [("contiguous", 1025), ("contiguous", 1024), ("channels_last", 1025)]
)
def test_packing_in_16_bits(target, layout, length):
    tensors = operands(target, layout, (1, 64, length), 4, torch.bfloat16)
    offsets = indices(target, [0, 7, 512, 513, length])
    target.check(causal_conv1d, *tensors, activation="silu", cu_seqlens=offsets, return_final_state=True)


@both_layouts
@both_paths
def test_any_offsets_cause_no_stray_access_and_no_race(target, layout, width):
    x, w, b = (t.requires_grad_() for t in operands(target, layout, (1, 40, 99), width))
    state = target.randn(17, 40, width - 1).requires_grad_()
    for offsets in [[0, 50] * 9, *torch.randint(-9, 120, (3, 18)).tolist()]:
        kwargs = {"cu_seqlens": indices(target, offsets), "initial_state": state, "return_final_state": True}
        results = causal_conv1d(x, w, b, activation="silu", **kwargs)
        grads = torch.autograd.grad(results, (x, w, b, state), [torch.randn_like(t) for t in results])
        assert all(t.isfinite().all() for t in (*results, *grads))


@both_paths
def test_a_nan_in_one_state_or_its_gradient_stays_in_its_sequence(target, width):
    x, w, b = operands(target, "channels_last", (1, 40, 99), width)
    state = target.randn(3, 40, width - 1)
    x[..., 30:32] = state[1] = torch.nan
    kwargs = {
        "cu_seqlens": indices(target, [0, 30, 32, 99]),
        "return_final_state": True,
        "activation": "silu",
    }
    results = causal_conv1d(x.requires_grad_(), w, b, initial_state=state.requires_grad_(), **kwargs)
    grad_x, grad_state = torch.autograd.grad(results, (x, state), [t.detach() for t in results])
    for tokens, states in (results, (grad_x, grad_state)):
        assert tokens.isnan().any(1).nonzero()[:, 1].tolist() == [30, 31]
        assert states.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("ring", [False, True], ids=["rolled", "ring"])
@pytest.mark.parametrize("tokens", [1, 6, 45])
def test_an_update_across_tiles(target, ring, tokens):
    x, w, b = operands(target, "channels_last", (3, 200, tokens), 6, torch.bfloat16)
    kwargs = {
        "state_indices": indices(target, [3, -1, 1]),
        "cache_seqlens": indices(target, [21, 0, 2**31 - 1]) if ring else None,
    }
    target.check(
        causal_conv1d_update, x, target.randn(4, 200, 22), w, b, dilation=3, activation="silu", **kwargs
    )


def projected(target, layout, batch, channels, length):
    """The input, and the gates and residual by name, as slices of one tensor."""
    x, *gates = LAYOUTS[layout](target.randn(batch, 4 * channels, length, dtype=torch.bfloat16)).chunk(4, 1)
    return x, dict(zip(GATES, gates, strict=True))


# An odd number of channels and of tokens puts the rows of each slice out of phase with the output's.
LENGTHS, CHANNELS, TOKENS = [0, 1, 2, 3, 4, 300, 5, 0, 130, 64, 17], 35, 601
OFFSETS = [0, *itertools.accumulate(LENGTHS)]
three_paths = pytest.mark.parametrize(
    ("layout", "width"), [("channels_last", 3), ("contiguous", 3), ("channels_last", 12)]
)


@three_paths
def test_gates_and_their_gradients_across_tiles_and_seams(target, layout, width):
    x, gates = projected(target, layout, 1, CHANNELS, TOKENS)
    state = target.randn(len(LENGTHS), CHANNELS, width - 1)
    kwargs = {"cu_seqlens": indices(target, OFFSETS), "initial_state": state, "return_final_state": True}
    target.check(causal_conv1d, x, target.randn(CHANNELS, width), **gates, **kwargs)


@three_paths
def test_a_packed_prefill_across_tiles_whatever_its_offsets(target, layout, width):
    (x, gates), w = projected(target, layout, 1, CHANNELS, TOKENS), target.randn(CHANNELS, width)
    pool = target.randn(12, CHANNELS, width + 6)
    kwargs = gates | {
        "state_indices": indices(target, [0, 1, 2, 3, 4, 11, 11, 7, -1, 9, 10]),
        "write_indices": indices(target, [11, 1, 2, -1, 4, 5, 6, 7, 8, 9, 10]),
        "rewind": indices(target, [0, 7, 3, 1, 5, 2, 0, 0, 0, 7, 1]),
    }
    target.check(causal_conv1d_update, x, pool, w, cu_seqlens=indices(target, OFFSETS), **kwargs)
    kwargs["write_indices"][0] = 0
    for offsets in [[0, 300] * 6, *torch.randint(-99, TOKENS + 99, (3, 12)).tolist()]:
        output = causal_conv1d_update(x, pool, w, cu_seqlens=indices(target, offsets), **kwargs)
        assert output.isfinite().all()


def test_a_large_dilated_tree_on_a_ring(target):
    x, w, b = operands(target, "channels_last", (2, 130, 40), 3)
    parents = (torch.rand(2, 40) * torch.arange(1, 41)).long().to(target.device) - 1
    kwargs = {"parents": parents, "cache_seqlens": indices(target, [5, 16]), "dilation": 3}
    target.check(causal_conv1d_update, x, target.randn(2, 130, 7), w, b, **kwargs)


def test_a_ring_is_written_whole_if_it_moves_or_starts_afresh(target):
    x, w, b = operands(target, "channels_last", (3, 8, 2), 3)
    kwargs = {
        "state_indices": indices(target, [0, 1, 2]),
        "write_indices": indices(target, [0, 3, 2]),
        "has_initial_state": indices(target, [1, 1, 0]).bool(),
        "cache_seqlens": indices(target, [8, 3, 5]),
    }
    target.check(causal_conv1d_update, x, target.randn(4, 8, 9), w, b, **kwargs)


def test_only_large_problems_with_long_filters_are_left_to_other_kernels():
    def family(length, width):
        x, w = torch.empty(4, 1024, length, device="meta"), torch.empty(1024, width, device="meta")
        with emulate("cuda"):
            return convops.explain(causal_conv1d, x, w).steps[0].family

    assert family(8192, 4) == family(64, 128) == "causal" != family(8192, 128)


@both_paths
@pytest.mark.parametrize(
    ("shape", "order"), [((1, 4096, 1048584), (0, 2, 1)), ((1, 65544, 32768), (0, 1, 2))], ids=str
)
def test_the_last_tokens_and_the_final_state_past_32_bits(shape, order, width):
    """Only the ends of each grid run, so the rest of each tensor is never touched."""
    x, w = torch.empty_permuted(shape, order, dtype=torch.bfloat16), torch.randn(shape[1], width)
    tail, offsets = x[:, -1:, -6:].normal_(), torch.tensor([0, shape[2] - 6, shape[2]])
    with ends_of_grids(128), convops.use_kernel("causal"):
        found = torch.ops.convops.causal_forward(x, w, None, None, offsets, None, 1, None, True)
    output, final_state = reference(causal_conv1d, tail, w[-1:], return_final_state=True)
    assert_near(found[0][:, -1:, -6:], output)
    assert_near(found[1][-1:, -1:, -3:], final_state[..., -3:])


def test_the_last_gradients_past_32_bits():
    x, w = torch.empty(1, 1399013, 1536, dtype=torch.bfloat16).mT, torch.randn(1536, 4)
    tail, offsets = x[:, -1:, -6:].normal_(), torch.tensor([0, 1399013 - 6, 1399013])
    state = torch.randn(2, 1536, 3, dtype=torch.bfloat16)
    op = torch.ops.convops.causal_backward
    with ends_of_grids(2), convops.use_kernel("causal"):
        grad_x, _, _, grad_state = op(x, state, x, w, None, state, offsets, None, 1, None)
    last = state[-1:, -1:]
    expected = reference(op, tail, last, tail, w[-1:], None, last, None, None, 1, None)
    assert_near(grad_x[:, -1:, -6:], expected[0])
    assert_near(grad_state[-1:, -1:], expected[-1])


@pytest.mark.parametrize(
    ("shape", "order"), [((1, 256, 2**23 + 8), (0, 2, 1)), ((1, 1, 2**31 + 4099), (0, 1, 2))], ids=str
)
def test_the_end_of_a_prefill_past_32_bits(shape, order):
    x, w = torch.empty_permuted(shape, order, dtype=torch.bfloat16), torch.randn(shape[1], 2)
    tail, pool = x[..., -40:].normal_(), torch.zeros(2, shape[1], 1)
    output, row = reference(causal_conv1d_update, tail, pool[1:], w)
    with ends_of_grids(8), convops.use_kernel("causal"):
        found = causal_conv1d_update(x, pool, w, cu_seqlens=torch.tensor([0, shape[2] - 40, shape[2]]))
    assert_near(found[..., -40:], output)
    assert_near(pool[1:], row)


def test_a_pool_past_32_bits():
    pool, x, w = (
        torch.empty(2**21 + 1, 256, 4, dtype=torch.bfloat16),
        torch.randn(1, 256),
        torch.randn(256, 4),
    )
    expected = reference(causal_conv1d_update, x, pool[-1:].normal_().clone(), w)
    with ends_of_grids(), convops.use_kernel("causal"):
        assert_near(causal_conv1d_update(x, pool, w, state_indices=torch.tensor([2**21])), expected[0])
    assert_near(pool[-1:], expected[1])


@pytest.mark.parametrize("given", [True, False], ids=["initial", "final"])
def test_a_large_chunk_of_a_long_filter_stays_on_the_kernel_that_has_the_updates_bits(given):
    x, w, state = (
        torch.empty(shape, device="meta") for shape in [(8, 1024, 4096), (1024, 31), (8, 1024, 30)]
    )
    options = {"initial_state": state} if given else {"return_final_state": True}
    with emulate("cuda"):
        assert convops.explain(causal_conv1d, x, w, **options).steps[0].family == "causal"
