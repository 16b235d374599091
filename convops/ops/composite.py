"""The public ops, written over the primitives: padding strings and modes, unbatched input, autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core import family, layout, torch_private
from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import Run
from convops.core.problem import GATES, SERVING, CausalUpdate, Fft
from convops.meta import causal, fft, public
from convops.meta.contents import check_storage
from convops.meta.signature import signatures
from convops.ops import shortcut, stream
from convops.ops.margins import with_margins
from convops.ops.shortcut import Values


def _convolve(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    output_padding: Sequence[int] | None,
    dilation: Sequence[int],
    groups: int,
    *,
    padding_after: Sequence[int] | None = None,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    channels_last: bool | None = None,
) -> Tensor:
    batched, margins, size, shared, channels_last, activation = public.resolve(
        name,
        rank,
        signatures((input, weight, bias, residual)),
        tuple(stride),
        padding if isinstance(padding, str) else tuple(padding),
        None if padding_after is None else tuple(padding_after),
        None if output_padding is None else tuple(output_padding),
        tuple(dilation),
        groups,
        padding_mode,
        activation,
        channels_last,
    )
    if not batched or margins is not None:
        check_storage(name, input=input, residual=residual)
    if not batched:
        input, residual = input[None], None if residual is None else residual[None]
    if margins is not None:
        input = with_margins(input, margins, padding_mode)
    op = family.FORWARD if output_padding is None else family.ADJOINT
    scalars = (size, *shared, channels_last, activation, negative_slope)
    output = shortcut.call(op, (input, weight, bias, residual), scalars)
    return output if batched else output.squeeze(0)


# The dispatcher leaves out trailing arguments that equal the schema's defaults, hence those here.
def conv(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    **options: Any,
) -> Tensor:
    return _convolve(name, rank, input, weight, bias, stride, padding, None, dilation, groups, **options)


def conv_transpose(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
    **options: Any,
) -> Tensor:
    return _convolve(
        name, rank, input, weight, bias, stride, padding, output_padding, dilation, groups, **options
    )


def as_matrix(weight: Tensor) -> Tensor:
    return weight.squeeze(1) if weight.dim() == 3 else weight


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: int = 1,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    per_token = (cu_seqlens, seq_idx, pre_gate, post_gate, residual)
    tensors = signatures((input, weight, bias, initial_state, *per_token))
    call = causal.resolve_conv(tensors, dilation, activation, return_final_state)
    if initial_state is not None and (unused := initial_state.shape[2] - call.span) > 0:
        check_storage("causal_conv1d", initial_state=initial_state)
        initial_state = layout.arranged(initial_state, layout.is_channels_last(initial_state))[..., unused:]
    operands = (input, as_matrix(weight), bias, initial_state, *per_token)
    return shortcut.call(family.CAUSAL, operands, (dilation, call.activation, return_final_state))


_PER_TOKEN = [CausalUpdate.OPERANDS.index(name) for name in ("input", *GATES)]


def _with_absent(tensors: Values) -> Values:
    """A step is all overhead, to which even a None adds, so a plain one leaves out its last tensors."""
    return tensors + (None,) * (len(CausalUpdate.OPERANDS) - len(tensors))


def _as_operands(like: Values) -> Callable[[Values], list[Any]]:
    """From the tensors of an update like this one, to those of its primitive."""
    given = _with_absent(like)
    tokens = [at for at in _PER_TOKEN if given[0].dim() == 2 and given[at] is not None]
    absent, is_a_layers = given[len(like) :], given[2].dim() == 3

    def as_operands(tensors: Values) -> list[Any]:
        operands = [*tensors, *absent]
        for at in tokens:
            operands[at] = operands[at].unsqueeze(-1)
        if is_a_layers:
            operands[2] = operands[2].squeeze(1)
        return operands

    return as_operands


def _step(name: str, tensors: Values, scalars: Values) -> Tensor:
    output = shortcut.call(family.CAUSAL_UPDATE, tuple(_as_operands(tensors)(tensors)), scalars)
    return output.squeeze(2) if tensors[0].dim() == 2 else output


def bind_step(name: str, like: Values, scalars: Values) -> Run:
    as_operands = _as_operands(like)
    primitive = shortcut.bind(family.CAUSAL_UPDATE, tuple(as_operands(like)), scalars)
    if like[0].dim() == 2:
        return lambda *tensors: primitive(*as_operands(tensors)).squeeze(2)
    return lambda *tensors: primitive(*as_operands(tensors))


def causal_conv1d_update(
    input: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: int = 1,
    activation: str | None = None,
    state_indices: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    **more: Tensor | None,
) -> Tensor:
    tensors: Values = (input, state, weight, bias, state_indices, cache_seqlens)
    if more:
        tensors += tuple(map(more.get, GATES + SERVING))
    try:
        return shortcut.call("causal_conv1d_update", tensors, (dilation, activation), _step, bind_step)
    except (RuntimeError, AttributeError) as error:
        refusal = error
    # A step is mostly overhead, so only a failed call is checked again, for an error in its own terms.
    causal.resolve_update(signatures(_with_absent(tensors)), dilation, activation)
    raise refusal


def fft_conv1d(input: Tensor, weight: Tensor, *, circular: bool = False, **more: Tensor | None) -> Tensor:
    tensors = (input, weight, *map(more.get, Fft.OPERANDS[2:]))
    fft.resolve(signatures(tensors), circular)
    return shortcut.call(family.FFT, tensors, (circular,))


def cast(tensor: Any, dtype: torch.dtype, unbatched: bool = False) -> Any:
    if tensor is None or tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    check_storage("autocast", **{"an input or a weight": tensor})
    if unbatched:
        return cast(tensor.unsqueeze(0), dtype).squeeze(0)
    if tensor.layout != torch.strided:  # the op refuses it
        return tensor
    # `to` orders the dimensions of a view by their strides, which may not be the layout that the rule reads.
    copy, channels_last = tensor.to(dtype), layout.is_channels_last(tensor)
    if layout.is_channels_last(copy) == channels_last:
        return copy
    return layout.arranged(tensor, channels_last).to(dtype)


def with_casts(args: Values, dtype: torch.dtype, at: int = 1) -> Values:
    """Cast the input, and the weight that is `at`, as stock does: any float but float64."""
    input, weight = args[0], args[at]
    unbatched = at == 1 and input is not None and weight is not None and input.dim() < weight.dim()
    return cast(input, dtype, unbatched), *args[1:at], cast(weight, dtype), *args[at + 1 :]


def under_autocast(op: Any, device_type: str, *args: Any, **kwargs: Any) -> Any:
    at = [argument.name for argument in torch_private.schema(op).arguments[:3]].index("weight")
    args = with_casts(args, torch.get_autocast_dtype(device_type), at)
    with torch_private.autocast_disabled():
        return op(*args, **kwargs)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "causal_conv1d": causal_conv1d,
    "causal_conv1d_update": causal_conv1d_update,
    "fft_conv1d": fft_conv1d,
}
for _name in ("stream_conv", "stream_conv_transpose"):
    COMPOSITES[_name] = COMPOSITES[f"{_name}.padding"] = functools.partial(stream.composite, _name)
for _rank in (1, 2, 3):
    for _name, _body in ((f"conv{_rank}d", conv), (f"conv_transpose{_rank}d", conv_transpose)):
        COMPOSITES[_name] = COMPOSITES[f"{_name}.padding"] = functools.partial(_body, _name, _rank)
