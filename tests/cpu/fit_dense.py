"""Fits the prices of convops/cpu/dense/cost.py to random layers on this machine, and checks them on others.

python -m tests.cpu.fit_dense [layers]
"""

import functools
import math
import pprint
import random
import sys
import time

import numpy as np
import torch
from scipy.optimize import nnls

from convops import meta
from convops.core import family, layout
from convops.cpu import dense, families
from convops.cpu.dense import cost, plans
from convops.cpu.dense.layer import Layer
from convops.fallback import aten
from convops.meta import signature
from convops.tools.bench import timing

OPS = {"forward": family.FORWARD, "adjoint": family.ADJOINT, "weight_grad": family.WEIGHT_GRAD}


def draw(rng, kind):
    """A problem and its operands."""
    rank, last = rng.choice([1, 2, 2, 3]), rng.random() < 0.5
    channels = rng.choice([8, 16, 24, 32, 32, 40, 48, 64, 64, 96, 128, 160, 256, 320, 512])
    filters = rng.choice([channels, channels, channels // 2, channels * 2, rng.choice([3, 16, 64, 200])])
    channels = 3 if rng.random() < 0.05 else channels
    taps = rng.choice([[2, 3, 3, 4, 5, 7, 8, 11, 16], [2, 3, 3, 3, 3, 4, 5, 7], [3]][rank - 1])
    taps = 1 if kind == "weight_grad" and rng.random() < 0.1 else taps
    stride, groups = rng.choice([1, 1, 1, 2, max(taps // 2, 1)]), rng.choice([1] * 7 + [4])
    dilation, batch = rng.choice([1, 1, 1, 2, 5]) if stride == 1 else 1, rng.choice([1, 1, 2, 4, 8])
    positions = 2 ** rng.uniform(21, 29) / (channels * filters * groups * taps**rank * batch)
    size = round(min(positions, 2**21 / max(channels * stride**rank, filters) / batch) ** (1 / rank))
    if size < 3 or 1 < taps <= stride or channels * filters * groups * taps**rank > 2**22:
        return draw(rng, kind)
    shapes = [
        (batch, channels * groups, size * stride),
        (filters * groups, channels, taps),
        (batch, filters * groups, size),
    ]
    x, w, y = (
        layout.allocate(
            layout.dense((a, b, *[n] * rank), torch.float32, is_last), torch.device("cpu")
        ).normal_()
        for (a, b, n), is_last in zip(shapes, (last, last and rank > 1, last), strict=True)
    )
    steps = ((stride,) * rank, (dilation * (taps - 1) // 2,) * rank, (dilation,) * rank, groups)
    if kind == "weight_grad":
        operands, scalars = (x, y), (tuple(w.shape[2:]), *steps, layout.is_channels_last(w), w.dtype)
    else:
        input, output = (x, y) if kind == "forward" else (y, x)
        operands, scalars = (input, w, None, None), (tuple(output.shape[2:]), *steps, last, None, 0.0)
    return meta.describe(OPS[kind], signature.signatures(operands), scalars), operands


def measure(rng, kind):
    """A layer, ATen's nanoseconds, and ours with each of a few tilings."""
    problem, operands = draw(rng, kind)
    layer, result = Layer.of(problem), layout.allocate(problem.results[0], problem.device)
    stock = aten.family(families.ATEN_POLICY).plan(problem)
    tilings = cost.candidates(layer)
    tilings = [tilings[0], *rng.sample(tilings[1:], min(2, len(tilings) - 1))]
    calls = [lambda: stock(*operands)]
    calls += [functools.partial(plans.launcher(problem, t), *operands, result) for t in tilings]
    best = [math.inf] * len(calls)
    for _ in range(4):
        for i, call in enumerate(calls):
            began = time.thread_time_ns()
            call()
            best[i] = min(best[i], time.thread_time_ns() - began)
    return problem, best[0], dict(zip(tilings, best[1:], strict=True))


def fit(rows):
    """Prices with the least relative error, from pairs of counts and nanoseconds."""
    names = list(rows[0][0])
    matrix = np.array([[counts[name] / taken for name in names] for counts, taken in rows])
    scales = np.linalg.norm(matrix, axis=0) + 1e-30
    prices = nnls(matrix / scales, np.ones(len(rows)))[0] / scales
    return {name: float(f"{price:.3g}") for name, price in zip(names, prices, strict=True) if price}


def main(count):
    torch.set_num_threads(1)
    timing.keep_freed_memory()
    for kind in OPS:
        rng = random.Random(kind)
        rows = [measure(rng, kind) for _ in range(count)]
        fitted, others = rows[: count * 2 // 3], rows[count * 2 // 3 :]
        layers = [(Layer.of(problem), theirs, ours) for problem, theirs, ours in fitted]
        cost.PRICES[kind] = fit(
            [(cost.counts(n, t), taken) for n, _, ours in layers for t, taken in ours.items()]
        )
        cost.ONEDNN_PRICES[kind] = fit([(cost.onednn_counts(n), theirs) for n, theirs, _ in layers])
        gains = {True: [], False: []}
        for problem, theirs, ours in others:
            chosen = min(ours, key=functools.partial(cost.time, Layer.of(problem)))
            gains[dense.FAMILY.defers(problem) is None].append(theirs / ours[chosen])
        for is_taken, some in gains.items():
            quantiles = np.quantile(some, [0, 0.1, 0.5, 0.9, 1]).round(2)
            print(f"{kind}: {len(some)} others {'taken' if is_taken else 'left'}, with gains of {quantiles}")
    pprint.pp({"PRICES": cost.PRICES, "ONEDNN_PRICES": cost.ONEDNN_PRICES}, compact=True, width=200)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 450)
