"""The one place that calls torch.library: every op, for every device and transform, from one table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from convops import compiler, cpu, cuda, export, mps
from convops.core import family, torch_private
from convops.core.schemas import PRIMITIVES, SCHEMAS, joined, split
from convops.core.torch_private import Keys, Op
from convops.dispatch import plans
from convops.interop import torch_tools
from convops.meta import signature
from convops.ops import autograd, batching, composite, formulas, frozen, shortcut
from convops.ops.formulas.standin import decomposed

BACKENDS = {"CUDA": cuda.BACKEND, "MPS": mps.BACKEND, "CPU": cpu.BACKEND}

_library = torch.library.Library("convops", "DEF")


def _op(name: str) -> Op:
    packet, _, overload = name.partition(".")
    op: Op = getattr(getattr(torch.ops.convops, packet), overload or "default")
    return op


def _implement(name: str, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    torch_private.never_compile(getattr(kernel, "func", kernel))
    _library.impl(name, kernel, key, with_keyset=with_keyset)


def _join_flop_counters() -> None:
    """Registering our formulas at import would load Triton, so an open counter gets them at its first op."""
    for formulas_in_use in torch_private.flop_formulas_in_use():
        from convops import flops

        flops.add_to(formulas_in_use)


def _at_composite(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _join_flop_counters()  # in inference mode no call reaches the Autograd key
    return body(*args, **kwargs)


def _at_autograd(name: str, op: Op, keys: Keys, *args: Any) -> Any:
    def below(*tensors: Any) -> Any:
        return torch_private.below_autograd(op, keys, joined(name, tensors, scalars)[: len(args)])

    _join_flop_counters()
    tensors, scalars = split(name, args)
    return autograd.RULES[name](below, tensors, signature.frozen(scalars))(*tensors)


def _bind(name: str, tensors: shortcut.Values, scalars: shortcut.Values) -> family.Run:
    """What the Autograd key and the device's key do with a call, for the shortcut."""
    return autograd.RULES[name](plans.bound(name, tensors, scalars), tensors, scalars)


def _with_negations_resolved(op: Op, *args: Any) -> Any:
    """torch's fallback for lazily negated views serves only the ops that return what they write."""
    resolved = torch_private.tree_map_only(torch.Tensor, torch.resolve_neg, args)
    output = op(*resolved)
    if args[1].is_neg():
        args[1].copy_(resolved[1])
    return output


def _predict(name: str, *args: Any) -> Any:
    if name in family.CONVOLUTIONS:
        compiler.notice_compilation()
    return plans.predict(name, *args)


def _register_primitive(name: str) -> None:
    for key, backend in BACKENDS.items():
        _implement(name, key, functools.partial(plans.run, name, backend.name))
    torch.library.register_fake(_op(name), functools.partial(_predict, name), lib=_library)
    rules: dict[Any, Any] = {torch_private.FunctionalTensorMode: export.lower_while_tracing}
    if name in torch_tools.CONVOLUTIONS:
        rules |= dict.fromkeys(
            torch_private.SELECTIVE_CHECKPOINT_MODES, torch_tools.under_selective_checkpoint
        )
    for mode, handler in rules.items():
        torch.library.register_torch_dispatch(_op(name), mode, handler, lib=_library)
    _implement(name, "Autograd", functools.partial(_at_autograd, name, _op(name)), with_keyset=True)
    shortcut.BINDERS[name] = functools.partial(_bind, name)
    if name in batching.RULES:
        torch.library.register_vmap(_op(name), batching.RULES[name], lib=_library)
    else:
        _implement(name, "FuncTorchBatchedDecomposition", functools.partial(decomposed, name))


def _register_composite(name: str) -> None:
    # Without the second key, vmap would loop over the samples.
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _implement(name, key, functools.partial(_at_composite, composite.COMPOSITES[name]))
    if name != "fft_conv1d":  # it computes in fp32 whatever it is given, so a cast would only lose digits
        for key, backend in BACKENDS.items():
            _implement(
                name, f"Autocast{key}", functools.partial(composite.under_autocast, _op(name), backend.name)
            )


def _no_derivative(grad: torch.Tensor, size: list[int], dtype: torch.dtype) -> torch.Tensor:
    if isinstance(grad, torch_private.FakeTensor):
        return grad.new_empty(size, dtype=dtype)
    raise RuntimeError(autograd.NO_DERIVATIVE)


# It appears only in the backward graph of an update, which no program can run.
_private = torch.library.Library("convops_private", "DEF")
_private.define("no_derivative(Tensor grad, SymInt[] size, ScalarType dtype) -> Tensor")
_private.impl("no_derivative", _no_derivative, "CompositeExplicitAutograd")
torch.library.register_fake("convops_private::no_derivative", _no_derivative, lib=_private)
for _name, (_schema, _kernel, _fake) in frozen.OPS.items():
    _private.define(_name + _schema)
    torch_private.never_compile(_kernel)
    _private.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"convops_private::{_name}", _fake, lib=_private)

plans.BACKENDS.update({backend.name: backend for backend in BACKENDS.values()})
plans.LAST_RESORTS.append(formulas.FAMILY)
for _name, _schema in SCHEMAS.items():
    # Layouts choose kernels and the strides of gradients, so Inductor changes none but by a rule of ours.
    _strides = () if _name in family.CONVOLUTIONS else (torch.Tag.needs_exact_strides,)
    _library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag, *_strides))
    (_register_primitive if _name in PRIMITIVES else _register_composite)(_name)
_implement(
    family.CAUSAL_UPDATE, "Negative", functools.partial(_with_negations_resolved, _op(family.CAUSAL_UPDATE))
)
