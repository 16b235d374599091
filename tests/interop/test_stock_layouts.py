"""A converted layer gives the strides that stock's does."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode

import convops
from convops.core.layout import same_addresses
from convops.testing import layouts
from convops.testing.compare import assert_near


def image(x):
    """One picture as a decoder gives it, with a batch dimension put in front."""
    return x[0].movedim(0, -1).contiguous().movedim(-1, 0)[None]


LAYOUTS = {
    **layouts.LAYOUTS,
    "image": image,
    "unbatched": lambda x: x[0],
    "unbatched_image": lambda x: image(x)[0],
    "repeated": lambda x: layouts.channels_last(x[:1]).expand(x.shape),
    "cropped": lambda x: layouts.channels_last(torch.cat([x, x], -1))[..., : x.shape[-1]],
    "cropped_image": lambda x: image(torch.cat([x, x], -1))[..., : x.shape[-1]],
    "turned": lambda x: layouts.channels_last(x.mT).mT,
}


def converted(layer):
    twin = copy.deepcopy(layer)
    assert convops.convert(twin).converted
    return twin


def drawn(rng, rank):
    groups, taps = rng.choice([1, 1, 2]), rng.choice([1, 2, 4])
    channels = [groups * rng.choice([1, 2, 3]) for _ in range(2)]
    steps = {"stride": rng.choice([1, 1, 2]), "dilation": rng.choice([1, 1, 2]), "groups": groups}
    least = steps["dilation"] * (taps - 1) + 1
    if rng.random() < 0.3:
        extra = rng.randrange(max(steps["stride"], steps["dilation"]))
        layer = getattr(nn, f"ConvTranspose{rank}d")(*channels, taps, output_padding=extra, **steps)
        least = 1
    else:
        if least > 1 and rng.random() < 0.4:
            steps["padding"] = rng.choice([1, "same"]) if steps["stride"] == 1 else 1
            steps["padding_mode"] = rng.choice(["zeros", "reflect", "replicate", "circular"])
        layer = getattr(nn, f"Conv{rank}d")(*channels, taps, **steps)
    if rng.random() < 0.3:
        layer.weight.data = layouts.channels_last(layer.weight.data)
    more = rng.choice([0, 2])
    return layer, torch.randn(
        rng.choice([1, 2]), channels[0], *[least + rng.randint(0, more) for _ in range(rank)]
    )


def assert_laid_out_alike(ours, stock, x):
    """For a single pixel, stock's size-1 strides vary with the kernel that it runs."""
    a, b, rank = ours(x), stock(x), len(stock.kernel_size)
    case = (stock, stock.weight.stride(), x.shape, x.stride())
    assert a.shape == b.shape and same_addresses(a.shape, a.stride(), b.stride()), case
    assert a.stride() == b.stride() or 1 in (x.shape[-rank:].numel(), a.shape[-rank:].numel()), case


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("draws", [10, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_strides_are_stocks(rank, precision, draws):
    rng, dtype = random.Random(rank), torch.float64 if precision == "float64" else torch.float32
    with torch.no_grad(), torch.autocast("cpu", enabled=precision == "bfloat16"), convops.use_kernel("aten"):
        for _ in range(draws):
            stock, x = drawn(rng, rank)
            ours = converted(stock.to(dtype))
            for layout in LAYOUTS.values():
                assert_laid_out_alike(ours, stock, layout(x.to(dtype)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("draws", [10, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_strides_are_stocks_without_onednn(monkeypatch, rank, draws):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    rng = random.Random(rank)
    with torch.no_grad(), convops.use_kernel("aten"):
        for _ in range(draws):
            stock, x = drawn(rng, rank)
            ours, x = converted(stock), torch.randn(rng.choice([1, 2, 16, 16]), *x.shape[1:])
            for layout in LAYOUTS.values():
                assert_laid_out_alike(ours, stock, layout(x))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("options", [{}, {"padding": 3}, {"dilation": 2}])
def test_a_repeated_call_follows_the_switches_of_onednn_and_nnpack(monkeypatch, groups, options):
    stock, x = nn.Conv2d(4, 4, 3, groups=groups, **options), layouts.channels_last(torch.randn(16, 4, 6, 6))
    ours = converted(stock)
    for onednn, nnpack in ((True, True), (False, True), (False, False), (False, True)):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
        with torch.backends.nnpack.flags(nnpack):
            for _ in range(3):
                assert_laid_out_alike(ours, stock, x)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_decoded_picture_gives_an_output_that_can_be_viewed(target, rank):
    stock = getattr(nn, f"Conv{rank}d")(3, 3, 3, groups=3).to(target.device)
    x = image(target.randn(1, 3, *[4] * rank))
    for input in (x, x[0]):
        assert_near(converted(stock)(input).view(-1), stock(input).view(-1))


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(
    ("batch", "depth", "taps"), [(1, 4, 3), (1, 1300, 3), (1, 4, 4), (2, 4, 1), (16, 4, 1)]
)
def test_3d_on_the_cpu_is_channels_last_only_where_stock_runs_onednn(monkeypatch, onednn, batch, depth, taps):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    stock = nn.Conv3d(4, 2, taps)
    assert_laid_out_alike(converted(stock), stock, layouts.channels_last(torch.randn(batch, 4, depth, 4, 4)))


@pytest.mark.skipif(not torch.backends.cudnn.is_available() or torch.version.hip, reason="needs a CUDA build")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_strides_are_those_that_torch_predicts_on_cuda(dtype):
    rng = random.Random(0)
    for rank in (1, 2, 3) * 4:
        stock, x = drawn(rng, rank)
        stock.padding_mode, ours = "zeros", converted(stock)
        ours.padding_mode = "zeros"
        inputs = [LAYOUTS[name](x) for name in ("contiguous", "channels_last", "image")]
        with FakeTensorMode(), torch.no_grad():
            weight, *inputs = (
                torch.empty_strided(t.shape, t.stride(), dtype=dtype, device="cuda")
                for t in (stock.weight, *inputs)
            )
            for layer in (ours, stock):
                layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), None
            for input in inputs:
                assert_laid_out_alike(ours, stock, input)


@pytest.mark.models
@pytest.mark.parametrize("name", ["Conv2dSame", "StdConv2d", "ScaledStdConv2dSame"])
def test_timms_layers_give_their_own_strides(name):
    stock, x = getattr(pytest.importorskip("timm.layers"), name)(3, 4, 3, stride=2), torch.randn(2, 3, 6, 5)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        ours = converted(stock.to(memory_format=memory_format))
        for layout in LAYOUTS.values():
            assert_laid_out_alike(ours, stock, layout(x))


@pytest.mark.parametrize(
    ("rank", "name"),
    [
        (1, "channels_last"),
        (2, "image"),
        (2, "cropped"),
        (2, "cropped_image"),
        (2, "turned"),
        (3, "channels_last"),
    ],
)
def test_one_compiled_graph_serves_every_size(rank, name):
    torch.compiler.reset()
    stock, counter = getattr(nn, f"Conv{rank}d")(3, 4, 3), CompileCounter()
    ours = torch.compile(converted(stock), backend=counter, fullgraph=True, dynamic=True)
    for batch, size in ((2, 7), (17, 11)):
        x = torch.randn(batch, 3, *range(size, size + rank))
        assert_laid_out_alike(ours, stock, LAYOUTS[name](x))
    assert counter.frame_count == 1


def test_tracers_keep_the_layout_and_do_not_warn():
    stock, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        for input in (layouts.channels_last(x), image(x)):
            assert_laid_out_alike(torch.fx.symbolic_trace(converted(stock)), stock, input)
            if hasattr(torch.jit, "trace"):  # torch 2.16 has none
                assert_laid_out_alike(torch.jit.trace(converted(stock), input), stock, input)
