"""The short family at its limits: unused tokens, extreme integers, and the size of its workspace."""

import pytest
import torch

import convops
from convops import causal_conv1d, causal_conv1d_update
from convops.core import settings
from convops.testing import reference
from convops.testing.compare import assert_near
from convops.testing.cuda import Compiler
from convops.testing.layouts import LAYOUTS
from convops.tools.inspection.calls import MIXERS
from tests.targets import TARGETS

ops = torch.ops.convops


@pytest.fixture(params=[t for t in TARGETS if t.backend == "cuda" and t.kernel], ids=str)
def target(request):
    with request.param.active():
        yield request.param


@pytest.mark.parametrize(
    ("layout", "width", "dilation", "states"),
    [
        ("contiguous", 2, 1, True),
        ("channels_last", 2, 2, True),
        ("channels_last", 1, 1, False),
        ("contiguous", 12, 2, True),
        ("channels_last", 12, 1, False),
    ],
)
def test_tokens_past_the_end_of_cu_seqlens_give_zero_and_reach_nothing(
    target, layout, width, dilation, states
):
    w, b, length = target.randn(4, width), target.randn(4), 152
    for offsets in [[0, 5, 11], [0, 1, 1, 151, 151], [0, 0]] + [[0]] * (not states):
        end, cu_seqlens = offsets[-1], torch.tensor(offsets, device=target.device)
        x, grad = (LAYOUTS[layout](target.randn(1, 4, length)) for _ in range(2))
        x[..., end:] = grad[..., end:] = torch.nan
        shape = (len(offsets) - 1, 4, dilation * (width - 1))
        state, grad_final = (target.randn(*shape) if states else None for _ in range(2))
        rest = (w, b, state, cu_seqlens, None, dilation, "sigmoid")

        found = (ops.causal_forward(x, *rest, states), ops.causal_backward(grad, grad_final, x, *rest))
        x, grad = x[..., :end], grad[..., :end]
        expected = (
            reference(ops.causal_forward, x, *rest, states),
            reference(ops.causal_backward, grad, grad_final, x, *rest),
        )
        for (tokens, *others), (used, *known) in zip(found, expected, strict=True):
            assert not tokens[..., end:].any()
            for got, wanted in zip((tokens[..., :end], *others), (used, *known), strict=True):
                assert_near(got, wanted)


def test_a_ring_may_have_seen_any_number_of_tokens(target):
    x, state, w = target.randn(3, 4, 2), target.randn(3, 4, 5), target.randn(4, 3)
    seen = torch.tensor([2**63 - 1, 2**63 - 2, 2**32], device=target.device)
    output, new_state = reference(causal_conv1d_update, x, state.clone(), w, cache_seqlens=seen % 5)
    assert_near(causal_conv1d_update(x, state, w, cache_seqlens=seen), output)
    assert_near(state, new_state)


def test_the_familys_name_also_forces_a_filter_of_one_tap_with_a_state(target):
    x, w, state = target.randn(2, 4, 8), target.randn(4, 1), target.randn(2, 4, 0)
    with convops.use_kernel("causal"):
        output = causal_conv1d(x, w, initial_state=state)
    assert_near(output, reference(causal_conv1d, x, w, initial_state=state))


def test_a_program_sums_several_blocks_for_a_filter_longer_than_one(target):
    x, w, b = LAYOUTS["channels_last"](target.randn(2, 4, 70)), target.randn(4, 35), target.randn(4)
    target.check(causal_conv1d, x, w, b, initial_state=target.randn(2, 4, 34))


class Workspace(Compiler):
    bytes = 0

    def launch(self, launch, tensors):
        assert not self.target.grid_fault(launch.grid, launch.options["num_warps"])

    def note_scratch(self, tensor):
        self.bytes += tensor.nbytes


@pytest.mark.parametrize(
    ("length", "width", "dilation", "extra"),
    [
        (64, 3, 2**24, None),
        (64, 3, 2**24, "cu_seqlens"),
        (8192, 3, 512, "cu_seqlens"),
        (8192, 2048, 1, "seq_idx"),
        (1, 4096, 1, "initial_state"),
    ],
)
def test_workspace_follows_the_sizes_of_the_tensors(length, width, dilation, extra):
    x, w = torch.empty(1, length, 256, device="meta").mT, torch.empty(256, width, device="meta")
    extras = {
        "cu_seqlens": torch.empty(257, dtype=torch.int32, device="meta"),
        "seq_idx": torch.empty(1, length, dtype=torch.int32, device="meta"),
        "initial_state": torch.empty(1, 256, width - 1, device="meta"),
    }
    given, workspace = {extra: extras[extra]} if extra else {}, Workspace("sm_90")
    with settings.changed(emulator=workspace, kernel="causal"):
        y = causal_conv1d(x, w.requires_grad_(), dilation=dilation, activation="silu", **given)
        y.backward(torch.empty_like(y))
    assert 0 < workspace.bytes <= 3 * sum(t.nbytes for t in (x, w, *given.values()))


class Launches(Compiler):
    def launch(self, launch, tensors):
        self.launches.append(launch.name)


def launches(call):
    """The kernels of a call on meta tensors, and of its backward."""
    forward = Launches("sm_90")
    with settings.changed(emulator=forward, kernel="native"):
        output = call()
        output = output[0] if isinstance(output, tuple) else output
        count = len(forward.launches)
        if output.requires_grad:
            output.backward(torch.empty_like(output))
    return forward.launches[:count], forward.launches[count:]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_backward_is_one_pass_and_one_sum(layout, activation):
    x, w, b = (t.requires_grad_() for t in (LAYOUTS[layout](meta(4, 64, 512)), meta(64, 1, 4), meta(64)))
    bulk = "short_channels_last" if layout == "channels_last" else "short_channels_first"
    for call in (
        lambda: convops.conv1d(x, w, b, padding=2, groups=64, activation=activation),
        lambda: causal_conv1d(x, w, b, activation=activation),
        lambda: causal_conv1d(x, w, b, activation=activation, pre_gate=x, post_gate=x, residual=x),
    ):
        assert launches(call) == ([bulk], [bulk, "sum_parts"])


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("width", [3, 12])
def test_a_gated_forward_with_states_is_one_launch(layout, width):
    x, w, offsets = LAYOUTS[layout](meta(1, 64, 512)), meta(64, width), meta(4, dtype=torch.int32)
    kwargs = {"cu_seqlens": offsets, "initial_state": meta(3, 64, width - 1), "return_final_state": True}
    assert launches(lambda: causal_conv1d(x, w, pre_gate=x, **kwargs)) == (["causal_update"], [])


@pytest.mark.parametrize("row", [row for row in MIXERS if row.indices], ids=lambda row: row.name)
def test_whatever_a_server_calls_is_one_launch_that_reads_no_value(row):
    op, args, kwargs = row.call("meta", torch.bfloat16)
    assert launches(lambda: op(*args, **kwargs)) == (["causal_update"], [])
