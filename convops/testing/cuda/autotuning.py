"""`triton.autotune` without a clock: every configuration is launched, and none is timed."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError

from convops.core.problem import Spec
from convops.testing.compare import KernelFault, tensors_in
from convops.testing.cuda.card import Card


def _memory(tensor: Tensor) -> Tensor:
    """All from its first element to its last. A write to this bumps no version."""
    return tensor.data.as_strided((Spec.of(tensor).extent if tensor.numel() else 0,), (1,))


def _agree(a: Tensor, b: Tensor) -> bool:
    """Within 2%, which is more than another order of summation makes, in any precision."""
    a, b = a.double().nan_to_num(), b.double().nan_to_num()
    return torch.equal(a, b) or bool((a - b).abs().max() <= 0.02 * b.abs().max())


def run(card: Card, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each configuration starts from the same memory. The tuner's cache is neither used nor changed."""
    if len(tuner.configs) == 1:
        return original(tuner, *args, **kwargs)
    single, name = copy.copy(tuner), tuner.base_fn.__name__
    single.nargs = named = dict(zip(tuner.arg_names, args, strict=False))
    configs = single.prune_configs(kwargs)
    if card.computes:  # warps and stages change no value
        configs = list({(repr(config.kwargs), config.pre_hook): config for config in configs}.values())
    named = named | kwargs
    tuner.pre_hook(named | configs[0].all_kwargs(), reset_only=True)
    parts = [(key, getattr(value, "base", value)) for key, value in named.items() if card.computes]
    memory = [(key, _memory(t)) for key, value in parts for t in tensors_in(value) if t.is_cpu]

    def restore(saved: list[Tensor]) -> None:
        for (_, tensor), values in zip(memory, saved, strict=True):
            tensor.copy_(values)

    start = [tensor.clone() for _, tensor in memory]
    runs: list[tuple[Any, Any, list[Tensor]]] = []
    for config in configs:
        restore(start)
        single.configs = [config]
        try:
            launched = original(single, *args, **kwargs)
        except (triton.OutOfResources, CompileTimeAssertionFailure, PTXASError):  # which Triton passes over
            if config is configs[-1] and not runs:
                raise
        except KernelFault as fault:
            raise KernelFault(f"{fault}, in the configuration {config.kwargs}") from None
        else:
            runs.append((config, launched, [tensor.clone() for _, tensor in memory]))

    # Partial sums may rightly differ. A GPU could choose any, so the odd one stays for the caller to judge.
    odd = [each for each in runs[1:] if not all(map(_agree, each[2], runs[0][2]))]
    tuner.best_config, launched, left = odd[0] if odd and 2 * len(odd) <= len(runs) else runs[0]
    if odd:
        key = next(key for (key, _), *pair in zip(memory, odd[0][2], runs[0][2]) if not _agree(*pair))  # noqa: B905
        warnings.warn(
            f"{name} leaves other values in {key} with {odd[0][0].kwargs} than with {runs[0][0].kwargs}",
            stacklevel=2,
        )
    restore(left)
    return launched
