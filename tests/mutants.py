"""Plant faults in a copy of the package, one at a time, and require the suite to catch each."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str  # where to look, to save running everything; a -k expression may follow the file


CONVOLUTIONS, CAUSAL, DEPTHWISE = "ops/test_convolutions.py", "ops/test_causal.py", "cpu/test_depthwise.py"
FAULTS = [
    Fault("same puts the odd element first", "core/geometry.py", 'if name == "same_lower" else', 'if name != "same_lower" else', f"{CONVOLUTIONS} cpu-aten"),
    Fault("output_padding is dropped", "meta/public.py", "after - extra", "after", f"{CONVOLUTIONS} cpu-aten"),
    Fault("the weight has no say in the layout", "meta/public.py", " or layout.is_channels_last(weight)", "", "ops/test_opcheck.py layout_rule"),
    Fault("a gradient is laid out like grad_output", "meta/causal.py", "and layout.like(spec)", "and layout.like(grad_output if name == 'grad_input' else spec)", "ops/test_opcheck.py follows"),
    Fault("one channel counts as channels-last", "core/layout.py", "not certainly(shape[1] <= 1)", "True", "ops/test_opcheck.py degenerate"),
    Fault("ATen's strides are passed on", "dispatch/execution.py", "tensor if strides == spec.strides else", "tensor if True else", "ops/test_field_cases.py predicted"),
    Fault("the cropped adjoint drops its bias", "fallback/aten.py", "(framed)), late,", "(framed)), None,", f"{CONVOLUTIONS} cpu-aten"),
    Fault("a complex gradient is not conjugated", "ops/autograd.py", "_conjugate(weight) if is_complex else weight", "weight", "ops/test_derivatives.py complex"),
    Fault("the storage check forgets the offset", "meta/contents.py", "(tensor.storage_offset() + extent) * itemsize", "extent * itemsize", "ops/test_storage.py every_device"),
    Fault("the compiler moves a call past a write", "compiler/memory.py", "not self._reaches(node, storages([given]))", "True", "compiler/test_rewrite.py moved_past"),
    Fault("the compiler takes a sum into another tensor", "compiler/memory.py", "not storages(own) & storages(given for _, given in reads)", "True", "compiler/test_rewrite.py other and term"),
    Fault("the compiler leaves a result our strides", "compiler/calls.py", "if order is None else", "if True else", "compiler/test_rewrite.py mixer"),
    Fault("the compiler makes a crop dense", "compiler/rewrite.py", "not is_view and ", "", "compiler/test_rewrite.py written and copy"),
    Fault("backward keeps the input of a pad", "compiler/calls.py", "tensor.flip(0).flip(0)", "tensor.clone()", "compiler/test_inductor.py reused"),
    Fault("a crop ignores the stride", "compiler/calls.py", "start * stride", "start", "compiler/test_rewrite.py absorbed"),
    Fault("the compiler takes a gate after a residual", "compiler/gates.py", 'has("post_gate", "residual")', 'has("post_gate")', "compiler/test_rewrite.py before and gate"),
    Fault("the compiler misses a transposition", "compiler/calls.py", "call[key] = call[key].mT", "pass", "compiler/test_rewrite.py canon"),
    Fault("a dead token passes its residual's gradient", "ops/autograd.py", "made[6] if is_masked else grad", "grad", f"{CAUSAL} dead and cpu"),
    Fault("a gated input keeps its precision", "ops/formulas/causal.py", "(input * pre_gate).to(input.dtype)", "input.float() * pre_gate", f"{CAUSAL} precision and aten"),
    Fault("a rewound row keeps its oldest column", "ops/formulas/update.py", ".where((kept >= 0)[:, None], 0)", "", "ops/test_properties.py aten"),
    Fault("an empty sequence writes its row", "ops/formulas/update.py", " & (bounds[1:] > bounds[:-1])", "", "ops/test_serving.py aten"),
    Fault("a shared prefix may be overwritten", "meta/contents.py", "read_but_not_written.intersection(written)", "set()", "meta/test_errors.py values_of_indices"),
    Fault("LFM2's cache misses its gate", "compat/mixers.py", "pre_gate[..., -columns:] * x", "x", "compat/test_transformers.py gates_join"),
    Fault("a sequence sees the one before it across ranks", "distributed.py", "(-offsets[:-1, None]).clamp(0, span)", "span * (offsets[:-1, None] < 0)", "test_distributed.py"),
    Fault("the shortcut forgets the forced kernel", "ops/shortcut.py", ", settings.current())", ")", "ops/test_shortcut.py"),
    Fault("the shortcut confuses absent tensors", "ops/shortcut.py", "scalars, tuple(roles),", "scalars,", "ops/test_shortcut.py"),
    Fault("Triton: a mask is off by one", "cuda/indexing.py", "unsigned(coordinate) < unsigned(size)", "unsigned(coordinate) <= unsigned(size)", f"{CONVOLUTIONS} emulated-cuda"),
    Fault("Triton 1d: the adjoint's filter is not reversed", "cuda/short/plans.py", "flipped=True", "flipped=False", f"{CONVOLUTIONS} emulated-cuda"),
    Fault("Triton 3×3: a lane sums its neighbour's rows too", "cuda/depthwise/backward.py", " & (step >= 0)", "", "cuda/test_depthwise_backward.py"),
    Fault("a repeated call ignores TF32", "dispatch/plans.py", "backend.tf32 if tensors[0].dtype == torch.float32 else bool", "bool", "cuda/test_repeated_calls.py"),
    Fault("Triton: offsets always have 32 bits", "cuda/scalars.py", "max(indices) >= _NARROW_INDEX_LIMIT", "False", "cuda past_32_bits"),
    Fault("Triton update: a 32-bit row offset", "cuda/short/update.py", "exists, 0).to(tl.int64)", "exists, 0).to(tl.int32)", "cuda/test_causal.py past_32_bits"),
    Fault("Triton update: two strides are swapped", "cuda/short/update.py", "row * steps.row + channel * steps.channel", "row * steps.channel + channel * steps.row", f"{CAUSAL} emulated-cuda and update"),
    Fault("Triton update: an index past the pool is followed", "cuda/short/update.py", "exists & (row >= 0) & (row < sizes.rows)", "exists & (row >= 0)", f"{CAUSAL} emulated-cuda and pool"),
    Fault("Triton update: a rewound row moves up from its oldest column", "cuda/short/update.py", "length < history.dropped", "length < 0", "cuda/test_causal.py prefill_across"),
    Fault("Triton GEMM: the bias's stride is ignored", "cuda/gemm/convolve.py", "bias + channel * bias_stride", "bias + channel", f"{CONVOLUTIONS} emulated-cuda and any_strides and grouped"),
    Fault("Triton: a split sum drops its last part", "cuda/workspace.py", "(part < parts)", "(part < parts - (parts > 1))", "cuda/test_gemm.py"),
    Fault("Metal: the bias is dropped", "mps/shaders/convolve.metal", "sums.at[c * TILE + j] + shift", "sums.at[c * TILE + j]", f"{CONVOLUTIONS} emulated-mps"),
    Fault("Metal: the residual is read with the output's stride", "mps/shaders/convolve.metal", "position * args.residual.run", "position * args.output.run", f"{CONVOLUTIONS} emulated-mps and residual"),
    Fault("Metal: a barrier is missing", "mps/shaders/reduction.metal", "metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);", "", f"{CONVOLUTIONS} emulated-mps"),
    Fault("Metal: a ring wraps one late", "mps/shaders/causal_update.metal", "oldest + 1 < size ?", "oldest < size ?", f"{CAUSAL} emulated-mps and update"),
    Fault("CPU: a tile reads one position too few", "cpu/depthwise/stencil.h", "stride + span() + 1}", "stride + span()}", f"{DEPTHWISE} random_calls"),
    Fault("CPU: a run reads the padding before a row", "cpu/depthwise/convolve.h", "if (j < inside.begin) continue;", "if (j + 1 < inside.begin) continue;", f"{DEPTHWISE} random_calls"),
    Fault("CPU: a commuted window misses the last tap", "cpu/depthwise/convolution.h", "Range{1 - window.count, 1}", "Range{2 - window.count, 1}", f"{DEPTHWISE} commuted"),
    Fault("CPU: the lanes past a planar column count", "cpu/depthwise/correlation.h", "lane_numbers() < left ? tail_[k] : Floats{}", "tail_[k]", f"{DEPTHWISE} next_row"),
    Fault("CPU: the planar layout is never chosen", "cpu/depthwise/plans.py", "is_planar = planar.suits(", "is_planar = False and planar.suits(", f"{DEPTHWISE} planar"),
    Fault("CPU: a part sums all its tiles", "cpu/depthwise/plans.py", "_MOST_TILES_IN_A_PART = 128", "_MOST_TILES_IN_A_PART = 1 << 30", "cpu/test_kernels.py ten_million and images"),
    Fault("CPU: an odd last part is dropped", "cpu/filters.h", "part + apart < parts_;", "part + 2 * apart <= parts_;", f"{DEPTHWISE} random_calls"),
    Fault("CPU: we defer to a oneDNN that is off", "cpu/depthwise/__init__.py", "if not onednn.is_on():", "if False:", f"{DEPTHWISE} is_off"),
    Fault("CPU: the window is never chosen", "cpu/causal/prefill.py", "    if _suits_window(p):", "    if False:", "cpu/test_causal.py short_filters"),
    Fault("CPU: a window forgets its gradients between chunks", "cpu/causal/window_backward.cpp", ", pass.grads.save(areas.grads + block * KEPT)", "", "cpu/test_causal.py short_filters"),
    Fault("CPU: a long span is summed in floats", "cpu/causal/backward.h", "LONGEST_SUM = 256", "LONGEST_SUM = 1 << 20", "cpu/test_kernels.py ten_million and span"),
    Fault("CPU: an update ignores the dilation", "cpu/causal/update.h", "Int steps = plan.dilation;", "Int steps = 1;", "cpu/test_causal.py update"),
    Fault("dense: the guard passes every finite tile", "cpu/dense/guard.h", "passes &= energy <= spread", "passes &= 0 <= spread", "cpu/test_dense.py outliers_stay"),
    Fault("dense: the guard refuses every tile", "cpu/dense/guard.h", "bool passes = energy < __builtin_inff();", "bool passes = false;", "cpu/test_dense.py not_repaired"),
    Fault("dense: wild filters are transformed", "cpu/dense/block.h", "return sum_of_lanes(energy) < MOST_FILTER_ENERGY;", "return true;", "cpu/test_dense.py wild"),
    Fault("dense: a noisy weight gradient is kept", "cpu/dense/weight_grad.h", "passes &= noise <= tiling_.spread * *signal && ", "passes &= ", "cpu/test_dense.py garbage"),
    Fault("dense: a short piece keeps its product at infinity", "cpu/dense/transforms.h", "has_last ? from[N - 1] : Floats{}", "from[N - 1]", "cpu/test_dense.py any_tiling"),
    Fault("CPU: a compiler's stub is run again", "cpu/build.py", "if str(SOURCES) not in messages:", "if False:", "cpu/test_build.py stub"),
    Fault("checks: a detached result passes", "testing/compare.py", "and not got.requires_grad:", "and False:", "testing/test_opcheck.py detached"),
    Fault("checks: raising on every path passes", "testing/strides.py", "or is_given or not self.may_refuse", "", "testing/test_opcheck.py every_path"),
    Fault("checks: values may depend on the layout", "testing/strides.py", "if not is_given:", "if False:", "testing/test_opcheck.py transposed"),
    Fault("checks: size-1 strides never count", "testing/strides.py", "not self.size_one_strides", "True", "testing/test_opcheck.py size_one"),
    Fault("checks: noise excuses anything", "testing/strides.py", "_ROOM = 8", "_ROOM = 10**9", "testing/test_opcheck.py noise"),
    Fault("checks: no element is hunted down", "testing/gradients.py", "self.suspect(0), self.suspect(1), ", "", "testing/test_gradients.py subtler"),
    Fault("checks: views of one tensor cannot race", "testing/cuda/memory.py", "(storage.data_ptr(), self.itemsize)", "id(self)", "testing/test_cuda_launches.py views"),
    Fault("checks: the tolerances are ignored", "testing/strides.py", "self.atol is None and self.rtol is None", "True", "testing/test_opcheck.py tolerances"),
    Fault("a converted layer takes the functions' layout", "interop/stock.py", "(steps), channels_last=last)", "(steps))", "interop/test_stock_layouts.py picture"),
]  # fmt: skip


def is_caught(fault):
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("convops", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        shutil.copy(ROOT / "pyproject.toml", copy)
        path = Path(copy, "convops", fault.file)
        path.write_text(path.read_text().replace(fault.right, fault.wrong))
        file, _, keywords = fault.tests.partition(" ")
        command = [sys.executable, "-m", "pytest", "-x", f"tests/{file}", "-k", keywords]
        status = subprocess.run(command, cwd=copy, capture_output=True).returncode
    return status == 1 or status < 0  # a test failed, or crashed; anything else means that none ran


def main(patterns):
    missed = 0
    for fault in FAULTS:
        if not patterns or any(pattern in fault.name for pattern in patterns):
            caught = is_caught(fault)
            missed += not caught
            print("caught" if caught else "MISSED", fault.name, flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
