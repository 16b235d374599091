"""Test every device present against the float64 reference, and print the versions for a bug report."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

import convops
from convops.core import settings
from convops.testing import emulate, sample_inputs
from convops.testing.compare import assert_matches_reference, bound
from convops.testing.layouts import LAYOUTS
from convops.tools import machine

# x, taps, layout, options: depthwise problems large enough for several tiles of each specialised kernel.
_LARGER: list[tuple[tuple[int, ...], int, str, dict[str, Any]]] = [
    ((2, 24, 2051), 4, "contiguous", {"padding": "causal", "activation": "silu"}),
    ((2, 264, 75), 3, "channels_last", {"padding": 2}),
    ((2, 8, 300), 31, "contiguous", {"padding": "same"}),
    ((2, 72, 14, 15), 3, "channels_last", {"padding": "same", "stride": 2}),
    ((2, 8, 20, 28), 7, "contiguous", {"padding": 3, "activation": "gelu"}),
    ((2, 4, 20, 20), 13, "contiguous", {"padding": 6}),
]
_SAMPLED = ("conv2d", "conv_transpose1d", "causal_conv1d", "causal_conv1d_update", "fft_conv1d")


def _calls(device: str) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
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


def _failures(device: str, kernel: str | None) -> tuple[int, list[str], set[str]]:
    """How many calls were made, what went wrong, and the families that ran."""
    count, failures, families = 0, [], set()
    floor = bound(torch.float16, gradient=True) if device == "cuda" else 0.0  # TF32 may be on
    for op, args, kwargs in _calls(device):
        count += 1
        try:
            with settings.changed(kernel=kernel, strict=True):
                families |= {
                    step.family
                    for step in convops.explain(op, *args, **kwargs).steps
                    if step.kind != "composed"
                }
                assert_matches_reference(op, args, kwargs, floor=floor, scale=1.0)
        except Exception as error:
            options = {name: value for name, value in kwargs.items() if not isinstance(value, torch.Tensor)}
            shapes = f"{tuple(args[0].shape)} and {tuple(args[1].shape)}"
            failures.append(f"{op.__name__} of {args[0].dtype} {shapes}, {options}: {error!r}")
    return count, failures, families


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m convops check", description=__doc__)
    parser.add_argument(
        "--emulate", nargs="+", choices=("cuda", "mps"), default=[], help="also these, on the CPU"
    )
    emulated = parser.parse_args(argv).emulate
    print(machine.versions())
    # The CPU has no dense kernel of its own; on a GPU the second run covers those that are not the default.
    runs = [
        (device, kernel, None)
        for device in machine.devices()
        for kernel in (None, "native")[: 1 + (device != "cpu")]
    ]
    failed = False
    for device, kernel, stand_in in [*runs, *(("cpu", "native", name) for name in emulated)]:
        began = time.monotonic()
        with emulate(stand_in) if stand_in else contextlib.nullcontext():
            count, failures, families = _failures(device, kernel)
        name = f"{f'emulated {stand_in}' if stand_in else device}, {kernel or 'default'} kernels"
        details = f"{', '.join(sorted(families))}; {time.monotonic() - began:.0f} s"
        print(f"{name}: {count - len(failures)} of {count} calls right ({details})")
        for failure in failures:
            print(f"  FAILED {failure}")
        failed |= bool(failures)
    return int(failed)
