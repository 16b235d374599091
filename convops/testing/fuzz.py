"""Random valid calls, and what must hold for each."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import convops
from convops.core.activations import ACTIVATIONS
from convops.core.problem import GATES, Spec
from convops.core.torch_private import tree_map_only
from convops.testing.compare import assert_matches_reference, tensors_in
from convops.testing.layouts import LAYOUTS
from convops.testing.target import Target
from convops.testing.windows import assert_confined_to_windows

Keywords = dict[str, Any]
Call = tuple[Any, tuple[Any, ...], Keywords]  # the op and its arguments

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


class Draw:
    """Choices from `rng`. Values are halves, so that sums are exact and rounding crosses no kink."""

    def __init__(self, rng: random.Random, target: Target) -> None:
        self.rng, self.device, self.small = rng, target.device, target.emulated
        self.values = torch.Generator().manual_seed(rng.randint(0, 2**31))
        self.dtype = rng.choice(
            FLOATS + [torch.float64] * (target.backend == "cpu" and target.kernel != "native")
        )
        self.mixed = self.rarely()
        # Most callers keep to one layout, which is also what the fast paths need.
        self.usual = rng.choice(["contiguous", "channels_last", None])

    def rarely(self) -> bool:
        return self.rng.randint(0, 4) == 4

    def mostly(self, usual: int, low: int, high: int) -> int:
        return usual if self.rng.randint(0, 2) < 2 else self.rng.randint(low, high)

    def layout(self) -> Callable[[Tensor], Tensor]:
        return LAYOUTS[self.usual if self.usual and not self.rarely() else self.rng.choice(list(LAYOUTS))]

    def tensor(
        self,
        *shape: int,
        is_input: bool = False,
        shift: float = 0.0,
        step: float = 0.5,
        written: bool = False,
    ) -> Tensor:
        dtype = self.rng.choice(FLOATS) if self.mixed and not is_input else self.dtype
        values = (torch.randint(-2, 3, shape, generator=self.values) * step + shift).to(self.device, dtype)
        arrange = self.layout()
        return values if written and arrange.__name__ == "expanded" else arrange(values)

    def epilogue(self, channels: int) -> tuple[Tensor | None, str | None]:
        activation = self.rng.choice([None] * len(ACTIVATIONS) + list(ACTIVATIONS))
        # torch has changed hardswish's derivative at ±3 between releases; this bias steps round it.
        wanted = activation == "hardswish" or self.rng.randint(0, 1)
        return self.tensor(channels, shift=0.125) if wanted else None, activation

    def gates(self, input: Tensor) -> Keywords:
        """Whole numbers, so that a gated input is made of halves too."""
        names = self.rng.choice([(), (), (), GATES, GATES[:2], self.rng.sample(GATES, 1)])
        return {name: self.tensor(*input.shape, step=1) for name in names}

    def indices(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.rng.choice([torch.int32, torch.int64])
        tensor = torch.tensor(values, dtype=dtype, device=self.device)
        return LAYOUTS["sliced"](tensor) if self.rarely() else tensor


def convolution(draw: Draw) -> Call:
    rng = draw.rng
    rank, transposed, depthwise = rng.choice([1, 1, 2, 2, 3]), rng.randint(0, 2) == 2, rng.randint(0, 1)
    groups = rng.choice([1, 2, 3, 8, 17, 24, 40]) if depthwise else rng.choice([1, 1, 2, 3])
    inputs, outputs = (groups * (1 if depthwise else rng.choice([1, 2, 3, 4, 8, 17])) for _ in range(2))
    long = depthwise and rank < 3 and draw.rarely()
    taps = [
        rng.randint(13, 33 if rank == 1 else 15) if long else rng.randint(1, (7, 5, 3)[rank - 1])
        for _ in range(rank)
    ]
    if long and draw.small:
        groups = inputs = outputs = min(groups, 3)
    most = (70, 12, 5)[rank - 1] * (1 if draw.small or not draw.rarely() else (20, 3, 2)[rank - 1])
    sizes = [rng.choice([1, 2, 8, rng.randint(1, most), rng.randint(1, most)]) for _ in range(rank)]
    stride, dilation = ([1 if long else draw.mostly(1, 1, 3) for _ in range(rank)] for _ in range(2))
    pairs = [(rng.randint(-2, k + 2), rng.randint(-2, k + 2)) for k in taps]
    padding = rng.choice(["same", "same_lower", "causal", "valid", pairs, pairs, [abs(a) for a, _ in pairs]])
    batch = [rng.choice([1, 1, 2, 2, 3, 0])] if rng.randint(0, 9) < 9 else []
    steps = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolution_call(
        draw, [*batch, inputs, *sizes], outputs, taps, transposed, steps, draw.epilogue(outputs)
    )


def dense(draw: Draw) -> Call:
    """Large enough for Toom-Cook. Its sums are not exact, so a bias keeps them off the kinks."""
    rng = draw.rng
    rank, transposed, groups = rng.choice([1, 2, 2, 3]), rng.randint(0, 2) == 2, draw.mostly(1, 1, 2)
    inputs, outputs = (groups * rng.choice([16, 32, 32, 35, 48, 72]) for _ in range(2))
    taps = [rng.choice([3, 3, rng.randint(2, (13, 7, 3)[rank - 1])]) for _ in range(rank)]
    stride = [draw.mostly(1, 1, 2) for _ in taps]
    dilation = [draw.mostly(1, 1, (9, 3, 2)[rank - 1]) if s == 1 else 1 for s in stride]
    side = (2**23 * groups / (inputs * outputs * math.prod(taps))) ** (1 / rank)
    sizes = [math.ceil(side * rng.uniform(0.8, 1.3)) * (1 if transposed else s) for s in stride]
    pairs = [(rng.randint(-1, k), rng.randint(-1, k)) for k in taps]
    padding = rng.choice(["same", "causal", "valid", pairs])
    steps = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    bias, activation = draw.epilogue(outputs)
    epilogue = draw.tensor(outputs, shift=0.125) if activation else bias, activation
    return _convolution_call(
        draw, [rng.randint(1, 2), inputs, *sizes], outputs, taps, transposed, steps, epilogue
    )


def _convolution_call(
    draw: Draw, shape: Any, outputs: int, taps: list[int], transposed: bool, kwargs: Keywords, epilogue: Any
) -> Call:
    rng, rank, (bias, kwargs["activation"]) = draw.rng, len(taps), epilogue
    inputs, stride, padding, dilation, groups = (
        shape[-rank - 1],
        *(kwargs[k] for k in ("stride", "padding", "dilation", "groups")),
    )
    kwargs |= {
        "negative_slope": rng.choice([0.25, -0.5]),
        "channels_last": rng.choice([None] * 4 + [True, False]),
    }
    if transposed and not isinstance(padding, str):
        kwargs["output_padding"] = [
            rng.randint(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True)
        ]
    if not transposed and draw.rarely():
        kwargs["padding_mode"] = rng.choice(["reflect", "replicate", "circular"])
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    op = getattr(convops, f"conv{'_transpose' * transposed}{rank}d")
    args = draw.tensor(*shape, is_input=True), draw.tensor(*channels, *taps), bias
    try:
        shape = op(args[0].to("meta"), args[1].to("meta"), **kwargs).shape
    except RuntimeError:  # the padding leaves too little; "same" always fits
        kwargs |= {"padding": "same"} | ({"output_padding": 0} if transposed else {"padding_mode": "zeros"})
        shape = op(args[0].to("meta"), args[1].to("meta"), **kwargs).shape
    if draw.rarely():
        kwargs["residual"] = draw.tensor(*shape)
    return op, args, kwargs


def _causal_operands(draw: Draw, batch: int, length: int) -> tuple[tuple[Any, ...], Keywords, int, int]:
    channels = draw.rng.choice([1, 3, 8, 17, 32, 40, *[130] * (length < 20)])
    width, dilation = draw.rng.choice([4, 4, 4, 20, *range(1, 10)]), draw.mostly(1, 2, 5)
    bias, activation = draw.epilogue(channels)
    args = draw.tensor(batch, channels, length, is_input=True), draw.tensor(channels, width), bias
    return args, {"dilation": dilation, "activation": activation}, channels, dilation * (width - 1)


def _offsets(draw: Draw, sequences: int, length: int) -> Tensor:
    end = draw.mostly(length, 0, length)
    return draw.indices([0, *sorted(draw.rng.randint(0, end) for _ in range(sequences - 1)), end])


def causal(draw: Draw) -> Call:
    rng = draw.rng
    packing = rng.choice([None, "cu_seqlens", "seq_idx"])
    batch = 1 if packing == "cu_seqlens" else rng.randint(1, 3)
    length = rng.choice([0, 1, 2, 16, rng.randint(1, 70), rng.randint(1, 150 if draw.small else 1500)])
    args, kwargs, channels, span = _causal_operands(draw, batch, length)
    sequences = batch
    if packing == "cu_seqlens":
        sequences = rng.randint(1, 6)
        kwargs[packing] = _offsets(draw, sequences, length)
    elif packing == "seq_idx":
        runs = torch.randint(-1, 3, (batch, length), generator=draw.values).repeat_interleave(
            rng.randint(1, 6), 1
        )
        kwargs[packing] = draw.indices(runs[:, :length].tolist())
        if kwargs[packing].dtype == torch.int64:  # ids 0 and 2 then differ only past 32 bits
            kwargs[packing][kwargs[packing] == 2] = 2**32
    if rng.randint(0, 1):
        kwargs["initial_state"] = draw.tensor(sequences, channels, span + draw.mostly(0, 1, 2))
    kwargs["return_final_state"] = packing != "seq_idx" and bool(rng.randint(0, 1))
    return convops.causal_conv1d, args, kwargs | draw.gates(args[0])


def _rows(draw: Draw, sequences: int, kwargs: Keywords, is_tree: bool) -> int:
    """Adds the rows that are read and written, and gives the size of the pool."""
    rng, rows, read = draw.rng, sequences, list(range(sequences))
    if rng.randint(0, 1):
        rows += rng.randint(0, 3)
        read = rng.choices(range(rows), k=sequences) if is_tree else rng.sample(range(rows), sequences)
        if not is_tree and draw.rarely():  # some share a prefix, in one more row
            read, rows = [rng.choice([row, rows]) for row in read], rows + 1
            written = [row if row < rows - 1 else rng.choice([rows + n, -1]) for n, row in enumerate(read)]
            kwargs["write_indices"], rows = draw.indices(written), rows + sequences
        kwargs["state_indices"] = draw.indices([-1 if draw.rarely() else row for row in read])
    elif not is_tree and draw.rarely():
        kwargs["write_indices"] = draw.indices([rng.choice([row, -1]) for row in read])
    return rows


def update(draw: Draw) -> Call:
    rng = draw.rng
    sequences, form = rng.choice([1, 2, 3, 4, 20]), rng.choice([None, None, None, "packed", "packed", "tree"])
    tokens = rng.choice([1, 1, 1, 0, 2, rng.randint(3, 30)])
    if form == "packed":
        tokens = rng.choice([tokens, sequences, rng.randint(1, 150 if draw.small else 1500)])
    (x, weight, bias), kwargs, channels, span = _causal_operands(
        draw, 1 if form == "packed" else sequences, tokens
    )
    rows, spare = _rows(draw, sequences, kwargs, form == "tree"), rng.choice([0, 0, 1, 5, 17])
    if form == "packed":
        kwargs["cu_seqlens"] = _offsets(draw, sequences, tokens)
    elif form == "tree":
        trees = [
            [rng.choice([t - 1, rng.randint(-1, t - 1)]) for t in range(tokens)] for _ in range(sequences)
        ]
        kwargs["parents"] = draw.indices(trees)
    if name := rng.choice([None, "cache_seqlens", "rewind"]):
        kwargs[name] = draw.indices(
            [rng.randint(0, spare if name == "rewind" else 50) for _ in range(sequences)]
        )
    if draw.rarely():
        kwargs["has_initial_state"] = draw.indices([rng.randint(0, 1) for _ in range(sequences)], torch.bool)
    state = draw.tensor(rows, channels, span + spare, written=True)
    x = x[..., 0] if x.shape[2] == 1 and rng.randint(0, 1) else x
    return convops.causal_conv1d_update, (x, state, weight, bias), kwargs | draw.gates(x)


def long_filter(draw: Draw) -> Call:
    """Long rows have few channels, to keep the reference quick."""
    rng, circular = draw.rng, draw.rarely()
    length = rng.choice(
        [256, rng.randint(1, 9), rng.randint(1, 70), rng.randint(1, 256 if draw.small else 1600)]
    )
    filters, sharing = rng.choice(
        [(1, 1), (3, 1), (1, 3), (2, 2), *[(19, 1), (6, 3), (1, 17)] * (length < 300)]
    )
    shape = (rng.randint(1, 3), filters * sharing, length)
    taps = rng.randint(1, min(length if circular else 2 * length, rng.choice([5, 200])))
    shapes = {"pre_gate": shape, "post_gate": shape, "skip": shape[1:2]}
    kwargs = {name: draw.tensor(*each) for name, each in shapes.items() if rng.randint(0, 1)}
    args = draw.tensor(*shape, is_input=True), draw.tensor(1, filters, taps)[0]
    return convops.fft_conv1d, args, kwargs | {"circular": circular}


def _looks_channels_last(tensor: Tensor) -> bool:
    return tensor.shape[1] > 1 and any(n > 1 for n in tensor.shape[2:]) and tensor.stride(1) == 1


def _assert_laid_out(tensor: Tensor, channels_last: bool) -> None:
    """The layout rule, stated apart from the code that applies it."""
    order = list(range(tensor.dim()))
    if channels_last and tensor.shape[1] > 1 and any(n > 1 for n in tensor.shape[2:]):
        order = [0, *order[2:], 1]
    strides = tuple(
        math.prod(max(tensor.shape[later], 1) for later in order[order.index(dim) + 1 :])
        for dim in range(tensor.dim())
    )
    assert tensor.stride() == strides, f"{tuple(tensor.shape)} has strides {tensor.stride()}, not {strides}"


def _assert_strides(
    op: Any, args: Any, kwargs: Keywords, results: list[Tensor], gradients: list[Tensor]
) -> None:
    on_meta = tree_map_only(
        torch.Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
        (args, kwargs),
    )
    for real, predicted in zip(results, tensors_in(op(*on_meta[0], **on_meta[1])), strict=False):
        assert Spec.of(real) == Spec.of(predicted), f"real is {Spec.of(real)}, meta is {Spec.of(predicted)}"
    if "stride" in kwargs and args[0].dim() == args[1].dim():
        asked = kwargs["channels_last"]
        _assert_laid_out(results[0], any(map(_looks_channels_last, args[:2])) if asked is None else asked)
    if args[0].dim() >= args[1].dim():
        for gradient, primal in zip(gradients, args[:2], strict=False):
            _assert_laid_out(gradient, _looks_channels_last(primal))


def check(
    rng: random.Random,
    target: Target,
    kinds: Sequence[Callable[[Draw], Call]] | None = None,
    is_wanted: Callable[..., bool] = lambda op, args, kwargs: True,
) -> bool:
    """Draw one call, and say whether it was wanted. Then its values, gradients and strides must be right."""
    draw = Draw(rng, target)
    usual = (convolution,) * 6 + (causal, causal, update, long_filter)
    kind = rng.choice(kinds or (usual if draw.small else (*usual, *usual, dense)))
    op, args, kwargs = kind(draw)
    if not is_wanted(op, args, kwargs):
        return False
    arrange = draw.layout()

    def halves(grad: Tensor) -> Tensor:
        return arrange((2 * grad).round() / 2)

    try:
        # Sums of halves are exact. After a smooth activation, n terms have √n roundings however they cancel.
        smooth = kwargs.get("activation") not in (None, "relu", "relu6")
        scale = math.sqrt(max(t.numel() for t in args[:2]) + 1) if smooth else 1
        for _ in range(1 + draw.rarely()):  # a second call takes the shortcut
            results, gradients = assert_matches_reference(op, args, kwargs, arrange_grad=halves, scale=scale)
        _assert_strides(op, args, kwargs, results, gradients)
        if kind is dense and target.backend == "cpu":
            assert_confined_to_windows(op, args[0], args[1], args[2], kwargs, rng)
    except Exception as error:
        shown = tree_map_only(
            torch.Tensor, lambda t: tuple(Spec.of(t)) if t.is_floating_point() else t.tolist(), (args, kwargs)
        )
        call = f"{op.__name__}{shown}, grad_output {arrange.__name__}"
        raise AssertionError(f"{type(error).__name__}: {error}\n  in {call}") from error
    return True
