"""The streams: which frames a state holds, and what a chunk then gives."""

from __future__ import annotations

from typing import NamedTuple

from convops.core import geometry, layout
from convops.core.problem import Ints, Spec
from convops.meta import checks, public, signature
from convops.meta.checks import check

FORWARD, TRANSPOSED = "stream_conv", "stream_conv_transpose"
STARTS = ("zeros", "replicate")
_OPERANDS = ("input", "weight", "bias", "state")


class Step(NamedTuple):
    """A call on one chunk, resolved."""

    op: str
    convolution: public.Call  # of which all but the size and the offset in time hold
    padding_mode: str
    start: str | None  # what stands before the chunk, if no state does
    history: int
    held: int  # frames before the chunk: the history, and those of an unfinished stride
    outputs: int
    kept: int  # frames of the new state


def _with_time(op: str, name: str, padding: Ints, rank: int) -> Ints:
    check(
        op,
        len(padding) in (1, rank - 1),
        lambda: (
            f"{name} has {len(padding)} values, but time takes none: give one, or one for each of the "
            f"{rank - 1} other spatial dimensions"
        ),
    )
    return (0, *(padding * (rank - 1) if len(padding) == 1 else padding))


def _check_state(op: str, state: Spec, input: Spec, rank: int) -> None:
    """All but its frames."""

    def message(what: str) -> str:
        return f"state has shape {state.shape} and input {input.shape}, but they must have the same {what}"

    check(op, len(state.shape) == len(input.shape), lambda: message("number of dimensions"))
    names = ["batch size", "channels", None, *["size in each dimension after time"] * (rank - 1)]
    for name, held, given in zip(names[-len(input.shape) :], state.shape, input.shape, strict=True):
        if name is not None:
            check(op, held == given, lambda name=name: message(name))  # type: ignore[misc]


def _check_frames(op: str, held: int, least: int, most: int) -> None:
    def message() -> str:
        wanted = least if layout.certainly(least == most) else f"{least} to {most}"
        return f"state holds {held} frames, but with this kernel size, dilation and stride must hold {wanted}"

    check(op, held >= least, message)
    check(op, held <= most, message)


@signature.memoized
def resolve(
    op: str,
    tensors: signature.Signatures,
    stride: Ints,
    padding: Ints | str,
    padding_after: Ints | None,
    dilation: Ints,
    groups: int,
    start: str,
    padding_mode: str,
    activation: str | None,
) -> Step:
    count = 3 if tensors[3] is None else 4
    device, (input, weight, _, *states) = signature.specs(op, _OPERANDS[:count], tensors[:count])
    rank, transposed = len(weight.shape) - 2, op == TRANSPOSED
    check(op, 1 <= rank <= 3, lambda: f"weight has shape {weight.shape}, but must have 3, 4 or 5 dimensions")
    public.check_input_rank(op, input, rank)
    check(op, start in STARTS, lambda: f"start {start!r} is not one of {', '.join(STARTS)}")
    if not isinstance(padding, str):
        for amount in padding if padding_after is None else ():
            check(op, amount >= 0, lambda given=list(padding): public.negative_padding(given))  # type: ignore[misc]
        padding = _with_time(op, "padding", padding, rank)
        padding_after = None if padding_after is None else _with_time(op, "padding", padding_after, rank)

    # All but time is as in a plain convolution of a chunk that is one window long.
    span = geometry.span(weight.shape[2], dilation[0] if dilation else 1)
    shape, frames = list(input.shape), input.shape[-rank]
    shape[-rank] = span + 1
    convolution = public.resolve(
        op,
        rank,
        ((tuple(shape), *tensors[0][1:]), *tensors[1:3], None),
        stride,
        padding,
        padding_after,
        (0,) if transposed else None,
        dilation,
        groups,
        padding_mode,
        activation,
        any(map(layout.is_channels_last, (input if len(shape) == rank + 2 else input.batched, weight))),
    )
    margins = convolution.margins if rank > 1 else None
    convolution = convolution._replace(margins=margins and [(0, 0), *margins[1:]])

    step = convolution.geometry.stride[0]
    held = history = geometry.history(span, step, transposed)
    begins = True
    for state in states:
        checks.check_dtypes(op, device, input, state=state)
        _check_state(op, state, input, rank)
        # There is nothing to replicate before the first frame, and until then a state has no frames.
        begins = start == "replicate" and bool(state.shape[-rank] == 0)
        if not begins:
            held = state.shape[-rank]
            _check_frames(op, held, history, history if transposed else history + step - 1)
    if begins and start == "replicate" and frames == 0:
        return Step(op, convolution, padding_mode, "zeros", history, 0, 0, 0)
    waiting = held - history + frames
    outputs, kept = (frames * step, history) if transposed else (waiting // step, history + waiting % step)
    return Step(op, convolution, padding_mode, start if begins else None, history, held, outputs, kept)
