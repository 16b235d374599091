"""A problem as the dense kernels see it: one group's channels and filters, along three axes."""

from __future__ import annotations

import math
from typing import NamedTuple

from convops.core.axes import Axis, axes_of
from convops.core.geometry import ceil_div
from convops.core.problem import Conv, Spec, WeightGrad
from convops.cpu import launch


class Layer(NamedTuple):
    """All that the choice of a tiling depends on. In the adjoint, `channels` are still the input's."""

    axes: tuple[Axis, ...]
    dims: tuple[int, ...]  # of the tensors, that are its last axes
    batch: int
    groups: int
    channels: int
    filters: int
    transposed: bool
    is_weight_grad: bool
    channels_last: tuple[bool, bool]  # whether the input has its channels side by side, and the output
    is_frozen: bool  # whether its filters are packed beforehand
    lanes: int

    @classmethod
    def of(cls, problem: Conv | WeightGrad) -> Layer:
        (x, w, y), transposed = problem.xwy, isinstance(problem, Conv) and problem.transposed
        # The kernels run along the last axis, so those that hold a single position and tap are left out.
        offsets = enumerate(problem.offset, 2)
        dims = tuple(d for d, offset in offsets if offset or any(spec.shape[d] > 1 for spec in problem.xwy))
        kept = [axes_of(problem)[dim + 1 - problem.rank] for dim in dims]
        widths, images = (w.shape[1], w.shape[0] // problem.groups), (x.strides[1] == 1, y.strides[1] == 1)
        if problem.compiled and problem.rank == 2:  # Inductor runs images channels-last however they came
            images = (True, True)
        return cls(
            (*[Axis()] * (3 - len(kept)), *(a._replace(dilation=1) if a.taps == 1 else a for a in kept)),
            dims,
            x.shape[0],
            problem.groups,
            widths[transposed],
            widths[not transposed],
            transposed,
            isinstance(problem, WeightGrad),
            (images[transposed], images[not transposed]),
            bool(problem.compiled and problem.compiled.is_frozen),
            launch.lanes(),
        )

    @property
    def panel(self) -> int:
        """Channels; see panel.h."""
        return max(16, 2 * self.lanes)

    @property
    def padded(self) -> tuple[int, int]:
        """Channels and filters, in whole panels."""
        return ceil_div(self.channels, self.panel) * self.panel, ceil_div(
            self.filters, self.panel
        ) * self.panel

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def multiply_adds(self) -> int:
        """Of the direct convolution."""
        positions = self.batch * math.prod(axis.y_size for axis in self.axes)
        return positions * self.taps * self.groups * self.channels * self.filters

    def along_axes(self, spec: Spec) -> Spec:
        """A tensor of the problem, with the dimensions that are left."""
        dims = (0, 1, *self.dims)
        return Spec(tuple(spec.shape[d] for d in dims), tuple(spec.strides[d] for d in dims), spec.dtype)
