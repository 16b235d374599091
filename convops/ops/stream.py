"""`stream_conv` and `stream_conv_transpose`: a convolution over the frames of a state and then a chunk."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from convops.core import family, geometry, layout
from convops.core.activations import DEFAULT_SLOPE
from convops.core.layout import certainly
from convops.meta import stream
from convops.meta.contents import check_storage
from convops.meta.signature import signatures
from convops.meta.stream import Step
from convops.ops import shortcut
from convops.ops.margins import with_margins

LARGE_CHUNK = 2**20  # elements; below that a second convolution costs more than the memory is worth


def _joined(parts: Sequence[Tensor], channels_last: bool) -> Tensor:
    """A copy, end to end in time."""
    if channels_last:
        return torch.cat([part.movedim(1, -1) for part in parts], 1).movedim(-1, 1)
    return torch.cat(list(parts), 2)


def _result(parts: Sequence[Tensor], channels_last: bool) -> Tensor:
    """The same with all strides set by the layout rule."""
    return layout.arranged(_joined(parts, channels_last), channels_last)


def _tracked(tensor: Tensor) -> Tensor:
    """A view whose gradient comes back in the tensor's own layout: that of a slice is always contiguous."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    if layout.is_channels_last(tensor):
        return tensor.movedim(1, -1).narrow(0, 0, tensor.shape[0]).movedim(-1, 1)
    return tensor.narrow(0, 0, tensor.shape[0])


def _past(step: Step, chunk: Tensor, state: Tensor | None) -> Tensor:
    """The frames before the chunk."""
    if state is not None and step.start is None:
        return _tracked(state).to(chunk.dtype)
    first = chunk.narrow(2, 0, 1) if step.start == "replicate" else chunk.new_zeros(())
    return first.expand(*chunk.shape[:2], step.held, *chunk.shape[3:])


def _convolve(
    step: Step, frames: Tensor, weight: Tensor, bias: Tensor | None, size: int, offset: int
) -> Tensor:
    """With this size and offset in time."""
    _, pairs, sizes, (stride, offsets, *rest), channels_last, activation = step.convolution
    if pairs is not None and not certainly(size == 0):
        frames = with_margins(frames, pairs, step.padding_mode)
    op = family.ADJOINT if step.op == stream.TRANSPOSED else family.FORWARD
    shared = ((size, *sizes[1:]), stride, (offset, *offsets[1:]), *rest)
    scalars = (*shared, channels_last, activation, DEFAULT_SLOPE)
    return shortcut.call(op, (frames, weight, bias, None), scalars)


def _seam(step: Step, input: Tensor, weight: Tensor) -> int:
    """How many outputs reach into the past, if those should be computed apart from the rest; or else 0.

    The convolution then reads a large chunk where it lies. The two parts of the output have to be joined,
    but by then the copies that a vendor library makes of its operands are gone.
    """
    elements = input.numel()
    if step.op == stream.TRANSPOSED or not certainly(elements >= LARGE_CHUNK):
        return 0
    if step.start == "zeros" and certainly(weight.shape[1] == 1):  # these kernels pad without a copy
        return 0
    seam = geometry.ceil_div(step.held, step.convolution.geometry.stride[0])
    produced = input.shape[0] * weight.shape[0] * step.outputs * math.prod(step.convolution.size[1:])
    pays = (seam < step.outputs, produced <= 2 * elements, weight.numel() <= elements)
    return seam if all(map(certainly, pays)) else 0


def advance(
    step: Step, input: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_storage(step.op, input=input, state=state)
    if not step.convolution.batched:
        input, state = input[None], None if state is None else state[None]
    chunk, last, length = _tracked(input), layout.is_channels_last(input), input.shape[2]
    past, stride = _past(step, chunk, state), step.convolution.geometry.stride[0]
    transposed, whole = step.op == stream.TRANSPOSED, None

    if seam := _seam(step, input, weight):
        skipped = seam * stride - step.held  # frames of the chunk before the first window that lies in it
        head = chunk.narrow(2, 0, skipped + step.history)
        parts = (
            _convolve(step, _joined((past, head), last), weight, bias, seam, 0),
            _convolve(step, input, weight, bias, step.outputs - seam, -skipped),
        )
        output = _result(parts, step.convolution.channels_last)
        del parts
    elif step.start == "zeros" or certainly(step.held == 0):
        output = _convolve(step, input, weight, bias, step.outputs, 0 if transposed else step.held)
    else:
        whole = _joined((past, chunk), last)
        output = _convolve(step, whole, weight, bias, step.outputs, step.held * stride if transposed else 0)

    # A state that is cut from the chunk alone has no earlier chunk in its graph.
    if certainly(step.kept <= length):
        whole = chunk
    elif whole is None:
        whole = _joined((past, chunk), last)
    state = _result([whole.narrow(2, whole.shape[2] - step.kept, step.kept)], last)
    return (output, state) if step.convolution.batched else (output.squeeze(0), state.squeeze(0))


def composite(
    op: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str | None = None,
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    padding_after: Sequence[int] | None = None,
    start: str = "zeros",
    padding_mode: str = "zeros",
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    if padding is None and padding_after is not None:
        raise RuntimeError(f"{op}: padding_after is {list(padding_after)}, but there is no padding before it")
    step = stream.resolve(
        op,
        signatures((input, weight, bias, state)),
        tuple(stride),
        "same" if padding is None else padding if isinstance(padding, str) else tuple(padding),
        None if padding_after is None else tuple(padding_after),
        tuple(dilation),
        groups,
        start,
        padding_mode,
        activation,
    )
    return advance(step, input, weight, bias, state)
