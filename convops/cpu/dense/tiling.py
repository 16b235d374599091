"""How a layer is cut into blocks, once the transform of each axis is chosen.

The sizes suit a first-level cache of 32 KiB and a second of 512 KiB. Timings change little around them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from convops.core.geometry import ceil_div
from convops.cpu.dense.axes import Axis, split
from convops.cpu.dense.layer import Layer

Axes = tuple[Axis, Axis, Axis]

ROWS = 6  # tiles in a microkernel
# An output's rounding grows with the amplification, and with the root of the energy of its tile over that of
# its window. Up to this product of the two it stays under 1e-4 of the window's scale.
_MOST_GROWTH = 48
_MOST_PACKED = 12 << 20  # bytes of filters that are packed for one call: more would not stay in the cache


class Tiling(NamedTuple):
    axes: Axes
    block: int  # tiles that are multiplied together
    run: int  # the most tiles that are staged together
    channel_block: int
    filter_block: int
    parts: int  # among items: of a block's filters or, in the weight's gradient, of the tiles
    packs_once: bool  # or else each item packs the filters that it needs
    spread: float  # the most that a tile's energy may be of a window's, or the noise of a tap's signal


def volume(axes: Axes, field: str) -> int:
    return math.prod(getattr(axis, field) for axis in axes)


def _packed_per_weight(axes: Axes) -> int:
    """Floats, for one channel and filter."""
    return volume(axes, "points") * volume(axes, "pieces") * volume(axes, "phases")


def packed_floats(layer: Layer, tiling: Tiling) -> int:
    """Of all filters, as `PackedBlock` in filters.h lays them out."""
    blocks = ceil_div(layer.filters, tiling.filter_block) * ceil_div(layer.channels, tiling.channel_block)
    block = _packed_per_weight(tiling.axes) * tiling.filter_block * tiling.channel_block
    return layer.groups * blocks * (block + volume(tiling.axes, "points") * layer.panel)


def _even(count: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal blocks of up to `most` that hold `count`."""
    units = ceil_div(count, unit)
    return ceil_div(units, ceil_div(units, max(most // unit, 1))) * unit


def _block(layer: Layer, axes: Axes, about: int) -> int:
    """Blocks that end with a row of tiles, or with all residues of a dilation, have the longest runs."""
    row, tiles = axes[2].tiles, layer.batch * volume(axes, "tiles")
    if row <= about:
        return _even(tiles, about + row // 2, row)
    return _even(row, about, axes[2].dilation if axes[2].dilation <= about else 1)


def _tiling(layer: Layer, axes: Axes, block: int, channels: int, filters: int, packs_once: bool) -> Tiling:
    staged = axes[0].input.extent * axes[1].input.extent * max(axes[2].input.pitch, axes[2].output.pitch)
    run = _even(min(block, axes[2].tiles), min(max(768 // staged, 16), 64), 1)
    window = 1 if layer.is_weight_grad else volume(axes, "narrowest")
    tile = math.prod(axis.input.extent for axis in axes)
    spread = (_MOST_GROWTH / volume(axes, "amplification")) ** 2 * tile / window
    channels, filters = (
        _even(layer.channels, channels, layer.panel),
        _even(layer.filters, filters, layer.panel),
    )
    return Tiling(axes, block, run, channels, filters, 1, packs_once, spread)


def _of_convolution(layer: Layer, axes: Axes, packs_once: bool) -> Tiling:
    points, pieces, phases = (volume(axes, field) for field in ("points", "pieces", "phases"))
    packed = 4 * _packed_per_weight(axes) * math.prod(layer.padded)
    tile = 4 * points * (pieces * layer.padded[0] + phases * min(layer.padded[1], 64))
    if packs_once:
        # As many tiles as the second-level cache holds, unless it takes more to hide the filters' way to it.
        about = max(
            min((1 << 18) // tile, 96), 72 if packed > _MOST_PACKED else 36 if packed > 1 << 18 else 24
        )
        channels, filters = 1024, 64
    else:
        # Packing costs about as much as six tiles. About a megabyte is packed at a time.
        about, filters = 128, 32
        channels = min(300_000 // (_packed_per_weight(axes) * filters), 256)
    about = max(min(about, (12 << 20) // tile), ROWS)
    return _tiling(layer, axes, _block(layer, axes, about), channels, filters, packs_once)


def _of_weight_grad(layer: Layer, axes: Axes) -> Tiling:
    """Its items follow from the problem alone, since they fix the order of the sums."""
    tiles, width = layer.batch * volume(axes, "tiles"), math.isqrt((1 << 20) // _packed_per_weight(axes))
    width = min(max(width, 32), 256)
    tiling = _tiling(
        layer, axes, _block(layer, axes, 32 if sum(layer.padded) <= 64 else 64), width, width, False
    )
    tile_blocks = ceil_div(tiles, tiling.block)

    def blocks() -> int:
        channels, filters = tiling.channel_block, tiling.filter_block
        return layer.groups * ceil_div(layer.channels, channels) * ceil_div(layer.filters, filters)

    # Each part costs a copy of the gradient, and adds its blocks of tiles in one run, which must stay short.
    wanted = min(ceil_div(32, blocks()), math.isqrt(tiles // 48), tile_blocks)
    parts = max(1 << max(wanted.bit_length() - 1, 0), ceil_div(tile_blocks, 256))
    while blocks() * parts < min(4, layer.multiply_adds >> 23) and tiling.filter_block >= 4 * layer.panel:
        tiling = tiling._replace(filter_block=ceil_div(tiling.filter_block, 2 * layer.panel) * layer.panel)
    return tiling._replace(parts=parts)


def tiled(layer: Layer, axes: Axes) -> Tiling:
    """For one thread. A frozen layer's blocks of filters do not depend on its input's size."""
    if layer.is_weight_grad:
        return _of_weight_grad(layer, axes)
    packed = 4 * layer.groups * _packed_per_weight(axes) * math.prod(layer.padded)
    # Either all packed filters pass through the last-level cache, or a block of up to 128 tiles does. The
    # tiles go both ways, and threads that share a block each transform it.
    is_reused = layer.batch * volume(axes, "tiles") > min(layer.filters // 2, 128)
    return _of_convolution(layer, axes, layer.is_frozen or (is_reused and packed <= _MOST_PACKED))


def direct(layer: Layer) -> Tiling:
    """With the identity for each transform."""
    depth, height, width = (split(a, layer.transposed, d == 2, 1, 1) for d, a in enumerate(layer.axes))
    axes = (depth, height, width)
    return _of_weight_grad(layer, axes) if layer.is_weight_grad else _of_convolution(layer, axes, False)


def for_threads(layer: Layer, tiling: Tiling, threads: int) -> Tiling:
    """A convolution's tiling with equal work for so many threads. It changes no sum."""
    tiles, filter_blocks = (
        layer.batch * volume(tiling.axes, "tiles"),
        ceil_div(layer.filters, tiling.filter_block),
    )
    blocks = ceil_div(tiles, tiling.block)
    if layer.groups * blocks % threads == 0 or layer.groups * blocks >= 16 * threads:
        return tiling
    # Sharing out the filters repeats the inputs' transform, and sharing out the tiles the filters' way here.
    is_mostly_filters = blocks < threads and (not tiling.packs_once or tiles < 4 * ROWS * threads)
    parts = math.gcd(threads, filter_blocks) if is_mostly_filters else 1
    sharers = threads // parts
    block = max(ceil_div(tiles, ceil_div(blocks, sharers) * sharers), min(4, tiles))
    return tiling._replace(block=block, run=min(tiling.run, block), parts=parts)
