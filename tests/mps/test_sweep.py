"""Seeded random problems through the shaders, with sizes of x and y that no public call relates."""

import random

import pytest
import torch

import convops
from convops.core.activations import ACTIVATIONS
from convops.mps import backward
from convops.testing import fuzz
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS

SEEDS = range(4)
ops = torch.ops.convops


class Draw(random.Random):
    def __new__(cls, seed, target):  # Python 3.10's takes one argument
        return super().__new__(cls, seed)

    def __init__(self, seed, target):
        super().__init__(seed)
        self.target, self.dtype = target, torch.float32

    def arrange(self, tensor):
        return self.choice([*LAYOUTS.values(), LAYOUTS["channels_last"]])(tensor)

    def tensor(self, *shape):
        return self.arrange(self.target.randn(*shape, dtype=self.dtype))

    def maybe(self, *shape):
        return self.tensor(*shape) if self.random() < 0.6 else None

    def each(self, rank, choices):
        return [self.choice(choices) for _ in range(rank)]

    def activation(self):
        return self.choice([None, *ACTIVATIONS])


def convolutions(draw):
    rank, groups, batch = draw.randint(1, 3), draw.choice([1, 2, 3, 35]), draw.randint(1, 2)
    inputs, outputs = draw.choice([(1, 1), (1, 1), (1, 2), (2, 5), (3, 1)] if groups < 35 else [(1, 1)])
    longest, widest = {1: (70, 19), 2: (12, 6), 3: (5, 3)}[rank]
    x_size, y_size = draw.each(rank, range(1, longest)), draw.each(rank, range(1, longest))
    taps, steps = draw.each(rank, range(1, widest + 1)), [1, 1, 1, 2, 2, 3, 4, 6]
    geometry = draw.each(rank, steps), draw.each(rank, range(-2, 6)), draw.each(rank, steps), groups
    x, y = (batch, groups * inputs, *x_size), (batch, groups * outputs, *y_size)
    weight = draw.tensor(groups * outputs, inputs, *taps)
    for op, source, result in ((ops.conv_forward, x, y), (ops.conv_adjoint, y, x)):
        tensors = draw.tensor(*source), weight, draw.maybe(result[1]), draw.maybe(*result)
        yield op, (*tensors, result[2:], *geometry, draw.random() < 0.5, draw.activation(), 0.3)
    tensors = draw.tensor(*x), draw.tensor(*y)
    yield ops.conv_weight_grad, (*tensors, taps, *geometry, draw.random() < 0.5, draw.dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions(shaders, seed):
    draw = Draw(seed, shaders)
    for _ in range(15):
        for op, args in convolutions(draw):
            assert_matches_reference(op, args, gradients=False)


@pytest.mark.parametrize("kind", [fuzz.causal, fuzz.update], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("seed", SEEDS)
def test_causal_family(shaders, kind, seed):
    rng = random.Random(seed)
    for _ in range(12):
        fuzz.check(rng, shaders, [kind])


@pytest.mark.parametrize("long_strips", [False, True])
def test_fused_depthwise_backward(shaders, long_strips, monkeypatch):
    if long_strips:  # as in a large problem
        monkeypatch.setattr(backward, "BUSY_ITEMS", 1)
    draw, fused = Draw(int(long_strips), shaders), 0
    for _ in range(30):
        rank, channels, batch = draw.choice([1, 2, 2]), draw.choice([1, 3, 35]), draw.randint(1, 2)
        longest, widest = {1: (70, 8), 2: (20, 3)}[rank]
        stride = draw.each(rank, [1, 2])
        dilation = [draw.choice([1, 1, 2, 3]) if step == 1 else 1 for step in stride]
        x, y = (draw.tensor(batch, channels, *draw.each(rank, range(1, longest))) for _ in range(2))
        weight = draw.tensor(channels, 1, *draw.each(rank, [*range(1, widest + 1), widest]))
        bias, mask = draw.maybe(channels), draw.each(3, [True, True, False])
        mask[2] &= bias is not None
        mask[0] |= not any(mask)
        geometry = stride, draw.each(rank, range(-2, 6)), dilation, channels
        args = y, x, weight, bias, *geometry, draw.activation(), 0.3, mask
        fused += convops.explain(ops.conv_backward, *args).steps[0].family == "depthwise"
        assert_matches_reference(ops.conv_backward, args, gradients=False)
    assert fused >= 20
