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
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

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


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What every problem has. `device` is where the tensors really are, also under emulation."""

    OPERANDS: ClassVar[tuple[str, ...]]
    RESULTS: ClassVar[tuple[str, ...]]
    OVERWRITTEN: ClassVar[tuple[str, ...]] = ()  # of the operands

    device: torch.device
    tf32: bool = False  # whether dense fp32 products may be rounded to TF32
    arch: str = ""  # a GPU's name to its compiler, such as "sm_90" or "gfx942"; "" if it is not known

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


_INDEX_OPERANDS = {"cu_seqlens", "seq_idx", "state_indices", "cache_seqlens"}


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


@dataclass(frozen=True, kw_only=True)
class CausalBase(Problem):
    """What the causal problems share. `input` is (B, C, L) and `weight` is (C, K).

    The last tap multiplies the current token. A state holds raw inputs, oldest first, in a dtype of
    its own. leaky_relu's slope is 0.01. Index tensors are int32 or int64, with any strides; their
    values are checked on the CPU only, so a GPU kernel must stay in bounds whatever they hold.
    """

    input: Spec
    weight: Spec
    bias: Spec | None
    dilation: int
    activation: str | None

    @property
    def span(self) -> int:
        return self.dilation * (self.weight.shape[1] - 1)


@dataclass(frozen=True, kw_only=True)
class Causal(CausalBase):
    """`causal_forward`. States are (sequences, C, span) exactly.

    `cu_seqlens` (sequences + 1, with B = 1) rises from 0 to at most L; sequences may be empty. Tokens
    past its end give 0, get a gradient of 0, and reach nothing else, even if they hold NaN. The final
    state has the input's dtype; a sequence shorter than span keeps the tail of its initial state.

    With `seq_idx` (B, L), a tap counts where its token's id equals the output token's, a negative id
    gives output 0, and the initial state has the id of its row's first token. It comes with neither
    `cu_seqlens` nor a final state.
    """

    OPERANDS = ("input", "weight", "bias", "initial_state", "cu_seqlens", "seq_idx")
    RESULTS = ("output", "final_state")

    initial_state: Spec | None
    cu_seqlens: Spec | None
    seq_idx: Spec | None
    output: Spec
    final_state: Spec | None


@dataclass(frozen=True, kw_only=True)
class CausalBackward(CausalBase):
    """`causal_backward`: all gradients of `causal_forward`, with the pre-activation recomputed.

    `grad_output` and `grad_final_state` have the input's dtype. `grad_bias` and `grad_initial_state`
    are present when their primals are.
    """

    OPERANDS = ("grad_output", "grad_final_state", *Causal.OPERANDS)
    RESULTS = ("grad_input", "grad_weight", "grad_bias", "grad_initial_state")

    grad_output: Spec
    grad_final_state: Spec | None
    initial_state: Spec | None
    cu_seqlens: Spec | None
    seq_idx: Spec | None
    grad_input: Spec
    grad_weight: Spec
    grad_bias: Spec | None
    grad_initial_state: Spec | None


@dataclass(frozen=True, kw_only=True)
class CausalUpdate(CausalBase):
    """`causal_update`: L new tokens for each of B rows; writes `state`, (rows, C, S ≥ span), in place.

    By default a row of the state ends as its newest S inputs. With `cache_seqlens` (B,) it is a ring:
    token t goes to column (cache_seqlens[b] + t) mod S. Row b uses state row `state_indices[b]` if
    given; a negative index gives output 0 and touches nothing, and on a GPU so does one past the pool.
    The state overlaps neither itself nor another operand.
    """

    OPERANDS = ("input", "state", "weight", "bias", "state_indices", "cache_seqlens")
    RESULTS = ("output",)
    OVERWRITTEN = ("state",)

    state: Spec
    state_indices: Spec | None
    cache_seqlens: Spec | None
    output: Spec
