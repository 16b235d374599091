# mypy: ignore-errors
# ruff: noqa: RUF005
"""The implicit GEMM of `conv_weight_grad`.

Rows are output channels, columns are the (*taps, input channel) of a window, and the sum runs over
positions, one box of (batch, *positions) a step. A weight has few tiles and the sum is long, so it is split
into parts, each with programs of its own. Of a bundle of narrow groups, only the diagonal blocks are stored.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from convops.core.problem import Ints
from convops.cuda.gemm.loop import advance, multiply_add, offset_of, strides_of, whole_runs
from convops.cuda.indexing import Access, decode, load, locate, store, unravel, within
from convops.cuda.scalars import Scalars

LAYER = tl.constexpr(16)  # the volume of the boxes that are stacked to make a step


class Footprint(NamedTuple):
    shape: Ints  # (*taps, the input channels of a bundle)
    stride: Ints
    dilation: Ints


class GradTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    transposed: bool  # whether the product is formed as (columns, rows)
    precision: str


class GradTensors(NamedTuple):
    input: Access | Scalars
    grad_output: Access | Scalars
    result: Access | Scalars


@triton.jit(do_not_specialize=["steps", "steps_per_part", "part_stride"])
def correlate(
    input,
    grad_output,
    result,
    programs,  # (parts, bundles, column tiles, row tiles)
    positions,  # (batch, *sizes of grad_output)
    box,
    steps,
    steps_per_part,
    input_sizes,
    offsets,
    window,
    channels,
    strides,
    part_stride,  # of the result
    TILE: tl.constexpr,
    ACCESS: tl.constexpr,
    GROUP: tl.constexpr,  # if groups are bundled
    INDEX: tl.constexpr,
):
    RANK: tl.constexpr = len(offsets)
    positions, box = decode(positions, INDEX), decode(box, INDEX)
    input_sizes, offsets = decode(input_sizes, INDEX), decode(offsets, INDEX)
    input_strides, grad_strides = strides_of(strides.input, INDEX), strides_of(strides.grad_output, INDEX)
    # Programs that read the same positions are neighbours, so that all but the first find them in L2.
    part, bundle, column_tile, row_tile = unravel(tl.program_id(0).to(INDEX), decode(programs, INDEX))

    row = row_tile * TILE.rows + tl.arange(0, TILE.rows)
    output_channel = bundle * channels.output + row
    output_width = tl.minimum(channels.all_outputs - bundle * channels.output, channels.output)
    row_is_readable = row < whole_runs(output_width, ACCESS.grad_output)
    column = unravel(column_tile * TILE.columns + tl.arange(0, TILE.columns), window.shape)
    input_channel = bundle * channels.input + column[-1]
    tap_exists = column[0] < window.shape[0]
    column_is_readable = tap_exists & (input_channel < whole_runs(channels.all_inputs, ACCESS.input))

    reach, window_strides = (), (input_strides.outer,)
    input_columns = input_channel * input_strides.channel
    for dim in tl.static_range(RANK):
        reach = reach + (column[dim] * window.dilation[dim] - offsets[dim],)
        input_columns += reach[dim] * input_strides.spatial[dim]
        window_strides = window_strides + (input_strides.spatial[dim] * window.stride[dim],)
    # A box is a stack of smaller ones along the last axis. A thread's lanes are a multiple of their volume
    # apart, so the compiler sees that they share all other coordinates, and masks those once.
    lane, last = tl.arange(0, TILE.depth).to(INDEX), box[-1] // (TILE.depth // LAYER)
    lanes = unravel(lane % LAYER, box[:-1] + (last,))
    lanes = lanes[:-1] + (lanes[-1] + lane // LAYER * last,)
    input_lanes, grad_lanes = locate(lanes, window_strides), offset_of(lanes, grad_strides)
    grad_columns = output_channel * grad_strides.channel

    first_step = part * steps_per_part
    boxes, corner = (), ()
    for dim in tl.static_range(1 + RANK):
        boxes = boxes + ((positions[dim] + box[dim] - 1) // box[dim],)
    first_box = unravel(first_step, boxes)
    for dim in tl.static_range(1 + RANK):
        corner = corner + (first_box[dim] * box[dim],)

    total = tl.zeros((TILE.columns, TILE.rows) if TILE.transposed else (TILE.rows, TILE.columns), tl.float32)
    for _ in range(tl.minimum(steps_per_part, steps - first_step)):
        position_exists = lanes[0] < positions[0] - corner[0]
        in_input = column_is_readable[None, :]
        for dim in tl.static_range(RANK):
            position_exists &= lanes[1 + dim] < positions[1 + dim] - corner[1 + dim]
            in_box = lanes[1 + dim] * window.stride[dim]
            from_corner = reach[dim] + corner[1 + dim] * window.stride[dim]
            in_input = in_input & within(in_box[:, None] + from_corner[None, :], input_sizes[dim])
        in_input &= position_exists[:, None]
        in_grad = position_exists[:, None] & row_is_readable[None, :]
        input_starts = input_columns + locate(corner, window_strides)
        grad_starts = grad_columns + offset_of(corner, grad_strides)
        inputs = load(input, input_lanes, input_starts, in_input, ACCESS.input, TILE.transposed)
        grads = load(grad_output, grad_lanes, grad_starts, in_grad, ACCESS.grad_output, not TILE.transposed)
        if TILE.transposed:
            total = multiply_add(inputs, grads, total, TILE.precision)
        else:
            total = multiply_add(grads, inputs, total, TILE.precision)
        corner = advance(corner, box, positions)
    if TILE.transposed:
        total = tl.trans(total)

    result_strides = strides_of(strides.result, INDEX)
    result_rows = part * part_stride + output_channel * result_strides.outer
    exists = (row < output_width)[:, None] & (tap_exists & (input_channel < channels.all_inputs))[None, :]
    if GROUP is not None:
        member = row // GROUP.output
        result_rows -= member * GROUP.input * result_strides.channel
        exists &= member[:, None] == (column[-1] // GROUP.input)[None, :]
    result_columns = locate(column, result_strides.spatial + (result_strides.channel,))
    store(result, result_rows, result_columns, total, exists, ACCESS.result)
