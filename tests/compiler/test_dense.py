"""Dense layers under the back end: Toom-Cook with its neighbours, and filters that freezing packs once."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convops
from convops.compiler import torch_private
from convops.core.family import KernelUnavailable
from convops.core.torch_private import onednn_supports
from convops.cpu.dense import packed, plans
from convops.ops import frozen
from convops.testing import reference
from convops.testing.compare import assert_near
from tests.compiler.graphs import Rewriting

private = torch.ops.convops_private


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64)
        self.norm.running_var.uniform_(0.5, 2), self.norm.running_mean.normal_()

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return out.relu_()


def rewrites(function, *args):
    torch.compiler.reset()
    return str(convops.explain(torch.compile(function, backend="convops"), *args))


@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_a_residual_block_becomes_one_call(freezing):
    with torch_private.config().patch(freezing=freezing):
        told = rewrites(Residual().eval(), torch.randn(2, 64, 28, 28))
    assert "our kernel, with its batch norm, residual, relu, as Toom-Cook" in told and "cpu: dense" in told


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_layers_leave_stock_where_it_has_no_instructions_for_them(dtype):
    told = rewrites(
        lambda x, w: F.conv2d(x, w), torch.randn(2, 8, 9, 9).to(dtype), torch.randn(8, 8, 1, 1).to(dtype)
    )
    assert ("faster in float32" in told) != onednn_supports(dtype)


@pytest.mark.slow
@torch.no_grad()
def test_freezing_packs_the_filters_once_for_any_size():
    torch.compiler.reset()
    model, small, large = Residual().eval(), torch.randn(2, 64, 28, 30), torch.randn(3, 64, 33, 41)
    compiled = torch.compile(model, backend="convops", dynamic=True)
    with torch_private.config().patch(freezing=True):
        assert_near(compiled(small), model(small))
        with torch.profiler.profile() as profile:
            output = compiled(large)
    assert_near(output, model(large))
    assert [event.name for event in profile.events() if "convops" in event.name] == [
        "convops_private::conv_packed"
    ]


@pytest.fixture
def packings():
    """Freezes what is compiled, and counts the calls of `pack_filters`."""
    with (
        torch_private.config().patch(freezing=True),
        torch.no_grad(),
        mock.patch.object(packed, "pack", wraps=packed.pack) as pack,
    ):
        yield pack


@pytest.mark.parametrize("scale", ["constant", "argument"])
def test_only_constant_filters_are_packed(scale, packings):
    model, x, given = Residual().eval(), torch.randn(2, 64, 28, 28), torch.randn(64, 1, 1)

    def function(x, given):
        y = model.norm(F.conv2d(x, model.conv.weight.tanh().type_as(x)))
        return y * given if scale == "argument" else y + given

    backend = Rewriting(freezing=True)
    assert_near(torch.compile(function, backend=backend)(x, given), function(x, given))
    assert backend.absorbed == [("batch norm",)] and packings.called == (scale == "constant")


def test_a_frozen_graph_takes_weights_of_any_shape(packings):
    compiled = torch.compile(lambda x, w: F.conv2d(x, w), backend=Rewriting(freezing=True), dynamic=True)
    for filters in (48, 64):
        x, w = torch.randn(2, 40, 28, 30), torch.randn(filters, 40, 3, 3)
        assert_near(compiled(x, w), reference("conv2d", x, w))


def test_a_frozen_graph_may_switch_gradients_on(packings):
    x, w = torch.randn(2, 64, 28, 28, requires_grad=True), nn.Parameter(torch.randn(64, 64, 3, 3))

    def function(x):
        with torch.enable_grad():
            return F.conv2d(x, w).square().sum()

    backend = Rewriting(freezing=True)
    (found,) = torch.autograd.grad(torch.compile(function, backend=backend)(x), x)
    assert_near(found, *torch.autograd.grad(function(x), x))
    assert backend.absorbed == [()]


@pytest.mark.parametrize(
    ("taps", "dilation", "dtype"),
    [(1, 1, torch.bfloat16), (3, 2, torch.float32)],
    ids=["no adjoint", "no weight gradient"],
)
def test_forcing_our_kernels_leaves_a_stock_call_whose_backward_has_none(taps, dilation, dtype):
    x, w = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 12, 15), (12, 12, taps)))

    def function(x, w):
        return F.conv1d(x, w, stride=2, dilation=dilation).sum()

    with convops.use_kernel("native"):
        found = torch.autograd.grad(torch.compile(function, backend=Rewriting())(x, w), (x, w))
    for actual, expected in zip(found, torch.autograd.grad(function(x, w), (x, w)), strict=True):
        assert_near(actual, expected)


@pytest.fixture(params=["conv1d", "conv_transpose1d"])
def call(request):
    """The arguments of a packed call but for its filters, and the right result."""
    x, w = torch.randn(2, 80, 300), torch.randn(80, 40, 7)
    expected = reference(request.param, x, w, stride=2, groups=2)
    op = "conv_adjoint" if "transpose" in request.param else "conv_forward"
    args = (x, w, None, None, expected.shape[2:], [2], [0], [1], 2, False, None, 0.0)
    with mock.patch.object(plans, "launcher", wraps=plans.launcher) as launcher, convops.use_kernel("dense"):
        convops.dispatch.plans.forget(), frozen._plan.cache_clear()
        getattr(torch.ops.convops, op)(*args)
    return args, op, packed.recipe(launcher.call_args.args[0]), expected


def test_a_packed_call_reads_its_packed_filters(call):
    args, op, recipe, expected = call
    assert_near(
        private.conv_packed(*args, private.pack_filters(2 * args[1], recipe), op, recipe), 2 * expected
    )


def test_filters_that_another_release_packed_are_passed_over(call):
    args, op, _, expected = call
    older = json.dumps(["another release", "whose recipes differ"])
    assert_near(private.conv_packed(*args, torch.zeros(16), op, older), expected)


def test_filters_that_were_packed_for_another_stride_are_passed_over(call):
    (x, w, *_), op, recipe, _ = call
    expected = reference("conv1d" if op == "conv_forward" else "conv_transpose1d", x, w, groups=2)
    args = (x, w, None, None, expected.shape[2:], [1], [0], [1], 2, False, None, 0.0)
    assert_near(private.conv_packed(*args, private.pack_filters(w, recipe), op, recipe), expected)


def test_filters_that_no_kernel_could_pack_give_the_right_result(call):
    args, op, recipe, expected = call
    with mock.patch.object(plans, "bind", side_effect=KernelUnavailable("no compiler")):
        filters = private.pack_filters(args[1], recipe)
    assert_near(private.conv_packed(*args, filters, op, recipe), expected)
