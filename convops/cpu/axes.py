"""A convolution's geometry, as the kernels take it: always three axes."""

from __future__ import annotations

from typing import NamedTuple

from convops.core import geometry
from convops.core.problem import Backward, Conv, WeightGrad

Depthwise = Conv | WeightGrad | Backward


class Axis(NamedTuple):
    """`Axis` in axis.h."""

    x_size: int = 1
    y_size: int = 1
    taps: int = 1
    stride: int = 1
    offset: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return geometry.span(self.taps, self.dilation)

    def reach(self, extent: int) -> int:
        """The positions of x in a tile with this many of y."""
        return max(min(geometry.covered(extent, self.span, self.stride), self.x_size), extent)


def axes_of(problem: Depthwise) -> list[Axis]:
    """Depth, height and width. Those that the problem lacks come first."""
    p = problem
    x, w, y = (p.input, p.weight, p.grad_output) if isinstance(p, Backward) else p.xwy
    fields = (x.shape[2:], y.shape[2:], w.shape[2:], p.stride, p.offset, p.dilation)
    return [Axis()] * (3 - p.rank) + [Axis(*values) for values in zip(*fields, strict=True)]
