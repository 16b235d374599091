"""`stream_conv` and `stream_conv_transpose`: any cut into chunks is one convolution."""

import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import convops
import convops.flops
from convops import stream_conv, stream_conv_transpose
from convops.core import layout
from convops.core.problem import Spec
from convops.ops import stream
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from convops.tools.bench.timing import peak_bytes

both = pytest.mark.parametrize("op", [stream_conv, stream_conv_transpose])


def in_chunks(op, x, w, b, lengths, **options):
    outputs, state = [], None
    for chunk in x.split(lengths, 2):
        output, state = op(chunk, w, b, state, **options)
        assert state.untyped_storage().nbytes() == state.nbytes
        for result, last in ((output, layout.is_channels_last(w)), (state, False)):
            wanted = layout.dense(result.shape, x.dtype, last or layout.is_channels_last(chunk))
            assert Spec.of(result) == wanted
        outputs.append(output)
    return torch.cat(outputs, 2)


def whole(op, x, w, b, start="zeros", **options):
    """The definition, by the reference of the plain convolutions."""
    rank, stride = w.dim() - 2, options["stride"][0]
    if op is stream_conv_transpose:
        return reference(f"conv_transpose{rank}d", x, w, b, **options | {"padding": "causal"})
    history = max(options["dilation"][0] * (w.shape[2] - 1) + 1 - stride, 0)
    first = x[:, :, :1] * (start == "replicate")
    frames = torch.cat([first] * history + [x], 2)
    padding = [(0, 0), *options["padding"]]
    return reference(f"conv{rank}d", frames, w, b, **options | {"padding": padding})[
        :, :, : x.shape[2] // stride
    ]


def random_stream(op, draw):
    rank, groups = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2])
    taps, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 4, 2))
    inputs, outputs = (groups * draw.randint(1, 2) for _ in range(2))
    lengths = [draw.choice([0, 0, 1, 2, 3, 7]) for _ in range(4)] + [9]
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["activation"] = draw.choice([None, "elu", "leaky_relu"])
    options["negative_slope"] = 0.3
    if op is stream_conv:
        options["padding"] = [(draw.randint(0, 2), draw.randint(0, 2)) for _ in range(rank - 1)]
        options["start"] = draw.choice(["zeros", "replicate"])
        options["padding_mode"] = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    channels = (outputs, inputs // groups) if op is stream_conv else (inputs, outputs // groups)
    shapes = (draw.randint(1, 2), inputs, sum(lengths), *[7] * (rank - 1)), (*channels, *taps), (outputs,)
    tensors = [
        LAYOUTS[draw.choice(list(LAYOUTS))](torch.randn(shape, dtype=torch.float64)) for shape in shapes
    ]
    return [t.requires_grad_() for t in tensors], lengths, options


@pytest.mark.parametrize(
    ("op", "large"), [(stream_conv, False), (stream_conv, True), (stream_conv_transpose, False)]
)
def test_any_chunks_give_the_outputs_and_gradients_of_one_convolution(op, large, monkeypatch):
    if large:
        monkeypatch.setattr(stream, "LARGE_CHUNK", 1)
    for seed in range(30):
        tensors, lengths, options = random_stream(op, random.Random(seed))
        found, expected = in_chunks(op, *tensors, lengths, **options), whole(op, *tensors, **options)
        assert_near(found, expected, what=f"the output of seed {seed}")
        assert_near(reference(op, *tensors, **options)[0], expected)
        grad = torch.randn_like(found)
        for pair in zip(*(torch.autograd.grad(y, tensors, grad) for y in (found, expected)), strict=True):
            assert_near(*pair, what=f"a gradient of seed {seed}")


@both
@torch.no_grad()
def test_a_repeated_step_gives_the_bits_and_strides_of_the_first(op):
    for seed in range(40):
        (x, *parameters), _, options = random_stream(op, draw := random.Random(seed))
        x, w, b = (t.float() for t in (x, *parameters))
        chunk = x[:, :, : draw.choice([0, 1, 2, 5])]
        args = (chunk, w, b, op(x, w, b, **options)[1])
        first, again = (op(*args, **options) for _ in range(2))
        for found, earlier, expected in zip(again, first, reference(op, *args, **options), strict=True):
            assert Spec.of(found) == Spec.of(earlier) and torch.equal(found, earlier), seed
            assert_near(found, expected)


@pytest.mark.parametrize("freed", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_repeated_step_refuses_freed_storage(freed, dtype):
    x, w, state = tensors = [torch.randn(shape, dtype=dtype) for shape in ((1, 2, 1), (2, 2, 3), (1, 2, 2))]
    stream_conv(x, w, None, state)
    tensors[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="was it freed"):
        stream_conv(x, w, None, state)


@both
@pytest.mark.parametrize("of_state", ["contiguous", "channels_last"])
@pytest.mark.parametrize("of_input", LAYOUTS)
def test_each_gradient_follows_its_own_primal(op, of_input, of_state):
    x, state = LAYOUTS[of_input](torch.randn(2, 3, 4, 1, 3)), LAYOUTS[of_state](torch.randn(2, 3, 2, 1, 3))
    _, grads = assert_matches_reference(op, (x, torch.randn(3, 3, 3, 1, 2), None, state))
    assert [Spec.of(grad) for grad in grads[::2]] == [layout.like(Spec.of(t)) for t in (x, state)]


@both
def test_a_state_may_have_another_dtype_and_autocast_gives_its_own(op):
    x, w, state = torch.randn(2, 4, 6), torch.randn(4, 4, 3), torch.randn(2, 4, 2)
    assert_matches_reference(op, (x.bfloat16(), w, None, state))
    with torch.autocast("cpu", torch.bfloat16):
        assert [t.dtype for t in op(x, w, None, state)] == [torch.bfloat16] * 2


def test_a_large_chunk_is_not_joined_to_its_state():
    x, w, state = (
        torch.randn(1, 16, 4, 128, 128),
        torch.randn(16, 16, 3, 3, 3),
        torch.randn(1, 16, 2, 128, 128),
    )
    joined = peak_bytes(lambda: torch.conv3d(torch.cat([state, x], 2), w, padding=(0, 1, 1)), x.device)
    assert peak_bytes(lambda: stream_conv(x, w, None, state), x.device) < 0.7 * joined


def test_a_state_has_no_earlier_state_in_its_graph():
    x, state = torch.randn(1, 2, 4, requires_grad=True), torch.randn(1, 2, 2, requires_grad=True)
    _, new = stream_conv(x, torch.randn(2, 2, 3), None, state)
    assert torch.autograd.grad(new.sum(), state, allow_unused=True) == (None,)


def test_flops_are_those_of_the_convolution_that_runs():
    def flops(function, *args, **kwargs):
        with FlopCounterMode(display=False) as counter:
            function(*args, **kwargs)
        return counter.get_total_flops()

    x, w, each = torch.randn(2, 3, 12), torch.randn(3, 3, 4), 2 * 2 * 3 * 3 * 4
    assert flops(in_chunks, stream_conv, x, w, None, [5, 0, 7], stride=2) == 6 * each
    assert flops(stream_conv_transpose, x, w, stride=2) == 12 * each
    assert flops(stream_conv_transpose, x, w, None, x[..., :1], stride=2) == 13 * each


@pytest.mark.parametrize(("op", "dynamic"), [(stream_conv, True), (stream_conv_transpose, False)])
def test_a_step_compiles_once(op, dynamic):
    def step(chunk, state):
        return op(chunk, w, None, state, stride=2, activation="elu")

    torch.compiler.reset()
    counter, w = CompileCounterWithBackend("aot_eager"), torch.nn.Parameter(torch.randn(3, 3, 6))
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=dynamic)
    chunks = [torch.randn(2, 3, length) for length in ((6, 10, 4, 32) if dynamic else (6, 6, 6))]
    outputs, state = [], step(chunks[0][..., :0], None)[1]
    for chunk in chunks:
        output, state = compiled(chunk, state)
        outputs.append(output)
    assert counter.frame_count == 1
    assert_near(torch.cat(outputs, 2), reference(op, torch.cat(chunks, 2), w, stride=2, activation="elu")[0])


def test_errors_name_the_mismatch_alike_on_every_device(target):
    def messages(device):
        def t(*shape, dtype=torch.float32):
            return torch.zeros(shape, dtype=dtype, device=device)

        x, w, x2, w2 = t(2, 4, 8), t(4, 4, 5), t(2, 4, 8, 6), t(4, 4, 3, 3)
        calls = {
            "same batch size": lambda: stream_conv(x, w, None, t(3, 4, 4)),
            "same channels": lambda: stream_conv(x, w, None, t(2, 3, 4)),
            "same number of dimensions": lambda: stream_conv(x, w, None, t(4, 4)),
            "same size in each dimension after time": lambda: stream_conv(x2, w2, None, t(2, 4, 2, 5)),
            "holds 3 frames, .* must hold 4$": lambda: stream_conv(x, w, None, t(2, 4, 3)),
            "holds 0 frames, .* must hold 4$": lambda: stream_conv(x, w, None, t(2, 4, 0)),
            "holds 5 frames, .* must hold 2 to 4$": lambda: stream_conv(x, w, None, t(2, 4, 5), stride=3),
            "holds 2 frames, .* must hold 1$": lambda: stream_conv_transpose(
                x, w, None, t(2, 4, 2), stride=3
            ),
            "state has dtype torch.int32": lambda: stream_conv(x, w, None, t(2, 4, 4, dtype=torch.int32)),
            "start 'reflect' is not one of": lambda: stream_conv(x, w, start="reflect"),
            "padding has 2 values, but time takes none": lambda: stream_conv(x2, w2, padding=(1, 1)),
            r"padding is \[-1\]": lambda: stream_conv(x2, w2, padding=-1),
            "weight has shape .* 3, 4 or 5": lambda: stream_conv(x, t(4, 4)),
            r"input has shape \(2, 4, 8, 6\)": lambda: stream_conv(x2, w),
            "input has 4 channels": lambda: stream_conv(x, t(4, 3, 5)),
            "stride must be positive": lambda: stream_conv(x, w, stride=0),
            "dilation is \\[\\]": lambda: stream_conv(x, w, dilation=()),
            "bias has shape": lambda: stream_conv_transpose(x, w, t(3)),
        }
        for pattern, call in calls.items():
            with pytest.raises(RuntimeError, match=f"^stream_conv(_transpose)?: .*{pattern}") as error:
                call()
            yield str(error.value)

    assert list(messages(target.device)) == list(messages("meta"))


def test_a_state_on_another_device_is_refused():
    with pytest.raises(RuntimeError, match="stream_conv: state is on meta, but input is on cpu"):
        convops.stream_conv(torch.zeros(1, 2, 4), torch.zeros(2, 2, 2), None, torch.zeros(1, 2, 1).to("meta"))
