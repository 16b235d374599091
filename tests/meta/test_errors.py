"""Invalid calls: the same RuntimeError on every device and on meta, before any kernel."""

import pytest
import torch
from expecttest import assert_expected_inline

from convops import (
    causal_conv1d,
    causal_conv1d_update,
    conv1d,
    conv2d,
    conv_transpose1d,
    fft_conv1d,
    use_kernel,
)
from convops.dispatch import execution

ops = torch.ops.convops


def invalid_calls(device):
    def t(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=device)

    x, w, x2, w2, taps, state = t(2, 4, 8), t(6, 4, 3), t(2, 4, 8, 8), t(6, 4, 3, 3), t(4, 3), t(2, 4, 2)
    geometry, rows, room = ([1], [0], [1], 1), t(2, dtype=torch.int32), t(2, 4, 4)
    return [
        lambda: conv1d(x2, w),
        lambda: conv1d(x, w2),
        lambda: conv1d(x, t(6, 3, 3)),
        lambda: conv2d(x2, t(6, 1, 3, 3), groups=4),
        lambda: conv1d(x, w, groups=0),
        lambda: conv1d(x, t(6, 4, 0)),
        lambda: conv1d(x, w, t(4)),
        lambda: conv1d(x, w, t(6, 1)),
        lambda: conv1d(x, w, stride=0),
        lambda: conv1d(x, w, stride=1.5),
        lambda: conv1d(x, w, dilation=-1),
        lambda: conv2d(x2, w2, stride=(1, 1, 1)),
        lambda: conv1d(x, w, padding=-1),
        lambda: conv1d(x, w, padding=(1, 2)),
        lambda: conv2d(x2, w2, padding=(1, 0, 1, 0)),
        lambda: conv2d(x2, w2, padding=((1, 0), -1)),
        lambda: conv2d(x2, w2, padding=((1, 0, 1), (1, 0))),
        lambda: conv1d(x, w, padding=((1, 0), (1, 0))),
        lambda: conv1d(x, w, padding="full"),
        lambda: conv1d(x, w, dilation=4),
        lambda: conv1d(x, w, padding=((-4, -2),)),
        lambda: conv1d(x, w, padding_mode="mirror"),
        lambda: conv1d(x, w, padding=8, padding_mode="reflect"),
        lambda: conv1d(x, w, padding=9, padding_mode="circular"),
        lambda: conv1d(t(2, 4, 0), w, padding=2, padding_mode="replicate"),
        lambda: conv1d(x, w, residual=t(2, 6, 1)),
        lambda: conv1d(x, w, activation="mish"),
        lambda: conv1d(x.long(), w.long(), activation="relu"),
        lambda: conv1d(x.long(), w),
        lambda: conv1d(x, w, t(6, dtype=torch.int64)),
        lambda: conv1d(x.bool(), w.bool()),
        lambda: conv1d(x, w, stride=2**31),
        lambda: conv1d(x, w, padding=2**40),
        lambda: conv1d(x, w, dilation=2**30, padding="same"),
        lambda: conv2d(x2, w2, padding=2**30),
        lambda: conv_transpose1d(x, w),
        lambda: conv_transpose1d(x, t(4, 6, 3), stride=2, output_padding=2),
        lambda: conv_transpose1d(x, t(4, 6, 3), stride=2, padding="same", output_padding=1),
        lambda: conv_transpose1d(x, t(4, 6, 3), padding=6),
        lambda: ops.conv_forward(x, w, None, None, [6, 6], *geometry, False, None, 0.0),
        lambda: ops.conv_forward(x, w, None, None, [-1], *geometry, False, None, 0.0),
        lambda: ops.conv_forward(x[0], w, None, None, [6], *geometry, False, None, 0.0),
        lambda: ops.conv_adjoint(x, w, None, None, [10], *geometry, False, None, 0.0),
        lambda: ops.conv_weight_grad(x, t(3, 6, 6), [3], *geometry, False, torch.float32),
        lambda: ops.conv_weight_grad(x, t(2, 6, 6).half(), [3], *geometry, False, torch.float32),
        lambda: ops.conv_weight_grad(x, t(2, 6, 6), [3], [1], [0], [1], 3, False, torch.float32),
        lambda: ops.conv_backward(t(1, 4, 6), x, t(4, 1, 3), None, [1], [0], [1], 4, None, 0.0, [True] * 3),
        lambda: ops.conv_backward(t(2, 4, 6), x, t(4, 1, 3), None, [1], [0], [1], 4, None, 0.0, [True] * 3),
        lambda: ops.causal_backward(t(2, 4, 7), None, x, taps, None, None, None, None, 1, None),
        lambda: ops.causal_forward(x, taps, None, t(2, 4, 3), None, None, 1, None, False),
        lambda: causal_conv1d(x[0], taps),
        lambda: causal_conv1d(x, t(3, 4)),
        lambda: causal_conv1d(x, t(4, 2, 3)),
        lambda: causal_conv1d(x.long(), taps.long()),
        lambda: causal_conv1d(x, taps, dilation=2, initial_state=state),
        lambda: causal_conv1d(x, taps, cu_seqlens=rows),
        lambda: causal_conv1d(x[:1], taps, cu_seqlens=t(2)),
        lambda: causal_conv1d(x, taps, seq_idx=rows),
        lambda: causal_conv1d(x, taps, seq_idx=t(2, 8).int(), return_final_state=True),
        lambda: causal_conv1d(x[:1], taps, seq_idx=t(1, 8).int(), cu_seqlens=rows),
        lambda: causal_conv1d_update(x, t(3, 4, 2), taps),
        lambda: causal_conv1d_update(x, state[:1].expand(2, 4, 2), taps),
        lambda: causal_conv1d_update(room[..., 1], room[..., :2], taps),
        lambda: causal_conv1d_update(x, state, taps, state_indices=rows[:1]),
        lambda: causal_conv1d(x, taps, post_gate=t(2, 4, 1)),
        lambda: causal_conv1d(x, taps, residual=x.long()),
        lambda: causal_conv1d_update(x[..., 0], state, taps, pre_gate=t(2, 4, 1)),
        lambda: causal_conv1d_update(room[..., 3], room[..., :2], taps, residual=room[..., 1]),
        lambda: causal_conv1d_update(x, state, taps, cu_seqlens=rows),
        lambda: causal_conv1d_update(x[:1], state, taps, cu_seqlens=rows),
        lambda: causal_conv1d_update(x[:1], state[:1], taps, cu_seqlens=rows, write_indices=rows),
        lambda: causal_conv1d_update(x, state, taps, has_initial_state=rows),
        lambda: causal_conv1d_update(x, state, taps, rewind=rows, cache_seqlens=rows),
        lambda: causal_conv1d_update(x, state, taps, parents=rows),
        lambda: causal_conv1d_update(x, state, taps, parents=t(2, 8).int(), write_indices=rows),
        lambda: causal_conv1d_update(x[:1], state[:1], taps, parents=t(1, 8).int(), cu_seqlens=rows),
        lambda: fft_conv1d(x, t(4, 9), circular=True),
        lambda: fft_conv1d(x, t(3, 9)),
        lambda: fft_conv1d(x, t(2, 9), skip=t(2)),
        lambda: fft_conv1d(x, taps, pre_gate=t(2, 4, 1)),
    ]


def message(call):
    with pytest.raises(RuntimeError) as caught:
        call()
    return str(caught.value)


def messages(*calls):
    return "\n".join(map(message, calls))


def test_messages():
    text = messages(*invalid_calls("meta"))
    assert_expected_inline(
        text,
        """\
conv1d: input has shape (2, 4, 8, 8), but must have 3 dimensions, or 2 if unbatched
conv1d: weight has shape (6, 4, 3, 3), but must have 3 dimensions
conv1d: input has 4 channels, but weight of shape (6, 3, 3) with groups=1 takes 3
conv2d: weight has 6 output channels, which groups=4 does not divide
conv1d: groups must be positive, got [0]
conv1d: weight has shape (6, 4, 0), but a kernel size must be positive
conv1d: bias has shape (4,), but must be (6,), one value per output channel
conv1d: bias has shape (6, 1), but must be (6,), one value per output channel
conv1d: stride must be positive, got [0]
conv1d: stride holds 1.5, but must be made of integers
conv1d: dilation must be positive, got [-1]
conv2d: stride is [1, 1, 1], but must have 1 or 2 values
conv1d: padding is [-1], but only a (before, after) pair may be negative
conv1d: padding is [1, 2], and libraries disagree on the order of such a flat list; give one pair per dimension, padding=((before, after),)
conv2d: padding is [1, 0, 1, 0], and libraries disagree on the order of such a flat list; give one pair per dimension, padding=((before, after), (before, after))
conv2d: padding is ((1, 0), -1), but only a (before, after) pair may be negative
conv2d: padding is ((1, 0, 1), (1, 0)), but a pair must be (before, after)
conv1d: padding is ((1, 0), (1, 0)), but must have one pair per spatial dimension
conv1d: padding 'full' is not one of valid, same, same_lower, causal
conv1d: input has a length of 8, 8 when padded, less than the kernel's 9
conv1d: input has a length of 8, 2 when padded, less than the kernel's 3
conv1d: padding_mode 'mirror' is not one of zeros, reflect, replicate, circular
conv1d: padding (8, 8) is too much for padding_mode='reflect' on a length of 8
conv1d: padding (9, 9) is too much for padding_mode='circular' on a length of 8
conv1d: padding (2, 2) is too much for padding_mode='replicate' on a length of 0
conv1d: residual has shape (2, 6, 1), but must be (2, 6, 6), the output's
conv1d: activation 'mish' is not one of relu, relu6, leaky_relu, silu, gelu, gelu_tanh, sigmoid, tanh, hardswish, elu, swish
conv1d: activation 'relu' needs real floats, but input has dtype torch.int64
conv1d: weight has dtype torch.float32, but must have the same, as input has torch.int64
conv1d: bias has dtype torch.int64, but must be a 16, 32 or 64-bit float, as input has torch.float32
conv1d: input has dtype torch.bool, which is not supported
conv1d: stride is 2147483648, beyond the limit of 2147483647
conv1d: padding is 1099511627776, beyond the limit of 2147483647
conv1d: dilation * (kernel size - 1) is 2147483648, beyond the limit of 2147483647
conv2d: the number of elements in output is 55340232530366300592, beyond the limit of 1099511627776
conv_transpose1d: input has 4 channels, but weight of shape (6, 4, 3) with groups=1 takes 6
conv_transpose1d: output_padding is [2], but must be at least 0 and below the larger of stride [2] and dilation [1]
conv_transpose1d: output_padding is [1], but must be 0 with a padding string
conv_transpose1d: padding crops 12 from an output of 10
conv_forward: size is [6, 6], but must have 1 values, one per dimension
conv_forward: size must not be negative, got -1
conv_forward: input has shape (4, 8), but must be (batch, channels, *sizes)
conv_adjoint: input has 4 channels, but weight of shape (6, 4, 3) with groups=1 takes 6
conv_weight_grad: grad_output has shape (3, 6, 6), but must be (2, 6, 6), with the input's batch size
conv_weight_grad: grad_output has dtype torch.float16, but must have the input's, torch.float32
conv_weight_grad: input has 4 channels, but weight of shape (6, 1, 3) with groups=3 takes 3
conv_backward: grad_output has shape (1, 4, 6), but must be (2, 4, 6), the output's
conv_backward: output_mask is [True, True, True], but must choose among the tensors given
causal_backward: grad_output has shape (2, 4, 7), but must be (2, 4, 8), the output's
causal_forward: initial_state has shape (2, 4, 3), but must be (2, 4, 2), sequences, channels, dilation * (width - 1)
causal_conv1d: input has shape (4, 8), but must be (batch, channels, length)
causal_conv1d: weight has shape (3, 4), but must be (4, width), with a width of 1 or more
causal_conv1d: weight has shape (4, 2, 3), but must be (4, width), with a width of 1 or more
causal_conv1d: input has dtype torch.int64, but must be a real float
causal_conv1d: initial_state has shape (2, 4, 2), but must be (2, 4, 4 or more): sequences, channels, dilation * (width - 1)
causal_conv1d: input has a batch of 2, but packed input (cu_seqlens) needs a batch of 1
causal_conv1d: cu_seqlens has dtype torch.float32, but must be int32 or int64
causal_conv1d: seq_idx has shape (2,), but must be (2, 8), one id per token
causal_conv1d: seq_idx excludes return_final_state; pack with cu_seqlens
causal_conv1d: seq_idx and cu_seqlens exclude each other
causal_conv1d_update: state has shape (3, 4, 2), but must be (2, 4, 2 or more): sequences, channels, dilation * (width - 1)
causal_conv1d_update: state has shape (2, 4, 2) and strides (0, 2, 1), but must not overlap itself
causal_conv1d_update: state overlaps input, but is written in place
causal_conv1d_update: state_indices has shape (1,), but must be (2,), one per batch row
causal_conv1d: post_gate has shape (2, 4, 1), but must be (2, 4, 8), the input's
causal_conv1d: residual has dtype torch.int64, but must be a 16, 32 or 64-bit float, as input has torch.float32
causal_conv1d_update: pre_gate has shape (2, 4, 1), but must be (2, 4), the input's
causal_conv1d_update: state overlaps residual, but is written in place
causal_conv1d_update: input has a batch of 2, but packed input (cu_seqlens) needs a batch of 1
causal_conv1d_update: state has shape (2, 4, 2), but must be (1, 4, 2 or more): sequences, channels, dilation * (width - 1)
causal_conv1d_update: write_indices has shape (2,), but must be (1,), one per sequence
causal_conv1d_update: has_initial_state has dtype torch.int32, but must be bool
causal_conv1d_update: rewind and cache_seqlens exclude each other
causal_conv1d_update: parents has shape (2,), but must be (2, 8), one per token
causal_conv1d_update: parents excludes write_indices: a tree writes no row
causal_conv1d_update: parents and cu_seqlens exclude each other
fft_conv1d: weight has 9 taps, but a circular one has at most the input's length, 8
fft_conv1d: weight has shape (3, 9), but must be (filters, taps), with 1 or more taps, and filters that divide the 4 channels
fft_conv1d: skip has shape (2,), but must be (4,), one value per channel
fft_conv1d: pre_gate has shape (2, 4, 1), but must be (2, 4, 8), the input's""",
    )


def test_every_device_refuses_alike_and_runs_nothing(target, monkeypatch):
    monkeypatch.setattr(execution, "executor", lambda *_: pytest.fail("an invalid call reached a kernel"))
    assert messages(*invalid_calls(target.device)) == messages(*invalid_calls("meta"))


def test_tensors_must_be_dense_and_on_one_device():
    x, w = torch.zeros(2, 4, 8), torch.zeros(6, 4, 3)
    rest = (None, None, [6], [1], [0], [1], 1, False, None, 0.0)
    assert_expected_inline(
        messages(
            lambda: conv1d(x, w.to("meta")),
            lambda: conv1d(x.to("meta"), w.to("meta"), torch.zeros(6)),
            lambda: ops.conv_forward(x, w.to("meta"), *rest),
            lambda: conv1d(x.to_sparse(), w),
            lambda: conv1d(x, w.to_sparse()),
            lambda: conv1d(x, None),
        ),
        """\
conv1d: weight is on meta, but input is on cpu
conv1d: bias is on cpu, but input is on meta
conv_forward: weight is on meta, but input is on cpu
conv1d: input has layout torch.sparse_coo, but must be a dense, strided tensor
conv1d: weight has layout torch.sparse_coo, but must be a dense, strided tensor
conv1d: weight is None, but must be a tensor""",
    )
    assert "Sparse" in message(lambda: ops.conv_forward(x.to_sparse(), w, *rest))


def test_the_cpu_checks_the_values_of_indices_and_leaves_the_state_alone():
    x, taps, state = torch.randn(2, 4, 8), torch.randn(4, 3), torch.randn(3, 4, 2)
    before = state.clone()

    def serving(tokens=x, state_indices=(0, 1), **indices):
        tensors = {name: torch.tensor(v) for name, v in (indices | {"state_indices": state_indices}).items()}
        return lambda: causal_conv1d_update(tokens, state, taps, **tensors)

    assert_expected_inline(
        messages(
            lambda: causal_conv1d(x[:1], taps, cu_seqlens=torch.tensor([0, 3, 9])),
            lambda: causal_conv1d(x[:1], taps, cu_seqlens=torch.tensor([0, 5, 3, 8])),
            lambda: causal_conv1d_update(x, state, taps, state_indices=torch.tensor([0, 3])),
            lambda: causal_conv1d_update(x, state, taps, state_indices=torch.tensor([1, 1])),
            lambda: causal_conv1d_update(x, state[:2], taps, cache_seqlens=torch.tensor([1, -1])),
            serving(x[:1], cu_seqlens=[1, 3, 8]),
            serving(write_indices=[0, 3]),
            serving(write_indices=[2, 2]),
            serving(write_indices=[1, 2]),
            serving(state_indices=[0, 0], write_indices=[0, -1]),
            serving(rewind=[0, 1]),
            serving(x[..., :2], parents=[[-1, 0], [-1, 1]]),
        ),
        """\
causal_conv1d: cu_seqlens runs from 0 to 9, but must run from 0 to at most the input's length, 8
causal_conv1d: cu_seqlens falls from 5 to 3 at 2, but must rise
causal_conv1d_update: state_indices holds 3, but state has 3 rows
causal_conv1d_update: state_indices names row 1 twice
causal_conv1d_update: cache_seqlens holds -1, but must not be negative
causal_conv1d_update: cu_seqlens runs from 1 to 8, but must run from 0 to at most the input's length, 8
causal_conv1d_update: write_indices holds 3, but state has 3 rows
causal_conv1d_update: write_indices names row 2 twice
causal_conv1d_update: write_indices names row 1, which another sequence reads
causal_conv1d_update: write_indices names row 0, which another sequence reads
causal_conv1d_update: rewind holds 1, but must be from 0 to 0, the state's length less the span
causal_conv1d_update: parents[:, 1] holds 1, but must be from -1 to 0, an earlier token or none""",
    )
    assert torch.equal(state, before)


def test_a_state_may_interleave_with_the_input():
    room, taps = torch.randn(2, 4, 3), torch.randn(4, 3)
    expected = (room * taps).sum(2)
    torch.testing.assert_close(causal_conv1d_update(room[..., 2], room[..., :2], taps), expected)


def test_an_unknown_family_is_refused_at_once():
    with pytest.raises(RuntimeError, match=r"'cudnn' is not one of aten, .*native"), use_kernel("cudnn"):
        pytest.fail("the block ran")
