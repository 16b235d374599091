"""The route of a call under Inductor. Whether a kernel wins is its family's to say; here is what is safe."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import torch

from convops.core import family, settings
from convops.core.family import Family
from convops.core.problem import Compiled, Conv, Relation, WeightGrad
from convops.core.torch_private import onednn_supports
from convops.cpu import dense, depthwise, linear
from convops.cpu.dense import packed
from convops.dispatch import plans, selection
from convops.fallback import degenerate, onednn, parts

OURS, ATEN, PRODUCT = "ours", "aten", "product"  # the routes of a call under Inductor

# A GPU reads fewer elements than this in less time than a launch from Python takes.
_FEWEST_ON_A_GPU = 2**20
_TOOM_COOK = "Toom-Cook multiplies less"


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


def _may_be_product(p: Conv, facts: Facts) -> bool:
    """Other sizes may not be tiled alike, and our bound needs a long weight gradient summed in parts."""
    is_long = facts.is_ours and facts.is_trained and parts.is_long(p)
    return linear.is_tiled(p) and facts.is_static and not (p.transposed or is_long) and linear.is_exact()


def _on_the_cpu(families: list[Family], p: Conv, facts: Facts) -> tuple[str | None, str]:
    """The route of the first family that does not defer; or None, and why our kernel for such calls does."""
    reasons = {candidate: candidate.defers(p) for candidate in families}
    for candidate in (candidate for candidate, reason in reasons.items() if not reason):
        if candidate is dense.FAMILY:
            return OURS, _TOOM_COOK
        if candidate.kind == "native" and (p.groups > 1 or facts.is_ours):
            return OURS, "it is depthwise" if p.depthwise else "its groups are small"
        if candidate is linear.FAMILY and _may_be_product(p, facts):
            return PRODUCT, "its windows do not overlap"
        if candidate is linear.FAMILY and facts.is_ours and linear.has_few_positions(p):
            return OURS, "it has few positions for its weight"
    return None, reasons.get(depthwise.FAMILY) or reasons.get(dense.FAMILY) or "we have no kernel for it"


def _on_a_gpu(families: list[Family], p: Conv, facts: Facts) -> tuple[str | None, str]:
    """No GPU has been timed, so of stock's calls it takes only those that are bound by memory."""
    if p.depthwise and p.groups > 1 and any(candidate.kind == "native" for candidate in families):
        if facts.is_ours or p.input.numel + p.output.numel >= _FEWEST_ON_A_GPU:
            return OURS, "it is depthwise"
        return None, "it is too small to hide a launch from Python"
    bare = dataclasses.replace(p, residual=None, activation=None)  # Inductor can fuse these elsewhere
    if facts.is_ours and next((f for f in families if not f.defers(bare)), families[0]).kind == "native":
        return OURS, "it runs our kernel"
    is_depthwise = p.depthwise and p.groups > 1
    return None, "our kernels do not take its dtype" if is_depthwise else "it is not depthwise"


def _gradients(p: Conv) -> dict[str, Relation]:
    """The primitives of a call's backward, and their problems."""
    plain = dataclasses.replace(p, bias=None, residual=None, activation=None)
    back = dataclasses.replace(plain, input=p.output, output=p.input, transposed=not p.transposed)
    x, w, y = p.xwy
    return {
        family.ADJOINT if back.transposed else family.FORWARD: back,
        family.WEIGHT_GRAD: WeightGrad(input=x, grad_output=y, grad_weight=w, **p.shared()),
    }


def packing(p: Conv) -> str | None:
    """How to pack the filters of a frozen call that is ours, if they are the dense family's."""
    facts = Facts(is_ours=True, is_trained=False, is_frozen=True, is_static=False)
    return packed.recipe(p) if route(p, facts)[1] == _TOOM_COOK else None


def route(p: Conv, facts: Facts) -> tuple[str | None, str]:
    """The route for a call with sizes like these, or None to leave it as it is; and why."""
    now, backend = situation(), plans.backend_for(p.device.type, settings.current().emulator)
    if backend is None:
        return None, f"we have no kernels for {p.device.type}"
    if degenerate.families(p):
        return None, "it is empty, or its steps are far longer than its tensors"
    p = dataclasses.replace(
        p, arch=backend.arch(p.device), compiled=Compiled(facts.is_trained, facts.is_frozen)
    )
    op, is_cpu = family.ADJOINT if p.transposed else family.FORWARD, backend.name == "cpu"
    families = [f for f in backend.families() if op in f.ops and not f.declines(p)]
    if now.forced == selection.NATIVE:
        passes = {op: p, **(_gradients(p) if facts.is_trained and not facts.is_ours else {})}
        has_kernel = all(
            any(f.kind == "native" and name in f.ops and not f.declines(part) for f in backend.families())
            for name, part in passes.items()
        )
        return OURS if has_kernel else None, "use_kernel forces it" if has_kernel else "we have no kernel"
    if now.forced == selection.ATEN:
        chosen, reason = None, "use_kernel forces ATen"
    else:
        chosen, reason = (_on_the_cpu if is_cpu else _on_a_gpu)(families, p, facts)
    if chosen is not None:
        return chosen, reason
    # Inductor does not see to it that MPSGraph gets tensors that start their storage, or NNPACK none at all.
    is_unsafe = backend.name == "mps" or (is_cpu and not now.has_onednn)
    if is_cpu and p.input.dtype.itemsize == 2 and not (now.has_onednn and onednn_supports(p.input.dtype)):
        return OURS if is_unsafe else ATEN, "ATen is many times faster in float32 than in these 16 bits"
    may_give_way = facts.is_ours and not is_unsafe and not (backend.name == "cuda" and now.measures)
    return ATEN if may_give_way else None, reason
