"""`stream_conv` and `stream_conv_transpose`: a convolution over the frames of a state and then a chunk."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core import family, geometry, layout, settings
from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import Run
from convops.core.layout import certainly
from convops.core.problem import Spec
from convops.core.schemas import Values
from convops.dispatch import plans
from convops.meta import stream
from convops.meta.contents import check_storage, storage_check
from convops.meta.signature import signatures
from convops.meta.stream import Step
from convops.ops import shortcut
from convops.ops.margins import with_margins

LARGE_CHUNK = 2**20  # elements; below that a second convolution costs more than the memory is worth


def _joined(parts: tuple[Tensor, ...], channels_last: bool) -> Tensor:
    """A copy, end to end in time."""
    if channels_last:
        return torch.cat([part.movedim(1, -1) for part in parts], 1).movedim(-1, 1)
    return torch.cat(parts, 2)


def _result(parts: tuple[Tensor, ...], channels_last: bool) -> Tensor:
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


def _scalars(step: Step, slope: float, size: int, offset: int) -> Values:
    """The primitive's, with this size and offset in time."""
    _, _, sizes, (stride, offsets, *rest), channels_last, activation = step.convolution
    return (size, *sizes[1:]), stride, (offset, *offsets[1:]), *rest, channels_last, activation, slope


def _primitive(step: Step) -> str:
    return family.ADJOINT if step.op == stream.TRANSPOSED else family.FORWARD


def _offset_when_joined(step: Step) -> int:
    return step.held * step.convolution.geometry.stride[0] if step.op == stream.TRANSPOSED else 0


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
    step: Step,
    slope: float,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    run: Run = shortcut.call,
) -> tuple[Tensor, Tensor]:
    """`run` takes a primitive's name, tensors and other arguments."""

    def convolve(frames: Tensor, size: int, offset: int) -> Tensor:
        if (margins := step.convolution.margins) is not None and not certainly(size == 0):
            frames = with_margins(frames, margins, step.padding_mode)
        output: Tensor = run(
            _primitive(step), (frames, weight, bias, None), _scalars(step, slope, size, offset)
        )
        return output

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
            convolve(_joined((past, head), last), seam, 0),
            convolve(input, step.outputs - seam, -skipped),
        )
        output = _result(parts, step.convolution.channels_last)
        del parts
    elif step.start == "zeros" or certainly(step.held == 0):
        output = convolve(input, step.outputs, 0 if transposed else step.held)
    else:
        whole = _joined((past, chunk), last)
        output = convolve(whole, step.outputs, _offset_when_joined(step))

    # A state that is cut from the chunk alone has no earlier chunk in its graph.
    if certainly(step.kept <= length):
        whole = chunk
    elif whole is None:
        whole = _joined((past, chunk), last)
    state = _result((whole.narrow(2, whole.shape[2] - step.kept, step.kept),), last)
    return (output, state) if step.convolution.batched else (output.squeeze(0), state.squeeze(0))


def _in_one_launch(op: str, of_stream: Any, specs: list[Any], output: Spec, state: Spec) -> Run:
    """For a kernel that joins the frames and cuts the state itself."""
    check = storage_check(op, ("input", "weight", "bias", "state"), specs)
    launch, of_output, of_state = of_stream(specs[3], specs[0], state), output[:2], state[:2]

    def run(*tensors: Any) -> tuple[Tensor, Tensor]:
        check(tensors)
        output, state = tensors[0].new_empty_strided(*of_output), tensors[0].new_empty_strided(*of_state)
        launch(*tensors, output, state)
        return output, state

    return run


def bind(step: Step, slope: float, input: Tensor, weight: Tensor, bias: Any, state: Any) -> Run:
    """`advance` for the shortcut. A step of a running stream is one join, one primitive and one cut."""
    tensors, last = (input, weight, bias, state), layout.is_channels_last(input)
    is_running = step.held == 0 or (step.start is None and state.dtype == input.dtype)
    is_plain = step.convolution.batched and step.convolution.margins is None
    if shortcut.is_recorded(tensors) or not (is_running and is_plain) or input.numel() >= LARGE_CHUNK:
        return functools.partial(advance, step, slope)

    specs, active = [None if t is None else Spec.of(t) for t in tensors], settings.current()
    kept = layout.dense((*input.shape[:2], step.kept, *input.shape[3:]), input.dtype, last)
    whole = _joined((state, input), last) if step.held else input
    op, operands = _primitive(step), (whole, weight, bias, None)
    scalars = _scalars(step, float(slope), step.outputs, _offset_when_joined(step))
    if input.is_cpu and active.emulator is None:
        plan: Any = plans.plan_for(op, plans.BACKENDS["cpu"], operands, scalars, active)
        if of_stream := getattr(plan.default.launch, "of_stream", None):
            return _in_one_launch(step.op, of_stream, specs, plan.problem.output, kept)

    check, convolve = (
        storage_check(step.op, ("input", "state"), specs[::3]),
        shortcut.bind(op, operands, scalars),
    )
    tail = (2, whole.shape[2] - step.kept, step.kept)
    is_laid_out = Spec.of(whole.narrow_copy(*tail)) == kept

    def run(input: Tensor, weight: Tensor, bias: Any, state: Any) -> tuple[Tensor, Tensor]:
        check((input, state))
        whole = _joined((state, input), last) if step.held else input
        state = whole.narrow_copy(*tail) if is_laid_out else _result((whole.narrow(*tail),), last)
        return convolve(whole, weight, bias, None), state

    return run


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
    negative_slope: float = DEFAULT_SLOPE,
    run: Run = shortcut.call,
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
    return advance(step, negative_slope, input, weight, bias, state, run)
