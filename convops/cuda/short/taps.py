# mypy: ignore-errors
"""The arithmetic of a short filter, which both layouts share.

A window is a tuple of tiles, one for each of some consecutive tokens. A thread holds the same
element of every tile, so moving along the filter only names other registers. The window of an absent
tensor is empty. Triton 3.6 flattens the tuples of a call, so within a kernel it confuses two calls of a
function that differ only in where one window ends and the next begins.

Each output token may have a mark, which says which of its taps count: a boolean for all of them, or
an integer with bit k set if tap k does not. A token whose last tap does not count is dead: it gives
0 and passes no gradient. A tap that does not count is skipped, since a product with zero passes a NaN on.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from convops.core.activations import DEFAULT_SLOPE
from convops.cuda.epilogue import activate, activate_backward
from convops.cuda.scalars import Scalars

DEAD = tl.constexpr(0xFF)  # the mark with which no tap counts
SLOPE = tl.constexpr(DEFAULT_SLOPE)  # the causal ops take no other

# How a tensor lies along the kernel's vectors, relative to the one whose vectors the kernel follows.
IN_PHASE, SHIFTED, REPEATED = (tl.constexpr(access) for access in ("in phase", "shifted", "repeated"))


@dataclass(frozen=True)
class Filter:
    """y[o] = activation(bias + Σ w[k] · x[o + k·dilation − offset]). Kernels are compiled for one."""

    taps: int
    dilation: int
    offset: int
    activation: str | None = None
    flipped: bool = False  # w[k] is the weight's tap taps − 1 − k
    post_gate: bool = False  # whether one multiplies y
    residual_last: bool = False  # whether a residual comes after all that, rather than before the activation

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1)

    @property
    def lead(self) -> int:
        """The halo of inputs, on each side, from which the gradients recompute the activation."""
        return self.span if self.activation or self.post_gate else 0

    @property
    def sums_bias(self) -> bool:
        """Whether the windows of the inputs reach every output, as the gradient of the bias needs."""
        return 0 <= self.offset <= self.span


class FilterStrides(NamedTuple):
    channel: int
    tap: int
    bias: int


class Lines(NamedTuple):
    """Something of each (batch, channels, length) tensor of the bulk."""

    input: Any
    second: Any  # the residual, or grad_output
    marks: Any  # as large as the output, with a channel stride of 0
    result: Any  # the output, or grad_input. The other gradients of tokens lie as it does.
    pre_gate: Any
    post_gate: Any


class GateGradients(NamedTuple):
    pre_gate: Any
    post_gate: Any
    residual: Any


class Line(NamedTuple):
    strides: Scalars  # of the batch, and of the other dimension that vectors do not lie along
    access: tl.constexpr


@triton.jit
def widened(value):
    """A token in fp32, or a mark as it is."""
    return value.to(tl.float32) if value.dtype.is_floating() else value


@triton.jit
def load_filter(weight, bias, strides, channel, mask, FILTER: tl.constexpr):
    """The taps and then the bias, as one tuple. What is absent is 0."""
    TAPS: tl.constexpr = FILTER.taps
    channel = channel.to(tl.int64)
    zero = tl.zeros(channel.shape, tl.float32)
    terms = ()
    for k in tl.static_range(TAPS):
        tap = tl.full((), TAPS - 1 - k if FILTER.flipped else k, tl.int64)
        offset = channel * strides.channel + tap * strides.tap
        terms += (zero if weight is None else tl.load(weight + offset, mask, 0.0).to(tl.float32),)
    terms += (zero if bias is None else tl.load(bias + channel * strides.bias, mask, 0.0).to(tl.float32),)
    return terms


@triton.jit
def gated(inputs, gates, input, pre_gate):
    """What the filter sees and a state holds: the products of two windows, rounded as the input is."""
    results = inputs
    if pre_gate is not None:
        DTYPE: tl.constexpr = input.dtype.element_ty
        # Where both came in 16 bits, their product in 16 bits is the same, and spares three conversions.
        FACTOR: tl.constexpr = DTYPE if pre_gate.dtype == input.dtype else tl.float32
        results = ()
        for i in tl.static_range(len(inputs)):
            results += ((inputs[i].to(FACTOR) * gates[i].to(FACTOR)).to(DTYPE).to(tl.float32),)
    return results


@triton.jit
def after_activation(y, post_gate, residual):
    """Each of the last two is a window of one token, or empty. Every kernel ends so, to round alike."""
    if len(post_gate) > 0 and len(residual) > 0:
        y = tl.fma(y, post_gate[0], residual[0])
    elif len(post_gate) > 0:
        y *= post_gate[0]
    elif len(residual) > 0:
        y += residual[0]
    return y


@triton.jit
def _counts(mark, TAP: tl.constexpr):
    if mark.dtype.is_int1():
        return mark
    else:
        return mark & (1 << TAP) == 0


@triton.jit
def all_count(marks):
    """Whether every tap of every output in a window of integer marks counts."""
    skipped = marks[0]
    for o in tl.static_range(1, len(marks)):
        skipped |= marks[o]
    return tl.max(skipped.to(tl.int32)) == 0


@triton.jit
def dead_unless(present, marks):
    results = ()
    for o in tl.static_range(len(marks)):
        results += (tl.where(present[o], marks[o], DEAD),)
    return results


@triton.jit
def unless_dead(values, marks, FILTER: tl.constexpr):
    """With 0 for the tokens that integer marks call dead. Those that booleans do are never stored."""
    results = ()
    for o in tl.static_range(len(values)):
        value = values[o]
        if not marks[o].dtype.is_int1():
            value = tl.where(_counts(marks[o], FILTER.taps - 1), value, 0.0)
        results += (value,)
    return results


@triton.jit
def _add_tap(total, a, b, marks, TAP: tl.constexpr):
    """For a tap before the last. `marks` holds the output's mark, or nothing."""
    if len(marks) == 0 or marks[0].dtype.is_int1():  # what lies outside a row is loaded as 0
        return total + a * b
    else:
        return tl.where(_counts(marks[0], TAP), total + a * b, total)  # one predicated multiply-add


@triton.jit
def _pre_activation(window, terms, marks, FILTER: tl.constexpr, ZERO_IF_DEAD: tl.constexpr = False):
    """Newest tap first, which counts for every token that is not dead."""
    LAST: tl.constexpr = FILTER.taps - 1
    z = terms[LAST + 1] + window[FILTER.span] * terms[LAST]
    if ZERO_IF_DEAD:
        z = tl.where(_counts(marks[0], LAST), z, 0.0)
    for k in tl.static_range(LAST - 1, -1, -1):
        z = _add_tap(z, window[k * FILTER.dilation], terms[k], marks, k)
    return z


@triton.jit
def outputs(inputs, post_gates, residuals, marks, terms, slope, FILTER: tl.constexpr):
    """The outputs of a window of inputs, which is longer by the span. The next three windows may be empty."""
    ACTIVATION: tl.constexpr = FILTER.activation
    KEEPS_ZERO: tl.constexpr = (ACTIVATION is None or ACTIVATION == "silu") and len(
        post_gates + residuals
    ) == 0
    # A select at the very end is moved past the rounding, where it takes the packed results apart again.
    EARLY: tl.constexpr = len(marks) > 0 and KEEPS_ZERO
    results = ()
    for o in tl.static_range(len(inputs) - FILTER.span):
        z = _pre_activation(inputs[o : o + FILTER.span + 1], terms, marks[o : o + 1], FILTER, EARLY)
        residual = residuals[o : o + 1]
        if len(residual) > 0 and not FILTER.residual_last:
            z, residual = z + residual[0], ()
        y = after_activation(activate(z, ACTIVATION, slope), post_gates[o : o + 1], residual)
        if len(marks) > 0 and not EARLY:
            y = tl.where(_counts(marks[o], FILTER.taps - 1), y, 0.0)
        results += (y,)
    return results


@triton.jit
def post_gate_gradients(grads, inputs, marks, terms, slope, FILTER: tl.constexpr):
    """Empty without that gate. The compiler shares the pre-activations with `through_activation`."""
    ACTIVATION: tl.constexpr = FILTER.activation
    results = ()
    if FILTER.post_gate:
        for o in tl.static_range(len(grads)):
            z = _pre_activation(inputs[o : o + FILTER.span + 1], terms, (marks[o],), FILTER)
            results += (grads[o] * activate(z, ACTIVATION, slope),)
    return unless_dead(results, marks, FILTER)


@triton.jit
def through_activation(grads, post_gates, inputs, marks, terms, slope, FILTER: tl.constexpr):
    """The gradients of some pre-activations, which are recomputed, from those of their outputs. 0 if dead."""
    ACTIVATION: tl.constexpr = FILTER.activation
    results = ()
    for o in tl.static_range(len(grads)):
        grad = grads[o] * post_gates[o] if FILTER.post_gate else grads[o]
        if ACTIVATION is not None:
            z = _pre_activation(inputs[o : o + FILTER.span + 1], terms, (marks[o],), FILTER)
            grad = activate_backward(grad, z, ACTIVATION, slope)
        if ACTIVATION is not None or not marks[o].dtype.is_int1():
            grad = tl.where(_counts(marks[o], FILTER.taps - 1), grad, 0.0)
        results += (grad,)
    return results


# Below, `grads` and `marks` cover the outputs whose windows hold one of the inputs in question: tap k of
# output i + span − k·dilation falls on input i. So the gradient of a filter needs no halo of inputs.


@triton.jit
def input_gradients(grads, marks, terms, FILTER: tl.constexpr):
    LAST: tl.constexpr = FILTER.taps - 1
    results = ()
    for i in tl.static_range(len(grads) - FILTER.span):
        total = grads[i] * terms[LAST]
        for k in tl.static_range(LAST - 1, -1, -1):
            mark = marks[i + FILTER.span - k * FILTER.dilation]
            total = _add_tap(total, grads[i + FILTER.span - k * FILTER.dilation], terms[k], (mark,), k)
        results += (total,)
    return results


@triton.jit
def through_pre_gate(grads, inputs, gates, marks, FILTER: tl.constexpr):
    """The gradients of some inputs and of their gates, if they have any, from those of the gated inputs."""
    if len(gates) == 0:
        return grads, ()
    else:
        of_inputs, of_gates = (), ()
        for i in tl.static_range(len(grads)):
            of_inputs += (grads[i] * gates[i],)
            of_gates += (grads[i] * inputs[i],)
        return unless_dead(of_inputs, marks, FILTER), unless_dead(of_gates, marks, FILTER)


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Triton 3.6 cannot put a field of a constant, such as a tile's size, in a tuple by itself."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def zero_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr, FILTER: tl.constexpr):
    return (zeros(ROWS, COLUMNS),) * (FILTER.taps + 1)


@triton.jit
def add_to_sums(sums, inputs, grads, marks, FILTER: tl.constexpr):
    """Add to the gradients of the taps and of the bias. The compiler drops those that are never stored."""
    results = ()
    for k in tl.static_range(len(sums) - 1):
        total = sums[k]
        for i in tl.static_range(len(inputs)):
            grad = grads[i + FILTER.span - k * FILTER.dilation]
            counts = _counts(marks[i + FILTER.span - k * FILTER.dilation], k)
            total = tl.where(counts, total + grad * inputs[i], total)
        results += (total,)
    total = sums[FILTER.taps]
    if FILTER.sums_bias:
        OWN: tl.constexpr = FILTER.span - FILTER.offset
        for o in tl.static_range(OWN, OWN + len(inputs)):
            total += grads[o]
    results += (total,)
    return results


@triton.jit
def gradients(inputs, grads, post_gates, marks, terms, slope, sums, FILTER: tl.constexpr):
    """The gradients of some gated inputs, which come with their leads, and of post gates; the new sums."""
    of_post_gates = post_gate_gradients(
        grads[: len(grads) - FILTER.span], inputs, marks, terms, slope, FILTER
    )
    grads = through_activation(grads, post_gates, inputs, marks, terms, slope, FILTER)
    sums = add_to_sums(sums, inputs[FILTER.lead : len(inputs) - FILTER.lead], grads, marks, FILTER)
    return input_gradients(grads, marks, terms, FILTER), of_post_gates, sums


@triton.jit
def store_sums(weight_parts, bias_parts, sums, row, mask, AXIS: tl.constexpr):
    """Sum each tile over AXIS, into `row` of the partial sums, which have one for each part and channel."""
    TAPS: tl.constexpr = len(sums) - 1
    if weight_parts is not None:
        for k in tl.static_range(TAPS):
            tl.store(weight_parts + row * TAPS + k, tl.sum(sums[k], AXIS, keep_dims=True), mask)
    if bias_parts is not None:
        tl.store(bias_parts + row, tl.sum(sums[TAPS], AXIS, keep_dims=True), mask)
