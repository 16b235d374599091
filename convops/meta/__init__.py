"""Validation, and the shape, dtype and strides of every result. No other code decides these.

The function for an op takes a device and then the op's arguments, with a `Spec` for each tensor, and
returns a problem or raises. Sizes may be symbolic.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from convops.core import family
from convops.core.problem import Problem
from convops.core.schemas import PRIMITIVES
from convops.meta import causal, conv, fft, signature

_DESCRIBE: dict[str, Callable[..., Problem]] = {
    family.FORWARD: conv.forward,
    family.ADJOINT: conv.adjoint,
    family.WEIGHT_GRAD: conv.weight_grad,
    family.BACKWARD: conv.backward,
    family.CAUSAL: causal.forward,
    family.CAUSAL_BACKWARD: causal.backward,
    family.CAUSAL_GATED_BACKWARD: causal.gated_backward,
    family.CAUSAL_UPDATE: causal.update,
    family.FFT: fft.forward,
    family.FFT_BACKWARD: fft.backward,
}


def describe(
    op: str, tensors: signature.Signatures, scalars: tuple[Any, ...], as_device: str = ""
) -> Problem:
    """The problem for a call of a primitive. `as_device` applies another device's rules, for emulation."""
    device, specs = signature.specs(op, PRIMITIVES[op].OPERANDS, tensors)
    problem = _DESCRIBE[op](torch.device(as_device) if as_device else device, *specs, *scalars)
    return dataclasses.replace(problem, device=device) if as_device else problem
