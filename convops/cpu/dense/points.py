"""The points of Toom-Cook's F(m, r), which gives m outputs of r taps for m + r − 1 products."""

from __future__ import annotations

import functools

import numpy as np

# For each number of points, the positive ones. Each comes with its negative, which halves the work of a
# transform; then comes 0 if the number is even, and last ∞. These are the minima of `amplification`.
PAIRS: dict[int, tuple[float, ...]] = {
    1: (),
    2: (),
    3: (0.625,),
    4: (1.0,),
    5: (0.375, 1.25),
    6: (0.65625, 1.53125),
    7: (0.28125, 0.84375, 1.75),
    8: (0.5, 1.0, 2.0),
    9: (0.234375, 0.671875, 1.125, 2.1875),
    10: (0.40625, 0.8125, 1.25, 2.375),
}
# From which transforms.h works out its matrices.
MACRO = ", ".join(f"{{{', '.join(map(str, pairs))}}}" for pairs in PAIRS.values())


@functools.cache
def amplification(points: int, taps: int) -> float:
    """The rounding error of a transformed sum over that of a direct one, for independent values."""
    finite = [sign * a for a in PAIRS[points] for sign in (1, -1)] + [0.0] * (points % 2 == 0)
    outputs = points - taps + 1
    variance = np.sum(np.poly(finite) ** 2)  # ∞, which only the last output takes
    for point in finite:
        lagrange = np.atleast_1d(np.poly([other for other in finite if other != point]))
        powers = np.array([point**i for i in range(points)]) ** 2
        of_filter = powers[:taps].sum() / np.polyval(lagrange, point) ** 2
        variance += powers[:outputs].sum() * of_filter * np.sum(lagrange**2)
    return float(np.sqrt(variance / outputs / taps))
