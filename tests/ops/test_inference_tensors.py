"""Tensors made under inference mode are taken and refused as stock takes and refuses them."""

import pytest
import torch

import convops
from convops.testing import reference
from convops.testing.compare import assert_near


def made_in_inference(tensor):
    with torch.inference_mode():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def assert_trains(name, arguments, role):
    """Twice, since the second call takes the shortcut."""
    leaves = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor) and v.requires_grad}
    expected = torch.autograd.grad(reference(name, **arguments).square().sum(), list(leaves.values()))
    given = {**arguments, role: made_in_inference(arguments[role])}
    for _ in range(2):
        loss = getattr(convops, name)(**given).square().sum()
        for found, wanted in zip(
            torch.autograd.grad(loss, [given[k] for k in leaves]), expected, strict=True
        ):
            assert_near(found, wanted.double())


def trainable(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("role", ["bias", "residual", "input"])
def test_a_convolution_trains_with_what_stock_does_not_save(role, activation, groups):
    arguments = {"input": trainable(2, 4, 8), "weight": trainable(4, 4 // groups, 2), "bias": trainable(4)}
    arguments |= {"padding": "same", "groups": groups, "activation": activation}
    if role == "residual":
        arguments["residual"] = trainable(2, 4, 8)
    assert_trains("conv1d", arguments, role)


@pytest.mark.parametrize(
    "role", ["input", "bias", "initial_state", "cu_seqlens", "seq_idx", "pre_gate", "residual"]
)
def test_a_causal_convolution_trains_with_any_but_its_weight(role):
    arguments = {"input": trainable(1, 4, 8), "weight": trainable(4, 3), "bias": trainable(4)}
    arguments |= {"initial_state": trainable(1, 4, 2), "activation": "silu"}
    more = {"cu_seqlens": torch.tensor([0, 8]), "seq_idx": torch.arange(8)[None] // 3}
    more |= {"pre_gate": trainable(1, 4, 8), "residual": trainable(1, 4, 8)}
    assert_trains("causal_conv1d", arguments | ({role: more[role]} if role in more else {}), role)


@pytest.mark.parametrize("convolve", [torch.nn.functional.conv1d, convops.conv1d])
@pytest.mark.parametrize("at", [0, 1])
def test_what_stock_saves_is_refused(convolve, at):
    args = [trainable(2, 4, 8), trainable(4, 1, 3)]
    args[at] = made_in_inference(args[at])
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        convolve(*args, padding=1, groups=4)


def test_an_inference_state_is_written_in_inference_mode_only(target):
    x, w, state = target.randn(2, 4), target.randn(4, 3), made_in_inference(target.randn(2, 4, 2))
    for update in (convops.causal_conv1d_update, torch.ops.convops.causal_conv1d_update) * 2:
        with torch.inference_mode():
            update(x, state, w)
        before = state.clone()
        with torch.no_grad(), pytest.raises(RuntimeError, match="state is an inference tensor"):
            update(x + 1, state, w)
        assert torch.equal(state, before)
