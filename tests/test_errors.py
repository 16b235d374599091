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
    dispatch,
    fft_conv1d,
    use_kernel,
)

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
        lambda: conv1d(x, w, activation="elu"),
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
        lambda: ops.conv_backward(t(2, 6, 6), x, w, None, *geometry, None, 0.0, [True, True, False]),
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
        lambda: fft_conv1d(x, t(4, 9)),
        lambda: fft_conv1d(x, taps, pre_gate=t(2, 4, 1)),
    ]


def message(call):
    with pytest.raises(RuntimeError) as caught:
        call()
    return str(caught.value)


def messages(*calls):
    return "\n".join(map(message, calls))


def test_messages():
    assert_expected_inline(messages(*invalid_calls("meta")), """""")


def test_every_device_refuses_alike_and_runs_nothing(target, monkeypatch):
    monkeypatch.setattr(dispatch, "_execute", lambda *_: pytest.fail("an invalid call reached a kernel"))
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
            lambda: ops.conv_forward(x.to_sparse(), w, *rest),
            lambda: conv1d(x, None),
        ),
        """""",
    )


def test_the_cpu_checks_the_values_of_indices_and_leaves_the_state_alone():
    x, taps, state = torch.randn(2, 4, 8), torch.randn(4, 3), torch.randn(3, 4, 2)
    before = state.clone()
    assert_expected_inline(
        messages(
            lambda: causal_conv1d(x[:1], taps, cu_seqlens=torch.tensor([0, 3, 7])),
            lambda: causal_conv1d(x[:1], taps, cu_seqlens=torch.tensor([0, 5, 3, 8])),
            lambda: causal_conv1d_update(x, state, taps, state_indices=torch.tensor([0, 3])),
            lambda: causal_conv1d_update(x, state, taps, state_indices=torch.tensor([1, 1])),
            lambda: causal_conv1d_update(x, state[:2], taps, cache_seqlens=torch.tensor([1, -1])),
        ),
        """""",
    )
    assert torch.equal(state, before)


def test_a_state_may_interleave_with_the_input():
    room, taps = torch.randn(2, 4, 3), torch.randn(4, 3)
    expected = (room * taps).sum(2)
    torch.testing.assert_close(causal_conv1d_update(room[..., 2], room[..., :2], taps), expected)


def test_an_unknown_family_is_refused_at_once():
    with pytest.raises(RuntimeError, match=r"'cudnn' is not one of aten, .*native"), use_kernel("cudnn"):
        pytest.fail("the block ran")
