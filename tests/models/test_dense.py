"""Published image and audio models give stock's results on the dense kernels."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from skimage import data

import convops
from convops.testing.compare import assert_near
from tests.models.test_pretrained import vowel

pytestmark = [pytest.mark.models, pytest.mark.slow]


def on_dense_kernels(model, input):
    return sum(step.family == "dense" for step in convops.explain(model, input).steps)


@torch.no_grad()
def test_resnet18_gives_stocks_classes_on_photographs():
    photographs = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    pixels = (torch.from_numpy(photograph).permute(2, 0, 1)[None] / 255 for photograph in photographs)
    images = (torch.cat([F.interpolate(image, (224, 224), mode="area") for image in pixels]) - 0.45) / 0.225
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    expected = model(images)
    convops.convert(model, layers="faster")
    logits = model(images)
    assert on_dense_kernels(model, images) >= 6
    assert_near(logits, expected)
    assert torch.equal(logits.topk(5).indices, expected.topk(5).indices)


@torch.no_grad()
def test_mimis_decoder_gives_stocks_audio():
    model, latents = transformers.MimiModel.from_pretrained("kyutai/mimi").eval(), []
    model.decoder.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0]))
    sound = F.pad(vowel(1.5), (6000, 6000))  # with silence on both sides
    expected = model(sound[None, None]).audio_values
    convops.convert(model)
    assert on_dense_kernels(model.decoder, latents[0]) >= 4
    assert_near(model(sound[None, None]).audio_values, expected)
