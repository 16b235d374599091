"""Small, valid calls of every op."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convops.core import family, schemas, torch_private
from convops.core.problem import GATES
from convops.testing.compare import is_differentiable
from convops.testing.layouts import channel_slice, channels_last, odd_unit_strides, sliced
from convops.testing.oracle import is_dispatcher_op, op_name


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Maker:
    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        wide = torch.complex128 if self.dtype.is_complex else torch.float64
        values = torch.randn(shape, generator=self.generator, dtype=wide, device="cpu")
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            values = (3 * values).abs()
        return values.to(self.dtype).to(self.device)

    def indices(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def activation(self, name: str) -> str | None:
        return name if self.dtype.is_floating_point else None


def _convolutions(make: _Maker, rank: int, transposed: bool) -> Iterator[Sample]:
    size, taps = (6, 5, 4)[:rank], (3, 2, 2)[:rank]

    def sample(inputs: int, outputs: int, groups: int, batch: int = 2, **kwargs: Any) -> Sample:
        channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        return Sample(
            (make(batch, inputs, *size), make(*channels, *taps), make(outputs)), {"groups": groups, **kwargs}
        )

    def arranged(of: Sample, *layouts: Callable[[Tensor], Tensor]) -> Sample:
        return Sample(tuple(layout(t) for layout, t in zip(layouts, of.args, strict=False)), of.kwargs)

    yield sample(2, 3, 1)
    yield arranged(
        sample(4, 4, 4, padding="same", activation=make.activation("silu")), channels_last, sliced, sliced
    )
    extra = {"output_padding": 1} if transposed else {"padding_mode": "reflect"}
    yield arranged(sample(4, 6, 2, stride=2, padding=1, dilation=2, **extra), channel_slice, channels_last)
    yield sample(3, 3, 3, padding=((2, 0), (-1, 1), (0, 1))[:rank], channels_last=True)
    yield sample(2, 4, 2, stride=2, padding="causal", activation=make.activation("relu"))
    epilogue: dict[str, Any] = {
        "residual": channels_last(make(2, 3, *size)),
        "activation": make.activation("gelu"),
    }
    yield sample(2, 3, 1, padding="same_lower", **epilogue)
    yield arranged(sample(1, 1, 1, batch=1, padding=1), odd_unit_strides, odd_unit_strides)
    yield arranged(sample(2, 2, 1, padding=1), lambda x: channels_last(x)[0], torch.clone)
    yield sample(2, 3, 1, batch=0)


def _as_op_takes_them(kwargs: dict[str, Any], rank: int) -> dict[str, Any]:
    kwargs = dict(kwargs)
    if isinstance(kwargs.get("padding"), tuple):
        kwargs["padding"], kwargs["padding_after"] = map(list, zip(*kwargs["padding"], strict=True))
    for name in ("stride", "padding", "dilation", "output_padding"):
        if isinstance(kwargs.get(name), int):
            kwargs[name] = [kwargs[name]] * rank
    return kwargs


def _primitives(make: _Maker, name: str) -> Iterator[Sample]:
    # x, w, y, stride, offset, dilation, groups
    relations = [
        (channels_last(make(2, 4, 7)), make(4, 1, 3), make(2, 4, 8), [1], [2], [1], 4),
        (
            make(2, 3, 5, 4),
            channels_last(make(3, 1, 2, 3)),
            sliced(make(2, 3, 3, 4)),
            [2, 1],
            [-1, 1],
            [1, 1],
            3,
        ),
        (make(1, 4, 5, 4), make(6, 2, 2, 2), channels_last(make(1, 6, 2, 3)), [2, 1], [1, 0], [2, 1], 2),
        (make(2, 2, 3, 1, 3), make(1, 2, 2, 1, 2), make(2, 1, 1, 1, 1), [1, 1, 2], [0, 0, 1], [1, 1, 1], 1),
        (make(0, 2, 5), make(2, 1, 2), make(0, 2, 4), [1], [0], [1], 2),
    ]
    for i, (x, w, y, *shared) in enumerate(relations):
        last, activation = i % 2 == 0, make.activation("tanh") if i < 2 else None
        if name == "conv_weight_grad":
            yield Sample((x, y, list(w.shape[2:]), *shared, last, w.dtype), {})
        elif name != "conv_backward":
            input, output = (x, y) if name == "conv_forward" else (y, x)
            extras = (make(output.shape[1]), output if i == 1 else None)
            yield Sample((input, w, *extras, list(output.shape[2:]), *shared, last, activation, 0.01), {})
        else:
            yield Sample((y, x, w, make(len(w)), *shared, activation, 0.01, [True, True, i != 1]), {})


def _causal(make: _Maker) -> Iterator[Sample]:
    yield Sample((make(2, 3, 7), make(3, 1, 4), make(3)), {})
    states = {"initial_state": channels_last(make(2, 3, 5)), "return_final_state": True}
    yield Sample(
        (channel_slice(make(2, 3, 3)), make(3, 3), make(3)), {"dilation": 2, "activation": "silu", **states}
    )
    states = {
        "initial_state": make(3, 2, 2),
        "return_final_state": True,
        "cu_seqlens": make.indices([0, 1, 1, 6]),
    }
    yield Sample((channels_last(make(1, 2, 8)), make(2, 3), None), {"activation": "silu", **states})
    ids = {"seq_idx": make.indices([[0, 0, 1, 1, -1]]), "initial_state": make(1, 2, 1)}
    yield Sample((make(1, 2, 5), make(2, 2), make(2)), ids)
    yield Sample(
        (make(2, 2, 0), make(2, 3), None), {"initial_state": make(2, 2, 2), "return_final_state": True}
    )
    gates = {"pre_gate": channel_slice(make(2, 3, 4)), "post_gate": channel_slice(make(2, 3, 4))}
    yield Sample((channel_slice(make(2, 3, 4)), make(3, 3), None), {**gates, "return_final_state": True})
    gates = {name: make(1, 2, 6) for name in GATES}
    packed = {"cu_seqlens": make.indices([0, 1, 5]), "activation": "silu"}
    yield Sample((make(1, 2, 6), make(2, 3), make(2)), gates | packed)


def _as_primitive_takes_them(op: str, tensors: dict[str, Any], *scalars: Any) -> Sample:
    operands = tuple(map(tensors.get, schemas.PRIMITIVES[op].OPERANDS))
    return Sample(schemas.joined(op, operands, scalars), {})


def _causal_primitives(make: _Maker, op: str) -> Iterator[Sample]:
    for (input, weight, bias), kwargs in _causal(make):
        dilation, state = kwargs.get("dilation", 1), kwargs.get("initial_state")
        scalars, final = (dilation, kwargs.get("activation")), kwargs.get("return_final_state", False)
        state = None if state is None else state[..., : dilation * (weight.shape[-1] - 1)]
        tensors = kwargs | {"input": input, "weight": weight.flatten(1), "bias": bias, "initial_state": state}
        if op == family.CAUSAL:
            yield _as_primitive_takes_them(op, tensors, *scalars, final)
            continue
        tensors["grad_output"] = make(*input.shape)
        tensors["grad_final_state"] = make(*state.shape) if final and state is not None else None
        if op == family.CAUSAL_BACKWARD and "pre_gate" not in kwargs:
            yield _as_primitive_takes_them(op, tensors, *scalars)
        elif op == family.CAUSAL_GATED_BACKWARD and kwargs.keys() & {"pre_gate", "seq_idx"}:
            yield _as_primitive_takes_them(op, tensors, *scalars, "residual" in kwargs)


def _updates(make: _Maker, primitive: bool) -> Iterator[Sample]:
    pool = {"state_indices": make.indices([2, -1]), "cache_seqlens": make.indices([7, 0]), "dilation": 2}
    packed = {
        "cu_seqlens": make.indices([0, 4, 4, 5, 6]),
        "state_indices": make.indices([0, 0, 0, 3]),
        "write_indices": make.indices([1, 1, 2, 3]),
        "has_initial_state": make.indices([1, 1, 1, 0]).bool(),
        "rewind": make.indices([0, 0, 1, 0]),
        **{name: channel_slice(make(1, 3, 7)) for name in GATES},
    }
    tree = {"parents": make.indices([[-1, 0, 0], [-1, -1, 1]]), "post_gate": make(2, 3, 3)}
    calls: list[tuple[Any, ...]] = [
        (make(2, 3), make(2, 3, 3), make(3, 1, 4), make(3), {"activation": "silu"}),
        (channels_last(make(2, 3, 2)), channels_last(make(4, 3, 5)), make(3, 3), None, pool),
        (channel_slice(make(1, 3, 7)), make(4, 3, 3), make(3, 3), None, packed),
        (make(2, 3, 3), make(2, 3, 2), make(3, 3), None, tree),
    ]
    for input, state, weight, bias, kwargs in calls:
        if primitive:
            tokens = input.view(len(input), 3, -1)
            tensors = kwargs | {"input": tokens, "state": state, "weight": weight.flatten(1), "bias": bias}
            scalars = (kwargs.get("dilation", 1), kwargs.get("activation"))
            yield _as_primitive_takes_them(family.CAUSAL_UPDATE, tensors, *scalars)
        else:
            yield Sample((input, state, weight, bias), kwargs)


def _fft(make: _Maker) -> Iterator[Sample]:
    yield Sample((make(2, 3, 7), make(3, 7)), {})
    yield Sample(
        (channels_last(make(2, 3, 6)), make(3, 4)), {"pre_gate": make(2, 3, 6), "post_gate": make(2, 3, 6)}
    )
    yield Sample((make(1, 2, 5), make(2, 5)), {"circular": True})
    yield Sample((make(0, 2, 5), make(2, 2)), {})
    yield Sample(
        (make(2, 4, 5), sliced(make(2, 7))), {"post_gate": channel_slice(make(2, 4, 5)), "skip": make(4)}
    )


def _fft_primitives(make: _Maker, op: str) -> Iterator[Sample]:
    for i, ((input, weight), kwargs) in enumerate(_fft(make)):
        tensors = kwargs | {"input": input, "weight": weight, "grad_output": make(*input.shape)}
        mask = [[i != 1, i != 2, True, True, True]] * (op == family.FFT_BACKWARD)
        yield _as_primitive_takes_them(op, tensors, kwargs.get("circular", False), *mask)


def _streams(make: _Maker, transposed: bool) -> Iterator[Sample]:
    def sample(x: Tensor, taps: tuple[int, ...], state: Tensor | None, **kwargs: Any) -> Sample:
        groups, inputs = kwargs.get("groups", 1), x.shape[-1 - len(taps)]
        channels = (inputs, 4 // groups) if transposed else (4, inputs // groups)
        return Sample((x, make(*channels, *taps), make(4), state), kwargs)

    modes = {} if transposed else {"start": "replicate", "padding_mode": "reflect"}
    yield sample(make(2, 3, 5), (4,), make(2, 3, 1 if transposed else 3), stride=2, padding="same")
    options: dict[str, Any] = {"dilation": 2, "groups": 4, "activation": make.activation("elu")}
    yield sample(channels_last(make(2, 4, 3)), (3,), sliced(make(2, 4, 4)), **options)
    yield sample(channel_slice(make(1, 2, 4, 4)), (3, 2), None, padding=((1, 0),), **modes)
    yield sample(make(2, 2, 3, 3), (2, 1, 2), channels_last(make(1, 2, 1, 3, 3))[0], padding="valid")
    yield sample(make(2, 2, 0), (2,), make(2, 2, 1), padding=0)


def _samples(op: Any, make: _Maker) -> Iterator[Sample]:
    name = op_name(op)
    if name in (f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)):
        rank, overload = int(name[-2]), getattr(op, "__name__", "").partition(".")[2]
        for args, kwargs in _convolutions(make, rank, "transpose" in name):
            if not overload or (overload == "padding") == isinstance(kwargs.get("padding"), str):
                yield Sample(args, _as_op_takes_them(kwargs, rank) if is_dispatcher_op(op) else kwargs)
    elif name in ("stream_conv", "stream_conv_transpose"):
        overload = getattr(op, "__name__", "").partition(".")[2]
        for args, kwargs in _streams(make, "transpose" in name):
            if not overload or (overload == "padding") == isinstance(kwargs.get("padding"), str):
                yield Sample(args, _as_op_takes_them(kwargs, 1) if is_dispatcher_op(op) else kwargs)
    elif name in ("conv_forward", "conv_adjoint", "conv_weight_grad", "conv_backward"):
        yield from _primitives(make, name)
    elif name in (family.CAUSAL, *family.CAUSAL_BACKWARDS):
        yield from _causal_primitives(make, name)
    elif name in family.FFTS:
        yield from _fft_primitives(make, name)
    elif name in ("causal_update", "causal_conv1d_update"):
        yield from _updates(make, name == "causal_update")
    elif name in ("causal_conv1d", "fft_conv1d"):
        yield from _causal(make) if name == "causal_conv1d" else _fft(make)
    else:
        raise ValueError(f"sample_inputs: {name!r} is not a convops op")


def sample_inputs(
    op: Any,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    requires_grad: bool = False,
) -> list[Sample]:
    """Seeded `(args, kwargs)` pairs for `op`, over its options and over several layouts.

    `op` is a convops function, its name, or one of `torch.ops.convops`, which gets lists where the
    function takes ints and pairs. An update has no derivative, so its samples never require one.
    """
    if not isinstance(op, str) and "convops" not in getattr(op, "__module__", "").split("."):
        raise ValueError(f"sample_inputs: {op!r} is not a convops op, and would not take these arguments")
    tracked = requires_grad and not op_name(op).endswith("update")

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tracked and is_differentiable(tensor))

    return [
        torch_private.tree_map_only(Tensor, leaf, sample) for sample in _samples(op, _Maker(device, dtype))
    ]
