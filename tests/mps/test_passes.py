"""How many launches a call takes, how often it reads its tensors, and how it spreads over threads."""

import pytest
import torch

import convops
from convops import causal_conv1d, causal_conv1d_update
from convops.core import settings
from convops.mps import launch
from convops.testing.layouts import LAYOUTS
from convops.testing.mps import StandIn

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


class Watching(StandIn):
    """Keeps what the last primitive did to each of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def memory_of(self, tensor):
        memory = super().memory_of(tensor)
        self.seen[memory.name] = memory
        return memory

    def writers(self, name):
        """The thread that wrote each element, in the order of memory."""
        return torch.tensor(self.seen[name].cells["writer"].copy())


@pytest.fixture
def watching():
    with settings.changed(emulator=(emulator := Watching())):
        yield emulator


@pytest.fixture
def launches(shaders, monkeypatch):
    """Gives the launches of a call, and of its backward if it has one. Each primitive must be a shader."""
    made, call = [], launch.Kernel.__call__
    monkeypatch.setattr(launch.Kernel, "__call__", lambda *args: made.append(call(*args)))

    def count(op, *args, **kwargs):
        assert {step.kind for step in convops.explain(op, *args, **kwargs).steps} == {"native"}
        made.clear()
        output = op(*args, **kwargs)
        forward = len(made)
        if output.requires_grad:
            output.backward(output.detach())
        return forward, len(made) - forward

    return count


def trained(target, *shapes):
    return [target.randn(*shape).requires_grad_() for shape in shapes]


def indices(target, *values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("taps", [(4,), (7,), (3, 3)], ids=str)
def test_a_short_depthwise_backward_is_two_launches(shaders, launches, taps, stride, activation):
    tensors = trained(shaders, (2, 3, *[9] * len(taps)), (3, 1, *taps), (3,))
    op = getattr(convops, f"conv{len(taps)}d")
    assert launches(op, *tensors, stride, "same", groups=3, activation=activation) == (1, 2)


@pytest.mark.parametrize(
    ("width", "activation", "gated", "backward"),
    [(4, "silu", False, 2), (4, "silu", True, 2), (11, None, False, 2), (11, "silu", True, 3)],
)
def test_the_launches_of_a_causal_convolution(shaders, launches, width, activation, gated, backward):
    x, w, b, state, *gates = trained(
        shaders, (1, 3, 20), (3, width), (3,), (2, 3, width - 1), *[(1, 3, 20)] * 3
    )
    options = {"initial_state": state, "cu_seqlens": indices(shaders, 0, 7, 18), "activation": activation}
    options |= dict(zip(("pre_gate", "post_gate", "residual"), gates * gated, strict=False))
    assert launches(causal_conv1d, x, w, b, **options) == (1, backward)


def test_an_update_is_one_launch(shaders, launches):
    x, state, w = shaders.randn(1, 3, 40), shaders.randn(4, 3, 5), shaders.randn(3, 4)
    pool = {"state_indices": indices(shaders, 1, 1), "write_indices": indices(shaders, 0, 2)}
    pool |= {"cu_seqlens": indices(shaders, 0, 1, 38), "rewind": indices(shaders, 2, 0)}
    assert launches(causal_conv1d_update, x, state, w, pre_gate=x, post_gate=x, residual=x, **pool) == (1, 0)
    tree = {"state_indices": indices(shaders, 1), "parents": indices(shaders, [-1, 0, 0, 1])}
    assert launches(causal_conv1d_update, x[..., :4], state, w, **tree) == (1, 0)


@both_layouts
@pytest.mark.parametrize(
    ("size", "taps", "stride", "dilation", "most_loads"),
    [
        ((64,), (7,), 1, 1, 2.5),
        ((64,), (3,), 1, 4, 1.5),
        ((16, 16), (3, 3), 1, 1, 3.75),
        ((16, 16), (3, 3), 2, 1, 6.4),
        ((16, 16), (7, 7), 1, 1, 12.25),
        ((4, 8, 8), (3, 3, 3), 1, 1, 11.25),
    ],
    ids=str,
)
def test_depthwise_threads_reuse_inputs_and_follow_memory(
    watching, layout, size, taps, stride, dilation, most_loads
):
    x, w = LAYOUTS[layout](torch.randn(1, 32, *size)), torch.randn(32, 1, *taps)
    y = getattr(convops, f"conv{len(size)}d")(x, w, None, stride, "same", dilation, 32)
    assert watching.seen["input"].reads / y.numel() <= most_loads < w[0].numel()
    assert (watching.writers("output").diff().abs() <= 1).float().mean() >= 0.75


@pytest.mark.parametrize(
    ("taps", "stride", "activation", "input_loads", "grad_loads"),
    [
        ((4,), 1, None, 1, 1.4),
        ((4,), 1, "silu", 1.75, 1.4),
        ((3, 3), 1, None, 1, 2.25),
        ((3, 3), 1, "silu", 4, 2.25),
        ((3, 3), 2, None, 1, 1.9),
        ((3, 3), 2, "silu", 2.4, 1.9),
    ],
    ids=str,
)
def test_a_fused_backward_reuses_what_it_loads(watching, taps, stride, activation, input_loads, grad_loads):
    x, w = (
        torch.randn(1, 2, *[48] * len(taps), requires_grad=True),
        torch.randn(2, 1, *taps, requires_grad=True),
    )
    y = getattr(convops, f"conv{len(taps)}d")(x, w, None, stride, "same", groups=2, activation=activation)
    y.backward(torch.ones_like(y))
    assert watching.seen["input"].reads / x.numel() <= input_loads
    assert watching.seen["grad_output"].reads / y.numel() <= grad_loads


@both_layouts
@pytest.mark.parametrize("packed", [False, True])
def test_a_long_prefill_on_a_pool_is_tiled_as_the_forward_is(watching, layout, packed):
    x, w = LAYOUTS[layout](torch.randn(1, 4, 400)), torch.randn(4, 4)
    cu_seqlens = torch.tensor([0, 1, 300, 400], dtype=torch.int32) if packed else None
    causal_conv1d(x, w, cu_seqlens=cu_seqlens)
    loads = watching.seen["input"].reads
    causal_conv1d_update(x, torch.zeros(3 if packed else 1, 4, 3), w, cu_seqlens=cu_seqlens)
    assert watching.writers("output").bincount().max() == 8
    assert watching.seen["input"].reads <= 1.1 * loads
