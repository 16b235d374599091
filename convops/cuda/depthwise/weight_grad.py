# mypy: ignore-errors
"""The depthwise weight gradient: partial sums in fp32, then a second launch that adds them in order."""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.depthwise.patches import Dims, accumulate, dims, load_patch, store_patch, strides_of
from convops.cuda.indexing import decode, stack, unravel, unstack


class Counts(NamedTuple):
    team: int  # lanes
    teams: int
    copies: int  # of its team, in a program
    folds: int
    steps: int
    channels: int


@triton.jit
def fold(sums, team, folds):
    """Add up lanes that lie a multiple of `team` apart, into the first of them, by halving `folds` times."""
    LANES: tl.constexpr = sums[0].shape[0]
    CHANNELS: tl.constexpr = sums[0].shape[1]
    # A gather has two barriers, so it takes many values of each lane. It is flat because Triton would
    # do one in two dimensions with shuffles, and lanes run fastest so that they fall in different banks.
    BATCH: tl.constexpr = min(16 // CHANNELS, 1 << (len(sums).bit_length() - 1))
    place = tl.arange(0, BATCH * CHANNELS * LANES)
    flat = tl.reshape(tl.trans(stack(sums[:BATCH])), place.shape)
    for level in range(folds):
        distance = (team << (folds - 1 - level)).to(tl.int32)
        has_partner = place % LANES + distance < LANES
        theirs = tl.gather(flat, place + tl.where(has_partner, distance, 0), 0)
        flat = tl.where(has_partner, flat + theirs, flat)
    folded = unstack(tl.trans(tl.reshape(flat, (BATCH * CHANNELS, LANES))), CHANNELS)
    if len(sums) > BATCH:
        folded += fold(sums[BATCH:], team, folds)
    return folded


@triton.jit
def depthwise_weight_grad(
    input,
    grad_output,
    partials,
    owners,  # (any, *chunks of taps, the lanes of a group of channels)
    tiles,  # (all of them, *those of an image)
    counts,
    starts,
    overlaps,
    input_sizes,
    tile_sizes,
    taps,
    input_strides,
    grad_strides,
    partial_strides,
    FORM: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A thread owns a chunk of taps of a few channels, and sums into it over many tiles of grad_output.

    A program has a team of such owners, repeated as often as its lanes allow; each copy takes other
    tiles, and the copies are added together at the end. A team holds all the chunks of its channels,
    which read the same inputs and so share them in the L1 cache.
    """
    owners, tiles, counts = decode(owners, INDEX), decode(tiles, INDEX), Counts(*decode(counts, INDEX))
    starts, overlaps = dims(starts, INDEX), dims(overlaps, INDEX)
    input_sizes, tile_sizes = dims(input_sizes, INDEX), dims(tile_sizes, INDEX)
    input_strides, grad_strides = strides_of(input_strides, INDEX), strides_of(grad_strides, INDEX)
    all_tiles, _, rows, columns = tiles

    copy, seat = unravel(tl.arange(0, FORM.lanes)[:, None].to(INDEX), (0, counts.team))
    part, team = unravel(tl.program_id(0).to(INDEX), (0, counts.teams))
    group, depth_chunk, height_chunk, width_chunk, member = unravel(team * counts.team + seat, owners)
    first_channel = (group * owners[-1] + member) * FORM.channels
    channel = first_channel + tl.arange(0, FORM.channels)[None, :]
    owns = (copy < counts.copies) & (first_channel < counts.channels)
    input += (channel if FORM.fan_out == 1 else channel // FORM.fan_out) * input_strides.channel
    grad_output += channel * grad_strides.channel
    front = starts.depth + depth_chunk * FORM.depth.trip_step
    top = starts.height + height_chunk * FORM.height.trip_step
    left = starts.width + width_chunk * FORM.width.trip_step

    sums = (tl.zeros(channel.shape, tl.float32),) * tl.constexpr(FORM.height.chunk * FORM.width.chunk)
    for step in range(counts.steps):
        tile = (part * counts.steps + step) * counts.copies + copy
        live = owns & (tile < all_tiles)
        image, plane, row, column = unravel(tile, tiles)
        # Past the plane's edge a zero gradient would not stop a NaN from outside a tap's windows, so the
        # last tile moves back inside, and masks what its neighbour has covered.
        up = (row == rows - 1).to(INDEX) * overlaps.height
        back = (column == columns - 1).to(INDEX) * overlaps.width
        row, column = row * FORM.height.tile, column * FORM.width.tile
        at_tile = grad_output + (image * grad_strides.batch + plane * grad_strides.depth)
        at_tile += row * grad_strides.height + column * grad_strides.width
        moved = Dims(tl.zeros_like(up), -up, -back)
        grads = load_patch(at_tile, grad_strides, tile_sizes, moved, live, FORM.tile)
        corner = Dims(
            front + plane * FORM.depth.tile_step,
            top + (row - up) * (FORM.height.tile_step // FORM.height.tile),
            left + (column - back) * (FORM.width.tile_step // FORM.width.tile),
        )
        volume = input + image * input_strides.batch
        inputs = load_patch(volume, input_strides, input_sizes, corner, live, FORM.input)
        sums = accumulate(sums, inputs, grads, FORM.terms)

    sums = fold(sums, counts.team, counts.folds)
    taps, partial_strides = dims(taps, INDEX), strides_of(partial_strides, INDEX)
    partials += part * taps.depth * partial_strides.depth + channel
    first_taps = Dims(depth_chunk, height_chunk * FORM.height.chunk, width_chunk * FORM.width.chunk)
    store_patch(partials, partial_strides, taps, first_taps, owns & (copy == 0), sums, FORM.chunk)
