"""What emulation cannot show: graph capture, side streams, measured selection, and a huge tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops import functional
from convops.core import layout
from convops.core.problem import Ints
from convops.testing import reference
from convops.testing.compare import assert_near, bound, tensors_in
from convops.tools.report.rig import GIB, Rig
from convops.tools.workers import Job, Skip

_HUGE_GIBIBYTES = 13  # an input, an output and a gradient of 4 each, and workspace


class Probe(NamedTuple):
    """A call whose output has its input's shape, and the families of any device that it is given to."""

    op: str
    sample: Ints
    weight: Ints
    channels_last: bool
    options: dict[str, Any]
    families: tuple[str, ...]

    @property
    def updates(self) -> bool:
        return self.op.endswith("update")

    @property
    def has_bias(self) -> bool:
        return self.op != "fft_conv1d"

    def empty(self, batch: int, rig: Rig, dtype: torch.dtype) -> Tensor:
        return layout.allocate(layout.dense((batch, *self.sample), dtype, self.channels_last), rig.device)

    def tensors(self, rig: Rig, dtype: torch.dtype) -> list[Tensor]:
        """The gradient of the output, and then the arguments."""
        grad, x = (self.empty(2, rig, dtype).copy_(torch.randn(2, *self.sample)) for _ in range(2))
        shapes = [(2, *self.weight)] * self.updates + [self.weight] + [self.weight[:1]] * self.has_bias
        return [grad, x, *(rig.target.randn(*shape, dtype=dtype) for shape in shapes)]

    def step(self, tensors: Sequence[Tensor], op: Callable[..., Any] | None = None) -> list[Tensor]:
        """The output, and then the new state or the gradients."""
        grad, *leaves = (t.detach().requires_grad_(not self.updates) for t in tensors)
        results = tensors_in((op or getattr(functional, self.op))(*leaves, **self.options))
        if self.updates:
            return [*results, leaves[1]][:2]  # the reference returns the state, and the op writes it
        return [*results, *torch.autograd.grad(results, leaves, grad.detach())]

    def assert_right(self, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        expected = self.step([t.cpu().double() for t in tensors], functools.partial(reference, self.op))
        for i, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_near(got, wanted, bound(got.dtype, gradient=i > 0), f"result {i}")


def _same(groups: int) -> dict[str, Any]:
    return {"padding": "same", "groups": groups}


_PROBES = (
    Probe("causal_conv1d", (64, 256), (64, 4), True, {}, ("causal", "vector")),
    Probe("causal_conv1d_update", (64,), (64, 4), False, {}, ("causal",)),
    Probe("conv1d", (16, 1024), (16, 1, 3), False, _same(16), ("depthwise1d",)),
    Probe("conv1d", (8, 2048), (8, 1, 31), False, _same(8), ("banded",)),
    Probe("fft_conv1d", (16, 256), (8, 200), False, {}, ("long",)),
    Probe("conv2d", (64, 16, 16), (64, 1, 3, 3), True, _same(64), ("depthwise", "vector")),
    Probe("conv2d", (16, 32, 32), (16, 16, 3, 3), True, _same(1), ("gemm", "direct", "aten")),
)


def _runtime(rig: Rig) -> Any:
    if not rig.target.emulated:
        return torch.cuda
    from convops.testing.cuda import streams

    return streams.runtime()


def _refill(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, new in zip(tensors, values, strict=True):
        tensor.copy_(new)


def _captured(rig: Rig, probe: Probe) -> None:
    cuda, tensors = _runtime(rig), probe.tensors(rig, rig.dtype)
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        for _ in range(2):  # the first builds the kernels, and the second takes the path of repeated calls
            probe.step(tensors)
    cuda.current_stream().wait_stream(side)
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        results = probe.step(tensors)
    for _ in range(2):
        values = probe.tensors(rig, rig.dtype)
        _refill(tensors, values)
        graph.replay()
        probe.assert_right(results, values)


def _on_a_side_stream(rig: Rig, probe: Probe) -> None:
    """The stream gets its values late, so a kernel that ran on another would read the old ones."""
    cuda, tensors, values = _runtime(rig), probe.tensors(rig, rig.dtype), probe.tensors(rig, rig.dtype)
    ballast = torch.ones(1 if rig.target.emulated else 2**26, device=rig.device)
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    # A first call loads code and takes memory, and may wait for the device in doing so.
    for stream in (side, cuda.current_stream()):
        with cuda.stream(stream):
            probe.step(tensors)
        stream.synchronize()
    with cuda.stream(side):
        for _ in range(200):
            ballast.neg_()
        _refill(tensors, values)
        results = probe.step(tensors)
    side.synchronize()
    probe.assert_right(results, values)


def _measured(rig: Rig, probe: Probe) -> None:
    tensors = probe.tensors(rig, rig.dtype)
    torch.backends.cudnn.benchmark = True
    try:
        probe.assert_right(probe.step(tensors), tensors)
    finally:
        torch.backends.cudnn.benchmark = False


def _huge(rig: Rig, probe: Probe) -> dict[str, int]:
    """All samples but the first and the last are zero, so those two give the reference all that it needs."""
    if not rig.quick and rig.memory < _HUGE_GIBIBYTES * GIB:
        raise Skip(f"it takes {_HUGE_GIBIBYTES} GiB, and there are {rig.memory / GIB:.1f} to spare")
    dtype = rig.dtype if rig.dtype.itemsize == 2 else torch.float16
    _, ends, *rest = probe.tensors(rig, dtype)
    x = probe.empty(3 if rig.quick else 2**31 // math.prod(probe.sample) + 2, rig, dtype).zero_()
    _refill((x[0], x[-1]), ends.unbind())
    output, grad_input, *others = probe.step([x, x, *rest])
    at_ends = [torch.stack([t[0].cpu(), t[-1].cpu()]) for t in (output.detach(), grad_input)]
    probe.assert_right([*at_ends, *others], [ends, ends, *rest])
    return {"elements": x.numel()}


def jobs(rig: Rig) -> Iterator[Job]:
    pairs = [(probe, family) for probe in _PROBES for family in probe.families if family in rig.families]
    pairs = pairs[:2] if rig.quick else pairs
    if rig.target.backend == "cuda":
        for stage, function in (("graph capture", _captured), ("side streams", _on_a_side_stream)):
            for probe, family in pairs:
                yield Job(stage, f"{family}, {probe.op}", rig.work(function, probe, kernel=family))
        for probe in [probe for probe in _PROBES if not probe.updates][: 1 if rig.quick else None]:
            yield Job("measured selection", f"{probe.op} {probe.weight}", rig.work(_measured, probe))
    for probe, family in pairs:
        if rig.families[family] == "native" and not probe.updates:
            work = rig.work(_huge, probe, kernel=family)
            yield Job(
                "huge tensors", f"{family}, {probe.op}", work, rig.width(0 if rig.quick else _HUGE_GIBIBYTES)
            )
