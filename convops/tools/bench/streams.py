"""One step of a stream, beside the cache of concatenations that models write by hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convops import functional, nn, streaming
from convops.core import geometry, layout
from convops.tools.bench.cases import OURS, STOCK, Case


class Layer(NamedTuple):
    """An ELU comes between each two."""

    inputs: int
    outputs: int
    taps: tuple[int, ...]
    stride: int = 1  # in time
    transposed: bool = False
    adds: bool = False  # whether it ends a residual block of two layers


def _ours(layer: Layer, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    step: Any = functional.stream_conv_transpose if layer.transposed else functional.stream_conv
    return step(*tensors, stride=(layer.stride, *[1] * (len(layer.taps) - 1)))


def _idiom(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """It lets go of each copy as soon as it can, and makes none that a layer does not need."""
    rank, held, length = len(layer.taps), cache.shape[2], x.shape[2]
    if held:
        x = torch.cat([cache, x], 2)
        cache = x[:, :, -held:].clone()
    if rank > 1:
        x = F.pad(x, [k // 2 for k in layer.taps[:0:-1] for _ in range(2)])
    stride = (layer.stride, *[1] * (rank - 1))
    if layer.transposed:
        y = getattr(F, f"conv_transpose{rank}d")(x, weight, bias, stride)
        return y[:, :, held * layer.stride : (held + length) * layer.stride], cache
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride), cache


def case(
    layers: Sequence[Layer], size: tuple[int, ...], last: bool, device: torch.device, dtype: torch.dtype
) -> Case:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return layout.arranged((torch.randn(shape, generator=generator) * scale).to(device, dtype), last)

    def tensors(layer: Layer) -> tuple[Tensor, ...]:
        channels = (layer.outputs, layer.inputs)[:: -1 if layer.transposed else 1]
        held = geometry.history(layer.taps[0] - 1, layer.stride, layer.transposed)
        weight = random(*channels, *layer.taps, scale=(layer.inputs * math.prod(layer.taps)) ** -0.5)
        return weight, random(layer.outputs), random(1, layer.inputs, held, *size[1:])

    operands = [tensors(layer) for layer in layers]

    def step(convolve: Callable[..., tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        states, earlier = [], x  # the new states count towards the peak
        for at, layer in enumerate(layers):
            y, state = convolve(layer, F.elu(x) if at else x, *operands[at])
            earlier, x = x, y + earlier if layer.adds else y
            states.append(state)
        return x

    contenders: dict[str, Any] = {OURS: partial(step, _ours), STOCK: partial(step, _idiom)}
    return Case((random(1, layers[0].inputs, *size),), contenders, None, trains=False)


class _Cached(torch.nn.Module):
    """A layer with the same weights and a cache, as models write it by hand."""

    def __init__(self, layer: nn.StreamConv1d) -> None:
        super().__init__()
        self.conv = torch.nn.Conv1d(layer.in_channels, layer.out_channels, layer.kernel_size[0]).to(
            layer.weight
        )
        self.conv.load_state_dict(layer.state_dict())
        self.cache = layer.weight.new_zeros(1, layer.in_channels, layer.kernel_size[0] - 1)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.cache, x], 2)
        self.cache = x[..., -self.cache.shape[2] :]
        return self.conv(x)  # type: ignore[no-any-return]


@torch.no_grad()
def speech(depth: int, channels: int, compiled: bool, device: torch.device, dtype: torch.dtype) -> Case:
    """Small layers at one frame a step, with all that a call of a stream or of a module costs."""
    layers = [nn.StreamConv1d(channels, channels, 3, device=device, dtype=dtype) for _ in range(depth)]
    ours: Any = torch.nn.Sequential(*layers).requires_grad_(False)
    stock: Any = torch.nn.Sequential(*map(_Cached, layers)).requires_grad_(False)
    if compiled:
        torch.compiler.reset()
        ours, stock = (torch.compile(model, dynamic=False) for model in (ours, stock))
    contenders = {OURS: streaming.stream(ours), STOCK: stock}
    frame = torch.randn(1, channels, 1, device=device, dtype=dtype)
    for step in contenders.values():  # until its states hold this frame alone, and all calls give the same
        for _ in range(2 * depth):
            step(frame)
    return Case((frame,), contenders, None, trains=False)


def _block(channels: int) -> list[Layer]:
    return [Layer(channels, channels // 2, (3,)), Layer(channels // 2, channels, (1,), adds=True)]


def _mimi() -> tuple[list[Layer], list[Layer]]:
    """The convolutions of its encoder and of its decoder, as transformers configures them."""
    encoder, decoder = [Layer(1, 64, (7,))], [Layer(64, 1, (3,))]
    for channels, stride in ((64, 4), (128, 5), (256, 6), (512, 8)):
        encoder += [*_block(channels), Layer(channels, 2 * channels, (2 * stride,), stride)]
        decoder[:0] = [Layer(2 * channels, channels, (2 * stride,), stride, True), *_block(channels)]
    return [*encoder, Layer(1024, 512, (3,))], [Layer(512, 1024, (7,)), *decoder]


def suite(device: torch.device) -> dict[str, Any]:
    """Mimi steps 80 ms. Wan's decoder ends on 4 frames of 480 × 832, of which a CPU takes a sixteenth."""
    (encoder, decoder), cube = _mimi(), (3, 3, 3)
    frames = (4, 120, 208) if device.type == "cpu" else (4, 480, 832)
    return {
        "speech_step": partial(speech, 10, 32, False),
        "speech_step_compiled": partial(speech, 10, 32, True),
        "mimi_encoder": partial(case, encoder, (1920,), False),
        "mimi_decoder": partial(case, decoder, (2,), False),
        "wan_4_frames": partial(case, [Layer(96, 96, cube)], frames, False),
        "wan_4_frames_last": partial(case, [Layer(96, 96, cube)], frames, True),
        "wan_1_frame": partial(case, [Layer(384, 384, cube)], (1, 60, 104), False),
    }
