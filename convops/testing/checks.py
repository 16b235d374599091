"""`opcheck` and `layout_table`, for any custom op."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convops.core import torch_private
from convops.testing.calls import Call, Findings, Mixture, as_given
from convops.testing.compare import KernelFault
from convops.testing.gradients import check_differences
from convops.testing.layouts import contiguous
from convops.testing.strides import Layouts


def _torchs_checks(layouts: Layouts, test_utils: Any) -> dict[str, Any]:
    call = layouts.call
    args, kwargs = torch_private.tree_map_only(
        Tensor, lambda t: as_given(t).requires_grad_(t.requires_grad), call.arguments
    )

    def run(test_utils: Any, atol: float | None, rtol: float | None) -> dict[str, Any]:
        chosen: dict[str, Any] = {} if test_utils is None else {"test_utils": test_utils}
        return torch.library.opcheck(
            call.op, args, kwargs, raise_exception=False, atol=atol, rtol=rtol, **chosen
        )

    results = run(test_utils, layouts.atol, layouts.rtol)
    # Those that compare two runs expect an op to repeat itself.
    if failed := [name for name, result in results.items() if "aot" in name and result != "SUCCESS"]:
        given = next(call.mixtures(backward=any(call.tracked)))
        noise = max((layouts.noise(given, part) for part in layouts.runs(given, 1)[0]), default=0.0)
        if 0 < noise < torch.inf:
            results |= run(failed, noise + (layouts.atol or 1e-5), layouts.rtol or 1e-6)
    return results


def _status(findings: Findings) -> str | AssertionError:
    skipped = [f"{part}: {reason}" for part, reason in findings.skipped.items()]
    if findings.faults:
        return AssertionError("\n".join(findings.faults + [f"skipped {each}" for each in skipped]))
    return f"SKIPPED {'; '.join(skipped)}" if skipped else "SUCCESS"


def opcheck(
    op: Any,
    args: Any,
    kwargs: dict[str, Any] | None = None,
    *,
    test_utils: str | Sequence[str] | None = None,
    raise_exception: bool = True,
    atol: float | None = None,
    rtol: float | None = None,
    size_one_strides: bool = True,
    gradients: bool = True,
) -> dict[str, Any] | None:
    """Check any custom op, raising one AssertionError with every mismatch. The arguments are not written.

    Beside `torch.library.opcheck`, it lays each tensor argument out in several ways (channels-last, permuted,
    sliced, expanded, odd strides on dimensions of size 1). Each time the real, meta and fake results must
    agree in shape, dtype and every stride, or all must raise, and the values must be the same within the
    noise between runs. If an argument requires grad, gradients must agree with finite differences, and be
    the same in each layout of the arguments and of grad_output. What cannot be checked gives a warning.

    Args:
        test_utils: which of torch's checks to run, by default its own choice. Ours always run.
        raise_exception: if false, return each check's "SUCCESS", "SKIPPED ..." or exception. Ours are
            "test_layouts" and "test_gradients".
        atol, rtol: for comparing the values of two runs, in torch's checks and ours.
        size_one_strides: whether the stride of a dimension of size 1 counts.
        gradients: false for a backward that is not meant to be the derivative.
    """
    call = Call(torch_private.resolve_overload(op, args, kwargs or {}), args, kwargs or {})
    layouts = Layouts(call, may_refuse=True, size_one_strides=size_one_strides, atol=atol, rtol=rtol)
    results = _torchs_checks(layouts, test_utils)
    results["test_layouts"] = _status(layouts.check(backward=False, predictions=True))
    if gradients and any(call.tracked):
        findings = layouts.check(backward=True, predictions=False)
        check_differences(call, findings)
        results["test_gradients"] = _status(findings)
    if not raise_exception:
        return results
    if failed := {name: result for name, result in results.items() if isinstance(result, Exception)}:
        report = [f"{name} failed:\n{str(error) or repr(error)}" for name, error in failed.items()]
        raise AssertionError(f"{call.op}: " + "\n".join(report)) from next(iter(failed.values()))
    for name, result in results.items():
        if result != "SUCCESS":
            warnings.warn(f"{call.op}: {name} {result}", stacklevel=2)
    return None


def _changes(call: Call, mixture: Mixture) -> tuple[str, str]:
    """The layout that a mixture tries, and the tensors that have it."""
    changed = {n: each for n, each in zip(call.names, mixture.layouts, strict=True) if each is not as_given}
    if changed:
        return next(iter(changed.values())).__name__, "all" if len(changed) > 1 else next(iter(changed))
    if mixture.of_grad is None or mixture.of_grad is contiguous:
        return "as given", "all"
    return mixture.of_grad.__name__, "grad_output"


def layout_table(op: Any, args: Any, kwargs: dict[str, Any] | None = None) -> str:
    """For each layout of the arguments, the shape, dtype and strides of each result and gradient, as text.

    It depends on no value, so it can be a snapshot. Layouts with the same outcome are listed together.
    `op` may also be a plain function. The gradients are those of the arguments that require one.
    """
    with contextlib.suppress(TypeError):
        op = torch_private.resolve_overload(op, args, kwargs or {})
    call = Call(op, args, kwargs or {})
    groups: dict[str, dict[str, list[str]]] = {}
    for mixture in call.mixtures(backward=any(call.tracked)):
        lines = []
        for part, found in call.outcome(mixture).items():
            if not isinstance(found, Exception):
                dtype = str(found.dtype).removeprefix("torch.")
                lines.append(f"    {part}: {tuple(found.shape)} {dtype}, strides {found.stride()}\n")
            elif groups and not isinstance(found, KernelFault):
                lines.append(f"    {part} raises {type(found).__name__}\n")
            else:
                raise found
        layout, tensors = _changes(call, mixture)
        groups.setdefault("".join(lines), {}).setdefault(layout, []).append(tensors)
    return "".join(
        "".join(f"{layout}: {', '.join(tensors)}\n" for layout, tensors in layouts.items()) + lines
        for lines, layouts in groups.items()
    )
