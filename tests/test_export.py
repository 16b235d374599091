import io
import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import convops
from convops.testing.compare import assert_near, tensors_in


class Call(torch.nn.Module):
    """`function(input, *parameters, *others)` as a module."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.randn(shape) / 2 for shape in shapes)

    def forward(self, input, *others):
        return self.function(input, *self.weights, *others)


class Network(torch.nn.Module):
    """Each kind of padding and layout, followed by ops that depend on the shape and strides."""

    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 4, 3, 2, 1)
        self.same = convops.nn.Conv2d(
            4, 4, (3, 4), 2, "same", groups=4, activation="hardswish", channels_last=True
        )
        self.up = convops.nn.ConvTranspose2d(4, 6, 3, 2, 1, 1)
        self.mix = convops.nn.CausalConv1d(6, 4, activation="silu")
        self.head = convops.nn.Conv1d(6, 2, 3, padding=1, padding_mode="replicate", channels_last=False)
        convops.convert(self)

    def forward(self, x):
        x = self.up(self.same(self.stem(x)))
        tokens = x.permute(0, 2, 3, 1).view(x.shape[0], -1, 6)
        return self.head(self.mix(tokens.mT)).view(x.shape[0], -1)


def lowered(program):
    program = program.run_decompositions(convops.export.decompositions())
    assert not [node for node in program.graph.nodes if "convops" in f"{node.target} {node.args[:1]}"]
    return program


def assert_same(function, module, *inputs):
    twins = [t.clone() for t in inputs]
    with torch.no_grad():
        actual, expected = tensors_in((function(*inputs), inputs)), tensors_in((module(*twins), twins))
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert_near(got, wanted)


def in_onnx_runtime(*exported):
    import onnxruntime

    model = torch.onnx.export(*exported, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(*inputs):
        feeds = {spec.name: t.numpy() for spec, t in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feeds)]

    return run


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model, sizes = Network().eval(), {0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    return model, torch.export.export(model, (torch.randn(2, 3, 20, 23),), dynamic_shapes=(sizes,))


@pytest.fixture(scope="module")
def lowered_network(network):
    return network[0], lowered(network[1])


def assert_same_at_other_sizes(function, model):
    for shape in ((2, 3, 20, 23), (1, 3, 17, 10), (3, 3, 14, 21)):
        assert_same(function, model, torch.randn(shape))


def test_a_saved_program_keeps_our_ops_and_its_dynamic_shapes(network):
    (model, program), file = network, io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert "convops.conv2d.padding" in loaded.graph_module.code
    assert_same_at_other_sizes(loaded.module(), model)


def test_a_program_of_primitives_lowers_too():
    model, x = Network(), torch.randn(2, 3, 9, 8)
    primitives = torch.export.export(model, (x,)).run_decompositions()
    assert "convops.conv_adjoint" in primitives.graph_module.code
    assert_same(lowered(primitives).module(), model, x)


@pytest.mark.slow
def test_a_lowered_program_runs_without_convops(lowered_network, tmp_path):
    (model, program), x = lowered_network, torch.randn(3, 3, 17, 10)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    code = (
        "import sys; sys.modules['convops'] = None; import torch; x, y = torch.load('case.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.models
@pytest.mark.slow
def test_onnx_runtime_runs_a_network_at_any_size(network):
    model, program = network
    assert_same_at_other_sizes(in_onnx_runtime(program), model)


def test_a_stock_call_lowers_to_one_convolution():
    for layer in (convops.nn.Conv2d(3, 4, 3, 2, 1), convops.nn.ConvTranspose2d(3, 4, 3, 2, 1, 1)):
        program = torch.export.export(layer, (torch.randn(2, 3, 9, 8),), dynamic_shapes=({2: Dim.DYNAMIC},))
        calls = [node for node in lowered(program).graph.nodes if node.op == "call_function"]
        assert len(calls) == 1 and "conv" in str(calls[0].target)


def conv(name, weight, bias, **options):
    return Call(lambda x, w, b: getattr(convops, name)(x, w, b, **options), weight, bias)


@pytest.mark.parametrize(
    "make",
    [
        lambda: conv("conv1d", (6, 2, 4), 6, stride=3, padding="same_lower", groups=2, activation="gelu"),
        lambda: conv("conv1d", (4, 1, 3), 4, stride=2, padding=[(-2, 1)], dilation=2, groups=4),
        lambda: conv("conv1d", (2, 4, 2), 2, stride=2, padding="causal", padding_mode="reflect"),
        lambda: conv("conv_transpose1d", (4, 3, 2), 3, stride=3, padding="same", activation="relu6"),
        lambda: conv("conv_transpose1d", (4, 3, 3), 6, stride=2, padding=[(-1, 3)], groups=2),
        lambda: Call(
            lambda x, w: convops.conv1d(x, w.half(), padding=1, residual=x, activation="tanh"), (4, 4, 3)
        ),
        lambda: Call(lambda x, w: convops.causal_conv1d(x, w, dilation=2, return_final_state=True), (4, 3)),
        lambda: Call(lambda x, w: convops.fft_conv1d(x, w, post_gate=x), (4, 5)),
    ],
)
def test_a_lowered_op_is_right_at_every_length(make):
    module = make()
    program = torch.export.export(module, (torch.randn(2, 4, 16),), dynamic_shapes=({2: Dim.DYNAMIC},))
    function = lowered(program).module()
    for length in range(11, 17):
        assert_same(function, module, torch.randn(2, 4, length))


def packed(x, w, b, state, offsets):
    options = {"initial_state": state, "return_final_state": True, "cu_seqlens": offsets}
    return convops.causal_conv1d(x, w, b, activation="silu", pre_gate=x.cos(), residual=x, **options)


def serve(x, w, b, state, offsets, rows):
    indices = {
        "state_indices": rows,
        "write_indices": rows + 1,
        "has_initial_state": rows > 0,
        "rewind": rows,
    }
    return convops.causal_conv1d_update(
        x, state, w, b, cu_seqlens=offsets, post_gate=x, **indices
    ), state.clone()


def decode(x, w, b, state, rows, positions):
    return convops.causal_conv1d_update(
        x, state, w, b, state_indices=rows, cache_seqlens=positions
    ), state.clone()


SEQUENCE_CALLS = {
    "cu_seqlens": (packed, lambda: (torch.randn(1, 4, 9), torch.randn(3, 4, 2), torch.tensor([0, 1, 1, 9]))),
    "seq_idx": (
        lambda x, w, b, ids: convops.causal_conv1d(x, w, b, seq_idx=ids),
        lambda: (torch.randn(1, 4, 5), torch.tensor([[0, 0, 1, 1, -1]])),
    ),
    "update": (
        lambda x, w, b, state: (
            convops.causal_conv1d_update(x, state, w, b, activation="silu"),
            state.clone(),
        ),
        lambda: (torch.randn(2, 4), torch.randn(2, 4, 3)),
    ),
    "served": (
        serve,
        lambda: (torch.randn(1, 4, 9), torch.randn(4, 4, 4), torch.tensor([0, 1, 8]), torch.tensor([2, 0])),
    ),
    "tree": (
        lambda x, w, b, state, parents: convops.causal_conv1d_update(x, state, w, b, parents=parents),
        lambda: (torch.randn(1, 4, 4), torch.randn(1, 4, 2), torch.tensor([[-1, 0, 0, 2]])),
    ),
    "pool": (
        decode,
        lambda: (torch.randn(2, 4, 2), torch.randn(3, 4, 5), torch.tensor([2, -1]), torch.tensor([4, 0])),
    ),
}


@pytest.mark.parametrize("name", SEQUENCE_CALLS)
def test_packing_and_decoding_lower_with_their_writes(name):
    function, inputs = SEQUENCE_CALLS[name]
    module = Call(function, (4, 3), 4)
    assert_same(lowered(torch.export.export(module, inputs())).module(), module, *inputs())


@pytest.mark.models
@pytest.mark.parametrize("name", SEQUENCE_CALLS)
@pytest.mark.slow
def test_onnx_runtime_packs_and_decodes(name):
    function, make = SEQUENCE_CALLS[name]
    module, inputs = Call(function, (4, 3), 4).eval(), make()
    actual = in_onnx_runtime(module, inputs)(*inputs)
    for got, wanted in zip(actual, tensors_in(module(*inputs)), strict=True):
        assert_near(got, wanted)


def test_the_table_lowers_a_backward_graph():
    from torch.fx.experimental.proxy_tensor import make_fx

    def gradients(x, dense, depthwise):
        y = convops.conv1d(x, dense, stride=2, padding=[(3, -1)])
        y = convops.causal_conv1d(convops.conv1d(y, depthwise, groups=4, activation="gelu"), depthwise)
        return torch.autograd.grad(y.square().sum(), (x, dense, depthwise))

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 14), (4, 3, 2), (4, 1, 3))]
    graph = make_fx(gradients, convops.export.decompositions(), "fake")(*inputs)
    assert "convops" not in graph.code
    for got, wanted in zip(graph(*inputs), gradients(*inputs), strict=True):
        assert_near(got, wanted)
