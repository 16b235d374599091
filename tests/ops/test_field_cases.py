"""Failures that other convolution libraries have had in public, each with its right value."""

import pytest
import torch

import convops
from convops import causal_conv1d, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d
from convops.core.problem import Spec
from convops.fallback import halves
from convops.ops import shortcut
from convops.testing import reference
from convops.testing.compare import assert_matches_reference, assert_near
from convops.testing.layouts import LAYOUTS
from convops.testing.strides import assert_strides_agree

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def strided(target, shape, strides=None, dtype=f32):
    if strides is None:
        return target.randn(*shape, dtype=dtype)
    return target.randn(max(Spec(shape, strides, dtype).extent, 1), dtype=dtype).as_strided(shape, strides)


@pytest.mark.parametrize(
    ("shape", "width", "padding", "dtype"),
    [((4, 512, 26000), 3, 2, bf16), ((4, 768, 8192), 5, 1, f16)],
    ids=str,
)
@pytest.mark.slow
def test_depthwise_backward_with_any_padding(target, shape, width, padding, dtype):
    batch, channels, length = (2, 2, shape[2]) if target.emulated else shape
    x, w, b = (
        target.randn(*size, dtype=dtype).requires_grad_()
        for size in ((batch, channels, length), (channels, 1, width), (channels,))
    )
    y = conv1d(x, w, b, padding=padding, groups=channels)
    grad = torch.randn_like(y)
    grads = torch.autograd.grad(y, (x, w, b), grad)
    for part in (
        slice(first, first + 16) for first in range(0, channels, 16)
    ):  # the reference, within the cache
        wide = [t.detach().cpu().double().requires_grad_() for t in (x[:, part], w[part], b[part])]
        expected = reference(conv1d, *wide, padding=padding, groups=len(wide[1]))
        assert_near(y[:, part], expected)
        known = torch.autograd.grad(expected, wide, grad[:, part].cpu().double())
        for actual, wanted in zip((grads[0][:, part], grads[1][part], grads[2][part]), known, strict=True):
            assert_near(actual, wanted)


# op, (x shape, strides), (weight shape, strides), dtype, arguments. A bias is added to each.
CASES = {
    "depthwise fp16 channels-last gave NaN": (conv2d, ((1, 256, 12, 12), (36864, 1, 3072, 256)), ((256, 1, 3, 3), (9, 1, 3, 1)), f16, {"padding": 1, "groups": 256}),
    "even kernel with same padding": (conv2d, ((2, 3, 8, 9),), ((4, 3, 2, 4),), f32, {"padding": "same"}),
    "1x1 with one-sided padding": (conv2d, ((2, 3, 10, 10),), ((4, 3, 1, 1),), f32, {"padding": ((1, 0), (1, 0))}),
    "3x3 with one-sided padding": (conv2d, ((1, 1, 10, 10),), ((1, 1, 3, 3),), f32, {"padding": ((1, 0), (1, 0))}),
    "one permuted channel": (conv1d, ((1, 1, 176), (176, 1, 1)), ((1, 1, 3),), f32, {}),
    "one permuted channel, many filters": (conv1d, ((32, 1, 100), (100, 1, 1)), ((64, 1, 3),), f32, {"padding": 1}),
    "a channel slice": (conv2d, ((1, 1, 1, 2), (4, 1, 4, 2)), ((1, 1, 1, 1),), f32, {}),
    "odd strides on one position": (conv2d, ((2, 64, 1, 1), (64, 1, 64, 64)), ((1, 64, 125, 1),), f32, {"stride": 2, "padding": 63}),
    "channels-last read as contiguous": (conv2d, ((1, 8, 16, 16), (2048, 1, 128, 8)), ((8, 1, 3, 3), (9, 1, 3, 1)), f32, {"padding": 1, "groups": 8}),
    "a batch of 65536": (conv1d, ((65536, 1, 1),), ((1, 1, 1),), f32, {}),
    "padding wider than the kernel": (conv2d, ((5, 2, 11, 14),), ((3, 2, 3, 3),), f32, {"padding": 4}),
    "transposed channels-last": (conv_transpose2d, ((2, 128, 5, 5), (3200, 1, 640, 128)), ((128, 64, 5, 5), (1600, 1, 320, 64)), f32, {"stride": 2}),
    "no input channels": (conv2d, ((3, 0, 16, 16),), ((8, 0, 3, 3),), f32, {"stride": (2, 1)}),
    "an empty transposed output": (conv_transpose2d, ((12, 8, 2, 2),), ((8, 4, 1, 1),), f32, {"padding": 1}),
    "groups with a stride": (conv2d, ((1, 4, 8, 8), (256, 1, 32, 4)), ((4, 1, 3, 3),), f32, {"stride": 2, "padding": 1, "groups": 4}),
    "a channel multiplier": (conv2d, ((1, 2, 5, 5),), ((4, 1, 3, 3),), f32, {"groups": 2}),
    "a length of one that looks channels-last": (conv1d, ((2, 2, 1), (2, 1, 2)), ((1, 2, 1),), f32, {"stride": 2, "padding": 3, "dilation": 2}),
    "one channel, channels-last 3d": (conv3d, ((2, 1, 4, 2, 4), (32, 1, 8, 4, 1)), ((2, 1, 2, 3, 4),), f32, {"stride": (3, 1, 3), "padding": (1, 2, 0)}),
    "an odd stride on a batch of one": (conv2d, ((1, 6, 7, 5), (30, 1, 30, 6)), ((2, 3, 3, 3), (27, 1, 9, 3)), f64, {"padding": (3, 0), "groups": 2}),
    "grouped bf16 on a length of one": (conv1d, ((1, 6, 1), (6, 1, 6)), ((2, 3, 3),), bf16, {"stride": 3, "padding": 2, "groups": 2}),
    "bf16 on a padded row shorter than the stride": (conv1d, ((2, 16, 2),), ((16, 16, 3),), bf16, {"stride": 3, "padding": 2}),
    "bf16 on a padded depth shorter than the filter": (conv3d, ((2, 16, 2, 5, 5),), ((16, 16, 3, 2, 3),), bf16, {"stride": (1, 4, 4), "padding": (2, 1, 1)}),
    "bf16 channels-last into one column": (conv2d, ((2, 16, 6, 4), (384, 1, 64, 16)), ((16, 16, 1, 4),), bf16, {"stride": (2, 4)}),
    "a token stride of 10": (causal_conv1d, ((1, 8, 4), (40, 1, 10)), ((8, 1, 4),), f32, {}),
    "65536 channels": (causal_conv1d, ((1, 65536, 4),), ((65536, 1, 2),), f32, {}),
    "one token past a tile": (causal_conv1d, ((1, 64, 1025),), ((64, 1, 4),), bf16, {"activation": "silu"}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_on_triton
def test_values_gradients_and_predicted_strides(target, name):
    op, x, w, dtype, kwargs = CASES[name]
    dtype = f32 if dtype == f64 and target.backend != "cpu" else dtype
    x, w = strided(target, *x, dtype=dtype), strided(target, *w, dtype=dtype)
    bias = target.randn(w.shape[1] if op is conv_transpose2d else len(w), dtype=dtype)
    (y,), grads = assert_matches_reference(op, (x, w, bias), kwargs, scale=1)
    twins = [
        torch.empty_strided(t.shape, t.stride(), dtype=dtype, device="meta", requires_grad=True)
        for t in (x, w, bias)
    ]
    predicted = op(*twins, **kwargs)
    predictions = predicted, *torch.autograd.grad(predicted.sum(), twins)
    assert [Spec.of(t) for t in (y, *grads)] == [Spec.of(t) for t in predictions]


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("of_input", "of_grad"), [("contiguous", "channels_last"), ("channels_last", "contiguous")]
)
def test_a_gradient_is_laid_out_like_its_own_primal(target, of_input, of_grad, groups):
    x, w = LAYOUTS[of_input](target.randn(2, 4, 9)), LAYOUTS[of_grad](target.randn(4, 4 // groups, 3))
    _, grads = assert_matches_reference(conv1d, (x, w), {"groups": groups}, arrange_grad=LAYOUTS[of_grad])
    assert [grad.stride() for grad in grads] == [x.stride(), w.stride() if groups == 1 else (3, 3, 1)]
    if not target.emulated:
        assert_strides_agree(torch.ops.convops.conv1d, (x, w), {"groups": groups}, gradients=True)


@pytest.mark.parametrize(
    ("x", "w", "kwargs"),
    [
        ((20, 16, 50), (16, 33, 5), {"stride": 2, "groups": 2, "output_padding": 2}),
        ((1, 1, 4), (1, 1, 3), {"output_padding": 1}),
    ],
)
def test_too_much_output_padding_is_refused_everywhere(target, x, w, kwargs):
    for device in (target.device, "meta"):
        with pytest.raises(RuntimeError, match="output_padding"):
            conv_transpose1d(torch.ones(x, device=device), torch.ones(w, device=device), **kwargs)


def test_offsets_with_a_batch_are_refused(target):
    x, offsets = target.randn(2, 8, 1024, dtype=bf16), torch.tensor([0, 1024, 2048], device=target.device)
    with pytest.raises(RuntimeError, match="needs a batch of 1"):
        causal_conv1d(x, target.randn(8, 1, 4), cu_seqlens=offsets)


def test_the_gradient_of_a_state_after_a_plain_sum(target):
    args = LAYOUTS["channels_last"](target.randn(1, 8, 8)), target.randn(8, 1, 4)
    kwargs = {"initial_state": target.randn(1, 8, 3), "activation": "silu"}
    assert_matches_reference(
        causal_conv1d, args, kwargs, arrange_grad=lambda grad: grad.new_ones(()).expand(grad.shape)
    )


@pytest.mark.parametrize(
    ("channels", "length", "layout"), [(8, 6, "contiguous"), (16, 4099, "channels_last")]
)
def test_sequence_ids_in_either_layout(target, channels, length, layout):
    x, w = (
        LAYOUTS[layout](target.randn(1, channels, length, dtype=bf16)),
        target.randn(channels, 1, 4, dtype=bf16),
    )
    ids = (torch.arange(length, device=target.device) * 2 // length).int()[None]
    target.check(causal_conv1d, x, w, seq_idx=ids)
    alone = [reference(causal_conv1d, part, w) for part in x.tensor_split([-(-length // 2)], 2)]
    assert_near(causal_conv1d(x, w, seq_idx=ids), torch.cat(alone, 2))


def test_products_are_not_rounded_before_they_are_summed(target):
    x, w = target.randn(1, 8, 8, dtype=bf16), target.randn(8, 1, 4, dtype=bf16)
    assert torch.equal(causal_conv1d(x, w).cpu(), reference(causal_conv1d, x, w).to(bf16))


def test_fp16_tokens_with_a_bf16_state(target):
    x, w = target.randn(1, 8, 8, dtype=f16), target.randn(8, 1, 4, dtype=f16)
    target.check(causal_conv1d, x, w, initial_state=target.randn(1, 8, 3, dtype=bf16))


def test_a_huge_volume_reaches_onednn_in_halves():
    x, w = torch.empty(1, 28, 514, 514, 256, device="meta"), torch.empty(12, 28, 1, 1, 1, device="meta")
    with convops.core.torch_private.fake_mode():
        x, w = torch.empty(x.shape), torch.empty(w.shape)
    steps = [step for step in convops.explain(conv3d, x, w).steps if step.kind == "aten"]
    assert {step.op for step in steps} == {"conv_forward", "conv_adjoint", "conv_weight_grad"}
    assert max(spec.numel for step in steps for spec in step.problem.operands if spec) * 4 < 2**31


@pytest.mark.parametrize("op", [conv2d, conv_transpose2d])
@pytest.mark.parametrize("padding", ["same", ((5, -1), (-2, 9))], ids=str)
def test_halves_equal_the_whole(monkeypatch, op, padding):
    monkeypatch.setattr(halves.aten, "MOST_ELEMENTS", 60)
    shortcut.forget()
    x, w, b = torch.randn(2, 4, 9, 11), torch.randn(4, 4, 3, 2), torch.randn(4)
    kwargs = {"stride": (2, 3), "dilation": (1, 2), "padding": padding, "activation": "relu"}
    kwargs["residual"] = torch.randn_like(op(x, w, **kwargs))
    try:
        assert convops.explain(op, x, w, b, **kwargs).steps[0].family == "halves"
        assert_matches_reference(op, (x, w, b), kwargs)
    finally:
        shortcut.forget()
