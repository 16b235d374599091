"""What all the causal kernels are told: their plan, and the macros of a variant that stays in registers."""

from __future__ import annotations

from typing import NamedTuple

from convops.core.activations import DEFAULT_SLOPE
from convops.core.axes import Axis, axes_of
from convops.core.problem import Backward, CausalBase, CausalUpdate, Conv, Spec
from convops.cpu import launch
from convops.cpu.records import Activation, Layout, Threads

Problem1d = Conv | Backward | CausalBase

_GATES = ("pre_gate", "post_gate", "grad_pre_gate", "grad_post_gate", "grad_residual")
_STATES = ("state", "initial_state", "final_state", "grad_initial_state", "grad_final_state")
_FILTERS = ("weight", "bias", "grad_weight", "grad_bias")
POOL = ("state_indices", "cache_seqlens", "has_initial_state", "write_indices", "rewind")
_TENSORS = (*launch.IMAGES, *_GATES, *_STATES, *_FILTERS, *POOL, "cu_seqlens", "seq_idx", "parents")

Layouts = NamedTuple("Layouts", [(name, Layout) for name in _TENSORS])  # type: ignore[misc]


class Plan(NamedTuple):
    threads: Threads
    activation: Activation
    layouts: Layouts
    batch: int
    sequences: int  # the batch, or those of cu_seqlens
    channels: int
    x_length: int
    y_length: int
    taps: int
    dilation: int
    offset: int
    columns: int  # of a state
    transposed: bool
    adds_residual_last: bool  # or else before the activation

    tile_channels: int
    tile_tokens: int = 0
    chunk: int = 0  # the most tokens that a block gets through before the next has its turn
    parts: int = 1  # into which the backward cuts the tiles of a channel
    # Of packed.h.
    panel_blocks: int = 1
    prefetch_interval: int = 0  # the least work between bursts; 0 if nothing is prefetched
    # Of window.h.
    ahead: int = 0  # tokens by which it prefetches
    streams: bool = False  # whether results go round the caches


def axis_of(p: Problem1d) -> Axis:
    """From the input to the output. The adjoint is a convolution too, with its filter reversed."""
    if isinstance(p, CausalBase):
        return Axis(p.input.shape[2], p.input.shape[2], p.weight.shape[1], 1, p.span, p.dilation)
    axis = axes_of(p)[2]
    if isinstance(p, Conv) and p.transposed:
        return axis._replace(x_size=axis.y_size, y_size=axis.x_size, offset=axis.span - axis.offset)
    return axis


def name_in(problem: Problem1d, name: str) -> str:
    """An update's pool is both its initial and its final state."""
    return "state" if isinstance(problem, CausalUpdate) and name in ("initial_state", "final_state") else name


def plan_of(p: Problem1d, work_per_item: int, tile_channels: int) -> Plan:
    axis, (batch, channels, _), cu_seqlens = axis_of(p), p.input.shape, getattr(p, "cu_seqlens", None)
    return Plan(
        threads=launch.threads(work_per_item),
        activation=Activation.of(p.activation, getattr(p, "negative_slope", DEFAULT_SLOPE)),
        layouts=Layouts(*(launch.layout_of(name, getattr(p, name_in(p, name), None)) for name in _TENSORS)),
        batch=batch,
        sequences=batch if cu_seqlens is None else cu_seqlens.shape[0] - 1,
        channels=channels,
        x_length=axis.x_size,
        y_length=axis.y_size,
        taps=axis.taps,
        dilation=axis.dilation,
        offset=axis.offset,
        columns=p.state.shape[2] if isinstance(p, CausalUpdate) else axis.span,
        transposed=isinstance(p, Conv) and p.transposed,
        adds_residual_last=isinstance(p, CausalBase),
        tile_channels=tile_channels,
    )


def images(problem: Problem1d) -> list[Spec]:
    """All tensors of the input's or the output's shape."""
    gates = [getattr(problem, name, None) for name in _GATES]
    return launch.images_of(problem) + [spec for spec in gates if spec is not None]


def has(problem: Problem1d, *names: str) -> int:
    return int(any(getattr(problem, name, None) for name in names))


def fused_macros(problem: Problem1d) -> dict[str, int | str]:
    return {
        "TAPS": axis_of(problem).taps,
        "ELEMENT": launch.ELEMENTS[problem.input.dtype],
        "ACTIVATION": Activation.of(problem.activation).kind.value,
        "PRE_GATE": has(problem, "pre_gate"),
        "POST_GATE": has(problem, "post_gate"),
        "RESIDUAL": has(problem, "residual", "grad_residual"),
    }
