import inspect
import sys
import types

import pytest
import torch

import convops
from convops.compat import causal_conv1d as drop_in
from convops.compat.causal_conv1d import causal_conv1d_interface as interface
from convops.compat.causal_conv1d import cpp_functions
from convops.testing import reference
from convops.testing.compare import assert_near


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_all_near(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (
            drop_in.causal_conv1d_fn,
            "x weight bias seq_idx initial_states return_final_states final_states_out activation",
        ),
        (
            drop_in.causal_conv1d_update,
            "x conv_state weight bias activation cache_seqlens conv_state_indices",
        ),
        (drop_in.causal_conv1d_varlen_states, "x cu_seqlens state_len"),
        (
            interface.causal_conv1d_ref,
            "x weight bias initial_states return_final_states final_states_out activation seq_idx",
        ),
        (interface.causal_conv1d_update_ref, "x conv_state weight bias activation cache_seqlens"),
        (
            cpp_functions.causal_conv1d_fwd_function,
            "x weight bias seq_idx initial_states final_states_out silu_activation",
        ),
        (
            cpp_functions.causal_conv1d_bwd_function,
            "x weight bias dout seq_idx initial_states dfinal_states dx return_dinitial_states "
            "silu_activation",
        ),
        (
            cpp_functions.causal_conv1d_update_function,
            "x conv_state weight bias silu_activation cache_seqlens conv_state_indices",
        ),
    ],
)
def test_arguments_have_the_names_and_order_of_the_release(function, names):
    assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("length", [2, 9])
@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_states_are_returned_with_their_gradients(length, buffered, compiled):
    function = drop_in.causal_conv1d_fn
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    tensors = x, weight, bias, initial = leaves((2, 5, length), (5, 4), (5,), (2, 5, 3))
    buffer = torch.empty(2, 3, 5).mT if buffered else None
    expected = interface.causal_conv1d_ref(x, weight, bias, initial, True, activation="swish")
    grads = [torch.randn_like(t) for t in expected]
    expected_grads = torch.autograd.grad(expected, tensors, grads)
    for _ in range(2):  # the buffer serves a second step
        out, final = function(x, weight, bias, None, initial, True, buffer, "swish")
        assert_all_near((out, final), expected)
        assert_all_near(torch.autograd.grad((out, final), tensors, grads), expected_grads)
        assert final.stride(1) == 1
        assert buffer is None or torch.equal(buffer, final)


def test_seq_idx_combines_with_initial_states():
    x, weight, initial = leaves((1, 3, 6), (3, 3), (1, 3, 2))
    out = drop_in.causal_conv1d_fn(x, weight, None, torch.tensor([[4, 4, 4, 5, 5, -1]]).int(), initial)
    first = reference(convops.causal_conv1d, x[..., :3], weight, initial_state=initial)
    second = reference(convops.causal_conv1d, x[..., 3:5], weight)
    assert_near(out, torch.cat([first, second, torch.zeros(1, 3, 1)], 2))


def test_autocast_changes_nothing():
    x, weight, state = torch.randn(2, 5, 9), torch.randn(5, 4), torch.randn(2, 5, 3)

    def run():
        step = drop_in.causal_conv1d_update(x, state.clone(), weight)
        return step, drop_in.causal_conv1d_fn(x, weight), drop_in.causal_conv1d_fn(x.half(), weight)

    with torch.autocast("cpu", torch.bfloat16):
        inside = run()
    torch.testing.assert_close(inside, run(), rtol=0, atol=0)


@pytest.mark.parametrize("ring", [None, torch.tensor([7, 2], dtype=torch.int32)])
def test_update_writes_the_named_rows(ring):
    x, pool, weight, bias = (t.detach() for t in leaves((2, 5, 2), (4, 5, 6), (5, 4), (5,)))
    rows = torch.tensor([3, 1], dtype=torch.int32)
    twin, after, picked = pool.clone(), pool.clone(), pool[rows]
    expected = interface.causal_conv1d_update_ref(x, picked, weight, bias, "silu", ring)
    after[rows] = picked
    assert_near(drop_in.causal_conv1d_update(x, pool, weight, bias, "silu", ring, rows), expected)
    assert_near(
        cpp_functions.causal_conv1d_update_function(x, twin, weight, bias, True, ring, rows), expected
    )
    assert torch.equal(pool, after) and torch.equal(twin, after)


def test_the_kernels_serve_a_fused_mamba_block():
    """Its input is half of a channel-major projection, and dx is half of that projection's gradient."""
    x = torch.randn(10, 2, 7).transpose(0, 1)[:, :5].requires_grad_()
    (weight, bias), dout = leaves((5, 4), (5,)), torch.randn(2, 5, 7)
    expected = reference(convops.causal_conv1d, x, weight, bias, activation="silu")
    out = cpp_functions.causal_conv1d_fwd_function(x, weight, bias, None, None, None, True)
    assert_near(out, expected)
    assert not out.requires_grad
    dx, beside = torch.zeros(10, 2, 7).transpose(0, 1).chunk(2, 1)
    grads = cpp_functions.causal_conv1d_bwd_function(x, weight, bias, dout, None, None, None, dx, False, True)
    assert grads[0] is dx and grads[3] is None and not beside.any()
    assert_all_near(grads[:3], torch.autograd.grad(expected, (x, weight, bias), dout))


def test_the_kernels_take_and_give_states():
    x, weight = leaves((2, 5, 2), (5, 4))
    zeros, final = torch.zeros(2, 5, 3, requires_grad=True), torch.empty(2, 5, 3)
    expected = reference(convops.causal_conv1d, x, weight, initial_state=zeros, return_final_state=True)
    out = cpp_functions.causal_conv1d_fwd_function(x, weight, None, None, None, final, False)
    assert_all_near((out, final), expected)
    dout, dfinal = torch.randn_like(out), torch.randn_like(final)
    dx, dweight, dbias, dinitial = cpp_functions.causal_conv1d_bwd_function(
        x, weight, None, dout, None, None, dfinal, None, True, False
    )
    assert dbias is None and dinitial.stride(1) == 1
    assert_all_near(
        (dx, dweight, dinitial), torch.autograd.grad(expected, (x, weight, zeros), (dout, dfinal))
    )


@pytest.mark.parametrize("offsets", [[0, 1, 1, 7, 10], [0, 0]])
def test_varlen_states_are_each_sequences_last_tokens(offsets):
    x, offsets = torch.randn(offsets[-1], 5), torch.tensor(offsets, dtype=torch.int32)
    states = drop_in.causal_conv1d_varlen_states(x, offsets, state_len=3)
    options = {"cu_seqlens": offsets, "return_final_state": True}
    _, expected = reference(convops.causal_conv1d, x.T[None], torch.ones(5, 4), **options)
    assert torch.equal(states, expected.float()) and states.stride(1) == 1


def test_bad_arguments_are_named():
    x, weight = torch.randn(2, 5, 7), torch.randn(5, 4)
    with pytest.raises(NotImplementedError, match="activation is 'relu'"):
        drop_in.causal_conv1d_fn(x, weight, activation="relu")
    with pytest.raises(RuntimeError, match=r"final_states_out has shape \(2, 2, 5, 3\)"):
        drop_in.causal_conv1d_fn(
            x, weight, return_final_states=True, final_states_out=torch.empty(2, 2, 5, 3)
        )
    with pytest.raises(RuntimeError, match=r"must be \(tokens, channels\)"):
        drop_in.causal_conv1d_varlen_states(x, torch.tensor([0, 2]), 3)


@pytest.fixture
def imports_restored():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "causal_conv1d"]:
        del sys.modules[name]


def test_install_serves_the_imports_of_mamba_ssm(imports_restored):
    assert "causal_conv1d" not in sys.modules
    drop_in.install()
    drop_in.install()
    import causal_conv1d
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_fn
    from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
    from causal_conv1d.cpp_functions import causal_conv1d_bwd_function

    assert causal_conv1d.__version__ == "1.7.0"
    assert causal_conv1d.causal_conv1d_fn is causal_conv1d_fn is drop_in.causal_conv1d_fn
    assert causal_conv1d_varlen_states is drop_in.causal_conv1d_varlen_states
    assert causal_conv1d_bwd_function is cpp_functions.causal_conv1d_bwd_function


def test_install_warns_if_it_comes_too_late(imports_restored):
    sys.modules["causal_conv1d"] = types.ModuleType("causal_conv1d")
    with pytest.warns(UserWarning, match="imported before install"):
        drop_in.install()
    assert sys.modules["causal_conv1d"] is drop_in


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
def test_results_keep_the_inputs_order_of_dimensions(target, order):
    """Mamba's x is half of a (2C, B, L) projection."""
    x = torch.empty_permuted((2, 6, 5), order, device=target.device).normal_().chunk(2, 1)[0]
    w, state, kernels = target.randn(3, 4), target.randn(2, 3, 3), convops.compat.causal_conv1d.cpp_functions
    output = kernels.causal_conv1d_fwd_function(x, w, None, None, None, None, True)
    assert_near(output, convops.testing.reference(convops.causal_conv1d, x, w, activation="silu"))
    others = (
        kernels.causal_conv1d_fwd_function(x, w, None, None, None, state, True),
        kernels.causal_conv1d_bwd_function(x, w, None, output, None, None, None, None, False, True)[0],
        kernels.causal_conv1d_update_function(x, state, w, None, True, None, None),
    )
    assert {result.stride() for result in (output, *others)} == {torch.empty_like(x).stride()}
