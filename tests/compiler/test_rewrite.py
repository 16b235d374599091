"""The pass, on stock code and on our ops, without Inductor."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convops
from convops.testing import emulate
from convops.testing.compare import assert_near
from tests.compiler.graphs import Rewriting, assert_as_eager

C, aten = 4, torch.ops.aten
with_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="expects oneDNN's routes")


def line(*taps):
    return torch.randn(2, 9, C).mT, torch.randn(C, 1, *taps), torch.randn(C)


def plane(*taps):
    return torch.randn(2, C, 7, 7), torch.randn(C, 1, *taps), torch.randn(C)


def rewritten(function, tensors, training=False, **options):
    backend = Rewriting(**options)
    assert_as_eager(torch.compile(function, backend=backend, fullgraph=True), function, tensors, training)
    return backend


def norm(y, b):
    return F.batch_norm(y, b.detach(), b.detach().exp(), b, b)


def in_place(x, w, b):
    y = norm(F.conv2d(F.pad(x, (0, 2, 1, 1)), w, groups=C), b)
    y += x
    return F.relu(y, inplace=True)


def mixer(x, w, b):
    y = F.silu(F.conv1d(x, w, b, padding=3, groups=C)[..., : x.shape[-1]])
    return F.linear((y * x).transpose(1, 2), w[:, 0]), y.view(-1)


def shared(x, w, b):
    y = F.conv1d(x, w, b, groups=C)
    return y.relu() + y


def overwritten_input(x, w, b):
    x = x * 1
    y = F.conv1d(x, w, b, groups=C)
    x.mul_(2)
    return y.relu()


def written_through_a_view(x, w, b):
    y = F.conv1d(x, w, b, groups=C)
    y.transpose(1, 2).mul_(2)
    return y


def written_copy(x, w, b):
    y = F.conv1d(x, w, padding=3, groups=C)[..., :9]
    gate = y.contiguous()
    gate.sigmoid_()
    return y * gate


def written_by_keyword(x, w, b):
    x = x.detach().clone()
    y = F.conv1d(x, w.detach(), groups=C)
    torch.clamp_(min=b[0].detach(), input=x)
    return y.relu() * b[1]


def updated_statistics(x, w, b):
    statistics = b.detach().clone(), b.detach().exp()
    y = F.batch_norm(F.conv1d(x, w, groups=C), *statistics)
    F.batch_norm(x, *statistics, training=True)
    return y.detach().relu() + x[..., 2:]


def other_grad_mode(x, w, b):
    y = F.conv1d(x, w, b, groups=C)
    with torch.no_grad():
        return y.relu()


def lfm2(x, w, b):
    before, after, v = F.linear(x.mT, w[:, 0].repeat(3, 1)).transpose(-1, -2).chunk(3, dim=-2)
    u = before * v
    _, channels, length = u.shape
    y = F.conv1d(u.to(w.dtype), w, b, padding=3, groups=channels)[:, :, :length]
    return (after * y.to(x.dtype)).transpose(-1, -2).contiguous()


def hyena(x, w, b):
    q, k, v = x.contiguous().repeat(1, 3, 1).split(C, 1)
    y = F.conv1d(k * v, w, stride=1, padding=2, groups=C)[..., : x.shape[-1]] + b[None, :, None]
    return q * y


def canon(x, w, b):
    tokens = x.mT
    y = F.conv1d(F.pad(tokens.transpose(1, 2), (6, 0)), w, b, dilation=2, groups=C)
    return F.silu(y.permute(0, 2, 1)) + tokens


def causal(x, w):
    return F.conv1d(F.pad(x, (w.shape[2] - 1, 0)), w, groups=C)


CASES = {
    "lfm2": (lfm2, line(4), ("pre-gate", "crop", "post-gate", "transposition")),
    "hyena": (hyena, line(3), ("pre-gate", "crop", "batch norm", "post-gate")),
    "canon": (canon, line(4), ("pad", "transposition", "silu", "residual")),
    "gate and residual": (lambda x, w, b: causal(x * x, w) + x, line(3), ("pre-gate", "pad", "residual")),
    "product in two roles": (
        lambda x, w, b: convops.conv1d(u := x * x, w, padding="causal", groups=C, residual=u),
        line(3),
        ("pre-gate",),
    ),
    "pad in two roles": (
        lambda x, w, b: convops.conv2d(p := F.pad(x, (1, 1, 1, 1)), w, padding=1, groups=C, residual=p),
        plane(3, 3),
        ("pad",),
    ),
    "residual before a gate": (lambda x, w, b: (causal(x, w) + x) * x, line(3), ("pad", "residual")),
    "gate that is never stored": (lambda x, w, b: causal(x.exp() * x, w) * x.cos(), line(3), ("pad",)),
    "gate that lies crosswise": (lambda x, w, b: causal(x, w) * x.contiguous(), line(3), ("pad",)),
    "gate that broadcasts": (lambda x, w, b: causal(x[:1], w) * x, line(3), ("pad",)),
    "term that broadcasts": (lambda x, w, b: causal(x[:1], w).tanh() + x, line(3), ("pad", "tanh")),
    "gated long filter": (lambda x, w, b: causal(x * x, w), line(9), ("pad",)),
    "gated centred filter": (lambda x, w, b: F.conv1d(x * x, w, padding=1, groups=C), line(3), ()),
    "image block": (in_place, plane(3, 3), ("pad", "batch norm", "residual", "relu")),
    "mixer": (mixer, line(4), ("crop", "silu")),
    "same": (lambda x, w, b: F.conv1d(x, w, b, padding="same", groups=C).tanh(), line(4), ("tanh",)),
    "transposed": (
        lambda x, w, b: F.conv_transpose1d(x, w, b, 2, groups=C)[..., 1:-2].relu(),
        line(4),
        ("crop", "relu"),
    ),
    "transposed in groups": (
        lambda x, w, b: norm(
            F.conv_transpose2d(x.repeat(4, 16, 3, 3), w.repeat(16, 1, 1, 1), groups=32), b.repeat(8)
        ),
        plane(3, 3),
        ("batch norm",),
    ),
    "crop that stays a view": (lambda x, w, b: F.conv1d(x, w, groups=C)[..., 1:].relu_(), line(3), ()),
    "sum into the other term": (lambda x, w, b: (x * 2).add_(causal(x, w)), line(3), ("pad",)),
    "unbatched": (lambda x, w, b: F.conv1d(F.pad(x[0], (2, 0)), w, b, groups=C), line(3), ("pad",)),
    "ours": (
        lambda x, w, b: norm(convops.conv2d(x, w, groups=C), b).relu(),
        plane(3, 3),
        ("batch norm", "relu"),
    ),
    "strided crop": (
        lambda x, w, b: F.conv1d(x, w, b, 2, groups=C)[..., -3:].relu(),
        line(3),
        ("crop", "relu"),
    ),
    "updated statistics": (updated_statistics, line(3), ("batch norm",)),
    "keywords": (
        lambda x, w, b: aten.conv1d(aten.constant_pad_nd(self=x, pad=[2, 0]), w, groups=C),
        line(3),
        ("pad",),
    ),
    "shared": (shared, line(3), ()),
    "negative pad": (lambda x, w, b: F.conv1d(F.pad(x, (0, -2)), w, padding=1, groups=C), line(3), ()),
    "reflected pad": (lambda x, w, b: F.conv1d(F.pad(x, (1, 1), "reflect"), w, groups=C), line(3), ()),
    "channel slice": (lambda x, w, b: F.conv1d(x, w, groups=C)[:, :2], line(3), ()),
    "written view": (written_through_a_view, line(3), ()),
    "written copy": (written_copy, line(4), ()),
    "written by keyword": (written_by_keyword, line(3), ()),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_what_is_absorbed(name, training):
    function, tensors, absorbed = CASES[name]
    assert rewritten(function, tensors, training).absorbed == [absorbed]


def test_a_call_is_not_moved_past_a_write_or_a_change_of_mode():
    assert rewritten(overwritten_input, line(3)).absorbed == [()]
    x, w, b = (t.requires_grad_() for t in line(3))
    backend = Rewriting()
    assert not torch.compile(other_grad_mode, backend=backend)(x, w, b).requires_grad
    assert backend.absorbed == [()]


def test_an_activation_that_only_writes_the_result_stays_apart():
    assert rewritten(
        lambda x, w, b: torch.tanh(x, out=causal(x, w)), [t.contiguous() for t in line(3)]
    ).absorbed == [("pad",)]


def test_a_crop_does_not_pass_a_call_off_as_a_matrix_product():
    def function(x, w):
        return F.conv1d(x, w, stride=4, padding=4)[..., 1:2]

    assert rewritten(function, (torch.randn(1, 64, 16), torch.randn(64, 64, 2))).report[0].route is None


def test_a_patch_embedding_is_a_matrix_product_unless_its_sizes_vary():
    def function(x, w):
        return F.conv2d(x, w, stride=8).flatten(2).mT

    tensors, backend = (last(2, 3, 17, 24), last(5, 3, 8, 8)), Rewriting()
    assert rewritten(function, tensors, training=True).report[0].route == "product"
    assert_as_eager(torch.compile(function, backend=backend, dynamic=True), function, tensors, training=False)
    assert backend.report[0].route is None


def test_our_op_keeps_its_layout_after_a_result_whose_layout_was_changed():
    def function(x, w, b):
        y = convops.conv1d(x, w, groups=C, channels_last=False)
        return convops.conv1d((y.mT * b).mT, w.expand(C, C, 3)).view(-1)

    assert rewritten(function, line(3), stock=False).absorbed == [("transposition",)]


def test_numpy_integers_are_left_to_torch():
    def function(x, w, b):
        y = F.conv1d(F.pad(x, (np.int64(2), 0)), w, groups=C)
        return F.conv1d(y, w, stride=np.int64(2), groups=C)

    assert [entry.route for entry in rewritten(function, line(3)).report] == ["ours", None]


def test_a_result_may_be_addressed_by_strides_or_reshaped_in_place():
    def addressed(x, w, b):
        return F.conv1d(x, w, groups=C)[..., 1:].as_strided((3, 3), (2, 1)) + 0

    def reshaped(x, w, b):
        return F.conv1d(x, w, groups=C).transpose_(1, 2).relu()

    assert rewritten(addressed, line(3)).absorbed == [()]
    assert rewritten(reshaped, line(3)).absorbed == []


def test_a_result_is_no_view_where_eager_modes_is_none():
    def function(x, w, b):
        y = x.mT + causal(x, w).mT
        return y.as_strided(y.shape, y.stride()).mul_(2)

    assert rewritten(function, line(3)).absorbed == [("pad", "transposition", "residual")]


@pytest.mark.parametrize("trained", [0, 1])
def test_a_call_that_gives_way_keeps_no_more_for_backward_than_in_eager_mode(trained):
    def function(x, w):
        x, w = x * 1, w * 1
        y = convops.conv1d(x, w)
        (x, w)[trained].zero_()
        return y

    tensors = torch.randn(2, 3, 8).double(), torch.randn(4, 3, 3).double()
    leaf, compiled = tensors[trained].requires_grad_(), torch.compile(function, backend=Rewriting())
    assert_near(*(torch.autograd.grad(f(*tensors).sum(), leaf)[0] for f in (compiled, F.conv1d)))


def test_two_results_share_memory_only_if_they_do_in_eager_mode():
    def function(x, w, b):
        y = F.conv1d(x, w, padding=3, groups=C)[..., :9]
        return y, y.contiguous(), y.mT

    y, copy, view = torch.compile(function, backend=Rewriting())(*line(4))
    assert y.data_ptr() == view.data_ptr() != copy.data_ptr()


@pytest.mark.parametrize("weight, scale", [(0.02, 1e-6), (2.0, 3e4)])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_a_fold_keeps_the_range_of_float16(weight, scale, autocast):
    def function(x, w, s):
        y = F.conv2d(x, w, groups=C)
        return F.batch_norm(y, 0 * s[:, 0, 0], s[:, 0, 0] ** -2, eps=1e-30) if autocast else y * s

    x = (torch.randn(2, C, 12, 12) * 0.002 / (weight * scale) ** 0.75).half().float()
    tensors = x, weight * (1 + torch.rand(C, 1, 7, 7)), torch.full((C, 1, 1), scale)
    tensors, backend = [t if autocast else t.half() for t in tensors], Rewriting()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        found = torch.compile(function, backend=backend)(*tensors)
    assert (found.dtype, backend.absorbed) == (torch.float16, [("batch norm",)])
    assert_near(found, function(*(t.double() for t in tensors)))


def test_every_device_gets_the_rewritten_calls(target):
    function, tensors, absorbed = CASES["mixer"]
    found = rewritten(function, [t.to(target.device) for t in tensors], training=True).absorbed
    is_ours = target.kernel == "native" or (target.backend, target.kernel) == ("cpu", None)
    assert found == [absorbed] * is_ours


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.triton), "mps"])
def test_a_gpu_takes_a_depthwise_call_once_it_is_large(device):
    layer = torch.compile(nn.Conv1d(256, 256, 4, groups=256), backend="convops", dynamic=False)
    with emulate(device):
        routes = [convops.explain(layer, torch.empty(2, 256, n)).rewrites[0].route for n in (64, 4096)]
    assert routes == [None, "ours"]


@pytest.mark.slow
def test_one_dynamic_graph_serves_every_size():
    def function(x, w, b):
        total = max((-(-x.shape[-1] // 2) - 1) * 2 + 4 - x.shape[-1], 0)
        return mixer(F.conv1d(F.pad(x, (total // 2, total - total // 2)), w, stride=2, groups=C), w, b)

    backend, (_, w, b) = Rewriting(), line(4)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for batch, length in [(3, 21), (2, 10), (5, 33)]:
        assert_as_eager(compiled, function, (torch.randn(batch, length, C).mT, w, b))
    assert backend.graphs == 1
    assert [absorbed[0] for absorbed in backend.absorbed] == ["pad", "crop"]


def test_gates_are_found_with_dynamic_sizes_and_under_autocast():
    backend, (x, w, b) = Rewriting(), line(4)
    w, b = map(nn.Parameter, (w, b))
    compiled = torch.compile(lambda x: lfm2(x, w, b), backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for shape in [(3, 21, C), (2, 10, C)]:
            x = torch.randn(shape).mT
            assert_near(compiled(x), lfm2(x.double(), w.double(), b.double()))
        assert backend.absorbed == [CASES["lfm2"][2]]
        with torch.autocast("cpu", torch.bfloat16):
            found = torch.compile(hyena, backend=backend, fullgraph=True)(
                x.bfloat16(), w[..., 1:], b.bfloat16()
            )
    assert backend.absorbed[1] == CASES["hyena"][2]
    assert_near(found, hyena(x, w[..., 1:], b), 2e-2)


@pytest.mark.parametrize("converted", [False, True])
@with_onednn
def test_autocast_is_followed(converted):
    model = nn.Sequential(
        nn.Conv2d(3, C, 3), nn.Conv2d(C, C, 5, groups=C), nn.BatchNorm2d(C), nn.ReLU()
    ).eval()
    x, backend = torch.randn(2, 3, 12, 12), Rewriting()
    expected = model(x)
    if converted:
        convops.convert(model)
    with torch.autocast("cpu", torch.bfloat16):
        found = torch.compile(model, backend=backend, fullgraph=True)(x)
    found.sum().backward()
    assert (found.dtype, model[1].weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert backend.absorbed == [("batch norm", "relu")]
    assert_near(found, expected, 2e-2)


def test_a_checkpointed_block_is_rewritten():
    def function(*tensors):
        return torch.utils.checkpoint.checkpoint(mixer, *tensors, use_reentrant=False)

    assert len(rewritten(function, line(4), training=True).absorbed) == 1


def test_explain_lists_what_is_rewritten_and_why_the_rest_is_not():
    model = nn.Sequential(nn.Conv2d(3, C, 3), nn.Conv2d(C, C, 5, groups=C), nn.BatchNorm2d(C), nn.ReLU())
    x, norm = torch.randn(2, 3, 12, 12), model[2]
    report = convops.explain(torch.compile(model, backend="convops"), x)
    assert [(entry.layer, entry.route) for entry in report.rewrites] == [("0", None), ("1", "ours")]
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    model.eval().compile(backend="convops")
    assert convops.explain(model, x).splitlines()[:3] == [
        "compile  0 (conv2d): left as it is, as so small a call is all overhead",
        "compile  1 (conv2d): rewritten to our kernel, with its batch norm, relu, as it is depthwise",
        "forward  conv_forward on cpu: vector",
    ]


def test_explain_follows_a_function_across_graph_breaks_every_time():
    def function(x, w, b):
        y = F.conv1d(x, w, groups=C).relu()
        torch._dynamo.graph_break()
        return F.conv1d(y, w, groups=C).tanh()

    for _ in range(2):
        report = convops.explain(torch.compile(function, backend="convops"), *line(3))
        assert [entry.absorbed for entry in report.rewrites] == [("relu",), ("tanh",)]


def test_explain_follows_the_setting():
    class Model(nn.Module):
        @torch.compile(backend="convops")
        def forward(self, x, w, b):
            return F.conv1d(x, w, groups=C)

    model, (x, w, b) = Model(), line(3)
    assert [convops.explain(model, x[..., :n], w, b).rewrites[0].route for n in (5, 7)] == ["ours"] * 2
    with convops.use_kernel("aten"):
        assert convops.explain(model, x, w, b).rewrites[0].route is None


def test_explain_names_the_parts_that_are_compiled_apart():
    model = nn.Sequential(nn.Conv1d(C, C, 3, groups=C))
    model[0].compile(backend="convops")
    assert convops.explain(model, line(3)[0]).startswith("compile  0: shown uncompiled")


def ops_left(function, *tensors, freezing=False):
    """The convolutions that Inductor would be given for a function of our ops."""
    graphs = []

    def backend(module, inputs):
        from convops.compiler import rewrite

        rewrite.rewrite(module.graph, False, freezing)
        module.recompile()
        keep = torch._dynamo.backends.common.aot_autograd(fw_compiler=lambda g, _: graphs.append(g) or g)
        return keep(module, inputs)

    found, expected = torch.compile(function, backend=backend, fullgraph=True)(*tensors), function(*tensors)
    assert_near(found, expected)
    assert found.stride() == expected.stride()
    return [
        str(n.target).split(".")[1]
        for n in graphs[0].graph.nodes
        if "conv" in str(n.target).split(".")[-2:][0]
    ]


def last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


GIVING_WAY = {
    "dense": (convops.conv2d, (2, 4, 6, 6), (5, 4, 3, 3), {"padding": "causal", "activation": "gelu"}, True),
    "1d": (
        convops.conv1d,
        (2, 4, 9),
        (6, 2, 3),
        {"groups": 2, "padding": 1, "padding_mode": "reflect"},
        True,
    ),
    "transposed": (
        convops.conv_transpose2d,
        (2, 4, 5, 5),
        (4, 3, 3, 3),
        {"stride": 2, "padding": "same"},
        True,
    ),
    "other layout": (convops.conv2d, (1, 4, 6, 6), (5, 4, 3, 3), {"channels_last": False}, True),
    "one channel": (convops.conv2d, (2, 1, 6, 6), (5, 1, 3, 3), {}, False),
    "one column": (convops.conv2d, (2, 4, 6, 3), (5, 4, 3, 3), {}, False),
    "strided 1x1": (convops.conv2d, (2, 4, 6, 6), (5, 4, 1, 1), {"stride": 2}, False),
    "wide padding": (convops.conv2d, (2, 4, 6, 6), (5, 4, 2, 2), {"padding": 3}, False),
}


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize("name", GIVING_WAY)
@with_onednn
def test_our_ops_give_way_only_where_aten_is_safe(name):
    op, x, w, options, gives_way = GIVING_WAY[name]
    found = ops_left(lambda x, w: op(x, w, **options), last(*x), torch.randn(w, requires_grad=True))
    assert found == ["convolution" if gives_way else "conv_forward"]


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@with_onednn
def test_a_primitive_gives_way_too():
    def function(x, w):
        return torch.ops.convops.conv_forward(x, w, None, None, [9], [1], [2], [1], 1, True, "relu", 0.0)

    assert ops_left(function, torch.randn(2, 4, 9), torch.randn(5, 4, 3)) == ["convolution"]


def test_a_primitive_that_gives_way_ignores_autocast():
    def function(x, w):
        with torch.autocast("cpu"):
            return torch.ops.convops.conv_forward(x, w, None, None, [9], [1], [2], [1], 1, True, None, 0.0)

    rewritten(function, (torch.randn(2, 4, 9), torch.randn(5, 4, 3)))


@pytest.mark.parametrize(
    "taps, activation, route", [(5, F.relu, None), (3, F.silu, "ours"), (7, F.relu, "ours")]
)
@torch.no_grad()
@with_onednn
def test_a_frozen_filter_is_left_where_onednn_is_as_fast(taps, activation, route):
    layer = nn.Conv2d(64, 64, taps, padding=taps // 2, groups=64, bias=False)
    compiled = torch.compile(lambda x: activation(layer(x)), backend="convops")
    with torch._inductor.config.patch(freezing=True):
        report = convops.explain(compiled, last(4, 64, 28, 28))
    assert report.rewrites[0].route == route


@pytest.mark.parametrize("members, stride, route", [(4, 2, "ours"), (8, 1, "ours"), (8, 2, None)])
@torch.no_grad()
@with_onednn
def test_small_groups_are_rewritten_with_their_neighbours(members, stride, route):
    def function(x, w, b):
        return norm(F.conv2d(x, w, None, stride, 1, groups=16), b).relu()

    channels = 16 * members
    tensors = torch.randn(2, channels, 28, 28), torch.randn(channels, members, 3, 3), torch.randn(channels)
    assert convops.explain(torch.compile(function, backend="convops"), *tensors).rewrites[0].route == route
    assert_as_eager(torch.compile(function, backend=Rewriting()), function, tensors, False)


@torch.no_grad()
def test_without_onednn_nothing_is_left_to_it():
    def function(x):
        return convops.conv2d(F.conv2d(x, w, None, 2, 1, groups=16), dense)

    compiled, routes = torch.compile(function, backend="convops"), []
    for members in (1, 8):
        x, w, dense = (
            last(2, 16 * members, 28, 28),
            nn.Parameter(last(16 * members, members, 3, 3)),
            nn.Parameter(last(8, 16 * members, 1, 1)),
        )
        for enabled in (True, False):
            with (
                torch.backends.mkldnn.flags(enabled, allow_tf32=None),
                torch._inductor.config.patch(freezing=True),
            ):
                routes.append([entry.route for entry in convops.explain(compiled, x).rewrites])
    on = [None, "aten"] if torch.backends.mkldnn.is_available() else ["ours", None]
    assert routes == [on, ["ours", None]] * 2
