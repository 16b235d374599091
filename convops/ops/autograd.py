"""Derivatives of every order, in both modes.

With ⟨y, forward(x, w)⟩ = ⟨x, adjoint(y, w)⟩ = ⟨w, weight_grad(x, y)⟩ one trilinear form, each primitive
is a partial derivative of that form, and its own gradients are the other two.

These run at the Autograd dispatch key. torch.library.register_autograd would not do: under it
torch.func.grad raises and torch.func.jvp returns zeros.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convops.core import activations, family, geometry, layout, settings, torch_private
from convops.core.family import Run
from convops.core.problem import Causal, Fft, Ints
from convops.core.schemas import PRIMITIVES, joined
from convops.core.settings import Settings
from convops.core.torch_private import Function
from convops.dispatch import plans
from convops.meta.contents import check_storage
from convops.ops import shortcut
from convops.ops.formulas.conv import bias_gradient
from convops.ops.formulas.standin import decomposed
from convops.ops.shortcut import Values

# Takes a function that runs the op below autograd, a call's tensors and its other arguments. Gives a
# function that runs the op on tensors like those, and records it if need be.
Rule = Callable[[Run, Values, Values], Run]


class _Form(NamedTuple):
    """What a primitive must be told to produce a tensor like this one."""

    size: Ints
    channels_last: bool
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Form:
        return cls(tuple(tensor.shape[2:]), layout.is_channels_last(tensor), tensor.dtype)


def _convolve(transposed: bool, input: Tensor, weight: Tensor, form: _Form, shared: Values) -> Tensor:
    op = family.ADJOINT if transposed else family.FORWARD
    return shortcut.call(op, (input, weight, None, None), (form.size, *shared, form.channels_last, None, 0.0))


def _correlate(x: Tensor, y: Tensor, form: _Form, shared: Values) -> Tensor:
    return shortcut.call(family.WEIGHT_GRAD, (x, y), (form.size, *shared, form.channels_last, form.dtype))


def _conjugate(saved: Tensor) -> Tensor:
    check_storage("backward", **{"a saved tensor": saved})  # torch copies a conjugate before our op sees it
    return saved.conj()


_UNCHANGED = contextlib.nullcontext()


def _as_in_forward(active: Settings) -> contextlib.AbstractContextManager[None]:
    """`use_kernel` and emulation hold for the backward of calls made inside them, unless it is compiled."""
    if active is settings.DEFAULT or torch.compiler.is_dynamo_compiling():
        return _UNCHANGED
    return settings.changed(**{name: value for name, value in active._asdict().items() if value})


def _tangent(ctx: Any, product: Callable[[Tensor, Tensor], Tensor], da: Tensor, db: Tensor) -> Tensor:
    """The product rule. Forward mode stays on for the outer levels of a nested jvp."""
    a, b = (forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors)
    return product(da, b) + product(a, db)


def _is_depthwise(weight: Tensor, groups: int) -> bool:
    return weight.dim() > 2 and bool(weight.shape[1] == 1 and weight.shape[0] == groups)


class _Recorded(Function):
    """Its inputs are a function of the tensors, the facts that the derivatives need, and the tensors."""

    @staticmethod
    def forward(run: Run, facts: Any, *tensors: Any) -> Any:
        return run(*tensors)


class _Convolved(NamedTuple):
    """The facts of a convolution."""

    transposed: bool
    shared: Values  # stride, offset, dilation and groups
    activation: str | None
    slope: float
    from_output: bool  # whether the activation's derivative is taken from the output
    fused: bool  # whether `conv_backward` gives the gradients, and recomputes for any other activation
    input: _Form
    weight: _Form
    output: _Form
    bias_dtype: Any
    residual_dtype: Any
    settings: Settings


class Convolution(_Recorded):
    """`conv_forward` and `conv_adjoint`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Tensor) -> None:
        _, facts, input, weight, bias, _ = inputs
        ctx.facts, (wants_input, wants_weight) = facts, ctx.needs_input_grad[2:4]
        ctx.save_for_backward(
            input if wants_weight or facts.fused else None,
            weight if wants_input or facts.fused else None,
            bias if facts.activation and not facts.from_output else None,
            output if facts.from_output else None,
        )
        ctx.save_for_forward(input, weight)  # released as soon as the call returns

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Values:
        input, weight, bias, output = ctx.saved_tensors
        facts, wanted = ctx.facts, ctx.needs_input_grad[2:]
        shared, activation = facts.shared, facts.activation
        if facts.from_output or wanted[3] or not facts.fused:  # ATen reads them before any primitive does
            check_storage("backward", grad_output=grad, output=output)
        if facts.from_output:
            grad, activation = activations.ACTIVATIONS[activation].backward(grad, output, facts.slope), None
        grads: list[Any] = [None] * 4
        with _as_in_forward(facts.settings):
            if facts.fused:
                if bias is None and wanted[2]:  # only its shape and dtype are read
                    bias = grad.new_empty(grad.shape[1], dtype=facts.bias_dtype)
                scalars = (*shared, activation, facts.slope, wanted[:3])
                made = shortcut.call(family.BACKWARD, (grad, input, weight, bias), scalars)
                grads[:3] = [result if wants else None for result, wants in zip(made, wanted, strict=False)]
            else:
                is_complex = facts.input.dtype.is_complex
                if wanted[0]:
                    weight = _conjugate(weight) if is_complex else weight
                    grads[0] = _convolve(not facts.transposed, grad, weight, facts.input, shared)
                if wanted[1]:
                    input = _conjugate(input) if is_complex else input
                    x, y = (grad, input) if facts.transposed else (input, grad)
                    grads[1] = _correlate(x, y, facts.weight, shared)
                if wanted[2]:
                    grads[2] = bias_gradient(grad, facts.bias_dtype)
        if wanted[3]:
            grads[3] = grad.to(facts.residual_dtype)
        return None, None, *grads

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        facts, (dx, dw, dbias, dresidual) = ctx.facts, tangents[2:]
        with torch_private.forward_mode_set(True):
            tangent = _tangent(
                ctx, lambda x, w: _convolve(facts.transposed, x, w, facts.output, facts.shared), dx, dw
            )
            if dbias is not None:
                tangent = tangent + dbias.view(-1, *[1] * (tangent.dim() - 2))
            if dresidual is not None:
                tangent = tangent + dresidual
            return tangent.to(facts.output.dtype)


class WeightGradient(_Recorded):
    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Tensor) -> None:
        _, ctx.shared, x, y = inputs
        ctx.settings = settings.current()
        ctx.x, ctx.y, ctx.w = _Form.of(x), _Form.of(y), _Form.of(output)
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, y if ctx.needs_input_grad[2] else None)
        ctx.save_for_forward(x, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Values:
        x, y = ctx.saved_tensors
        with _as_in_forward(ctx.settings):
            grad_x = None if y is None else _convolve(True, _conjugate(y), grad, ctx.x, ctx.shared)
            grad_y = None if x is None else _convolve(False, _conjugate(x), grad, ctx.y, ctx.shared)
        return None, None, grad_x, grad_y

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        with torch_private.forward_mode_set(True):
            return _tangent(ctx, lambda x, y: _correlate(x, y, ctx.w, ctx.shared), *tangents[2:])


class CausalConvolution(_Recorded):
    @staticmethod
    def setup_context(ctx: Any, inputs: Values, outputs: tuple[Tensor, Tensor]) -> None:
        _, (ctx.dilation, ctx.activation, ctx.has_final_state), *tensors, residual = inputs
        ctx.settings, ctx.residual_dtype = settings.current(), None if residual is None else residual.dtype
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        if not ctx.has_final_state:
            ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_final_state: Tensor | None) -> Values:
        tensors = ctx.saved_tensors
        grad = torch.zeros_like(tensors[0]) if grad is None else grad
        operands = (grad, grad_final_state if ctx.has_final_state else None, *tensors)
        (*_, cu_seqlens, seq_idx, pre_gate, post_gate), (*wanted, of_residual) = tensors, ctx.needs_input_grad
        # The residual's gradient is grad_output itself, but at dead tokens.
        is_masked = of_residual and (cu_seqlens is not None or seq_idx is not None)
        with _as_in_forward(ctx.settings):
            if pre_gate is None and post_gate is None and not is_masked:
                made = shortcut.call(family.CAUSAL_BACKWARD, operands, (ctx.dilation, ctx.activation))
            else:
                scalars = (ctx.dilation, ctx.activation, is_masked)
                made = shortcut.call(family.CAUSAL_GATED_BACKWARD, operands, scalars)
        grads = zip_longest((None, None, *made[:4], None, None, *made[4:6]), wanted)
        grad_residual = (made[6] if is_masked else grad).to(ctx.residual_dtype) if of_residual else None
        return *[result if wants else None for result, wants in grads], grad_residual


class LongConvolution(_Recorded):
    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Tensor) -> None:
        _, (ctx.circular,), *tensors = inputs
        ctx.settings = settings.current()
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Values:
        wanted = ctx.needs_input_grad[2:]
        with _as_in_forward(ctx.settings):
            made = shortcut.call(family.FFT_BACKWARD, (grad, *ctx.saved_tensors), (ctx.circular, wanted))
        return None, None, *[result if wants else None for result, wants in zip(made, wanted, strict=True)]


class Activation(_Recorded):
    """Keeps the pre-activation. ATen's tanh and sigmoid keep their output, which may round to 1."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Tensor) -> None:
        _, (ctx.name, ctx.slope), z = inputs
        ctx.save_for_backward(z)
        ctx.save_for_forward(z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Values:
        (z,) = ctx.saved_tensors
        check_storage("backward", grad_output=grad, **{"the pre-activation": z})
        return None, None, activations.ACTIVATIONS[ctx.name].backward(grad, z, ctx.slope)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        with torch_private.forward_mode_set(True):
            z = forward_ad.unpack_dual(ctx.saved_tensors[0], level=0).primal
            return activations.ACTIVATIONS[ctx.name].backward(tangents[2], z, ctx.slope)


NO_DERIVATIVE = (
    "causal_conv1d_update: it overwrites its state, and so has no derivative; "
    "train with causal_conv1d(initial_state=..., return_final_state=True)"
)


class CausalUpdate(_Recorded):
    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Tensor) -> None:
        ctx.wanted = [
            (t.shape, t.dtype) if wants else None
            for t, wants in zip(inputs, ctx.needs_input_grad, strict=True)
        ]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Values:
        # An op raises when it runs. Raising here would also stop torch.compile, which traces every backward.
        return tuple(form and torch.ops.convops_private.no_derivative(grad, *form) for form in ctx.wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise RuntimeError(NO_DERIVATIVE)


class OverwrittenState(CausalUpdate):
    """Cuts a state off from the graph that made it, which no longer tells how its values came about."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Tensor) -> None:
        CausalUpdate.setup_context(ctx, inputs, output)
        ctx.mark_dirty(output)


def _records(tensors: Values) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _is_differentiated(tensors: Values) -> bool:
    return _records(tensors) or torch_private.may_have_tangents(tensors)


def _recording(function: Any, below: Run, facts: Any) -> Run:
    return functools.partial(torch_private.apply_function, function, below, facts)


def _with_copies(op: str, tensors: Values, scalars: Values, copyable: Sequence[bool]) -> Run | None:
    """Autograd saves no inference tensor. If the call has `copyable` ones, the op on copies of them."""
    copied = [may and t is not None and t.is_inference() for t, may in zip(tensors, copyable, strict=True)]

    def run(*tensors: Any) -> Any:
        check_storage(op, **dict(zip(PRIMITIVES[op].OPERANDS, tensors, strict=True)))
        # `clone` would not be recorded, as no ordinary tensor takes part in it.
        copies = (t * t.new_ones(()) if copy else t for t, copy in zip(tensors, copied, strict=True))
        return shortcut.call(op, tuple(copies), scalars)

    return run if any(copied) else None


def _pads_unevenly(input: Tensor, weight: Tensor, size: Ints, *steps: Ints) -> bool:
    dims = zip(input.shape[2:], weight.shape[2:], size, *steps, strict=False)
    return any(geometry.forward_size(n, geometry.span(k, d), s, o, o) != m for n, k, m, s, o, d in dims)


def _activated_apart(op: str, scalars: Values, name: Any, *tensors: Any) -> Tensor:
    slope, apply = scalars[-1], activations.ACTIVATIONS[name].apply
    z = shortcut.call(op, tensors, (*scalars[:-2], None, slope))
    output = torch_private.apply_function(Activation, lambda z: apply(z, slope), (name, slope), z)
    if layout.has_strides(output, z.stride()):
        return output
    return layout.arranged(output, layout.is_channels_last(z))


def _convolution(op: str, below: Run, tensors: Values, scalars: Values) -> Run:
    tangents = torch_private.may_have_tangents(tensors)
    if not (tangents or _records(tensors)) or tensors[0] is None or tensors[1] is None:
        return below
    (input, weight, bias, residual), transposed = tensors, op == family.ADJOINT
    size, *shared, channels_last, activation, slope = scalars
    name = activations.canonical(activation)
    from_output = activations.output_suffices(name, slope)
    may_fuse = not transposed and weight.dtype.is_floating_point
    # Recomputing is cheaper than a saved tensor only for a depthwise filter, in the fused backward.
    recomputed = may_fuse and name is not None and residual is None and _is_depthwise(weight, shared[-1])
    if recomputed and from_output:  # the output saves the recomputing, but takes a pass of its own
        output = layout.dense((*input.shape[:2], *size), input.dtype, channels_last)
        wanted = (input.requires_grad, True, bias is not None and bias.requires_grad)
        fused = (*shared, name, slope, wanted)
        recomputed = weight.requires_grad and plans.recomputes_for_free(output, tensors[:3], fused)
        from_output = not recomputed
    is_activated = name in activations.ACTIVATIONS and input.dtype.is_floating_point
    if is_activated and (tangents or not (from_output or recomputed)):
        return functools.partial(_activated_apart, op, scalars, name)
    # Stock saves no bias, and a padded copy of an input that it must pad unevenly.
    is_padded = input.is_inference() and not transposed and _pads_unevenly(input, weight, size, *shared[:3])
    if with_copies := _with_copies(op, tensors, scalars, (is_padded, False, recomputed, False)):
        return with_copies
    facts = _Convolved(
        transposed=transposed,
        shared=tuple(shared),
        activation=name,
        slope=slope,
        from_output=from_output,
        fused=recomputed or (may_fuse and input.requires_grad and weight.requires_grad),
        input=_Form.of(input),
        weight=_Form.of(weight),
        output=_Form(size, channels_last, input.dtype),
        bias_dtype=None if bias is None else bias.dtype,
        residual_dtype=None if residual is None else residual.dtype,
        settings=settings.current(),
    )
    return _recording(Convolution, below, facts)


def _weight_grad(below: Run, tensors: Values, scalars: Values) -> Run:
    return _recording(WeightGradient, below, scalars[1:-2]) if _is_differentiated(tensors) else below


def _formula(op: str, scalars: Values) -> Run:
    return lambda *tensors: decomposed(op, *joined(op, tensors, scalars))


def _fused(
    op: str, function: Any, copyable: Sequence[bool], below: Run, tensors: Values, scalars: Values
) -> Run:
    if torch_private.may_have_tangents(tensors):
        return _formula(op, scalars)
    if not _records(tensors):
        return below
    return _with_copies(op, tensors, scalars, copyable) or _recording(function, below, scalars)


def _fused_backward(op: str, below: Run, tensors: Values, scalars: Values) -> Run:
    """One pass gives first derivatives only; the formula has the rest."""
    return _formula(op, scalars) if _is_differentiated(tensors) else below


def _update(below: Run, tensors: Values, scalars: Values) -> Run:
    def recorded(input: Tensor, state: Tensor, *others: Any) -> Tensor:
        if _records((state,)):
            torch_private.apply_function(OverwrittenState, lambda state: state, None, state)
        return torch_private.apply_function(CausalUpdate, below, None, input, state, *others)

    return recorded if _is_differentiated(tensors) else below


RULES: dict[str, Rule] = {
    family.FORWARD: functools.partial(_convolution, family.FORWARD),
    family.ADJOINT: functools.partial(_convolution, family.ADJOINT),
    family.WEIGHT_GRAD: _weight_grad,
    family.BACKWARD: functools.partial(_fused_backward, family.BACKWARD),
    family.CAUSAL: functools.partial(
        _fused,
        family.CAUSAL,
        CausalConvolution,
        [name not in ("weight", "residual") for name in Causal.OPERANDS],
    ),
    **{op: functools.partial(_fused_backward, op) for op in (*family.CAUSAL_BACKWARDS, family.FFT_BACKWARD)},
    family.CAUSAL_UPDATE: _update,
    family.FFT: functools.partial(_fused, family.FFT, LongConvolution, [True] * len(Fft.OPERANDS)),
}
