"""The causal family against the reference, and its properties, on every target."""

import itertools

import pytest
import torch

from convops import causal_conv1d, causal_conv1d_update
from convops.core.activations import ACTIVATIONS
from convops.core.problem import GATES
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def operands(target, layout, batch=2, channels=5, length=19, width=4, dtype=torch.float32):
    x = LAYOUTS[layout](target.randn(batch, channels, length, dtype=dtype))
    return x, target.randn(channels, width, dtype=dtype), target.randn(channels, dtype=dtype)


def indices(target, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=target.device)


@both_layouts
@pytest.mark.parametrize(
    ("length", "width", "dilation"), [(19, 4, 1), (2, 4, 1), (16, 1, 1), (21, 7, 1), (9, 3, 3), (0, 3, 1)]
)
def test_states_carry_values_and_gradients(target, layout, length, width, dilation):
    x, w, b = operands(target, layout, length=length, width=width)
    state = target.randn(2, 5, dilation * (width - 1) + 2)
    target.check(
        causal_conv1d,
        x,
        w,
        b,
        dilation=dilation,
        activation="silu",
        initial_state=state,
        return_final_state=True,
    )
    target.check(causal_conv1d, x, w[:, None], dilation=dilation, return_final_state=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.slow_on_triton
def test_every_activation_applies(target, activation):
    target.check(causal_conv1d, *operands(target, "channels_last"), activation=activation)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow_on_triton
def test_any_strides(target, layout):
    arrange = LAYOUTS[layout]
    tensors, state = operands(target, "contiguous"), target.randn(2, 5, 3)
    kwargs = {"initial_state": arrange(state), "return_final_state": True, "activation": "silu"}
    assert_matches_reference(causal_conv1d, [arrange(t) for t in tensors], kwargs)
    assert_matches_reference(causal_conv1d, operands(target, "channels_last"), kwargs, arrange_grad=arrange)


@both_layouts
@pytest.mark.parametrize(
    "dtypes", ["bfloat16 float32 float32", "float16 float16 bfloat16", "float32 bfloat16 float16"]
)
@pytest.mark.slow_on_triton
def test_dtypes_mix(target, layout, dtypes):
    of_input, of_weight, of_state = (getattr(torch, name) for name in dtypes.split())
    x, w, b = operands(target, layout, channels=8, length=16)
    x, w, state = x.to(of_input), w.to(of_weight), target.randn(2, 8, 3, dtype=of_state)
    target.check(causal_conv1d, x, w, b, activation="silu", initial_state=state, return_final_state=True)
    target.check(causal_conv1d_update, x, state, w, b, activation="silu")


@both_layouts
@pytest.mark.parametrize(
    ("offsets", "dilation", "dtype"),
    [
        ([0, 7, 8, 8, 10, 37], 1, torch.int32),
        ([0, 0, 1, 2, 3, 37, 37], 2, torch.int64),
        ([0, 37], 1, torch.int32),
    ],
)
def test_a_packed_batch_equals_its_sequences_run_alone(target, layout, offsets, dilation, dtype):
    tensors = operands(target, layout, batch=1, length=37)
    kwargs = {"dilation": dilation, "activation": "silu", "cu_seqlens": indices(target, offsets, dtype)}
    state = target.randn(len(offsets) - 1, 5, 3 * dilation)
    target.check(causal_conv1d, *tensors, **kwargs)
    target.check(causal_conv1d, *tensors, initial_state=state, return_final_state=True, **kwargs)


@both_layouts
@pytest.mark.parametrize("with_state", [False, True])
def test_seq_idx_compares_ids_and_skips_negative_ones(target, layout, with_state):
    ids = indices(target, [[0, 0, 1, 0, 1, 1, -1, -1, 2, 2, 2], [-1, 3, 3, 3, 3, 3, 0, 0, 0, -1, -1]])
    state = target.randn(2, 5, 3) if with_state else None
    target.check(
        causal_conv1d,
        *operands(target, layout, length=11),
        activation="silu",
        seq_idx=ids,
        initial_state=state,
    )


@both_layouts
@pytest.mark.parametrize("cuts", [(1, 2, 3, 11), (8, 8, 17), (18,)], ids=str)
@pytest.mark.slow_on_triton
def test_any_split_into_chunks_equals_one_call(target, layout, cuts):
    tensors = [t.requires_grad_() for t in (*operands(target, layout), target.randn(2, 5, 6))]
    x, w, b, initial = tensors

    def run(edges):
        state, outputs = initial, []
        for start, end in itertools.pairwise((0, *edges, 19)):
            kwargs = {"dilation": 2, "activation": "silu", "initial_state": state, "return_final_state": True}
            output, state = causal_conv1d(x[..., start:end], w, b, **kwargs)
            outputs.append(output)
        output = torch.cat(outputs, 2)
        return output, state, *torch.autograd.grad(output.square().sum() + state.square().sum(), tensors)

    for chunked, whole in zip(run(cuts), run(()), strict=True):
        assert_near(chunked, whole)


@both_layouts
def test_prefill_then_decode_equals_one_call(target, layout):
    x, w, b = operands(target, layout)
    output, state = causal_conv1d(x[..., :12], w, b, activation="silu", return_final_state=True)
    steps = [causal_conv1d_update(x[..., t], state, w, b, activation="silu")[..., None] for t in (12, 13)]
    steps.append(causal_conv1d_update(x[..., 14:], state, w, b, activation="silu"))
    assert_near(torch.cat([output, *steps], 2), causal_conv1d(x, w, b, activation="silu"))
    assert torch.equal(state, x[..., -3:])


@both_layouts
@pytest.mark.parametrize("ring", [False, True], ids=["rolled", "ring"])
@pytest.mark.parametrize("rows", [None, [4, -1, 0], [-1, -1, -1]], ids=str)
@pytest.mark.parametrize(
    ("tokens", "columns", "width", "dilation"),
    [(1, 3, 4, 1), (1, 4, 4, 1), (3, 9, 3, 2), (8, 5, 6, 1), (2, 0, 1, 1)],
)
def test_update(target, layout, ring, rows, tokens, columns, width, dilation):
    x, w, b = operands(target, layout, batch=3, length=tokens, width=width)
    state = LAYOUTS[layout](target.randn(3 if rows is None else 5, 5, columns))
    kwargs = {
        "state_indices": None if rows is None else indices(target, rows),
        "cache_seqlens": indices(target, [0, 7 if rows is None else -1, 2**40 + 1], torch.int64)
        if ring
        else None,
    }
    target.check(causal_conv1d_update, x, state, w, b, dilation=dilation, activation="silu", **kwargs)


@both_layouts
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_nan_reaches_neither_another_sequence_nor_an_earlier_token(target, layout, packing, poison):
    x, w, b = operands(target, layout, batch=1, length=24)
    x[0, 2, 10] = poison
    values = [0, 8, 12, 24] if packing == "cu_seqlens" else [[0] * 8 + [1] * 4 + [2] * 12]
    output = causal_conv1d(x.requires_grad_(), w, b, **{packing: indices(target, values)})
    assert (~output.isfinite()).nonzero().tolist() == [[0, 2, 10], [0, 2, 11]]
    grad = torch.ones_like(output)
    grad[0, 1, 13] = poison
    assert (~torch.autograd.grad(output, x, grad)[0].isfinite()).nonzero().tolist() == [
        [0, 1, 12],
        [0, 1, 13],
    ]


@both_layouts
def test_a_nan_in_padding_reaches_no_gradient(target, layout):
    x, w, b = operands(target, layout, batch=1, length=8)
    x[..., 5:] = torch.nan
    tensors = [t.requires_grad_() for t in (x, w, b)]
    output = causal_conv1d(*tensors, activation="silu", seq_idx=indices(target, [[0] * 5 + [-1] * 3]))
    assert all(t.isfinite().all() for t in (output, *torch.autograd.grad(output.sum(), tensors)))


@both_layouts
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
@pytest.mark.slow_on_triton
def test_a_dead_token_gives_zero_and_reaches_nothing_through_a_gate(target, layout, packing):
    x, w, b = operands(target, layout, batch=1, length=8)
    grad, *gates = (torch.randn_like(x) for _ in range(4))
    for tensor in (x, grad, *gates):
        tensor[..., 5:] = torch.nan
    tensors = [t.requires_grad_() for t in (x, *gates, w, b)]
    kwargs = dict(zip(GATES, gates, strict=True))
    kwargs[packing] = indices(target, [0, 2, 5] if packing == "cu_seqlens" else [[0, 0, 1, 1, 1, -1, -1, -1]])
    output = causal_conv1d(x, w, b, activation="silu", **kwargs)
    results = (output, *torch.autograd.grad(output, tensors, grad))
    assert all(t.isfinite().all() for t in results)
    assert all(t[..., :5].all() and not t[..., 5:].any() for t in results[:5])


@pytest.mark.parametrize("names", [("post_gate",), GATES], ids="-".join)
@pytest.mark.slow_on_triton
def test_gates_have_strides_and_dtypes_of_their_own(target, names):
    x, w, b = operands(target, "channels_last")
    forms = {"pre_gate": ("sliced", torch.float16), "post_gate": ("expanded", torch.float32)}
    gates = {}
    for name in names:
        layout, dtype = forms.get(name, ("contiguous", torch.bfloat16))
        gates[name] = LAYOUTS[layout](target.randn(*x.shape, dtype=dtype))
    state = target.randn(2, 5, 3)
    target.check(causal_conv1d, x, w, b, initial_state=state, return_final_state=True, **gates)
    target.check(causal_conv1d_update, x[..., 0], state, w, b, **{n: t[..., 0] for n, t in gates.items()})


@pytest.mark.slow_on_triton
def test_a_state_holds_the_gated_input_in_the_inputs_precision(target):
    x, w, _ = operands(target, "channels_last", dtype=torch.bfloat16)
    gate, state = torch.randn_like(x), target.randn(2, 5, 3)
    output, final = causal_conv1d(x, w, pre_gate=gate, return_final_state=True)
    causal_conv1d_update(x, state, w, pre_gate=gate)
    assert torch.equal(output, causal_conv1d(gate * x, w))
    assert torch.equal(final, (gate * x)[..., -3:]) and torch.equal(state, final.float())


def test_the_gated_backward_keeps_only_the_operands():
    x, w, b, *gates = (
        torch.randn(shape, requires_grad=True) for shape in [(2, 5, 9), (5, 3), 5, *[(2, 5, 9)] * 3]
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        causal_conv1d(x, w, b, activation="silu", **dict(zip(GATES, gates, strict=True)))
    assert list(map(id, saved)) == list(map(id, (x, w, b, *gates[:2])))


@both_layouts
@pytest.mark.parametrize("offsets", [[0, 30, 5, 19], [3, 9, 12, 15], [-5, 4, 2**31 - 1, 99]], ids=str)
def test_wrong_offsets_raise_on_the_cpu_and_stay_in_bounds_elsewhere(target, layout, offsets):
    x, w, b = (t.requires_grad_() for t in operands(target, layout, batch=1))
    state = target.randn(3, 5, 3).requires_grad_()
    kwargs = {"cu_seqlens": indices(target, offsets), "initial_state": state, "return_final_state": True}
    if target.backend == "cpu":
        with pytest.raises(RuntimeError, match="cu_seqlens"):
            causal_conv1d(x, w, b, **kwargs)
        return
    output, final = causal_conv1d(x, w, b, **kwargs)  # the emulators fail on a stray access
    (output.sum() + final.sum()).backward()
    assert (x.grad.shape, state.grad.shape) == (x.shape, state.shape)


def test_an_index_past_the_pool_touches_nothing(target):
    x, w, b = operands(target, "contiguous", length=1)
    state = target.randn(3, 5, 3)
    before, rows = state.clone(), indices(target, [3, 2**31 - 1])
    if target.backend == "cpu":
        with pytest.raises(RuntimeError, match="state has 3 rows"):
            causal_conv1d_update(x, state, w, b, state_indices=rows)
    else:
        assert not causal_conv1d_update(x, state, w, b, state_indices=rows).any()
    assert torch.equal(state, before)
