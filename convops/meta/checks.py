"""The rules that several ops share. An error names the op, the argument, its value and the rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from convops.core import activations, geometry, torch_private
from convops.core.problem import Spec

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

# Far above real use, and low enough that no index computed from them overflows 64 bits.
MAX_STEP = 2**31 - 1  # a stride, dilation, span, padding or offset
MAX_ELEMENTS = 2**40  # in one tensor, or covered by the windows of one dimension


def check(op: str, condition: Any, message: Callable[[], str]) -> None:
    if condition is True:
        return
    if condition is False:
        raise RuntimeError(f"{op}: {message()}")
    torch_private.symbolic_check(condition, lambda: f"{op}: {message()}")


def check_limit(op: str, name: str, value: int, limit: int) -> None:
    """A symbolic value gets no guard: the call that runs checks the real one."""
    if isinstance(value, int):
        check(op, abs(value) <= limit, lambda: f"{name} is {value}, beyond the limit of {limit}")


def check_sizes(op: str, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is not None:
            elements = math.prod(geometry.at_least(n, 1) for n in spec.shape)
            check_limit(op, f"the number of elements in {name}", elements, MAX_ELEMENTS)


def check_steps(op: str, name: str, values: Sequence[int]) -> None:
    for value in values:
        check(op, value > 0, lambda: f"{name} must be positive, got {list(values)}")
        check_limit(op, name, value, MAX_STEP)


def check_shape(op: str, name: str, spec: Spec | None, shape: Sequence[int], meaning: str) -> None:
    if spec is None:
        return

    def message() -> str:
        return f"{name} has shape {tuple(spec.shape)}, but must be {tuple(shape)}, {meaning}"

    check(op, len(spec.shape) == len(shape), message)
    for actual, expected in zip(spec.shape, shape, strict=True):
        check(op, actual == expected, message)


def check_dtypes(op: str, device: torch.device, input: Spec, **others: Spec | None) -> None:
    """Floating dtypes mix freely; complex and integer ones must all be the input's."""
    known = input.dtype in FLOATS + COMPLEX + INTEGERS
    check(op, known, lambda: f"input has dtype {input.dtype}, which is not supported")
    for name, spec in {"input": input, **others}.items():
        if spec is not None:
            _check_dtype(op, device, name, spec.dtype, input.dtype)


def _check_dtype(op: str, device: torch.device, name: str, dtype: torch.dtype, input: torch.dtype) -> None:
    allowed = FLOATS if input in FLOATS else (input,)
    rule = "be a 16, 32 or 64-bit float" if input in FLOATS else "have the same"
    check(op, dtype in allowed, lambda: f"{name} has dtype {dtype}, but must {rule}, as input has {input}")
    check(
        op,
        device.type != "mps" or dtype not in (torch.float64, torch.complex128),
        lambda: f"{name} has dtype {dtype}, but MPS has no 64-bit floats; use float32 or the CPU",
    )


def check_same_dtype(op: str, name: str, spec: Spec | None, input: Spec) -> None:
    if spec is not None:
        same = spec.dtype == input.dtype
        check(op, same, lambda: f"{name} has dtype {spec.dtype}, but must have the input's, {input.dtype}")


def check_real(op: str, input: Spec) -> None:
    check(op, input.dtype in FLOATS, lambda: f"input has dtype {input.dtype}, but must be a real float")


def check_sequences(op: str, input: Spec) -> None:
    shape = input.shape
    check(op, len(shape) == 3, lambda: f"input has shape {shape}, but must be (batch, channels, length)")
    check_real(op, input)
    check(op, shape[1] > 0, lambda: f"input has shape {shape}, but must have at least one channel")


def checked_activation(op: str, activation: str | None, input: Spec) -> str | None:
    name = activations.canonical(activation)
    if name is not None:
        names = ", ".join([*activations.ACTIVATIONS, *activations.ALIASES])
        check(op, name in activations.ACTIVATIONS, lambda: f"activation {name!r} is not one of {names}")
        real = input.dtype in FLOATS
        check(op, real, lambda: f"activation {name!r} needs real floats, but input has dtype {input.dtype}")
    return name
