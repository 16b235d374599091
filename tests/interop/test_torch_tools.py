"""What people do next with a converted model: checkpoint it, quantize it, and ship it."""

import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import convops
from convops.testing.compare import assert_near

ATEN = torch.ops.aten.convolution.default


def twins():
    stock = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.Tanh(),
    ).eval()
    ours = copy.deepcopy(stock)
    convops.convert(ours)
    return ours, stock


def checkpointed(model, policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts)


class Count(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args, kwargs):
        self.calls += op.namespace == "convops"
        return op(*args, **kwargs)


def only_dense(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op == ATEN and args[8] == 1 else CheckpointPolicy.MUST_RECOMPUTE


@pytest.mark.parametrize(
    ("policy", "recomputed"),
    [([], 4), ([ATEN], 0), (only_dense, 2), ([torch.ops.convops.conv_forward.default], 2)],
)
def test_a_checkpoint_policy_that_names_atens_convolution_saves_ours(policy, recomputed):
    tail = nn.Sequential(nn.Flatten(2), convops.nn.CausalConv1d(2, 3, dilation=2), nn.Tanh())
    model, x = nn.Sequential(twins()[0], tail), torch.randn(2, 3, 4, 5, requires_grad=True)
    counts, grads = [], []
    for function in (model, checkpointed(model, policy)):
        with Count():  # unwatched, a repeated call may be ATen's own
            output = function(x).sum()
        with Count() as count:
            grads.append(torch.autograd.grad(output, [x, *model.parameters()]))
        counts.append(count.calls)
    assert counts[1] - counts[0] == recomputed
    torch.testing.assert_close(*grads)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "recomputed"), [([], 1), ([ATEN], 0)])
def test_the_policy_holds_in_a_compiled_graph(policy, recomputed):
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    torch.compiler.reset()
    model, graphs = nn.Sequential(convops.nn.Conv2d(2, 2, 3), nn.SiLU()), []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
    )
    function = torch.compile(checkpointed(model, policy), backend=backend, fullgraph=True)
    function(torch.randn(1, 2, 4, 4)).sum().backward()
    assert graphs[1].code.count("convops.conv_forward") == recomputed


def quantized(program, x):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = prepare_pt2e(program.module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


@pytest.mark.models
@pytest.mark.slow
@pytest.mark.parametrize(
    ("strict", "memory_format"), [(False, torch.channels_last), (True, torch.contiguous_format)]
)
@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.filterwarnings("error:convops")
def test_pt2e_quantizes_as_it_does_stock(strict, memory_format, is_converted):
    (ours, stock), x = twins(), torch.randn(2, 3, 6, 5).contiguous(memory_format=memory_format)
    expected = quantized(torch.export.export(stock, (x,), strict=strict), x)
    if not strict and not any(buffer.dtype == torch.int8 for buffer in expected.buffers()):
        pytest.skip("this torch quantizes only strict exports, of stock models too")
    if not is_converted:
        ours[0], ours[3] = (
            convops.nn.Conv2d(3, 4, 3, padding=1),
            convops.nn.Conv2d(4, 4, 3, padding=1, groups=4),
        )
        ours.load_state_dict(stock.state_dict())
    program, file = torch.export.export(ours, (x,), strict=strict), io.BytesIO()
    torch.export.save(
        program if is_converted else program.run_decompositions(convops.export.decompositions()), file
    )
    actual = quantized(torch.export.load(io.BytesIO(file.getvalue())), x)
    weights = [[b for b in module.buffers() if b.dtype == torch.int8] for module in (actual, expected)]
    assert len(weights[0]) == 2
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(actual(x), expected(x), rtol=0, atol=0.02)


@pytest.mark.models
@pytest.mark.slow
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_onnx_export_needs_no_lowering(memory_format):
    import onnxruntime

    (ours, stock), x = twins(), torch.randn(2, 3, 6, 5).contiguous(memory_format=memory_format)
    model = torch.onnx.export(ours, (x,), verbose=False).model_proto
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (output,) = session.run(None, {session.get_inputs()[0].name: x.contiguous().numpy()})
    assert_near(torch.from_numpy(output), stock(x))


@pytest.mark.parametrize("strict", [False, True])
def test_a_converted_model_exports_stocks_program_and_still_compiles_to_our_ops(strict):
    (ours, stock), x, graphs = twins(), torch.randn(2, 3, 6, 5), []
    found, expected = (torch.export.export(model, (x,), strict=strict).graph.nodes for model in (ours, stock))
    assert [node.target for node in found] == [node.target for node in expected]
    torch.compile(ours, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(x)
    assert graphs[0].count("torch.ops.convops.conv") == 3


def test_an_export_keeps_a_converted_layers_options():
    layer, x = nn.Conv1d(4, 4, 3), torch.randn(2, 9, 4).mT
    convops.convert(layer, keep_layout=True)
    layer.activation = "gelu"
    module = torch.export.export(layer, (x,)).module()
    torch.testing.assert_close(module(x), layer(x), check_stride=True)
    assert "convops" not in module.code


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_traces_stocks_ops_or_says_what_to_do():
    (ours, stock), x = twins(), torch.randn(1, 3, 4, 4)
    traced = torch.jit.trace(ours, x)
    assert "convops::" not in str(traced.inlined_graph)
    assert_near(traced(x), stock(x))
    with pytest.raises(RuntimeError, match=r"call convops\.revert"):
        torch.jit.script(ours)
    with pytest.raises(RuntimeError, match="with dynamo=True"):
        torch.onnx.export(nn.Sequential(convops.nn.Conv2d(3, 4, 3)), (x,), io.BytesIO(), dynamo=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_eager_mode_quantization_gives_stocks_model():
    from torch.ao import quantization

    x, outputs = torch.randn(2, 3, 6, 5), []
    for model in twins():
        model = quantization.QuantWrapper(model[:4]).eval()
        model.qconfig = quantization.default_qconfig
        outputs.append(quantization.quantize(model, lambda model: model(x), ())(x))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("inplace", [False, True])
def test_fx_folds_batch_norms_and_the_result_still_runs_on_our_ops(inplace):
    from torch.fx.experimental.optimization import fuse

    (ours, stock), x = (nn.Sequential(model) for model in twins()), torch.randn(2, 3, 6, 5)
    for model in (ours, stock):
        model[0][1].running_mean += 1
    classes, fused = [type(layer) for layer in ours.modules()], fuse(ours, inplace)
    assert [type(layer) for layer in ours.modules()] == classes
    assert not any(node.target == "0.1" for node in fused.graph.nodes)
    assert fused.state_dict().keys() == fuse(stock).state_dict().keys()
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), fused):
        assert_near(twin(x), stock(x))
        assert sum(step.phase == "forward" for step in convops.explain(twin, x).steps) == 3
    convops.revert(fused)
    assert sum(step.phase == "forward" for step in convops.explain(fused, x).steps) == 0


def test_fx_runs_a_converted_layers_hooks_once():
    (ours, stock), x = twins(), torch.randn(2, 3, 6, 5)
    for model in (ours, stock):
        model[0].register_forward_hook(lambda layer, args, output: 2 * output)
    assert_near(torch.fx.symbolic_trace(ours)(x), stock(x))


@pytest.mark.parametrize("name", [b"stock\nconvolution", b"tuners\n_before_tuner", b"tuners\n_after_tuner"])
def test_what_earlier_pickles_of_traced_and_tuned_models_name_is_found(name):
    assert callable(pickle.loads(b"cconvops.compat." + name + b"\n."))


@pytest.mark.slow
def test_aot_inductor_packages_our_ops(tmp_path):
    (ours, stock), x = twins(), torch.randn(2, 3, 6, 5)
    ours[3] = convops.nn.Conv2d(4, 4, 3, padding=1, groups=4)
    ours.load_state_dict(stock.state_dict())
    program, path = torch.export.export(ours, (x,)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    assert_near(torch._inductor.aoti_load_package(path)(x), stock(x))
