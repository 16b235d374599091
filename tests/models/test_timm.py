import copy
import functools
import itertools
import sys

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import std_conv
from timm.layers.conv2d_same import Conv2dSame, Conv2dSameExport

import convops
from convops.testing.compare import assert_near
from tests.routes import recorded_ops

pytestmark = pytest.mark.models

# Each family's own blocks, in few and narrow stages.
MODELS = {
    "efficientnet": lambda: timm.create_model("test_efficientnet", pad_type="same", num_classes=5),
    "convnext": lambda: timm.create_model(
        "test_convnext", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=0.5, num_classes=5
    ),
    "mobilenetv3": lambda: timm.create_model("mobilenetv3_small_050", num_classes=5),
}


@pytest.mark.parametrize(
    "cls",
    [
        Conv2dSame,
        Conv2dSameExport,
        std_conv.StdConv2d,
        std_conv.StdConv2dSame,
        std_conv.ScaledStdConv2d,
        std_conv.ScaledStdConv2dSame,
    ],
)
@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2, "groups": 2}])
def test_timms_layers_have_adapters_that_fold_the_padding_in(cls, options):
    stock, x = cls(4, 6, 3, **options), torch.randn(2, 4, 10, 9)
    layer = copy.deepcopy(stock)
    assert convops.convert(layer).converted and isinstance(layer, cls)
    with recorded_ops() as ran:
        output = layer(x)
    assert ran["conv_forward"] == 1 and not ran["constant_pad_nd"]
    assert_near(output, expected := stock(x))
    grad = torch.randn_like(output)
    found, known = (
        torch.autograd.grad(y, list(m.parameters()), grad) for y, m in ((output, layer), (expected, stock))
    )
    for got, wanted in zip(found, known, strict=True):
        assert_near(got, wanted)
    convops.revert(layer)
    assert type(layer) is cls


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("name", ["forward", "conv2d_same", "pad_same"])
def test_a_patch_of_timms_forward_or_of_its_helpers_is_kept(monkeypatch, name, is_early):
    layer, x = Conv2dSame(2, 2, 3, 2, bias=False), torch.randn(1, 2, 6, 6)
    holder, expected = Conv2dSame if name == "forward" else sys.modules[Conv2dSame.__module__], layer(x)
    original = getattr(holder, name)
    if not is_early:
        assert convops.convert(layer).converted
    monkeypatch.setattr(holder, name, functools.wraps(original)(lambda *args: 2 * original(*args)))
    if is_early:
        assert "Conv2dSame.forward is patched" in convops.convert(layer).skipped[""]
    assert_near(layer(x), 2 * expected)


def test_timms_layers_compile_whole_and_export_as_stocks():
    layer, x = std_conv.StdConv2dSame(2, 2, 3, 2), torch.randn(1, 2, 6, 6)
    expected = layer(x)
    convops.convert(layer)
    assert_near(torch.compile(layer, backend="eager", fullgraph=True)(x), expected)
    assert "convops" not in torch.export.export(layer, (x,)).graph_module.code


def losses(model, batches):
    optimizer, curve = torch.optim.SGD(model.parameters(), 0.003, momentum=0.5), []
    for images, labels in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    return torch.stack(curve)


def convnext_block():
    layers = torch.nn.Conv2d(3, 8, 4, 4), timm.models.convnext.ConvNeXtBlock(8, ls_init_value=0.5)
    return torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 5, 10), torch.nn.Flatten())


# Inductor takes most of a minute for a whole model, and aot_eager runs the same graphs of our ops.
@pytest.mark.parametrize(
    ("name", "backend"), [*itertools.product(MODELS, [None, "aot_eager"]), ("block", "inductor")]
)
@pytest.mark.slow
def test_training_follows_stocks_loss_curve(name, backend):
    stock = MODELS.get(name, convnext_block)()
    model = copy.deepcopy(stock)
    assert not convops.convert(model).skipped
    batches = [(torch.randn(8, 3, 40, 40), torch.arange(8) % 5)] * 5
    with recorded_ops() as ran, torch.no_grad():
        copy.deepcopy(model)(batches[0][0])
    assert ran["conv_forward"] and not ran["convolution"]
    expected = losses(stock, batches)
    assert expected[-1] < 0.99 * expected[0]
    runner = model if backend is None else torch.compile(model, fullgraph=True, backend=backend)
    torch.testing.assert_close(losses(runner, batches), expected, rtol=1e-3, atol=0)
