"""A convolution's geometry, dimension by dimension: always three axes."""

from __future__ import annotations

from typing import NamedTuple

from convops.core import geometry
from convops.core.problem import Relation


class Axis(NamedTuple):
    """y[o] = Σ w[k] · x[o·stride + k·dilation − offset], along one dimension."""

    x_size: int = 1
    y_size: int = 1
    taps: int = 1
    stride: int = 1
    offset: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return geometry.span(self.taps, self.dilation)


def axes_of(problem: Relation) -> list[Axis]:
    """Depth, height and width. Those that the problem lacks come first."""
    p, (x, w, y) = problem, problem.xwy
    fields = (x.shape[2:], y.shape[2:], w.shape[2:], p.stride, p.offset, p.dilation)
    return [Axis()] * (3 - p.rank) + [Axis(*values) for values in zip(*fields, strict=True)]
