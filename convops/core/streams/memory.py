"""What one layer remembers in one stream."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convops.core import geometry

# Of one use of a layer: its state, and a mask of the rows that wait for a first frame to replicate.
Slot = tuple[Tensor | None, Tensor | None]
EMPTY: Slot = (None, None)
_PIECES = "convops.pieces"  # in the node of a state: its version, and what it was joined from


class Memory:
    """A slot for each use of the layer in one call of the model. A call's new slots count once it ends."""

    def __init__(self, stream: str, names: list[str]) -> None:
        self.stream, self.names = stream, names  # the layer's in the model
        self.slots: list[Slot] = []  # replaced, never written, so that forks can share them
        self.is_counted = False  # whether a call has shown how many uses there are
        self.pending: list[Slot] | None = None  # during a call

    @property
    def layer(self) -> str:
        return f"layer {self.names[0]!r}" if self.names[0] else "the layer"

    def next_slot(self) -> Slot:
        use = 0 if self.pending is None else len(self.pending)
        return self.slots[use] if use < len(self.slots) else EMPTY

    def state_before(self, input: Tensor) -> Tensor | None:
        state, restarted = self.next_slot()
        if state is None or restarted is None or input.dim() != state.dim():
            return state
        first = input[:, :, :1]
        if first.shape != state[:, :, :1].shape:  # the chunk is empty, or the op will refuse it
            return state
        # Autograd cannot save a mask that was made in inference mode.
        return torch.where(restarted.clone(), first, state)

    def keep(self, before: Tensor | None, input: Tensor, state: Tensor, rank: int, gate: Any = None) -> None:
        """The state that followed from the one before and an input, times its gate."""
        restarted = self.next_slot()[1]
        if restarted is not None and input.shape[-rank] > 0:
            restarted = None
        if before is not None and before.requires_grad and not torch.compiler.is_compiling():
            state = _from_recent_chunks(before, input, gate, state, -rank)
        slot = (None if state.shape[-rank] == 0 else state, restarted)
        if self.pending is not None:
            self.pending.append(slot)
        else:  # the layer was called by itself
            self.check_uses(1, None)
            self.slots, self.is_counted = [slot], True

    def check_uses(self, count: int, prefix: str | None) -> None:
        """Uses are told apart by their order in a call of the module with this prefix, or of the layer."""
        if len(self.names) > 1 and (prefix is None or not all(n.startswith(prefix) for n in self.names)):
            raise RuntimeError(
                f"{self.stream}: one layer is at {self.names}, and this call does not tell which state is "
                "meant; call a module that holds them all, or stream the part or the method that you call"
            )
        if count < len(self.slots) or (self.is_counted and count > len(self.slots)):
            raise RuntimeError(
                f"{self.stream}: {self.layer} had {len(self.slots)} uses in the last call and {count} in "
                "this, so it is not known which state is whose; give each use a layer, and share the weight"
            )

    def restarted(self, layer: Any, rows: Any) -> list[Slot]:
        """The slots once these rows begin again."""
        return [_restarted(self.layer, layer, slot, rows) for slot in self.slots]


def _from_recent_chunks(before: Tensor, input: Tensor, gate: Any, state: Tensor, time: int) -> Tensor:
    """The state again, with only the chunks that it has frames of in its graph.

    One that is cut from the state before it would keep that one's graph alive, and so every earlier chunk's.
    """
    missing = state.shape[time] - input.shape[time]
    if not state.requires_grad or state.shape[time] == 0:
        return state
    tail = min(state.shape[time], input.shape[time])
    frames = [t.narrow(time, t.shape[time] - tail, tail) for t in (input, gate) if t is not None]
    pieces = [frames[0].clone() if gate is None else frames[0] * frames[1]] if tail else []
    node: Any = before.grad_fn
    version, earlier = node.metadata.get(_PIECES, (None, [])) if node else (None, [])
    for piece in earlier if version == before._version else [before]:  # the newest first
        if (count := min(missing, piece.shape[time])) > 0:
            pieces.append(piece.narrow(time, -count, count) if count < piece.shape[time] else piece)
            missing -= count
    state = torch.empty_like(state).copy_(torch.cat(pieces[::-1], time))
    if state.grad_fn is not None and tail < state.shape[time]:
        state.grad_fn.metadata[_PIECES] = state._version, pieces  # type: ignore[index]
    return state


def _mask(name: str, rows: Any, batch: int) -> Tensor:
    rows = torch.as_tensor(rows)
    if rows.numel() and (rows.is_floating_point() or rows.is_complex() or rows.dim() > 1):
        raise ValueError(f"reset: rows is {rows}, but must be indices into the batch or a mask of it")
    if rows.dtype == torch.bool:
        if rows.shape != (batch,):
            raise ValueError(f"reset: rows has shape {tuple(rows.shape)}, but {name} has {batch} rows")
        return rows.clone()
    indices = rows.long().cpu().flatten()
    for row in indices.tolist():
        if not -batch <= row < batch:
            raise ValueError(f"reset: rows holds {row}, but {name} has {batch} rows")
    return torch.zeros(batch, dtype=torch.bool, device="cpu").index_fill_(0, indices, True)


def _restarted(name: str, layer: Any, slot: Slot, rows: Any) -> Slot:
    (state, waiting_rows), replicates = slot, getattr(layer, "start", None) == "replicate"
    if state is None:
        return EMPTY
    if state.dim() != len(layer.stride) + 2:
        raise ValueError(f"reset: rows were given, but {name} streams an unbatched input")
    mask = _mask(name, rows, len(state))
    if replicates and state.shape[2] == 0:  # no row has begun
        return EMPTY
    span = geometry.span(layer.kernel_size[0], layer.dilation[0])
    if waiting := state.shape[2] - geometry.history(span, layer.stride[0], layer.transposed):
        if mask.all():
            return EMPTY
        if mask.any():
            raise RuntimeError(
                f"reset: {name} is {waiting} frames into a stride of {layer.stride[0]}, and all rows share "
                "that phase; restart some of them only after a whole number of the model's strides"
            )
        return slot
    mask = mask.to(state.device).view(-1, *[1] * (state.dim() - 1))
    if replicates:
        return state, mask if waiting_rows is None else mask | waiting_rows
    return state.clone().masked_fill_(mask, 0), None
