"""The kernel for small 1d convolutions at a few positions."""

import random

import pytest
import torch

import convops
from convops.core.activations import ACTIVATIONS
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS


@pytest.mark.parametrize("op", [convops.conv1d, convops.conv_transpose1d])
def test_random_calls_match_the_reference(op):
    for seed in range(60):
        draw = random.Random(seed)
        groups, taps = draw.choice([1, 1, 2, 3]), draw.randint(1, 5)
        inputs, outputs = (draw.choice([2, 3, 8, 17, 48]) for _ in range(2))
        x = LAYOUTS[draw.choice(list(LAYOUTS))](torch.randn(draw.randint(1, 2), groups * inputs, 12))
        shape = (groups * outputs, inputs) if op is convops.conv1d else (groups * inputs, outputs)
        w = LAYOUTS[draw.choice(["contiguous", "channels_last"])](torch.randn(*shape, taps) / inputs)
        args = (x, w, draw.choice([None, torch.randn(2 * groups * outputs)[::2]]))
        options = {"stride": draw.randint(1, 3), "dilation": draw.randint(1, 2), "groups": groups}
        options |= {"padding": [(draw.randint(-1, 4), draw.randint(-1, 4))], "negative_slope": 0.3}
        options["activation"] = draw.choice([None, *ACTIVATIONS])
        with convops.use_kernel("steps"):
            options["residual"] = torch.randn_like(op(*args, **options)) if seed % 2 else None
            assert convops.explain(op, *args, **options).steps[0].family == "steps"
            assert_matches_reference(op, args, options, gradients=False)


@pytest.mark.parametrize(("frames", "is_chosen"), [(1, True), (4000, False)])
def test_it_takes_a_step_and_leaves_a_long_signal(frames, is_chosen):
    report = convops.explain(convops.stream_conv, torch.empty(1, 32, frames), torch.empty(32, 32, 3))
    assert (report.steps[0].family == "steps") == is_chosen
