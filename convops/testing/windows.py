"""An output depends on its own window alone, whatever lies beside it. A fast transform has to earn that."""

from __future__ import annotations

import math
import random
from typing import Any

import torch
from torch import Tensor

from convops.testing.oracle import op_name, reference

# From where a transform's rounding begins to show, to where nothing is left of the rest.
_OUTLIERS = (10, 30, 100, 300, 1e3, 1e4, 1e6, 1e18, 1e30, math.inf, -math.inf, math.nan)


def _with_outliers(input: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
    """Normal values of some scale with a stretch of zeros; and the same with outliers in a few positions."""
    generator, scale = torch.Generator().manual_seed(rng.randint(0, 2**31)), rng.choice([1, 1, 1, 1e-25, 1e6])
    clean = input.new_empty(input.shape, dtype=torch.float32).normal_(std=scale, generator=generator)
    start = rng.randrange(clean.shape[-1])
    clean[..., start : start + rng.randint(1, 40)] = 0
    spoilt = clean.clone()
    for _ in range(rng.randint(1, 6)):
        sample, channel, *position = (rng.randrange(n) for n in clean.shape)
        index: Any = (sample, rng.choice([channel, slice(None)]), *position)
        spoilt[index] = rng.choice(_OUTLIERS) * scale
    return clean, spoilt


def assert_confined_to_windows(
    op: Any, input: Tensor, weight: Tensor, bias: Tensor | None, kwargs: dict[str, Any], rng: random.Random
) -> None:
    """For a convolution like this one, in float32 and without its residual and activation.

    An output whose window holds no outlier is off by at most 1e-4 of its scale: the norm of its filter times
    the window's root mean square. So one whose window is zeros is exactly the bias.
    """
    kwargs = kwargs | {"activation": None, "residual": None}
    (clean, spoilt), weight, bias = (
        _with_outliers(input, rng),
        weight.float(),
        None if bias is None else bias.float(),
    )
    output = op(torch.empty_like(input, dtype=torch.float32).copy_(spoilt), weight, bias, **kwargs).double()

    def summed(x: Tensor, w: Tensor) -> Any:
        return reference(op, x.double(), w.double(), None, **kwargs)

    # One filter of each group stands for all, as they share their windows.
    groups, is_transposed = kwargs["groups"], "transpose" in op_name(op)
    ones = torch.ones_like(weight[:, :1] if is_transposed else weight[:groups])
    held, energy, count = (
        summed(x, ones).repeat_interleave(output.shape[1] // groups, 1)
        for x in (spoilt != clean, clean.double() ** 2, torch.ones_like(clean))
    )
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1) if is_transposed else weight
    per_channel = (-1, *[1] * (output.dim() - 2))
    scale = filters.double().flatten(1).norm(dim=1).view(per_channel) * (energy / count.clamp(min=1)).sqrt()
    offset = torch.zeros(()) if bias is None else bias.double().view(per_channel)
    error = (output - offset - summed(clean, weight)).abs()
    allowed = 1e-4 * scale + 2**-23 * offset.abs() * (energy > 0)
    wrong = (held == 0) & ~(error <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} outputs are moved by values outside their windows"
    is_lost = (summed(~spoilt.isfinite(), ones) > 0).repeat_interleave(output.shape[1] // groups, 1)
    assert not output[is_lost].isfinite().any(), "a NaN or Inf does not reach an output whose window holds it"
