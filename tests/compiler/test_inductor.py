"""Both back ends with Inductor behind them: the code that it writes, and what that gives."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import convops
from convops.testing.compare import assert_near
from tests.compiler.graphs import assert_as_eager


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.filter = nn.Sequential(
            nn.ZeroPad2d((1, 3, 1, 3)), nn.Conv2d(16, 16, 5, groups=16), nn.BatchNorm2d(16)
        )
        self.project = nn.Conv2d(16, 16, 1)

    def forward(self, x):
        return self.project(F.silu(self.filter(self.expand(x))))


def calls(code):
    """The kernels that Inductor's program calls, in order."""
    return re.findall(
        r"^ +(?:buf\d+ = )?(?:torch\.ops\.|extern_kernels\.|(?=cpp_fused))([\w.]+)\(", code, re.M
    )


def compiled_block(backend):
    stock = Block().eval()
    model = copy.deepcopy(stock)
    if backend == "inductor":
        convops.convert(model)
    return stock, model, torch.compile(model, backend=backend, fullgraph=True)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="only oneDNN packs weights")
@pytest.mark.parametrize("backend", ["inductor", "convops"])
@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def test_a_frozen_block_is_three_kernels_with_nothing_between(backend):
    (stock, _, compiled), x = compiled_block(backend), torch.randn(2, 4, 8, 8)
    found, (code,) = run_and_get_code(compiled, x)
    assert_near(found, stock(x))
    assert found.is_contiguous()
    packed = "mkldnn._convolution_pointwise.default"
    inner = calls(code)[calls(code).index(packed) :]
    assert inner[:3] == [packed, "convops.conv_forward.default", packed]


@pytest.mark.slow
def test_gradients_keep_their_primals_layouts():
    (stock, model, compiled), x = compiled_block("inductor"), torch.randn(2, 4, 8, 8, requires_grad=True)
    found, code = run_and_get_code(lambda: torch.autograd.grad(compiled(x).sum(), [x, *model.parameters()]))
    assert calls(code[1]).count("aten.convolution_backward.default") == 2
    expected = torch.autograd.grad(stock(x).sum(), [x, *stock.parameters()])
    for got, wanted in zip(found, expected, strict=True):
        assert_near(got, wanted)
        assert got.is_contiguous()


@pytest.mark.parametrize("backend", ["inductor", "convops"])
def test_use_kernel_holds_around_a_graph_that_was_compiled_without_it(backend):
    x, w = torch.randn(2, 3, 8).double(), torch.randn(4, 3, 3).double()  # for which we have no kernel
    with torch._functorch.config.patch(enable_autograd_cache=True):
        for _ in range(2):  # the second time from Inductor's caches
            torch.compiler.reset()
            compiled = torch.compile(lambda x, w: torch.ops.convops.conv1d(x, w), backend=backend)
            assert_near(compiled(x, w), F.conv1d(x, w))
            with convops.use_kernel("native"), pytest.raises(RuntimeError, match="use_kernel"):
                compiled(x, w)
            with torch.compiler.set_stance("fail_on_recompile"):
                compiled(x, w)


@pytest.mark.parametrize("backend", ["inductor", "convops"])
def test_a_pass_of_the_users_still_runs(backend):
    seen = []
    with torch._inductor.config.patch(pre_grad_custom_pass=seen.append):
        compiled = torch.compile(convops.conv1d, backend=backend)
        _, (code,) = run_and_get_code(compiled, torch.randn(2, 3, 8), torch.randn(4, 3, 3))
    assert len(seen) == 1
    assert calls(code) == ["convolution"]


def test_the_back_end_takes_inductors_mode_and_options():
    x, w = torch.randn(2, 3, 8), torch.randn(3, 1, 3)
    compiled = torch.compile(lambda x, w: F.conv1d(x, w, groups=3), backend="convops", mode="reduce-overhead")
    assert calls(run_and_get_code(compiled, x, w)[1][0]) == ["convops.conv_forward.default"]
    with pytest.raises(RuntimeError, match="Unexpected optimization option frozen"):
        torch.compile(lambda x: x + 1, backend="convops", options={"frozen": True})(x)


def test_a_switch_that_the_route_depends_on_is_in_the_key_and_the_guards(request):
    def function(x, w):
        return F.conv2d(x, w)

    x, w = torch.randn(2, 8, 1, 1), torch.randn(8, 8, 1, 1)
    with torch._functorch.config.patch(enable_autograd_cache=True):
        compiled = torch.compile(function, backend="convops")
        assert calls(run_and_get_code(compiled, x, w)[1][0]) == ["mm"]
        request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="situation"):
            compiled(x, w)
        assert "convolution" in calls(run_and_get_code(compiled, x, w)[1][0])


@pytest.mark.parametrize("backend", ["inductor", "convops"])
@torch.no_grad()
def test_inductor_is_left_as_it_was_found(backend):
    from torch._inductor.fx_passes import pre_grad

    with torch._inductor.config.patch(freezing=True):
        before = pre_grad.remove_identity
        compiled = torch.compile(convops.conv1d, backend=backend)
        _, (code,) = run_and_get_code(compiled, torch.randn(2, 3, 8), torch.randn(4, 3, 3))
        assert calls(code) == ["convolution"]
        assert (torch._inductor.config.pre_grad_custom_pass, pre_grad.remove_identity) == (None, before)


PADDED = {
    "pad": lambda x, w, b: F.silu(F.conv2d(F.pad(x, (0, 2, 0, 2)), w, b, groups=4)),
    "pad of a clone": lambda x, w, b: F.conv2d(F.pad(x.clone(), (0, 2, 0, 2)), w, groups=4),
    "fold": lambda x, w, b: F.conv2d(x + 1, w, b, groups=4) * w[:, :1, 0, :1],
    "same": lambda x, w, b: F.conv2d(x, w, padding="same", groups=4),
    "ours": lambda x, w, b: convops.conv2d(x, w, padding="same", groups=4),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name", ["pad", *(pytest.param(n, marks=pytest.mark.slow) for n in list(PADDED)[1:])]
)
def test_what_stock_does_not_keep_for_backward_may_be_reused(name):
    x, w, b = torch.randn(2, 4, 6, 6), torch.randn(4, 1, 2, 2, requires_grad=True), torch.randn(4)
    (expected,) = torch.autograd.grad(PADDED[name](x.double(), w.double(), b.double()).sum(), w)
    compiled = torch.compile(PADDED[name], backend="convops")
    with torch.inference_mode():
        frame = x.clone()
    outputs = compiled(frame, w, b), compiled(x, w, b)
    x.numpy().fill(7)
    b.add_(7)
    for output in outputs:
        assert_near(torch.autograd.grad(output.sum(), w)[0], expected)


@pytest.mark.slow
def test_a_node_that_inductor_made_may_feed_a_convolution():
    def function(x, w):  # Inductor moves the relu before the cat
        return F.conv1d(torch.cat([x, x], 1).relu(), w, groups=4)

    tensors = torch.randn(2, 2, 8), torch.randn(4, 1, 3)
    assert_as_eager(torch.compile(function, backend="convops"), function, tensors, training=False)


@pytest.mark.slow
@torch.no_grad()
def test_small_steps_of_a_stream_call_no_op():
    model, x = nn.Sequential(*[convops.nn.StreamConv1d(4, 4, 3) for _ in range(2)]), torch.randn(1, 4, 1)
    found, (code,) = run_and_get_code(convops.stream(torch.compile(model, fullgraph=True)), x)
    assert all(call.startswith("cpp_fused") for call in calls(code))
    assert_near(found, model(x))
