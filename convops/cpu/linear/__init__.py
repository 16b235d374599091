"""A convolution as a matrix product of its windows and its filters, with the weight read where it lies.

oneDNN repacks the weight at every call, which is most of the work where positions are few: a step of a
stream, or squeeze-and-excitation. Nor has it a quick kernel for the wide filters of a patch embedding.
BLAS is slow on a few rows too, so those go to a kernel of our own where one can be built.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops.core import activations, geometry, layout, settings
from convops.core.family import ADJOINT, FORWARD, WEIGHT_GRAD, Family, KernelUnavailable, Launch
from convops.core.problem import Conv, Ints, Relation, Spec, WeightGrad
from convops.cpu.linear import products
from convops.fallback import aten, parts

Multiply = Callable[[Tensor, Tensor], Tensor]

_BLAS = ({torch.float32}, {torch.float64})
_MANY_TAPS = 64
# By the elements of one group's filters: the most positions, in the whole batch, that count as few.
_FEW_POSITIONS = {2**18: 32, 2**15: 12}
_LARGE_WEIGHT = 2**16


def _is_single(problem: Relation) -> bool:
    return is_tiled(problem) and all(math.prod(spec.shape[2:]) == 1 for spec in problem.xwy)


def is_tiled(problem: Relation) -> bool:
    """Whether it is one product of BLAS, of patches that lie side by side from the input's start."""
    x, w, y = (spec.shape[2:] for spec in problem.xwy)
    dims = zip(x, w, y, problem.stride, problem.dilation, strict=True)
    tiles = all(n * k <= length and (s == k or n == 1) and (d == 1 or k == 1) for length, k, n, s, d in dims)
    return tiles and problem.groups == 1 and not any(problem.offset) and problem.dtypes in _BLAS


def has_few_positions(problem: Relation) -> bool:
    """And a weight so large that repacking it outweighs gathering the windows."""
    _, w, y = problem.xwy
    is_packed = problem.rank == 2 and layout.is_channels_last(w)  # oneDNN takes that as it lies
    counts = [n for size, n in _FEW_POSITIONS.items() if w.numel >= size * problem.groups and not is_packed]
    is_large = w.numel >= _LARGE_WEIGHT and not problem.depthwise
    return is_large and y.numel <= max(counts, default=1) * y.shape[1]


def _is_long_stem(problem: Relation) -> bool:
    """A long weight gradient of short windows and many filters, in parts whose y is a matrix as it lies."""
    _, w, y = problem.xwy
    is_one_sample = 2 * math.prod(y.shape[2:]) > parts.LONGEST_RUN
    is_matrix = layout.is_channels_last(y) or (is_one_sample and math.prod(w.shape[2:]) > 1)
    is_long = isinstance(problem, WeightGrad) and parts.is_long(problem)
    return is_long and problem.groups == 1 and _has_short_windows(w) and is_matrix


def _has_short_windows(w: Spec) -> bool:
    return 16 * math.prod(w.shape[1:]) <= w.shape[0]


def _suits_kernel(problem: Conv | WeightGrad) -> bool:
    return isinstance(problem, Conv) and has_few_positions(problem) and products.takes(problem)


def _declines(problem: Conv | WeightGrad) -> str | None:
    if problem.dtypes in _BLAS or _suits_kernel(problem):
        return None
    return "it takes float32 or float64, unmixed, and 16 bits only with few positions"


def _defers(problem: Conv | WeightGrad) -> str | None:
    if problem.compiled is None:
        return _onednn_wins(problem)
    _, w, y = problem.xwy
    has_taps, is_single = math.prod(w.shape[2:]) > 1, math.prod(y.shape[2:]) == 1
    if problem.compiled.is_trained and has_taps and is_tiled(problem) and aten.wants_channels_last(problem):
        return None  # the weight's gradient gains more than the forward can lose
    if (has_taps and not problem.compiled.is_frozen) or (is_single and is_tiled(problem)):
        return _onednn_wins(problem)
    return "oneDNN need not repack a weight that is frozen or pointwise"


def _onednn_wins(problem: Conv | WeightGrad) -> str | None:
    """By timings of each primitive beside oneDNN's. Gathering channels-first patches is a transposition."""
    if has_few_positions(problem) or _is_long_stem(problem):
        return None
    if not is_tiled(problem):
        return "it has neither few positions for a large weight, nor a stride that equals its size"
    (x, w, y), last = problem.xwy, aten.wants_channels_last(problem)
    taps = math.prod(w.shape[2:])
    if _is_single(problem):
        return None
    if taps == 1:
        return "ATen is as fast on a pointwise filter, with oneDNN or without"
    if isinstance(problem, WeightGrad):
        wins = last
    else:
        wins = taps >= _MANY_TAPS // 4 if problem.transposed else last and taps >= _MANY_TAPS
    is_mostly_weight = w.numel >= 2 * (x.numel + y.numel)
    return None if wins or is_mostly_weight else "gathering such small patches costs more than it saves"


def _filters(w: Tensor) -> Tensor:
    """One to a row, in the order in which they lie, so that the weight is not copied."""
    return (w.movedim(1, -1) if layout.is_channels_last(w) else w).flatten(1)


def forward(x: Tensor, w: Tensor, bias: Tensor | None, size: Ints) -> Tensor:
    """Of a problem that `is_tiled`, for a compiler to trace: differentiable, and channels-last."""
    rank, taps = len(size), w.shape[2:]
    for dim, (n, k) in enumerate(zip(size, taps, strict=True), 2):
        x = x.narrow(dim, 0, n * k)
    x = x.view(*x.shape[:2], *(length for pair in zip(size, taps, strict=True) for length in pair))
    x = x.permute(0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2))
    rows = (x.movedim(1 + rank, -1) if layout.is_channels_last(w) else x).flatten(1 + rank)
    return F.linear(rows.contiguous(), _filters(w), bias).movedim(-1, 1)


class _Product:
    """The three tensors of a problem as stacks of matrices, one for each group.

    y has a row for each position and w for each filter. x has one for each window, which is a copy: of x
    itself or, if a window reaches outside it, of a frame of zeros with x inside.
    """

    def __init__(self, p: Conv | WeightGrad, kernel: Multiply | None) -> None:
        self.problem, self.kernel, (x, w, y) = p, kernel, p.xwy
        self.channels_last, self.taps = layout.is_channels_last(w), w.shape[2:]
        before = [max(offset, 0) for offset in p.offset]
        dims = zip(x.shape[2:], y.shape[2:], self.taps, p.stride, p.offset, p.dilation, before, strict=True)
        sizes = [b + max(n, geometry.covered(m, geometry.span(k, d), s) - o) for n, m, k, s, o, d, b in dims]
        self.is_framed = tuple(sizes) != x.shape[2:]
        shape = (*x.shape[:2], *sizes)
        self.frame = layout.dense(shape, x.dtype, layout.is_channels_last(x)) if self.is_framed else x
        batch, channel, *steps = self.frame.strides
        self.inside = (x.shape, self.frame.strides, sum(b * s for b, s in zip(before, steps, strict=True)))
        self.start = sum(max(-offset, 0) * step for offset, step in zip(p.offset, steps, strict=True))

        positions = [(n, s * step) for n, s, step in zip(y.shape[2:], p.stride, steps, strict=True)]
        taps = [(k, d * step) for k, d, step in zip(self.taps, p.dilation, steps, strict=True)]
        row = [*taps, (w.shape[1], channel)] if self.channels_last else [(w.shape[1], channel), *taps]
        groups = (p.groups, w.shape[1] * channel)
        self.shape, self.strides = zip(groups, (x.shape[0], batch), *positions, *row, strict=True)
        self.rows = (p.groups, y.numel // y.shape[1], -1)
        self.filters = (p.groups, w.shape[0] // p.groups, -1)

    def _windows(self, frame: Tensor) -> Tensor:
        """(groups, batch, *positions, *a filter's dimensions)"""
        return frame.as_strided(self.shape, self.strides, frame.storage_offset() + self.start)

    def _of_x(self, x: Tensor) -> Tensor:
        frame = x
        if self.is_framed:
            frame = layout.allocate(self.frame, x.device).zero_()
            frame.as_strided(*self.inside).copy_(x)
        return self._windows(frame).contiguous().view(self.rows)

    def _of_y(self, y: Tensor) -> Tensor:
        return y.movedim(1, -1).reshape(self.rows[1], self.rows[0], -1).transpose(0, 1)

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        rows, filters = self._of_x(x), _filters(w).view(self.filters)
        if self.kernel is not None:
            y = self.kernel(rows, filters)
            y = y if bias is None else y.add_(bias.view(len(rows), 1, -1))
        elif bias is None:
            y = rows @ filters.mT
        else:
            y = torch.baddbmm(bias.view(len(rows), 1, -1), rows, filters.mT)
        return y.transpose(0, 1).reshape(*self.shape[1 : 2 + len(self.taps)], -1).movedim(-1, 1)

    def weight_grad(self, x: Tensor, y: Tensor) -> Tensor:
        w, rows, grads = self.problem.xwy[1], self._of_x(x), self._of_y(y)
        # BLAS is slow on a result of few columns.
        filters = (rows.mT @ grads).mT.contiguous() if _has_short_windows(w) else grads.mT @ rows
        return filters.as_strided(w.shape, w.strides)

    def _layers(self) -> list[tuple[Any, ...]]:
        """Indices into the windows that part the taps, so that no element of x is twice in one part."""
        p = self.problem
        dims = zip(self.taps, p.xwy[2].shape[2:], p.stride, p.dilation, strict=True)
        counts = [k if n == 1 else geometry.ceil_div(s, d) for k, n, s, d in dims]
        cuts = ([slice(at, at + n) for at in range(0, k, n)] for k, n in zip(self.taps, counts, strict=True))
        return [(..., *part, *[slice(None)] * self.channels_last) for part in itertools.product(*cuts)]

    def plan_adjoint(self) -> Launch:
        (first, *others), multiply = self._layers(), self.kernel or torch.bmm
        fills = not others and math.prod(self.shape) == self.frame.numel

        def adjoint(y: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            terms = multiply(self._of_y(y), _filters(w).view(self.filters)).view(self.shape)
            frame = terms.new_empty_strided(*self.frame[:2])
            windows = self._windows(frame if fills else frame.zero_())
            windows[first].copy_(terms[first])
            for layer in others:
                windows[layer].add_(terms[layer])
            x = frame.as_strided(*self.inside) if self.is_framed else frame
            return activations.epilogue_(x, bias, None, None, 0)

        return adjoint


def _of_windows(p: Conv | WeightGrad, kernel: Multiply | None) -> Launch:
    product = _Product(p, kernel)
    if isinstance(p, WeightGrad):
        return product.weight_grad
    return product.plan_adjoint() if p.transposed else product.forward


def _matrix(spec: Spec, transposed: bool) -> tuple[Ints, Ints]:
    order = -1 if transposed else 1
    return spec.shape[:2][::order], spec.strides[:2][::order]


def _of_positions(p: Conv | WeightGrad) -> Launch:
    """With as few calls as can be, since they cost more than such a product."""
    if isinstance(p, WeightGrad):
        of_y, of_x, shape = _matrix(p.grad_output, True), _matrix(p.input, False), p.grad_weight.shape
        return lambda x, y: torch.mm(y.as_strided(*of_y), x.as_strided(*of_x)).resize_(shape)
    of_input, of_weight = _matrix(p.input, False), _matrix(p.weight, not p.transposed)

    def product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        a, b = input.as_strided(*of_input), weight.as_strided(*of_weight)
        return (torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)).resize_(p.output.shape)

    return product


def is_exact() -> bool:
    """A user who lets matrix products round to 16 bits has not asked that of convolutions."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _kernel(p: Conv | WeightGrad) -> Multiply | None:
    active, y = settings.current(), p.xwy[2]
    is_one_row = y.numel == y.shape[1] and p.dtypes in _BLAS  # which BLAS does at the speed of memory
    if not isinstance(p, Conv) or not _suits_kernel(p) or is_one_row or active.kernel == "aten":
        return None
    try:
        return products.plan(p)
    except KernelUnavailable:
        if active.strict:
            raise
        return None


def _plan(p: Conv | WeightGrad) -> Launch:
    kernel, convolution = _kernel(p), aten.family(aten.Policy()).plan(p)
    if kernel is None and p.dtypes not in _BLAS:
        return convolution
    product = _of_positions(p) if kernel is None and _is_single(p) else _of_windows(p, kernel)

    def launch(*operands: Any) -> Any:
        if kernel is None and not is_exact():
            return convolution(*operands)
        if isinstance(p, WeightGrad):
            return (product(*operands),)
        *factors, residual = operands
        return (activations.epilogue_(product(*factors), None, residual, p.activation, p.negative_slope),)

    return launch


FAMILY = Family(
    "linear", (FORWARD, ADJOINT, WEIGHT_GRAD), _plan, _declines, _defers, kind="aten", alias="steps"
)
