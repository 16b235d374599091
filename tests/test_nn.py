import copy
import doctest
import pickle

import pytest
import torch
import torch.nn.functional as F

import convops
from convops.testing import reference, sample_inputs
from convops.testing.compare import assert_near, tensors_in

STOCK_CALLS = [
    ("Conv1d", (4, 6, 3), {"stride": 2, "padding": 2, "groups": 2}),
    ("Conv1d", (4, 4, 4), {"padding": "same", "dilation": 3, "padding_mode": "circular"}),
    ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 2), 1, 2, False, "reflect"), {}),
    ("Conv3d", (4, 2, 2), {"padding": "valid", "dtype": torch.float64}),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2), {}),
    ("ConvTranspose2d", (4, 3, (3, 2)), {"stride": (2, 3), "dilation": 2, "bias": False}),
    ("ConvTranspose3d", (4, 2, 3), {"stride": 2, "padding": 1}),
]


def twins(name, *args, **kwargs):
    for library in (convops.nn, torch.nn):
        torch.manual_seed(1)
        yield getattr(library, name)(*args, **kwargs)


@pytest.mark.parametrize(("name", "args", "kwargs"), STOCK_CALLS)
def test_a_layer_is_initialised_printed_and_run_like_torchs(name, args, kwargs):
    ours, stock = twins(name, *args, **kwargs)
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 4, *[7] * int(name[-2]), dtype=ours.weight.dtype)
    assert convops.explain(ours, x).steps
    assert_near(ours(x), stock(x))
    assert_near(ours(x[0]), stock(x[0]))
    for layer in (ours, stock):
        layer(x).square().sum().backward()
    assert_near(ours.weight.grad, stock.weight.grad)


@pytest.mark.parametrize("padding", ["same", "same_lower", "causal", [[2, 0], [-1, 3]], ((1, 0), 2)], ids=str)
@pytest.mark.parametrize(("name", "op"), [("Conv2d", "conv2d"), ("ConvTranspose2d", "conv_transpose2d")])
def test_a_layer_takes_our_paddings_and_activations(name, op, padding):
    epilogue = {"activation": "leaky_relu", "negative_slope": 0.3}
    layer = getattr(convops.nn, name)(3, 5, 4, 2, padding, channels_last=True, **epilogue)
    x = torch.randn(2, 3, 9, 8)
    expected = reference(getattr(convops, op), x, layer.weight, layer.bias, 2, padding, **epilogue)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_near(twin(x), expected)
        assert twin(x).is_contiguous(memory_format=torch.channels_last)
    assert "activation=leaky_relu, negative_slope=0.3, channels_last=True" in repr(layer)


@pytest.mark.parametrize("size", [(9, 11), (10, 13), (2, 3, 10, 12)])
def test_output_size_picks_the_output_padding(size):
    ours, stock = twins("ConvTranspose2d", 2, 3, 3, stride=(2, 3), padding=(1, 2))
    x = torch.randn(2, 2, 5, 5)
    assert_near(ours(x, size), stock(x, size))


def test_output_size_with_our_paddings():
    x = torch.randn(1, 2, 5)
    assert convops.nn.ConvTranspose1d(2, 2, 3, 2, [(2, 0)])(x, output_size=[10]).shape == (1, 2, 10)
    same = convops.nn.ConvTranspose1d(2, 2, 3, 2, "same")
    assert same(x, output_size=[10]).shape == (1, 2, 10)
    with pytest.raises(ValueError, match=r"output size of 11 .* gives 10 to 10"):
        same(x, output_size=[11])
    with pytest.raises(ValueError, match="must have 1 or 3 values"):
        same(x, output_size=[2, 10])


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"padding": "full"}, "padding 'full' is not one of"),
        ({"activation": "mish"}, "activation 'mish' is not"),
    ],
)
def test_an_unknown_name_is_refused_when_the_layer_is_built(kwargs, message):
    with pytest.raises(ValueError, match=f"Conv2d: {message}"):
        convops.nn.Conv2d(2, 2, 3, **kwargs)


def test_the_causal_layer_is_a_depthwise_conv1d():
    torch.manual_seed(1)
    layer = convops.nn.CausalConv1d(6, 4, dilation=2, activation="silu")
    torch.manual_seed(1)
    stock = torch.nn.Conv1d(6, 6, 4, padding=6, dilation=2, groups=6)
    assert isinstance(layer, torch.nn.Conv1d)
    torch.testing.assert_close(layer.state_dict(), stock.state_dict(), rtol=0, atol=0)
    x = torch.randn(1, 6, 11)
    assert_near(layer(x), F.silu(stock(x)[..., :11]))
    apart = torch.cat([layer(x[..., :4]), layer(x[..., 4:])], 2)
    assert_near(layer(x, cu_seqlens=torch.tensor([0, 4, 11])), apart)
    assert_near(layer(x, seq_idx=torch.tensor([[0] * 4 + [1] * 7])), apart)


@torch.no_grad()
def test_the_causal_layer_decodes_what_it_would_prefill():
    layer, x = convops.nn.CausalConv1d(6, 3, dilation=2, activation="silu"), torch.randn(2, 6, 9)
    start, state = layer(x[..., :3], return_final_state=True)
    resumed, pool = layer(x[..., 3:], initial_state=state), state.flip(0)
    pieces = [start, layer.step(x[..., 3], state)[..., None], layer.step(x[..., 4:], state)]
    assert_near(torch.cat(pieces, 2), layer(x))
    assert_near(resumed, layer(x)[..., 3:])
    assert_near(layer.step(x[..., 3:], pool, state_indices=torch.tensor([1, 0])), resumed)


@torch.no_grad()
def test_the_causal_layer_takes_every_keyword_of_the_ops():
    layer = convops.nn.CausalConv1d(3, 3, bias=False)
    for op, method, samples in (
        ("causal_conv1d", layer, slice(-2, -1)),
        ("causal_conv1d_update", layer.step, slice(-2, None)),
    ):
        for (x, *state, _, _), kwargs in sample_inputs(op)[samples]:
            kwargs = {"residual": x} | kwargs
            expected, _ = reference(op, x, *state, layer.weight, **kwargs)
            assert_near(tensors_in(method(x, *state, **kwargs))[0], expected)


@pytest.mark.parametrize("name", convops.nn.__all__)
def test_the_example_in_a_docstring_runs(name):
    text, names = getattr(convops.nn, name).__doc__, {"torch": torch, "convops": convops}
    failed, attempted = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, "", 0)
    )
    assert attempted and not failed
