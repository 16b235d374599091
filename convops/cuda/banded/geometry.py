"""Cutting a depthwise convolution into the matrix products that the kernels run.

A channel's output is cut into *patches*, and each patch reads a *window* of the input. With one patch
a row, outputs = windows @ band, where the band holds the tap that joins a position of the window to a
position of the patch, or zero. A 1d problem is one image, whose rows are the batch.

A *stack* is the same patch of several consecutive batch entries. Each thread holds whole stacks of a tile,
so it works out a position and a mask once for all their members.

Columns are counted from a vector boundary in memory, so that every access is a whole vector. Where the
rows of a channel start `phase` elements after one (they are *ragged*), the band shifts to make up for it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton

from convops.core import layout
from convops.core.geometry import reciprocal
from convops.core.problem import Conv, Spec, WeightGrad
from convops.cuda.limits import VECTOR, largest_index, run_of
from convops.cuda.scalars import encode, index_type

_STACKS = 16  # Triton deals every 16th row of our tiles to the same thread


class Plane(NamedTuple):
    """Where one channel of a tensor lies. Columns are adjacent in memory."""

    channel_stride: int  # in elements
    image_stride: int  # in vectors
    row_stride: int  # in vectors
    height: int
    width: int


class Stacks(NamedTuple):
    """A channel's stacks, numbered by (row, image, column), with reciprocals for taking a number apart."""

    total: int
    images: int
    images_magic: int
    images_shift: int
    across: int
    across_magic: int
    across_shift: int


class Window(NamedTuple):
    """The part of a patch's window that can lie inside the input.

    Its position (j, i) meets position (r, c) of the patch at tap (j − r + row_shift, i − c + column_shift).
    """

    top: int  # in rows from the patch's corner
    left: int  # in vectors
    rows: int
    vectors: int
    row_shift: int
    column_shift: int
    tap_rows: int
    tap_columns: int


def _divisor(n: int) -> tuple[int, int, int]:
    """Kernels drop the 33rd bit of a reciprocal, which makes it a 64-bit argument whatever n is."""
    magic, shift = reciprocal(n)
    return n, 2**32 + magic, shift


def _has_one_phase_a_channel(spec: Spec) -> bool:
    """Being dense, such a tensor also owns all of each vector that one of its rows touches."""
    dense = layout.same_addresses(spec.shape, spec.strides, layout.dense(spec.shape, spec.dtype).strides)
    return dense and math.prod(spec.shape[1:]) % VECTOR == 0


def padded(spec: Spec) -> Spec:
    """The channels-first copy, with rows of whole vectors, that stands in for a tensor without them."""
    return layout.dense((*spec.shape[:-1], triton.cdiv(spec.shape[-1], VECTOR) * VECTOR), spec.dtype)


def _pair(values: tuple[int, ...], absent: int) -> tuple[int, int]:
    return (absent, *values)[-2], values[-1]


class Geometry:
    """A problem as a correlation from `source` to `target`, cut into patches of the target."""

    def __init__(self, problem: Conv | WeightGrad, patch: tuple[int, int], patches: int) -> None:
        self.problem, self.source, self.patch = problem, problem.input, patch
        if isinstance(problem, Conv):
            self.target, weight, residual = problem.output, problem.weight, problem.residual
        else:
            self.target, weight, residual = problem.grad_output, problem.grad_weight, None
        self.taps, self.offset = _pair(weight.shape[2:], 1), _pair(problem.offset, 0)
        if isinstance(problem, Conv) and problem.transposed:  # a correlation with the reversed filter
            self.offset = (self.taps[0] - 1 - self.offset[0], self.taps[1] - 1 - self.offset[1])

        specs = [spec for spec in (self.source, self.target, residual) if spec is not None]
        self.ragged = (
            problem.rank == 1
            and all(map(_has_one_phase_a_channel, specs))
            and any(spec.shape[-1] % VECTOR for spec in specs)
        )
        # A plane is often too narrow for 128 bits. An asynchronous copy moves 32 or more.
        narrowest = VECTOR if problem.rank == 1 else 2
        self.staged = set() if self.ragged else {spec for spec in specs if run_of(spec, -1) < narrowest}
        direct = [run_of(spec, -1) for spec in specs if not self.ragged and spec not in self.staged]
        self.vector = min(direct, default=VECTOR)
        largest = max((padded(spec).numel for spec in self.staged), default=0)
        self.index = index_type(largest_index(problem), largest)

        source, target = self.plane(self.source), self.plane(self.target)
        phases = [
            (c * source.channel_stride % self.vector, c * target.channel_stride % self.vector)
            for c in range(min(problem.groups, self.vector))
        ]
        batch, stack = self.source.shape[0], patches // _STACKS
        # Only in 1d are the missing members of a last stack masked, as rows below the image.
        self.stack = stack if batch % stack == 0 or (problem.rank == 1 and 2 * batch > stack) else 1
        self.down = triton.cdiv(target.height, patch[0] if problem.rank == 2 else self.stack)
        across = triton.cdiv(self.target.shape[-1] + max(phase for _, phase in phases), patch[1])
        images = batch // self.stack if problem.rank == 2 else 1
        self.stacks = Stacks(self.down * images * across, *_divisor(images), *_divisor(across))
        self.tiles = triton.cdiv(self.stacks.total * self.stack, patches)
        self.tile_area = patches * math.prod(patch)
        self.window = self._window(source, phases)

    def plane(self, spec: Spec) -> Plane:
        shape, strides, _ = spec.squeezed
        if spec in self.staged:
            strides = padded(spec).squeezed.strides
            if isinstance(self.problem, Conv):  # the copy back reads whole vectors, so they are all written
                shape = padded(spec).shape
        if self.problem.rank == 1:
            return Plane(strides[1], 0, strides[0] // self.vector, shape[0], shape[2])
        return Plane(strides[1], strides[0] // self.vector, strides[2] // self.vector, *shape[2:])

    def _window(self, source: Plane, phases: list[tuple[int, int]]) -> Window:
        (rows, columns), (offset_y, offset_x), vector = self.patch, self.offset, self.vector
        top = max(-offset_y, -(self.down - 1) * rows)
        bottom = min(-offset_y + rows + self.taps[0] - 1, source.height)
        starts = [source_phase - target_phase - offset_x for source_phase, target_phase in phases]
        left = max(min(starts), -(self.stacks.across - 1) * columns) // vector
        right = min(max(starts) + columns + self.taps[1] - 1, source.width + max(phases)[0])
        vectors = max(triton.cdiv(right, vector) - left, 1)
        shifts = top + offset_y, left * vector + offset_x
        return Window(top, left, max(bottom - top, 0), vectors, *shifts, *self.taps)

    def arguments(self) -> dict[str, Any]:
        """What both kernels are told."""
        return {
            "source_plane": encode(self.plane(self.source)),
            "target_plane": encode(self.plane(self.target)),
            "stacks": encode(self.stacks),
            "window": encode(self.window),
            "FORM": Form(self.problem.rank, *self.patch, self.stack, self.vector, self.ragged),
            "INDEX": self.index,
        }


class Form(NamedTuple):
    """The part of a geometry that is compiled in."""

    rank: int
    patch_rows: int
    patch_columns: int
    stack: int
    vector: int
    ragged: bool
