"""A repeated call leaves out the dispatcher, and nothing else."""

import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

import convops
from convops import functional
from convops.core import settings, torch_private
from convops.core.schemas import PRIMITIVES, SCHEMAS
from convops.dispatch import plans
from convops.ops import shortcut
from convops.testing import reference, sample_inputs
from convops.testing.compare import assert_matches_reference, assert_near, tensors_in
from tests.routes import recorded_ops

FUNCTIONS = sorted({name.partition(".")[0] for name in SCHEMAS} - set(PRIMITIVES))


@pytest.fixture(autouse=True)
def _no_dual_level_was_compiled(monkeypatch):
    """Another test may have, which ends all shortcuts."""
    monkeypatch.setattr(torch_private, "_dual_level_was_compiled", False)


@pytest.fixture(params=[1, 4], ids=["dense", "depthwise"])
def call(request):
    """The arguments of a conv2d that has just run, forward and backward."""
    x, w = torch.randn(2, 4, 6, 6), torch.randn(4, 4 // request.param, 3, 3)
    args = (
        x.requires_grad_(),
        w.requires_grad_(),
        torch.randn(4, requires_grad=True),
        1,
        1,
        1,
        request.param,
    )
    torch.autograd.grad(convops.conv2d(*args), args[:3], torch.ones(2, 4, 6, 6))
    return args


def test_a_repeated_call_and_its_backward_plan_nothing(call, monkeypatch):
    monkeypatch.setattr(plans, "plan_for", lambda *_: pytest.fail("the call was dispatched"))
    assert_matches_reference(convops.conv2d, call)


@pytest.mark.parametrize("name", ["conv1d", "causal_conv1d", "causal_conv1d_update"])
def test_every_device_keeps_its_plans(target, name, monkeypatch):
    args, kwargs = sample_inputs(name, target.device)[0]
    assert_matches_reference(getattr(convops, name), args, kwargs)
    monkeypatch.setattr(plans, "plan_for", lambda *_: pytest.fail("the call was dispatched"))
    assert_matches_reference(getattr(convops, name), args, kwargs)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose1d", "causal_conv1d", "causal_conv1d_update"])
def test_under_autocast_a_repeated_call_casts_as_the_op_does(name, monkeypatch):
    args, kwargs = sample_inputs(name, "cpu", requires_grad=name != "causal_conv1d_update")[0]
    leaves = [t for t in tensors_in((args, kwargs)) if t.requires_grad]

    def results(dtype):
        with torch.autocast("cpu", dtype):
            output = tensors_in(
                getattr(convops, name)(*[t if leaves else t.clone() for t in args], **kwargs)
            )[0]
        assert output.dtype == dtype
        return [output, *(leaves and torch.autograd.grad(output, leaves, torch.ones_like(output)))]

    with mock.patch.object(settings, "PLAIN", True):
        expected = {dtype: results(dtype) for dtype in (torch.bfloat16, torch.float16)}
    for dtype in expected:
        results(dtype), results(dtype)
    monkeypatch.setattr(functional, "ops", None)
    for dtype in expected:
        torch.testing.assert_close(results(dtype), expected[dtype], rtol=0, atol=0, check_stride=True)


def test_one_tensor_may_play_two_roles(monkeypatch):
    x, other, w = torch.randn(2, 4, 8), torch.randn(2, 4, 8), torch.randn(4, 4, 3)
    for repeated in (False, True):
        if repeated:
            monkeypatch.setattr(plans, "plan_for", lambda *_: pytest.fail("the call was dispatched"))
        for residual in (x, other):
            found = convops.conv1d(x, w, padding=1, residual=residual)
            assert_near(found, reference("conv1d", x, w, padding=1, residual=residual))


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")
@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize(
    "kind",
    [lambda t: torch.nested.nested_tensor(list(t)), torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr],
    ids=["nested", "coo", "csr"],
)
def test_tensors_that_are_not_dense_are_still_refused(kind, at):
    args = [torch.randn(2, 4, 8), torch.randn(4, 4, 3)]
    convops.conv1d(*args)
    args[at] = kind(args[at])
    with pytest.raises(RuntimeError):
        convops.conv1d(*args)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_repeated_call_gives_the_bits_and_strides_of_the_first(name):
    def results(args, kwargs):
        if name == "causal_conv1d_update":
            args = (args[0], args[1].detach().clone(), *args[2:])
            return [getattr(convops, name)(*args, **kwargs), args[1]]
        output = tensors_in(getattr(convops, name)(*args, **kwargs))[0]
        leaves = [t for t in tensors_in((args, kwargs)) if t.requires_grad]
        return [output, *torch.autograd.grad(output, leaves, torch.ones_like(output))]

    for args, kwargs in sample_inputs(name, "cpu", requires_grad=True):
        shortcut.forget()
        torch.testing.assert_close(
            results(args, kwargs), results(args, kwargs), rtol=0, atol=0, check_stride=True
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.mT,
        lambda t: t.double(),
        lambda t: t.view(2, 4, 4, 9),
        torch._neg_view,
    ],
    ids=["layout", "strides", "dtype", "shape", "lazy negation"],
)
def test_another_input_of_the_same_size_is_told_apart(call, change):
    assert_matches_reference(convops.conv2d, (change(call[0]), *call[1:]), floor=2e-5)


def test_what_needs_a_gradient_is_told_apart(call):
    frozen = [t.detach() for t in call[:3]]
    for _ in range(2):
        assert not convops.conv2d(*frozen, *call[3:]).requires_grad
        with torch.no_grad():
            assert not convops.conv2d(*call).requires_grad
        with torch.inference_mode(), torch.enable_grad():
            assert not convops.conv2d(*call).requires_grad
        assert convops.conv2d(*frozen[:2], *call[2:]).requires_grad


def test_index_tensors_of_one_shape_are_told_apart_and_their_values_checked():
    x, w, rows = torch.randn(2, 8), torch.randn(8, 4), torch.tensor([1, 0])
    for name in ("state_indices", "cache_seqlens") * 2:
        assert_matches_reference(convops.causal_conv1d_update, (x, torch.randn(2, 8, 4), w), {name: rows})
    convops.causal_conv1d_update(x, torch.randn(2, 8, 4), w, state_indices=rows)
    with pytest.raises(RuntimeError, match="state_indices holds 2"):
        convops.causal_conv1d_update(x, torch.randn(2, 8, 4), w, state_indices=rows + 1)


def test_an_argument_that_only_equals_a_valid_one_is_still_refused(call):
    with pytest.raises(RuntimeError, match="must be made of integers"):
        convops.conv2d(*call[:3], 1.0, *call[4:])


def test_a_slope_in_a_tensor_is_read_at_each_call(call):
    slope = torch.tensor(0.0)
    for value in (0.25, 0.5, 0.75):
        found = convops.conv2d(*call, activation="leaky_relu", negative_slope=slope.fill_(value))
        assert_near(found, reference("conv2d", *call, activation="leaky_relu", negative_slope=value))


def test_autocast_and_a_forced_kernel_still_hold(call):
    wide = (*[t.double() for t in call[:3]], *call[3:])  # no kernel of ours has float64
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            assert convops.conv2d(*call).dtype == torch.bfloat16
        convops.conv2d(*wide)
        with convops.use_kernel("native"), pytest.raises(RuntimeError, match="cannot serve"):
            convops.conv2d(*wide)


def test_forward_mode_still_holds(call):
    tangent = torch.randn_like(call[0])
    with forward_ad.dual_level():
        output = convops.conv2d(forward_ad.make_dual(call[0], tangent), *call[1:])
        assert_near(
            forward_ad.unpack_dual(output).tangent, reference("conv2d", tangent, call[1], None, *call[3:])
        )


def test_modes_subclasses_and_the_profiler_still_see_the_op(call):
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        pass

    with Mode():
        convops.conv2d(*call)
    assert torch.ops.convops.conv2d.default in seen
    with recorded_ops() as counts:
        convops.conv2d(*call)
    assert counts["conv_forward"] == 1
    assert type(convops.conv2d(call[0], call[1].as_subclass(Subclass), *call[2:])) is Subclass
    with torch.profiler.profile() as profile:
        convops.conv2d(*call)
    assert {"convops::conv2d", "convops::conv_forward"} <= {event.name for event in profile.events()}


def test_no_tensor_is_kept():
    x, w = torch.randn(3, 5, 7), torch.randn(5, 1, 2, requires_grad=True)
    convops.conv1d(x, w, groups=5).sum().backward()
    watched = weakref.ref(x), weakref.ref(w)
    del x, w
    assert [ref() for ref in watched] == [None, None]


def test_a_torch_without_guards_dispatches_every_call(call, monkeypatch):
    monkeypatch.setattr(torch_private, "TensorGuards", None)
    shortcut.forget()
    assert_matches_reference(convops.conv2d, call)
    assert not shortcut._known


def test_the_plain_switch_dispatches_every_call(call, monkeypatch):
    monkeypatch.setattr(settings, "PLAIN", True)
    shortcut.forget()
    assert_matches_reference(convops.conv2d, call)
    assert not shortcut._known
