"""Published checkpoints give the same results after `convert`. They are downloaded on first use."""

import pytest
import torch
import transformers

import convops
from convops.testing.compare import assert_near
from tests.routes import recorded_ops

pytestmark = [pytest.mark.models, pytest.mark.slow]


def vowel(seconds):
    """A voiced sound at 16 kHz, whose pitch and loudness drift."""
    time = torch.arange(int(16000 * seconds)) / 16000
    phase = 2 * torch.pi * (120 * time + 20 * time**2)
    return sum(torch.sin(k * phase) / k for k in range(1, 12)) * torch.sin(torch.pi * time / seconds) / 4


@torch.no_grad()
def assert_unchanged_by_convert(model, run, convolutions):
    expected, keys = run(), list(model.state_dict())
    report = convops.convert(model)
    assert (len(report.converted), report.skipped) == (convolutions, {})
    with recorded_ops() as ran:
        logits = run()
    assert (ran["conv_forward"], ran["convolution"]) == (convolutions, 0)
    assert_near(logits, expected, 1e-4)
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert list(model.state_dict()) == keys


def test_whisper():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(vowel(2).numpy(), sampling_rate=16000, return_tensors="pt").input_features
    prompt = torch.tensor([[model.config.decoder_start_token_id, 50259, 50359, 50363]])
    assert_unchanged_by_convert(model, lambda: model(features, decoder_input_ids=prompt).logits, 2)


def test_wav2vec2_with_its_weight_normed_layer():
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    assert torch.nn.utils.parametrize.is_parametrized(model.wav2vec2.encoder.pos_conv_embed.conv)
    assert_unchanged_by_convert(model, lambda: model(vowel(1)[None]).logits, 8)
