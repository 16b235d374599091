"""The arguments that all causal shaders share."""

from __future__ import annotations

from typing import NamedTuple

from convops.core.activations import DEFAULT_SLOPE
from convops.core.problem import Causal, CausalBackward, CausalBase, CausalUpdate, Spec
from convops.mps.arguments import ACTIVATION_CODES, Cut, Digit, Offset, Tiling, digits

# Tokens to a thread. A shorter tile would reload, and in the backward recompute, too much of its halo.
TILE = 8


class View(NamedTuple):
    """The strides of a tensor, as if it were (rows, channels, steps)."""

    present: int
    row: Offset = 0
    channel: Offset = 0
    step: int = 0

    @classmethod
    def of(cls, spec: Spec | None, dims: str = "row channel step") -> View:
        if spec is None:
            return cls(present=False)
        return cls(present=True, **dict(zip(dims.split(), spec.squeezed.strides, strict=True)))


class List(NamedTuple):
    """A tensor with an index for each sequence."""

    present: int
    step: int

    @classmethod
    def of(cls, spec: Spec | None) -> List:
        return cls(True, *spec.squeezed.strides) if spec else cls(False, 0)


class Packing(NamedTuple):
    """`cu_seqlens`, or in its absence a sequence to each batch row."""

    present: int
    step: int
    sequences: int
    length: int  # of a batch row

    @classmethod
    def of(cls, p: Causal | CausalBackward | CausalUpdate) -> Packing:
        batch, _, length = p.input.shape
        return cls(*List.of(p.cu_seqlens), p.cu_seqlens.shape[0] - 1 if p.cu_seqlens else batch, length)


class Filter(NamedTuple):
    weight: View
    bias: View
    taps: int
    dilation: int
    activation: int
    slope: float

    @classmethod
    def of(cls, p: CausalBase) -> Filter:
        views = View.of(p.weight, "channel step"), View.of(p.bias, "channel")
        return cls(*views, p.weight.shape[1], p.dilation, ACTIVATION_CODES[p.activation], DEFAULT_SLOPE)


class Tiles(NamedTuple):
    """The tiles of the tokens, of a state's columns, or of the weight's taps."""

    total: int
    row: Digit
    channel: Digit
    along: Tiling

    @classmethod
    def of(
        cls, spec: Spec | None, channels: int, step: int, length: int, channels_last: bool = False
    ) -> Tiles:
        rows, _, size = spec.shape if spec else (1, 1, 1)
        cut, across = Cut(size, step, length), {"channel": channels}
        found, count = digits(
            (across | cut.radices if channels_last else cut.radices | across) | {"row": rows}
        )
        return cls(count if spec else 0, found["row"], found["channel"], cut.placed(found))
