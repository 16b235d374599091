import pytest
import torch

import convops
from convops.cpu.families import ATEN_POLICY
from convops.fallback import aten
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS
from tests.memory import new_memory_holding_nans


@pytest.mark.parametrize("channels", [2, 7, 12, 32])
def test_a_strided_pointwise_weight_gradient_is_channels_last_only_with_whole_vectors(channels):
    """Otherwise oneDNN corrupts the heap, which no value would show."""
    args = LAYOUTS["channels_last"](torch.randn(2, channels, 4, 4)), torch.randn(2, channels, 1, 1)
    step = convops.explain(convops.conv2d, args[0], args[1].requires_grad_(), stride=(2, 1)).steps[-1]
    assert step.op == "conv_weight_grad"
    assert aten.runs_channels_last(step.problem, ATEN_POLICY) == (channels == 32)
    assert_matches_reference(convops.conv2d, args, {"stride": (2, 1)})


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("depth, taps, stride, padding", [(3, 4, 2, 3), (2, 5, 2, 4), (4, 5, 3, 4)])
def test_a_widely_padded_and_strided_depth_has_the_right_weight_gradient(
    depth, taps, stride, padding, layout
):
    """With AVX-512, oneDNN's is wrong or crashes."""
    x, w = (LAYOUTS[layout](torch.randn(shape)) for shape in [(3, 19, depth, 9, 4), (5, 19, taps, 1, 1)])
    options = {"stride": (stride, 3, 2), "padding": (padding, 0, 0)}
    assert_matches_reference(convops.conv3d, (x, w), options)
    assert_matches_reference(convops.conv_transpose3d, (convops.conv3d(x, w, **options), w), options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("channels, taps", [(3, 15), (16, 31)])
def test_a_wide_16_bit_filter_on_a_few_channels_returns(channels, taps, dtype):
    """With AVX-512 BF16, oneDNN's code generator loops for ever."""
    x = LAYOUTS["channels_last"](torch.randn(2, channels, 30, 150, dtype=dtype))
    w = torch.randn(channels, 1, 1, taps, dtype=dtype)
    options = {"padding": (0, taps // 2), "groups": channels}
    assert_matches_reference(convops.conv2d, (x, w), options)
    with convops.use_kernel("aten"):
        assert_matches_reference(convops.conv2d, (x, w), options)


@pytest.mark.parametrize(
    "size, taps, stride",
    [
        pytest.param((14, 3), (3, 3), (2, 2), id="one column"),
        pytest.param((4, 9, 4), (4, 4, 3), (3, 1, 2), id="one column in 3d"),
        pytest.param((140,), (8,), (4,), id="a long stride"),
        pytest.param((12, 36), (4, 4), (4, 4), id="patches"),
    ],
)
def test_a_strided_bfloat16_forward_is_right(size, taps, stride):
    """With AMX, oneDNN's is wrong."""
    x, w = torch.randn(2, 16, *size).bfloat16(), torch.randn(17, 16, *taps).bfloat16()
    assert_matches_reference(getattr(convops, f"conv{len(size)}d"), (x, w), {"stride": stride})


@pytest.mark.parametrize(
    "size, taps, stride",
    [((6, 11, 18), (3, 5, 4), (2, 1, 1)), ((6, 32), (1, 2), (2, 1)), ((6, 65), (2, 4), (2, 2))],
    ids=["planes in no window", "a full row", "a full strided row"],
)
def test_strided_bfloat16_gradients_read_no_unwritten_memory(size, taps, stride):
    """With AMX, oneDNN's do. It shows only if that memory holds a NaN."""
    x, w = torch.randn(2, 32, *size).bfloat16(), torch.randn(3, 32, *taps).bfloat16()
    conv, conv_transpose = (getattr(convops, f"{name}{len(size)}d") for name in ("conv", "conv_transpose"))
    leftover = [(n - k) % s for n, k, s in zip(size, taps, stride, strict=True)]
    y = conv(x, w, stride=stride)
    with new_memory_holding_nans():
        assert_matches_reference(conv, (x, w), {"stride": stride})
        assert_matches_reference(conv_transpose, (y, w), {"stride": stride, "output_padding": leftover})
