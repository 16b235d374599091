"""A whole model, in each way of adopting convops, beside the stock model run the same way."""

from __future__ import annotations

import copy
import functools
import operator
import os
import re
import statistics
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convops import compiler, conversion, functional
from convops.compiler import torch_private
from convops.core import layout
from convops.testing.compare import assert_near, bound
from convops.tools.bench import peers, timing
from convops.tools.bench.cases import OURS, STOCK
from convops.tools.bench.measure import TRAINING
from convops.tools.bench.networks import Hyena, Network

INDUCTOR = "Inductor"
# Each way of ours, and the stock model that it is held against.
WAYS = {"backend": INDUCTOR, "converted": INDUCTOR, "eager faster": STOCK, OURS: STOCK}
OVER_ONNX = "backend, over ONNX Runtime"
_CONVOLUTION = re.compile(r"aten::convolution(_backward)?$|mkldnn::_convolution|convops(_private)?::")
_GPU_BATCHES = 16


class Model(NamedTuple):
    stock: nn.Module
    input: Tensor


def build(network: Network, channels_last: bool, device: torch.device, dtype: torch.dtype) -> Model:
    torch.manual_seed(0)
    batch, *rest = network.input
    input = torch.randn(batch * (1 if device.type == "cpu" else _GPU_BATCHES), *rest).to(device, dtype)
    stock: Any = network.build().to(device, dtype)
    if channels_last and input.dim() > 3:
        stock.to(memory_format=torch.channels_last if input.dim() == 4 else torch.channels_last_3d)
    return Model(stock, layout.arranged(input, channels_last))


def _converted(stock: nn.Module, layers: str) -> nn.Module:
    twin = copy.deepcopy(stock)
    conversion.convert(twin, layers=layers)
    for block in twin.modules():
        if isinstance(block, Hyena):
            block.convolve = functional.fft_conv1d
    return twin


def _step(model: Any, input: Tensor, grad: Tensor | None) -> timing.Work:
    def work() -> list[Tensor]:
        with torch.set_grad_enabled(grad is not None):
            output = model(input)
        if grad is None:
            return [output]
        model.zero_grad()
        output.backward(grad)
        return [output, *(p.grad for p in model.parameters() if p.grad is not None)]

    return work


def _check(name: str, results: list[Tensor], expected: list[Tensor]) -> None:
    """Against stock, loosely: rounding builds up over the layers, and moves values across kinks."""
    limit = 10 * bound(torch.float16 if results[0].is_cuda else results[0].dtype, gradient=False)
    assert_near(results[0], expected[0], max(limit, 1e-3), f"{name}'s output")
    if len(results) > 1:
        found, wanted = (torch.cat([t.flatten() for t in tensors[1:]]) for tensors in (results, expected))
        assert_near(found, wanted, 0.1, f"{name}'s gradients")


def _share_of_convolutions(work: timing.Work, device: torch.device) -> float:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
    activities = [torch.profiler.ProfilerActivity.CPU] if device.type == "cpu" else None
    with torch.profiler.profile(activities=activities) as profile, torch.profiler.record_function("whole"):
        for _ in range(3):
            work()
    whole = inside = 0.0
    for event in profile.events() or ():
        own = event.self_cpu_time_total if device.type == "cpu" else event.self_device_time_total
        while event is not None and not _CONVOLUTION.match(event.name):
            event = event.cpu_parent
        whole, inside = whole + own, inside + own * (event is not None)
    return inside / whole if whole else 0.0


@functools.cache
def _start_inductor(device: torch.device, mode: str) -> None:
    """What a process pays at its first compile must not count against the first contender."""
    tiny, input = (
        nn.Sequential(nn.Conv2d(2, 2, 1), nn.ELU()).to(device),
        torch.ones(1, 2, 2, 2, device=device),
    )
    _step(torch.compile(tiny), input, input if mode == TRAINING else None)()


def measure(model: Model, mode: str, built: Collection[str], budget: float) -> dict[str, Any]:
    """The record of frozen inference, or of a training step's gradients, beside the peers in `built`."""
    compiled = peers.COMPILE in built
    stock, input = model.stock.train(mode == TRAINING), model.input
    contenders: dict[str, Any] = {
        OURS: _converted(stock, "all"),
        STOCK: stock,  # each peer takes its turn between the two that it is held against
        "eager faster": _converted(stock, "faster"),
    }
    if compiled:
        _start_inductor(input.device, mode)
        torch.compiler.reset()
        contenders["backend"] = torch.compile(stock, backend=compiler.backend, dynamic=False)
        contenders[INDUCTOR] = torch.compile(stock, dynamic=False)
        contenders["converted"] = torch.compile(contenders[OURS], dynamic=False)
        if peers.ONNX in built and mode != TRAINING:
            contenders[peers.ONNX] = peers.in_onnx_runtime(stock, input)
    with torch.no_grad():
        grad = torch.randn_like(stock(input)) if mode == TRAINING else None
    works = {name: _step(contender, input, grad) for name, contender in contenders.items()}
    expected, first_calls = works[STOCK](), {}
    for name, work in works.items():
        began = time.perf_counter()
        # As an option of torch.compile, freezing would come too late for Dynamo, which picks the constants.
        with torch_private.config().patch(freezing=mode != TRAINING):
            results = work()
        first_calls[name] = time.perf_counter() - began
        _check(name, results, expected)
    samples = timing.rounds(works, input.device, budget)
    seconds = {name: statistics.median(values) for name, values in samples.items()}
    # Within a round the machine is much the same, so each gives a ratio of its own.
    ratios = {
        name: statistics.median(map(operator.truediv, samples[peer], samples[name]))
        for name, peer in WAYS.items()
        if name in samples
    }
    if peers.ONNX in samples:
        ratios[OVER_ONNX] = statistics.median(map(operator.truediv, samples[peers.ONNX], samples["backend"]))
    record: dict[str, Any] = {
        "seconds": seconds[OURS],
        "peers": {STOCK: {"seconds": seconds[STOCK], "speedup": ratios[OURS]}},
        "ways": {name: {"seconds": seconds[name]} for name in works},
        "ratios": ratios,
    }
    for name in (INDUCTOR, "backend") if compiled else ():
        record["ways"][name]["share_of_convolutions"] = _share_of_convolutions(works[name], input.device)
    if torch.compiler.config.force_disable_caches:  # or each contender would find the kernels of the last
        for name, way in record["ways"].items():
            way["compile_seconds"] = first_calls[name]
    return record
