"""Reverse mode, forward mode, higher orders and every torch.func transform."""

import warnings

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._pytree import tree_map, tree_map_only

import convops
from convops.core.activations import ACTIVATIONS
from convops.testing import reference, sample_inputs
from convops.testing.compare import assert_near, tensors_in
from tests.overloads import DIFFERENTIABLE

ops = torch.ops.convops


def as_function(op, args, kwargs):
    """The call as a function of its floating tensors, and those tensors."""

    def floating(tensor):
        return tensor.is_floating_point() or tensor.is_complex()

    def function(*tensors):
        supply = iter(tensors)
        new_args, new_kwargs = tree_map_only(
            torch.Tensor, lambda t: next(supply) if floating(t) else t, (args, kwargs)
        )
        results = tensors_in(op(*new_args, **new_kwargs))
        return tuple(result for result in results if result.shape != (0,))

    return function, [t for t in tensors_in((args, kwargs)) if floating(t)]


def assert_trees_near(actual, expected):
    tree_map(lambda a, e: assert_near(a, e, 1e-11), actual, expected)


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if "3d" not in str(op)], ids=str)
def test_derivatives_agree_with_finite_differences(op):
    for sample in sample_inputs(op, dtype=torch.float64, requires_grad=True):
        function, tensors = as_function(op, *sample)
        if tensors[0].numel():
            options = {"fast_mode": True, "check_batched_grad": True}
            assert gradcheck(
                function, tensors, check_forward_ad=True, check_batched_forward_grad=True, **options
            )
            assert gradgradcheck(function, tensors, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize(
    "op", [ops.conv2d.default, ops.conv_transpose1d.padding, ops.conv_weight_grad.default], ids=str
)
@pytest.mark.slow
def test_complex_derivatives(op):
    for sample in sample_inputs(op, dtype=torch.complex128, requires_grad=True)[:3]:
        function, tensors = as_function(op, *sample)
        assert gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
        assert gradgradcheck(function, tensors, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_vmap_equals_a_loop_and_does_not_run_one(op):
    for sample in sample_inputs(op, dtype=torch.float64):
        function, tensors = as_function(op, *sample)
        count = len(tensors)
        for mapped in [*({i} for i in range(count)), set(range(count))]:
            stacks = [torch.stack([t, -t, 2 * t], 1) if i in mapped else t for i, t in enumerate(tensors)]
            dims = tuple(1 if i in mapped else None for i in range(count))
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # the per-sample fallback warns
                batched = func.vmap(function, dims)(*stacks)
            looped = [
                function(*(t.select(1, n) if i in mapped else t for i, t in enumerate(stacks)))
                for n in range(3)
            ]
            assert_trees_near(batched, tuple(map(torch.stack, zip(*looped, strict=True))))


def weighted(transform):
    return lambda f: transform(f, argnums=(0, 1, 2))


def per_sample_gradients(f):
    return lambda x, w, b: func.vmap(func.grad(f, (1, 2)), (0, None, None))(torch.stack([x, 2 * x]), w, b)


TRANSFORMS = {
    "grad": weighted(func.grad),
    "jacfwd": weighted(func.jacfwd),
    "hessian": weighted(func.hessian),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f, 1), (0, 1)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f, 1), (0, 1)),
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(f, 0), (0, 2)),
    "third order": lambda f: func.jacrev(func.jacfwd(func.grad(f, 2), 1), 1),
    "per-sample gradients": per_sample_gradients,
    "functionalize": lambda f: func.functionalize(f),
    "linearize": lambda f: lambda *primals: func.linearize(f, *primals)[1](*primals),
}
CALLS = {
    "depthwise": (convops.conv1d, (2, 1, 2), {"groups": 2, "padding": "causal", "activation": "silu"}),
    "dense": (convops.conv1d, (2, 2, 2), {"stride": 2, "padding": 1, "activation": "relu"}),
    "transposed": (convops.conv_transpose1d, (2, 2, 2), {"stride": 2, "activation": "tanh"}),
    "causal": (convops.causal_conv1d, (2, 3), {"activation": "gelu", "cu_seqlens": torch.tensor([0, 1, 4])}),
}


def loss_and_reference(op, kwargs):
    return (
        lambda *tensors: op(*tensors, **kwargs).sin().sum(),
        lambda *tensors: reference(op, *tensors, **kwargs).sin().sum(),
    )


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_func_transforms(transform, call):
    op, weight, kwargs = CALLS[call]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in ((1, 2, 4), weight, (2,))]
    ours, theirs = loss_and_reference(op, kwargs)
    if transform in ("functionalize", "linearize"):  # they trace, which the reference's loops do not bear
        expected = (
            theirs(*tensors)
            if transform == "functionalize"
            else func.jvp(theirs, (*tensors,), (*tensors,))[1]
        )
    else:
        expected = TRANSFORMS[transform](theirs)(*tensors)
    assert_trees_near(TRANSFORMS[transform](ours)(*tensors), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("op", [convops.conv1d, convops.causal_conv1d])
def test_second_derivatives_of_every_activation(op, activation):
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in ((1, 2, 4), (2, 1, 2), (2,))]
    kwargs = {"activation": activation} | ({"groups": 2} if op is convops.conv1d else {})
    ours, theirs = loss_and_reference(op, kwargs)
    for transform in ("hessian", "jacrev of jacrev"):
        assert_trees_near(TRANSFORMS[transform](ours)(*tensors), TRANSFORMS[transform](theirs)(*tensors))


def test_double_backward_on_each_target(target):
    tensors = [target.randn(*shape).requires_grad_() for shape in ((2, 3, 9), (3, 1, 3), (3,))]

    def penalty_gradients(loss):
        first = torch.autograd.grad(loss(*tensors), tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), tensors)

    losses = loss_and_reference(convops.conv1d, {"groups": 3, "padding": "same", "activation": "silu"})
    for actual, expected in zip(*map(penalty_gradients, losses), strict=True):
        assert_near(actual, expected)


def saved_by(*tensors, **kwargs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        output = convops.conv1d(*tensors, **kwargs)
    names = {
        t.data_ptr(): name for t, name in zip((*tensors, output), ("input", "weight", "output"), strict=True)
    }
    return {names.get(pointer, "pre-activation") for pointer in saved}


@pytest.mark.parametrize("groups", [1, 4])
def test_backward_saves_only_what_it_needs(groups):
    x, w = torch.randn(2, 4, 8), torch.randn(4, 4 // groups, 3)
    tracked_x, tracked_w = x.clone().requires_grad_(), w.clone().requires_grad_()
    assert saved_by(tracked_x, w, groups=groups) == {"weight"}
    assert saved_by(x, tracked_w, groups=groups) == {"input"}
    assert saved_by(tracked_x, w, groups=groups, activation="relu") == {"weight", "output"}
    smooth = {"input", "weight"} | ({"pre-activation"} if groups == 1 else set())
    assert saved_by(tracked_x, tracked_w, groups=groups, activation="silu") == smooth


@pytest.mark.parametrize("kwargs", [{}, {"padding_mode": "reflect"}, {"activation": "gelu"}], ids=str)
def test_the_output_may_be_changed_in_place(kwargs):
    x, w = torch.randn(4, 8, requires_grad=True), torch.randn(4, 4, 3)
    (actual,) = torch.autograd.grad(convops.conv1d(x, w, padding=1, **kwargs).mul_(2).sum(), x)
    assert_near(actual, torch.autograd.grad(2 * reference("conv1d", x, w, padding=1, **kwargs).sum(), x)[0])


def test_backward_through_an_update_raises():
    x, state, w = torch.randn(2, 3), torch.randn(2, 3, 3), torch.randn(3, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no derivative"):
        convops.causal_conv1d_update(x, state, w).sum().backward()


def test_a_backward_that_saved_a_state_notices_an_update():
    x, state, w = torch.randn(2, 3, 5), torch.randn(2, 3, 3), torch.randn(3, 4, requires_grad=True)
    y = convops.causal_conv1d(x, w, initial_state=state)
    convops.causal_conv1d_update(x, state, w.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_backward_through_an_overwritten_state_raises():
    x, w = torch.randn(1, 3, 5, requires_grad=True), torch.randn(3, 4)
    _, state = convops.causal_conv1d(x, w, return_final_state=True)
    convops.causal_conv1d_update(torch.randn(1, 3), state, w)
    with pytest.raises(RuntimeError, match="has no derivative"):
        convops.causal_conv1d(x, w, initial_state=state).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.slow_on_triton
def test_gradients_stay_precise_where_an_activation_saturates(target, groups, activation, dtype):
    x, w = target.randn(2, 8, 40, dtype=dtype), target.randn(8, 8 // groups, 3, dtype=dtype) / 16
    target.check(convops.conv1d, x, w, torch.full_like(w[:, 0, 0], 3.0), groups=groups, activation=activation)


def test_the_gradient_of_a_much_replicated_edge_is_summed_in_fp32():
    x, w = torch.ones(1, 1, 8, 8).bfloat16().requires_grad_(), torch.ones(1, 1, 1, 1).bfloat16()
    convops.conv2d(x, w, padding=24, padding_mode="replicate").sum().backward()
    assert x.grad[0, 0, 0, 0] == torch.tensor(25.0 * 25).bfloat16()


@pytest.mark.parametrize("call", ["depthwise", "causal"])
def test_transforms_need_no_grad_mode(call):
    op, weight, kwargs = CALLS[call]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in ((1, 2, 4), weight, (2,))]
    ours, theirs = loss_and_reference(op, kwargs | {"activation": "silu"})
    expected = func.hessian(theirs)(*tensors)
    with torch.no_grad():
        assert_trees_near(func.hessian(ours)(*tensors), expected)


def test_wrong_offsets_raise_under_transforms_too():
    def packed(x):
        return convops.causal_conv1d(x, torch.ones(4, 3), cu_seqlens=torch.tensor([0, 7, 3, 9]))

    x = torch.randn(1, 4, 9)
    for transformed in (lambda: func.jvp(packed, (x,), (x,)), lambda: func.vmap(packed)(x[None])):
        with pytest.raises(RuntimeError, match="cu_seqlens falls"):
            transformed()
