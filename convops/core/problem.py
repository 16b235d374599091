"""Frozen descriptions of validated calls: all that a kernel family sees before it launches.

`meta/` builds them. A problem lists its tensors in the order in which its launcher receives them:
the operands, then the results. An absent tensor is `None` in both places.

Operands have any non-negative strides (sliced, permuted, expanded) and any storage offset, which a
problem does not record. Results are dense, in one of the two layouts. The stride of a dimension of
size 1 means nothing. A device's families never see an empty tensor, nor more than three spatial
dimensions: degenerate.py takes those.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch

Ints = tuple[int, ...]


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def batched(self) -> Spec:
        """As a batch of one."""
        return Spec((1, *self.shape), (0, *self.strides), self.dtype)

    @property
    def squeezed(self) -> Spec:
        """With a stride of 0 where the size is 1. An arbitrary one may spoil alignment, or overflow."""
        return self._replace(
            strides=tuple(s * (n > 1) for n, s in zip(self.shape, self.strides, strict=True))
        )


class Compiled(NamedTuple):
    """How Inductor would run stock's call. It fuses the epilogue, and packs a frozen weight once."""

    is_trained: bool
    is_frozen: bool


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What every problem has. `device` is where the tensors really are, also under emulation."""

    OPERANDS: ClassVar[tuple[str, ...]]
    RESULTS: ClassVar[tuple[str, ...]]
    OVERWRITTEN: ClassVar[tuple[str, ...]] = ()  # of the operands

    device: torch.device
    tf32: bool = False  # whether dense fp32 products may be rounded to TF32
    arch: str = ""  # a GPU's name to its compiler, such as "sm_90" or "gfx942"; "" if it is not known
    compiled: Compiled | None = None  # only where the compiler asks whether a family would win
    returns: int | None = None  # how many of the results its op returns, if not all

    @property
    def operands(self) -> tuple[Spec | None, ...]:
        return tuple(getattr(self, name) for name in self.OPERANDS)

    @functools.cached_property
    def results(self) -> tuple[Spec | None, ...]:
        return tuple(getattr(self, name) for name in self.RESULTS)

    @property
    def empty(self) -> bool:
        return any(spec is not None and 0 in spec.shape for spec in self.operands + self.results)

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes of all tensors that hold values, as opposed to indices."""
        names = set(self.OPERANDS + self.RESULTS) - _INDEX_OPERANDS
        return {spec.dtype for name in names if (spec := getattr(self, name)) is not None}


GATES = ("pre_gate", "post_gate", "residual")
SERVING = ("cu_seqlens", "has_initial_state", "write_indices", "rewind", "parents")
_INDEX_OPERANDS = {"seq_idx", "state_indices", "cache_seqlens", *SERVING}


@dataclass(frozen=True, kw_only=True)
class Relation(Problem):
    """y[o] = Σ w[k] · x[o·stride + k·dilation − offset], where x is zero outside its bounds.

    x is (batch, groups·I, *sizes), y is (batch, groups·O, *sizes) and w is (groups·O, I, *taps), with
    one or more spatial dimensions. `offset` has either sign, and the sizes of x and y are unrelated:
    a window may lie wholly outside x, and parts of x may lie in no window.
    """

    stride: Ints
    offset: Ints
    dilation: Ints
    groups: int

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def xwy(self) -> tuple[Spec, Spec, Spec]:
        """The tensors that play x, w and y."""
        raise NotImplementedError

    @property
    def depthwise(self) -> bool:
        """Each channel has one filter of its own; a channel multiplier does not count."""
        return self.xwy[1].shape[:2] == (self.groups, 1)

    def shared(self) -> dict[str, Any]:
        """The fields that every primitive of this relation has."""
        return {field.name: getattr(self, field.name) for field in fields(Relation)}


@dataclass(frozen=True, kw_only=True)
class Conv(Relation):
    """output = activation(convolution + bias + residual).

    `conv_forward` takes x to y. `conv_adjoint` (`transposed`) takes y to x with the same weight, so
    there `input` has groups·O channels, and `output`, `bias` and `residual` have groups·I.
    """

    OPERANDS = ("input", "weight", "bias", "residual")
    RESULTS = ("output",)

    input: Spec
    weight: Spec
    bias: Spec | None
    residual: Spec | None
    output: Spec  # has the input's dtype
    transposed: bool
    activation: str | None  # a key of activations.ACTIVATIONS
    negative_slope: float

    @property
    def xwy(self) -> tuple[Spec, Spec, Spec]:
        return (
            (self.output, self.weight, self.input)
            if self.transposed
            else (self.input, self.weight, self.output)
        )


@dataclass(frozen=True, kw_only=True)
class WeightGrad(Relation):
    """`conv_weight_grad`: w from x (`input`) and y (`grad_output`), which share one dtype."""

    OPERANDS = ("input", "grad_output")
    RESULTS = ("grad_weight",)

    input: Spec
    grad_output: Spec
    grad_weight: Spec

    @property
    def xwy(self) -> tuple[Spec, Spec, Spec]:
        return self.input, self.grad_weight, self.grad_output


@dataclass(frozen=True, kw_only=True)
class Backward(Relation):
    """`conv_backward`: the wanted gradients of activation(conv_forward(input, weight) + bias).

    It has at least one result. The pre-activation is recomputed; without an
    activation the values of `bias` are not needed. `grad_output` has the input's dtype.
    """

    OPERANDS = ("grad_output", "input", "weight", "bias")
    RESULTS = ("grad_input", "grad_weight", "grad_bias")

    grad_output: Spec
    input: Spec
    weight: Spec
    bias: Spec | None
    grad_input: Spec | None
    grad_weight: Spec | None
    grad_bias: Spec | None
    activation: str | None
    negative_slope: float

    @property
    def xwy(self) -> tuple[Spec, Spec, Spec]:
        return self.input, self.weight, self.grad_output

    def apart(self) -> list[Conv | WeightGrad]:
        """The adjoint and the weight's gradient that it stands for, if wanted, without the activation."""
        shared = self.shared()
        plain: dict[str, Any] = {"bias": None, "residual": None, "activation": None, "negative_slope": 0}
        x, w, y = self.xwy
        parts = (
            self.grad_input
            and Conv(input=y, weight=w, output=self.grad_input, transposed=True, **plain, **shared),
            self.grad_weight and WeightGrad(input=x, grad_output=y, grad_weight=self.grad_weight, **shared),
        )
        return [part for part in parts if part]


@dataclass(frozen=True, kw_only=True)
class CausalBase(Problem):
    """What the causal problems share. `input` is (B, C, L) and `weight` is (C, K).

        u      = pre_gate · input, rounded to the input's dtype
        output = post_gate · activation(filter(u) + bias) + residual, rounded once

    The last tap multiplies the current token, and leaky_relu's slope is 0.01. A state holds u, oldest
    first, in a dtype of its own; tokens of one call see each other's u, not what a state keeps of it.
    The gates and the residual have the input's shape, and each its own strides and dtype.

    All else is in at least fp32, and on one device every forward and update kernel does it alike: the same
    order of taps, the same multiply-adds fused, a zero of the history multiplied like any value. So
    prefill, decoding and any cut into chunks give the same bits.

    A *dead* token gives 0, residual or not. It gets gradients of 0, and none of its values, NaN included,
    reaches any result.

    Index tensors are int32 or int64, each with its own dtype and strides. Their values are checked on the
    CPU only, so a GPU kernel must stay in bounds, and end, whatever they hold. There, offsets that do not
    rise from 0 to at most L give any values.
    """

    input: Spec
    weight: Spec
    bias: Spec | None
    dilation: int
    activation: str | None
    pre_gate: Spec | None = None
    post_gate: Spec | None = None

    @property
    def span(self) -> int:
        return self.dilation * (self.weight.shape[1] - 1)

    @property
    def gated(self) -> bool:
        """Whether a gate or a residual takes part."""
        return any(getattr(self, name, None) for name in (*GATES, "grad_residual"))


@dataclass(frozen=True, kw_only=True)
class Causal(CausalBase):
    """`causal_forward`. States are (sequences, C, span) exactly.

    `cu_seqlens` (sequences + 1, with B = 1) rises from 0 to at most L; sequences may be empty, and tokens
    past its end are dead. The final state has the input's dtype; a sequence shorter than span keeps the
    tail of its initial state.

    With `seq_idx` (B, L), a tap counts where its token's id equals the output token's, a token with a
    negative id is dead, and the initial state has the id of its row's first token. It comes with neither
    `cu_seqlens` nor a final state.
    """

    OPERANDS = ("input", "weight", "bias", "initial_state", "cu_seqlens", "seq_idx", *GATES)
    RESULTS = ("output", "final_state")

    initial_state: Spec | None
    cu_seqlens: Spec | None
    seq_idx: Spec | None
    residual: Spec | None = None
    output: Spec
    final_state: Spec | None


@dataclass(frozen=True, kw_only=True)
class CausalBackward(CausalBase):
    """`causal_backward` and `causal_gated_backward`: all gradients of `causal_forward`, in one pass.

    With u and the pre-activation z recomputed, and nothing else rounded on the way:

        grad_post_gate = grad_output · activation(z)      grad_z = grad_output · post_gate · activation′(z)
        grad_u = the filter's adjoint of grad_z, plus grad_final_state where that holds u
        grad_input = grad_u · pre_gate                    grad_pre_gate = grad_u · input

    The weight's gradient is taken against u. The gradients of the bias, the initial state and the gates
    are present when their primals are, in the primal's dtype and layout. `grad_output`, `grad_final_state`
    and `grad_residual` have the input's dtype. The last is `grad_output` with 0 at dead tokens, and lies as
    `grad_input` does; it comes only with `cu_seqlens` or `seq_idx`, as otherwise there is nothing to compute.
    """

    OPERANDS = ("grad_output", "grad_final_state", *Causal.OPERANDS[:-1])
    RESULTS = (
        *("grad_input", "grad_weight", "grad_bias", "grad_initial_state"),
        *("grad_pre_gate", "grad_post_gate", "grad_residual"),
    )

    grad_output: Spec
    grad_final_state: Spec | None
    initial_state: Spec | None
    cu_seqlens: Spec | None
    seq_idx: Spec | None
    grad_input: Spec
    grad_weight: Spec
    grad_bias: Spec | None
    grad_initial_state: Spec | None
    grad_pre_gate: Spec | None = None
    grad_post_gate: Spec | None = None
    grad_residual: Spec | None = None


@dataclass(frozen=True, kw_only=True)
class CausalUpdate(CausalBase):
    """`causal_update`: new tokens for each of N sequences; writes `state`, (rows, C, S ≥ span), in place.

    Sequence n has the T tokens of batch row n, or with `cu_seqlens` (N + 1, with B = 1) those between its
    offsets; tokens past the last offset are dead. `parents` is (N, T), and the other indices are (N,).

    1. It reads row `state_indices[n]`, by default n. If that is negative its tokens are dead. Then, or if
       it has no tokens, it touches nothing, and its other indices may hold anything.
    2. Its history is h[j] = row[(p + j) mod S] for j < S, oldest first, where p = `cache_seqlens[n]` or 0.
       Where `has_initial_state` (bool) is false, h is zeros, whatever the row holds.
    3. `rewind[n]` = r, from 0 to S − span, makes h r zeros and then h[: S − r]. It excludes `cache_seqlens`.
    4. The outputs filter the end of e = (h, then the tokens' u).
    5. Row `write_indices[n]`, by default the one read, gets e[T + j] in column j, or in a ring in column
       (p + T + j) mod S, for every j < S. A negative index writes nothing.

    With `parents`, the token before token t is `parents[n, t]`, which is less than t, and before a token
    whose parent is −1 comes h[S − 1]. A tap lies `dilation` such steps behind the next. Nothing is
    written. It excludes `cu_seqlens` and `write_indices`.

    Rows that are only read may repeat, and a row that is written is named by no other sequence. The state
    overlaps neither itself nor another operand.

    On a GPU a row past the pool acts as a negative one, `rewind` is clamped to its range, a negative p
    wraps round, and a parent outside −1 to t − 1 acts as −1. Sequences that share a written row
    give any values.
    """

    OPERANDS = ("input", "state", "weight", "bias", "state_indices", "cache_seqlens", *GATES, *SERVING)
    RESULTS = ("output",)
    OVERWRITTEN = ("state",)

    state: Spec
    state_indices: Spec | None
    cache_seqlens: Spec | None
    residual: Spec | None = None
    cu_seqlens: Spec | None = None
    has_initial_state: Spec | None = None
    write_indices: Spec | None = None
    rewind: Spec | None = None
    parents: Spec | None = None
    output: Spec

    @property
    def sequences(self) -> int:
        return self.cu_seqlens.shape[0] - 1 if self.cu_seqlens else self.input.shape[0]

    @property
    def serves(self) -> bool:
        """Whether it has any of the arguments with which a server packs, shares and drafts."""
        return any(getattr(self, name) for name in SERVING)


@dataclass(frozen=True, kw_only=True)
class FftBase(Problem):
    """What the long filters' problems share. `input` is (B, C, L), `weight` is (G, K) and `skip` is (C,).

        u = pre_gate · input        output = post_gate · (Σ weight[k] · u[t − k] + skip · u), rounded once

    Each filter serves C / G neighbouring channels. Before its start u is zero or, if `circular`, its own end;
    then K ≤ L. The gates have the input's shape, and each tensor has its own strides and dtype. No row's
    values reach another's results, but for the sums that are the gradients of `weight` and `skip`.
    """

    input: Spec
    weight: Spec
    pre_gate: Spec | None
    post_gate: Spec | None
    skip: Spec | None
    circular: bool

    @property
    def taps(self) -> int:
        """Those that meet a token. Any others get a gradient of 0."""
        return min(self.weight.shape[1], self.input.shape[2])


@dataclass(frozen=True, kw_only=True)
class Fft(FftBase):
    """`fft_forward`."""

    OPERANDS = ("input", "weight", "pre_gate", "post_gate", "skip")
    RESULTS = ("output",)

    output: Spec

    @property
    def scalars(self) -> tuple[Any, ...]:
        return (self.circular,)


@dataclass(frozen=True, kw_only=True)
class FftBackward(FftBase):
    """`fft_backward`: the wanted gradients, from the operands alone. `grad_output` has the input's dtype."""

    OPERANDS = ("grad_output", *Fft.OPERANDS)
    RESULTS = tuple(f"grad_{name}" for name in Fft.OPERANDS)

    grad_output: Spec
    grad_input: Spec | None
    grad_weight: Spec | None
    grad_pre_gate: Spec | None
    grad_post_gate: Spec | None
    grad_skip: Spec | None

    @property
    def scalars(self) -> tuple[Any, ...]:
        return self.circular, [result is not None for result in self.results]
