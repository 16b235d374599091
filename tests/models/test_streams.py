"""Other libraries' causal models, with their convolutions swapped for stream layers, against themselves."""

import copy

import pytest
import torch
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from transformers.models.mimi import modeling_mimi as mimi

import convops
from convops.testing.compare import assert_near
from tests.models.test_pretrained import vowel

pytestmark = [pytest.mark.models, pytest.mark.slow]


def stream_layer(module):
    if isinstance(module, wan.WanCausalConv3d):
        conv, kind, options = module, convops.nn.StreamConv3d, {}
    elif isinstance(module, mimi.MimiConv1d):
        start = {"constant": "zeros", "replicate": "replicate"}[module.pad_mode]
        conv, kind, options = module.conv, convops.nn.StreamConv1d, {"start": start}
    elif isinstance(module, mimi.MimiConvTranspose1d):
        conv, kind, options = module.conv, convops.nn.StreamConvTranspose1d, {}
    else:
        return None
    options |= {"dilation": conv.dilation, "groups": conv.groups, "bias": conv.bias is not None}
    layer = kind(conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, **options, device="meta")
    layer.load_state_dict(conv.state_dict(), assign=True)
    return layer


def streamed(model):
    """A twin that shares its weights."""
    twin = copy.deepcopy(model, {id(p): p for p in model.parameters()})
    for name, module in list(twin.named_modules()):
        if (layer := stream_layer(module)) is not None:
            twin.set_submodule(name, layer)
    return twin


def assert_streams(model, x, lengths, gradient=False):
    x, twin = x.detach().requires_grad_(gradient), streamed(model)
    with torch.set_grad_enabled(gradient), convops.stream(twin):
        found, expected = torch.cat([twin(chunk) for chunk in x.split(lengths, 2)], 2), model(x)
    assert_near(found, expected)
    if gradient:
        grad = torch.randn_like(found)
        assert_near(*(torch.autograd.grad(y, x, grad)[0] for y in (found, expected)))
    return expected


def test_mimis_encoder_and_decoder_with_its_published_weights():
    model = mimi.MimiModel.from_pretrained("kyutai/mimi").eval()
    parts = {type(part): part for part in model.modules()}
    parts |= {name.rpartition(".")[2]: part for name, part in model.named_modules()}
    encoder = torch.nn.Sequential(parts[mimi.MimiEncoder], parts["downsample"])
    decoder = torch.nn.Sequential(parts["upsample"], parts[mimi.MimiDecoder])
    latents = assert_streams(encoder, vowel(0.6)[None, None], [1, 0, 1919, 1920, 777, 4983])
    assert_streams(decoder, latents, [1, 0, 3, 1])


def test_wans_encoder_and_decoder_blocks():
    """They resample in time only where a cache is passed, which the next test does."""
    sizes = {"dim": 8, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 1}
    encoder = wan.WanEncoder3d(**sizes, temperal_downsample=[False])
    latents = assert_streams(encoder, torch.randn(1, 3, 7, 12, 10), [1, 4, 2], gradient=True)
    assert_streams(wan.WanDecoder3d(**sizes, temperal_upsample=[False]), latents, [2, 1, 4], gradient=True)


@torch.no_grad()
def test_wans_downsampling_in_time_takes_its_first_frame_as_a_state():
    block, x, cache = wan.WanResample(4, "downsample3d"), torch.randn(1, 4, 9, 8, 6), [None]
    _, *expected = (block(chunk, cache, [0]) for chunk in x.split([1, 4, 4], 2))
    (state, *chunks), found = block(x).split([1, 3, 1, 4], 2), []
    for chunk in chunks:
        output, state = convops.stream_conv(chunk, *block.time_conv.parameters(), state, stride=(2, 1, 1))
        found.append(output)
    assert_near(torch.cat(found, 2), torch.cat(expected, 2))
