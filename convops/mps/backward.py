"""`conv_backward` in one pass and one sum, for depthwise filters that fit in registers."""

from __future__ import annotations

from typing import NamedTuple

from convops.core.axes import Axis, axes_of
from convops.core.family import BACKWARD, Family, Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Spec
from convops.mps.arguments import ACTIVATION_CODES, Cut, Digit, Offset, Tiling, digits
from convops.mps.launch import Kernel, prefers_channels_last, unsupported_dtype
from convops.mps.reduction import BUSY_ITEMS, Partials, Parts, Reduction, plan_reduction

# By rank: the filters that the shader is built for, as rows and columns, and the inputs across a strip.
_FILTERS = {1: ((1, 4), (1, 8)), 2: ((3, 3),)}
_TILES = {1: 8, 2: 4}
# Rows of outputs down a strip. Each strip repeats its halo, so they are short only where threads would idle.
_FEWEST_ROWS, _MOST_ROWS = 4, 16


class Cells(NamedTuple):
    """A dimension of both x and y. Cell c has output c, and `stride` inputs from where its window starts.

    The tiles cover all inputs, and with the halo before the first of them all outputs.
    """

    tiles: Tiling
    start: int
    input_size: int
    output_size: int
    taps: int
    offset: int


class Planes(NamedTuple):
    sample: Offset
    channel: Offset
    row: int
    column: int


class DepthwiseArguments(NamedTuple):
    reduction: Reduction
    parts: Parts
    sample: Digit
    rows: Cells
    columns: Cells
    grad_output: Planes
    input: Planes
    weight: Planes
    grad_input: Planes
    bias_stride: Offset
    reads_bias: int
    has_grad_input: int
    activation: int
    slope: float


class _Dimension(Axis):
    @property
    def start(self) -> int:
        return min(self.offset, self.span) // self.stride

    @property
    def size(self) -> int:
        """In cells. With fewer than the dilation, some outputs would be in no tile's halo."""
        end = max(self.y_size, ceil_div(self.x_size + self.offset, self.stride))
        return max(end - self.start, self.dilation)

    @property
    def reach(self) -> int:
        cells = abs(self.start) + self.size + 2 * _MOST_ROWS * self.dilation
        return cells * self.stride + abs(self.offset)

    def cells(self, tiles: Tiling) -> Cells:
        return Cells(tiles, self.start, self.x_size, self.y_size, self.taps, self.offset)


def _dimensions(p: Backward) -> list[_Dimension]:
    """Rows and columns."""
    return [_Dimension(*axis) for axis in axes_of(p)[1:]]


def _planes(spec: Spec | None) -> Planes:
    sample, channel, *rows, column = spec.squeezed.strides if spec else (0, 0, 0)
    return Planes(sample, channel, sum(rows), column)


def _built_for(p: Backward) -> tuple[int, int] | None:
    fitting = (taps for taps in _FILTERS.get(p.rank, ()) if max(p.weight.shape[2:]) <= taps[1])
    return next(fitting, None)


def _declines(p: Backward) -> str | None:
    if not p.depthwise:
        return "it is not depthwise"
    if _built_for(p) is None:
        return "one pass holds up to 8 taps in 1d, and 3×3 in 2d"
    for dimension in _dimensions(p):
        if dimension.stride > 1 and (dimension.stride, dimension.dilation) != (2, 1):
            return "one pass takes a stride of 1, or of 2 without dilation"
        if dimension.size > dimension.x_size + dimension.y_size:
            return "one pass would mostly go over padding"
    return unsupported_dtype(p)


def _plan(p: Backward) -> Launch:
    (rows, columns), (batch, channels, *_), taps = _dimensions(p), p.input.shape, _built_for(p)
    assert taps is not None
    across = Cut(columns.size, columns.dilation, _TILES[p.rank] // columns.stride)
    strips = batch * channels * ceil_div(across.size, across.length)
    longest = min(max(strips * rows.size // BUSY_ITEMS, _FEWEST_ROWS), _MOST_ROWS)
    in_phase = ceil_div(rows.size, rows.dilation)
    down = Cut(rows.size, rows.dilation, ceil_div(in_phase, ceil_div(in_phase, longest)))
    of_rows = {f"row {name}": radix for name, radix in down.radices.items()}
    found, items = digits(across.radices | of_rows | {"sample": batch})
    reduction = plan_reduction(
        channels, items, channels if prefers_channels_last(p.input, p.grad_output) else 1
    )
    partials = Partials(p, reduction)

    arguments = DepthwiseArguments(
        reduction=reduction,
        parts=partials.parts,
        sample=found["sample"],
        rows=rows.cells(down.placed({name: found[f"row {name}"] for name in down.radices})),
        columns=columns.cells(across.placed(found)),
        grad_output=_planes(p.grad_output),
        input=_planes(p.input),
        weight=_planes(p.weight),
        grad_input=_planes(p.grad_input),
        bias_stride=p.bias.squeezed.strides[0] if p.bias else 0,
        reads_bias=bool(p.bias and p.activation),
        has_grad_input=p.grad_input is not None,
        activation=ACTIVATION_CODES[p.activation],
        slope=p.negative_slope,
    )
    kernel = Kernel(
        "depthwise_backward",
        p.device,
        partials.tensors,
        arguments,
        reduction.threads,
        max(reduction.reach, rows.reach, columns.reach),
        ROWS=taps[0],
        TAPS=taps[1],
        ROW_STRIDE=rows.stride,
        STRIDE=columns.stride,
        TILE=_TILES[p.rank],
    )
    return partials.summed(kernel)


DEPTHWISE = Family("depthwise", (BACKWARD,), _plan, _declines)
