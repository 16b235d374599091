"""Our causal ops inside transformers models, which read `conv1d.weight` and never call the layer.

Such a layer reaches its convolution through two functions that the `kernels` package can replace for one
model. Pickles of that model name the classes here, so they are never renamed.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from convops import functional
from convops.compat import mixers
from convops.conversion import Report, check_model
from convops.core import activations, torch_private
from convops.interop import converted
from convops.ops import shortcut

__all__ = ["apply"]


def _fused(activation: str | None) -> str | None:
    """Our name for one of transformers' activations, if we have it."""
    name = (
        "gelu_tanh" if activation in ("gelu_new", "gelu_pytorch_tanh") else activations.canonical(activation)
    )
    return name if name in activations.ACTIVATIONS else None


def _finished(output: Tensor, activation: str | None, like: Tensor) -> Tensor:
    if activation is not None and _fused(activation) is None:
        from transformers.activations import ACT2FN

        output = ACT2FN[activation](output)
    return output.to(like.dtype)  # also under autocast, as in the functions that these replace


class _Convolve(torch.nn.Module):
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        # A cache puts its columns in front, and they belong with the first token.
        seq_idx, cu_seqlens = kwargs.get("seq_idx"), kwargs.get("cu_seqlens")
        if seq_idx is not None and (cached := hidden_states.shape[-1] - seq_idx.shape[-1]) > 0:
            seq_idx = torch.cat([seq_idx[:, :1].expand(-1, cached), seq_idx], 1)
        if cu_seqlens is not None:
            cu_seqlens = torch.where(
                cu_seqlens > 0, cu_seqlens + (hidden_states.shape[-1] - cu_seqlens[-1:]), 0
            )
        output = functional.causal_conv1d(
            hidden_states,
            weight,
            bias,
            dilation=dilation,
            activation=_fused(activation),
            cu_seqlens=cu_seqlens if seq_idx is None else None,
            seq_idx=seq_idx,
        )
        return _finished(output, activation, hidden_states)


class _Update(torch.nn.Module):
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        tensors, fused = (hidden_states, conv_state, weight, bias), _fused(activation)
        if shortcut.is_recorded(tensors):
            # An update has no derivative. Here the backward keeps a copy of the state that is overwritten.
            window, kept = torch.cat([conv_state, hidden_states], 2), conv_state.shape[2]
            conv_state.copy_(window[..., hidden_states.shape[2] :])
            output = functional.causal_conv1d(
                hidden_states, weight, bias, activation=fused, initial_state=window[..., :kept]
            )
        else:
            output = functional.causal_conv1d_update(*tensors, activation=fused)
        return _finished(output, activation, hidden_states)


_REPLACEMENTS = {"causal_conv1d_fn": _Convolve, "causal_conv1d_update": _Update}


@dataclasses.dataclass(frozen=True)
class _Source:
    """Stands where `kernels` expects a repository on the Hub, so that nothing is downloaded."""

    layer_name: str

    def load(self) -> type[torch.nn.Module]:
        return _REPLACEMENTS[self.layer_name]


def _replaceable(layer: torch.nn.Module) -> list[torch.nn.Module]:
    functions = dict.values(getattr(layer, "_kernel_funcs", {}))
    return [function for function in functions if function.kernel_layer_name in _REPLACEMENTS]


def _check_packing(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """`_Convolve` takes the tokens that `cu_seqlens` leaves out to be a cache's."""
    if (cu_seqlens := kwargs.get("cu_seqlens")) is not None and kwargs.get("seq_idx") is None:
        tokens = (args[0] if args else kwargs["hidden_states"]).shape[1]
        message = "convops: cu_seqlens must end at the number of new tokens; make the padding a sequence too"
        torch_private.assert_on_device(cu_seqlens[-1] == tokens, message)


class _Kept(dict[str, Any]):
    """A layer's functions. transformers chooses kernels anew at `train()` and `eval()`, among `values()`."""

    hook: Any

    def values(self) -> Any:
        return [function for function in super().values() if function.kernel_layer_name not in _REPLACEMENTS]


def _keep(layer: Any) -> None:
    if not isinstance(layer._kernel_funcs, _Kept):
        layer._kernel_funcs = _Kept(layer._kernel_funcs)
        layer._kernel_funcs.hook = layer.register_forward_pre_hook(_check_packing, with_kwargs=True)


def apply(model: torch.nn.Module) -> Report:
    """Make the causal convolutions of a Mamba, LFM2, Qwen3-Next or the like run on convops, in place.

    LFM2's gates join the convolution's pass.
    It changes this model only, on whichever device it later runs, and leaves its other kernels alone.
    `convops.revert` undoes it. It needs the `kernels` package, and raises if there is no such convolution.
    """
    caller = "convops.compat.transformers.apply"
    check_model(caller, model)
    try:
        import kernels
    except ImportError as error:
        raise ImportError(
            f"{caller} needs the kernels package: pip install 'transformers[kernels]'"
        ) from error

    layers = {name: layer for name, layer in model.named_modules() if _replaceable(layer)}
    if not layers:
        raise RuntimeError(
            f"{caller}: {type(model).__name__} has no causal convolution that can be replaced. For ordinary "
            "convolution layers use convops.convert. If it is a causal model, it needs transformers 5.27 or "
            "later, with the version of kernels that it accepts: pip install 'transformers[kernels]'"
        )
    # Kernelizing the model itself would reset every layer that the mapping does not name.
    functions = torch.nn.ModuleList(function for layer in layers.values() for function in _replaceable(layer))
    mapping: Any = {name: {"cpu": _Source(name)} for name in _REPLACEMENTS}  # "cpu" is only a key to look up
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        try:
            kernels.kernelize(functions, mode=kernels.Mode.TRAINING, device="cpu", use_fallback=False)
        except TypeError as error:  # the functions had other arguments
            raise RuntimeError(f"{caller} needs transformers 5.27 or later: {error}") from error
    if not all("forward" in vars(function) for function in functions):
        raise RuntimeError(f"{caller}: the kernels package replaced nothing; is DISABLE_KERNEL_MAPPING set?")
    report = Report({}, {})
    for name, layer in layers.items():
        _keep(layer)
        if mixers.is_gated(stock := converted.stock_class(type(layer))):
            cls = None if "forward" in vars(layer) else mixers.gated_class(stock)
            converted.set_class(layer, cls or stock)
            if cls is None:
                report.skipped[name] = "its gates stay apart: its forward is patched, or unknown to convops"
                name, layer = f"{name}.conv".lstrip("."), layer.get_submodule("conv")
        report.converted[name] = type(layer).__name__
    return report
