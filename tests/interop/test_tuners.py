"""Tools that take a layer to be linear in its weight are right on one with an activation, or raise."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import convops
from convops.testing import reference
from convops.testing.compare import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")


def tuned(layer, method="LoraConfig", **options):
    import peft

    model = peft.get_peft_model(nn.Sequential(layer), getattr(peft, method)(target_modules=["0"], **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


@pytest.mark.models
@pytest.mark.parametrize(
    ("rank", "method", "options"),
    [
        (1, "LoraConfig", {}),
        (2, "LoraConfig", {"use_dora": True}),
        (3, "LoraConfig", {"lora_bias": True}),
        (2, "IA3Config", {"feedforward_modules": []}),
        (2, "HRAConfig", {"r": 2}),
    ],
)
def test_an_adapter_joins_before_the_activation_and_so_can_be_merged(rank, method, options):
    x, models = torch.randn(2, 4, *[5] * rank), []
    for library, keywords in ((convops.nn, {"activation": "gelu"}), (nn, {})):
        torch.manual_seed(1)
        models.append(
            tuned(getattr(library, f"Conv{rank}d")(4, 4, 3, padding=1, **keywords), method, **options)
        )
    ours, stock = models
    assert_near(ours(x), F.gelu(stock(x)))
    assert_near(copy.deepcopy(ours).merge_and_unload()(x), F.gelu(copy.deepcopy(stock).merge_and_unload()(x)))
    with ours.disable_adapter(), stock.disable_adapter():
        assert_near(ours(x), F.gelu(stock(x)))
    for model in models:
        model.merge_adapter()
    assert_near(ours(x), F.gelu(stock(x)))


@pytest.mark.models
@pytest.mark.parametrize("activation", [None, "silu"])
def test_lora_on_the_causal_layer(activation):
    layer, x = convops.nn.CausalConv1d(4, 3, dilation=2, activation=activation), torch.randn(2, 4, 9)
    model = tuned(layer, r=4, lora_alpha=4)
    wrapper = model.base_model.model[0]
    a, b = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
    weight = torch.eye(4)[..., None] * layer.weight + b * a
    expected = reference(convops.conv1d, x, weight, layer.bias, 1, "causal", 2, activation=activation)
    compiled = torch.compile(wrapper, backend="eager", fullgraph=True)
    for twin in (model, pickle.loads(pickle.dumps(wrapper)), compiled):
        assert_near(twin(x), expected)
    model(x).sum().backward()
    assert a.grad.any() and b.grad.any()
    with pytest.raises(RuntimeError, match="seq_idx cannot be given while peft wraps the layer"):
        wrapper(x, seq_idx=torch.zeros(2, 9, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="pre_gate cannot be given"):
        wrapper(x, pre_gate=x)


@pytest.mark.models
@pytest.mark.parametrize("activation", [None, "elu"])
def test_peft_is_refused_on_a_stream_layer(activation):
    with pytest.raises(RuntimeError, match="StreamConv1d: peft cannot adapt a stream layer"):
        tuned(convops.nn.StreamConv1d(2, 2, 3, activation=activation))


def test_the_causal_layer_refuses_a_conv1ds_arguments_from_anyone_else():
    with pytest.raises(TypeError):
        convops.nn.CausalConv1d(4, 4, 3)


@pytest.mark.models
def test_lora_on_a_converted_layer_and_what_cannot_be_made_right():
    class Doubled(convops.nn.Conv1d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(RuntimeError, match="apply the activation after a plain layer"):
        tuned(Doubled(2, 2, 3, activation="relu"))
    with pytest.raises(RuntimeError, match="only by one of lora"):
        tuned(convops.nn.Conv2d(2, 2, 3, activation="relu"), "LoHaConfig")
    layer, x = nn.Conv1d(2, 2, 3), torch.randn(1, 2, 5)
    convops.convert(layer)
    model = tuned(layer)
    assert_near(model(x), model.merge_and_unload()(x))
    layer.activation = "gelu"
    model = tuned(layer)
    assert_near(model(x), model.merge_and_unload()(x))


def with_batch_norm(layer):
    model = nn.Sequential(layer, nn.BatchNorm2d(4))
    model(torch.randn(2, 4, 5, 5))
    return model.eval()


@pytest.mark.parametrize("cls", [convops.nn.Conv2d, convops.nn.ConvTranspose2d])
def test_a_batch_norm_folds_into_a_plain_layer_only(cls):
    model, x = with_batch_norm(cls(4, 4, 3, padding="causal")), torch.randn(2, 4, 5, 5)
    assert_near(fuse_conv_bn_eval(*model, transpose=model[0].transposed)(x), model(x))
    model[0].activation = "relu"
    with pytest.raises(RuntimeError, match="cannot be folded into a layer with activation='relu'"):
        fuse_conv_bn_eval(*model, transpose=model[0].transposed)


def test_a_batch_norm_is_not_folded_past_a_converted_layers_activation():
    from torch.fx.experimental.optimization import fuse

    model, x = with_batch_norm(nn.Conv2d(4, 4, 3)), torch.randn(2, 4, 5, 5)
    convops.convert(model)
    model[0].activation = "relu"
    assert_near(fuse(model)(x), model(x))
    with pytest.raises(RuntimeError, match="cannot be folded"):
        fuse_conv_bn_eval(*model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tools_that_go_by_the_exact_type_raise_or_fold_nothing():
    from torch.fx.experimental.optimization import fuse

    model, x = with_batch_norm(convops.nn.Conv2d(4, 4, 3, activation="relu")), torch.randn(2, 4, 5, 5)
    assert_near(fuse(model)(x), model(x))
    with pytest.raises(AssertionError, match="did not find fuser method"):
        torch.ao.quantization.fuse_modules(model, ["0", "1"])
