"""Plans for kernels/lines.cpp: the causal family, and 1d depthwise convolution with a stride of 1."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from convops.core.activations import DEFAULT_SLOPE
from convops.core.axes import Axis, axes_of
from convops.core.family import Launch
from convops.core.geometry import ceil_div
from convops.core.problem import Backward, Causal, CausalBackward, CausalBase, CausalUpdate, Conv, Spec
from convops.cpu import launch, records
from convops.cpu.launch import as_indices, as_sample, as_weight, images_of

Line = Conv | Backward | CausalBase

# A tape holds the span, however short the sequence.
MOST_SPAN = 1 << 16
# Tokens in a piece. Along time, its tapes stay in the first-level cache; across channels, each token of
# it is a stream from memory.
PIECE_ALONG_TIME, PIECE_ACROSS_CHANNELS = 1024, 32
# In tokens: a shorter line is mostly the cost of starting it.
SHORTEST_ALONG_TIME = 48
# With fewer elements, a call does not repay the compile of a variant of its own. Across fewer channels,
# too many steps in registers would be at an edge.
FEWEST_SPECIALISED, NARROWEST_IN_REGISTERS = 1 << 18, 64
_TAPES_ARE_SLOWER_ACROSS = 8
_MOST_TAPS_IN_REGISTERS, _MOST_VECTORS_IN_A_WINDOW = 8, 8
# Along time a cut loses what was prefetched, so a call with lines for many threads gets few cuts.
_PIECES_IN_A_STRETCH, _PIECES_IN_A_LONG_STRETCH, _MANY_LINES = 8, 64, 512
# A longer sum in fp32 would lose digits.
_MOST_PIECES_IN_A_SHARE = 2048
# Across channels, an item reads whole pages of each token, unless that leaves too few items for the threads.
_NARROWEST_GROUP, _WIDEST_GROUP, _FEWEST_ITEMS = 512, 2048, 16

_GATES = ("pre_gate", "post_gate", "grad_pre_gate", "grad_post_gate", "grad_residual")
# The tensors that `run` takes in the forward.
_POOL = ("state_indices", "cache_seqlens", "has_initial_state", "write_indices", "rewind")
_FORWARD = (*Causal.OPERANDS, *Causal.RESULTS, *_POOL)


def images(problem: Line) -> list[Spec]:
    """All tensors of the input's or the output's shape."""
    gates = [getattr(problem, name, None) for name in _GATES]
    return images_of(problem) + [spec for spec in gates if spec is not None]


def _runs_along_time(problem: Line) -> bool:
    channels_last = any(spec.shape[1] > 1 and spec.strides[1] == 1 for spec in images_of(problem))
    return not channels_last and problem.input.shape[2] >= SHORTEST_ALONG_TIME


def runs_in_registers(problem: Line, axis: Axis) -> bool:
    x, dense = problem.input, 2 if _runs_along_time(problem) else 1
    return (
        x.numel >= FEWEST_SPECIALISED // (1 if dense == 2 else _TAPES_ARE_SLOWER_ACROSS)
        and (dense == 2 or x.shape[1] >= NARROWEST_IN_REGISTERS)
        and 1 < axis.taps <= _MOST_TAPS_IN_REGISTERS
        and axis.span <= _MOST_VECTORS_IN_A_WINDOW * (launch.lanes() if dense == 2 else 1)
        and not (isinstance(problem, Conv) and problem.residual)
        and all(spec.dtype == x.dtype and spec.strides[dense] == 1 for spec in images(problem))
    )


def _has(problem: Line, *names: str) -> int:
    return int(any(getattr(problem, name, None) for name in names))


def elementwise_macros(problem: Line) -> dict[str, int | str]:
    """What a variant in registers knows of all that surrounds the filter."""
    return {
        "ELEMENT": launch.ELEMENTS[problem.input.dtype],
        "ACTIVATION": records.Activation.of(problem.activation).kind.value,
        "PRE_GATE": _has(problem, "pre_gate"),
        "POST_GATE": _has(problem, "post_gate"),
        "RESIDUAL": _has(problem, "residual", "grad_residual"),
    }


def _variant(problem: Line, axis: Axis) -> dict[str, int | str]:
    along_time, masked = _runs_along_time(problem), _has(problem, "seq_idx")
    shared = {"BACKWARD": _has(problem, "grad_output"), "ALONG_TIME": int(along_time), "MASKED": masked}
    if runs_in_registers(problem, axis):
        return {**shared, "TAPS": axis.taps, "DILATION": axis.dilation, **elementwise_macros(problem)}
    is_long = axis.taps > _MOST_TAPS_IN_REGISTERS and problem.input.numel * axis.taps >= FEWEST_SPECIALISED
    return {**shared, "TAPS": 0, "PHASED": int(is_long and along_time and axis.dilation == 1 and not masked)}


def _group(channels: int, stretches: int, in_registers: bool) -> int:
    """The blocks in an item across channels. Four fill whole cache lines."""
    widest = _WIDEST_GROUP if in_registers else _WIDEST_GROUP // 2
    wanted = min(ceil_div(_FEWEST_ITEMS, stretches), channels // _NARROWEST_GROUP)
    return 4 * ceil_div(channels, 4 * launch.lanes() * max(ceil_div(channels, widest), wanted))


def _piece_in_registers(bytes_per_token: int) -> int:
    """Across channels, in whole runs. It shares the second-level cache with the next, which is prefetched."""
    return 4 if bytes_per_token > 1 << 14 else 8 if bytes_per_token > 1 << 11 else 32


def _kernel(problem: Line, axis: Axis, tensors: Sequence[Spec | None]) -> Launch:
    (batch, channels), lanes, variant = problem.input.shape[:2], launch.lanes(), _variant(problem, axis)
    along_time, in_registers = variant["ALONG_TIME"], bool(variant["TAPS"])
    length, tokens_per_vector = max(axis.x_size, axis.y_size), lanes if along_time else 1
    piece = max(PIECE_ALONG_TIME if along_time else PIECE_ACROSS_CHANNELS, 4 * axis.span)
    piece = ceil_div(piece if in_registers else min(piece, length), tokens_per_vector) * tokens_per_vector
    pieces = (
        _PIECES_IN_A_LONG_STRETCH if along_time and batch * channels >= _MANY_LINES else _PIECES_IN_A_STRETCH
    )
    stretch = piece * pieces
    stretches, all_pieces = batch * ceil_div(length, stretch), batch * ceil_div(length, piece)
    group = 1 if along_time else _group(channels, stretches, in_registers)
    if in_registers and not along_time:
        piece = _piece_in_registers(group * lanes * problem.input.dtype.itemsize * len(images(problem)))
    groups, work, shares = ceil_div(channels, group * lanes), batch * channels * length * axis.taps, stretches
    if variant["BACKWARD"]:
        shares = max(launch.parts(stretches, groups, work), all_pieces // _MOST_PIECES_IN_A_SHARE)
    ahead = piece if in_registers or launch.outgrows_cache(images(problem)) else 0
    streams = launch.outgrows_cache([problem.input])  # each result is about as large

    cu_seqlens, causal = getattr(problem, "cu_seqlens", None), isinstance(problem, CausalBase)
    extents = (batch, axis.x_size, axis.y_size, batch if cu_seqlens is None else cu_seqlens.shape[0] - 1)
    columns = problem.state.shape[2] if isinstance(problem, CausalUpdate) else axis.span
    taps = (axis.taps, axis.dilation, axis.offset)
    return launch.kernel(
        "kernels/lines.cpp",
        variant,
        work_per_item=work // (shares * groups),
        activation=problem.activation,
        slope=getattr(problem, "negative_slope", DEFAULT_SLOPE),
        plan=(*extents, *taps, channels, columns, causal, ahead, streams, piece, stretch, group, shares),
        tensors=tensors,
    )


def axis_of(problem: CausalBase) -> Axis:
    length = problem.input.shape[2]
    return Axis(length, length, problem.weight.shape[1], 1, problem.span, problem.dilation)


def layout_of(problem: CausalBase, name: str) -> Spec | None:
    """A tensor of a causal problem, as the kernels index it."""
    spec: Spec | None = getattr(problem, name, None)
    if spec is None or len(spec.shape) == 3:
        return spec
    return as_sample(spec) if spec.dtype.is_floating_point else as_indices(spec)


def plan_causal(problem: Causal | CausalBackward | CausalUpdate) -> Launch:
    p, given = problem, problem.OPERANDS + problem.RESULTS
    names = given if isinstance(p, CausalBackward) else _FORWARD
    if isinstance(p, CausalUpdate):
        names = tuple("state" if name in ("initial_state", "final_state") else name for name in names)
    run = _kernel(p, axis_of(p), [layout_of(p, name) for name in names])
    pick = operator.itemgetter(*(given.index(name) if name in given else -1 for name in names))
    return run if names == given else lambda *tensors: run(*pick((*tensors, None)))


def suits(problem: Conv | Backward) -> bool:
    """Whether a convolution has the form that lines.cpp takes, and runs faster there than in tiles."""
    axis = axes_of(problem)[2]
    fits = problem.rank == 1 and axis.stride == 1 and 0 <= axis.offset <= axis.span <= MOST_SPAN
    return fits and (_runs_along_time(problem) or runs_in_registers(problem, axis))


def plan_convolution(problem: Conv | Backward) -> Launch:
    p, axis = problem, axes_of(problem)[2]
    weight, bias, plain = as_weight(p.weight), as_sample(p.bias), (None,) * 5  # no state, packing or gate
    if isinstance(p, Backward):
        results, others = (p.grad_input, as_weight(p.grad_weight), as_sample(p.grad_bias)), (None,) * 4
        run = _kernel(p, axis, (p.grad_output, None, p.input, weight, bias, *plain, *results, *others))
        return lambda grad, x, w, bias, *results: run(grad, None, x, w, bias, *plain, *results, *others)
    if p.transposed:  # the adjoint is the convolution with the filter read backwards, from its last tap
        axis = axis._replace(x_size=axis.y_size, y_size=axis.x_size, offset=axis.span - axis.offset)
        weight = as_weight(p.weight._replace(strides=(*p.weight.strides[:2], -p.weight.strides[2])))
    rest = (None,) * (1 + len(_POOL))
    run = _kernel(p, axis, (p.input, weight, bias, *plain, p.residual, p.output, *rest))
    return lambda x, w, bias, residual, output: run(
        x, w[:, :, -1:] if p.transposed else w, bias, *plain, residual, output, *rest
    )
