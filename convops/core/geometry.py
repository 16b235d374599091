"""Padding arithmetic: every kind of padding and cropping becomes an offset and a size, here only.

Each function handles one spatial dimension, on ints or SymInts, and adds no guard on a length.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import torch

from convops.core.problem import Ints

PADDING_NAMES = ("valid", "same", "same_lower", "causal")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Geometry(NamedTuple):
    """The arguments that the three primitives share, after the size of their result."""

    stride: Ints
    offset: Ints
    dilation: Ints
    groups: int


def reciprocal(divisor: int) -> tuple[int, int]:
    """(magic, shift) such that n // divisor = (n + (n × magic >> 32)) >> shift, both being below 2³¹."""
    shift = (divisor - 1).bit_length()
    return 2**32 * (2**shift - divisor) // divisor + 1, shift


def at_least(value: int, floor: int) -> int:
    """max, without a guard on a symbolic value."""
    return cast(int, torch.sym_max(value, floor))


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def span(taps: int, dilation: int) -> int:
    return dilation * (taps - 1)


def covered(windows: int, span: int, stride: int) -> int:
    """The length from the first tap of the first window to the last tap of the last."""
    return (windows - 1) * stride + span + 1


def forward_size(length: int, span: int, stride: int, before: int, after: int) -> int:
    return (length + before + after - span - 1) // stride + 1


def transposed_size(length: int, span: int, stride: int, before: int, after: int) -> int:
    return covered(length, span, stride) - before - after


def history(span: int, stride: int, transposed: bool) -> int:
    """How many earlier frames of its input a stream must keep."""
    return span // stride if transposed else at_least(span + 1 - stride, 0)


def _split(name: str, total: int) -> tuple[int, int]:
    before = total - total // 2 if name == "same_lower" else total // 2
    return before, total - before


def named_padding(name: str, dim: int, length: int, span: int, stride: int) -> tuple[int, int]:
    """(before, after) for a convolution."""
    if name == "valid":
        return 0, 0
    if name == "causal" and dim == 0:
        return span, 0
    # The last window starts (length − 1) mod stride elements before the last element.
    return _split(name, at_least(span - (length - 1) % stride, 0))


def named_cropping(name: str, dim: int, span: int, stride: int) -> tuple[int, int]:
    """(before, after) for a transposed convolution; all but "valid" give length × stride."""
    if name == "valid":
        return 0, 0
    excess = span + 1 - stride
    before = 0 if name == "causal" and dim == 0 else _split(name, at_least(excess, 0))[0]
    return before, excess - before
