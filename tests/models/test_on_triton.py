"""Whole models with every convolution on the Triton kernels, emulated, beside stock."""

import copy

import pytest
import skimage.data
import timm
import torch
import torch.nn.functional as F

import convops
from convops.testing.compare import assert_near
from tests.routes import recorded_ops
from tests.targets import EMULATED_CUDA

pytestmark = [pytest.mark.models, pytest.mark.slow]

ESPRESSO = 967  # ImageNet's class


def photograph(model, size):
    """A cup of espresso, by Rachel Michetti (CC0), which comes with scikit-image."""
    image = torch.from_numpy(skimage.data.coffee()[:, 100:500]).movedim(-1, 0)[None] / 255
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    return (F.interpolate(image, size, mode="bilinear", antialias=True) - mean) / std


@torch.no_grad()
def test_a_pretrained_resnet_classifies_a_photograph():
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    image = photograph(model, 96)
    expected = model(image)
    assert len(convops.convert(model).converted) == 20
    assert_near(model(image), expected, 1e-4)
    with EMULATED_CUDA.active():
        steps = convops.explain(model, image).steps
        logits = model(image)
    assert [(step.device, step.kind) for step in steps if step.phase == "forward"] == [
        ("cuda", "native")
    ] * 20
    assert logits.argmax() == ESPRESSO
    assert_near(logits, expected, 1e-4)


def test_a_mobilenet_training_step_matches_stock():
    stock = timm.create_model("mobilenetv3_small_050", num_classes=5)
    model, images, labels = copy.deepcopy(stock), torch.randn(4, 3, 40, 40), torch.arange(4)
    convolutions = len(convops.convert(model).converted)
    with recorded_ops() as ran, torch.no_grad():
        copy.deepcopy(model)(images)
    assert (ran["conv_forward"], ran["convolution"]) == (convolutions, 0)
    with EMULATED_CUDA.active():
        logits = model(images)
        F.cross_entropy(logits, labels).backward()
    expected = stock(images)
    F.cross_entropy(expected, labels).backward()
    assert_near(logits, expected, 1e-4)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if ours.dim() == 4:
            assert_near(ours.grad, theirs.grad, 1e-3, name)
    assert_near(*(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock)), 1e-3)
