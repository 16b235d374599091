"""The ends of the arguments' ranges: positions, offsets and steps."""

import functools
import itertools

import pytest
import torch

import convops
from convops.core import torch_private
from convops.testing.compare import assert_matches_reference, assert_near, tensors_in
from tests.targets import CPU, Target

# The count is of what the CPU's allocator gives, and an emulator makes copies of its own.
counted = pytest.mark.parametrize("target", [CPU, Target("cpu", "aten")], ids=str, indirect=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_ring_takes_any_position(target, dtype):
    most = torch.iinfo(dtype).max
    positions = torch.tensor([most, most - 1, most - 4, most // 2 + 1], dtype=dtype, device=target.device)
    for tokens in (1, 3):
        args = (target.randn(4, 2, tokens), target.randn(4, 2, 5), target.randn(2, 3))
        target.check(convops.causal_conv1d_update, *args, cache_seqlens=positions)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("offsets", "length", "width", "states"),
    [
        ([0, 5, 11], 16, 4, True),
        ([0, 5, 11], 16, 4, False),
        ([0, 2, 50, 50], 70, 4, False),
        ([0, 5, 11], 16, 10, True),
        ([0, 0], 16, 4, True),
        ([0], 16, 4, False),
    ],
    ids=str,
)
def test_tokens_past_the_last_offset_reach_nothing(target, offsets, length, width, states, channels_last):
    end, x = offsets[-1], target.randn(1, length, 3).mT if channels_last else target.randn(1, 3, length)
    x[..., end:] = torch.nan

    def poisoned(grad):
        return grad.where(x.isfinite(), torch.nan) if grad.shape == x.shape else grad

    kwargs = {"activation": "silu", "cu_seqlens": torch.tensor(offsets, device=target.device)}
    if states:
        kwargs |= {"initial_state": target.randn(len(offsets) - 1, 3, width - 1), "return_final_state": True}
    args = (x, target.randn(3, width), target.randn(3))
    results, grads = assert_matches_reference(convops.causal_conv1d, args, kwargs, arrange_grad=poisoned)
    assert not results[0][..., end:].any() and not grads[0][..., end:].any()


def assert_memory_follows_sizes(op, *args, **kwargs):
    """Forward and backward together hold a dozen tensors of the size of the arguments, at most."""
    tensors = tensors_in((args, kwargs))
    leaves = [t for t in tensors if t.requires_grad]

    def work():
        output = tensors_in(op(*args, **kwargs))[0]
        if leaves:
            torch.autograd.grad(output, leaves, output)

    assert max(itertools.accumulate(torch_private.cpu_allocations(work))) < 12 * sum(
        t.nbytes for t in tensors
    )


@pytest.mark.parametrize("dilation", [1, 64, 2**14, 2**24])
@pytest.mark.parametrize("packing", [None, "cu_seqlens", "seq_idx"])
@counted
def test_causal_memory_follows_the_tensors(target, packing, dilation):
    x, w = torch.randn(1, 32, 512, requires_grad=True), torch.randn(32, 3, requires_grad=True)
    indices = {"cu_seqlens": torch.arange(0, 513, 8), "seq_idx": torch.arange(512)[None] // 8}
    kwargs = {"dilation": dilation, "activation": "silu"} | ({packing: indices[packing]} if packing else {})
    assert_memory_follows_sizes(convops.causal_conv1d, x, w, **kwargs)


@counted
def test_an_updates_memory_follows_the_rows_that_it_touches(target):
    x, state, w = torch.randn(2, 32), torch.randn(2, 32, 1024), torch.randn(32, 3)
    rows = {"state_indices": torch.tensor([1, 0]), "cache_seqlens": torch.tensor([5, 9])}
    assert_memory_follows_sizes(convops.causal_conv1d_update, x, state, w, dilation=512, **rows)


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize(
    ("op", "size", "kwargs"),
    [
        (convops.conv1d, (256,), {"dilation": 2**12, "padding": "causal"}),
        (convops.conv1d, (256,), {"stride": 2**7, "padding": 2**14}),
        (convops.conv_transpose1d, (256,), {"dilation": 2**12, "padding": "causal"}),
        (convops.conv2d, (16, 16), {"dilation": 2**7, "padding": "causal"}),
        (convops.conv2d, (16, 16), {"dilation": 2**12, "padding": "same"}),
    ],
)
@counted
def test_a_convolutions_memory_follows_the_tensors(target, op, size, kwargs, groups):
    x, w = torch.randn(2, 32, *size), torch.randn(32, 32 // groups, *[3] * len(size))
    assert_memory_follows_sizes(op, x.requires_grad_(), w.requires_grad_(), groups=groups, **kwargs)


@pytest.mark.parametrize("packing", [None, "cu_seqlens", "seq_idx"])
def test_taps_that_reach_no_token_count_for_nothing(target, packing):
    indices = {"cu_seqlens": [0, 7, 7, 8], "seq_idx": [[0] * 7 + [1] * 2]}
    kwargs = {packing: torch.tensor(indices[packing], device=target.device)} if packing else {}
    for dilation in (5, 700):
        target.check(
            convops.causal_conv1d, target.randn(1, 2, 9), target.randn(2, 4), dilation=dilation, **kwargs
        )


@pytest.mark.parametrize("op", [functools.partial(convops.conv1d, groups=2), convops.causal_conv1d])
def test_our_cpu_kernels_keep_the_bound_over_a_long_sum_of_one_sign(op):
    x, w = torch.rand(1, 2, 2_000_000), torch.ones(2, 1, 1, requires_grad=True)
    (found,) = torch.autograd.grad(op(x, w), w, x)
    assert_near(found.flatten(), x.double().square().sum((0, 2)))
