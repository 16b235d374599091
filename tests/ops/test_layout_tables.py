"""The shapes and strides of the public ops, pinned. EXPECTTEST_ACCEPT=1 rewrites them."""

import torch
from expecttest import assert_expected_inline

import convops
from convops.testing import layout_table


def table(op, *shapes, grad=True, **kwargs):
    return layout_table(op, [torch.randn(shape, requires_grad=grad) for shape in shapes], kwargs)


def test_a_dense_convolution():
    assert_expected_inline(
        table(convops.conv2d, (2, 3, 5, 4), (4, 3, 2, 2)),
        """\
as given: all
contiguous: input, weight, all
channels_last: grad_output
permuted: input, weight, all, grad_output
sliced: input, weight, all, grad_output
channel_slice: grad_output
expanded: input, weight, all, grad_output
odd_unit_strides: input, weight, all, grad_output
    result 0: (2, 4, 4, 3) float32, strides (48, 12, 3, 1)
    the gradient of input from result 0: (2, 3, 5, 4) float32, strides (60, 20, 4, 1)
    the gradient of weight from result 0: (4, 3, 2, 2) float32, strides (12, 4, 2, 1)
channels_last: input
channel_slice: input
    result 0: (2, 4, 4, 3) float32, strides (48, 1, 12, 4)
    the gradient of input from result 0: (2, 3, 5, 4) float32, strides (60, 1, 12, 3)
    the gradient of weight from result 0: (4, 3, 2, 2) float32, strides (12, 4, 2, 1)
channels_last: weight
channel_slice: weight
    result 0: (2, 4, 4, 3) float32, strides (48, 1, 12, 4)
    the gradient of input from result 0: (2, 3, 5, 4) float32, strides (60, 20, 4, 1)
    the gradient of weight from result 0: (4, 3, 2, 2) float32, strides (12, 1, 6, 3)
channels_last: all
channel_slice: all
    result 0: (2, 4, 4, 3) float32, strides (48, 1, 12, 4)
    the gradient of input from result 0: (2, 3, 5, 4) float32, strides (60, 1, 12, 3)
    the gradient of weight from result 0: (4, 3, 2, 2) float32, strides (12, 1, 6, 3)
""",
    )


def test_a_depthwise_convolution():
    assert_expected_inline(
        table(convops.conv1d, (2, 3, 5), (3, 1, 2), groups=3),
        """\
as given: all
contiguous: input, weight, all
channels_last: weight, grad_output
permuted: input, weight, all, grad_output
sliced: input, weight, all, grad_output
channel_slice: weight, grad_output
expanded: weight, grad_output
odd_unit_strides: input, weight, all, grad_output
    result 0: (2, 3, 4) float32, strides (12, 4, 1)
    the gradient of input from result 0: (2, 3, 5) float32, strides (15, 5, 1)
    the gradient of weight from result 0: (3, 1, 2) float32, strides (2, 2, 1)
channels_last: input, all
channel_slice: input, all
expanded: input, all
    result 0: (2, 3, 4) float32, strides (12, 1, 3)
    the gradient of input from result 0: (2, 3, 5) float32, strides (15, 1, 3)
    the gradient of weight from result 0: (3, 1, 2) float32, strides (2, 2, 1)
""",
    )


def test_a_transposed_convolution():
    assert_expected_inline(
        table(convops.conv_transpose3d, (2, 3, 1, 2, 2), (3, 2, 2, 1, 2), stride=2),
        """\
as given: all
contiguous: input, weight, all
channels_last: grad_output
permuted: input, weight, all, grad_output
sliced: input, weight, all, grad_output
channel_slice: grad_output
expanded: input, weight, all, grad_output
odd_unit_strides: input, weight, all, grad_output
    result 0: (2, 2, 2, 3, 4) float32, strides (48, 24, 12, 4, 1)
    the gradient of input from result 0: (2, 3, 1, 2, 2) float32, strides (12, 4, 4, 2, 1)
    the gradient of weight from result 0: (3, 2, 2, 1, 2) float32, strides (8, 4, 2, 2, 1)
channels_last: input
channel_slice: input
    result 0: (2, 2, 2, 3, 4) float32, strides (48, 1, 24, 8, 2)
    the gradient of input from result 0: (2, 3, 1, 2, 2) float32, strides (12, 1, 12, 6, 3)
    the gradient of weight from result 0: (3, 2, 2, 1, 2) float32, strides (8, 4, 2, 2, 1)
channels_last: weight
channel_slice: weight
    result 0: (2, 2, 2, 3, 4) float32, strides (48, 1, 24, 8, 2)
    the gradient of input from result 0: (2, 3, 1, 2, 2) float32, strides (12, 4, 4, 2, 1)
    the gradient of weight from result 0: (3, 2, 2, 1, 2) float32, strides (8, 1, 4, 4, 2)
channels_last: all
channel_slice: all
    result 0: (2, 2, 2, 3, 4) float32, strides (48, 1, 24, 8, 2)
    the gradient of input from result 0: (2, 3, 1, 2, 2) float32, strides (12, 1, 12, 6, 3)
    the gradient of weight from result 0: (3, 2, 2, 1, 2) float32, strides (8, 1, 4, 4, 2)
""",
    )


def test_a_causal_convolution():
    assert_expected_inline(
        table(convops.causal_conv1d, (2, 3, 5), (3, 4), return_final_state=True),
        """\
as given: all
contiguous: input, weight, all
channels_last: weight, grad_output
permuted: input, weight, all, grad_output
sliced: input, weight, all, grad_output
channel_slice: weight, grad_output
expanded: weight, grad_output
odd_unit_strides: input, weight, all, grad_output
    result 0: (2, 3, 5) float32, strides (15, 5, 1)
    result 1: (2, 3, 3) float32, strides (9, 3, 1)
    the gradient of input from result 0: (2, 3, 5) float32, strides (15, 5, 1)
    the gradient of weight from result 0: (3, 4) float32, strides (4, 1)
    the gradient of input from result 1: (2, 3, 5) float32, strides (15, 5, 1)
    the gradient of weight from result 1: (3, 4) float32, strides (4, 1)
channels_last: input, all
channel_slice: input, all
expanded: input, all
    result 0: (2, 3, 5) float32, strides (15, 1, 3)
    result 1: (2, 3, 3) float32, strides (9, 1, 3)
    the gradient of input from result 0: (2, 3, 5) float32, strides (15, 1, 3)
    the gradient of weight from result 0: (3, 4) float32, strides (4, 1)
    the gradient of input from result 1: (2, 3, 5) float32, strides (15, 1, 3)
    the gradient of weight from result 1: (3, 4) float32, strides (4, 1)
""",
    )


def test_an_update():
    assert_expected_inline(
        table(torch.ops.convops.causal_conv1d_update, (2, 3, 2), (2, 3, 3), (3, 4), grad=False),
        """\
as given: all
contiguous: input, state, weight, all
channels_last: weight
permuted: input, weight
sliced: input, weight
channel_slice: weight
expanded: weight
odd_unit_strides: input, state, weight, all
    result 0: (2, 3, 2) float32, strides (6, 2, 1)
    what it writes to state: (2, 3, 3) float32, strides (9, 3, 1)
channels_last: input
channel_slice: input
expanded: input, all
    result 0: (2, 3, 2) float32, strides (6, 1, 3)
    what it writes to state: (2, 3, 3) float32, strides (9, 3, 1)
channels_last: state
    result 0: (2, 3, 2) float32, strides (6, 2, 1)
    what it writes to state: (2, 3, 3) float32, strides (9, 1, 3)
channels_last: all
    result 0: (2, 3, 2) float32, strides (6, 1, 3)
    what it writes to state: (2, 3, 3) float32, strides (9, 1, 3)
permuted: state, all
    result 0: (2, 3, 2) float32, strides (6, 2, 1)
    what it writes to state: (2, 3, 3) float32, strides (1, 2, 6)
sliced: state, all
    result 0: (2, 3, 2) float32, strides (6, 2, 1)
    what it writes to state: (2, 3, 3) float32, strides (98, 14, 2)
channel_slice: state
    result 0: (2, 3, 2) float32, strides (6, 2, 1)
    what it writes to state: (2, 3, 3) float32, strides (18, 1, 6)
channel_slice: all
    result 0: (2, 3, 2) float32, strides (6, 1, 3)
    what it writes to state: (2, 3, 3) float32, strides (18, 1, 6)
""",
    )


def test_a_long_filter():
    assert_expected_inline(
        table(convops.fft_conv1d, (2, 3, 5), (3, 5)),
        """\
as given: all
contiguous: input, weight, all
channels_last: weight, grad_output
permuted: input, weight, all, grad_output
sliced: input, weight, all, grad_output
channel_slice: weight, grad_output
expanded: weight, grad_output
odd_unit_strides: input, weight, all, grad_output
    result 0: (2, 3, 5) float32, strides (15, 5, 1)
    the gradient of input from result 0: (2, 3, 5) float32, strides (15, 5, 1)
    the gradient of weight from result 0: (3, 5) float32, strides (5, 1)
channels_last: input, all
channel_slice: input, all
expanded: input, all
    result 0: (2, 3, 5) float32, strides (15, 1, 3)
    the gradient of input from result 0: (2, 3, 5) float32, strides (15, 1, 3)
    the gradient of weight from result 0: (3, 5) float32, strides (5, 1)
""",
    )
