"""Seeded random problems through the shaders. CONVOPS_SWEEP multiplies their number."""

import os
import random

import pytest
import torch

from convops import causal_conv1d, causal_conv1d_update
from convops.activations import ACTIVATIONS
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS

SEEDS = range(4 * int(os.environ.get("CONVOPS_SWEEP", "1")))
ops = torch.ops.convops


class Draw(random.Random):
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

    def indices(self, values):
        tensor = torch.tensor(values, dtype=torch.int32, device=self.target.device)
        return LAYOUTS[self.choice(["contiguous", "sliced", "permuted"])](tensor)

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


def causal_call(draw):
    batch, channels, length = draw.randint(1, 3), draw.choice([1, 3, 34]), draw.choice([1, 2, 7, 16, 41, 75])
    width, dilation = draw.choice([1, 2, 3, 4, 5, 8, 9, 20]), draw.choice([1, 1, 2, 5])
    kwargs = {"dilation": dilation, "activation": draw.activation()}
    sequences, packing = batch, draw.choice([None, "cu_seqlens", "seq_idx"])
    if packing == "cu_seqlens":
        batch, sequences = 1, draw.randint(1, 7)
        kwargs[packing] = draw.indices([0, *sorted(draw.each(sequences - 1, range(length + 1))), length])
    elif packing == "seq_idx":
        rows = [draw.each(length, [-1, 0, 0, 1, 2]) for _ in range(batch)]
        kwargs[packing] = draw.indices([sorted(row) if draw.random() < 0.5 else row for row in rows])
    kwargs["initial_state"] = draw.maybe(sequences, channels, dilation * (width - 1))
    kwargs["return_final_state"] = packing != "seq_idx" and draw.random() < 0.6
    return (draw.tensor(batch, channels, length), draw.tensor(channels, width), draw.maybe(channels)), kwargs


@pytest.mark.parametrize("seed", SEEDS)
def test_causal(shaders, seed):
    draw = Draw(seed, shaders)
    for _ in range(15):
        args, kwargs = causal_call(draw)
        floor = 1e-3 if args[0].shape[1] == 1 else 0.0  # a lone bias gradient may cancel to almost nothing
        assert_matches_reference(causal_conv1d, args, kwargs, arrange_grad=draw.arrange, floor=floor)


@pytest.mark.parametrize("seed", SEEDS)
def test_update(shaders, seed):
    draw = Draw(seed, shaders)
    for _ in range(10):
        batch, channels, width = draw.choice([1, 3, 20]), draw.choice([1, 5, 130]), draw.randint(2, 6)
        kwargs = {"dilation": draw.randint(1, 3), "activation": draw.activation()}
        rows, columns = batch, kwargs["dilation"] * (width - 1) + draw.choice([0, 1, 4])
        if draw.random() < 0.5:
            rows += 2
            kwargs["state_indices"] = draw.indices(draw.sample(range(-2, rows), batch))
        if draw.random() < 0.5:
            kwargs["cache_seqlens"] = draw.indices(draw.each(batch, range(50)))
        arrange = LAYOUTS[draw.choice([name for name in LAYOUTS if name != "expanded"])]
        state = arrange(shaders.randn(rows, channels, columns))
        x = draw.tensor(batch, channels, draw.choice([1, 2, 9]))
        args = x, state, draw.tensor(channels, width), draw.maybe(channels)
        assert_matches_reference(causal_conv1d_update, args, kwargs)
