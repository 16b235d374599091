"""Test every device present against the float64 reference, and print the versions for a bug report."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from typing import Any

import torch

import convops
from convops.core import settings
from convops.cpu import build
from convops.testing import sample_inputs
from convops.testing.compare import assert_matches_reference, bound
from convops.testing.layouts import LAYOUTS
from convops.testing.target import Target, families_of, tf32
from convops.tools import machine

# x, taps, layout, options: depthwise problems large enough for several tiles of each specialised kernel.
_LARGER: list[tuple[tuple[int, ...], int, str, dict[str, Any]]] = [
    ((2, 24, 2051), 4, "contiguous", {"padding": "causal", "activation": "silu"}),
    ((2, 264, 75), 3, "channels_last", {"padding": 2}),
    ((8, 8, 1032), 31, "contiguous", {"padding": "same"}),
    ((2, 72, 14, 15), 3, "channels_last", {"padding": "same", "stride": 2}),
    ((2, 8, 20, 28), 7, "contiguous", {"padding": 3, "activation": "gelu"}),
    ((2, 4, 20, 20), 13, "contiguous", {"padding": 6}),
]
_SAMPLED = ("conv2d", "conv_transpose1d", "causal_conv1d", "causal_conv1d_update", "fft_conv1d")


def calls(device: str) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """A GPU compiles each variant, so the dtypes take turns to keep the whole within about a minute."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    for op in (getattr(convops, name) for name in _SAMPLED):
        samples = zip(*(sample_inputs(op, device, dtype) for dtype in dtypes), strict=True)
        for i, in_each_dtype in enumerate(samples):
            args, kwargs = in_each_dtype[0 if in_each_dtype[0].kwargs.get("activation") == "relu" else i % 3]
            yield op, args, kwargs
    yield convops.conv3d, *sample_inputs("conv3d", device)[1]
    generator = torch.Generator().manual_seed(0)
    for shape, taps, layout, kwargs in _LARGER:
        rank, channels = len(shape) - 2, shape[1]
        shapes = shape, (channels, 1, *[taps] * rank), (channels,)
        x, w, b = (torch.randn(each, generator=generator).to(device, torch.bfloat16) for each in shapes)
        yield getattr(convops, f"conv{rank}d"), (LAYOUTS[layout](x), w, b), {"groups": channels, **kwargs}


def kernels(backend: str) -> tuple[str | None, ...]:
    """A second run reaches the kernels that are no default, or none for so small a call."""
    return (None,) if backend == "cpu" and build.instruction_set() is None else (None, "native")


def describe(op: Any, args: Any, kwargs: dict[str, Any]) -> str:
    options = {name: "..." if isinstance(value, torch.Tensor) else value for name, value in kwargs.items()}
    return f"{op.__name__} of {args[0].dtype} {tuple(args[0].shape)} and {tuple(args[1].shape)}, {options}"


def run(target: Target, op: Any, args: Any, kwargs: dict[str, Any]) -> set[str]:
    """Hold a call on the active target to the reference, and give the families that ran it."""
    floor = bound(torch.float16, gradient=True) if target.backend == "cuda" else 0.0
    with settings.changed(strict=True), tf32(True):  # as torch has it by default
        assert_matches_reference(op, args, kwargs, floor=floor, scale=1.0)
        return families_of(op, args, kwargs)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m convops check", description=__doc__)
    parser.add_argument(
        "--emulate", nargs="+", choices=("cuda", "mps"), default=[], help="also these, on the CPU"
    )
    emulated = parser.parse_args(argv).emulate
    print(machine.versions())
    targets = [Target(device, kernel) for device in machine.devices() for kernel in kernels(device)]
    failed = False
    for target in [*targets, *(Target(name, "native", emulated=True) for name in emulated)]:
        began, made, failures, families = time.monotonic(), list(calls(target.device)), [], set()
        for call in made:
            try:
                with target.active():
                    families |= run(target, *call)
            except Exception as error:
                failures.append(f"{describe(*call)}: {error!r}")
        name = f"{'emulated ' * target.emulated}{target.backend}, {target.kernel or 'default'} kernels"
        details = f"{', '.join(sorted(families))}; {time.monotonic() - began:.0f} s"
        print(f"{name}: {len(made) - len(failures)} of {len(made)} calls right ({details})")
        for failure in failures:
            print(f"  FAILED {failure}")
        failed |= bool(failures)
    return int(failed)
