"""torch.compile, forward and backward."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import convops
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS


def with_gradients(function, *tensors):
    output = function(*tensors)
    return output, *torch.autograd.grad(output.square().sum(), tensors)


def assert_same_as_eager(compiled, function, *tensors):
    for actual, expected in zip(
        with_gradients(compiled, *tensors), with_gradients(function, *tensors), strict=True
    ):
        assert_near(actual, expected)
        assert actual.stride() == expected.stride()


@pytest.mark.slow_on_triton
def test_inductor_runs_forward_and_backward(target):
    def network(x, depthwise, bias, dense, up, causal):
        y = convops.conv2d(x.sin(), depthwise, bias, padding="same", groups=4, activation="silu")
        y = convops.conv2d(
            y, dense, padding=((1, 0), (0, 1)), padding_mode="reflect", residual=x, activation="relu"
        )
        y = convops.conv_transpose2d(y, up, stride=2, padding="causal", activation="gelu").flatten(2)
        return convops.causal_conv1d(y, causal, activation="silu", post_gate=y, residual=y)

    shapes = (2, 4, 3, 5), (4, 1, 3, 3), (4,), (4, 4, 2, 2), (4, 2, 3, 3), (2, 4)
    x, *rest = (target.randn(*shape) for shape in shapes)
    tensors = [t.requires_grad_() for t in (LAYOUTS["channels_last"](x), *rest)]
    assert_same_as_eager(torch.compile(network, fullgraph=True), network, *tensors)


DYNAMIC = {
    "depthwise": lambda x, w: convops.conv1d(x, w[:, :1], padding="causal", groups=4, activation="silu"),
    "strided same": lambda x, w: convops.conv1d(x, w, stride=2, padding="same", activation="relu"),
    "strided": lambda x, w: convops.conv1d(x, w, stride=2, padding=1, activation="gelu"),
    "pairs": lambda x, w: convops.conv1d(x, w, padding=((0, 1),), residual=x[..., 1:]),
    "reflect": lambda x, w: convops.conv1d(x, w, padding=1, padding_mode="reflect"),
    "2d": lambda x, w: convops.conv2d(
        x[:, :, None] * x[..., None], w[..., None], stride=3, padding="same_lower"
    ),
    "transposed": lambda x, w: convops.conv_transpose1d(x, w, stride=2, padding="same"),
    "causal": lambda x, w: torch.cat(
        convops.causal_conv1d(x, w[:, 0], activation="silu", return_final_state=True), 2
    ),
    "fft": lambda x, w: convops.fft_conv1d(x, w[:, 0, :2]),
}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", DYNAMIC)
def test_one_dynamic_graph_serves_every_batch_size_and_length(name, layout):
    counter = CompileCounterWithBackend("inductor" if name == "depthwise" else "aot_eager")
    compiled = torch.compile(DYNAMIC[name], backend=counter, fullgraph=True, dynamic=True)
    w = torch.nn.Parameter(torch.randn(4, 4, 3))
    # torch itself specialises on any size of 1, so the shortest length is the one that leaves a result of 2.
    shortest = {"strided same": 3, "strided": 3, "pairs": 3, "2d": 4, "fft": 3}.get(name, 2)
    for batch, length in [(5, 11), (2, shortest), (3, 4), (7, 16), (4, 101)]:
        x = LAYOUTS[layout](torch.randn(batch, 4, length)).requires_grad_()
        assert_same_as_eager(compiled, DYNAMIC[name], x, w)
    assert counter.frame_count == 1


def test_an_update_compiles_with_its_mutation(target):
    def step(x, state, w, rows):
        return convops.causal_conv1d_update(x.sin(), state, w, activation="silu", state_indices=rows) + 1

    x, state, w = target.randn(2, 4), target.randn(5, 4, 3), target.randn(4, 4)
    rows = torch.tensor([3, 1], device=target.device)
    output, new_state = reference(
        "causal_conv1d_update", x.sin(), state, w, activation="silu", state_indices=rows
    )
    assert_near(torch.compile(step, fullgraph=True)(x, state, w, rows), output + 1)
    assert_near(state, new_state)


def test_one_dynamic_graph_serves_any_number_of_tokens_and_sequences():
    def arguments(tokens, sequences):
        rows, x = torch.arange(sequences), torch.randn(1, tokens, 12).mT
        indices = {"state_indices": rows, "write_indices": rows + 6, "has_initial_state": rows > 0}
        gates = {"pre_gate": x[:, 4:8], "post_gate": x[:, 8:]}
        packing = {"cu_seqlens": 2 * torch.arange(sequences + 1), "rewind": rows % 2}
        return {"input": x[:, :4], "state": pool, "weight": w, **indices, **gates, **packing}

    pool, w = torch.randn(12, 4, 5), torch.randn(4, 3)
    compiled = torch.compile(convops.causal_conv1d_update, fullgraph=True, dynamic=True)
    for sizes, stance in (((17, 6), "default"), ((9, 3), "fail_on_recompile")):
        call = arguments(*sizes)
        output, after = reference("causal_conv1d_update", **call)
        with torch.compiler.set_stance(stance):
            assert_near(compiled(**call), output)
        assert_near(pool, after)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_holds_under_compile(mode):
    compiled = torch.compile(convops.conv1d, backend="aot_eager", fullgraph=True)
    x, w = torch.randn(2, 3, 8), torch.randn(4, 3, 3)
    with mode(), torch.autocast("cpu", torch.bfloat16):
        actual, expected = compiled(x, w), convops.conv1d(x, w)
    assert actual.dtype == torch.bfloat16
    assert torch.equal(actual, expected)


def test_a_compiled_graph_obeys_the_kernel_setting_when_it_runs():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(convops.conv1d, backend=counter, fullgraph=True)
    x, w = (
        torch.randn(2, 3, 8, dtype=torch.float64, requires_grad=True),
        torch.randn(4, 3, 3, dtype=torch.float64),
    )
    with convops.use_kernel("aten"):
        output = compiled(x, w)
    with convops.use_kernel("native"):  # which has no float64
        with pytest.raises(RuntimeError, match="conv_forward: use_kernel"):
            compiled(x, w)
        with pytest.raises(RuntimeError, match="conv_adjoint: use_kernel"):
            output.sum().backward()
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_transforms_compile(backend):
    x, w = torch.randn(2, 3, 8), torch.randn(3, 1, 3)

    def f(x):
        return convops.conv1d(x, w, groups=3, activation="silu")

    def with_duals(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    transformed = [
        with_duals,
        lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
        torch.func.grad(lambda x: f(x).sum()),
    ]
    for function in [*transformed, torch.func.vmap(f)]:
        assert_near(torch.compile(function, backend=backend, fullgraph=True)(x), function(x))


def test_compiled_autograd_traces_the_backward_of_eager_calls():
    x, dense, filters = torch.randn(2, 4, 9), torch.randn(4, 4, 3), torch.randn(4, 1, 3)

    def gradients(run, backward):
        leaves = [t.clone().requires_grad_() for t in (x, dense, filters)]
        y = run("conv1d", *leaves[:2], stride=2, padding="same", activation="tanh")
        y = run("conv1d", y, leaves[2], padding=((0, 1),), groups=4, activation="silu")
        backward(run("causal_conv1d", y, leaves[2], activation="silu").square().sum())
        return [leaf.grad for leaf in leaves]

    def compiled(loss):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            loss.backward()

    expected = gradients(reference, torch.Tensor.backward)
    for _ in range(2):
        found = gradients(lambda name, *args, **kwargs: getattr(convops, name)(*args, **kwargs), compiled)
        for got, wanted in zip(found, expected, strict=True):
            assert_near(got, wanted)


def test_a_refused_call_does_not_keep_later_ones_from_compiling():
    graphs = []
    compiled = torch.compile(convops.conv1d, backend=lambda graph, _: graphs.append(graph) or graph)
    with pytest.raises(RuntimeError, match="input has 3 channels"):
        compiled(torch.randn(2, 3, 8), torch.randn(4, 4, 3))
    compiled(torch.randn(2, 4, 8), torch.randn(4, 4, 3))
    assert len(graphs) == 1


def test_an_update_with_a_trainable_weight_compiles_and_only_its_backward_raises():
    x, state, w = torch.randn(2, 4), torch.randn(2, 4, 2), torch.nn.Parameter(torch.randn(4, 3))
    expected, _ = reference("causal_conv1d_update", x, state, w)
    output = torch.compile(convops.causal_conv1d_update, backend="aot_eager", fullgraph=True)(x, state, w)
    assert_near(output, expected)
    with pytest.raises(RuntimeError, match="has no derivative"):
        output.sum().backward()


def test_a_compiled_dual_level_leaves_later_calls_working(monkeypatch):
    monkeypatch.setattr(convops.core.torch_private, "_dual_level_was_compiled", True)
    with torch.inference_mode():
        bias = torch.randn(3)
    x, w = torch.randn(2, 3, 8, requires_grad=True), torch.randn(3, 1, 3)
    assert_near(convops.conv1d(x.detach(), w, bias, groups=3), reference("conv1d", x, w, bias, groups=3))
    with convops.use_kernel("aten"):
        assert_matches_reference(convops.conv1d, (x, w), {"groups": 3, "activation": "silu"})
