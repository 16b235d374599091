"""The static figures of each primitive of a call, helper launches included."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from convops import cuda, diagnostics, functional
from convops.core import family, layout, problem, settings
from convops.core.family import Launch
from convops.core.problem import Problem, Spec
from convops.cuda.launch import KernelLaunch, Tensors
from convops.dispatch import selection
from convops.testing.cuda import Compiler
from convops.testing.cuda.memory import base_address
from convops.tools.bench.workloads import Workload
from convops.tools.inspection.calls import Mixer
from convops.tools.inspection.cards import CARDS
from convops.tools.inspection.launches import Bytes, LaunchReport
from convops.tools.inspection.traffic import Region


def _index_values(name: str, spec: Spec, p: Any) -> Any:
    """The bytes of a typical index tensor: sequences of mixed lengths, each with a state row of its own."""
    values, ramp = torch.zeros(spec.extent, dtype=spec.dtype), torch.arange(spec.shape[-1])
    typical: dict[str, Any] = dict.fromkeys(("state_indices", "write_indices"), ramp)
    typical |= {"has_initial_state": True, "parents": ramp - 1}
    typical["cu_seqlens"] = (ramp / max(len(ramp) - 1, 1)) ** 1.5 * p.input.shape[2]
    values.as_strided(spec.shape, spec.strides)[...] = typical.get(name, 0)
    return values.numpy()


class Recorder(Compiler):
    """Compiles launches, and keeps what a walk of each needs."""

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self.reports: list[LaunchReport] = []
        self.scratch_bytes = 0
        self._tensors: list[tuple[Tensor, Region]] = []

    def name(self, tensor: Tensor, name: str, contents: Any = None) -> None:
        self._tensors.append((tensor, Region(name, tensor.untyped_storage().nbytes(), contents)))

    def note_scratch(self, tensor: Tensor) -> None:
        self.scratch_bytes += tensor.nbytes
        self.name(tensor, "scratch")

    def _region(self, parameter: str, tensor: Tensor) -> Region:
        known = (region for other, region in self._tensors if layout.share_storage(tensor, other))
        return next(known, Region(parameter, tensor.untyped_storage().nbytes()))

    def launch(self, launch: KernelLaunch, tensors: Tensors) -> None:
        super().launch(launch, tensors)
        named = list(zip(launch.pointers, tensors, strict=True))
        regions = [None if tensor is None else self._region(name, tensor) for name, tensor in named]
        addresses = [
            None if tensor is None else base_address(slot) + tensor.storage_offset() * tensor.itemsize
            for slot, tensor in enumerate(tensors)
        ]
        arguments = self.variant(launch, tensors).runtime_values((*addresses, *launch.scalars))
        self.reports.append(LaunchReport(*self.launches[-1], arguments, regions, self.target))


def _bytes(spec: Spec | None) -> int:
    if spec is None:
        return 0
    sizes = [size for size, stride in zip(spec.shape, spec.strides, strict=True) if stride]
    return math.prod(sizes) * spec.dtype.itemsize


@dataclasses.dataclass
class Report:
    """One primitive. Nothing is compiled until a figure needs it. A vendor's family has no launches."""

    op: str
    problem: Problem
    family: str
    target: str
    launch: Launch | None

    @functools.cached_property
    def _recorder(self) -> Recorder:
        recorder, p = Recorder(self.target), self.problem
        tensors: list[Any] = []
        for name, spec in zip(p.OPERANDS + p.RESULTS, p.operands + p.results, strict=True):
            tensors.append(None if spec is None else layout.allocate(spec, torch.device("meta")))
            if spec is not None:
                indices = None if spec.dtype.is_floating_point else _index_values(name, spec, p)
                recorder.name(tensors[-1], name, indices)
        if self.launch is not None:
            with settings.changed(emulator=recorder):
                self.launch(*tensors)
        return recorder

    @property
    def launches(self) -> list[LaunchReport]:
        return self._recorder.reports

    @property
    def main(self) -> LaunchReport:
        """The launch that executes the most instructions."""
        return max(self.launches, key=lambda launch: sum(launch.counts.instructions.values()))

    @property
    def outputs(self) -> int:
        """The elements of the output. An op that takes grad_output counts those, as its forward does."""
        p: Any = self.problem
        return int((p.grad_output if "grad_output" in p.OPERANDS else p.output).numel)

    @property
    def minimum_bytes(self) -> int:
        """Each operand read once, and each result written once."""
        return sum(map(_bytes, self.problem.operands + self.problem.results))

    @property
    def budget(self) -> float:
        """The instructions per output that the card can issue while it moves the minimum bytes."""
        return CARDS[self.target].instructions_per_byte * self.minimum_bytes / self.outputs

    @property
    def instruction_mix(self) -> dict[str, float]:
        """Instructions per output by opcode, the commonest first."""
        mix: dict[str, float] = {}
        for launch in self.launches:
            for name, count in launch.counts.instructions.items():
                opcode = name.partition(".")[0]
                mix[opcode] = mix.get(opcode, 0) + count / self.outputs
        return dict(sorted(mix.items(), key=lambda item: -item[1]))

    @property
    def instructions_per_output(self) -> float:
        return sum(self.instruction_mix.values())

    def _flows(self, *tensors: str) -> Iterator[Bytes]:
        for launch in self.launches:
            for name, flow in (*launch.counts.loads.items(), *launch.counts.stores.items()):
                if name in tensors or not tensors:
                    yield flow

    def requested(self, *tensors: str) -> float:
        """The bytes that warps ask for, of these tensors (by default all), over the op's minimum."""
        return sum(flow.requested for flow in self._flows(*tensors)) / self.minimum_bytes

    def distinct(self, *tensors: str) -> float:
        """Likewise for the bytes that would reach the L2 cache if no program fetched a sector twice."""
        return sum(flow.distinct for flow in self._flows(*tensors)) / self.minimum_bytes

    def share_at(self, bits: int, *tensors: str) -> float:
        """The share of these tensors' requested bytes that move at least `bits` at a time."""
        flows = list(self._flows(*tensors))
        wide = sum(size for flow in flows for width, size in flow.by_width.items() if width >= bits)
        return wide / max(1, sum(flow.requested for flow in flows))

    @property
    def extra_memory(self) -> float:
        """Workspace, as a share of the results, or of grad_output if that is larger."""
        results = sum(map(_bytes, self.problem.results))
        return self._recorder.scratch_bytes / max(results, _bytes(getattr(self.problem, "grad_output", None)))

    @property
    def tile_use(self) -> float | None:
        """The share of the tensor cores' multiply-adds that the convolution needs, if they are used."""
        done = [launch.counts.multiply_adds for launch in self.launches]
        p: Any = self.problem
        if None in done or not any(done) or not isinstance(p, (problem.Conv, problem.WeightGrad)):
            return None
        _, weight, y = p.xwy
        return y.numel * math.prod(weight.shape[1:]) / sum(filter(None, done))


def inspect_call(
    fn: Callable[..., Any], args: Any, kwargs: Any, target: str = "sm_90", kernel: str | None = None
) -> list[Report]:
    """A report for each primitive of a call on meta or CPU tensors, forward and backward.

    `kernel` is as for `use_kernel`. After a fused backward come the two primitives that it stands for.
    """
    with settings.changed(emulator=Compiler(target), kernel=kernel):
        steps = diagnostics.explain(fn, *args, **kwargs).steps
    problems: list[tuple[str, Problem]] = []
    for step in steps:
        if step.kind != "composed":
            problems.append((step.op, step.problem))
        if step.kind == "native" and isinstance(step.problem, problem.Backward):
            ops = {problem.Conv: family.ADJOINT, problem.WeightGrad: family.WEIGHT_GRAD}
            problems += [(ops[type(part)], part) for part in step.problem.apart()]
    reports = []
    for op, p in dict.fromkeys(problems):
        p = dataclasses.replace(p, device=torch.device("meta"))
        families = [candidate for candidate in cuda.BACKEND.families() if op in candidate.ops]
        chosen, launch, _ = selection.choose(op, families, p, kernel, strict=True)
        reports.append(Report(op, p, chosen.name, target, launch if chosen.kind == "native" else None))
    return reports


def causal_call(row: Workload, dtype: torch.dtype) -> tuple[Callable[..., Any], Any, Any] | None:
    """The same work as a call of `causal_conv1d`, for a row that is one."""
    span = row.dilation[0] * (row.weight[2] - 1)
    depthwise = row.weight[:2] == (row.groups, 1) and not row.transposed and row.padding_mode == "zeros"
    if not depthwise or row.stride != (1,) or row.padding != ((span, 0),):
        return None
    keywords = {"dilation": row.dilation[0], "activation": row.activation}
    return functional.causal_conv1d, row.call("meta", dtype)[1], keywords


def inspect_workload(
    row: Workload | Mixer,
    target: str = "sm_90",
    dtype: torch.dtype = torch.bfloat16,
    kernel: str | None = None,
) -> list[Report]:
    """The reports of a row and then, if it is causal and no one family is forced, of its causal op."""
    op, args, kwargs = row.call("meta", dtype)
    reports = inspect_call(op, args, kwargs, target, kernel)
    if isinstance(row, Workload) and kernel in (None, selection.NATIVE) and (call := causal_call(row, dtype)):
        reports += inspect_call(*call, target)
    return reports
