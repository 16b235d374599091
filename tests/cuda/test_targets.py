"""The machine code for sm_90 keeps to its static budgets."""

import collections
import dataclasses
import functools
import math
import random

import pytest
import torch

import convops
from convops.core import settings
from convops.core.family import ADJOINT, BACKWARD, CAUSAL, CAUSAL_BACKWARD, FORWARD, WEIGHT_GRAD
from convops.testing.cuda import Compiler
from convops.tools.bench import workloads
from convops.tools.inspection.calls import MIXERS
from convops.tools.inspection.reports import causal_call, inspect_call, inspect_workload

ROWS = {row.name: row for row in workloads.load()}
GATED = {row.name: row for row in MIXERS}
SLACK = 1.1  # another release of Triton or ptxas moves a count by a few percent
ACTIVATIONS = ("input", "output", "grad_output", "grad_input")
ACTIVATIONS += ("pre_gate", "post_gate", "grad_pre_gate", "grad_post_gate")


def changed(name, **fields):
    return dataclasses.replace(ROWS[name], name=f"{name}:{','.join(fields)}", **fields)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@functools.cache
def reports(row):
    return inspect_workload(row, kernel="native")


def report_of(row, op):
    return next(report for report in reports(row) if report.op == op)


def is_depthwise(row):
    return row.weight[:2] == (row.groups, 1)


def by_name(value):
    return getattr(value, "name", None)


def in_training(row):
    """Without the two lone gradients, where a fused backward gives both."""
    lone = (ADJOINT, WEIGHT_GRAD) if any(report.op == BACKWARD for report in reports(row)) else ()
    return [report for report in reports(row) if report.op not in lone]


def assert_no_spills(report):
    assert report.launches, report.op
    assert not {launch.name: launch.code.spilled for launch in report.launches if launch.code.spilled}


# The tests of budgets look for spills too. `python -m convops inspect` shows them for every row.
@pytest.mark.parametrize("name", ["tf_effnet_b0_dw5_s2_same", "mvit_dw3d"])
@pytest.mark.slow
def test_strided_and_3d_depthwise_rows_do_not_spill(name):
    for report in reports(ROWS[name]):
        assert_no_spills(report)


# The GEMM is no default for these, so one row stands for each layout.
@pytest.mark.parametrize("name", ["resnet50_3x3", "hifigan_up_k16_s8"])
@pytest.mark.slow
def test_dense_rows_use_warpgroup_products_and_wide_copies_without_spills(name):
    for report in reports(ROWS[name]):
        assert_no_spills(report)
        ptx = "".join(launch.kernel.asm["ptx"] for launch in report.launches)
        assert "wgmma.mma_async" in ptx, report.op
        assert "cp.async.cg" in ptx, report.op  # which moves 16 bytes, always


SHORT_1D = [row for row in ROWS.values() if is_depthwise(row) and row.rank == 1 and row.weight[2] <= 5]


@pytest.mark.parametrize("row", SHORT_1D, ids=by_name)
@pytest.mark.slow
def test_short_depthwise_1d_moves_whole_vectors_and_reads_once_for_all_gradients(row):
    for report in in_training(row):
        assert_no_spills(report)
        # A channels-first halo is read a second time, and ptxas narrows that load to the half that is used.
        assert report.share_at(128, *ACTIVATIONS) * report.requested(*ACTIVATIONS) > 0.97, report.op
        assert report.share_at(64, *ACTIVATIONS) > 0.9, report.op
    assert report_of(row, BACKWARD).distinct(*ACTIVATIONS) < 1.1


SILU = 7
BUDGETS = [
    (ROWS["mamba_2.8b"], 14, SILU),
    (ROWS["hyena_dw_k3_full_pad"], 18, 0),
    (ROWS["lfm2"], 11, 0),
    (ROWS["mamba_130m"], 11, SILU),
    (ROWS["mobilenetv3_dw3"], 22, 0),
    (changed("mobilenetv3_dw3", layout="channels_first"), 30, 0),
    (ROWS["convnext_t_dw7_56"], 110, 0),
    (ROWS["conformer_dw_k31"], 31, 0),
    (ROWS["largek_dw31_56"], 31 * 31, 0),
]


@pytest.mark.parametrize(("row", "budget", "epilogue"), BUDGETS, ids=by_name)
@pytest.mark.slow
def test_depthwise_rows_keep_to_their_budgets(row, budget, epilogue):
    forward, adjoint, weight_grad = (report_of(row, op) for op in (FORWARD, ADJOINT, WEIGHT_GRAD))
    assert forward.instructions_per_output <= SLACK * (budget + epilogue)
    assert adjoint.instructions_per_output <= SLACK * budget
    assert weight_grad.instructions_per_output <= SLACK * 1.5 * forward.instructions_per_output
    assert weight_grad.distinct("scratch") <= SLACK * 0.05
    for report in (forward, adjoint, weight_grad):
        assert_no_spills(report)
        assert report.main.programs_per_multiprocessor >= 2, report.op
        assert report.extra_memory <= 0.1, report.op
        if report.instructions_per_output < report.budget:
            assert report.main.bytes_in_flight >= 16 * 1024 / SLACK, report.op
        if math.prod(row.weight[2:]) in (31, 31 * 31):
            assert report.main.counts.multiply_adds, report.op


FUSED_3X3 = [
    (ROWS["mobilenetv3_dw3"], 45),
    (changed("mobilenetv3_dw3", layout="channels_first"), 45),
    (changed("mobilenetv3_dw3", activation="silu", bias=True), 80),
    (ROWS["tf_effnet_b0_dw3_s2_same"], 65),
]


@pytest.mark.parametrize(("row", "budget"), FUSED_3X3, ids=by_name)
@pytest.mark.slow
def test_a_3x3_backward_reads_once_and_keeps_to_its_budget(row, budget):
    report = report_of(row, BACKWARD)
    assert report.instructions_per_output <= SLACK * budget
    assert report.distinct(*ACTIVATIONS) < 1.15
    assert report.distinct("scratch") <= 0.05
    assert report.extra_memory <= 0.1
    assert report.main.programs_per_multiprocessor >= 2 / SLACK
    assert not report.main.code.spilled


@pytest.mark.slow
def test_a_slice_of_a_wider_tensor_keeps_its_budget_in_the_causal_op():
    x = meta(8, 2048, 3072)[..., :1536].mT
    forward, backward = inspect_call(
        convops.causal_conv1d, (x, meta(1536, 4), meta(1536)), {"activation": "silu"}
    )
    assert (forward.op, backward.op) == (CAUSAL, CAUSAL_BACKWARD)
    assert forward.instructions_per_output <= SLACK * (11 + SILU)
    assert forward.share_at(128, *ACTIVATIONS) > 0.9


@pytest.mark.parametrize(
    ("name", "plain"),
    [("lfm2_gated", ROWS["lfm2"]), ("lfm2_gated_channels_first", changed("lfm2", layout="channels_first"))],
    ids=by_name,
)
@pytest.mark.slow
def test_two_gates_cost_a_forward_at_most_six_instructions_and_no_pass(name, plain):
    forward, backward = reports(GATED[name])
    assert forward.instructions_per_output <= report_of(plain, CAUSAL).instructions_per_output + 6
    for report in (forward, backward):
        assert not any(launch.code.spilled for launch in report.launches), report.op
        assert report.share_at(128, *ACTIVATIONS) * report.requested(*ACTIVATIONS) > 0.97, report.op
        assert report.distinct() < 1.05, report.op
        assert report.instructions_per_output < report.budget / 2, report.op
        assert report.main.bytes_in_flight >= 16 * 1024, report.op


@pytest.mark.slow
def test_a_packed_prefill_on_a_pool_costs_little_more_than_the_forward():
    (prefill,), forward = reports(GATED["lfm2_prefill"]), report_of(GATED["lfm2_gated"], CAUSAL)
    assert prefill.instructions_per_output <= SLACK * 1.2 * forward.instructions_per_output
    assert prefill.share_at(128, *ACTIVATIONS) > 0.97
    assert not prefill.main.code.spilled


# A product is at least 8 wide and 16 deep, so groups of 4 channels cannot fill half of one.
@pytest.mark.parametrize(
    ("name", "share"),
    [("resnet50_3x3", 1), ("resnet50_stem", 0.5), ("regnety032_gw24", 0.5), ("resnext50_g32", 0.25)],
)
@pytest.mark.slow
def test_dense_rows_fill_the_card_and_their_tiles(name, share):
    forward = report_of(ROWS[name], FORWARD)
    assert_no_spills(forward)
    assert forward.main.programs_per_multiprocessor >= 2
    assert forward.tile_use >= share / SLACK


class VariantCounter(Compiler):
    def __init__(self):
        super().__init__("sm_90")
        self.variants = collections.defaultdict(set)

    def run(self, launch, problem, tensors):
        self.primitive = type(problem).__name__, getattr(problem, "transposed", False)
        super().run(launch, problem, tensors)

    def launch(self, launch, tensors):
        self.variants[(launch.name, *self.primitive)].add(
            (self.variant(launch, tensors), *launch.options.items())
        )


@pytest.mark.parametrize(
    "name",
    [
        "mamba_130m",
        "mamba_2.8b",
        "conformer_dw_k31",
        "mobilenetv3_dw3",
        "mobilenetv3_dw5",
        "resnet50_3x3",
    ],
)
def test_a_hundred_lengths_and_batch_sizes_need_at_most_four_variants(name):
    row, counter, rng = ROWS[name], VariantCounter(), random.Random(0)
    for _ in range(100):
        sizes = [rng.randint(*((64, 8192) if row.rank == 1 else (14, 224))) for _ in range(row.rank)]
        sized = dataclasses.replace(row, x=(rng.randint(1, 64), row.x[1], *sizes))
        for op, args, kwargs in filter(
            None, [sized.call("meta", torch.bfloat16), causal_call(sized, torch.bfloat16)]
        ):
            with settings.changed(emulator=counter, kernel="native"):
                output = op(*[None if t is None else t.requires_grad_() for t in args], **kwargs)
                output.backward(torch.empty_like(output))
    counts = {kernel: len(variants) for kernel, variants in counter.variants.items()}
    assert counts
    assert not {kernel: count for kernel, count in counts.items() if count > 4}
