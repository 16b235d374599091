"""The one layout copy, between any two arrangements of a tensor."""

import pytest
import torch

from convops.core import layout
from convops.core.problem import Spec
from convops.cuda.schedule import plan_copy
from convops.testing import emulate
from convops.testing.layouts import LAYOUTS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("arrangement", LAYOUTS)
@pytest.mark.parametrize("channels_last", [False, True], ids=["to channels-first", "to channels-last"])
def test_a_copy_pads_its_fastest_dimension_with_zeros(arrangement, channels_last):
    tensor = LAYOUTS[arrangement](torch.randn(2, 72, 5, 16, device=DEVICE))
    padding = (0, 0, 0, 0, 0, 3) if channels_last else (0, 8)
    expected = torch.nn.functional.pad(tensor, padding)
    spec = layout.dense(expected.shape, torch.float32, channels_last)
    copy = layout.allocate(spec, DEVICE).fill_(torch.nan)
    with emulate("cuda"):
        plan_copy(Spec.of(tensor), spec)(tensor, copy)
    assert torch.equal(copy, expected)


def test_a_copy_back_leaves_the_padding_behind():
    copy = torch.randn(3, 24, 5, 8, device=DEVICE)
    tensor = layout.allocate(layout.dense((3, 24, 5, 7), torch.float32, channels_last=True), DEVICE)
    with emulate("cuda"):
        plan_copy(Spec.of(tensor), Spec.of(copy), back=True)(tensor, copy)
    assert torch.equal(tensor, copy[..., :7])


@pytest.mark.parametrize("width", [1, 3])
def test_a_bundle_of_groups_is_block_diagonal(width):
    groups = torch.randn(4, 5, width, device=DEVICE)
    copy = torch.empty(4, 5, 2 * width, device=DEVICE)
    with emulate("cuda"):
        plan_copy(Spec.of(groups), Spec.of(copy), bundle=2)(groups, copy)
    assert torch.equal(copy.view(2, 10, -1), torch.stack([torch.block_diag(*two) for two in groups.split(2)]))
