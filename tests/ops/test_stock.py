"""Every valid call of torch.nn.functional gives the same result here, and every invalid one raises."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import convops
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.fixture(scope="module")
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.name.removeprefix("nn.functional."): info for info in op_db}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_opinfo_samples_in_every_listed_dtype(op_infos, name):
    info, op = op_infos[name], getattr(convops, name)
    for dtype in sorted(info.supported_dtypes("cpu") | info.supported_dtypes("cuda"), key=str):
        for sample in info.sample_inputs("cpu", dtype):
            args = (sample.input, *sample.args)
            assert_matches_reference(op, args, sample.kwargs, gradients=dtype != torch.complex32)
            if dtype in (torch.float64, torch.int64):  # which holds the reference to stock's meaning too
                assert_near(reference(name, *args, **sample.kwargs), info.op(*args, **sample.kwargs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_opinfo_samples_have_right_derivatives(op_infos, name, dtype):
    # The samples vary the geometry, in which complex numbers are no different, only slower to check.
    samples = list(op_infos[name].sample_inputs("cpu", dtype, requires_grad=True))
    for sample in samples[1::4] if dtype.is_complex else samples:

        def function(*tensors, kwargs=sample.kwargs):
            return getattr(convops, name)(*tensors, **kwargs)

        tensors = [t for t in (sample.input, *sample.args) if t is not None]
        assert gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
        assert gradgradcheck(function, tensors, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.slow
def test_opinfo_error_inputs_raise_except_strided_same(op_infos, name):
    errors = list(op_infos[name].error_inputs("cpu"))
    assert errors
    for error in errors:
        sample = error.sample_input
        args = (sample.input, *sample.args)
        if "not supported for strided convolutions" in error.error_regex:
            assert_matches_reference(getattr(convops, name), args, sample.kwargs)
        else:
            with pytest.raises(RuntimeError, match=name):
                getattr(convops, name)(*args, **sample.kwargs)


@pytest.mark.parametrize(
    "value",
    [
        2,
        [2],
        (2,),
        [2, 1],
        torch.Size([2, 1]),
        np.int64(2),
        (np.int32(2), np.int64(1)),
        [torch.tensor(2), torch.tensor([1])],
    ],
    ids=repr,
)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_integers_in_every_spelling(name, value):
    x, w = torch.randn(2, 4, 7, 8), torch.randn(4, 4, 3, 2)
    kwargs = {"stride": value, "padding": value, "dilation": value, "groups": np.int64(1)}
    assert_near(getattr(convops, name)(x, w, **kwargs), getattr(F, name)(x, w, **kwargs))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_wrap_as_stock_does(dtype):
    x, w, b = (torch.randint(0, 100, shape, dtype=dtype) for shape in ((2, 4, 7), (6, 2, 3), (6,)))
    assert torch.equal(convops.conv1d(x, w, b, padding=1, groups=2), F.conv1d(x, w, b, padding=1, groups=2))


@pytest.mark.parametrize("padding", [(2, 3), (0, 6), (-2, 3), (4, -1)], ids=str)
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes_are_those_of_pad(mode, padding):
    x, w = torch.randn(2, 3, 7), torch.randn(4, 3, 2)
    assert_near(
        convops.conv1d(x, w, padding=[padding], padding_mode=mode), F.conv1d(F.pad(x, padding, mode), w)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("groups", [1, 4])
def test_autocast_casts_input_and_weight_to_the_active_dtype(target, groups, dtype):
    tensors = [target.randn(*shape).requires_grad_() for shape in ((2, 4, 9), (4, 4 // groups, 3), (4,))]
    x, w, b = tensors
    with torch.autocast(target.device, dtype):
        y = convops.conv1d(x, w, b, groups=groups)
        grads = torch.autograd.grad(y.float().sum(), tensors)
        primitive = torch.ops.convops.conv_forward(
            x, w, b, None, [7], [1], [0], [1], groups, False, None, 0.0
        )
    assert (y.dtype, {grad.dtype for grad in grads}) == (dtype, {torch.float32})
    assert_near(y, reference("conv1d", x.to(dtype), w.to(dtype), b, groups=groups))
    assert_near(primitive, reference("conv1d", x, w, b, groups=groups))


def test_autocast_leaves_float64_and_states_alone():
    x, w, state = torch.randn(2, 4, 9), torch.randn(4, 1, 3), torch.randn(2, 4, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert convops.conv1d(x.double(), w.double(), groups=4).dtype == torch.float64
        assert convops.causal_conv1d(x, w, initial_state=state).dtype == torch.bfloat16
        kept = state[..., 1].clone()
        assert convops.causal_conv1d_update(x[..., 0], state, w).dtype == torch.bfloat16
    assert torch.equal(state, torch.stack([kept, x[..., 0].bfloat16().float()], 2))


@pytest.mark.parametrize("batch", [slice(None), 0], ids=["batched", "unbatched"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_autocast_changes_no_layout(layout, batch):
    x, w = (
        LAYOUTS[layout](torch.randn(2, 4, 9))[batch].requires_grad_(),
        LAYOUTS[layout](torch.randn(4, 4, 3)),
    )
    with torch.autocast("cpu"):
        cast = convops.conv1d(x, w)
    plain = convops.conv1d(x, w)
    assert cast.stride() == plain.stride()
    assert len({torch.autograd.grad(y.sum(), x)[0].stride() for y in (cast, plain)}) == 1
