"""Where our kernels are faster than stock's."""

from __future__ import annotations

from collections.abc import Sequence


def has_faster_kernel(
    weight_shape: Sequence[int], stride: Sequence[int], groups: int, transposed: bool, device_type: str
) -> bool:
    """Whether a layer gains in eager mode, as far as can be told without its input."""
    return groups > 1 and tuple(weight_shape[:2]) == (groups, 1)
