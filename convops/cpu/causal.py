"""Which kernel runs a causal convolution.

Over channels-last rows with no seams or gates, it is a plain depthwise convolution. Unless lines.cpp keeps
the filter in registers, tiles.cpp runs that with fewer loads.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from convops.core import layout
from convops.core.activations import DEFAULT_SLOPE
from convops.core.family import Launch
from convops.core.problem import Backward, Causal, CausalBackward, Conv, Spec
from convops.cpu import lines, tiles


def _is_plain(p: Causal | CausalBackward) -> bool:
    seams = [p.initial_state, p.cu_seqlens, p.seq_idx, None if isinstance(p, Causal) else p.grad_final_state]
    fits = layout.is_channels_last(p.input) and p.span <= p.input.shape[2]
    return fits and not (any(seams) or p.gated)


def _as_filters(weight: Spec) -> Spec:
    """(C, K) as (C, 1, K)."""
    return Spec(
        (weight.shape[0], 1, weight.shape[1]), (weight.strides[0], 0, weight.strides[1]), weight.dtype
    )


def plan(problem: Causal | CausalBackward) -> Launch:
    p = problem
    if not _is_plain(p) or lines.runs_in_registers(p, lines.axis_of(p)):
        return lines.plan_causal(p)
    relation = {"stride": (1,), "offset": (p.span,), "dilation": (p.dilation,), "groups": p.input.shape[1]}
    operands = {"input": p.input, "weight": _as_filters(p.weight), "bias": p.bias}
    shared: dict[str, Any] = {
        "device": p.device,
        "activation": p.activation,
        "negative_slope": DEFAULT_SLOPE,
        **relation,
        **operands,
    }
    if isinstance(p, CausalBackward):
        results: dict[str, Any] = {
            "grad_input": p.grad_input,
            "grad_weight": _as_filters(p.grad_weight),
            "grad_bias": p.grad_bias,
        }
        backward = tiles.plan(Backward(grad_output=p.grad_output, **results, **shared))
        names = p.OPERANDS + p.RESULTS
        shared_tensors = operator.itemgetter(*map(names.index, Backward.OPERANDS + Backward.RESULTS))
        return lambda *tensors: backward(*shared_tensors(tensors))
    forward = tiles.plan(Conv(residual=None, output=p.output, transposed=False, **shared))

    def launch(input: Tensor, weight: Tensor, bias: Tensor | None, *others: Tensor | None) -> None:
        *_, output, final_state = others
        forward(input, weight, bias, None, output)
        if final_state is not None:
            final_state.copy_(input[..., -p.span :])

    return launch
