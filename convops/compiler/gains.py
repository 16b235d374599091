"""Where our kernels are faster than stock's, for a call under Inductor.

The rules for the CPU come from timings. Those for GPUs do not: they take only what is bound by memory.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

import torch

from convops.core import family, settings
from convops.core.problem import Conv
from convops.cpu import linear, steps
from convops.dispatch import plans, selection
from convops.fallback import aten, degenerate, onednn, parts

OURS, ATEN, PRODUCT = "ours", "aten", "product"  # the routes of a call under Inductor

# A GPU reads fewer elements than this in less time than a launch from Python takes.
_FEWEST_ON_A_GPU = 2**20
_EXPONENTIAL = ("silu", "gelu", "gelu_tanh", "sigmoid", "tanh")  # which we compute faster than oneDNN


class Facts(NamedTuple):
    """What a problem does not say of a call in a graph."""

    is_ours: bool
    is_trained: bool
    is_frozen: bool
    is_static: bool  # in all but its batch size


class Situation(NamedTuple):
    """All that the choice of a route reads besides the call, here or through a family's reasons.

    A compiled graph is cached under it and guarded on it. Whatever else a rule comes to read belongs here.
    """

    forced: str | None
    emulated: tuple[str, str] | None  # the device and the card
    has_onednn: bool
    has_exact_products: bool
    measures: bool  # whether a GPU's families are chosen by timing them
    processor: str


@functools.cache
def _processor() -> str:
    return f"{torch.backends.cpu.get_cpu_capability()} {sorted(torch.cpu.get_capabilities().items())}"


def situation() -> Situation:
    kernel, emulator, _ = settings.current()
    return Situation(
        kernel if kernel in (None, selection.ATEN) else selection.NATIVE,
        (emulator.device, emulator.arch) if emulator else None,
        onednn.is_on(),
        linear.is_exact(),
        plans.BACKENDS["cuda"].measures(),
        _processor(),
    )


def _stock_wins(p: Conv, device: str, facts: Facts) -> str | None:
    if device != "cpu":
        is_small = p.input.numel + p.output.numel < _FEWEST_ON_A_GPU
        return "it is too small to hide a launch from Python" if is_small else None
    if facts.is_trained or p.transposed or p.rank != 2 or any(f.before or f.after for f in aten.frames(p)):
        return None
    taps, step = math.prod(p.weight.shape[2:]), math.prod(p.stride)
    if step == 1 and p.activation in _EXPONENTIAL:
        return None
    # Unless it is frozen, stock spends a pass on the epilogue, which only our slowest problems outweigh.
    if not facts.is_frozen and (p.groups >= 128 or p.input.numel < 2**18):
        return None
    is_light = taps <= 25 * step or p.output.numel * taps < 2**21
    return "oneDNN is as fast on a small filter, or on few outputs" if is_light else None


def _product_wins(p: Conv, facts: Facts, wins_eagerly: bool) -> bool:
    """Freezing takes from oneDNN the cost of repacking a weight."""
    if p.transposed or not facts.is_static:  # other sizes may not be tiled alike
        return False
    if facts.is_ours and facts.is_trained and parts.is_long(p):  # our bound needs that sum in parts
        return False
    is_single, has_taps = math.prod(p.output.shape[2:]) == 1, math.prod(p.weight.shape[2:]) > 1
    if facts.is_trained and has_taps and aten.wants_channels_last(p):
        return True  # the weight's gradient gains more than the forward can lose
    return wins_eagerly and (is_single or (has_taps and not facts.is_frozen))


def _repacking_loses(p: Conv, facts: Facts) -> bool:
    return not facts.is_frozen and math.prod(p.weight.shape[2:]) > 1 and linear.has_few_positions(p)


def route(p: Conv, facts: Facts) -> tuple[str | None, str]:
    """The route for a call with sizes like these, or None to leave it as it is; and why."""
    now, backend = situation(), plans.backend_for(p.device.type, settings.current().emulator)
    if backend is None:
        return None, f"we have no kernels for {p.device.type}"
    if degenerate.families(p):
        return None, "it is empty, or its steps are far longer than its tensors"
    p = dataclasses.replace(p, arch=backend.arch(p.device))
    op = family.ADJOINT if p.transposed else family.FORWARD
    families = [f for f in backend.families() if op in f.ops and not f.declines(p)]
    # What `steps` saves is the setting up of an eager call.
    families = [f for f in families if now.forced or f is not steps.FAMILY]
    has_kernel = any(f.kind == "native" for f in families)
    if now.forced == selection.NATIVE:
        return OURS if has_kernel else None, "use_kernel forces it" if has_kernel else "we have no kernel"
    bare = dataclasses.replace(p, residual=None, activation=None)  # Inductor can fuse these elsewhere
    chosen = next((f for f in families if not f.defers(bare)), families[0])
    lacks_onednn = backend.name == "cpu" and not now.has_onednn
    is_product = now.has_exact_products and linear.FAMILY in families and linear.is_tiled(p)
    if now.forced == selection.ATEN:
        reason = "use_kernel forces ATen"
    elif lacks_onednn and has_kernel and p.groups > 1:
        return OURS, "there is no oneDNN, without which stock runs one group at a time"
    elif p.depthwise and p.groups > 1 and has_kernel:
        reason = _stock_wins(p, backend.name, facts) or ""
        if not reason or (facts.is_ours and backend.name != "cpu"):
            return OURS, "it is depthwise"
    elif chosen.kind == "native" and backend.name == "cpu" and p.groups > 1:
        if facts.is_trained or p.weight.shape[1] <= 4 or math.prod(p.stride) == 1:
            return OURS, "its groups are small"
        reason = "oneDNN is as fast on a strided filter in groups of over 4 channels"
    elif facts.is_ours and chosen.kind == "native":
        return OURS, "it runs our kernel"
    elif is_product and _product_wins(p, facts, chosen is linear.FAMILY):
        return PRODUCT, "its windows do not overlap"
    elif facts.is_ours and chosen is linear.FAMILY and _repacking_loses(p, facts):
        return OURS, "it has few positions for its weight"
    else:
        reason = (
            "our kernels do not take its dtype" if p.depthwise and p.groups > 1 else "it is not depthwise"
        )
    # Inductor does not see to it that MPSGraph gets tensors that start their storage, or NNPACK none at all.
    is_unsafe = backend.name == "mps" or lacks_onednn
    may_give_way = facts.is_ours and not is_unsafe and not (backend.name == "cuda" and now.measures)
    return ATEN if may_give_way else None, reason
