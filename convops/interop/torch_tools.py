"""For those of torch's tools that know a convolution only as an ATen op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from convops.core import family, torch_private
from convops.core.torch_private import Op

CONVOLUTIONS = (family.FORWARD, family.ADJOINT, family.CAUSAL)

_RECOMPUTE = (False, CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def _as_aten_takes_them(name: str, input: Any, weight: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
    """The arguments of the nearest `aten.convolution`, whose padding is ours before the input."""
    if name == family.CAUSAL:
        return (
            input,
            weight,
            bias,
            [1],
            [rest[3] * (weight.shape[-1] - 1)],
            [rest[3]],
            False,
            [0],
            len(weight),
        )
    _, size, stride, offset, dilation, groups, *_ = rest
    return input, weight, bias, stride, offset, dilation, name == family.ADJOINT, [0] * len(size), groups


@dataclasses.dataclass
class _Policy:
    """A selective checkpoint's policy, asked again in ATen's terms before a convolution is recomputed."""

    given: Callable[..., Any]

    def __call__(self, context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        verdict = self.given(context, op, *args, **kwargs)
        if verdict in _RECOMPUTE and isinstance(op, Op) and op.namespace == "convops":
            name = op.name().partition("::")[2]
            if name in CONVOLUTIONS:
                return self.given(
                    context, torch.ops.aten.convolution.default, *_as_aten_takes_them(name, *args)
                )
        return verdict


def under_selective_checkpoint(mode: Any, op: Op, types: Any, args: Any, kwargs: Any) -> Any:
    policy = getattr(mode, "policy_fn", None)  # later releases ask it in the forward pass alone
    if policy is not None and not isinstance(policy, _Policy):
        mode.policy_fn = _Policy(policy)
    return mode.__torch_dispatch__(op, types, args, kwargs)


@torch_private.constant_when_compiled  # the Dynamo of torch 2.11 takes every compilation for an export
def is_exporting() -> bool:
    """Whether a program is being recorded for other tools, which know a convolution only as ATen's."""
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())


def refuse_torchscript_onnx() -> None:
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise RuntimeError(
            "convops: the TorchScript exporter records each op whole, and ONNX has none of ours. Call "
            "torch.onnx.export with dynamo=True"
        )
