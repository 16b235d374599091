"""Every op and primitive passes opcheck, and its real, meta and fake results agree exactly."""

import pytest
import torch

import convops
from convops.core import layout
from convops.core.problem import Spec
from convops.testing import opcheck, sample_inputs
from convops.testing.layouts import LAYOUTS
from convops.testing.strides import assert_strides_agree
from tests.overloads import OPS

every_op = pytest.mark.parametrize("op", OPS, ids=str)


def share_of(op, first, **options):
    """The ranks share their code, and so do the streams, so they share the samples out."""
    samples, name = sample_inputs(op, **options), op.__name__.partition(".")[0]
    if name == "fft_backward" and first < 0:  # its own derivative takes long to trace with symbols
        return samples[2:3]
    if name.startswith("stream"):
        return [samples[(first + ("transpose" in name)) % 2]]
    return samples[(int(name[-2]) + first) % 3 :: 3] if name[-2].isdigit() else samples


@every_op
def test_torch_opcheck_passes(op):
    for args, kwargs in sample_inputs(op, requires_grad=True):
        torch.library.opcheck(
            op, args, kwargs, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
        )


@pytest.mark.slow
@every_op
def test_torch_opcheck_passes_with_symbolic_shapes(op):
    for args, kwargs in share_of(op, -1, requires_grad=True):
        torch.library.opcheck(op, args, kwargs, test_utils="test_aot_dispatch_dynamic")


@every_op
def test_real_meta_and_fake_agree_over_mixed_layouts(op):
    for args, kwargs in share_of(op, 0):
        assert_strides_agree(
            op, args, kwargs, gradients="update" not in str(op) and "backward" not in str(op)
        )


@pytest.mark.slow
@every_op
def test_our_own_opcheck_passes_in_each_precision(op):
    for i, dtype in enumerate((torch.float32, torch.float16, torch.bfloat16)):
        samples = sample_inputs(op, dtype=dtype, requires_grad=True)
        if "backward" not in str(op) or i == OPS.index(op) % 3:  # with many results each, they are slow
            results = opcheck(
                op, *samples[(OPS.index(op) + i) % len(samples)], test_utils=(), raise_exception=False
            )
            assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "op", [torch.ops.convops.conv1d.padding, torch.ops.convops.causal_conv1d_update.default], ids=str
)
@pytest.mark.slow_on_triton
def test_opcheck_passes_on_each_target(target, op):
    opcheck(op, *sample_inputs(op, target.device, requires_grad=True)[0])


@pytest.mark.parametrize("of_weight", ["contiguous", "channels_last"])
@pytest.mark.parametrize("of_input", LAYOUTS)
@pytest.mark.parametrize(("groups", "mode"), [(1, "zeros"), (4, "zeros"), (2, "reflect")])
def test_the_layout_rule(of_input, of_weight, groups, mode):
    x = LAYOUTS[of_input](torch.randn(2, 4, 5)).requires_grad_()
    w = LAYOUTS[of_weight](torch.randn(4, 4 // groups, 3)).requires_grad_()
    x_last, w_last = x.stride(1) == 1, of_weight == "channels_last" and groups < 4
    y = convops.conv1d(x, w, padding=1, groups=groups, padding_mode=mode, activation="gelu")
    assert y.stride() == ((20, 1, 4) if x_last or w_last else (20, 5, 1))
    for arrange in LAYOUTS.values():
        grad_x, grad_w = torch.autograd.grad(y, (x, w), arrange(torch.randn(y.shape)), retain_graph=True)
        assert grad_x.stride() == ((20, 1, 4) if x_last else (20, 5, 1))
        assert grad_w.stride() == ((12 // groups, 1, 4 // groups) if w_last else (12 // groups, 3, 1))
    for last, strides in ((True, (20, 1, 4)), (False, (20, 5, 1))):
        assert convops.conv1d(x, w, padding=1, groups=groups, channels_last=last).stride() == strides


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((2, 1, 3, 4), (12, 12, 4, 1)),
        ((2, 3, 1, 1), (3, 1, 1, 1)),
        ((1, 3, 1, 4), (12, 1, 12, 3)),
        ((0, 3, 2, 2), (12, 1, 6, 3)),
    ],
)
def test_channels_last_strides_of_degenerate_shapes(shape, strides):
    x = torch.randn(shape)
    assert convops.conv2d(x, torch.randn(shape[1], shape[1], 1, 1), channels_last=True).stride() == strides


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("of_state", ["contiguous", "channels_last"])
@pytest.mark.parametrize("of_input", ["contiguous", "channels_last"])
def test_each_causal_gradient_follows_its_own_primal(of_input, of_state, width):
    x = LAYOUTS[of_input](torch.randn(2, 4, 6)).requires_grad_()
    state = LAYOUTS[of_state](torch.randn(2, 4, width)).requires_grad_()
    y, final = convops.causal_conv1d(x, torch.randn(4, 4), initial_state=state, return_final_state=True)
    assert (y.stride(), layout.is_channels_last(final)) == (x.stride(), of_input == "channels_last")
    grads = torch.autograd.grad(y.sum() + final.sum(), (x, state))
    assert [Spec.of(grad) for grad in grads] == [Spec.of(x), Spec.of(state)]
