"""The Python functions. They turn bare ints and pairs into the lists that the ops take, and no more."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core import activations, family, geometry
from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import Run
from convops.core.problem import Causal, CausalUpdate, Fft
from convops.meta import checks, public
from convops.meta import stream as stream_meta
from convops.meta.signature import signatures
from convops.ops import composite, shortcut, stream
from convops.ops.shortcut import Values

ops = torch.ops.convops

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def _int(op: str, name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)):
        return value
    if not hasattr(value, "__index__") or _is_list(value):
        raise RuntimeError(f"{op}: {name} holds {value!r}, but must be made of integers")
    return operator.index(value)


def _is_list(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() != 1
    if isinstance(value, (int, torch.SymInt)):  # Dynamo cannot ask a symbol for an attribute
        return False
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def _ints(op: str, name: str, value: Any) -> Any:
    # The usual spellings call nothing: after a large kernel, each call runs from a cold cache.
    if type(value) is int:
        return (value,)
    if type(value) is tuple:
        for item in value:
            if type(item) is not int:
                break
        else:
            return value
    return tuple([_int(op, name, item) for item in (value if _is_list(value) else [value])])


def _sides(op: str, padding: Any, rank: int | None) -> tuple[Any, Any]:
    """The amounts before and, if there is a pair among them, those after. With no rank the op counts them."""
    for item in padding if type(padding) is tuple or _is_list(padding) else ():
        if type(item) is not int and _is_list(item):
            break
    else:
        return _ints(op, "padding", padding), None
    if rank is not None and len(padding) not in (1, rank):
        raise RuntimeError(f"{op}: padding is {padding}, but must have one pair per spatial dimension")
    before, after = [], []
    for item in padding:
        amounts = _ints(op, "padding", item)
        if len(amounts) != 2:
            if _is_list(item):
                raise RuntimeError(f"{op}: padding is {padding}, but a pair must be (before, after)")
            if amounts[0] < 0:
                raise RuntimeError(f"{op}: {public.negative_padding(padding)}")
        before.append(amounts[0])
        after.append(amounts[-1])
    return tuple(before), tuple(after)


def _check_64_bits(op: str, **arguments: Any) -> None:
    """The dispatcher refuses a wider integer before we see it, and names no limit."""
    for name, values in arguments.items():
        for value in values or ():
            if type(value) is int and abs(value) >= 2**63:
                checks.check_limit(op, name, value, checks.MAX_STEP)


def _convolution_op(name: str, tensors: Values, scalars: Values) -> Tensor:
    stride, padding, after, extra, dilation, groups, padding_mode, activation, channels_last, slope = scalars
    input, weight, bias, residual = tensors
    # Only what differs from the defaults is passed: each keyword costs the dispatcher a look-up.
    options: dict[str, Any] = {}
    if after is not None:
        options["padding_after"] = after
    if padding_mode != "zeros":
        options["padding_mode"] = padding_mode
    if residual is not None:
        options["residual"] = residual
    if activation is not None:
        options["activation"] = activation
    if activation == "leaky_relu":
        options["negative_slope"] = slope
    if channels_last is not None:
        options["channels_last"] = channels_last

    packet = getattr(ops, name)
    op = packet.padding if isinstance(padding, str) else packet.default
    rest = (dilation, groups) if extra is None else (extra, groups, dilation)
    if not torch.compiler.is_dynamo_compiling():  # where a comparison would add a guard
        _check_64_bits(name, stride=stride, padding=padding, dilation=dilation, groups=(groups,))
        _check_64_bits(name, padding=after, output_padding=extra)
    return op(input, weight, bias, stride, padding, *rest, **options)


def _bind_convolution(name: str, tensors: Values, scalars: Values) -> Run | None:
    """A call has a shortcut if it needs nothing of the public op but its decisions."""
    stride, padding, after, extra, dilation, groups, padding_mode, activation, channels_last, slope = scalars
    steps = (stride, padding, after, extra, dilation, groups)
    call = public.resolve(
        name, int(name[-2]), signatures(tensors), *steps, padding_mode, activation, channels_last
    )
    if not call.batched or call.margins is not None:
        return None
    op = family.FORWARD if extra is None else family.ADJOINT
    return shortcut.bind(
        op, tensors, (call.size, *call.geometry, call.channels_last, call.activation, float(slope))
    )


def _call(
    name: str,
    tensors: Values,
    stride: Sizes,
    padding: Any,
    output_padding: Sizes | None,
    dilation: Sizes,
    groups: int,
    padding_mode: str,
    activation: str | None,
    negative_slope: float,
    channels_last: bool | None,
) -> Tensor:
    padding, after = (padding, None) if isinstance(padding, str) else _sides(name, padding, int(name[-2]))
    stride, dilation = _ints(name, "stride", stride), _ints(name, "dilation", dilation)
    extra = _ints(name, "output_padding", output_padding) if "transpose" in name else None
    groups = _int(name, "groups", groups)
    slope = negative_slope if activation == "leaky_relu" else DEFAULT_SLOPE
    # A named tuple would show in the time of a small call, so the two functions above unpack this one.
    scalars = stride, padding, after, extra, dilation, groups, padding_mode, activation, channels_last, slope
    return shortcut.call(name, tensors, scalars, _convolution_op, _bind_convolution, composite.with_casts)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    channels_last: bool | None = None,
) -> Tensor:
    """activation(convolution + bias + residual) of an (N, C, L) or (C, L) input.

    Takes every call of `torch.nn.functional.conv1d`. Beyond those:

    Args:
        padding: also one `(before, after)` pair per dimension, where negative crops, or "valid", "same",
            "same_lower" or "causal", with any stride.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        residual: a tensor of the output's shape, added before the activation.
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh",
            "hardswish" or "elu".
        negative_slope: that of "leaky_relu".
        channels_last: the output's layout; by default channels-last if the input or the weight is.
    """
    options = (padding_mode, activation, negative_slope, channels_last)
    return _call("conv1d", (input, weight, bias, residual), stride, padding, None, dilation, groups, *options)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    channels_last: bool | None = None,
) -> Tensor:
    """activation(convolution + bias + residual) of an (N, C, H, W) or (C, H, W) input.

    Takes every call of `torch.nn.functional.conv2d`. `conv1d` describes the further arguments.
    """
    options = (padding_mode, activation, negative_slope, channels_last)
    return _call("conv2d", (input, weight, bias, residual), stride, padding, None, dilation, groups, *options)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    channels_last: bool | None = None,
) -> Tensor:
    """activation(convolution + bias + residual) of an (N, C, D, H, W) or (C, D, H, W) input.

    Takes every call of `torch.nn.functional.conv3d`. `conv1d` describes the further arguments.
    """
    options = (padding_mode, activation, negative_slope, channels_last)
    return _call("conv3d", (input, weight, bias, residual), stride, padding, None, dilation, groups, *options)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    channels_last: bool | None = None,
) -> Tensor:
    """The adjoint of `conv1d`, with the same epilogue.

    Takes every call of `torch.nn.functional.conv_transpose1d`. `padding` crops the output: a negative
    amount in a pair extends it with zeros, and "same", "same_lower" and "causal" give input × stride.
    """
    tensors, options = (input, weight, bias, residual), ("zeros", activation, negative_slope, channels_last)
    return _call("conv_transpose1d", tensors, stride, padding, output_padding, dilation, groups, *options)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    channels_last: bool | None = None,
) -> Tensor:
    """The adjoint of `conv2d`, with the same epilogue.

    Takes every call of `torch.nn.functional.conv_transpose2d`. `conv_transpose1d` describes `padding`.
    """
    tensors, options = (input, weight, bias, residual), ("zeros", activation, negative_slope, channels_last)
    return _call("conv_transpose2d", tensors, stride, padding, output_padding, dilation, groups, *options)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    channels_last: bool | None = None,
) -> Tensor:
    """The adjoint of `conv3d`, with the same epilogue.

    Takes every call of `torch.nn.functional.conv_transpose3d`. `conv_transpose1d` describes `padding`.
    """
    tensors, options = (input, weight, bias, residual), ("zeros", activation, negative_slope, channels_last)
    return _call("conv_transpose3d", tensors, stride, padding, output_padding, dilation, groups, *options)


def _keywords(names: Sequence[str], tensors: Values) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(names, tensors, strict=False) if tensor is not None}


def _causal_op(name: str, tensors: Values, scalars: Values) -> Any:
    (dilation, activation, final), optional = scalars, _keywords(Causal.OPERANDS[3:], tensors[3:])
    return ops.causal_conv1d.default(
        *tensors[:3], dilation=dilation, activation=activation, return_final_state=final, **optional
    )


def _bind_causal(name: str, tensors: Values, scalars: Values) -> Run | None:
    (input, weight, bias, state, *others), (dilation, activation, final) = tensors, scalars
    if state is not None and state.shape[2] != geometry.span(weight.shape[-1], dilation):
        return None
    operands = (input, composite.as_matrix(weight), bias, state, *others)
    primitive = shortcut.bind(family.CAUSAL, operands, (dilation, activations.canonical(activation), final))
    return primitive if weight.dim() == 2 else lambda x, w, *rest: primitive(x, w.squeeze(1), *rest)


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
) -> Any:
    """A depthwise convolution in which each token sees itself and the span = dilation × (K − 1) before it.

    It gives `post_gate * activation(conv(pre_gate * input) + bias) + residual`.

    Args:
        input: (B, C, L), with any strides.
        weight: (C, K) or (C, 1, K). The last tap multiplies the current token.
        initial_state: (sequences, C, span or more), the inputs before each sequence, oldest first.
        return_final_state: return `(output, final_state)`, whose state continues the sequences.
        cu_seqlens: (sequences + 1,) offsets that pack sequences into a batch of one. Tokens past the last
            offset give 0, get no gradient and reach nothing else.
        seq_idx: (B, L) ids. A tap counts where its token has the output token's id, and a negative id
            gives 0. It excludes `cu_seqlens` and the final state.
        pre_gate, post_gate: of the input's shape. The gated input is rounded to the input's dtype, and is
            what states hold.
        residual: of the input's shape. Unlike `conv1d`'s, it is added after the activation.
    """
    tensors = (input, weight, bias, initial_state, cu_seqlens, seq_idx, pre_gate, post_gate, residual)
    scalars = (_int("causal_conv1d", "dilation", dilation), activation, return_final_state)
    output, final_state = shortcut.call(
        "causal_conv1d", tensors, scalars, _causal_op, _bind_causal, composite.with_casts
    )
    return (output, final_state) if return_final_state else output


def _update_op(name: str, tensors: Values, scalars: Values) -> Tensor:
    (dilation, activation), optional = scalars, _keywords(CausalUpdate.OPERANDS[4:], tensors[4:])
    return ops.causal_conv1d_update.default(
        *tensors[:4], dilation=dilation, activation=activation, **optional
    )


_update_casts = functools.partial(composite.with_casts, at=2)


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
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    residual: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    write_indices: Tensor | None = None,
    rewind: Tensor | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    """Continue `causal_conv1d` for N sequences, writing `state` in place. It has no backward.

    Args:
        input: (N, C) or (N, C, T), or with `cu_seqlens` (1, C, tokens).
        state: (N, C, S) with S ≥ span = dilation × (K − 1). A row ends as the newest S gated inputs.
        state_indices: (N,) rows of `state`, which is then a pool. A negative index gives 0 and touches
            nothing. A row that is written may be named by no other sequence.
        cache_seqlens: (N,) positions that make the state a ring, written from `cache_seqlens[n] % S`.
            The caller advances them.
        pre_gate, post_gate, residual: of the input's shape, as in `causal_conv1d`.
        cu_seqlens: (N + 1,) offsets of packed sequences. An empty one touches nothing, and tokens past the
            last offset give 0.
        has_initial_state: (N,) bools. Where false the row is read as zeros; it is written either way.
        write_indices: (N,) rows to write instead of those that are read. A negative index writes nothing.
        rewind: (N,) how many of the row's newest columns to drop first, from 0 to S − span. It excludes
            `cache_seqlens`.
        parents: (N, T) each token's parent in a tree of drafts, an earlier token or −1. A token sees its
            ancestors, then the state, which is not written. It excludes `cu_seqlens` and `write_indices`.
    """
    name = "causal_conv1d_update"
    tensors: Values = (input, state, weight, bias, state_indices, cache_seqlens)
    is_ungated = pre_gate is None and post_gate is None and residual is None
    is_unserved = cu_seqlens is None and has_initial_state is None and write_indices is None
    if not (is_ungated and is_unserved and rewind is None and parents is None):
        tensors += (pre_gate, post_gate, residual)
        tensors += (cu_seqlens, has_initial_state, write_indices, rewind, parents)
    scalars = (_int(name, "dilation", dilation), activation)
    return shortcut.call(name, tensors, scalars, _update_op, composite.bind_step, _update_casts)


def _fft_op(name: str, tensors: Values, scalars: Values) -> Tensor:
    return ops.fft_conv1d.default(
        *tensors[:2], circular=scalars[0], **_keywords(Fft.OPERANDS[2:], tensors[2:])
    )


def _bind_fft(name: str, tensors: Values, scalars: Values) -> Run:
    return shortcut.bind(family.FFT, tensors, (bool(scalars[0]),))


def fft_conv1d(
    input: Tensor,
    weight: Tensor,
    *,
    circular: bool = False,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """`post_gate * (conv(u, weight) + skip * u)` with `u = pre_gate * input`, by FFT, for long filters.

    Args:
        input: (B, C, L), with any strides.
        weight: (G, K). Each filter serves C / G neighbouring channels. This is true convolution: tap 0
            multiplies the current token.
        circular: wrap round the row's end, which needs K ≤ L. Otherwise it is causal, and K may exceed L.
        pre_gate, post_gate: of the input's shape.
        skip: (C,).
    """
    tensors = (input, weight, pre_gate, post_gate, skip)
    return shortcut.call("fft_conv1d", tensors, (circular,), _fft_op, _bind_fft)


def _stream_op(name: str, tensors: Values, scalars: Values) -> Any:
    stride, padding, after, dilation, groups, start, padding_mode, activation, slope = scalars
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if after is not None:
        options["padding_after"] = after
    if name == stream_meta.FORWARD:
        options |= {"start": start, "padding_mode": padding_mode}
    if activation == "leaky_relu":
        options["negative_slope"] = slope
    if not torch.compiler.is_dynamo_compiling():
        _check_64_bits(name, stride=stride, padding=padding, dilation=dilation, groups=(groups,))
        _check_64_bits(name, padding=after)
    packet = getattr(ops, name)
    op = packet.padding if isinstance(padding, str) else packet.default
    return op(*tensors, **options, activation=activation)


def _bind_stream(name: str, tensors: Values, scalars: Values) -> Run:
    return stream.bind(stream_meta.resolve(name, signatures(tensors), *scalars[:-1]), scalars[-1], *tensors)


def stream_step(
    name: str,
    tensors: Values,
    stride: Sizes,
    padding: Any,
    dilation: Sizes,
    groups: int,
    start: str,
    padding_mode: str,
    activation: str | None,
    negative_slope: float,
) -> Any:
    """Either stream op. The layers call it too, and so spare a step of a few microseconds its keywords."""
    padding, after = (padding, None) if isinstance(padding, str) else _sides(name, padding, None)
    stride, dilation = _ints(name, "stride", stride), _ints(name, "dilation", dilation)
    groups, slope = (
        _int(name, "groups", groups),
        negative_slope if activation == "leaky_relu" else DEFAULT_SLOPE,
    )
    scalars = stride, padding, after, dilation, groups, start, padding_mode, activation, slope
    return shortcut.call(name, tensors, scalars, _stream_op, _bind_stream)


def stream_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    start: str = "zeros",
    padding_mode: str = "zeros",
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> tuple[Tensor, Tensor]:
    """Continue a 1d, 2d or 3d convolution by a chunk of any length, and return `(output, state)`.

    The first spatial dimension is time. A stream begins with max(span + 1 − stride, 0) frames, and T more
    give T // stride outputs. With a stride that is not `padding="causal"`, which begins with span frames.

    Args:
        state: the last call's, or None to begin. It holds raw input frames, and is not written.
        padding, padding_mode: as for `conv1d`, for the dimensions after time alone.
        start: the frames to begin with: "zeros", or "replicate" for copies of the stream's first.
    """
    tensors, options = (input, weight, bias, state), (start, padding_mode, activation, negative_slope)
    return stream_step("stream_conv", tensors, stride, padding, dilation, groups, *options)


def stream_conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> tuple[Tensor, Tensor]:
    """`stream_conv` for a transposed convolution: a frame gives stride outputs, as with "causal" padding."""
    tensors, options = (input, weight, bias, state), ("zeros", "zeros", activation, negative_slope)
    return stream_step("stream_conv_transpose", tensors, stride, padding, dilation, groups, *options)
