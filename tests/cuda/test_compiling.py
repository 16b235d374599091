"""Every kernel compiles for every target, within its shared memory and its grid."""

import collections
import functools
import importlib
import pkgutil

import pytest
import torch
import triton

import convops
from convops.core import settings
from convops.testing import compile_for, sample_inputs
from convops.testing.compare import tensors_in
from convops.testing.cuda import Compiler
from convops.tools.bench import workloads
from convops.tools.inspection.calls import MIXERS
from tests.targets import tf32

GPUS = ("sm_90", "sm_75", "sm_80", "sm_100", "sm_120", "gfx942", "gfx950", "gfx1100")
ROWS = {row.name: row for row in (*workloads.load(), *MIXERS)}


def small(taps, **fields):
    """A large problem gets a longer unrolling of the same code, which takes ten times as long to compile."""
    return workloads.from_row({"x": [1, 64, 12, 12], "weight": [64, 1, taps, taps], "groups": 64, **fields})


FORCED = {
    "depthwise1d": [ROWS["mamba_130m"], ROWS["mamba_2.8b"]],
    "causal": [ROWS["lfm2_gated"], ROWS["lfm2_prefill"]],
    "depthwise": [small(3, layout="channels_last"), small(3, stride=2), small(2, layout="channels_last")],
    "banded": [ROWS["conformer_dw_k31"], ROWS["largek_dw31_56"]],
    "gemm": [ROWS["resnet50_3x3"], ROWS["resnext50_g32"]],
}


def calls():
    for family, rows in FORCED.items():
        yield from ((family, *row.call("meta", torch.bfloat16)) for row in rows)
    for op in (convops.causal_conv1d, convops.causal_conv1d_update):
        yield from (("native", op, *sample) for sample in sample_inputs(op, "meta", torch.bfloat16))
    long = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((2, 64, 99), (64, 20))]
    yield "native", convops.causal_conv1d, long, {"activation": "silu"}
    yield "long", convops.fft_conv1d, long, {"post_gate": long[0]}


class Collector(Compiler):
    def launch(self, launch, tensors):
        self.launches.append((launch, tensors))


@functools.cache
def launches(gpu):
    """By kernel, the launches of those calls and of their gradients, as planned for this card."""
    collector, found = Collector(gpu), collections.defaultdict(list)
    for family, op, args, kwargs in calls():
        with settings.changed(emulator=collector, kernel=family):
            trains = op is not convops.causal_conv1d_update
            outputs = tensors_in(op(*[t if t is None else t.requires_grad_(trains) for t in args], **kwargs))
            if trains:
                torch.autograd.backward(outputs, [torch.empty_like(t) for t in outputs])
    for launch, tensors in collector.launches:
        found[launch.name].append((launch, tensors))
    return found


def test_the_calls_reach_every_triton_function_that_no_other_one_calls():
    found = pkgutil.walk_packages(convops.cuda.__path__, "convops.cuda.")
    values = [value for module in found for value in vars(importlib.import_module(module.name)).values()]
    functions = {value.fn for value in values if isinstance(value, triton.JITFunction)}
    called = {name for function in functions for name in function.__code__.co_names}
    assert {function.__name__ for function in functions} - called <= set(launches("sm_90"))


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.slow
def test_every_kernel_compiles_within_the_targets_limits(gpu):
    """A compile takes a second, so the targets share out a kernel's variants."""
    compiler = Compiler(gpu)
    for variants in launches(gpu).values():
        compiler.launch(*variants[GPUS.index(gpu) * len(variants) // len(GPUS)])  # raises past a limit
    assert {launch.kernel.name for launch in compiler.launches} == set(launches("sm_90"))


@pytest.mark.slow
def test_grouped_fp32_compiles_for_an_amd_card_without_tf32():
    x, w = (torch.empty(shape, device="meta") for shape in ((8, 99, 64), (64, 3, 16)))
    with tf32(True), compile_for("gfx90a") as compiled, convops.use_kernel("gemm"):
        convops.conv1d(x.mT, w.mT, groups=4)
    assert [launch.kernel.name for launch in compiled] == ["convolve"]
