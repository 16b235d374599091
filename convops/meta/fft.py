"""The long convolution."""

from __future__ import annotations

from typing import Any

import torch

from convops.core import family, layout
from convops.core.problem import Fft, FftBackward, Spec
from convops.meta import checks, signature
from convops.meta.checks import check


def forward(
    device: torch.device,
    input: Spec,
    weight: Spec,
    pre_gate: Spec | None,
    post_gate: Spec | None,
    skip: Spec | None,
    circular: bool,
    op: str = family.FFT,
) -> Fft:
    checks.check_sequences(op, input)
    _, channels, length = input.shape

    def message() -> str:
        rule = f"(filters, taps), with 1 or more taps, and filters that divide the {channels} channels"
        return f"weight has shape {weight.shape}, but must be {rule}"

    check(op, len(weight.shape) == 2, message)
    filters, taps = weight.shape
    check(op, (filters > 0) & (taps > 0), message)
    check(op, channels % filters == 0, message)
    if circular:
        check(
            op,
            taps <= length,
            lambda: f"weight has {taps} taps, but a circular one has at most the input's length, {length}",
        )
    checks.check_sizes(op, input=input, weight=weight)
    others = {"weight": weight, "pre_gate": pre_gate, "post_gate": post_gate, "skip": skip}
    checks.check_dtypes(op, device, input, **others)
    for name in ("pre_gate", "post_gate"):
        checks.check_shape(op, name, others[name], input.shape, "the input's")
    checks.check_shape(op, "skip", skip, (channels,), "one value per channel")
    return Fft(device=device, input=input, circular=circular, output=layout.like(input), **others)  # type: ignore[arg-type]


def backward(device: torch.device, grad_output: Spec, *arguments: Any) -> FftBackward:
    op, mask = family.FFT_BACKWARD, arguments[-1]
    primal = forward(device, *arguments[:-1], op=op)  # type: ignore[misc]
    checks.check_shape(op, "grad_output", grad_output, primal.output.shape, "the output's")
    checks.check_same_dtype(op, "grad_output", grad_output, primal.input)
    check(op, len(mask) == 5, lambda: f"output_mask has {len(mask)} entries, but must have 5")
    fields: dict[str, Any] = dict(zip(Fft.OPERANDS, primal.operands, strict=True))
    for name, spec, wanted in zip(FftBackward.RESULTS, primal.operands, mask, strict=True):
        fields[name] = layout.like(spec) if spec and wanted else None
    return FftBackward(device=device, grad_output=grad_output, circular=primal.circular, **fields)


@signature.memoized
def resolve(tensors: signature.Signatures, circular: bool) -> None:
    """Check a call of the public op, so that an error has its name."""
    device, specs = signature.specs("fft_conv1d", Fft.OPERANDS, tensors)
    forward(device, *specs, circular, op="fft_conv1d")  # type: ignore[call-arg, arg-type, misc]
