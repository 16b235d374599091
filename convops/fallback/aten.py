"""The three primitives through ATen (oneDNN, cuDNN, MPSGraph), the route that every device shares.

ATen pads both sides alike and infers sizes, so x is first put in a frame on which that gives our
offset and size. ATen also picks its algorithm from strides, those of size-1 dimensions included, and
some mixtures give wrong values or crash. So every tensor it gets has the exact dense strides of one
layout, which the device chooses for the whole call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops.core import activations, geometry, layout
from convops.core.family import ADJOINT, BACKWARD, FORWARD, WEIGHT_GRAD, Family, Launch, no_reason
from convops.core.problem import Backward, Conv, Ints, Relation, Spec, WeightGrad
from convops.fallback import onednn, parts

# In one sample: 2^31 bytes of fp32, which 16-bit calls may be widened to. Past it, vendors' offsets overflow.
MOST_ELEMENTS = 2**29
_CACHED_ELEMENTS = 2**20


class Frame(NamedTuple):
    """One dimension of x as ATen sees it."""

    padding: int  # ATen's own, on both sides
    before: int  # zeros that we add first; negative crops
    after: int
    slack: int  # elements after the last window, fewer than the stride


def frame(length: int, windows: int, span: int, stride: int, offset: int) -> Frame:
    needed = geometry.covered(windows, span, stride)
    after = needed - offset - length
    # Padding wider than the span only adds windows of zeros, and is where vendors' kernels fail.
    padding = max(0, min(offset, after + stride - 1, span, (needed + stride - 2) // 2))
    slack = min(max(padding - after, 0), stride - 1)
    slack = max(slack, 2 * padding + 1 - needed)  # the frame holds at least one element
    framed = Frame(padding, offset - padding, after + slack - padding, slack)
    # oneDNN can take twice as long with padding, so where x is copied anyway, the copy holds it all.
    if (framed.before or framed.after) and 0 < padding <= length:
        return Frame(0, offset, after, 0)
    return framed


def frames(problem: Relation) -> list[Frame]:
    x, w, y = problem.xwy
    dims = zip(
        x.shape[2:], y.shape[2:], w.shape[2:], problem.dilation, problem.stride, problem.offset, strict=True
    )
    first, *rest = (frame(length, n, geometry.span(k, d), s, offset) for length, n, k, d, s, offset in dims)
    if not isinstance(problem, Conv) and onednn.misreads_depth(problem, first.padding):
        first = Frame(0, first.before + first.padding, first.after + first.padding, first.slack)
    return [first, *rest]


def framed_size(problem: Relation) -> Ints:
    """The spatial size of x as ATen sees it."""
    return tuple(
        n + f.before + f.after for n, f in zip(problem.xwy[0].shape[2:], frames(problem), strict=True)
    )


def wants_channels_last(problem: Conv | WeightGrad) -> bool:
    """Whether the caller works channels-last, so that ATen doing the same would save copies."""
    x, _, y = problem.xwy
    return layout.is_channels_last(x) or layout.is_channels_last(y)


def _common_dtype(problem: Relation) -> torch.dtype:
    return torch.promote_types(problem.xwy[0].dtype, problem.xwy[1].dtype).to_real()


def safe_dtype(problem: Conv, channels_last: bool, weight_grad: bool) -> torch.dtype | None:
    """The dtype in which a compiler may call ATen itself, and perhaps channels-last; None if it may not.

    Sizes may be symbolic. Each comparison then adds a guard, so each is one that few sizes fail.
    """
    x, w, y = problem.xwy
    for taps, dilation, offset in zip(w.shape[2:], problem.dilation, problem.offset, strict=True):
        if isinstance(offset, int) and offset > geometry.span(taps, dilation):  # see `frame`
            return None
    dims = slice(1 if problem.device.type == "cpu" else 0, None)
    if not all(math.prod(spec.shape[dims]) < MOST_ELEMENTS for spec in (x, y)):
        return None
    if weight_grad and parts.is_long(problem):
        return None
    dtype = _common_dtype(problem)
    if problem.device.type != "cpu":
        return None if problem.depthwise else dtype  # cuDNN would be free to use TF32
    if weight_grad and onednn.misreads_depth(problem, problem.offset[0]):
        return None
    if channels_last and not onednn.is_safe_channels_last(problem, dtype, x.shape[-1], weight_grad):
        return None
    dtype = onednn.safe_dtype(
        problem, dtype, problem.offset, x.shape[2:], adjoint=True, weight_grad=weight_grad
    )
    return None if onednn.may_reach_nnpack(problem, dtype) else dtype


def dense(shape: Ints, dtype: torch.dtype, channels_last: bool) -> Spec:
    """With ATen's own channels-last strides, also where the layout rule would call them contiguous."""
    spec = layout.dense(shape, dtype)
    if not channels_last:
        return spec
    moved = layout.dense((shape[0], *shape[2:], shape[1]), dtype).strides
    return spec._replace(strides=(moved[0], moved[-1], *moved[1:-1]))


@dataclass(frozen=True)
class Policy:
    """How one device's vendor library must be called."""

    channels_last: Callable[[Any], bool] = wants_channels_last
    # Whether a tensor must start at the start of its storage.
    needs_zero_offset: bool = False


def _moved(source: Tensor, shift: Ints, target: Tensor) -> Tensor:
    """Fill `target` so that target[i + shift] = source[i], with zeros where there is no source."""
    inside = target
    for dim, by in enumerate(shift, start=2):
        size = target.shape[dim]
        start, end = (min(max(edge, 0), size) for edge in (by, by + source.shape[dim]))
        if start > 0:
            inside.narrow(dim, 0, start).zero_()
        if end < size:
            inside.narrow(dim, end, size - end).zero_()
        if start == end:
            return target
        inside, source = inside.narrow(dim, start, end - start), source.narrow(dim, start - by, end - start)
    inside.copy_(source)
    return target


class _Call:
    """A problem in real numbers, worked out for ATen. Channels-last 1d runs as 2d, which has it."""

    def __init__(self, problem: Conv | WeightGrad, policy: Policy) -> None:
        x, w, y = problem.xwy
        self.problem, self.policy = problem, policy
        self.channels_last = policy.channels_last(problem)
        self.dtype, self.device = _common_dtype(problem), problem.device
        if self.device.type == "cpu":  # also where the CPU stands in for another device
            size, has_weight_grad = framed_size(problem), not isinstance(problem, Conv)
            self.channels_last &= onednn.is_safe_channels_last(problem, self.dtype, size[-1], has_weight_grad)
            self.dtype = onednn.safe_dtype(
                problem,
                self.dtype,
                tuple(frame.padding for frame in frames(problem)),
                size,
                adjoint=not isinstance(problem, Conv) or problem.transposed,  # a joint backward has one
                weight_grad=has_weight_grad,
            )
        if not self.dtype.is_floating_point:  # only the CPU has these, and only in int64 for every op
            self.dtype, self.device, self.channels_last = torch.int64, torch.device("cpu"), False
        is_forward = isinstance(problem, Conv) and not problem.transposed
        self.avoids_nnpack = is_forward and onednn.may_reach_nnpack(problem, self.dtype)
        self.lifted = problem.rank == 1 and self.channels_last
        lift = (1,) if self.lifted else ()
        dims = [Frame(0, 0, 0, 0)] * self.lifted + frames(problem)
        self.padding, self.before, after, self.slack = zip(*dims, strict=True)
        self.stride, self.dilation = lift + problem.stride, lift + problem.dilation
        self.x, self.w, self.y = (self._dense((*s.shape[:2], *lift, *s.shape[2:])) for s in (x, w, y))
        sizes = (n + b + a for n, b, a in zip(self.x.shape[2:], self.before, after, strict=True))
        self.framed = self._dense((*x.shape[:2], *sizes))
        self.reframes = any(self.before) or any(after)
        self.crops = min(self.before + after) < 0

    def _dense(self, shape: Ints) -> Spec:
        return dense(shape, self.dtype, self.channels_last)

    def _by_few_samples(self, x: Tensor, *rest: Any) -> Tensor:
        """NNPACK's switch is the whole process's, so it is kept out by the size of the batch instead."""
        y, windows = layout.allocate(self.y, self.device), math.prod(self.w.shape[1:] + self.y.shape[2:])
        # ATen gathers the windows of all its samples at once, and gives each thread whole samples.
        count = min(max(_CACHED_ELEMENTS // windows, torch.get_num_threads()), onednn.NNPACK_BATCH - 1)
        for samples, outputs in zip(x.split(count), y.split(count), strict=True):
            outputs.copy_(torch.convolution(samples, *rest))
        return y

    def takes_as_given(self) -> bool:
        """Whether one call of ATen on the operands as they are does it all, which is the common case."""
        p = self.problem
        if self.reframes or self.avoids_nnpack or self.policy.needs_zero_offset or self.device != p.device:
            return False
        if isinstance(p, WeightGrad):
            return p.operands == (self.x, self.y)
        bias = p.bias and layout.dense(p.bias.shape, self.dtype)
        return p.activation is None and p.operands == (self.y if p.transposed else self.x, self.w, bias, None)

    def exactly(self, tensor: Tensor, spec: Spec) -> Tensor:
        if self.lifted:
            tensor = tensor.unsqueeze(2)
        if (
            tensor.dtype == spec.dtype
            and tensor.device == self.device
            and layout.same_addresses(spec.shape, tensor.stride(), spec.strides)
            and not (self.policy.needs_zero_offset and tensor.storage_offset())
        ):
            return tensor if tensor.stride() == spec.strides else tensor.as_strided(spec.shape, spec.strides)
        return layout.allocate(spec, self.device).copy_(tensor)

    def in_frame(self, x: Tensor) -> Tensor:
        if not self.reframes:
            return self.exactly(x, self.x)
        return _moved(
            x.unsqueeze(2) if self.lifted else x, self.before, layout.allocate(self.framed, self.device)
        )

    def out_of_frame(self, framed: Tensor) -> Tensor:
        if not self.reframes:
            return framed
        return _moved(framed, tuple(-by for by in self.before), layout.allocate(self.x, self.device))

    def _bias(self, bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        awkward = bias.stride() != (1,) or (self.policy.needs_zero_offset and bias.storage_offset() != 0)
        return bias.to(self.device, self.dtype, copy=bool(awkward), memory_format=torch.contiguous_format)

    def result(self, tensor: Tensor) -> Tensor:
        return (tensor.squeeze(2) if self.lifted else tensor).to(self.problem.device)

    def arguments(self, transposed: bool) -> tuple[Any, ...]:
        output_padding = self.slack if transposed else (0,) * len(self.slack)
        return self.stride, self.padding, self.dilation, transposed, output_padding, self.problem.groups

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        x, w = self.in_frame(x), self.exactly(w, self.w)
        convolution = self._by_few_samples if self.avoids_nnpack else torch.convolution
        return self.result(convolution(x, w, self._bias(bias), *self.arguments(False)))

    def adjoint(self, y: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        y, w = self.exactly(y, self.y), self.exactly(w, self.w)
        if not self.reframes:
            return self.result(torch.convolution(y, w, self._bias(bias), *self.arguments(True)))
        early, late = (None, bias) if self.crops else (bias, None)  # what the frame lacks gets the bias too
        framed = torch.convolution(y, w, self._bias(early), *self.arguments(True))
        return activations.epilogue_(self.result(self.out_of_frame(framed)), late, None, None, 0)

    def weight_grad(self, x: Tensor, y: Tensor) -> Tensor:
        return self.result(self.correlate(self.in_frame(x), self.exactly(y, self.y)))

    def correlate(self, x: Tensor, y: Tensor) -> Tensor:
        w, mask = layout.allocate(self.w, self.device), (False, True, False)
        return torch.ops.aten.convolution_backward.default(y, x, w, None, *self.arguments(False), mask)[1]


def runs_channels_last(problem: Conv | WeightGrad, policy: Policy) -> bool:
    return _Call(problem, policy).channels_last


def _complex(product: Callable[..., Tensor], a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    real = product(a.real, b.real) - product(a.imag, b.imag)
    imaginary = product(a.real, b.imag) + product(a.imag, b.real)
    return activations.epilogue_(torch.complex(real, imaginary), bias, None, None, 0)


def _stock(launch: Any) -> Launch:
    """Marks a launch that is the very call which stock makes, so a converted layer may make it itself."""
    launch.is_stock = True
    return launch  # type: ignore[no-any-return]


def _plan(problem: Conv | WeightGrad, policy: Policy) -> Launch:
    call = _Call(problem, policy)
    if call.takes_as_given():  # after a large kernel, each line of Python runs from a cold cache
        if isinstance(problem, WeightGrad):
            return lambda input, grad_output: (call.correlate(input, grad_output),)
        arguments = call.arguments(problem.transposed)
        return _stock(lambda input, weight, bias, _: (torch.convolution(input, weight, bias, *arguments),))
    product: Callable[..., Tensor] = call.weight_grad
    if isinstance(problem, Conv):
        product = call.adjoint if problem.transposed else call.forward
    if problem.input.dtype.is_complex:
        product = functools.partial(_complex, product)
    if isinstance(problem, WeightGrad):
        return lambda input, grad_output: (product(input, grad_output),)

    def launch(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> tuple[Tensor]:
        z = product(input, weight, bias)
        return (activations.epilogue_(z, None, residual, problem.activation, problem.negative_slope),)

    return launch


def family(policy: Policy, declines: Callable[[Any], str | None] = no_reason) -> Family:
    plan = functools.partial(_plan, policy=policy)
    return Family("aten", (FORWARD, ADJOINT, WEIGHT_GRAD), plan, declines=declines, kind="aten")


def joint_backward(policy: Policy, others: Sequence[Family]) -> Family:
    """All gradients from one call of ATen, where a device with these families would make two."""

    def declines(p: Backward) -> str | None:
        if p.activation or not (p.grad_input and p.grad_weight):
            return "one call saves nothing with an activation, or for one gradient"
        if parts.is_long(p):
            return "the weight's gradient has so many terms that it is summed in parts"
        gradients = p.apart()
        for op, part in zip((ADJOINT, WEIGHT_GRAD), gradients, strict=True):
            willing = (f for f in others if op in f.ops and not f.declines(part) and not f.defers(part))
            if (first := next(willing, None)) is None or first.name != "aten":
                return f"{op} has a better kernel of its own"
        alike = len({_Call(part, policy).channels_last for part in gradients}) == 1
        return None if alike else "its two gradients run in different layouts"

    def plan(p: Backward) -> Launch:
        call, mask = _Call(p.apart()[1], policy), (True, True, p.grad_bias is not None)
        # ATen sums the bias's gradient in the dtype of its operands.
        with_bias = (
            p.grad_bias is not None and torch.promote_types(p.grad_bias.dtype, call.dtype) == call.dtype
        )
        rest = (p.grad_bias and p.grad_bias.shape, *call.arguments(False), (True, True, with_bias))
        backward = torch.ops.aten.convolution_backward.default
        if with_bias == mask[2] and call.takes_as_given() and p.weight == call.w:
            return _stock(lambda grad, input, weight, _: backward(grad, input, weight, *rest))

        def launch(grad: Tensor, input: Tensor, weight: Tensor, bias: Any) -> tuple[Any, ...]:
            operands = call.exactly(grad, call.y), call.in_frame(input), call.exactly(weight, call.w)
            x, w, b = backward(*operands, *rest)
            if mask[2] and not with_bias:
                b = grad.sum([0, *range(2, grad.dim())], dtype=torch.promote_types(bias.dtype, torch.float32))
            return call.result(call.out_of_frame(x)), call.result(w), b

        return launch

    return Family("aten", (BACKWARD,), plan, declines, kind="aten")
