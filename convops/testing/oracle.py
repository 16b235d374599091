"""The float64 reference. It shares no code with the ops and calls no convolution: it sums tap by tap.

Every function is differentiable, so autograd through it gives the reference gradients. Arguments are
taken to be valid.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.cpu()
    if value.is_complex():
        return value.to(torch.complex128)
    return value.double() if value.is_floating_point() else value.long()


def _activated(z: Tensor, name: str | None, slope: float = 0.01) -> Tensor:
    formulas: dict[str | None, Callable[[], Tensor]] = {
        None: lambda: z,
        "relu": lambda: torch.where(z <= 0, 0, z),
        "relu6": lambda: torch.where(z <= 0, 0, torch.where(z >= 6, 6, z)),
        "leaky_relu": lambda: torch.where(z > 0, z, slope * z),
        "silu": lambda: z * z.sigmoid(),
        "swish": lambda: z * z.sigmoid(),
        "gelu": lambda: z * torch.erfc(-z / math.sqrt(2)) / 2,
        "gelu_tanh": lambda: z * (math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)).sigmoid(),
        "sigmoid": z.sigmoid,
        "tanh": z.tanh,
        "hardswish": lambda: torch.where(z <= -3, 0, torch.where(z >= 3, z, z * (z + 3) / 6)),
    }
    return formulas[name]()


def _each(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * rank if len(values) == 1 else values


def _pad(x: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Add zeros and then crop, so that a crop may remove more than the tensor had."""
    x = F.pad(x, [max(n, 0) for pair in reversed(pairs) for n in pair])
    for dim, (before, after) in enumerate(pairs, start=2):
        x = x.narrow(dim, min(max(-before, 0), x.shape[dim]), x.shape[dim] + min(before, 0) + min(after, 0))
    return x


def _taps(
    kernel: Sequence[int], counts: Sequence[int], stride: Any, dilation: Any
) -> Iterator[tuple[Any, Any]]:
    """Each tap's index into the weight, and the slice of a padded x that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        window = (
            slice(k * d, k * d + n * s, s) for k, n, s, d in zip(tap, counts, stride, dilation, strict=True)
        )
        yield (..., *tap), (..., *window)


def _framing(
    lengths: Any, counts: Any, kernel: Any, stride: Any, offset: Any, dilation: Any
) -> list[tuple[int, int]]:
    """The padding after which x starts at the first window and has room for all of them."""
    dims = zip(lengths, counts, kernel, stride, offset, dilation, strict=True)
    return [(o, n * s + (k - 1) * d - length - o) for length, n, k, s, o, d in dims]


def _grouped(tensor: Tensor, dim: int, groups: int) -> Tensor:
    return tensor.unflatten(dim, (groups, tensor.shape[dim] // groups))


def _finished(z: Tensor, bias: Any, residual: Any, activation: str | None, slope: float) -> Tensor:
    if bias is not None:
        z = z + bias.reshape(-1, *[1] * (z.dim() - 2))
    return _activated(z if residual is None else z + residual, activation, slope)


def conv_forward(
    input: Tensor, weight: Tensor, bias: Any, residual: Any, size: Any, stride: Any, offset: Any, dilation: Any,
    groups: int, channels_last: Any = None, activation: str | None = None, negative_slope: float = 0.01,
) -> Tensor:  # fmt: skip
    kernel = weight.shape[2:]
    x = _grouped(_pad(input, _framing(input.shape[2:], size, kernel, stride, offset, dilation)), 1, groups)
    w = _grouped(weight, 0, groups)
    y: Any = sum(
        torch.einsum("ngi...,goi->ngo...", x[at], w[tap]) for tap, at in _taps(kernel, size, stride, dilation)
    )
    return _finished(y.flatten(1, 2), bias, residual, activation, negative_slope)


def conv_adjoint(
    input: Tensor, weight: Tensor, bias: Any, residual: Any, size: Any, stride: Any, offset: Any, dilation: Any,
    groups: int, channels_last: Any = None, activation: str | None = None, negative_slope: float = 0.01,
) -> Tensor:  # fmt: skip
    kernel, counts = weight.shape[2:], input.shape[2:]
    pairs = _framing(size, counts, kernel, stride, offset, dilation)
    y, w = _grouped(input, 1, groups), _grouped(weight, 0, groups)
    x = y.new_zeros(len(y), groups, w.shape[2], *(n + sum(pair) for n, pair in zip(size, pairs, strict=True)))
    for tap, at in _taps(kernel, counts, stride, dilation):
        x[at] += torch.einsum("ngo...,goi->ngi...", y, w[tap])
    x = _pad(x.flatten(1, 2), [(-before, -after) for before, after in pairs])
    return _finished(x, bias, residual, activation, negative_slope)


def conv_weight_grad(
    input: Tensor,
    grad_output: Tensor,
    size: Any,
    stride: Any,
    offset: Any,
    dilation: Any,
    groups: int,
    *_: Any,
) -> Tensor:
    counts = grad_output.shape[2:]
    x = _grouped(_pad(input, _framing(input.shape[2:], counts, size, stride, offset, dilation)), 1, groups)
    y = _grouped(grad_output, 1, groups).flatten(3)
    taps = [
        torch.einsum("ngip,ngop->goi", x[at].flatten(3), y) for _, at in _taps(size, counts, stride, dilation)
    ]
    return torch.stack(taps, -1).flatten(0, 1).unflatten(-1, size)


def _gradients(outputs: Sequence[Tensor], grads: Sequence[Any], primals: Sequence[Any]) -> tuple[Tensor, ...]:
    total: Any = sum(
        (output * grad).sum() for output, grad in zip(outputs, grads, strict=True) if grad is not None
    )
    found = iter(
        torch.autograd.grad(
            total, [p for p in primals if p is not None], None, True, True, materialize_grads=True
        )
    )
    return tuple(total.new_empty(0) if primal is None else next(found) for primal in primals)


def _tracked(*tensors: Any) -> list[Any]:
    return [t if t is None or t.requires_grad else t.detach().requires_grad_() for t in tensors]


@torch.enable_grad()
def conv_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias: Any, *rest: Any
) -> tuple[Tensor, ...]:
    *shared, activation, slope, mask = rest
    primals = _tracked(input, weight, bias)
    output = conv_forward(*primals, None, grad_output.shape[2:], *shared, None, activation, slope)  # type: ignore
    return _gradients(
        [output], [grad_output], [p if wanted else None for p, wanted in zip(primals, mask, strict=True)]
    )


def _pairs(padding: Any, padding_after: Any, rank: int) -> list[Any]:
    if padding_after is not None:
        return list(zip(_each(padding, rank), _each(padding_after, rank), strict=True))
    return [_each(item, 2) for item in _each(0 if padding == "valid" else padding, rank)]


def _same(name: str, length: int, reach: int, stride: int) -> tuple[int, int]:
    total = max((math.ceil(length / stride) - 1) * stride + reach - length, 0)
    before = math.ceil(total / 2) if name == "same_lower" else math.floor(total / 2)
    return before, total - before


def _extended(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    if mode == "circular":
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        before, after = max(before, 0), max(after, 0)
    last = x.shape[dim] - 1
    index = torch.arange(-before, last + 1 + after)
    if mode == "reflect":
        index = last - (last - index.abs()).abs()
    return x.index_select(dim, index % (last + 1) if mode == "circular" else index.clamp(0, last))


def conv(
    input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1, *, padding_after: Any = None, padding_mode: str = "zeros", residual: Any = None, **epilogue: Any,
) -> Tensor:  # fmt: skip
    rank = weight.dim() - 2
    x = input if input.dim() == weight.dim() else input[None]
    stride, dilation = _each(stride, rank), _each(dilation, rank)
    reach = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    if padding in ("same", "same_lower", "causal"):
        pairs = [_same(padding, *dim) for dim in zip(x.shape[2:], reach, stride, strict=True)]
        pairs[0] = (reach[0] - 1, 0) if padding == "causal" else pairs[0]
    else:
        pairs = _pairs(padding, padding_after, rank)
    size = [
        (n + sum(pair) - r) // s + 1 for n, pair, r, s in zip(x.shape[2:], pairs, reach, stride, strict=True)
    ]
    offset = [before for before, _ in pairs]
    if padding_mode != "zeros":
        for dim, (before, after) in enumerate(pairs, start=2):
            x = _extended(x, dim, before, after, padding_mode)
        offset = [0] * rank
    y = conv_forward(
        x, weight, bias, residual, [max(n, 0) for n in size], stride, offset, dilation, groups, **epilogue
    )
    return y if input.dim() == weight.dim() else y[0]


def conv_transpose(
    input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1, dilation: Any = 1, *, padding_after: Any = None, residual: Any = None, **epilogue: Any,
) -> Tensor:  # fmt: skip
    rank = weight.dim() - 2
    y = input if input.dim() == weight.dim() else input[None]
    stride, dilation = _each(stride, rank), _each(dilation, rank)
    reach = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    if padding in ("same", "same_lower", "causal"):
        size = [n * s for n, s in zip(y.shape[2:], stride, strict=True)]
        offset = [_same(padding, *dim)[0] for dim in zip(size, reach, stride, strict=True)]
        offset[0] = 0 if padding == "causal" else offset[0]
    else:
        pairs = _pairs(padding, padding_after, rank)
        dims = zip(y.shape[2:], stride, reach, pairs, _each(output_padding, rank), strict=True)
        size = [(n - 1) * s + r - sum(pair) + extra for n, s, r, pair, extra in dims]
        offset = [before for before, _ in pairs]
    x = conv_adjoint(y, weight, bias, residual, size, stride, offset, dilation, groups, **epilogue)
    return x if input.dim() == weight.dim() else x[0]


def causal_forward(
    input: Tensor, weight: Tensor, bias: Any, initial_state: Any, cu_seqlens: Any, seq_idx: Any, dilation: int,
    activation: str | None, return_final_state: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, channels, length = input.shape
    span = dilation * (weight.shape[1] - 1)
    if cu_seqlens is not None:  # each sequence alone
        outputs, states = [input[..., :0]], [input.new_zeros(0, channels, span)]
        for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            state = None if initial_state is None else initial_state[i : i + 1]
            alone = causal_forward(
                input[..., start:end], weight, bias, state, None, None, dilation, activation, True
            )
            outputs.append(alone[0])
            states.append(alone[1])
        return torch.cat(outputs, 2), torch.cat(states) if return_final_state else input.new_empty(0)
    state = input.new_zeros(batch, channels, span) if initial_state is None else initial_state
    history = torch.cat([state[..., state.shape[2] - span :], input], 2)
    ids = torch.zeros(batch, length) if seq_idx is None else seq_idx
    z = torch.zeros_like(input)
    for k in range(weight.shape[1]):
        at = torch.arange(length) + k * dilation
        counts = (ids[:, (at - span).clamp(min=0)] == ids) & (ids >= 0)
        z = (
            z
            + torch.where(counts[:, None], history[..., k * dilation : k * dilation + length], 0)
            * weight[:, k, None]
        )
    output = torch.where((ids >= 0)[:, None], _finished(z, bias, None, activation, 0.01), 0)
    return output, history[..., length:] if return_final_state else input.new_empty(0)


@torch.enable_grad()
def causal_backward(grad_output: Tensor, grad_final_state: Any, *arguments: Any) -> tuple[Tensor, ...]:
    primals = _tracked(*arguments[:4])
    outputs = causal_forward(*primals, *arguments[4:], grad_final_state is not None)  # type: ignore
    return _gradients(outputs, (grad_output, grad_final_state), primals)


def causal_update(
    input: Tensor, state: Tensor, weight: Tensor, bias: Any, state_indices: Any, cache_seqlens: Any, dilation: int,
    activation: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    output, state, columns = torch.zeros_like(input), state.clone(), state.shape[2]
    for b in range(len(input)):
        row = b if state_indices is None else int(state_indices[b])
        if row < 0:
            continue
        oldest = 0 if cache_seqlens is None else int(cache_seqlens[b])
        history = state[row].roll(-oldest, 1)
        output[b] = causal_forward(
            input[b, None], weight, bias, history[None], None, None, dilation, activation, False
        )[0][0]
        newest = torch.cat([history, input[b]], 1)[:, input.shape[2] :] if columns else history
        state[row] = newest if cache_seqlens is None else newest.roll(oldest + input.shape[2], 1)
    return output, state


def causal_conv1d(
    input: Tensor, weight: Tensor, bias: Any = None, *, dilation: int = 1, activation: str | None = None,
    initial_state: Any = None, return_final_state: bool = False, cu_seqlens: Any = None, seq_idx: Any = None,
) -> Any:  # fmt: skip
    states = (initial_state, cu_seqlens, seq_idx)
    results = causal_forward(
        input, weight.flatten(1), bias, *states, dilation, activation, return_final_state
    )
    return results if return_final_state else results[0]


def causal_conv1d_update(
    input: Tensor, state: Tensor, weight: Tensor, bias: Any = None, *, dilation: int = 1, activation: str | None = None,
    state_indices: Any = None, cache_seqlens: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tokens = input if input.dim() == 3 else input[..., None]
    output, state = causal_update(
        tokens, state, weight.flatten(1), bias, state_indices, cache_seqlens, dilation, activation
    )
    return output.reshape(input.shape), state


def fft_conv1d(
    input: Tensor, weight: Tensor, *, circular: bool = False, pre_gate: Any = None, post_gate: Any = None
) -> Tensor:
    x, length = input if pre_gate is None else input * pre_gate, input.shape[2]
    delayed = (x.roll(k, 2) if circular else F.pad(x, (k, 0))[..., :length] for k in range(weight.shape[1]))
    y: Any = sum(copy * weight[:, k, None] for k, copy in enumerate(delayed))
    return y if post_gate is None else y * post_gate


def op_name(op: Any) -> str:
    """The name of an op given as a string, a convops function, or one of `torch.ops.convops`."""
    return str(op if isinstance(op, str) else op.__name__).partition(".")[0]


_REFERENCES: dict[str, Callable[..., Any]] = {
    **{f"conv{rank}d": conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": conv_transpose for rank in (1, 2, 3)},
    **{
        function.__name__: function
        for function in (
            conv_forward, conv_adjoint, conv_weight_grad, conv_backward, causal_forward, causal_backward,
            causal_update, causal_conv1d, causal_conv1d_update, fft_conv1d,
        )
    },
}  # fmt: skip


def reference(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `op(*args, **kwargs)` should give, on the CPU in float64 (or complex128, or int64).

    `op` is a convops function, one of `torch.ops.convops`, or a name. The result is differentiable with
    respect to the arguments. An update leaves its state alone and returns `(output, new_state)`.
    """
    name = op_name(op)
    if name not in _REFERENCES:
        raise ValueError(f"reference: {name!r} is not one of {', '.join(_REFERENCES)}")
    result = _REFERENCES[name](
        *map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()}
    )
    is_op = not isinstance(op, str) and hasattr(
        op, "redispatch" if hasattr(op, "overloadpacket") else "overloads"
    )
    if name == "causal_conv1d" and is_op and isinstance(result, Tensor):
        return result, result.new_empty(0)
    return result
