"""Other libraries' Triton kernels on the same problems: fla-core's, and Inductor's convolution templates.

They choose among their tiles by timing. Here each shows the tile with the fewest instructions, of those
that fit the target, and one that spills only if all do.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import math
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from convops.core import family, problem, torch_private
from convops.core.family import KernelUnavailable, Launch
from convops.cuda.launch import KernelLaunch, scratch
from convops.tools.inspection.reports import Report


def _bind(kernel: Any, grid: tuple[int, ...], values: dict[str, Any], **options: Any) -> None:
    """Launch with the values that the kernel has parameters for. A pointer that has none is None."""
    while not isinstance(kernel, triton.JITFunction):  # out of its autotuner and heuristics
        kernel = kernel.fn
    scalars = {name: values[name] for name in kernel.arg_names if name in values}
    scalars = {name: value for name, value in scalars.items() if not isinstance(value, Tensor)}
    launch = KernelLaunch(kernel, grid, scalars, **options)
    launch(*map(values.get, launch.pointers))


def _installed(module: str) -> Any:
    with contextlib.suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no GPU
        return importlib.import_module(module)
    return None


_FLA_TOKENS = 64  # its default chunk size


def _fla_values(p: Any, x: Tensor, weight: Tensor, bias: Tensor | None, **more: Any) -> dict[str, Any]:
    batch, channels, length = x.shape
    values = {"x": x, "weight": weight, "B": batch, "D": channels, "T": length, **more}
    values |= {"W": weight.shape[1], "BW": triton.next_power_of_2(weight.shape[1]), "BT": _FLA_TOKENS}
    values |= {"ACTIVATION": p.activation, "HAS_WEIGHT": True, "HAS_BIAS": bias is not None}
    values |= dict.fromkeys(("HAS_RESIDUAL", "USE_INITIAL_STATE", "USE_FINAL_STATE", "IS_VARLEN"), False)
    for name in ("x", "dx", "dy"):
        values |= {f"stride_{name}_{axis}": x.stride(dim) for dim, axis in enumerate("ndt")}
        values |= {f"S{name[-1].upper()}{axis}": x.stride(dim) for dim, axis in enumerate("NDT")}
    return values if bias is None else values | {"bias": bias}


def _fla_grid(x: Tensor, block: int) -> tuple[int, ...]:
    return triton.cdiv(x.shape[1], block), triton.cdiv(x.shape[2], _FLA_TOKENS), len(x)


def _fla_forward(module: Any, tile: dict[str, int], warps: int, p: Any, *tensors: Any) -> None:
    x, weight, bias, *_, output, _ = tensors
    values = _fla_values(p, x, weight, bias, y=output, **tile)
    _bind(module.causal_conv1d_fwd_kernel, _fla_grid(x, tile["BD"]), values, num_warps=warps)


def _fla_backward(module: Any, tile: dict[str, int], warps: int, p: Any, *tensors: Any) -> None:
    """Its Triton backward leaves the sum of its partial gradients to ATen, so that is not counted."""
    dy, _, x, weight, bias, *_ = tensors
    dx, dw, db, *_ = tensors[len(p.OPERANDS) :]
    grid, gluon = _fla_grid(x, tile["BD"]), "BC" in tile
    values = _fla_values(p, x, weight, bias, dy=dy, dx=dx, NP=grid[1] * grid[2], **tile)
    for name, result in (("dw", dw), ("db", db)):
        if result is not None:
            partial = scratch((values["NP"], result.numel()), torch.float32, x.device)
            values |= {name: result, f"{name}_partial": partial} if gluon else {name: partial}
    if p.activation and not gluon:
        values["y"] = scratch(x.shape, x.dtype, x.device)
        _bind(module.causal_conv1d_fwd_kernel, grid, values | {"ACTIVATION": None}, num_warps=warps)
    _bind(module.causal_conv1d_bwd_kernel, grid, values, num_warps=warps)
    if gluon:
        _bind(module.causal_conv1d_bwd_kernel_dwdb, (triton.cdiv(dw.numel(), tile["BD"]),), values)


def _fla(op: str, p: Any, target: str) -> Iterator[tuple[str, list[Launch]]]:
    if (
        op not in (family.CAUSAL, family.CAUSAL_BACKWARD)
        or p.gated
        or p.dilation > 1
        or p.activation not in (None, "silu")
    ):
        return
    run = _fla_forward if op == family.CAUSAL else _fla_backward
    # Its autotuner also tries 16 and 32 warps, which only spread the same tiles more thinly.
    tiles = {"ops": [({"BD": block}, warps) for block in (16, 32, 64, 128) for warps in (4, 8)]}
    if p.input.strides[1] == 1 and 2 <= p.weight.shape[1] <= 4 and target.startswith("sm_"):
        tiles["backends.gluon"] = [({"BD": 64, "BC": 8} if op == family.CAUSAL else {"BD": 32, "BC": 16}, 4)]
    for name, choices in tiles.items():
        if module := _installed(f"fla.modules.causal_conv1d.{name}"):
            launches: list[Launch] = [functools.partial(run, module, *choice, p) for choice in choices]
            yield "fla-core" if name == "ops" else "fla-core Gluon", launches


def _rendered(template: Any, p: problem.Conv, constants: dict[str, Any]) -> Any:
    """A template as a kernel, with static shapes as Inductor has them and a plain store for an epilogue."""
    specs = {"X": p.input, "W": p.weight, None: p.output}

    def store_output(indices: tuple[str, ...], value: str, mask: str, **_: Any) -> str:
        offset = " + ".join(f"{stride} * {i}" for i, stride in zip(indices, p.output.strides, strict=True))
        return f"tl.store(Y + ({offset}), {value}, {mask})"

    parameters = ", ".join(f"{name}: tl.constexpr" for name in constants)
    source = template.template.render(
        def_kernel=lambda *_: f"@triton.jit\ndef {template.name}(X, W, Y, {parameters}):",
        size=lambda name, dim: specs[name].shape[dim],
        stride=lambda name, dim: specs[name].strides[dim],
        store_output=store_output,
        **constants,
    )
    with tempfile.TemporaryDirectory() as folder:  # Triton reads a kernel's source from its file
        path = Path(folder, "template.py")
        path.write_text(f"import triton\nimport triton.language as tl\n{source}\n")
        spec: Any = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return getattr(module, template.name)


def _inductor_tile(p: problem.Conv, tile: Any) -> dict[str, Any]:
    """What Inductor's lowering gives a template, shrinking blocks that exceed the problem as it does."""
    taps, warps = p.weight.shape[2:], tile.num_warps
    if p.rank == 1:
        values = {"KERNEL_SIZE": taps[0], "CONV_STRIDE": p.stride[0], "PADDING": p.offset[0]}
        values |= {f"BLOCK_{axis.upper()}": getattr(tile, f"block_{axis}") for axis in "nlc"}
    else:
        sizes = {"m": p.output.numel // p.output.shape[1], "n": p.weight.shape[0], "k": p.weight.shape[1]}
        values = {"GROUPS": p.groups, "UNROLL": math.prod(taps) == 1, "ALLOW_TF32": p.tf32}
        for axis, size in sizes.items():
            fitting = max(16, triton.next_power_of_2(size))
            values[f"BLOCK_{axis.upper()}"] = min(getattr(tile, f"block_{axis}"), fitting)
        for axis, *numbers in zip("DHW"[-p.rank :], taps, p.stride, p.offset, strict=True):
            values |= dict(zip((f"KERNEL_{axis}", f"STRIDE_{axis}", f"PADDING_{axis}"), numbers, strict=True))
        warps = warps if values["UNROLL"] else min(warps, 4)
    return {**values, "INDEX_DTYPE": triton.language.int32, "num_warps": warps, "num_stages": tile.num_stages}


def _run_template(template: Any, p: problem.Conv, tile: dict[str, Any], *tensors: Any) -> None:
    constants = {name: value for name, value in tile.items() if name.isupper()}
    grid = tuple(map(int, template.grid(*p.output.shape, constants)))
    launch = KernelLaunch(
        _rendered(template, p, constants), grid, constants, tile["num_warps"], tile["num_stages"]
    )
    launch(tensors[0], tensors[1], tensors[-1])


def _inductor(op: str, p: Any) -> Iterator[tuple[str, list[Launch]]]:
    if op != family.FORWARD or max(p.dilation) > 1 or (p.rank == 1 and not p.depthwise):
        return
    if found := torch_private.inductor_convolution("depthwise_conv1d" if p.rank == 1 else f"conv{p.rank}d"):
        template, tiles = found
        distinct = {repr(tile): tile for tile in (_inductor_tile(p, tile) for tile in tiles)}
        name = "Inductor, bare" if p.bias or p.activation else "Inductor"
        yield name, [functools.partial(_run_template, template, p, tile) for tile in distinct.values()]


def peers_of(report: Report) -> Iterator[Report]:
    """A report for each peer that is installed and has a kernel for the same primitive."""
    for name, launches in (
        *_fla(report.op, report.problem, report.target),
        *_inductor(report.op, report.problem),
    ):
        ranked = []
        for launch in launches:
            tried = dataclasses.replace(report, family=name, launch=launch)
            with contextlib.suppress(KernelUnavailable):
                spills = any(one.code.spilled for one in tried.launches)
                ranked.append((spills, tried.instructions_per_output, tried))
        if ranked:
            yield min(ranked, key=lambda entry: entry[:2])[2]
