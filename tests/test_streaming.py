"""The stream layers, and `convops.stream`."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import convops
from convops import nn
from convops.testing import reference
from convops.testing.compare import assert_near
from tests.test_export import in_onnx_runtime, lowered


@pytest.fixture
def codec():
    """Its stride is 6 in all."""
    return torch.nn.Sequential(
        torch.nn.Sequential(
            nn.StreamConv1d(2, 4, 4, 2, activation="elu"),
            nn.StreamConv1d(4, 4, 5, 3, start="replicate"),
            nn.StreamConv1d(4, 4, 1),
        ),
        nn.StreamConvTranspose1d(4, 2, 12, 6, groups=2),
    )


def run(model, x, lengths):
    return torch.cat([model(chunk) for chunk in x.split(lengths, 2)], 2)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_layer_is_torchs_with_a_stream(kind, rank):
    stock = getattr(torch.nn, f"{kind}{rank}d")(4, 6, 3, 2, groups=2)
    layer = getattr(nn, f"Stream{kind}{rank}d")(4, 6, 3, 2, 1, groups=2, activation="elu")
    layer.load_state_dict(stock.state_dict())
    x, op = torch.randn(2, 4, *(9, 5, 4)[:rank]), "stream_conv" + "_transpose" * layer.transposed
    expected, _ = reference(op, x, *stock.parameters(), stride=2, padding=1, groups=2, activation="elu")
    assert isinstance(layer, type(stock))
    with convops.stream(layer):
        assert_near(run(layer, x, [0, 3, 1, 5]), expected)
        assert list(layer.state_dict()) == ["weight", "bias"]
    assert_near(layer(x), expected)
    assert_near(layer(x[0]), expected[0])


def test_gradients_through_three_chunks_are_those_through_one(codec):
    x = torch.randn(2, 2, 30, requires_grad=True)
    with convops.stream(codec):
        streamed = run(codec, x, [7, 1, 22])
    grads = (torch.autograd.grad(y.sin().sum(), (x, *codec.parameters())) for y in (streamed, codec(x)))
    for pair in zip(*grads, strict=True):
        assert_near(*pair)


def test_detach_lets_each_chunk_have_its_own_backward(codec):
    x, outputs = torch.randn(2, 2, 24), []
    with convops.stream(codec) as s:
        for chunk in x.split(6, 2):
            outputs.append(codec(chunk))
            outputs[-1].sum().backward()
            s.detach()
    assert_near(torch.cat(outputs, 2), codec(x))


@pytest.mark.parametrize("rows", [None, 1, [2, -2], [], torch.tensor([True, False, True])], ids=str)
def test_reset_restarts_those_rows_and_no_others(codec, rows):
    first, then = torch.randn(3, 2, 12), torch.randn(3, 2, 18)
    expected, chosen = (
        codec(torch.cat([first, then], 2))[..., 12:].detach(),
        slice(None) if rows is None else rows,
    )
    expected[chosen], first[chosen] = codec(then).detach()[chosen], torch.nan
    with convops.stream(codec) as s:
        codec(first)
        s.reset(rows)
        assert_near(run(codec, then, [0, 1, 17]), expected)


def test_rows_may_be_reset_before_a_first_frame_and_in_inference_mode():
    layer, x = nn.StreamConv1d(2, 2, 3, start="replicate"), torch.randn(2, 2, 4, requires_grad=True)
    with convops.stream(layer, {"": x[..., :0]}) as s:
        with torch.inference_mode():
            s.reset([0])
            layer(torch.randn(2, 2, 4))
            s.reset([0, 1])
        streamed = layer(x)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (streamed, layer(x))))


def test_a_reset_that_is_refused_changes_nothing(codec):
    x = torch.randn(2, 2, 24)
    with convops.stream(codec) as s:
        head = codec(x[..., :8])
        with pytest.raises(RuntimeError, match=r"layer '0\.1' is 1 frames into a stride of 3"):
            s.reset([0])
        for rows, message in (
            ([2], "holds 2, but layer '0.0' has 2 rows"),
            ([True], "shape"),
            ([0.5], "indices"),
        ):
            with pytest.raises(ValueError, match=message):
                s.reset(rows)
        assert_near(torch.cat([head, codec(x[..., 8:])], 2), codec_alone := copy.deepcopy(codec)(x))
        codec(x[..., :1])
        s.reset([0, 1])  # all rows may leave in the middle of a stride
        assert_near(codec(x), codec_alone)


@pytest.mark.parametrize("called", ["", "0"])
def test_a_call_that_fails_in_a_later_layer_leaves_the_stream_as_it_was(codec, called):
    x, model = torch.randn(2, 2, 24), codec.get_submodule(called)
    with convops.stream(codec):
        head = model(x[..., :7])
        with codec[0][2].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(x)
        try:
            model(x[:1])
        except RuntimeError as error:
            assert "same batch size" in str(error)
            middle = model(x[..., 7:12])  # a call that succeeds while an exception is handled
        tail = model(x[..., 12:])
    assert_near(torch.cat([head, middle, tail], 2), model(x))


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interrupted_call_is_undone_when_it_leaves_the_block(codec, kind):
    def interrupt(*_):
        raise kind

    x, s = torch.randn(1, 2, 24), convops.stream(codec)
    with pytest.raises(kind), s:
        head = codec(x[..., :7])
        with codec[1].register_forward_pre_hook(interrupt):
            codec(x)
    with s:
        tail = codec(x[..., 7:])
    assert_near(torch.cat([head, tail], 2), codec(x))


def test_a_compiled_call_that_fails_after_a_graph_break_leaves_the_stream_as_it_was():
    class Broken(torch.nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            torch._dynamo.graph_break()
            return y.view(2, 4)

    model, x = Broken(nn.StreamConv1d(2, 2, 3)), torch.randn(1, 2, 8)
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad(), convops.stream(model):
        head = compiled(x[..., :4])
        with pytest.raises(RuntimeError, match="invalid for input of size"):
            compiled(x[..., :3])
        tail = compiled(x[..., 4:])
    assert_near(torch.cat([head, tail], 1), model[0](x[0]))


def test_explain_leaves_a_stream_as_it_was(codec):
    x = torch.randn(1, 2, 24)
    with convops.stream(codec):
        head = codec(x[..., :7])
        assert convops.explain(codec, x).steps
        tail = codec(x[..., 7:])
    assert_near(torch.cat([head, tail], 2), codec(x))


def test_streams_do_not_meet(codec):
    a, b = torch.randn(2, 1, 2, 24)

    def elsewhere():
        alone = codec(b)
        with convops.stream(codec):
            return alone, run(codec, b, 5)

    first, second = convops.stream(codec), convops.stream(codec)
    with first, ThreadPoolExecutor(1) as pool:
        head = codec(a[..., :7])
        others = pool.submit(elsewhere).result()
        with second:
            nested = run(codec, b, 7)
        with pytest.raises(RuntimeError, match="open already"):
            pool.submit(first.__enter__).result()
    with first:
        tail = codec(a[..., 7:])
    assert_near(torch.cat([head, tail], 2), codec(a))
    for found in (*others, nested):
        assert_near(found, codec(b))


def test_copies_and_pickles_take_no_state_and_a_stream_leaves_nothing_behind(codec):
    x, before = torch.randn(1, 2, 12), pickle.dumps(codec)
    with convops.stream(codec) as s:
        expected = codec(x).detach()
        for twin in (copy.deepcopy(codec), pickle.loads(pickle.dumps(codec))):
            assert_near(twin(x), expected)
    state = weakref.ref(s.states["1"])
    del s
    assert state() is None
    assert pickle.dumps(codec).count(b"streaming") == before.count(b"streaming") == 0


def test_a_weight_normed_layer_streams_and_copies():
    layer, x = torch.nn.utils.parametrizations.weight_norm(nn.StreamConv1d(2, 2, 3)), torch.randn(1, 2, 8)
    with convops.stream(layer):
        assert_near(run(layer, x, 3), copy.deepcopy(layer)(x))


@torch.no_grad()
def test_a_stream_holds_its_last_frames_and_nothing_else(codec):
    with convops.stream(codec) as s:
        for _ in range(3):
            chunk = torch.randn(1, 2, 600)
            earlier = [weakref.ref(t) for t in (chunk, *s.states.values())]
            codec(chunk)
            del chunk
            assert not any(ref() is not None for ref in earlier)
    sizes = {name: state.untyped_storage().nbytes() // 4 for name, state in s.states.items()}
    assert sizes == {"0.0": 2 * 2, "0.1": 4 * 2, "1": 4 * 1}


@pytest.mark.parametrize("frames", [1, 8])
def test_a_stream_with_gradients_keeps_no_chunk_beyond_its_reach(frames):
    class Gated(nn.CausalConv1d):
        def forward(self, x):
            return super().forward(x, pre_gate=x.sigmoid())

    model = torch.nn.Sequential(nn.StreamConv1d(2, 2, 3), Gated(2, 4), nn.StreamConvTranspose1d(2, 2, 6, 2))
    s, chunks = convops.stream(model), [torch.randn(1, 2, frames, requires_grad=True) for _ in range(12)]
    found, expected = torch.cat([s(chunk) for chunk in chunks], 2), model(torch.cat(chunks, 2))
    grads = (torch.autograd.grad(y.sin().sum(), (*chunks, *model.parameters())) for y in (found, expected))
    for pair in zip(*grads, strict=True):
        assert_near(*pair)
    first = weakref.ref(chunks[0])
    del chunks, found, expected
    assert first() is None


def test_bad_arguments_are_named(codec):
    for error, message, call in [
        (TypeError, "model is a list", lambda: convops.stream([codec])),
        (ValueError, "has no layer that carries a state", lambda: convops.stream(nn.Conv1d(1, 1, 1))),
        (ValueError, "key '2'", lambda: convops.stream(codec, {"2": torch.zeros(1)})),
        (ValueError, "start 'reflect'", lambda: nn.StreamConv1d(1, 1, 1, start="reflect")),
        (ValueError, "output_padding is 1", lambda: nn.StreamConvTranspose1d(1, 1, 2, 2, output_padding=1)),
    ]:
        with pytest.raises(error, match=message):
            call()


@torch.no_grad()
def test_a_compiled_model_has_one_graph_to_begin_and_one_to_continue(codec):
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(2, 2, 48)
    compiled, expected = torch.compile(codec, backend=counter, fullgraph=True), codec(x)

    def streamed():
        with torch.no_grad(), convops.stream(codec):
            return torch.cat([compiled(chunk.contiguous()) for chunk in x.split(12, 2)], 2)

    for _ in range(2):  # new threads, since Dynamo also guards on what earlier tests left in this one
        with ThreadPoolExecutor(1) as pool:
            assert_near(pool.submit(streamed).result(), expected)
    assert counter.frame_count == 2


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, chunk, states):
        with convops.stream(self.model, states) as s:
            return self.model(chunk), s.states


@pytest.mark.parametrize(
    "runtime", ["lowered", "compiled", pytest.param("onnx", marks=[pytest.mark.models, pytest.mark.slow])]
)
@torch.no_grad()
def test_a_step_exports_with_its_states(codec, runtime):
    step, x = Step(codec).eval(), torch.randn(2, 2, 48)
    first, *chunks = (chunk.contiguous() for chunk in x.split(12, 2))
    output, states = step(first, {})
    if runtime == "onnx":
        session = in_onnx_runtime(torch.export.export(step, (first, states)))

        def exported(chunk, states):
            output, *new = session(chunk, *states.values())
            return output, dict(zip(states, new, strict=True))
    elif runtime == "compiled":
        exported = torch.compile(step, backend="eager", fullgraph=True)
    else:
        exported = lowered(torch.export.export(step, (first, states))).module()
    outputs = [output]
    for chunk in chunks:
        output, states = exported(chunk, states)
        outputs.append(output)
    assert_near(torch.cat(outputs, 2), codec(x))
