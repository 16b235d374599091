"""Two gloo ranks on loopback. They start once, run every check, and report each by name."""

import copy
import datetime
import functools
import json
import os
import pathlib
import subprocess
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

import convops
from convops.core.problem import GATES
from convops.testing import reference
from convops.testing.compare import assert_near, tensors_in

CHECKS = {}
RANKS = 2


def check(function):
    CHECKS[function.__name__] = function
    return function


@functools.cache
def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (RANKS,))


def spread(tensor, dim=None):
    """A leaf DTensor, split along `dim` or replicated."""
    placement = dist.tensor.Replicate() if dim is None else dist.tensor.Shard(dim)
    return dist.tensor.distribute_tensor(tensor.detach().clone(), mesh(), [placement], src_data_rank=None)


def assert_sharded_call(op, tensors, dims, result_dim, *, messages=0, **options):
    """Values and gradients against the reference, where the result lies, and the collectives that it took."""
    from torch.distributed.tensor.debug import CommDebugMode

    whole = {name: t.requires_grad_() for name, t in tensors.items()}
    pieces = {name: spread(t, dims.get(name)).requires_grad_() for name, t in whole.items()}
    expected = tensors_in(reference(op, **whole, **options))
    grads = [torch.randn(t.shape) for t in expected]
    with CommDebugMode() as communication:
        actual = tensors_in(op(**pieces, **options))
        found = torch.autograd.grad(actual, list(pieces.values()), [spread(g, result_dim) for g in grads])
    assert messages is None or communication.get_total_counts() == messages, communication.get_comm_counts()
    assert all(got.placements == spread(grads[0], result_dim).placements for got in actual)
    known = torch.autograd.grad(expected, list(whole.values()), grads)
    for got, wanted in zip([*actual, *found], [*expected, *known], strict=True):
        assert_near(got.full_tensor(), wanted)


def randn(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


BY_ROW = dict.fromkeys(("input", "initial_state", *GATES), 0)
BY_CHANNEL = dict.fromkeys(BY_ROW, 1) | {"weight": 0, "bias": 0}


@check
def convolutions_split_by_batch_or_by_groups_without_a_message():
    for dims, dim in ((BY_ROW, 0), (BY_CHANNEL, 1)):
        grouped = randn(input=(3, 8, 7, 6), weight=(12, 2, 3, 2), bias=12, residual=(3, 12, 4, 3))
        options = {"stride": 2, "padding": "same", "groups": 4, "activation": "gelu"}
        assert_sharded_call(convops.conv2d, grouped, dims, dim, **options)
        assert_sharded_call(convops.conv2d, grouped, dims, dim, **options, channels_last=True)
        depthwise = randn(input=(3, 4, 9), weight=(4, 1, 3), bias=4)
        assert_sharded_call(convops.conv1d, depthwise, dims, dim, groups=4, activation="silu")
        transposed = randn(input=(1, 4, 5), weight=(4, 3, 3), bias=6)
        assert_sharded_call(convops.conv_transpose1d, transposed, dims, dim, stride=2, groups=2)


@check
def other_placements_are_redistributed():
    tensors = randn(input=(2, 3, 8), weight=(6, 1, 3), bias=6)
    assert_sharded_call(convops.conv1d, tensors, {"input": 2}, None, groups=3, messages=None)
    assert_sharded_call(convops.conv1d, tensors, BY_CHANNEL, None, groups=3, messages=None)
    tensors = randn(input=(2, 4, 8), weight=(4, 1, 3), bias=4)
    assert_sharded_call(convops.conv1d, tensors, {"weight": 0}, 1, groups=4, messages=None)
    assert_sharded_call(convops.conv1d, tensors, {"input": 0, "weight": 0}, 0, groups=4, messages=None)


@check
def the_causal_op_splits_by_batch_or_by_channel():
    ids = torch.tensor([[0, 0, 1, 1, 1, -1]] * 2 + [[3, 4, 4, 4, 5, 5]])
    for dims, dim in ((BY_ROW, 0), (BY_CHANNEL, 1)):
        tensors = randn(input=(3, 4, 6), weight=(4, 1, 3), bias=4, initial_state=(3, 4, 2))
        assert_sharded_call(
            convops.causal_conv1d, tensors, dims, dim, activation="silu", return_final_state=True
        )
        assert_sharded_call(convops.causal_conv1d, tensors, dims, dim, seq_idx=ids)
        tensors |= randn(**dict.fromkeys(GATES, (3, 4, 6)))
        assert_sharded_call(convops.causal_conv1d, tensors, dims, dim, seq_idx=ids)
    packed = randn(input=(1, 4, 6), weight=(4, 3), initial_state=(2, 4, 2))
    assert_sharded_call(convops.causal_conv1d, packed, BY_CHANNEL, 1, cu_seqlens=torch.tensor([0, 2, 6]))


@check
def a_sharded_state_is_updated_where_it_lies():
    x, state, weight = randn(x=(2, 4), state=(2, 4, 3), weight=(4, 3)).values()
    per_row = {"rewind": torch.tensor([1, 0]), "has_initial_state": torch.tensor([True, False])}
    pool = {"state_indices": torch.tensor([1, 0]), "write_indices": torch.tensor([1, -1])}
    for dim, options in ((0, per_row), (1, per_row | pool), (None, {})):
        expected, after = reference(convops.causal_conv1d_update, x, state, weight, **options)
        for context in (torch.no_grad, torch.inference_mode):
            with context():
                sharded = spread(state, dim)
                output = convops.causal_conv1d_update(spread(x), sharded, spread(weight), **options)
                assert_near(output.full_tensor(), expected)
                assert_near(sharded.full_tensor(), after)
    sharded = spread(state, 2)
    with pytest.raises(RuntimeError, match="state has placements"):
        convops.causal_conv1d_update(spread(x), sharded, spread(weight))
    assert torch.equal(sharded.full_tensor(), state)


@check
def dtensors_work_in_inference_mode_and_compiled():
    tensors = randn(input=(2, 4, 9), weight=(4, 1, 3))
    with torch.inference_mode():
        output = convops.conv1d(spread(tensors["input"], 1), spread(tensors["weight"], 0), groups=4)
        assert_near(output.full_tensor(), reference(convops.conv1d, **tensors, groups=4))
    compiled = torch.compile(convops.conv1d, fullgraph=True, backend="aot_eager")
    pieces = [spread(t, dim).requires_grad_() for t, dim in zip(tensors.values(), (1, 0), strict=True)]
    output = compiled(*pieces, groups=4)
    assert output.placements == (dist.tensor.Shard(1),)
    whole = [t.requires_grad_() for t in tensors.values()]
    expected = reference(convops.conv1d, *whole, groups=4)
    found, known = (
        torch.autograd.grad(y.square().sum(), x) for y, x in ((output, pieces), (expected, whole))
    )
    for got, wanted in zip(found, known, strict=True):
        assert_near(got.full_tensor(), wanted)


@check
def a_long_filter_is_split_by_rows_or_by_whole_filters():
    for filters, dim in ((4, 1), (2, 1), (1, 1), (2, 0), (2, 2)):
        tensors = randn(input=(2, 4, 8), weight=(filters, 9), skip=(4,))
        pieces = {
            name: spread(t, dim if name == "input" else None).requires_grad_() for name, t in tensors.items()
        }
        whole = {name: t.detach().requires_grad_() for name, t in tensors.items()}
        output, expected = convops.fft_conv1d(**pieces), reference("fft_conv1d", **whole)
        found, known = (
            torch.autograd.grad(y.square().sum(), list(x.values()))
            for y, x in ((output, pieces), (expected, whole))
        )
        for got, wanted in zip((output, *found), (expected, *known), strict=True):
            assert_near(got.full_tensor(), wanted)


@check
def what_is_written_in_atens_ops_follows_dtensors_own_rules():
    calls = [
        (convops.causal_conv1d, randn(input=(2, 4, 8), weight=(4, 3), initial_state=(2, 4, 6)), {}),
        (
            convops.conv1d,
            randn(input=(2, 4, 8), weight=(4, 4, 3)),
            {"padding": 1, "padding_mode": "circular"},
        ),
        (convops.stream_conv, randn(input=(2, 4, 8), weight=(4, 4, 3), state=(2, 4, 2)), {}),
    ]
    for op, tensors, options in calls:
        expected = tensors_in(reference(op, **tensors, **options))
        for dim in range(3):
            pieces = {name: spread(t, None if name == "weight" else dim) for name, t in tensors.items()}
            for got, wanted in zip(tensors_in(op(**pieces, **options)), expected, strict=True):
                assert_near(got.full_tensor(), wanted)


@check
def a_plain_weight_beside_a_dtensor_is_refused():
    with pytest.raises(RuntimeError, match="weight is a plain tensor, but must be a DTensor"):
        convops.conv1d(spread(torch.randn(2, 2, 5), 0), torch.randn(2, 2, 3))


@check
def a_sequence_cut_anywhere_equals_one_call():
    rank = dist.get_rank()
    for lengths, width in (((6, 7), 3), ((1, 9), 3), ((9, 2), 3), ((0, 3), 3), ((3, 0), 3), ((3, 2), 1)):
        length, options = sum(lengths), {"dilation": 2, "activation": "silu", "return_final_state": True}
        x, *others = randn(x=(2, length, 4), weight=(4, width), bias=4, state=(2, 4, 5)).values()
        x, weight, bias, state = leaves = [t.requires_grad_() for t in (x.mT, *others)]
        whole, final = reference(convops.causal_conv1d, x, weight, bias, initial_state=state, **options)
        grad, grad_final = torch.randn(whole.shape), torch.randn(final.shape)
        known = torch.autograd.grad((whole, final), leaves, (grad, grad_final), materialize_grads=True)

        chunk, expected, grad = (t.split(lengths, 2)[rank] for t in (x, whole, grad))
        output, after = convops.distributed.causal_conv1d(chunk, weight, bias, initial_state=state, **options)
        assert_near(output, expected)
        last = rank == RANKS - 1
        if last:
            assert_near(after, final)
        found = torch.autograd.grad(
            (output, after), leaves, (grad, grad_final * last), materialize_grads=True
        )
        for share, wanted in zip(found, known, strict=True):
            dist.all_reduce(total := share.contiguous())
            assert_near(total, wanted)


@check
def gated_and_packed_sequences_cross_ranks():
    rank, options = dist.get_rank(), {"dilation": 2, "activation": "silu", "return_final_state": True}
    for lengths, offsets in (
        ((6, 7), None),
        ((6, 7), [0, 0, 4, 7, 13]),
        ((6, 7), [0, 6, 6, 12]),
        ((9, 2), [0, 1, 11]),
        ((6, 3), [0, 2, 5]),
        ((0, 3), [0, 0, 3]),
        ((3, 0), [0, 2, 3, 3]),
    ):
        per_token = randn(**dict.fromkeys(("input", *GATES), (1, 4, sum(lengths))))
        shared = randn(weight=(4, 3), initial_state=(len(offsets) - 1 if offsets else 1, 4, 5))
        for tensor in per_token.values() if offsets else ():
            tensor[..., offsets[-1] :] = torch.nan
        leaves = [t.requires_grad_() for t in (per_token | shared).values()]
        shared |= options | {"cu_seqlens": offsets and torch.tensor(offsets, dtype=torch.int32)}
        whole, final = reference(convops.causal_conv1d, **per_token, **shared)
        grad, grad_final = torch.randn(whole.shape), torch.randn(final.shape)
        known = torch.autograd.grad((whole, final), leaves, (grad, grad_final))

        chunks = {name: t.split(lengths, 2)[rank] for name, t in per_token.items()}
        output, after = convops.distributed.causal_conv1d(**chunks, **shared)
        assert_near(output, whole.split(lengths, 2)[rank])
        if offsets or rank == RANKS - 1:
            assert_near(after, final)
        loss = (output * grad.split(lengths, 2)[rank]).sum()
        loss = loss + (after * grad_final).sum() if rank == RANKS - 1 else loss
        for share, wanted in zip(torch.autograd.grad(loss, leaves), known, strict=True):
            dist.all_reduce(total := share.contiguous())
            assert_near(total, wanted)
    with pytest.raises(RuntimeError, match="cu_seqlens runs from 0 to 7"):
        convops.distributed.causal_conv1d(
            *randn(x=(1, 4, 3), w=(4, 3)).values(), cu_seqlens=torch.tensor([0, 7])
        )


@check
def a_group_of_one_needs_no_neighbour_and_outsiders_are_refused():
    x, weight = randn(x=(2, 4, 6), weight=(4, 3)).values()
    second_only = dist.new_group([1])
    if dist.get_rank() == 1:
        output = convops.distributed.causal_conv1d(x, weight, group=second_only)
        assert_near(output, reference(convops.causal_conv1d, x, weight))
    else:
        with pytest.raises(RuntimeError, match="not a member of group"):
            convops.distributed.causal_conv1d(x, weight, group=second_only)


def assert_trains_like_one_stock_process(distribute):
    nn = torch.nn
    stock = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 2, 2)
    )
    model = copy.deepcopy(stock)
    assert len(convops.convert(model).converted) == 3
    wrapped = distribute(model)
    optimizers = [torch.optim.SGD(m.parameters(), 0.5) for m in (wrapped, stock)]
    for _ in range(3):
        batch = torch.randn(4, 3, 8, 8)
        for m, x, optimizer in zip(
            (wrapped, stock), (batch.chunk(RANKS)[dist.get_rank()], batch), optimizers, strict=True
        ):
            optimizer.zero_grad()
            m(x).square().mean().backward()
            optimizer.step()
    for got, wanted in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(got.full_tensor() if isinstance(got, dist.tensor.DTensor) else got, wanted)
    convops.revert(model)
    assert not isinstance(model[0], convops.nn.Conv2d)
    assert_near(wrapped(batch), stock(batch))


@check
def ddp_trains_a_converted_model():
    assert_trains_like_one_stock_process(torch.nn.parallel.DistributedDataParallel)


@check
def fsdp2_trains_a_converted_model():
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        fully_shard(model[0], mesh=mesh())
        return fully_shard(model, mesh=mesh())

    assert_trains_like_one_stock_process(shard)


def run_rank(rank, folder):
    import convops.distributed  # noqa: F401

    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=2)
    )
    failures = {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function()
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), pathlib.Path(__file__).parents[1]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.test_distributed", str(folder)]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(RANKS)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.slow
def test_every_check_passes_on_both_ranks(outcomes):
    """One test, so that a parallel run starts the ranks once."""
    assert all(outcome.keys() == CHECKS.keys() for outcome in outcomes)
    failures = [
        f"{name}, rank {rank}: {text}"
        for rank in range(RANKS)
        for name, text in outcomes[rank].items()
        if text
    ]
    assert not failures, "\n".join(failures)


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), pathlib.Path(sys.argv[1]))
