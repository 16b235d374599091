"""`apply` on a tiny model of each architecture in the installed transformers that has the causal hooks."""

import copy
import dataclasses
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

import convops
from convops.testing.compare import assert_near
from tests.routes import recorded_ops

pytestmark = [pytest.mark.models, pytest.mark.slow]

ARCHITECTURES = sorted(
    path.parent.name
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if b"def causal_conv1d_forward(" in path.read_bytes()
)
# The first pattern that matches a size's name gives its value; any other size is at most 8.
SIZES = {
    r"(unpadded_)?vocab_size": 50,
    r"hidden_size": 16,
    r"max_position_embeddings|.*(budget|extent|topk|floor|rate)": 64,
    r"mamba_d_ssm|attention_hidden_size": 32,
    r"mamba_(n|num)_heads|n_mamba_heads|num_heads": 4,
    r".*_heads|num_experts_per_tok|num_hidden_layers": 2,
    r"n_groups?|topk_group": 1,
}
# What a model needs, beyond small sizes, to be valid and to have a convolution in its first layers.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SHORT = {"layer_types": ["conv", "full_attention"]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": _HYBRID,
    "inkling2_loop": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "jamba": {"attn_layer_offset": 1},
    "lfm2": _SHORT,
    "lfm2_moe": _SHORT,
    "liquid_codec": {"layer_types": ["conv", "sliding_attention"], "n_fft": 16, "hop_length": 4},
    "nemotron_h": {"layers_block_type": _HYBRID["layer_types"]},
    "qwen4": _INDEXER,
    "qwen4_exp": _INDEXER | {"ple_layer_ids": [1], "eos_token_id": 1},
    "qwen4_moe": _INDEXER | {"ple_layer_ids": [1], "eos_token_id": 1},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}


def tiny(name):
    cls = next(
        CONFIG_MAPPING[name + part]
        for part in ("_text", "_decoder", "")
        if name + part in CONFIG_MAPPING_NAMES
    )
    default, options = cls(), {"initializer_range": 0.2}
    for field in dataclasses.fields(cls):
        value = getattr(default, field.name, None)
        if field.name.endswith("token_id"):
            options[field.name] = None
        elif type(value) is int and type(field.default) is int:
            sizes = (n for pattern, n in SIZES.items() if re.fullmatch(pattern, field.name))
            options[field.name] = next(sizes, min(value, 8))
        elif isinstance(value, list) and field.name in ("layer_types", "layers_block_type"):
            options[field.name] = (list(dict.fromkeys(value)) * 2)[:2]
    return transformers.AutoModel.from_config(cls(**options | CHANGES.get(name, {}))).eval()


def step(model, tokens):
    """A training step, and then a prefill, one decoded token and three more on the same cache."""
    outputs = [model(tokens, use_cache=False)[0]]
    outputs[0].square().mean(1).sum().backward()
    cache = {}
    with torch.no_grad():
        for chunk in () if tokens.is_floating_point() else tokens.split([5, 1, 3], 1):
            result = model(chunk, use_cache=True, **cache)
            outputs.append(result[0])
            cache = {key: result[key] for key in ("past_key_values", "cache_params") if key in result}
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat(outputs, 1), torch.cat(grads)


def test_the_scan_finds_the_known_architectures():
    assert {"mamba", "mamba2", "lfm2", "qwen3_next", "jamba"} <= set(ARCHITECTURES)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_apply_changes_no_result(name):
    stock, tokens = tiny(name), torch.randint(3, 50, (2, 9))
    if stock.main_input_name == "latents":  # an audio codec, which decodes no single tokens
        tokens = torch.randn(2, stock.config.num_codebooks * stock.config.codebook_dim, 3)
    ours = copy.deepcopy(stock)
    mixers = convops.compat.transformers.apply(ours).converted
    with recorded_ops() as ran:
        actual = step(ours, tokens)
    backward = "causal_gated_backward" if name.startswith(("lfm", "liquid")) else "causal_backward"
    assert min(ran["causal_forward"], ran[backward]) >= len(mixers)
    assert ran["causal_update"] or tokens.is_floating_point()
    for got, wanted in zip(actual, step(stock, tokens), strict=True):
        assert_near(got, wanted, 1e-3)

    report = convops.convert(stock)
    unused = [layer for layer, reason in report.skipped.items() if "transformers.apply" in reason]
    assert {layer.rpartition(".")[0] for layer in unused} == set(mixers)
    convops.revert(ours)
    with recorded_ops() as ran, torch.no_grad():
        ours(tokens, use_cache=False)
    assert not ran["causal_forward"]
