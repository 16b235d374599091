"""A tensor whose storage has shrunk under it is refused by every route, before anything is written."""

import pytest
import torch

import convops
from convops.core.problem import Spec
from convops.core.schemas import PRIMITIVES, SCHEMAS
from convops.core.torch_private import tree_map_only
from convops.testing import sample_inputs
from convops.testing.compare import tensors_in

NAMES = sorted({name.partition(".")[0] for name in SCHEMAS} - {"conv3d", "conv_transpose3d"})


def refused():
    return pytest.raises(RuntimeError, match="storage")


def apart(tensor):
    """The same values and strides at an offset, in a storage of its own that ends where they do."""
    flat = tensor.as_strided((Spec.of(tensor).extent,), (1,))
    return torch.cat([flat.new_zeros(3), flat]).as_strided(tensor.shape, tensor.stride(), 3)


def shrink(tensor, wholly=True):
    storage = tensor.untyped_storage()
    storage.resize_(0 if wholly else storage.nbytes() - tensor.itemsize)
    return tensor


def assert_each_tensor_is_checked(op, args, kwargs):
    count = len(tensors_in((args, kwargs)))
    for at, wholly in [(at, wholly) for at in range(count) for wholly in (True, False)]:
        call = tree_map_only(torch.Tensor, lambda t: apart(t) if t.numel() else t, (args, kwargs))
        others = tensors_in(call)
        if (freed := others.pop(at)).numel():
            op(*call[0], **call[1])  # from now on there is a shortcut
            before = [t.clone() for t in others]
            shrink(freed, wholly)
            with refused():
                op(*call[0], **call[1])
            torch.testing.assert_close(others, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_every_argument_of_every_op(name):
    op = getattr(torch.ops.convops if name in PRIMITIVES else convops, name)
    for args, kwargs in sample_inputs(op, "cpu"):
        assert_each_tensor_is_checked(op, args, kwargs)


def test_every_device(target):
    x, w, b = target.randn(2, 4, 1), target.randn(4, 3), target.randn(4)
    assert_each_tensor_is_checked(convops.causal_conv1d_update, (x, target.randn(2, 4, 2), w, b), {})


def convolve(x, w):
    return convops.conv1d(x, w, padding=1, groups=4)


def causal(x, w):
    return convops.causal_conv1d(x, w)


def under_autocast(x, w):
    with torch.autocast("cpu"):
        return convolve(x, w)


@pytest.mark.parametrize(
    "route",
    [
        under_autocast,
        lambda x, w: torch.vmap(convolve, (None, 0))(x, w.view(1, 4, 1, 3)),
        lambda x, w: torch.vmap(causal, (0, None))(x.view(2, 1, 4, 8), w),
        torch.func.grad(lambda x, w: convops.conv1d(x, w, padding=1, groups=4, padding_mode="reflect").sum()),
    ],
)
def test_transforms_and_casts(route):
    assert_each_tensor_is_checked(route, (torch.randn(2, 4, 8), torch.randn(4, 1, 3)), {})


def test_a_compiled_graph():
    compiled, x, w = torch.compile(convolve, backend="eager"), torch.randn(2, 4, 8), torch.randn(4, 1, 3)
    compiled(x, w)
    with refused():
        compiled(x, shrink(w))


@pytest.mark.parametrize("freed", ["input", "weight", "grad_output"])
@pytest.mark.parametrize(
    ("op", "dtype", "kwargs"),
    [
        (convops.causal_conv1d, torch.float32, {}),
        (convops.conv1d, torch.complex64, {"groups": 4}),
        *[(convops.conv1d, torch.float32, {"groups": 4, "activation": a}) for a in (None, "relu", "silu")],
        *[(convops.conv_transpose1d, torch.float32, {"groups": 4, "activation": a}) for a in (None, "silu")],
    ],
)
def test_what_is_freed_before_the_backward(op, dtype, kwargs, freed):
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 4, 8), (4, 1, 3), 4)]
    output = op(*leaves, **kwargs)
    grad = torch.randn_like(output)
    torch.autograd.grad(output, leaves, grad, retain_graph=True)
    shrink({"input": leaves[0], "weight": leaves[1], "grad_output": grad}[freed])
    with refused():
        torch.autograd.grad(output, leaves, grad)


def test_an_output_that_the_backward_needs():
    x = torch.randn(2, 4, 8, requires_grad=True)
    output = convops.conv1d(x, torch.randn(4, 4, 1), activation="relu")
    with pytest.raises(RuntimeError, match="backward: output needs 256 bytes of storage, but has 0"):
        shrink(output).backward(torch.ones_like(x))
