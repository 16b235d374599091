import pytest
import torch

import convops
from convops.cpu.families import ATEN_POLICY
from convops.fallback import aten
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS


@pytest.mark.parametrize("channels", [2, 7, 12, 32])
def test_a_strided_pointwise_weight_gradient_is_channels_last_only_with_whole_vectors(channels):
    """Otherwise oneDNN corrupts the heap, which no value would show."""
    args = LAYOUTS["channels_last"](torch.randn(2, channels, 4, 4)), torch.randn(2, channels, 1, 1)
    step = convops.explain(convops.conv2d, args[0], args[1].requires_grad_(), stride=(2, 1)).steps[-1]
    assert step.op == "conv_weight_grad"
    assert aten.runs_channels_last(step.problem, ATEN_POLICY) == (channels == 32)
    assert_matches_reference(convops.conv2d, args, {"stride": (2, 1)})
