"""A kernel family: one way to run an op on one device. A device is an ordered tuple of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

# Takes a problem's operands and then its results, and writes every element of the results.
Launch = Callable[..., Any]
# Takes a call's tensors, and returns what its op returns.
Run = Callable[..., Any]

FORWARD, ADJOINT, WEIGHT_GRAD, BACKWARD = "conv_forward", "conv_adjoint", "conv_weight_grad", "conv_backward"
CONVOLUTIONS = (FORWARD, ADJOINT, WEIGHT_GRAD, BACKWARD)
CAUSAL, CAUSAL_BACKWARD, CAUSAL_UPDATE = "causal_forward", "causal_backward", "causal_update"
CAUSAL_GATED_BACKWARD = "causal_gated_backward"
CAUSAL_BACKWARDS = (CAUSAL_BACKWARD, CAUSAL_GATED_BACKWARD)
FFTS = FFT, FFT_BACKWARD = "fft_forward", "fft_backward"


def no_reason(problem: Any) -> None:
    return None


def no_variants(problem: Any) -> Sequence[Launch]:
    return ()


class KernelUnavailable(RuntimeError):
    """This machine cannot build a kernel, or has no room for it.

    `Family.plan` raises it, or else the launch does, before it has written any operand. Dispatch warns once
    for each `subject` and moves on to the next family, unless a family is forced or selection is strict, as
    it is under emulation, in the tests, and in the commands `check` and `report`.
    """

    def __init__(self, message: str, subject: str | None = None) -> None:
        super().__init__(message)
        self.subject = subject or message


@dataclass(frozen=True)
class Family:
    """Families that serve different ops of one device may share a name, so that one name forces all."""

    name: str
    ops: tuple[str, ...]
    # Does all the work that depends on the problem alone; selection caches what it returns.
    plan: Callable[[Any], Launch]
    # Why it cannot run the problem, or None.
    declines: Callable[[Any], str | None] = no_reason
    # Why a later family, and in the end the vendor, should be faster; or None. Dispatch, the compiler and
    # `convert(layers="faster")` all go by this alone. Forcing and measuring ignore it.
    defers: Callable[[Any], str | None] = no_reason
    # Other tilings, for measured selection to time beside `plan`'s.
    variants: Callable[[Any], Sequence[Launch]] = no_variants
    # Only a "native" launch is handed its results. The others take the operands alone and return a
    # tuple of tensors, which `dispatch` adopts or copies into the promised strides.
    kind: Literal["native", "aten", "composed"] = "native"
    alias: str | None = None  # another family's name, which forces this one too


# Runs a function that launches work on a device, and returns the seconds that the work takes.
Clock = Callable[[Callable[[], Any], torch.device], float]


@dataclass(frozen=True, eq=False)
class Backend:
    """All that dispatch knows of a device."""

    name: str
    # In order of preference. A function, so that a kernel compiler is imported at first use.
    families: Callable[[], tuple[Family, ...]]
    # Whether dense fp32 products may use TF32 at present.
    tf32: Callable[[], bool] = lambda: False
    # Whether the user wants families chosen by timing them, and the clock to do it with, if one can
    # run at present.
    measures: Callable[[], bool] = lambda: False
    clock: Callable[[], Clock | None] = lambda: None
    # The card that runs a device's tensors, as `Problem.arch` names it.
    arch: Callable[[torch.device], str] = lambda device: ""
    # Whether its fused backward recomputes an activation in less time than it takes to read the output.
    bound_by_memory: bool = False
