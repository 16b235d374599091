"""What is timed: a call of ours, and the same computation as each peer's users write it."""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convops import functional
from convops.core import layout
from convops.core.activations import ACTIVATIONS, DEFAULT_SLOPE, canonical
from convops.testing import reference
from convops.tools.bench.workloads import Workload

OURS, STOCK = "convops", "stock"
Function = Callable[..., Tensor]


@dataclasses.dataclass
class Case:
    """Every contender maps `tensors`, of which the first is the input, to the same output."""

    tensors: tuple[Any, ...]
    contenders: dict[str, Function]
    # The float64 result for one sample of the batch. Where there is none, stock's result stands in.
    expected: Function | None
    flops: int = 0  # of the forward pass
    kinked: bool = False  # whether an activation's derivative jumps
    batched: tuple[int, ...] = (0,)  # which tensors have a batch dimension
    state: int | None = None  # which tensor is written in place; such a case has no backward
    trains: bool = True
    unchecked: tuple[str, ...] = ()  # contenders that do another job, and are only timed


def _activated(z: Tensor, name: str | None, slope: float = DEFAULT_SLOPE) -> Tensor:
    return z if (name := canonical(name)) is None else ACTIVATIONS[name].apply(z, slope)


def _stock_convolution(row: Workload) -> Function:
    conv = getattr(F, f"conv{'_transpose' if row.transposed else ''}{row.rank}d")
    symmetric = all(before == after >= 0 for before, after in row.padding)
    flat = [amount for pair in row.padding[::-1] for amount in pair]
    options: dict[str, Any] = {"stride": row.stride, "dilation": row.dilation, "groups": row.groups}
    if row.transposed:
        options["output_padding"] = row.output_padding
    if symmetric:
        options["padding"] = [before for before, _ in row.padding]

    def stock(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if row.padding_mode != "zeros":
            z = conv(F.pad(x, flat, row.padding_mode), weight, bias, **options | {"padding": 0})
        elif symmetric:
            z = conv(x, weight, bias, **options)
        elif _is_causal(row):  # as sequence models write it
            z = conv(x, weight, bias, padding=row.padding[0][0], **options)[..., : x.shape[2]]
        elif not row.transposed:
            z = conv(F.pad(x, flat), weight, bias, **options)
        elif min(flat) >= 0:
            z = conv(x, weight, bias, **options)
            z = z[(..., *(slice(before, -after or None) for before, after in row.padding))]
        else:
            z = F.pad(conv(x, weight, None, **options), [-amount for amount in flat])
            z = z if bias is None else z + bias.view(-1, *[1] * row.rank)
        return _activated(z, row.activation, row.negative_slope)

    return stock


def _is_causal(row: Workload) -> bool:
    depthwise = row.weight[:2] == (row.groups, 1) and not row.transposed and row.padding_mode == "zeros"
    return depthwise and row.stride == row.dilation == (1,) and row.padding == ((row.weight[2] - 1, 0),)


def _installed(module: str, name: str) -> Any:
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None
    return None if found.__module__.startswith("convops") else found  # our own drop-in is no peer


def _causal_libraries(device: torch.device, activation: str | None) -> dict[str, Function]:
    peers: dict[str, Function] = {}
    if device.type != "cuda" or canonical(activation) not in (None, "silu"):
        return peers
    if cuda := _installed("causal_conv1d", "causal_conv1d_fn"):
        peers["causal-conv1d"] = lambda x, w, b: cuda(x, w.flatten(1), b, activation=activation)
    if fla := _installed("fla.modules.convolution", "causal_conv1d"):
        peers["fla-core"] = lambda x, w, b: fla(x.mT, w.flatten(1), b, activation=activation)[0].mT
    return peers


def flops(row: Workload) -> int:
    op, args, kwargs = row.call("meta", torch.float32)
    positions = row.x[2:] if row.transposed else op(*args, **kwargs).shape[2:]
    return 2 * row.x[0] * math.prod(positions) * math.prod(row.weight)


def convolution(row: Workload, device: torch.device, dtype: torch.dtype, causal_op: bool = False) -> Case:
    op, args, kwargs = row.call(device, dtype)
    if causal_op:
        op, kwargs = functional.causal_conv1d, {"activation": row.activation}
    contenders: dict[str, Function] = {
        OURS: lambda *tensors: op(*tensors, **kwargs),
        STOCK: _stock_convolution(row),
    }
    if _is_causal(row):
        contenders |= _causal_libraries(device, row.activation)
    kinked = row.activation in ("relu", "relu6", "leaky_relu", "hardswish")
    return Case(args, contenders, lambda *tensors: reference(op, *tensors, **kwargs), flops(row), kinked)


def packed(row: Workload, device: torch.device, dtype: torch.dtype, sequences: int) -> Case:
    """One row of tokens that holds sequences of unequal lengths. Stock runs them one by one."""
    _, args, _ = row.call(device, dtype)
    edges = [round(row.x[2] * (i / sequences) ** 1.5) for i in range(sequences + 1)]
    lengths = [end - start for start, end in itertools.pairwise(edges)]
    offsets = torch.tensor(edges, dtype=torch.int32, device=device)
    kwargs: dict[str, Any] = {"activation": row.activation, "cu_seqlens": offsets}
    alone = _stock_convolution(row)

    def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([alone(part, weight, bias) for part in x.split(lengths, 2)], 2)

    contenders: dict[str, Function] = {
        OURS: lambda *tensors: functional.causal_conv1d(*tensors, **kwargs),
        STOCK: stock,
    }
    if device.type == "cuda" and (cuda := _installed("causal_conv1d", "causal_conv1d_fn")):
        ids = torch.repeat_interleave(offsets.diff())[None].int()
        contenders["causal-conv1d"] = lambda x, w, b: cuda(x, w.flatten(1), b, ids, activation=row.activation)
    if device.type == "cuda" and (fla := _installed("fla.modules.convolution", "causal_conv1d")):
        contenders["fla-core"] = lambda x, w, b: fla(x.mT, w.flatten(1), b, **kwargs)[0].mT
    return Case(args, contenders, lambda *tensors: reference("causal_conv1d", *tensors, **kwargs), flops(row))


def random_tensors(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)


def decode(batch: int, channels: int, device: torch.device, dtype: torch.dtype, width: int = 4) -> Case:
    def stock(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        history = torch.cat([state, x[..., None]], 2)
        state.copy_(history[..., 1:])
        return F.silu(F.conv1d(history, weight[:, None], bias, groups=channels)[..., -1])

    contenders: dict[str, Function] = {
        OURS: lambda *tensors: functional.causal_conv1d_update(*tensors, activation="silu"),
        STOCK: stock,
    }
    if device.type == "cuda" and (cuda := _installed("causal_conv1d", "causal_conv1d_update")):
        contenders["causal-conv1d"] = lambda *tensors: cuda(*tensors, activation="silu")
    tensors = random_tensors(
        device, dtype, (batch, channels), (batch, channels, width), (channels, width), (channels,)
    )
    return Case(
        tensors,
        contenders,
        lambda *tensors: reference("causal_conv1d_update", *tensors, activation="silu")[0],
        2 * batch * channels * width,
        batched=(0, 1),
        state=1,
    )


def stock_fft(
    x: Tensor, weight: Tensor, *, pre_gate: Tensor, post_gate: Tensor, skip: Tensor | None = None
) -> Tensor:
    """`fft_conv1d` as Hyena's code has it."""
    u, size = x * pre_gate, 2 * x.shape[2]
    z = torch.fft.irfft(torch.fft.rfft(u.float(), size) * torch.fft.rfft(weight.float(), size))[
        ..., : size // 2
    ]
    return (z if skip is None else z + skip[:, None] * u).to(x.dtype) * post_gate


def fft(
    shape: tuple[int, int, int],
    device: torch.device,
    dtype: torch.dtype,
    taps: int = 0,
    channels_last: bool = False,
) -> Case:
    """The filter is as long as the input. One of fewer `taps` is also timed on `causal_conv1d`."""

    def gated(op: Function) -> Function:
        return lambda x, weight, pre, post: op(x, weight, pre_gate=pre, post_gate=post)

    contenders = {OURS: gated(functional.fft_conv1d), STOCK: gated(stock_fft)}
    if taps:
        contenders["causal_conv1d"] = gated(
            lambda x, w, **gates: functional.causal_conv1d(x, w.flip(1), **gates)
        )
    tensors = random_tensors(device, dtype, shape, (shape[1], taps or shape[2]), shape, shape)
    # It has no reference, which would sum thousands of taps one by one.
    return Case(tuple(layout.arranged(t, channels_last) for t in tensors), contenders, None)
