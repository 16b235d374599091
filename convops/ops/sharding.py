"""The primitives on DTensors. Each mesh dimension splits the batch, splits the groups, or replicates.

Splitting groups changes the `groups` argument on each rank, which DTensor's `register_sharding` cannot
express. So a rule places the operands itself, runs the op on the local pieces, and wraps the results.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from convops import meta
from convops.core import layout, schemas, torch_private
from convops.core.problem import Spec
from convops.core.schemas import PRIMITIVES, SCHEMAS
from convops.meta import signature


class Role(NamedTuple):
    """How a tensor lies when the batch is split, and when the groups are."""

    batch: Placement
    groups: Placement


_BATCH, _GROUPS = range(2)
_ACTIVATION = Role(Shard(0), Shard(1))
_FILTER = Role(Replicate(), Shard(0))
_FILTER_GRADIENT = Role(Partial(), Shard(0))
_PER_ROW = Role(Shard(0), Replicate())
_ACROSS_ROWS = ("cu_seqlens", "state_indices", "write_indices")  # with these the batch cannot be split
_ROLES = {  # of operands and results; any other is an activation or a state
    **dict.fromkeys(("weight", "bias", "skip"), _FILTER),
    **dict.fromkeys(("grad_weight", "grad_bias", "grad_skip"), _FILTER_GRADIENT),
    **dict.fromkeys(("seq_idx", "cache_seqlens", "has_initial_state", "rewind", "parents"), _PER_ROW),
    **dict.fromkeys(_ACROSS_ROWS, Role(Replicate(), Replicate())),
}


def _role(operand: str) -> Role:
    return _ROLES.get(operand, _ACTIVATION)


def _placed(role: Role, splits: Sequence[int | None]) -> tuple[Placement, ...]:
    return tuple(Replicate() if split is None else role[split] for split in splits)


def _choose(tensors: dict[str, DTensor], groups: int) -> tuple[list[int | None], int]:
    """What each mesh dimension splits, as the first tensor that is split has it, and a rank's groups."""
    mesh = next(iter(tensors.values())).device_mesh
    rows_are_apart = not tensors.keys() & _ACROSS_ROWS
    # A state is written in place, and so must stay where it is.
    deciding = ["state"] if "state" in tensors else sorted(tensors, key=lambda name: name != "input")
    splits: list[int | None] = []
    for dim in range(mesh.ndim):
        possible = [_BATCH] * rows_are_apart + [_GROUPS] * (groups % mesh.size(dim) == 0)
        found = (
            split
            for name in deciding
            for split in possible
            if tensors[name].placements[dim] == _role(name)[split] != Replicate()
        )
        splits.append(next(found, None))
        if splits[-1] == _GROUPS:
            groups //= mesh.size(dim)
    return splits, groups


def _on_one_mesh(op: str, operands: dict[str, Tensor]) -> dict[str, DTensor]:
    """Plain index tensors count as replicated. Any other would get a DTensor for its gradient."""
    mesh = next(t.device_mesh for t in operands.values() if isinstance(t, DTensor))
    tensors = {}
    for name, tensor in operands.items():
        if not isinstance(tensor, DTensor):
            if name not in _ROLES or _role(name) is _FILTER:
                raise RuntimeError(f"{op}: {name} is a plain tensor, but must be a DTensor, as others are")
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        if tensor.device_mesh != mesh:
            raise RuntimeError(f"{op}: {name} is on {tensor.device_mesh}, but others are on {mesh}")
        tensors[name] = tensor
    return tensors


def _wrapped(local: Tensor, spec: Spec | None, mesh: Any, placements: Sequence[Placement]) -> DTensor:
    if spec is None:
        return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim)
    # A piece may have come out in another layout than the whole, on whose strides later views rely.
    local = layout.arranged(local, layout.is_channels_last(spec))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(spec.shape), stride=spec.strides)


def _rule(op: str, _: type, overload: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    operands, scalars = schemas.split(op, args)
    whole = meta.describe(op, signature.signatures(operands), signature.frozen(scalars))
    arguments = {
        a.name: value for a, value in zip(torch_private.schema(overload).arguments, args, strict=False)
    }
    tensors = _on_one_mesh(op, {name: t for name, t in arguments.items() if isinstance(t, Tensor)})
    splits, groups = _choose(tensors, arguments.get("groups") or tensors["weight"].shape[0])
    if "state" in tensors and tensors["state"].placements != _placed(_ACTIVATION, splits):
        raise RuntimeError(
            f"causal_conv1d_update: state has placements {tensors['state'].placements}, but must be "
            "replicated, split evenly by channel or, without indices into it or offsets, split by row"
        )
    if "groups" in arguments:
        arguments["groups"] = groups
    with torch.no_grad():  # the op's own derivative has been recorded already
        for name, tensor in tensors.items():
            placements = _placed(_role(name), splits)
            if tensor.placements != placements:
                tensor = cast(DTensor, tensor.detach()).redistribute(placements=placements)
            arguments[name] = tensor.to_local()
        made = overload(*arguments.values())
        pieces = zip(torch_private.tree_leaves(made), whole.results, map(_role, whole.RESULTS), strict=False)
        mesh = tensors["input"].device_mesh
        results = [_wrapped(local, spec, mesh, _placed(role, splits)) for local, spec, role in pieces]
    return results[0] if len(results) == 1 else tuple(results)


def _composite(_: type, overload: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """In inference mode a public op arrives whole."""
    return overload.decompose(*args, **kwargs)


for _name in SCHEMAS:
    _body = functools.partial(_rule, _name) if _name in PRIMITIVES else _composite
    torch.library.register_torch_dispatch(f"convops::{_name}", DTensor, _body)
