import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import convops


def flops(function, *shapes, frozen=()):
    """Of the forward, and of the backward."""
    tensors = [torch.randn(shape, requires_grad=i not in frozen) for i, shape in enumerate(shapes)]
    with FlopCounterMode(display=False) as counter:
        output = function(*tensors)
        forward = counter.get_total_flops()
        output.sum().backward()
    assert forward > 0
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
@pytest.mark.parametrize(
    ("name", "input", "weight", "options"),
    [
        ("conv1d", (4, 19), (6, 4, 3), {"stride": 2, "dilation": 2}),
        ("conv2d", (2, 4, 9, 8), (6, 2, 3, 2), {"padding": 1, "groups": 2}),
        ("conv2d", (2, 4, 9, 8), (4, 1, 3, 3), {"padding": "same", "groups": 4}),
        ("conv3d", (2, 2, 5, 6, 7), (3, 2, 1, 2, 3), {"stride": (1, 2, 3)}),
        ("conv_transpose1d", (2, 4, 9), (4, 3, 4), {"stride": 2, "padding": 1, "groups": 2}),
        ("conv_transpose2d", (2, 4, 5, 3), (4, 3, 3, 3), {"stride": 2, "output_padding": 1}),
    ],
)
def test_convolutions_count_as_stocks_do(name, input, weight, options, frozen):
    ours, stock = getattr(convops, name), getattr(F, name)
    counted = flops(lambda x, w: ours(x, w, **options, activation="silu"), input, weight, frozen=frozen)
    assert counted == flops(lambda x, w: F.silu(stock(x, w, **options)), input, weight, frozen=frozen)


def test_the_causal_ops_count_as_a_depthwise_convolution():
    stock = flops(lambda x, w: F.conv1d(F.pad(x, (3, 0)), w, groups=6), (2, 6, 9), (6, 1, 4))
    assert flops(lambda x, w: convops.causal_conv1d(x, w, activation="silu"), (2, 6, 9), (6, 4)) == stock
    assert (
        flops(lambda x, w: convops.causal_conv1d(x, w, pre_gate=x, post_gate=x), (2, 6, 9), (6, 4)) == stock
    )
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        convops.causal_conv1d_update(torch.randn(2, 6, 9), torch.randn(2, 6, 3), torch.randn(6, 4))
    assert counter.get_total_flops() == stock[0] == 2 * (2 * 6 * 9) * 4


def test_converting_a_model_on_the_meta_device_keeps_every_layers_count():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 7, groups=8))
        x = torch.empty(2, 3, 32, 32)

    def counts():
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return {layer: sum(ops.values()) for layer, ops in counter.get_flop_counts().items()}

    before = counts()
    convops.convert(model)
    assert counts() == before


@pytest.mark.parametrize("mode", ["enable_grad", pytest.param("inference_mode", marks=pytest.mark.slow)])
def test_the_first_counter_of_a_process_needs_no_import(mode):
    code = f"""if True:
        import torch, convops
        from torch.utils.flop_counter import FlopCounterMode
        convops.convert(layer := torch.nn.Conv1d(4, 8, 3))
        with torch.{mode}(), FlopCounterMode(display=False) as counter:
            layer(torch.randn(1, 4, 10))
        assert counter.get_total_flops() == 2 * (8 * 8) * (4 * 3)"""
    subprocess.run([sys.executable, "-c", code], check=True)
