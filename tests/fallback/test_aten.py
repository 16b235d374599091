"""The ATen route's backward."""

import pytest
import torch

import convops
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("padding", [1, ((2, 0), (-1, 1))], ids=["even", "uneven"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dense_backward_is_one_call_of_aten(layout, padding, dtype):
    x, w = (LAYOUTS[layout](torch.randn(shape, dtype=dtype)) for shape in [(2, 4, 7, 8), (6, 4, 3, 3)])
    args, options = (x, w, torch.randn(6)), {"stride": 2, "padding": padding}
    assert_matches_reference(convops.conv2d, args, options)
    output = convops.conv2d(*(t.requires_grad_() for t in args), **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output.sum().backward()
    calls = [event.name for event in profile.events() if event.name.startswith("aten::convolution")]
    assert calls == ["aten::convolution_backward"]
