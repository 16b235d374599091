"""What a layer costs with each tiling, and with oneDNN: sums of counts, each at a price in nanoseconds.

The prices were fitted to random layers on one core with AVX2; `python -m tests.cpu.fit_dense` does it again.
Arithmetic is counted in vectors and memory in elements, so that they carry over to other widths.
"""

from __future__ import annotations

import functools
import itertools
import math

from convops.core.geometry import ceil_div
from convops.cpu.dense import axes as splits
from convops.cpu.dense import tiling as tilings
from convops.cpu.dense.layer import Layer
from convops.cpu.dense.tiling import Axes, Tiling, volume
from convops.fallback import onednn

Counts = dict[str, float]

# Beyond this the guard would have no room for the spread of ordinary activations.
_MOST_AMPLIFICATION = 11
_CANDIDATES = 6
_L2 = 1 << 17  # floats
_FROM_MEMORY = 0.35  # for a float, at 11 GB/s

PRICES: dict[str, Counts] = {
    "forward": {
        "multiply_adds": 0.155,
        "sums": 0.551,
        "transforms": 0.453,
        "staged": 0.336,
        "transposed": 0.0711,
        "ragged": 1.18,
        "rows": 14.4,
        "weights": 0.228,
        "packed": 1.73,
        "from_l3": 0.0892,
        "tiles_from_l3": 0.12,
        "calls": 769.0,
    },
    "adjoint": {
        "multiply_adds": 0.156,
        "sums": 1.05,
        "transforms": 0.442,
        "staged": 0.238,
        "transposed": 0.0784,
        "ragged": 0.479,
        "rows": 14.2,
        "weights": 0.361,
        "packed": 1.42,
        "from_l3": 0.0571,
        "tiles_from_l3": 0.0475,
        "calls": 5030.0,
    },
    "weight_grad": {
        "multiply_adds": 0.147,
        "sums": 1.39,
        "transforms": 0.394,
        "staged": 0.296,
        "transposed": 0.0318,
        "ragged": 2.33,
        "rows": 37.2,
        "weights": 0.335,
        "from_l3": 0.0164,
        "tiles_from_l3": 0.0479,
    },
}
ONEDNN_PRICES: dict[str, Counts] = {
    "forward": {
        "unfolded": 0.79,
        "multiply_adds": 0.202,
        "weights": 0.449,
        "images": 0.301,
        "transposed": 0.478,
        "calls": 87900.0,
    },
    "adjoint": {
        "unfolded": 1.04,
        "multiply_adds": 0.171,
        "strided": 0.048,
        "weights": 0.555,
        "images": 0.395,
        "transposed": 0.646,
        "calls": 85800.0,
    },
    "weight_grad": {
        "unfolded": 0.567,
        "multiply_adds": 0.275,
        "strided": 0.0357,
        "weights": 0.381,
        "images": 0.124,
        "calls": 98100.0,
    },
}


def kind(layer: Layer) -> str:
    return "weight_grad" if layer.is_weight_grad else "adjoint" if layer.transposed else "forward"


def counts(layer: Layer, t: Tiling) -> Counts:
    (depth, height, width), lanes = t.axes, layer.lanes
    points, pieces, phases = (volume(t.axes, field) for field in ("points", "pieces", "phases"))
    tiles, (channels, filters) = layer.batch * volume(t.axes, "tiles"), layer.padded
    blocks, passes = ceil_div(tiles, t.block), max(sum(axis.points > 1 for axis in t.axes), 1)
    packed, products = (
        points * pieces * phases * channels * filters,
        volume(t.axes, "products") * filters / lanes,
    )
    if layer.is_weight_grad:  # each block of channels reads the gradient again, and each of filters the input
        reads = channels * ceil_div(filters, t.filter_block), filters * ceil_div(channels, t.channel_block)
        packs, sums = t.parts, blocks * products * layer.channels
        resident = packed * t.channel_block * t.filter_block / channels / filters
    else:
        reads, packs = (channels, filters), 0 if layer.is_frozen else 1 if t.packs_once else blocks
        sums = (
            tiles * points * phases * filters / lanes * ceil_div(pieces * min(t.channel_block, channels), 128)
        )
        sums, resident = sums * ceil_div(channels, t.channel_block), packed * t.packs_once
    widths = (layer.channels, layer.filters)
    runs = tiles / min(t.run, width.tiles)
    rows = (depth.input.extent * height.input.extent, depth.output.pitch * height.output.pitch)
    columns = (
        tiles * width.input.pitch + runs * (width.input.extent - width.input.pitch),
        tiles * width.output.pitch,
    )
    staged = [n * m * k for n, m, k in zip(rows, columns, reads, strict=True)]
    stretches = runs * (width.input.extent if width.dilation > t.run else 1)
    of_group = {
        "multiply_adds": max(tiles, 4) * products * layer.channels,
        "sums": sums,
        "transforms": tiles * points * (pieces * reads[0] + phases * reads[1]) / lanes * (passes + 1),
        "staged": sum(staged),
        "transposed": sum(n for n, is_last in zip(staged, layer.channels_last, strict=True) if not is_last),
        "ragged": sum(
            n / m for n, m, k in zip(staged, layer.padded, widths, strict=True) if k % lanes or m > k
        ),
        "rows": stretches * (rows[0] * reads[0] + rows[1] * reads[1]) / layer.panel,
        "weights": packs * layer.taps * channels * filters,
        "packed": packs * packed / lanes,
        "from_l3": blocks * packed * (resident > _L2),
        "tiles_from_l3": tiles
        * points
        * pieces
        * channels
        * filters
        / t.filter_block
        * (t.block * points * pieces * channels > _L2),
    }
    return {name: layer.groups * count for name, count in of_group.items()} | {"calls": 1}


def onednn_counts(layer: Layer) -> Counts:
    """It packs the weight at each call, and channels-first images too. It skips taps on the padding."""
    lanes, sizes = (
        layer.lanes,
        [math.prod(getattr(a, size) for a in layer.axes) for size in ("x_size", "y_size")],
    )
    inside = math.prod(
        max(1 - a.span * (a.taps + 1) / (4 * a.taps * a.x_size), 1 / a.taps) for a in layer.axes[:2]
    )
    widths = (layer.channels, layer.filters)
    images = [
        layer.batch * layer.groups * n * m
        for n, m in zip(sizes[:: -1 if layer.transposed else 1], widths, strict=True)
    ]
    multiply_adds = layer.multiply_adds / layer.filters * ceil_div(layer.filters, lanes) * inside
    shape = (layer.batch, layer.groups * layer.channels, *(a.x_size for a in layer.axes if a.x_size > 1))
    is_unfolded = layer.groups == 1 and layer.axes[2].taps <= 3 and onednn.is_passed_over(shape)
    return {
        "unfolded": layer.multiply_adds
        / widths[not layer.transposed]
        * (is_unfolded and not layer.is_frozen),
        "multiply_adds": multiply_adds,
        "strided": multiply_adds * any(axis.stride > 1 for axis in layer.axes),
        "weights": 0 if layer.is_frozen else layer.groups * layer.taps * layer.channels * layer.filters,
        "images": sum(images),
        "transposed": sum(n for n, is_last in zip(images, layer.channels_last, strict=True) if not is_last),
        "calls": 1,
    }


def _priced(counted: Counts, prices: Counts) -> float:
    return sum(price * counted[name] for name, price in prices.items())


def candidates(layer: Layer) -> list[Tiling]:
    """The few with the least arithmetic, since planning must be quick too."""
    overhead = 16 / layer.channels + 16 / layer.filters  # of transforming a tile, as a share of its products
    packing = 0 if layer.is_frozen else tilings.ROWS
    ranked: list[tuple[float, Axes]] = []
    for d, h, w in itertools.product(
        *(splits.choices(a, layer.transposed, n == 2) for n, a in enumerate(layer.axes))
    ):
        if d.amplification * h.amplification * w.amplification <= _MOST_AMPLIFICATION:
            tiles = max(layer.batch * d.tiles * h.tiles * w.tiles, 4)
            ranked.append(
                (d.products * h.products * w.products * (tiles * (1 + overhead) + packing), (d, h, w))
            )
    return [tilings.tiled(layer, axes) for _, axes in sorted(ranked)[:_CANDIDATES]]


def time(layer: Layer, tiling: Tiling) -> float:
    """A frozen model's packed filters come from memory, and a short block of tiles cannot hide that."""
    counted, prices = counts(layer, tiling), PRICES[kind(layer)]
    packed = tilings.packed_floats(layer, tiling) * layer.is_frozen
    first_block = prices["multiply_adds"] * packed / layer.lanes * tiling.block
    return _priced(counted, prices) + max(_FROM_MEMORY * packed - first_block, 0)


def onednn_time(layer: Layer) -> float:
    """Without what a call costs beyond its work, which is far less from a warm cache."""
    return _priced(onednn_counts(layer) | {"calls": 0}, ONEDNN_PRICES[kind(layer)])


@functools.lru_cache(1024)
def best(layer: Layer) -> Tiling:
    return min(candidates(layer), key=lambda tiling: time(layer, tiling))
