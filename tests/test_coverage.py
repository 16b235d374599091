"""Every op, and every family of every device, runs and is held to the reference.

The cases come from the registry, so a new op or family is here at once, and fails until a call reaches it.
"""

import dataclasses

import pytest
import torch

import convops
from convops.core.family import ADJOINT, BACKWARD, FORWARD, WEIGHT_GRAD
from convops.cuda import vendor
from convops.dispatch import plans
from convops.fallback import halves
from convops.ops import shortcut
from convops.testing import sample_inputs
from convops.testing.compare import assert_matches_reference
from tests.overloads import OPS, overload
from tests.targets import TARGETS

DEVICES = dict.fromkeys(dataclasses.replace(target, kernel=None) for target in TARGETS)
KERNELS = [
    pytest.param(device, family, op, id=f"{device}-{family.name}-{op}")
    for device in DEVICES
    for family in plans.BACKENDS[device.backend].families()
    for op in family.ops
]
# The shapes of x, w and y, groups and dtype of problems that the samples lack.
RARER = [
    ((1, 2, 64), (2, 1, 17), (1, 2, 48), 2, torch.bfloat16),  # a long filter
    ((2, 3, 1), (4, 3, 1), (2, 4, 1), 1, torch.float32),  # one position
    ((2, 2, 6, 5), (2, 1, 3, 3), (2, 2, 4, 3), 2, torch.float32),  # a depthwise 3×3
]


@pytest.mark.parametrize("op", OPS, ids=str)
def test_every_op_matches_the_reference(target, op):
    samples = sample_inputs(op, target.device)
    assert samples
    for args, kwargs in samples:
        assert_matches_reference(op, args, kwargs, gradients=not target.emulated)


def calls(op, device):
    for dtype in (torch.float32, torch.bfloat16):
        yield from sample_inputs(overload(op), device.device, dtype)
    for *shapes, groups, dtype in RARER:
        x, w, y = (device.randn(*shape, dtype=dtype) for shape in shapes)
        rank = x.dim() - 2
        shared = [1] * rank, [0] * rank, [1] * rank, groups, False
        arguments = {
            FORWARD: (x, w, None, None, y.shape[2:], *shared, None, 0.0),
            ADJOINT: (y, w, None, None, x.shape[2:], *shared, None, 0.0),
            WEIGHT_GRAD: (x, y, w.shape[2:], *shared, dtype),
            BACKWARD: (y, x, w, None, *shared[:-1], None, 0.0, [True, True, False]),
        }
        if op in arguments:
            yield arguments[op], {}


def family_of(op, args, kwargs):
    try:
        return convops.explain(overload(op), *args, **kwargs).steps[0].family
    except RuntimeError as error:
        if "cannot serve" not in str(error):
            raise


@pytest.fixture
def small_samples_are_halved(monkeypatch):
    monkeypatch.setattr(halves.aten, "MOST_ELEMENTS", 60)
    monkeypatch.setattr(vendor, "_INT32_LIMIT", 120)
    shortcut.forget()
    yield
    shortcut.forget()


@pytest.mark.parametrize(("device", "family", "op"), KERNELS)
def test_every_family_matches_the_reference(device, family, op, request):
    kernel = family.name
    if family.name == halves.FAMILY.name:  # it calls on others, so it cannot be forced
        request.getfixturevalue("small_samples_are_halved")
        kernel = "aten"
    with dataclasses.replace(device, kernel=kernel).active():
        call = next((call for call in calls(op, device) if family_of(op, *call) == family.name), None)
        assert call, "no call reaches this family: add a sample, or a row to RARER"
        assert_matches_reference(overload(op), *call, gradients=False)
