"""How a lane of the fused 3×3 backward goes down a plane, worked out before compiling.

Down the rows, a lane keeps what the next step shares with this one, so the padding there is only a number.
Across them it has a halo, which depends on the padding as far as that shifts aligned accesses.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from convops.core import layout
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Ints
from convops.cuda.depthwise.stencil import Patch, Terms, pieces, rectangle, terms
from convops.cuda.depthwise.tiling import Style, is_small
from convops.cuda.limits import run_of

TAPS = 3


class Step(NamedTuple):
    """All that the kernel unrolls. A step's *window* is the rows of inputs that were kept, then new ones."""

    input: Patch  # the new rows
    grad_output: Patch
    grad_input: Patch
    filter: Patch
    pre_activations: Terms  # of the window and the taps
    input_gradients: Terms  # of the gradients and the taps
    owned: Ints  # the first of each access to the gradients that this lane, and no neighbour, sums
    filter_gradients: tuple[Terms, ...]  # for each of those: of the gradients, and the window followed by a 1
    rows: int  # of outputs, in a step
    columns: int  # of outputs, from one lane to the next
    window: int  # values
    unfinished: int  # the input gradients to which the next step adds
    warm_up: int  # the steps before its own, from which a lane takes over unfinished input gradients
    fills: int  # the steps whose inputs the first of those needs
    channels: int


class Sweep(NamedTuple):
    style: Style  # with one height and one width, which count inputs
    grad_style: Style
    form: Step
    bands: int  # the steps down one image
    lines: int  # the lanes across it
    # The (row, column) of each patch in the first step of the first lane.
    input_start: Ints
    grad_output_start: Ints
    grad_input_start: Ints


def unsupported(problem: Backward) -> str | None:
    x, w, y = problem.xwy
    if not problem.depthwise or w.shape[2:] != (TAPS, TAPS) or problem.dilation != (1, 1):
        return "fuses the gradients of undilated 3×3 filters only, without a channel multiplier"
    if max(problem.stride) > 2:
        return f"fuses the gradients at strides of 1 and 2, not {max(problem.stride)}"
    for inputs, outputs, stride, offset in zip(
        x.shape[2:], y.shape[2:], problem.stride, problem.offset, strict=True
    ):
        if not -inputs - TAPS < offset < outputs * stride + TAPS:
            return "would sweep the gap between the input and windows that all miss it"
    return None


def sweeps(problem: Backward, aligned: bool = True) -> list[Sweep]:
    """Best first. `aligned` is about the tensors' addresses."""
    x, _, y = problem.xwy

    def each(styles: Iterable[Style]) -> list[Sweep]:
        found = (_sweep(problem, style) for style in styles)
        return list({sweep.form: sweep for sweep in found}.values())

    if is_small(problem):
        return each([Style((2,), (1,))])
    if layout.is_channels_last(x):
        # A channel takes 20 registers for its filter and the sums, so four would leave too few for a tile.
        channels = math.gcd(2, run_of(x, 1), run_of(y, 1)) if aligned else 1
        found = each([Style((1,), (7,), channels), Style((2,), (4,), channels)])
        return sorted(found, key=lambda sweep: sweep.lines * (sweep.form.columns + 1))
    run = min(4, run_of(x, -1), run_of(y, -1) * problem.stride[1]) if aligned else 1
    wide = [Style((4,), (4,), columns=run, along_rows=True)] if run > 1 else []
    return each([*wide, Style((2,), (7,), along_rows=True)])


def _patch(rows: int, columns: Iterable[int], vector: int) -> tuple[Patch, int, list[int]]:
    """A patch that covers some columns, the column at which it starts, and all that it holds."""
    accesses = pieces(sorted(set(columns)), vector)
    start = accesses[0].first // vector * vector
    moved = tuple(piece._replace(first=piece.first - start) for piece in accesses)
    return Patch(tuple(range(rows)), moved), start, [first + i for first, n in accesses for i in range(n)]


def _sweep(problem: Backward, style: Style) -> Sweep:
    (height, width), (grad_height, grad_width) = problem.input.shape[2:], problem.grad_output.shape[2:]
    (down, across), (above, before) = problem.stride, problem.offset
    rows, columns = ceil_div(style.heights[0], down), ceil_div(style.widths[0], across)
    kept, vector, taps = TAPS - down, max(1, style.columns // across), range(TAPS)

    # A lane's outputs are shifted by whole accesses, to lie as nearly as they can over its inputs.
    shift = (before - 1 + across * vector // 2) // (across * vector) * vector
    residue, own_inputs = before - shift * across, range(columns * across)

    def under(output: int) -> list[int]:
        return [output * across + tap - residue for tap in taps]

    near = range(-vector - TAPS, columns + vector + TAPS)
    needed = [o for o in near if 0 <= o < columns or any(i in own_inputs for i in under(o))]
    windows = itertools.chain(*map(under, needed if problem.activation else range(columns)))
    input, input_left, inputs = _patch(rows * down, windows, style.columns)
    grad_output, grad_left, grads = _patch(rows, needed, vector)
    window, warm_up = (kept + rows * down) * len(inputs), ceil_div(kept, rows * down)

    pre_activations, input_gradients = [], []
    filter_gradients: dict[int, list[tuple[int, int, int]]] = {}
    for i, output in itertools.product(range(rows), needed):
        grad = i * len(grads) + grads.index(output)
        if is_owned := 0 <= output < columns:
            products = filter_gradients.setdefault(grad - output % vector, [])
            products.append((TAPS**2, grad, window))
        for tap, (a, column) in enumerate(itertools.product(taps, under(output))):
            row = i * down + a
            if column in own_inputs:
                input_gradients.append((row * len(own_inputs) + column, grad, tap))
            if problem.activation:
                pre_activations.append((grad, row * len(inputs) + inputs.index(column), tap))
            if is_owned:
                products.append((tap, grad, row * len(inputs) + inputs.index(column)))
    form = Step(
        input=input,
        grad_output=grad_output,
        grad_input=rectangle(rows * down, len(own_inputs), style.columns),
        filter=rectangle(TAPS, TAPS, masked=False),
        pre_activations=terms(rows * len(grads), pre_activations),
        input_gradients=terms((kept + rows * down) * len(own_inputs), input_gradients),
        owned=tuple(filter_gradients),
        filter_gradients=tuple(terms(TAPS**2 + 1, products) for products in filter_gradients.values()),
        rows=rows,
        columns=columns,
        window=window,
        unfinished=kept * len(own_inputs),
        warm_up=warm_up,
        fills=1 + (warm_up if problem.activation else 0),
        channels=style.channels,
    )

    # The sweep covers all inputs and all outputs. So what a lane keeps from the bottom of one image is
    # padding, as it should be at the top of the next.
    top, bottom = min(0, (above - kept) // down), max(grad_height, ceil_div(height + above, down))
    left, right = min(0, -shift), max(grad_width - shift, ceil_div(width, across))
    return Sweep(
        style,
        style._replace(columns=vector),
        form,
        bands=ceil_div(bottom - top, rows),
        lines=ceil_div(right - left, columns),
        input_start=(top * down - above + kept, left * across + input_left),
        grad_output_start=(top, left + shift + grad_left),
        grad_input_start=(top * down - above, left * across),
    )
