"""What the pass puts in the graph. AOTAutograd traces these, with the real strides and autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from convops import export, meta
from convops.compiler.gains import OURS, PRODUCT, packing
from convops.compiler.torch_private import force_strides, hints
from convops.core import family, geometry, layout, torch_private
from convops.core.activations import DEFAULT_SLOPE
from convops.core.geometry import Geometry
from convops.core.problem import GATES, Conv, Ints, Spec
from convops.cpu import linear
from convops.fallback import aten
from convops.meta import public, signature
from convops.ops import composite, margins


class Primitive(NamedTuple):
    """A call of `conv_forward` or `conv_adjoint`, without its tensors."""

    op: str
    size: tuple[int, ...]
    shared: Geometry
    channels_last: bool
    activation: str | None
    slope: float

    @property
    def scalars(self) -> tuple[Any, ...]:
        return self.size, *self.shared, self.channels_last, self.activation, self.slope


def _listed(value: Any) -> Any:
    return tuple(value) if isinstance(value, (tuple, list)) else None if value is None else (value,)


def _clamped(index: Any, size: int, default: int) -> int:
    """As in a slice."""
    return default if index is None else max(index + size, 0) if index < 0 else min(index, size)


def resolve(name: str, call: dict[str, Any]) -> tuple[public.Call, Primitive]:
    """The primitive for a call of a public op, with the `pad` before it and the `crop` after."""
    rank, transposed = int(name[-2]), "transpose" in name
    (shape, *rest), *others = signature.signatures([call.get(operand) for operand in Conv.OPERANDS[:3]])
    flat = [*call.get("pad", ()), *[0] * 2 * rank]
    pads = [(flat[2 * i], flat[2 * i + 1]) for i in reversed(range(rank))]
    padded = (*shape[:-rank], *(n + sum(pad) for n, pad in zip(shape[-rank:], pads, strict=True)))
    padding = call.get("padding", 0)
    resolved = public.resolve(
        name,
        rank,
        ((padded, *rest), *others, None),
        _listed(call.get("stride", 1)),
        padding if isinstance(padding, str) else _listed(padding),
        _listed(call.get("padding_after")),
        _listed(call.get("output_padding", 0)) if transposed else None,
        _listed(call.get("dilation", 1)),
        call.get("groups", 1),
        call.get("padding_mode", "zeros"),
        call.get("activation"),
        call.get("channels_last"),
    )
    shared, size, offsets = resolved.geometry, [], []
    crops = call.get("crop", [(None, None)] * rank)
    for n, stride, offset, pad, (start, stop) in zip(resolved.size, *shared[:2], pads, crops, strict=True):
        start = _clamped(start, n, 0)
        size.append(_clamped(stop, n, n) - start)
        offsets.append(offset + start if transposed else offset + pad[0] - start * stride)
    op = family.ADJOINT if transposed else family.FORWARD
    epilogue = (resolved.channels_last, resolved.activation, call.get("negative_slope", DEFAULT_SLOPE))
    return resolved, Primitive(op, tuple(size), shared._replace(offset=tuple(offsets)), *epilogue)


def pads_unevenly(name: str, call: dict[str, Any]) -> bool:
    resolved, _ = resolve(name, call)
    stride, offset, dilation, _ = resolved.geometry
    spans = map(geometry.span, call["weight"].shape[2:], dilation)
    even = map(geometry.forward_size, call["input"].shape[-len(stride) :], spans, stride, offset, offset)
    is_even = all(layout.certainly(m == n) for m, n in zip(even, resolved.size, strict=True))
    return not (is_even or "transpose" in name or resolved.margins)


def _copy(tensor: Tensor) -> Tensor:
    """For backward to keep. Inductor would drop a clone, and redo anything pointwise from `tensor`."""
    return tensor.flip(0).flip(0)


def _folded(weight: Tensor, bias: Any, steps: Sequence[dict[str, Any]], p: Primitive) -> tuple[Tensor, Any]:
    """Scale each filter, and move the bias, by batch norms. Freezing makes constants of the results.

    They have at least 32 bits whatever the input has: a scaled filter may well lie outside float16's range.
    """
    wide, groups = torch.promote_types(weight.dtype, torch.float32), p.shared.groups
    channels = weight.shape[1] * groups if p.op == family.ADJOINT else weight.shape[0]
    scale = weight.new_ones(channels, dtype=wide)
    bias = torch.zeros_like(scale) if bias is None else bias.to(wide)
    for step in steps:
        given = {name: t.flatten().to(wide) for name, t in step.items() if isinstance(t, Tensor)}
        if "running_mean" in given:
            factor = (given["running_var"] + step["eps"]).rsqrt()
            scale, bias = scale * factor, (bias - given["running_mean"]) * factor
        if "weight" in given:  # its gradient needs the bias, which stock does not keep
            bias = _copy(bias) if given["weight"].requires_grad else bias
            scale, bias = scale * given["weight"], bias * given["weight"]
        if "bias" in given:
            bias = bias + given["bias"]
    if p.op == family.ADJOINT:  # its weight is (inputs, outputs of one group, *taps)
        scale = scale.view(groups, 1, -1).expand(-1, weight.shape[0] // groups, -1)
    return weight * scale.reshape(weight.shape[0], -1, *[1] * len(p.size)), bias


class _KeepsLayout(torch.autograd.Function):
    """Gives a gradient its primal's layout, where Inductor would leave it in that of the convolution."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.strides = layout.like(Spec.of(tensor)).strides
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return force_strides(grad, ctx.strides)


def _causal(call: dict[str, Any], input: Tensor, weight: Tensor, bias: Any, p: Primitive) -> Tensor:
    options = {"dilation": p.shared.dilation[0], "activation": p.activation}
    options |= {name: call.get(name) for name in GATES}
    return torch.ops.convops.causal_conv1d(input, weight, bias, **options)[0]  # type: ignore[no-any-return]


def convolve(name: str, route: str, frozen: bool, *, order: Sequence[int] | None, **call: Any) -> Tensor:
    """A public op's call by a route, with the result's dimensions in `order`, or else as they come.

    Besides that op's arguments, `call` may have:
        pad, crop, affine      the neighbours of those names
        gated                  to run the causal op, with `pre_gate`, `post_gate` and then `residual`
        follows_input          to compute channels-last if the input lies so
        flipped                the names of the tensors that are (B, L, C)
        copied                 of those that backward must not read, since the program may write them first
        leaves                 of those whose gradients the caller gets
    """
    for key in call.get("leaves", ()):
        call[key] = _KeepsLayout.apply(call[key]) if call[key].requires_grad else call[key]
    for key in call.get("copied", ()):
        call[key] = _copy(call[key])
    for key in call.keys() & call.get("flipped", ()):
        call[key] = call[key].mT
    call["channels_last"] |= call.get("follows_input", False) and layout.is_channels_last(call["input"])
    resolved, primitive = resolve(name, call)
    input, weight, bias, residual = (call.get(operand) for operand in Conv.OPERANDS)
    assert input is not None and weight is not None
    if not resolved.batched:
        input, residual = input[None], None if residual is None else residual[None]
    if torch.is_autocast_enabled(input.device.type):
        input, rounded = composite.with_casts((input, weight), torch.get_autocast_dtype(input.device.type))
        weight = weight if "affine" in call else rounded
    with torch_private.autocast_disabled():
        if "affine" in call:
            weight, bias = _folded(weight, bias, call["affine"], primitive)
        if resolved.margins is not None:
            input = margins.with_margins(input, resolved.margins, call["padding_mode"])
        if "gated" in call:
            output = _causal(call, input, weight, bias, primitive)
        else:
            output = run(primitive.op, route, frozen, input, weight, bias, residual, *primitive.scalars)
    output = output if resolved.batched else output.squeeze(0)
    output = output.mT if "output" in call.get("flipped", ()) else output
    output = output if order is None else in_order(output, order)
    # The graph may write the result, so it is no view, nor what backward reads. Inductor drops the clone.
    return output.clone() if output._base is not None or output.requires_grad else output


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Dense, with the dimensions in this order from the outermost."""
    permuted = tensor.permute(*order)
    if layout.has_strides(permuted, layout.dense(permuted.shape, tensor.dtype).strides):
        return tensor
    # A plain copy is one that Inductor can fuse. Only a view can set the strides of size-1 dimensions.
    dense = layout.arranged(permuted, False) if permuted.is_contiguous() else permuted.contiguous()
    return dense.permute(*[order.index(dim) for dim in range(len(order))])


def _as_promised(tensor: Tensor, channels_last: bool) -> Tensor:
    dims, promised = range(tensor.dim()), layout.dense(tensor.shape, tensor.dtype, channels_last)
    return in_order(tensor, [0, *dims[2:], 1] if layout.is_channels_last(promised) else dims)


def _for_aten(tensor: Tensor, runs_channels_last: bool) -> Tensor:
    """With strides that ATen cannot misread, and with a gradient that comes back in its own layout."""
    own = layout.is_channels_last(tensor)
    if tensor.requires_grad and own != runs_channels_last and layout.has_two_layouts(tensor.shape):
        return layout.arranged(tensor, own)
    is_canonical = layout.has_strides(tensor, aten.dense(tensor.shape, tensor.dtype, True).strides)
    return tensor if is_canonical and (own or tensor.dim() == 4) else _as_promised(tensor, own)


def _as_product(x: Tensor, w: Tensor, bias: Tensor | None, size: Ints, g: Geometry) -> Tensor:
    return linear.forward(x, w, bias, size)


def _lifted(
    product: Callable[..., Tensor], x: Tensor, w: Tensor, bias: Any, size: Ints, g: Geometry
) -> Tensor:
    """1d as 2d, which alone has channels-last, and with it Inductor's packed weights and fused epilogues."""
    x, w = (t.mT.contiguous()[:, None].movedim(-1, 1) for t in (x, w))
    g = Geometry((1, *g.stride), (0, *g.offset), (1, *g.dilation), g.groups)
    return product(x, w, bias, (1, *size), g).squeeze(2)


def problem(op: str, tensors: Any, scalars: Any) -> Conv:
    return cast(Conv, meta.describe(op, tensors, scalars))


def run(op: str, route: str, frozen: bool, *args: Any) -> Tensor:
    """A primitive, which ignores autocast. `frozen` is said of our kernel's filters, or else of the graph."""
    with torch_private.autocast_disabled():
        return _run(op, route, frozen, *args)


def _run(op: str, route: str, frozen: bool, *args: Any) -> Tensor:
    """As itself, or as what Inductor knows, if ATen is safe with it whatever Inductor does."""
    input, weight, bias, residual = args[:4]
    itself = getattr(torch.ops.convops, op).default
    described = signature.signatures(args[:4]), signature.frozen(args[4:])
    if route == OURS and frozen and (recipe := packing(problem(op, *hints(described)))):
        private = torch.ops.convops_private
        return private.conv_packed(*args, private.pack_filters(weight, recipe), op, recipe)  # type: ignore[no-any-return]
    if route == OURS:
        return itself(*args)  # type: ignore[no-any-return]
    p = problem(op, *described)
    promised = layout.is_channels_last(p.output)
    last = promised if p.rank == 1 else layout.is_channels_last(input) or layout.is_channels_last(weight)
    may_move = last or p.rank == 2 or (p.rank == 3 and frozen)
    is_trained = torch.is_grad_enabled() and weight.requires_grad
    dtype = input.dtype if route == PRODUCT else aten.safe_dtype(p, may_move, is_trained)
    keeps_input = route != PRODUCT and torch.is_grad_enabled() and input.requires_grad and not is_trained
    if dtype is None or keeps_input:  # for backward, which our op does only for the weight's gradient
        return itself(*args)  # type: ignore[no-any-return]
    product: Callable[..., Tensor] = export.adjoint if p.transposed else export.forward
    if route == PRODUCT:
        product = _as_product
    elif p.rank == 1 and last:
        product = functools.partial(_lifted, product)
    x, w = (_for_aten(t, last).to(dtype) for t in (input, weight))
    return _as_promised(
        export.convolution(product, x, w, bias, residual, *args[4:]).to(input.dtype), promised
    )
