import copy
import functools
import inspect
import pickle
import sys
import textwrap

import pytest
import torch
import transformers

import convops
from convops.core.torch_private import tree_map_only
from convops.testing.compare import assert_near
from tests.routes import recorded_ops

pytestmark = [
    pytest.mark.models,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="transformers 5.27 needs Python 3.11"),
]

_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
CONFIGURATIONS = {
    "mamba": {"state_size": 4, "initializer_range": 0.5},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    "lfm2": {**_ATTENTION, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "qwen3_next": {
        **_ATTENTION,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 8,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mlp_only_layers": [0, 1],
    },
}
every_model = pytest.mark.parametrize("name", CONFIGURATIONS)


def twins(name, **changes):
    """A stock model, and a copy that runs on convops. Large weights make the convolution matter."""
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(name, **sizes | CONFIGURATIONS[name] | changes)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    ours = copy.deepcopy(stock)
    assert convops.compat.transformers.apply(ours).converted
    return ours, stock


def tokens(*shape):
    return torch.randint(3, 50, shape)


@every_model
@pytest.mark.parametrize("length", [2, 9])
@torch.no_grad()
def test_prefill_and_generate(name, length):
    (ours, stock), prompt = twins(name), tokens(2, length)
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    with recorded_ops() as ran:
        generated = ours.generate(prompt, **options)
    assert ran["causal_update"] == 3 * ran["causal_forward"] > 0
    with recorded_ops() as ran:
        expected = stock.generate(prompt, **options)
    assert not any(op.startswith("causal") for op in ran)
    assert torch.equal(generated.sequences, expected.sequences)
    assert_near(torch.stack(generated.logits), torch.stack(expected.logits), 1e-4)
    assert_near(ours(prompt).logits, stock(prompt).logits, 1e-4)


@every_model
def test_training(name):
    (ours, stock), batch = twins(name), tokens(2, 9)
    with recorded_ops() as ran:
        for model in (ours, stock):
            model.train()(batch, labels=batch, use_cache=False).loss.backward()
    assert ran["causal_gated_backward" if name == "lfm2" else "causal_backward"] == ran["causal_forward"] > 0
    for got, wanted in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_near(got.grad, wanted.grad, 1e-3)


@pytest.mark.parametrize("lengths", [(2, 1, 1, 4), (5, 2, 1)])
@torch.no_grad()
def test_lfm2s_gates_join_the_convolution_and_its_cache_is_stocks(lengths):
    models, caches = twins("lfm2", conv_bias=True), []
    for model in models:
        caches.append(cache := transformers.DynamicCache(config=model.config))
        for chunk in torch.arange(3, 3 + 2 * sum(lengths)).view(2, -1).split(lengths, 1):
            model(chunk, past_key_values=cache)
    ours, stock = (cache.layers[0] for cache in caches)
    assert_near(ours.conv_states[0], stock.conv_states[0])
    assert ours.cumulative_length_linear == stock.cumulative_length_linear == sum(lengths)
    for length, op in ((1, "causal_update"), (6, "causal_forward")):
        x, (mixer, twin) = torch.randn(2, length, 16), (model.model.layers[0].conv for model in models)
        (step,) = convops.explain(lambda x: mixer(x, caches[0]), x).steps[:1]  # noqa: B023
        assert step.op == op and step.problem.pre_gate and step.problem.post_gate
        mask = torch.ones(2, length).triu()
        assert_near(mixer(x, caches[0], mask), twin(x, caches[1], mask))


@torch.no_grad()
def test_lfm2_still_takes_back_rejected_drafts():
    (ours, stock), prompt = twins("lfm2"), torch.tensor([[5, 6, 7, 5, 6, 8, 5, 6]])
    options = {"max_new_tokens": 5, "prompt_lookup_num_tokens": 3}
    assert torch.equal(ours.generate(prompt, **options), stock.generate(prompt, **options))


def packed(lengths):
    return {
        "seq_idx": torch.tensor([[i for i, n in enumerate(lengths) for _ in range(n)]], dtype=torch.int32),
        "position_ids": torch.tensor([[i for n in lengths for i in range(n)]]),
    }


def one_sequence_at_a_time(scan, lengths):
    """Stands in for a scan that keeps sequences apart, which transformers has on a GPU only."""

    def run(*args, seq_idx=None, **kwargs):
        if seq_idx is None:
            return scan(*args, **kwargs)
        results = []
        for i in range(len(lengths)):
            own = tree_map_only(
                torch.Tensor, lambda t, i=i: t.split(lengths, 1)[i] if t.dim() > 2 else t, (args, kwargs)
            )
            results.append(scan(*own[0], **own[1]))
        if isinstance(results[0], tuple):
            return torch.cat([result[0] for result in results], 1), None
        return torch.cat(results, 1)

    return run


@pytest.mark.parametrize(
    ("name", "scan"),
    [("lfm2", None), ("mamba2", "mamba2_chunk_scan"), ("qwen3_next", "torch_chunk_gated_delta_rule")],
)
@torch.no_grad()
def test_packed_input_equals_its_sequences_alone(name, scan, monkeypatch):
    (ours, stock), lengths, batch = twins(name), (5, 1, 4), tokens(1, 10)
    alone = [stock(sequence).logits for sequence in batch.split(lengths, 1)]
    if scan is not None:
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            ours(batch, use_cache=False, **packed(lengths))
        source = sys.modules[type(ours).__module__]
        monkeypatch.setattr(source, scan, one_sequence_at_a_time(getattr(source, scan), lengths))
    assert_near(ours(batch, use_cache=False, **packed(lengths)).logits, torch.cat(alone, 1), 1e-4)


@torch.no_grad()
def test_mamba_drops_seq_idx_with_or_without_us():
    (ours, stock), batch = twins("mamba"), tokens(1, 10)
    for model in (ours, stock):
        assert_near(model(batch, **packed((6, 4))).logits, stock(batch).logits, 1e-4)


@torch.no_grad()
def test_packed_input_continues_a_cache():
    (ours, _), start, rest = twins("lfm2"), tokens(1, 4), tokens(1, 5)
    ids = torch.zeros(1, 5, dtype=torch.int32)
    continued = ours(rest, past_key_values=ours(start).past_key_values, seq_idx=ids).logits
    assert_near(continued, ours(torch.cat([start, rest], 1)).logits[:, 4:], 1e-4)


@pytest.mark.parametrize("activation", ["gelu_new", "mish"])
@torch.no_grad()
def test_other_activations(activation):
    (ours, stock), prompt = twins("mamba", hidden_act=activation), tokens(1, 6)
    assert_near(ours(prompt).logits, stock(prompt).logits, 1e-4)


@torch.no_grad()
def test_it_survives_copying_pickling_and_compiling():
    (ours, stock), prompt = twins("lfm2"), tokens(1, 6)
    expected, graphs = stock(prompt).logits, []
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with recorded_ops() as ran:
            assert_near(twin(prompt).logits, expected, 1e-4)
        assert ran["causal_forward"]

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    assert_near(
        torch.compile(ours, fullgraph=True, backend=backend)(prompt, use_cache=False).logits, expected, 1e-4
    )
    assert "convops.causal_conv1d" in graphs[0]


def test_a_model_with_nothing_to_replace_is_refused():
    with pytest.raises(RuntimeError, match=r"Conv1d has no causal convolution .* use convops\.convert"):
        convops.compat.transformers.apply(torch.nn.Conv1d(1, 1, 1))


@pytest.mark.parametrize("records_prefill", [False, True])
def test_backward_through_a_cached_step(records_prefill):
    models, start, token = twins("lfm2"), tokens(2, 4), tokens(2, 1)
    for model in models:
        with torch.set_grad_enabled(records_prefill):
            cache = model(start, use_cache=True).past_key_values
        sum(model(token, past_key_values=cache).logits.square().sum() for _ in range(2)).backward()
    for got, wanted in zip(*(model.parameters() for model in models), strict=True):
        assert_near(got.grad, wanted.grad, 1e-3)


@pytest.mark.parametrize(("cached", "lengths"), [(4, (2, 3)), (4, (0, 2, 3)), (0, (1, 1))])
@torch.no_grad()
def test_cu_seqlens_is_shifted_past_the_cached_columns(cached, lengths):
    (ours, _), start, rest = twins("lfm2"), tokens(1, cached), tokens(1, sum(lengths))
    logits = []
    for packing in (
        {"seq_idx": packed(lengths)["seq_idx"]},
        {"cu_seqlens": torch.tensor([0, *lengths]).cumsum(0)},
    ):
        cache = ours(start).past_key_values if cached else None
        logits.append(ours(rest, past_key_values=cache, use_cache=True, **packing).logits)
    assert_near(*logits)


@pytest.mark.parametrize(("name", "mixers"), [("mamba", 2), ("lfm2", 1)])
@torch.no_grad()
def test_convert_points_to_apply_and_revert_undoes_it(name, mixers):
    (ours, stock), prompt = twins(name), tokens(1, 4)
    report = convops.convert(stock)
    assert not report.converted and len(report.skipped) == mixers
    assert all("convops.compat.transformers.apply" in reason for reason in report.skipped.values())
    twin = copy.deepcopy(ours)
    convops.revert(ours)
    assert not convops.explain(ours, prompt).steps and convops.explain(twin, prompt).steps
    assert torch.equal(ours(prompt).logits, stock(prompt).logits)
    convops.compat.transformers.apply(ours)
    assert convops.explain(ours, prompt).steps


def wrapped(function):
    return functools.wraps(function, updated=())(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def edited(function):
    """The same names in the same order, as if in its own file."""
    function, scope = inspect.unwrap(function), {}
    source = textwrap.dedent(inspect.getsource(function)).replace("B * x", "B + x")
    exec(compile(source, function.__code__.co_filename, "exec"), function.__globals__, scope)
    return scope["forward"]


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    ("name", "patch"), [("forward", wrapped), ("forward", edited), ("causal_conv1d_fn", wrapped)]
)
@torch.no_grad()
def test_a_patch_of_lfm2s_forward_is_kept(monkeypatch, name, patch, is_early):
    (ours, stock), prompt = twins("lfm2"), tokens(1, 6)
    cls, before = type(stock.model.layers[0].conv), stock(prompt).logits
    holder = cls if name == "forward" else sys.modules[cls.__module__]
    monkeypatch.setattr(holder, name, patch(getattr(holder, name)))
    if is_early:
        report = convops.compat.transformers.apply(ours := copy.deepcopy(stock))
        assert "forward is patched" in report.skipped["model.layers.0.conv"]
    expected = stock(prompt).logits
    assert not torch.allclose(expected, before, atol=1e-2)
    assert_near(ours(prompt).logits, expected, 1e-4)


@torch.no_grad()
def test_choosing_kernels_anew_leaves_ours_in_place():
    import kernels

    (ours, _), prompt = twins("mamba"), tokens(1, 4)
    with kernels.use_kernel_mapping({}, inherit_mapping=False):  # as `train()` does, with no download
        kernels.kernelize(ours, mode=kernels.Mode.TRAINING, device="cpu")
    assert convops.explain(ours, prompt).steps


def test_a_cu_seqlens_that_leaves_out_tokens_is_refused():
    ours, _ = twins("lfm2")
    with pytest.raises(RuntimeError, match="cu_seqlens must end at the number of new tokens"):
        ours(tokens(1, 6), cu_seqlens=torch.tensor([0, 2, 4]))
