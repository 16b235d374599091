"""The six public convolutions: from their arguments to a primitive's, with errors in their own words."""

from __future__ import annotations

from typing import NamedTuple

from convops.core import geometry, layout
from convops.core.geometry import Geometry
from convops.core.problem import Conv, Ints, Spec
from convops.meta import checks, conv, signature
from convops.meta.checks import check

Pairs = list[tuple[int, int]]


class Call(NamedTuple):
    """A public call, resolved."""

    batched: bool
    margins: Pairs | None  # what a padding mode adds to the input first
    size: Ints
    geometry: Geometry
    channels_last: bool
    activation: str | None


def check_input_rank(op: str, input: Spec, rank: int) -> None:
    check(
        op,
        len(input.shape) in (rank + 1, rank + 2),
        lambda: (
            f"input has shape {input.shape}, but must have {rank + 2} dimensions, or {rank + 1} if unbatched"
        ),
    )


def _per_dimension(op: str, name: str, values: Ints, rank: int) -> Ints:
    if name == "padding" and len(values) == 2 * rank:
        pairs = ", ".join(["(before, after)"] * rank) + ("," if rank == 1 else "")
        raise RuntimeError(
            f"{op}: padding is {list(values)}, and libraries disagree on the order of such a flat list; "
            f"give one pair per dimension, padding=({pairs})"
        )
    counts = "1 value" if rank == 1 else f"1 or {rank} values"
    check(op, len(values) in (1, rank), lambda: f"{name} is {list(values)}, but must have {counts}")
    return values * rank if len(values) == 1 else values


def _explicit_pairs(op: str, padding: Ints, padding_after: Ints | None, rank: int) -> Pairs:
    before = _per_dimension(op, "padding", padding, rank)
    if padding_after is None:
        for amount in before:
            check(op, amount >= 0, lambda: negative_padding(list(padding)))
    after = before if padding_after is None else _per_dimension(op, "padding_after", padding_after, rank)
    for amount in (*before, *after):
        checks.check_limit(op, "padding", amount, checks.MAX_STEP)
    return list(zip(before, after, strict=True))


def negative_padding(padding: object) -> str:
    return f"padding is {padding}, but only a (before, after) pair may be negative"


def _check_mode(op: str, mode: str, length: int, before: int, after: int) -> None:
    if mode == "circular":  # wraps round what cropping leaves
        length = length - geometry.at_least(-before, 0) - geometry.at_least(-after, 0)
    for amount in (before, after):
        fits = {"reflect": amount < length, "circular": amount <= length, "replicate": length > 0}[mode]
        check(
            op,
            fits,
            lambda: (
                f"padding ({before}, {after}) is too much for padding_mode={mode!r} on a length of {length}"
            ),
        )


def _forward_size(op: str, length: int, span: int, stride: int, before: int, after: int) -> int:
    padded = length + before + after
    check(
        op,
        padded > span,
        lambda: f"input has a length of {length}, {padded} when padded, less than the kernel's {span + 1}",
    )
    return geometry.forward_size(length, span, stride, before, after)


def _transposed_size(op: str, length: int, span: int, stride: int, before: int, after: int) -> int:
    size = geometry.transposed_size(length, span, stride, before, after)
    check(op, size >= 0, lambda: f"padding crops {before + after} from an output of {size + before + after}")
    return size


def _check_output_padding(op: str, values: Ints, stride: Ints, dilation: Ints, named: bool) -> None:
    for extra, s, d in zip(values, stride, dilation, strict=True):
        if named:
            check(
                op,
                extra == 0,
                lambda: f"output_padding is {list(values)}, but must be 0 with a padding string",
            )
        check(
            op,
            (extra >= 0) & ((extra < s) | (extra < d)),
            lambda: (
                f"output_padding is {list(values)}, but must be at least 0 and below the larger of "
                f"stride {list(stride)} and dilation {list(dilation)}"
            ),
        )


@signature.memoized
def resolve(
    op: str,
    rank: int,
    tensors: signature.Signatures,
    stride: Ints,
    padding: Ints | str,
    padding_after: Ints | None,
    output_padding: Ints | None,
    dilation: Ints,
    groups: int,
    padding_mode: str,
    activation: str | None,
    channels_last: bool | None,
) -> Call:
    """A convolution is transposed if it has an `output_padding`."""
    device, (input, weight, bias, residual) = signature.specs(op, Conv.OPERANDS, tensors)
    check_input_rank(op, input, rank)
    right = len(weight.shape) == rank + 2
    check(op, right, lambda: f"weight has shape {weight.shape}, but must have {rank + 2} dimensions")
    batched = len(input.shape) == rank + 2
    if not batched:
        input = input.batched
    transposed, named = output_padding is not None, isinstance(padding, str)
    channels = conv.check_weight(op, input, weight, groups, transposed)
    stride = _per_dimension(op, "stride", stride, rank)
    dilation = _per_dimension(op, "dilation", dilation, rank)
    checks.check_steps(op, "stride", stride)
    checks.check_steps(op, "dilation", dilation)
    known = padding_mode in geometry.PADDING_MODES
    check(
        op, known, lambda: f"padding_mode {padding_mode!r} is not one of {', '.join(geometry.PADDING_MODES)}"
    )

    spans = [geometry.span(k, d) for k, d in zip(weight.shape[2:], dilation, strict=True)]
    dims = list(zip(input.shape[2:], spans, stride, strict=True))
    if isinstance(padding, str):
        known = padding in geometry.PADDING_NAMES
        check(op, known, lambda: f"padding {padding!r} is not one of {', '.join(geometry.PADDING_NAMES)}")
        pairs = [
            geometry.named_cropping(padding, i, *dim[1:])
            if transposed
            else geometry.named_padding(padding, i, *dim)
            for i, dim in enumerate(dims)
        ]
    else:
        pairs = _explicit_pairs(op, padding, padding_after, rank)

    if output_padding is not None:
        extras = _per_dimension(op, "output_padding", output_padding, rank)
        _check_output_padding(op, extras, stride, dilation, named)
        pairs = [(before, after - extra) for (before, after), extra in zip(pairs, extras, strict=True)]
        size = tuple(_transposed_size(op, *dim, *pair) for dim, pair in zip(dims, pairs, strict=True))
    elif named and padding != "valid":
        size = tuple((length + s - 1) // s for length, _, s in dims)
    else:
        size = tuple(_forward_size(op, *dim, *pair) for dim, pair in zip(dims, pairs, strict=True))

    offset, margins = tuple(before for before, _ in pairs), None
    if padding_mode != "zeros" and 0 not in input.shape[:2]:
        for length, pair in zip(input.shape[2:], pairs, strict=True):
            _check_mode(op, padding_mode, length, *pair)
        margins = pairs

    if channels_last is None:
        channels_last = layout.is_channels_last(input) or layout.is_channels_last(weight)
    shape = (input.shape[0], channels, *size)
    checks.check_shape(op, "residual", residual, shape if batched else shape[1:], "the output's")
    if residual is not None and not batched:
        residual = residual.batched
    shared = Geometry(stride, offset, dilation, groups)
    problem = conv.describe(
        op, transposed, device, input, weight, bias, residual, size, *shared, False, activation, 0
    )
    if margins is not None:
        shared = shared._replace(offset=(0,) * rank)
    return Call(batched, margins, size, shared, channels_last, problem.activation)
