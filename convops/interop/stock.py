"""The convolution of a converted layer: ours, with stock's layout and, where dispatch ends on ATen, its cost.

Such a call gains nothing from our Python, and a small one loses much. So once dispatch has planned exactly
the call that stock makes, for the gradients too, the shortcut makes that call itself, with ATen's autograd.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from convops.core import family, layout, settings, torch_private
from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import Run
from convops.core.problem import Ints
from convops.dispatch import plans
from convops.interop import layouts, torch_tools
from convops.interop.layouts import Steps
from convops.meta import public
from convops.meta.contents import check_storage
from convops.meta.signature import signatures
from convops.ops import composite, shortcut
from convops.ops.shortcut import Values


def steps_of(scalars: Values) -> Steps:
    """A stock layer's attributes may have been set to bare ints, or to lists."""
    stride, padding, dilation, extra = (
        item
        if item is None or isinstance(item, str)
        else tuple(item)
        if isinstance(item, (tuple, list))
        else (item,)
        for item in (*scalars[:3], scalars[4])
    )
    return Steps(stride, padding, dilation, scalars[3], extra)  # type: ignore[arg-type]


def _name(steps: Steps, rank: int) -> str:
    return f"conv{rank}d" if steps.output_padding is None else f"conv_transpose{rank}d"


def _rest(steps: Steps) -> Values:
    stride, padding, dilation, groups, extra = steps
    return (
        (stride, padding, dilation, groups) if extra is None else (stride, padding, extra, groups, dilation)
    )


def _through_op(_: str, tensors: Values, scalars: Values) -> Tensor:
    (input, weight, bias), steps, rank = tensors, steps_of(scalars), scalars[5]
    if torch_tools.is_exporting() and (steps.padding != "same" or max(steps.stride) == 1):
        return getattr(torch, _name(steps, rank))(input, weight, bias, *_rest(steps))
    input, last = layouts.choose(input, weight, steps)
    packet = getattr(torch.ops.convops, _name(steps, rank))
    op = packet.padding if isinstance(steps.padding, str) else packet.default
    output = op(input, weight, bias, *_rest(steps), channels_last=last)
    is_ambiguous = last and layouts.has_ambiguous_strides(output.shape, rank)
    return layouts.with_channels_last_strides(output, rank) if is_ambiguous else output


def _is_stock(op: str, tensors: Values, scalars: Values) -> bool:
    """Whether dispatch would make the very call of ATen that stock makes."""
    active, backend = settings.current(), plans.BACKENDS[tensors[0].device.type]
    if active.emulator is not None or backend.measures():
        return False
    choice = plans.plan_for(op, backend, tensors, scalars, active).default
    if choice.family.name == "steps" and active.kernel is None and shortcut.is_recorded(tensors):
        # All that it saves is the setting up of a call, which is less than our autograd costs.
        choice = plans.plan_for(op, backend, tensors, scalars, active._replace(kernel="aten")).default
    return getattr(choice.launch, "is_stock", False)


def _has_stock_backward(tensors: Values, output: Tensor, shared: Values, transposed: bool) -> bool:
    input, weight, bias = tensors
    # For a frozen weight stock would keep the input, and its second derivatives are ATen's unchecked.
    if not weight.requires_grad or input.itemsize < 4 or any(map(layout.is_channels_last, (output, weight))):
        return False
    x, y, bias = (output, input, None) if transposed else (input, output, bias)
    forward = (tuple(y.shape[2:]), *shared, False, None, 0.0)
    if transposed and not _is_stock(family.FORWARD, (x, weight, None, None), forward):
        return False
    scalars = (*shared, None, DEFAULT_SLOPE, (True, True, bias is not None))
    return _is_stock(family.BACKWARD, (y, x, weight, bias), scalars)


def _before_backward(strides: Ints, input: Any, weight: Any, grads: Values) -> Values | None:
    """What ATen's backward lacks of ours: a check of the storage, and exact strides."""
    if (grad := grads[0]) is None or torch.compiler.is_compiling() or not torch_private.has_storage(grad):
        return None
    is_exact = grad.stride() == strides
    for t in (grad, input(), weight()):
        needed = 0 if t is None else t.nbytes + t.storage_offset() * t.itemsize
        if not is_exact or (needed and t.untyped_storage().nbytes() < needed):
            check_storage("backward", **{"grad_output" if t is grad else "a saved tensor": t})
    return None if is_exact else (layout.arranged(grad, False),)


def _as_stock(ours: Run, function: Run, rest: Values, like: Values) -> Run:
    backend, size = plans.BACKENDS[like[0].device.type], like[0].itemsize
    has_switches, tf32 = backend.name == "cuda", backend.tf32()
    x_bytes, w_bytes, b_bytes = (0 if tensor is None else tensor.nbytes for tensor in like)

    def stock(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        if (
            x.untyped_storage().nbytes() < x_bytes + size * x.storage_offset()
            or w.untyped_storage().nbytes() < w_bytes + size * w.storage_offset()
            or (b is not None and b.untyped_storage().nbytes() < b_bytes + size * b.storage_offset())
            or (has_switches and (backend.measures() or backend.tf32() != tf32))
        ):
            return ours(x, w, b)  # which raises, or has another plan
        return function(x, w, b, *rest)

    return stock


def _as_stock_recorded(ours: Run, stock: Run, strides: Ints) -> Run:
    def recorded(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch_private.saved_tensor_hooks():  # backward will get other tensors than these
            return ours(input, weight, bias)
        output = stock(input, weight, bias)
        hook = functools.partial(_before_backward, strides, weakref.ref(input), weakref.ref(weight))
        output.grad_fn.register_prehook(hook)
        return output

    return recorded


def _bind(_: str, tensors: Values, scalars: Values) -> Run | None:
    (input, weight, bias), steps, rank = tensors, steps_of(scalars), scalars[5]
    (stride, padding, dilation, groups, extra), operands = steps, (input, weight, bias, None)
    numbers = (*stride, *dilation, groups, *(extra or ()), *(() if isinstance(padding, str) else padding))
    if not input.dim() == weight.dim() == rank + 2 or not all(type(n) is int for n in numbers):
        return None  # the op adds a batch, or says what is wrong
    last, transposed = layouts.choose(input, weight, steps)[1], extra is not None
    arguments = (stride, padding, None, extra, dilation, groups, "zeros", None, last)
    call = public.resolve(_name(steps, rank), rank, signatures(operands), *arguments)
    op = family.ADJOINT if transposed else family.FORWARD
    primitive = (call.size, *call.geometry, last, None, DEFAULT_SLOPE)
    bound, channels = (
        shortcut.bind(op, operands, primitive),
        weight.shape[1] * groups if transposed else len(weight),
    )
    output = layout.dense((len(input), channels, *call.size), input.dtype, last)
    is_ambiguous = last and layouts.has_ambiguous_strides(output.shape, rank)
    # Only a suggestion of channels-last makes stock's layout turn on more of the process's switches.
    switches = layouts.switches() if layouts.is_suggested(input, weight) else None

    def ours(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if switches is not None and switches != layouts.switches():
            return _through_op("", (input, weight, bias), scalars)
        result = bound(input, weight, bias, None)
        return layouts.with_channels_last_strides(result, rank) if is_ambiguous else result

    if not _is_stock(op, operands, primitive):
        return ours
    rest = _rest(steps._replace(padding=call.geometry.offset))
    stock = _as_stock(ours, getattr(torch, _name(steps, rank)), rest, tensors)
    if not shortcut.is_recorded(tensors):
        return stock
    if _has_stock_backward(tensors, layout.allocate(output, input.device), tuple(call.geometry), transposed):
        return _as_stock_recorded(ours, stock, output.strides)
    return ours


def _casts(tensors: Values, dtype: torch.dtype) -> Values:
    """As autocast does for stock, which then reads a layout off the copy."""
    input, weight, bias = tensors
    check_storage("autocast", input=input)
    is_cast = input.is_floating_point() and input.dtype != torch.float64
    return input.to(dtype) if is_cast else input, composite.cast(weight, dtype), bias


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    output_padding: Ints | None,
    rank: int,
    keep: Any = None,
) -> Tensor:
    """It is transposed if it has an `output_padding`. Graphs that `torch.fx` traced name this function."""
    tensors = (input, weight, bias)
    scalars: Values = (stride, padding, dilation, groups, output_padding, rank)
    if isinstance(proxy := weight, Proxy) or isinstance(proxy := input, Proxy):  # it has no strides yet
        return proxy.tracer.create_proxy("call_function", convolution, (*tensors, *scalars), {})
    if torch.compiler.is_dynamo_compiling():
        return _through_op("", tensors, scalars)
    scalars = (*scalars, torch_private.onednn_enabled())
    # ATen's backward may round otherwise than ours, so the first call goes the way of the later ones.
    return shortcut.call("stock", tensors, scalars, _through_op, _bind, _casts, keep, binds_first=True)


def conv_forward(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A layer's `_conv_forward`. Pickles of traced models name this function."""
    padding, rank = layer.padding, len(layer.kernel_size)
    if layer.padding_mode != "zeros":  # each device's padding chooses a layout of its own
        input, padding = F.pad(input, layer._reversed_padding_repeated_twice, layer.padding_mode), (0,)
    return convolution(input, weight, bias, layer.stride, padding, layer.dilation, layer.groups, None, rank)


def transposed_forward(layer: Any, input: Tensor, *, output_padding: Ints | None = None) -> Tensor:
    """A transposed layer's `forward`, with no `output_size`. Pickles of traced models name it too."""
    steps = (
        layer.stride,
        layer.padding,
        layer.dilation,
        layer.groups,
        output_padding or layer.output_padding,
    )
    return convolution(input, layer.weight, layer.bias, *steps, len(layer.kernel_size))
