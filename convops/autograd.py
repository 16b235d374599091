"""Derivatives of every order, in both modes.

With ⟨y, forward(x, w)⟩ = ⟨x, adjoint(y, w)⟩ = ⟨w, weight_grad(x, y)⟩ one trilinear form, each primitive
is a partial derivative of that form, and its own gradients are the other two.

These run at the Autograd dispatch key. torch.library.register_autograd would not do: under it
torch.func.grad raises and torch.func.jvp returns zeros.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convops import activations, family, layout, settings, torch_private
from convops.formulas.conv import bias_gradient
from convops.formulas.standin import decomposed
from convops.problem import Ints
from convops.torch_private import Function, Keys, Op

ops = torch.ops.convops
Run = Callable[..., Any]


class _Form(NamedTuple):
    """What a primitive must be told to produce a tensor like this one."""

    size: Ints
    channels_last: bool
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Form:
        return cls(tuple(tensor.shape[2:]), layout.is_channels_last(tensor), tensor.dtype)


def _convolve(
    transposed: bool, input: Tensor, weight: Tensor, form: _Form, shared: tuple[Any, ...]
) -> Tensor:
    op = ops.conv_adjoint.default if transposed else ops.conv_forward.default
    return op(input, weight, None, None, form.size, *shared, form.channels_last, None, 0.0)


def _correlate(x: Tensor, y: Tensor, form: _Form, shared: tuple[Any, ...]) -> Tensor:
    return ops.conv_weight_grad.default(x, y, form.size, *shared, form.channels_last, form.dtype)


def _as_in_forward(ctx: Any) -> contextlib.AbstractContextManager[None]:
    """`use_kernel` and emulation hold for the backward of calls made inside them."""
    if ctx.settings is settings.DEFAULT:
        return contextlib.nullcontext()
    return settings.changed(**{name: value for name, value in ctx.settings._asdict().items() if value})


def _tangent(ctx: Any, product: Callable[[Tensor, Tensor], Tensor], da: Tensor, db: Tensor) -> Tensor:
    """The product rule. Forward mode stays on for the outer levels of a nested jvp."""
    a, b = (forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors)
    return product(da, b) + product(a, db)


def _is_depthwise(weight: Tensor, groups: int) -> bool:
    return bool(weight.shape[1] == 1 and weight.shape[0] == groups) and weight.dtype.is_floating_point


class _Recorded(Function):
    @staticmethod
    def forward(run: Run, *args: Any) -> Any:
        return run(*args)


class Convolution(_Recorded):
    """`conv_forward` and `conv_adjoint`. An activation here needs the output alone, or can be recomputed."""

    transposed = False

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, input, weight, bias, residual, _, *shared, _, activation, ctx.slope = inputs
        ctx.shared, ctx.settings = tuple(shared), settings.current()
        ctx.activation = activations.canonical(activation)
        ctx.input, ctx.weight, ctx.output = _Form.of(input), _Form.of(weight), _Form.of(output)
        ctx.dtypes = [None if t is None else t.dtype for t in (bias, residual)]
        wants_input, wants_weight = ctx.needs_input_grad[1:3]
        from_output = activations.output_suffices(ctx.activation, ctx.slope)
        ctx.fused = (ctx.activation is not None and not from_output) or (
            wants_input and wants_weight and not cls.transposed and _is_depthwise(weight, shared[-1])
        )
        ctx.save_for_backward(
            input if wants_weight or ctx.fused else None,
            weight if wants_input or ctx.fused else None,
            bias if ctx.fused else None,
            output if from_output else None,
        )
        ctx.save_for_forward(input, weight)  # released as soon as the call returns

    @classmethod
    def backward(cls, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        input, weight, bias, output = ctx.saved_tensors
        wanted, activation = ctx.needs_input_grad[1:5], ctx.activation
        if output is not None:
            grad, activation = activations.ACTIVATIONS[activation].backward(grad, output, ctx.slope), None
        grads: list[Any] = [None] * 13
        with _as_in_forward(ctx):
            if ctx.fused:
                epilogue = (activation, ctx.slope, wanted[:3])
                made = ops.conv_backward.default(grad, input, weight, bias, *ctx.shared, *epilogue)
                grads[1:4] = [result if wants else None for result, wants in zip(made, wanted, strict=False)]
            else:
                if wanted[0]:
                    grads[1] = _convolve(not cls.transposed, grad, weight.conj(), ctx.input, ctx.shared)
                if wanted[1]:
                    x, y = (grad, input.conj()) if cls.transposed else (input.conj(), grad)
                    grads[2] = _correlate(x, y, ctx.weight, ctx.shared)
                if wanted[2]:
                    grads[3] = bias_gradient(grad, ctx.dtypes[0])
        if wanted[3]:
            grads[4] = grad.to(ctx.dtypes[1])
        return tuple(grads)

    @classmethod
    def jvp(
        cls, ctx: Any, _: None, dx: Tensor, dw: Tensor, dbias: Any, dresidual: Any, *unused: None
    ) -> Tensor:
        with torch_private.forward_mode_set(True):
            tangent = _tangent(
                ctx, lambda x, w: _convolve(cls.transposed, x, w, ctx.output, ctx.shared), dx, dw
            )
            if dbias is not None:
                tangent = tangent + dbias.view(-1, *[1] * (tangent.dim() - 2))
            if dresidual is not None:
                tangent = tangent + dresidual
            return tangent.to(ctx.output.dtype)


class TransposedConvolution(Convolution):
    transposed = True


class WeightGradient(_Recorded):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, x, y, _, *shared, _, _ = inputs
        ctx.shared, ctx.settings = tuple(shared), settings.current()
        ctx.x, ctx.y, ctx.w = _Form.of(x), _Form.of(y), _Form.of(output)
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, y if ctx.needs_input_grad[1] else None)
        ctx.save_for_forward(x, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, y = ctx.saved_tensors
        with _as_in_forward(ctx):
            grad_x = None if y is None else _convolve(True, y.conj(), grad, ctx.x, ctx.shared)
            grad_y = None if x is None else _convolve(False, x.conj(), grad, ctx.y, ctx.shared)
        return None, grad_x, grad_y, *[None] * 7

    @staticmethod
    def jvp(ctx: Any, _: None, dx: Tensor, dy: Tensor, *unused: None) -> Tensor:
        with torch_private.forward_mode_set(True):
            return _tangent(ctx, lambda x, y: _correlate(x, y, ctx.w, ctx.shared), dx, dy)


class CausalConvolution(_Recorded):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
        _, *tensors, ctx.dilation, ctx.activation, ctx.has_final_state = inputs
        ctx.settings = settings.current()
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        if not ctx.has_final_state:
            ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_final_state: Tensor | None) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        grad = torch.zeros_like(tensors[0]) if grad is None else grad
        grad_final_state = grad_final_state if ctx.has_final_state else None
        with _as_in_forward(ctx):
            made = ops.causal_backward.default(grad, grad_final_state, *tensors, ctx.dilation, ctx.activation)
        wanted = ctx.needs_input_grad[1:5]
        return (
            None,
            *(result if wants else None for result, wants in zip(made, wanted, strict=True)),
            *[None] * 5,
        )


class Activation(_Recorded):
    """Keeps the pre-activation. ATen's tanh and sigmoid keep their output, which may round to 1."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, z, ctx.slope, ctx.name = inputs
        ctx.save_for_backward(z)
        ctx.save_for_forward(z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (z,) = ctx.saved_tensors
        return None, activations.ACTIVATIONS[ctx.name].backward(grad, z, ctx.slope), None, None

    @staticmethod
    def jvp(ctx: Any, _: None, dz: Tensor, *unused: None) -> Tensor:
        with torch_private.forward_mode_set(True):
            z = forward_ad.unpack_dual(ctx.saved_tensors[0], level=0).primal
            return activations.ACTIVATIONS[ctx.name].backward(dz, z, ctx.slope)


NO_DERIVATIVE = (
    "causal_conv1d_update: it overwrites its state, and so has no derivative; "
    "train with causal_conv1d(initial_state=..., return_final_state=True)"
)


class CausalUpdate(_Recorded):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.wanted = [
            (t.shape, t.dtype) if wants else None
            for t, wants in zip(inputs, ctx.needs_input_grad, strict=True)
        ]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        # An op raises when it runs. Raising here would also stop torch.compile, which traces every backward.
        return tuple(form and torch.ops.convops_private.no_derivative(grad, *form) for form in ctx.wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise RuntimeError(NO_DERIVATIVE)


class OverwrittenState(CausalUpdate):
    """Cuts a state off from the graph that made it, which no longer tells how its values came about."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        CausalUpdate.setup_context(ctx, inputs, output)
        ctx.mark_dirty(output)


def _records(tensors: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _activated_apart(op: Op, args: tuple[Any, ...], name: str) -> Tensor:
    z = op(*args[:-2], None, args[-1])
    apply = activations.ACTIVATIONS[name].apply
    output = torch_private.apply_function(Activation, lambda z, slope, _: apply(z, slope), z, args[-1], name)
    if all(layout.certainly(a == b) for a, b in zip(output.stride(), z.stride(), strict=True)):
        return output
    return layout.arranged(output, layout.is_channels_last(z))


def _convolution(function: Any, op: Op, keys: Keys, args: tuple[Any, ...]) -> Tensor:
    tangents = torch_private.may_have_tangents(args[:4])
    if not (tangents or _records(args[:4])):
        return torch_private.below_autograd(op, keys, args)
    _, weight, _, residual, *_, groups, _, activation, slope = args
    name = activations.canonical(activation)
    if name in activations.ACTIVATIONS and args[0].dtype.is_floating_point:
        # Recomputing is cheaper than a saved tensor only for a depthwise filter, in the fused backward.
        recomputed = not function.transposed and residual is None and weight.dim() > 2
        if tangents or not (
            activations.output_suffices(name, slope) or (recomputed and _is_depthwise(weight, groups))
        ):
            return _activated_apart(op, args, name)
    return torch_private.apply_op(function, op, keys, args)


def _recorded(function: Any, op: Op, keys: Keys, args: tuple[Any, ...], tensors: int) -> Any:
    if _records(args[:tensors]) or torch_private.may_have_tangents(args[:tensors]):
        return torch_private.apply_op(function, op, keys, args)
    return torch_private.below_autograd(op, keys, args)


def _causal(op: Op, keys: Keys, args: tuple[Any, ...]) -> Any:
    if torch_private.may_have_tangents(args[:4]):
        return decomposed(family.CAUSAL, *args)
    return _recorded(CausalConvolution, op, keys, args, 4)


def _fused_backward(name: str, op: Op, keys: Keys, args: tuple[Any, ...], tensors: int) -> Any:
    """One pass gives first derivatives only; the formula has the rest."""
    if _records(args[:tensors]) or torch_private.may_have_tangents(args[:tensors]):
        return decomposed(name, *args)
    return torch_private.below_autograd(op, keys, args)


def _update(op: Op, keys: Keys, args: tuple[Any, ...]) -> Tensor:
    if _records(args[1:2]):
        torch_private.apply_function(OverwrittenState, lambda state: state, args[1])
    return _recorded(CausalUpdate, op, keys, args, 4)


RULES: dict[str, Callable[[Op, Keys, tuple[Any, ...]], Any]] = {
    family.FORWARD: lambda op, keys, args: _convolution(Convolution, op, keys, args),
    family.ADJOINT: lambda op, keys, args: _convolution(TransposedConvolution, op, keys, args),
    family.WEIGHT_GRAD: lambda op, keys, args: _recorded(WeightGradient, op, keys, args, 2),
    family.BACKWARD: lambda op, keys, args: _fused_backward(family.BACKWARD, op, keys, args, 4),
    family.CAUSAL: _causal,
    family.CAUSAL_BACKWARD: lambda op, keys, args: _fused_backward(family.CAUSAL_BACKWARD, op, keys, args, 6),
    family.CAUSAL_UPDATE: _update,
}
