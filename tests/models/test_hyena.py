import copy

import torch
import torch.nn.functional as F

import convops
from convops.testing.compare import assert_near
from convops.tools.bench.networks import Hyena


def test_a_hyena_model_learns_as_its_torch_fft_twin_does():
    """The task is to repeat the input of 20 tokens before, which only the long filter reaches."""
    twin = torch.nn.Sequential(Hyena(8, 96), Hyena(8, 96))
    ours, x, curves = copy.deepcopy(twin), torch.randn(4, 96, 8), []
    for block in ours:
        block.convolve = convops.fft_conv1d
    for model in (ours, twin):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for _ in range(25):
            loss = F.mse_loss(model(x)[:, 20:], x[:, :-20])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    assert curves[0][-1] < 0.6 * curves[0][0]
    assert_near(*curves)
    for found, expected in zip(ours.parameters(), twin.parameters(), strict=True):
        assert_near(found, expected, 1e-4)
        assert_near(found.grad, expected.grad, 1e-3)
