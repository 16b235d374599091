"""Seeded random calls of the CPU kernels against the reference."""

import contextlib
import math
import random
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import convops
from convops.core.activations import ACTIVATIONS
from convops.core.problem import GATES
from convops.cpu import build, launch, linear
from convops.cpu.causal import prefill
from convops.cpu.depthwise import blocked, planar, plans
from convops.fallback import onednn
from convops.ops import shortcut
from convops.testing import fuzz
from convops.testing.compare import assert_matches_reference
from convops.testing.layouts import LAYOUTS
from tests.targets import Target

with_onednn = pytest.mark.skipif(not onednn.is_on(), reason="this torch has no oneDNN")
NATIVE = Target("cpu", "native")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
CHANNELS = (1, 3, 8, 16, 19, 32, 40)
# The derivative of these jumps, so a pre-activation that is rounded across the jump is an error of no kernel.
SMOOTH = [name for name in ACTIVATIONS if "relu" not in name and name != "hardswish"]


@contextlib.contextmanager
def planned_as_large():
    """Small problems get what large ones do: many tiles, chunks and parts."""
    with (
        mock.patch.multiple(blocked, CACHE_BYTES=1 << 11, TILE_OVERHEAD=1 << 10),
        mock.patch.multiple(plans, NEAR_BYTES=0),
        mock.patch.multiple(prefill, PLANAR_CHUNK=60, BLOCKED_CHUNK=9, SHORTEST_PLANAR=8),
        mock.patch.multiple(launch, WORK_PER_THREAD=64, CACHED_BYTES=0),
        convops.use_kernel("native"),
    ):
        shortcut.forget()
        try:
            yield
        finally:
            shortcut.forget()


class Bound(NamedTuple):
    source: str
    plan: Any
    macros: dict


@contextlib.contextmanager
def bound_kernels():
    """Yields a list of the kernels that get planned, since values do not tell one path from another."""
    kernels, bind = [], launch.bind

    def recording(source, entry, plan, tensors, **macros):
        kernels.append(Bound(source, plan, macros))
        return bind(source, entry, plan, tensors, **macros)

    shortcut.forget()
    with mock.patch.object(launch, "bind", recording):
        yield kernels


class Draw(random.Random):
    """The tensors of one call. Unless the layout is given, half the calls mix layouts and dtypes."""

    def __new__(cls, seed, *_):  # Python 3.10's takes one argument
        return super().__new__(cls, seed)

    def __init__(self, seed, dtype=None, layout=None):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.mixes = layout is None and self.random() < 0.5
        self.dtype = dtype or self.choice(DTYPES)
        self.layout = layout or self.choice(["contiguous", "channels_last"])

    def arranged(self, tensor):
        return LAYOUTS[self.choice(list(LAYOUTS)) if self.mixes else self.layout](tensor)

    def input(self, *shape):
        return self.arranged(torch.randn(shape).to(self.dtype))

    def operand(self, *shape, scale=1.0):
        return self.arranged(
            (torch.randn(shape) * scale).to(self.choice(DTYPES) if self.mixes else self.dtype)
        )

    def indices(self, values):
        tensor = torch.tensor(values, dtype=self.choice([torch.int32, torch.int64]))
        return LAYOUTS[self.choice(["contiguous", "sliced"])](tensor)

    def maybe(self, value):
        return value if self.random() < 0.5 else None

    def check(self, op, *args, **kwargs):
        try:
            assert_matches_reference(op, args, kwargs, arrange_grad=self.arranged)
        except AssertionError as error:
            shapes = [(t.shape, t.stride(), t.dtype) for t in args if t is not None]
            options = {key: getattr(value, "shape", value) for key, value in kwargs.items()}
            raise AssertionError(f"{error}: {op.__name__} of {shapes} with {options}") from None


def convolution(draw, width=None, channels=CHANNELS, ranks=(1, 1, 2, 2, 3), members=(1, 1)):
    """`width` fixes the taps and the stride of the last dimension. A group has `members` in and out."""
    rank, transposed, c = draw.choice(ranks), draw.random() < 0.3, draw.choice(channels)
    taps, stride, dilation = (
        [draw.choice(values) for _ in range(rank)]
        for values in ((1, 2, 3, 4, 5), (1, 1, 1, 2, 3), (1, 1, 2, 3))
    )
    if width is not None:
        (taps[-1], stride[-1]), dilation[-1] = width, dilation[-1] if width[1] == 1 else 1
    spans = [d * (k - 1) for k, d in zip(taps, dilation, strict=True)]
    padding = [(draw.randint(-2, span + 2), draw.randint(-2, span + 2)) for span in spans]
    least = [
        max(1, sum(pair) + 1 if transposed else span + 1 - sum(pair))
        for span, pair in zip(spans, padding, strict=True)
    ]
    sizes = [n + draw.randint(0, (200, 24, 6)[rank - 1]) for n in least]
    (inputs, outputs), scale = members, (members[0] * torch.Size(taps).numel()) ** -0.5
    filters = (c * inputs, outputs) if transposed else (c * outputs, inputs)
    args = (
        draw.input(draw.randint(1, 3), c * inputs, *sizes),
        draw.operand(*filters, *taps, scale=scale),
        draw.maybe(draw.operand(c * outputs)),
    )
    op = getattr(convops, f"conv{'_transpose' * transposed}{rank}d")
    kwargs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": c}
    if draw.random() < 0.3:
        kwargs["residual"] = draw.operand(
            *op(*(None if t is None else t.to("meta") for t in args), **kwargs).shape
        )
    if draw.mixes:
        kwargs["channels_last"] = draw.choice([None, False, True])
    draw.check(op, *args, **kwargs, activation=draw.maybe(draw.choice(SMOOTH)))


def grouped(draw):
    members = [draw.choice([1, 2, 3, 4, 5, 8]) for _ in range(2)]
    convolution(draw, channels=(2, 5, 16, 19), ranks=(1, 2, 2), members=members)


def in_pairs(draw):
    """Filters in bfloat16 that some processors apply two rows at a time."""
    draw.dtype, draw.mixes, rank = torch.bfloat16, False, draw.choice([2, 2, 3])
    taps = [3, draw.randint(2, 7), draw.choice([1, 2, 3, 4, 5, 7, 21])][-rank:]
    c, members = draw.choice([(3, 1), (16, 1), (19, 1), (17, 2)])
    x = draw.input(2, c * members, *[4, draw.randint(7, 20), draw.randint(21, 40)][-rank:])
    args = (x, draw.operand(c * members, members, *taps, scale=0.2), draw.maybe(draw.operand(c * members)))
    op = getattr(convops, f"conv{draw.choice(['', '_transpose'])}{rank}d")
    padding = [(draw.randint(0, k - 1), draw.randint(0, k - 1)) for k in taps]
    with (
        mock.patch.multiple(blocked, FEWEST_SAVED_BY_PAIRS=0, NARROWEST_PAIRED=0),
        mock.patch.object(planar, "suits", return_value=False),
        bound_kernels() as kernels,
    ):
        draw.check(op, *args, groups=c, padding=padding)
    assert {kernel.plan.paired for kernel in kernels} == {build.multiplies_pairs_faster()}


def commuted(draw):
    """Filters that are wider than the image."""
    rank, (c, per_group) = draw.choice([2, 2, 3]), draw.choice([(3, 1), (16, 1), (19, 1), (9, 2)])
    sizes = [2, draw.randint(1, 7), draw.choice([2, 3, 7, 14, 17])][-rank:]
    taps = [3, draw.randint(1, 5), sizes[-1] + draw.randint(3, 16)][-rank:]
    padding = [(before := draw.randint(0, k - 1), k - 1 - before) for k in taps]
    weight = draw.operand(c * per_group, per_group, *taps, scale=0.2)
    args = (draw.input(2, c * per_group, *sizes), weight, draw.maybe(draw.operand(c * per_group)))
    op = getattr(convops, f"conv{draw.choice(['', '_transpose'])}{rank}d")
    with mock.patch.object(planar, "suits", return_value=False), bound_kernels() as kernels:
        draw.check(op, *args, groups=c, padding=padding, activation=draw.maybe(draw.choice(SMOOTH)))
    assert {kernel.plan.commutes for kernel in kernels} == {True}


@contextlib.contextmanager
def planar_wherever_possible():
    with mock.patch.multiple(planar, TRANSPOSING=math.inf, VECTORS_PER_TAP=0, PLANE=600, VOLUME=2000):
        yield


def in_planar_layout(draw):
    """Channels-first rows that fill a vector, at stride 1. The other dimensions are free."""
    draw.mixes, draw.layout, rank, c = False, "contiguous", draw.choice([2, 2, 3]), draw.choice([1, 3, 18])
    taps, stride, dilation = (
        [draw.choice(values) for _ in range(rank)] for values in ((1, 2, 3, 3, 5), (1, 1, 1, 2), (1, 1, 2))
    )
    taps[-1], stride[-1] = draw.choice([taps[-1], taps[-1], 11]), 1
    spans = [d * (k - 1) for k, d in zip(taps, dilation, strict=True)]
    padding = [(draw.randint(-1, span + 1), draw.randint(-1, span + 1)) for span in spans[:-1]]
    padding.append((draw.randint(0, spans[-1]), draw.randint(0, spans[-1])))
    extra = [
        draw.choice([3, 4, 18]),
        draw.choice([3, 9, 14, 41]),
        draw.choice([16, 17, 32, draw.randint(16, 70)]),
    ]
    sizes = [span + n for span, n in zip(spans, extra[-rank:], strict=True)]
    x = draw.input(draw.randint(1, 2), c, *sizes[:-1], sizes[-1] + 3)[..., draw.choice([0, 3]) :]
    args = (x, draw.operand(c, 1, *taps, scale=math.prod(taps) ** -0.5), draw.maybe(draw.operand(c)))
    op = getattr(convops, f"conv{draw.choice(['', '', '_transpose'])}{rank}d")
    kwargs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": c}
    if draw.random() < 0.3:
        kwargs["residual"] = draw.operand(
            *op(*(t if t is None else t.to("meta") for t in args), **kwargs).shape
        )
    with planar_wherever_possible(), bound_kernels() as kernels:
        draw.check(op, *args, **kwargs, activation=draw.maybe(draw.choice(SMOOTH)))
    assert kernels[0].plan.planar


def causal(draw):
    fuzz.check(draw, NATIVE, [fuzz.causal])


def update(draw):
    fuzz.check(draw, NATIVE, [fuzz.update])


def product(draw):
    """Any convolution, as a matrix product."""
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 2])
    taps, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    offset, size = [draw.randint(-2, 4) for _ in taps], [draw.randint(1, 4) for _ in taps]
    inputs, outputs, batch = draw.choice([2, 3, 70]), draw.choice([1, 4, 11]), draw.randint(1, 3)
    x, y = (batch, groups * inputs, *[draw.randint(1, 9) for _ in taps]), (batch, groups * outputs, *size)
    tensors = (
        draw.choice(list(LAYOUTS.values()))(torch.randn(shape))
        for shape in (x, (y[1], inputs, *taps), y[1], y)
    )
    args = (*tensors, size, stride, offset, dilation, groups, draw.random() < 0.5, None, 0.0)
    with mock.patch.object(linear, "has_few_positions", lambda _: True), convops.use_kernel("linear"):
        assert_matches_reference(torch.ops.convops.conv_forward.default, args, scale=1.0)


def sweep(kind, count):
    with planned_as_large():
        for seed in range(count):
            kind(Draw(seed))


def sweep_width(width, dtype, layout, count):
    """Returns the plans of the depthwise kernel."""
    with planned_as_large(), bound_kernels() as kernels:
        for seed in range(count):
            convolution(Draw(seed, dtype, layout), width, channels=(16, 19, 48), ranks=(1, 2, 2))
    return [kernel.plan for kernel in kernels if kernel.source.startswith("depthwise")]


@contextlib.contextmanager
def specialised_from(elements):
    with (
        mock.patch.multiple(prefill, FEWEST_SPECIALISED=elements, NARROWEST_WINDOW=0),
        planned_as_large(),
    ):
        yield


def _is_specialised(kernel):
    return kernel.source.startswith("causal/window") or kernel.macros.get("POLYPHASE") == 1


def _same_bits(call):
    """Of the general variant and a specialised one."""
    with specialised_from(2**62), bound_kernels() as general:
        expected = tree_leaves(call(checked=False))
    with specialised_from(0), bound_kernels() as specialised:
        actual = tree_leaves(call(checked=True))
    assert {*map(_is_specialised, general)} == {False} and {*map(_is_specialised, specialised)} == {True}
    assert all(map(torch.equal, actual, expected))


def _specialised_causal(draw, weight, gates, masked, **options):
    (channels, taps), length = weight.shape, draw.choice([8, 70, draw.randint(8, 700)])
    packed = not masked and (draw.random() < 0.6 or "residual" in gates)
    batch = 1 if packed else draw.randint(1, 3)
    x = draw.input(batch, channels, length)
    kwargs = {name: draw.input(*x.shape) for name in gates} | options
    span = options["dilation"] * (taps - 1)
    sequences, bias = draw.randint(1, 9) if packed else batch, draw.maybe(draw.operand(channels))
    if packed:
        cuts = (
            draw.choice([draw.randint(0, length), min(draw.randint(70, 74), length)])
            for _ in range(sequences)
        )
        kwargs["cu_seqlens"] = draw.indices([0, *sorted(cuts)])
    if masked:
        ids = torch.randint(-1, 3, (batch, length)).repeat_interleave(draw.randint(1, 20), 1)
        kwargs["seq_idx"] = ids[:, :length]
    states = {
        "initial_state": draw.maybe(draw.operand(sequences, channels, span)),
        "return_final_state": not masked and draw.random() < 0.5,
    }

    def whole(checked):
        if checked:
            draw.check(convops.causal_conv1d, x, weight, bias, **kwargs, **states)
        return convops.causal_conv1d(x, weight, bias, **kwargs, **states)

    _same_bits(whole)
    if packed and length > 8 * sequences:
        pool = draw.operand(sequences, channels, span + 2)
        kwargs["state_indices"] = draw.indices(
            [draw.choice([row, row, -1]) for row in range(sequences)][::-1]
        )
        kwargs["rewind"] = draw.indices([draw.randint(0, 2) for _ in range(sequences)])

        def served(checked):
            if checked:
                draw.check(convops.causal_conv1d_update, x, pool.clone(), weight, bias, **kwargs)
            return convops.causal_conv1d_update(x, state := pool.clone(), weight, bias, **kwargs), state

        _same_bits(served)


def specialised_1d(taps, dtype, layout, gates=(), activation=None, masked=False, dilation=1, count=12):
    """Calls that all take the same two variants: a window in registers, or for a long filter polyphase."""
    span, options = dilation * (taps - 1), {"activation": activation, "dilation": dilation}
    for seed in range(count):
        draw = Draw(seed, dtype, layout)
        weight = draw.operand(draw.choice([3, 32, 51, 64]), taps, scale=taps**-0.5)
        _specialised_causal(draw, weight, gates, masked, **options)
        if not gates and not masked:
            x = draw.input(2, len(weight), draw.randint(2 * span + 10, 700))
            op = convops.conv1d if activation else draw.choice([convops.conv1d, convops.conv_transpose1d])
            padding = [(draw.randint(0, span), draw.randint(-2, span + 3))]
            with specialised_from(0), bound_kernels() as kernels:
                draw.check(op, x, weight[:, None], padding=padding, groups=len(weight), **options)
            assert _is_specialised(kernels[0])


def _check_fused(draw, has_drafts, *args, **kwargs):
    with convops.use_kernel("native"), bound_kernels() as kernels:
        draw.check(convops.causal_conv1d_update, *args, **kwargs)
    assert {(k.source, k.macros.get("DRAFTS")) for k in kernels} == {("causal/update_fused.cpp", has_drafts)}


def drafts(columns, taps, layout, dtypes):
    """Gated steps of several tokens, which go over each block once."""
    draw = Draw(0, dtypes[0], "channels_last")
    state = LAYOUTS[layout](torch.randn(5, 272, columns).to(dtypes[1]))
    for batch, tokens, options in [
        (3, 4, {"rewind": [0, columns - taps + 1, 1], "has_initial_state": [True, True, False]}),
        (3, 1, {"rewind": [1, 0, 1], "state_indices": [4, 4, 4], "write_indices": [0, -1, 2]}),
        (3, 3, {"parents": [[-1, 0, 0], [-1, -1, 1], [-1, 0, 1]]}),
        (1, 15, {"cu_seqlens": [0, 1, 1, 12], "state_indices": [1, 0, 2]}),
    ]:
        kwargs = {name: torch.tensor(v) for name, v in ({"state_indices": [3, -1, 0]} | options).items()}
        x, *gates = draw.input(batch, 4 * 272, tokens).chunk(4, 1)
        kwargs |= dict(zip(GATES, gates, strict=True))
        _check_fused(draw, True, x, state, draw.operand(272, taps), **kwargs, activation="gelu")


def decode(columns, taps, layout, dtypes):
    """Steps that stay in registers."""
    draw = Draw(0, dtypes[0], "contiguous")
    state = LAYOUTS[layout](torch.randn(5, 272, columns).to(dtypes[1]))
    for rows in (None, draw.indices([3, -1, 0, 1, 4])):
        args = (draw.input(5, 272), state, draw.operand(272, taps), draw.operand(272))
        _check_fused(draw, False, *args, activation="silu", state_indices=rows)


def steps():
    with convops.use_kernel("steps"):
        for op in (convops.conv1d, convops.conv_transpose1d):
            assert_matches_reference(op, (torch.randn(2, 19, 7), torch.randn(19, 19, 3)), gradients=False)


def short_rows():
    """Their state's gradient takes several chunks, and what is prefetched after each is read."""
    x, options = LAYOUTS["channels_last"](torch.randn(2, 128, 3)), {"initial_state": torch.randn(2, 128, 6)}
    with planned_as_large():
        assert_matches_reference(convops.causal_conv1d, (x, torch.randn(128, 7)), options)


def sweep_each_source():
    steps()
    short_rows()
    for kind in (convolution, causal, update):
        sweep(kind, 50)
    sweep(product, 10)
    sweep(grouped, 15)
    sweep(in_planar_layout, 15)
    sweep(commuted, 8)
    sweep_width((3, 1), torch.float32, "channels_last", 15)
    sweep_width((21, 1), torch.bfloat16, "channels_last", 6)
    specialised_1d(3, torch.bfloat16, "contiguous", GATES, "silu", count=4)
    specialised_1d(13, torch.float16, "contiguous", count=4)
    decode(3, 4, "contiguous", (torch.float16, torch.float32))
