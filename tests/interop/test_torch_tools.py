"""What people do next with a converted model: checkpoint it, quantize it, and ship it."""

import copy
import functools
import io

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
def test_pt2e_quantizes_a_lowered_program_as_it_does_stock_and_warns_of_any_other(strict, memory_format):
    (ours, stock), x = twins(), torch.randn(2, 3, 6, 5).contiguous(memory_format=memory_format)
    expected = quantized(torch.export.export(stock, (x,), strict=strict), x)
    with pytest.warns(UserWarning, match="PT2E quantization leaves our ops in float"):
        program = torch.export.export(ours, (x,), strict=strict)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(convops.export.decompositions()), file)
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
    assert "convops.conv2d" in torch.export.export(ours, (x,)).graph_module.code


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_torchscript_exporter_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"dynamo=True or, for a converted model, convops\.revert"):
        torch.onnx.export(twins()[0], (torch.randn(1, 3, 4, 4),), io.BytesIO(), dynamo=False)


@pytest.mark.slow
def test_aot_inductor_packages_a_converted_model(tmp_path):
    (ours, stock), x = twins(), torch.randn(2, 3, 6, 5)
    program, path = torch.export.export(ours, (x,)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    assert_near(torch._inductor.aoti_load_package(path)(x), stock(x))
