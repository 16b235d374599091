# mypy: ignore-errors
# ruff: noqa: RUF005
"""All gradients of a depthwise 3×3 filter, through its activation, in one pass. `sweep.py` has the tables."""

from typing import NamedTuple

import triton
import triton.language as tl

from convops.cuda.depthwise.patches import (
    Dims,
    accumulate,
    dims,
    inside,
    load_bias,
    load_patch,
    load_taps,
    store_patch,
    strides_of,
)
from convops.cuda.depthwise.weight_grad import Counts, fold
from convops.cuda.epilogue import activate_backward
from convops.cuda.indexing import decode, unravel, within
from convops.cuda.scalars import Scalars


class Planes(NamedTuple):
    sizes: Scalars
    strides: Scalars
    start: Scalars  # the row and column of its patch, in the first step of the first lane
    step: Scalars  # the rows from one step to the next, and the columns from one lane to the next


@triton.jit
def _patch(tensor, planes, channel, line, image, band, INDEX: tl.constexpr):
    """Where a lane's patch lies: the first four arguments of `load_patch`."""
    top, left = decode(planes.start, INDEX)
    down, across = decode(planes.step, INDEX)
    strides = strides_of(planes.strides, INDEX)
    volume = tensor + channel * strides.channel + image * strides.batch
    corner = Dims(tl.zeros_like(line), top + band * down, left + line * across)
    return volume, strides, dims(planes.sizes, INDEX), corner


@triton.jit
def depthwise_backward(
    grad_output,
    input,
    weight,
    bias,
    grad_input,
    partials,
    bias_parts,
    counts,
    sweep,  # (images, the steps down one, the lanes across it)
    grad_output_planes,
    input_planes,
    grad_input_planes,
    weight_strides,
    bias_stride,
    slope,
    FORM: tl.constexpr,
    LANES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A thread goes down a few columns of a few channels, from one image into the next.

    It keeps the rows of inputs that the next step needs too, and the input gradients that it has yet to add
    to. So no row is loaded, and no activation recomputed, a second time, but for the columns at its sides
    and the steps with which it warms up. As in the weight gradient, a program has copies of a team, whose
    sums it adds together at the end.
    """
    counts = Counts(*decode(counts, INDEX))
    images, bands, lines = decode(sweep, INDEX)
    copy, seat = unravel(tl.arange(0, LANES)[:, None].to(INDEX), (0, counts.team))
    part, team = unravel(tl.program_id(0).to(INDEX), (0, counts.teams))
    strip, line = unravel(part * counts.copies + copy, (0, lines))
    owner, owners = team * counts.team + seat, counts.channels // FORM.channels
    works = (copy < counts.copies) & (owner < owners)
    channel = tl.minimum(owner, owners - 1) * FORM.channels + tl.arange(0, FORM.channels)[None, :]

    origin = (tl.zeros_like(part),) * 3
    taps = load_taps(weight, strides_of(weight_strides, INDEX), None, channel, origin, FORM.filter)
    if ACTIVATION is not None:
        biases = (load_bias(bias, bias_stride, channel, INDEX),) * len(FORM.pre_activations.left)

    zero = tl.zeros(channel.shape, tl.float32)
    window = (zero,) * tl.constexpr(FORM.window)
    grads = (zero,) * len(FORM.pre_activations.left)
    image, band = tl.zeros_like(line), tl.zeros_like(line)
    # LLVM unrolls this loop. Unrolled any earlier, its loads would triple Triton's time to compile.
    for early in range(1 - FORM.fills - FORM.warm_up, 1 - FORM.warm_up):
        image, band = unravel(strip * counts.steps + early, (0, bands))
        at_inputs = _patch(input, input_planes, channel, line, image, band, INDEX)
        at_grads = _patch(grad_output, grad_output_planes, channel, line, image, band, INDEX)
        inputs = load_patch(*at_inputs, works & within(image, images), FORM.input)
        window = window[len(inputs) :] + inputs
        grads = load_patch(*at_grads, works & within(image, images), FORM.grad_output)

    unfinished = (zero,) * tl.constexpr(FORM.unfinished)
    sums = (zero,) * tl.constexpr(len(taps) + 1)
    FINISHED: tl.constexpr = len(FORM.input_gradients.left) - FORM.unfinished
    for step in range(-FORM.warm_up, counts.steps):
        live = works & within(image, images) & (step >= 0)
        at_grads = _patch(grad_output, grad_output_planes, channel, line, image, band, INDEX)
        exists = inside(*at_grads, within(image, images), FORM.grad_output)
        if grad_input is not None:
            at_results = _patch(grad_input, grad_input_planes, channel, line, image, band, INDEX)

        # Few warps fit on a multiprocessor, so each loads for its next step while it computes this one.
        image, band = unravel(strip * counts.steps + step + 1, (0, bands))
        goes_on = works & within(image, images) & (step + 1 < counts.steps)
        at_inputs = _patch(input, input_planes, channel, line, image, band, INDEX)
        at_grads = _patch(grad_output, grad_output_planes, channel, line, image, band, INDEX)
        inputs = load_patch(*at_inputs, goes_on, FORM.input)
        next_grads = load_patch(*at_grads, goes_on, FORM.grad_output)

        # An output that does not exist is skipped, since its zero gradient would not stop a NaN.
        if ACTIVATION is not None:
            pre_activations, activated = accumulate(biases, window, taps, FORM.pre_activations), ()
            for i in tl.static_range(len(grads)):
                grad = activate_backward(grads[i], pre_activations[i], ACTIVATION, slope)
                activated += (tl.where(exists[i], grad, 0.0),)
            grads = activated
        for i in tl.static_range(len(FORM.owned)):
            added = accumulate(sums, grads, window + (zero + 1,), FORM.filter_gradients[i])
            counted, updated = exists[FORM.owned[i]] & live, ()
            for k in tl.static_range(len(sums)):
                updated += (tl.where(counted, added[k], sums[k]),)
            sums = updated

        if grad_input is not None:
            results = accumulate(unfinished + (zero,) * FINISHED, grads, taps, FORM.input_gradients)
            store_patch(*at_results, live, results[:FINISHED], FORM.grad_input)
            unfinished = results[FINISHED:]
        window, grads = window[len(inputs) :] + inputs, next_grads

    sums, stores = fold(sums, counts.team, counts.folds), works & (copy == 0)
    if partials is not None:
        for k in tl.static_range(len(taps)):
            tl.store(partials + (part * len(taps) + k) * counts.channels + channel, sums[k], stores)
    if bias_parts is not None:
        tl.store(bias_parts + part * counts.channels + channel, sums[len(taps)], stores)
