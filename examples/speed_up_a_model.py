"""Speed up a stock model in eager mode. To compile one, use `torch.compile(model, backend="convops")`."""

import copy
import timeit

import torch
from torch import nn

import convops

blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(4)]
stock = nn.Sequential(*(layer for block in blocks for layer in block)).eval()
images = torch.randn(2, 64, 56, 56)

model = copy.deepcopy(stock)
print(convops.convert(model, layers="faster"))  # in place: the same parameters and checkpoints

with torch.no_grad():
    torch.testing.assert_close(model(images), stock(images))
    before, after = (min(timeit.repeat(lambda m=m: m(images), number=1, repeat=5)) for m in (stock, model))
print(f"stock takes {before * 1e3:.1f} ms, and converted {after * 1e3:.1f} ms")
