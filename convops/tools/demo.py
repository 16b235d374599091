"""Train a small depthwise-separable network under torch.compile, beside its torch.nn twin.

Then take an unchanged stock model through the "convops" back end, beside Inductor.
"""

from __future__ import annotations

import argparse
import copy
import functools
import os
import shutil
import sys
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import convops
from convops.compiler import torch_private
from convops.testing import emulate
from convops.tools import machine
from convops.tools.bench import timing

_TOLERANCE = 1e-3


class Stock(nn.Module):
    """A stem, a strided depthwise filter with "same" padding, a pointwise mix, and a linear head."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 16, 3, stride=2, groups=16)
        self.pointwise, self.head = nn.Conv2d(16, 16, 1), nn.Linear(16, 2)

    def features(self, x: Tensor) -> Tensor:
        x = F.relu(self.stem(x))
        x = F.silu(self.depthwise(F.pad(x, (0, 1, 0, 1))))
        return F.relu(self.pointwise(x) + x)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.features(x).mean((2, 3))), labels)


class Ours(Stock):
    """The same parameters, with padding, residual and activations inside the convolutions."""

    def features(self, x: Tensor) -> Tensor:
        stem, depthwise, pointwise = self.stem, self.depthwise, self.pointwise
        x = convops.conv2d(x, stem.weight, stem.bias, padding=1, activation="relu")
        x = convops.conv2d(x, depthwise.weight, depthwise.bias, 2, "same", groups=16, activation="silu")
        return convops.conv2d(x, pointwise.weight, pointwise.bias, residual=x, activation="relu")


def _stripes(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Noisy images whose class is the direction of their stripes."""
    labels, wave = torch.arange(count) % 2, (2 * torch.arange(12.0)).sin().expand(12, 12)
    images = 2 * torch.stack([wave, wave.T])[labels, None] + 0.5 * torch.randn(count, 1, 12, 12)
    return images.to(device), labels.to(device)


def _difference(ours: nn.Module, stock: nn.Module) -> float:
    actual, expected = (
        torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None]) for net in (ours, stock)
    )
    return float((actual - expected).norm() / expected.norm())


def _print_kernels(steps: list[Any]) -> None:
    for (op, device, family), count in Counter((step.op, step.device, step.family) for step in steps).items():
        print(f"  {count} x {op:17} {device}: {family}")


def _backend() -> str:
    if any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        return "inductor"
    print("\nInductor needs a C++ compiler and there is none, so the compiled graph runs op by op.")
    return "aot_eager"


def _train(ours: nn.Module, stock: nn.Module, device: str, steps: int, backend: str) -> float:
    """Returns the first step's difference; later ones include the twins' drifting apart."""
    compiled: Any = torch.compile(ours, fullgraph=True, backend=backend)
    optimizers = [torch.optim.Adam(net.parameters(), 0.02) for net in (ours, stock)]
    print(f"\n{'step':>4} {'convops loss':>13} {'torch.nn loss':>14} {'gradients differ by':>20}")
    differences = []
    for step in range(1, steps + 1):
        batch, losses = _stripes(16, device), []
        for net, optimizer in zip((compiled, stock), optimizers, strict=True):
            optimizer.zero_grad()
            losses.append(net(*batch))
            losses[-1].backward()
            optimizer.step()
        differences.append(_difference(ours, stock))
        print(f"{step:4} {losses[0].item():13.6f} {losses[1].item():14.6f} {differences[-1]:20.1e}")
    return differences[0]


def _emulated_step(stock: nn.Module) -> float:
    print("\nThere is no CUDA GPU here, so one more step runs the Triton kernels emulated on the CPU:")
    ours, stock, batch = Ours(), copy.deepcopy(stock).cpu(), _stripes(2, "cpu")
    ours.load_state_dict(stock.state_dict())
    stock.zero_grad()
    stock(*batch).backward()
    with emulate("cuda"), convops.use_kernel("native"):
        _print_kernels(convops.explain(ours, *batch).steps)
        ours(*batch).backward()
    difference = _difference(ours, stock)
    print(f"  gradients differ from torch.nn's by {difference:.1e}")
    return difference


def _speech_block(channels: int, taps: int) -> nn.Module:
    """As small speech recognisers have it: a long causal filter on each channel, and then a dense one."""
    return nn.Sequential(
        nn.ConstantPad1d((taps - 1, 0), 0.0),
        nn.Conv1d(channels, channels, taps, groups=channels),
        nn.BatchNorm1d(channels),
        nn.SiLU(),
        nn.Conv1d(channels, channels, 3, padding=1),
        nn.ReLU(),
    )


@torch.no_grad()
def _through_the_back_end(device: str) -> float:
    print('\nA stock speech model, unchanged, under torch.compile(backend="convops") and frozen:')
    model = nn.Sequential(_speech_block(128, 15), _speech_block(128, 31)).to(device).eval()
    input = torch.randn(4, 128, 2048, device=device)
    compiled = {backend: torch.compile(model, backend=backend) for backend in ("convops", "inductor")}
    with torch_private.config().patch(freezing=True):
        explanation = convops.explain(compiled["convops"], input)
        for rewrite in explanation.rewrites:
            print(f"  {str(rewrite).removeprefix('compile').strip()}")
        _print_kernels([step for step in explanation.steps if step.phase == "forward"])
        found, expected = compiled["convops"](input), model(input)
        works: Any = {name: functools.partial(function, input) for name, function in compiled.items()}
        ours, inductors = timing.medians(works, input.device, budget=1.0).values()
    difference = float((found - expected).norm() / expected.norm())
    print(f"  its output differs from eager mode's by {difference:.1e}")
    print(f"  a call takes {ours * 1e3:.2f} ms, and Inductor's {inductors * 1e3:.2f} ms: ", end="")
    print(f"{inductors / ours:.2f} times the speed")
    return difference


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m convops demo", description=__doc__)
    parser.add_argument("--steps", type=int, choices=range(1, 1001), metavar="N", default=10)
    steps, device = parser.parse_args(argv).steps, machine.devices()[0]
    torch.manual_seed(0)
    # TF32 would blur the comparison.
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    stock, ours = Stock().to(device), Ours().to(device)
    ours.load_state_dict(stock.state_dict())
    print(f"Training on {device} under torch.compile, which first takes a moment. The kernels:")
    _print_kernels(convops.explain(ours, *_stripes(16, device)).steps)
    backend = _backend()
    differences = [_train(ours, stock, device, steps, backend)]
    if device != "cuda" and machine.has_triton():
        differences.append(_emulated_step(stock))
    if backend == "inductor":
        differences.append(_through_the_back_end(device))
    if all(difference < _TOLERANCE for difference in differences):
        return 0
    print(
        "The results differ by more than rounding explains; run `python -m convops check`.", file=sys.stderr
    )
    return 1
