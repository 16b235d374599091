"""Published image and audio models give stock's results on the dense kernels."""

from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from skimage import data

import convops
from convops.cpu.dense import plans
from convops.ops import shortcut
from convops.testing.compare import assert_near
from tests.models.test_pretrained import vowel

pytestmark = [pytest.mark.models, pytest.mark.slow]


@pytest.fixture
def planned():
    """Counts the problems that get a launch of the dense kernels."""
    shortcut.forget()
    with mock.patch.object(plans, "launcher", wraps=plans.launcher) as launcher:
        yield launcher


@torch.no_grad()
def test_resnet18_gives_stocks_classes_on_photographs(planned):
    photographs = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    pixels = (torch.from_numpy(photograph).permute(2, 0, 1)[None] / 255 for photograph in photographs)
    images = (torch.cat([F.interpolate(image, (224, 224), mode="area") for image in pixels]) - 0.45) / 0.225
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    expected = model(images)
    convops.convert(model, layers="faster")
    logits = model(images)
    assert planned.call_count >= 4
    assert_near(logits, expected)
    assert torch.equal(logits.topk(5).indices, expected.topk(5).indices)


@torch.no_grad()
def test_mimis_decoder_gives_stocks_audio(planned):
    model = transformers.MimiModel.from_pretrained("kyutai/mimi").eval()
    sound = F.pad(vowel(1.5), (6000, 6000))  # with silence on both sides
    codes = model.encode(sound[None, None]).audio_codes
    expected = model.decode(codes).audio_values
    convops.convert(model)
    assert_near(model.decode(codes).audio_values, expected)
    assert planned.call_count >= 4
