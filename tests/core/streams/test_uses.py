"""Which state a layer gets: causal layers, layers that are used twice, and recomputations."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import convops
from convops import nn
from convops.testing import reference
from convops.testing.compare import assert_near
from tests.test_streaming import Step, run

recomputed = functools.partial(checkpoint, use_reentrant=False)


class Around(torch.nn.Module):
    """`function(layer, x)`"""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)

    def twice(self, x):
        return self.layer(self.layer(x).tanh())


@pytest.fixture(autouse=True)
def _without_earlier_graphs():
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(2, 2, 12, requires_grad=True)


def test_a_causal_layer_streams_with_its_gates_and_resets(x):
    layer, gate = nn.CausalConv1d(2, 3, dilation=2, activation="silu"), torch.randn_like(x)
    options = {"dilation": 2, "activation": "silu", "pre_gate": gate, "residual": x}
    expected, s = reference("causal_conv1d", x, *layer.parameters(), **options), convops.stream(layer)
    s(torch.randn(2, 2, 5))
    s.reset([0, 1])
    pairs = zip(x.split([1, 0, 4, 7], 2), gate.split([1, 0, 4, 7], 2), strict=True)
    assert_near(torch.cat([s(chunk, pre_gate=g, residual=chunk) for chunk, g in pairs], 2), expected)


@pytest.mark.parametrize(
    "own",
    [
        {"initial_state": torch.ones(1, 2, 2)},
        {"return_final_state": True},
        {"cu_seqlens": torch.tensor([0, 5, 12])},
        {"seq_idx": torch.arange(12)[None] // 5},
    ],
    ids=lambda own: next(iter(own)),
)
def test_a_causal_call_with_its_own_state_or_packing_stays_out_of_the_stream(x, own):
    layer = nn.CausalConv1d(2, 3)
    s = convops.stream(layer, {"": (state := torch.randn(1, 2, 2))})
    torch.testing.assert_close(s(x[:1], **own), layer(x[:1], **own))
    assert s.states[""] is state


@pytest.mark.parametrize(
    ("kind", "padding"), [(nn.Conv1d, "causal"), (nn.Conv1d, [(2, 0)]), (nn.ConvTranspose1d, [(0, 2)])]
)
def test_a_plain_layer_that_looks_back_is_refused(kind, padding):
    with pytest.raises(ValueError, match=r"layer '1' pads causally, .* use a stream layer"):
        convops.stream(torch.nn.Sequential(nn.StreamConv1d(2, 2, 3), kind(2, 2, 3, padding=padding)))


@pytest.mark.parametrize("form", ["call", "block"])
def test_a_layer_that_the_stream_does_not_know_is_refused_within_its_model_alone(x, form):
    model = torch.nn.Sequential(nn.StreamConv1d(2, 2, 3), nn.StreamConv1d(2, 2, 3))
    with convops.stream(model) as s:
        model[1] = stranger = nn.StreamConv1d(2, 2, 3)
        with pytest.raises(
            RuntimeError, match="Sequential: the model calls a StreamConv1d that was not among"
        ):
            (s if form == "call" else model)(x)
        assert not s.states
        assert_near(stranger(x), reference("stream_conv", x, *stranger.parameters())[0])


def test_a_fork_inside_a_checkpoint_is_refused_unless_its_stream_began_there(x):
    s = convops.stream(layer := nn.StreamConv1d(2, 2, 3))
    with pytest.raises(RuntimeError, match=r"forked inside a checkpoint, .* fork it outside"):
        recomputed(lambda x: s.fork()(x), x)
    output = recomputed(lambda x: run(convops.stream(layer).fork(), x, 5), x)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (output, layer(x))))


@pytest.mark.parametrize("kind", [nn.StreamConv1d, nn.StreamConvTranspose1d])
def test_a_layer_takes_a_slope(x, kind):
    options = {"activation": "leaky_relu", "negative_slope": 0.3}
    layer = kind(2, 2, 3, **options)
    expected, _ = reference(
        "stream_conv" + "_transpose" * layer.transposed, x, *layer.parameters(), **options
    )
    assert_near(run(convops.stream(layer), x, 5), expected)


def shared(how):
    layer = nn.StreamConv1d(2, 2, 3)
    if how == "listed":
        return torch.nn.Sequential(layer, torch.nn.Tanh(), torch.nn.Sequential(layer))
    if how == "recursive":
        model = Around(layer, lambda layer, x: layer(x) if x.shape[0] == 1 else model(layer(x).sum(0, True)))
        return model
    return Around(torch.nn.Sequential(layer), lambda block, x: block(block(x).tanh()))


@pytest.mark.parametrize("how", ["listed", "called", "recursive"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", ["call", "block"])
def test_each_use_of_a_layer_has_a_state(x, how, compiled, form):
    model = shared(how)
    call = torch.compile(model, backend="eager", fullgraph=True, dynamic=False) if compiled else model
    with torch.no_grad(), convops.stream(model) if form == "block" else contextlib.nullcontext():
        found = run(call if form == "block" else convops.stream(call), x, 4)
    assert_near(found, model(x))


@pytest.mark.parametrize("form", ["eager", "compiled block", "compiled call"])
@torch.no_grad()
def test_a_step_passes_on_the_state_of_each_use(x, form):
    def call(chunk, states):
        s = convops.stream(model, states)
        return s(chunk), s.states

    model, outputs, states = shared("listed"), [], {}
    step = call if form == "compiled call" else Step(model)
    step = step if form == "eager" else torch.compile(step, backend="eager", fullgraph=step is call)
    for chunk in x.split(6, 2):
        output, states = step(chunk, states)
        outputs.append(output)
    assert list(states) == ["0", "0#2"]
    assert_near(torch.cat(outputs, 2), model(x))


def test_a_method_streams_as_one_call(x):
    model = Around(nn.StreamConv1d(2, 2, 3), None)
    assert_near(run(convops.stream(model.twice), x, 5), model.twice(x))


def test_uses_that_cannot_be_told_apart_are_refused_and_change_nothing(x):
    model = Around(nn.StreamConv1d(2, 2, 3), lambda layer, x: layer(layer(x)) if x.shape[2] > 1 else layer(x))
    with convops.stream(model):
        head = model(x[..., :5])
        for call in (model, model.layer):
            with pytest.raises(RuntimeError, match="Around: layer 'layer' had 2 uses in the last call and 1"):
                call(x[..., :1])
        tail = model(x[..., 5:])
    assert_near(torch.cat([head, tail], 2), model(x))
    with convops.stream(model := shared("listed")):
        for part in (model[0], model[2]):
            with pytest.raises(RuntimeError, match=r"one layer is at \['0', '2\.0'\], .* holds them all"):
                part(x)


@torch.no_grad()
def test_blocks_that_are_compiled_one_by_one_share_their_graphs(x):
    counter = CompileCounter()
    blocks = [Around(nn.StreamConv1d(2, 2, 3), torch.nn.Module.__call__) for _ in range(4)]
    model = torch.nn.Sequential(*blocks)
    expected, chunks = model(x), [chunk.contiguous() for chunk in x.split(4, 2)]
    for block in blocks:
        block.compile(backend=counter, fullgraph=True)
    with convops.stream(model):
        assert_near(torch.cat([model(chunk) for chunk in chunks], 2), expected)
    assert counter.frame_count == 2


def assert_same_gradients(found, model, x, block=None):
    leaves, expected = (x, *model.parameters()), model(x)
    assert_near(found, expected)
    with block or contextlib.nullcontext():
        grads = torch.autograd.grad(found.sin().sum(), leaves)
    for pair in zip(grads, torch.autograd.grad(expected.sin().sum(), leaves), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("where", ["model", "stream", "within", "nested", "two chunks", "offloaded"])
def test_a_recomputation_sees_the_first_states_and_advances_nothing(x, where, backward_inside):
    def offloaded(chunk):
        with torch.autograd.graph.save_on_cpu():
            y = model(chunk)
        return y.tanh().atanh()

    model = torch.nn.Sequential(shared("listed"), nn.CausalConv1d(2, 3, activation="tanh"))
    model = Around(model, recomputed) if where in ("within", "nested") else model
    s = convops.stream(model)
    functions = {"stream": s, "two chunks": lambda chunk: run(model, chunk, 2), "offloaded": offloaded}
    with contextlib.nullcontext() if where == "stream" else s:
        step = model if where == "within" else functools.partial(recomputed, functions.get(where, model))
        found = run(step, x, [3, 1, 8])
    states = s.states
    assert_same_gradients(found, model, x, s if backward_inside else None)
    assert all(s.states[name] is state for name, state in states.items())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_the_whole_signal_ignores_a_stream_around_its_backward(x, reentrant):
    layer = nn.StreamConv1d(2, 2, 3)
    (expected,) = torch.autograd.grad(layer(x).sin().sum(), layer.weight)
    loss = checkpoint(layer, x, use_reentrant=reentrant).sin().sum()
    with convops.stream(layer, {"": torch.randn(2, 2, 2)}):
        loss.backward()
    assert_near(layer.weight.grad, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_stream_may_lie_wholly_inside_a_checkpoint(x, reentrant):
    model = shared("listed")
    (expected,) = torch.autograd.grad(model(x).sin().sum(), model[0].weight)
    checkpoint(lambda x: run(convops.stream(model), x, 5), x, use_reentrant=reentrant).sin().sum().backward()
    assert_near(model[0].weight.grad, expected)


def test_a_checkpoint_neither_needs_its_stream_nor_keeps_it_alive(x):
    model = shared("listed")
    with convops.stream(model) as s:
        found, stream = run(functools.partial(recomputed, model), x, 5), weakref.ref(s)
    del s
    gc.collect()
    assert stream() is None
    assert_same_gradients(found, model, x)


def test_a_checkpoint_inside_a_compiled_model(x):
    model = Around(torch.nn.Sequential(nn.StreamConv1d(2, 2, 3), torch.nn.Tanh()), recomputed)
    assert_same_gradients(run(convops.stream(torch.compile(model, backend="aot_eager")), x, 4), model, x)


def test_recomputations_that_cannot_be_right_are_refused(x):
    model = shared("listed")
    s, compiled = convops.stream(model), torch.compile(model, backend="eager")
    with pytest.raises(RuntimeError, match=r"stream of Sequential: .* use_reentrant=False"):
        checkpoint(s, x, use_reentrant=True)
    with s, pytest.raises(RuntimeError, match="compile around the checkpoint"):
        recomputed(compiled, x)
    with torch.no_grad():  # nothing will be computed again
        found = run(lambda chunk: checkpoint(s, chunk, use_reentrant=True), x, 5)
    assert_near(found, model(x))
