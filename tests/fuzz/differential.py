"""A compiled program beside eager mode: values, gradients, writes to arguments, strides and shared memory.

What torch gets wrong without the pass too is not ours, and is only counted.
"""

import collections
import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config

import convops
from convops.compiler import rewrite
from convops.testing.compare import bound
from tests.compiler.graphs import Rewriting
from tests.fuzz.programs import program


class Run(NamedTuple):
    tensors: list  # the results, and then the arguments as the program left them
    forms: list
    sharing: list
    gradients: torch.Tensor
    saved: list  # for each of the tensors, whether backward keeps it


class Constants(torch.nn.Module):
    """Freezing makes constants only of what a module holds."""

    def __init__(self, function, tensors):
        super().__init__()
        self.function, self.held = (
            function,
            torch.nn.ParameterList(torch.nn.Parameter(t, False) for t in tensors),
        )

    def forward(self, x):
        return self.function(x, *self.held)


def _weights(tensor):
    return torch.arange(tensor.numel()).cos().view(tensor.shape)


def _run(p, function, dtype=None, values=None, reused=(), watch=False):
    """Between forward and backward, the caller overwrites each tensor for which `reused` is true."""
    leaves, arguments = p.arguments(dtype, values)
    kept = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t.detach(), lambda t: t)
    with p.modes(), hooks if watch else contextlib.nullcontext():
        tensors = [*function(*arguments), *arguments]
    storages, copies = [t.untyped_storage() for t in tensors], [t.detach().double() + 0 for t in tensors]
    forms = [
        (t.dtype, t.requires_grad, t.shape, [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        for t in tensors
    ]
    losses = [(t * _weights(t)).sum() for t in tensors if t.requires_grad]
    for tensor, is_reused in zip(tensors, reused, strict=False):
        if is_reused:
            tensor.detach().fill_(7)
    if losses:
        sum(losses).backward()
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]
    saved = [any(t.untyped_storage() is storage for t in kept) for storage in storages]
    flat = torch.cat([gradient.flatten().double() for gradient in gradients])
    return Run(copies, forms, [storages.index(storage) for storage in storages], flat, saved)


def _is_near(found, eager, exact, limit):
    """As near to the exact value as its dtype allows, or as a few times eager mode's own error."""
    allowed = limit * max(exact.norm(), 0.1) + 4 * (eager - exact).norm()
    return found.shape == eager.shape and bool((found - exact).norm() <= allowed)


def _differences(p, compiled, values=None):
    limit = 3 * bound(p.autocast or p.dtype)
    eager, exact = _run(p, p.function, None, values, watch=True), None
    with contextlib.suppress(RuntimeError), mock.patch.object(p, "autocast", None):
        exact = _run(p, p.function, torch.float64, values)
    if exact is None or exact.sharing != eager.sharing:  # float64 has other strides, and so other copies
        exact = eager
    forced = convops.use_kernel("native") if p.is_forced else contextlib.nullcontext()
    with forced, torch._inductor.config.patch(freezing=p.mode == "frozen"):
        found = _run(p, compiled, None, values)
        near = list(map(_is_near, found.tensors, eager.tensors, exact.tensors, [limit] * len(found.tensors)))
        agrees = {
            "values": all(near[: -len(p.tensors)]),
            "writes to arguments": all(near[-len(p.tensors) :]),
            "dtypes or strides": found.forms == eager.forms,
            "shared memory": found.sharing == eager.sharing,
            "gradients": _is_near(found.gradients, eager.gradients, exact.gradients, 2 * limit),
        }
        for at in (at for at, is_saved in enumerate(eager.saved) if not is_saved and p.mode == "training"):
            try:
                again = _run(p, compiled, None, values, [*[False] * at, True]).gradients
            except RuntimeError:
                again = None
            agrees[f"gradients once tensor {at} is reused"] = again is not None and again.equal(
                found.gradients
            )
    return {name for name, holds in agrees.items() if not holds}


def _faults(p, **options):
    torch.compiler.reset()
    options |= {"dynamic": p.is_dynamic}
    compiled = torch.compile(p.function, **options)
    if p.mode == "frozen":
        function = p.function

        def compiled(x, *rest):
            return torch.compile(Constants(function, rest), **options)(x)

    try:
        faults = _differences(p, compiled)
    except Exception as error:
        return {"an error": error}
    if "gradients" in faults:  # rounding can move a value across a kink, but not for all values
        draws = ([t * (1 + 0.05 * torch.randn_like(t)) for t in p.tensors] for _ in range(3))
        faults -= (
            {"gradients"} if any("gradients" not in _differences(p, compiled, v) for v in draws) else set()
        )
    return dict.fromkeys(faults)


def check(seed, inductor=False):
    """Raise if the program of this seed differs from eager mode. Otherwise count what was rewritten."""
    p, report, real = program(seed), [], rewrite.rewrite
    torch.manual_seed(seed)
    if inductor:
        ours = {"backend": "convops" if p.module == "F" else "inductor"}
    else:
        ours = {"backend": Rewriting(freezing=p.mode == "frozen")}
    with torch._functorch.config.patch(enable_autograd_cache=False):
        with mock.patch.object(rewrite, "rewrite", lambda *args: report.extend(real(*args)) or report):
            faults = _faults(p, **ours)
        with (
            mock.patch.object(rewrite, "rewrite", lambda *args: []),
            mock.patch.object(p, "is_forced", False),
        ):
            torchs = _faults(p, **ours) if faults else {}
            if (
                faults.keys() - torchs.keys() and not inductor
            ):  # only it shows strides that are traced wrongly
                torchs |= _faults(p, backend="inductor")
    if left := sorted(faults.keys() - torchs.keys()):
        if not inductor and any(entry.route == "aten" for entry in report):
            return check(seed, inductor=True)  # ATen's real strides are not always the traced ones
        options = f"{p.mode}, {p.dtype}, autocast {p.autocast}, dynamic {p.is_dynamic}, forced {p.is_forced}"
        tensors = [(tuple(t.shape), t.stride()) for t in p.tensors[:1]]
        lines = [
            f"{', '.join(left)} ({options}; t[0] is {tensors[0]})",
            p,
            *report,
            faults.get("an error", ""),
        ]
        raise AssertionError("\n".join(map(str, lines))) from faults.get("an error")
    words = {word for entry in report for word in entry.absorbed}
    counts = {"rewritten": any(entry.route for entry in report), "fused": words}
    excused = {f"wrong in torch too: {fault.partition(' once')[0]}" for fault in faults}
    return collections.Counter([*words, *excused, *(name for name, holds in counts.items() if holds)])
