"""Small random calls of the dense family, with random tilings in place of the planner's."""

import contextlib
import random
from unittest import mock

import torch

import convops
from convops.cpu.dense import axes, cost, tiling
from convops.ops import shortcut
from convops.testing import fuzz
from convops.testing.target import families_of
from tests.targets import Target


@contextlib.contextmanager
def tiled_by(choose):
    shortcut.forget()
    with mock.patch.object(cost, "best", choose):
        yield
    shortcut.forget()


def layer_of(op, x, w, **options):
    with mock.patch.object(cost, "best", wraps=cost.best) as best, convops.use_kernel("dense"):
        shortcut.forget()
        convops.explain(op, *(torch.empty(()).expand(shape) for shape in (x, w)), padding="same", **options)
    return best.call_args_list[0].args[0]  # the forward


def _random_tiling(layer):
    rng = random.Random(repr(layer))
    chosen = tuple(rng.choice(axes.choices(a, layer.transposed, n == 2)) for n, a in enumerate(layer.axes))
    planned = (
        tiling.tiled(layer, chosen)
        if tiling.volume(chosen, "amplification") < 11
        else cost.candidates(layer)[0]
    )
    block, channels, filters = rng.choice([1, 5, 7, 24]), *(layer.panel * rng.randint(1, 2) for _ in range(2))
    shared = (
        -(-layer.batch * tiling.volume(planned.axes, "tiles") // block)
        if layer.is_weight_grad
        else -(-layer.filters // filters)
    )
    sizes = {"block": block, "run": rng.randint(1, block), "channel_block": channels, "filter_block": filters}
    return planned._replace(**sizes, parts=rng.randint(1, min(shared, 3)), packs_once=rng.random() < 0.5)


def _call(draw):
    """Without a kink, since the sums are not exact. Some inputs are sparse, so that tiles are repaired."""
    op, (x, w, bias), kwargs = fuzz.convolution(draw)
    if "relu" in (kwargs["activation"] or ""):
        kwargs["activation"] = "elu"
    return op, (x * (torch.rand(x.shape[-1]) < 0.3) if draw.rarely() else x, w, bias), kwargs


def sweep(count):
    """Returns the tilings that ran."""
    used, target, seeds = [], Target("cpu", "dense"), iter(range(100 * count))

    def choose(layer):
        used.append(_random_tiling(layer))
        return used[-1]

    def is_ours(op, args, kwargs):
        leaves = [t if t is None else t.detach().requires_grad_() for t in args]
        return families_of(op, leaves, kwargs) == {"dense"}

    with target.active(), tiled_by(choose):
        while count:
            count -= fuzz.check(random.Random(next(seeds)), target, [_call], is_ours)
    return used
