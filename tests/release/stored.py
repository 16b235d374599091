"""The models that a release stores. Old state dicts load into these, so they are added to, never changed."""

import torch

import convops
from convops.compat.flashfftconv import FlashDepthWiseConv1d

ops = torch.ops.convops


def _converted(*layers, **options):
    model = torch.nn.Sequential(*layers)
    convops.convert(model, **options)
    return model


def _stock_layers(rank):
    conv, transposed = (getattr(torch.nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose"))
    return (
        conv(4, 4, 3, padding=1, groups=4),
        conv(4, 6, 2, padding=1, padding_mode="reflect"),
        transposed(6, 2, 3, 2),
    )


def _our_layers(rank):
    conv, transposed = (getattr(convops.nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose"))
    return torch.nn.Sequential(
        conv(4, 4, 3, padding="causal", groups=4, activation="swish"),
        conv(4, 6, 2, padding=((2, -1),) * rank, activation="leaky_relu", negative_slope=0.2),
        transposed(6, 2, 3, 2, padding="same", channels_last=True),
        transposed(2, 2, 2, padding=1),
    )


def _stream_layers(rank):
    conv, transposed = (getattr(convops.nn, f"StreamConv{kind}{rank}d") for kind in ("", "Transpose"))
    return torch.nn.Sequential(
        conv(4, 4, 3, 2, start="replicate", activation="elu"),
        conv(4, 6, 2, padding=1),
        transposed(6, 2, 4, 2),
        transposed(2, 2, 2, padding=1),
    )


def _image(rank):
    return torch.randn(2, *[5] * rank, 4).movedim(-1, 1)


def models():
    """By name, a model and an input for it."""
    short = torch.nn.Conv1d(4, 4, 3, groups=4)
    made = {
        "converted_keeping_layout": (_converted(*_stock_layers(1), keep_layout=True), _image(1)),
        "causal": (convops.nn.CausalConv1d(4, 3, dilation=2, activation="silu"), _image(1)),
        "flash_depthwise": (FlashDepthWiseConv1d(4, 3, 1, short.weight, short.bias), _image(1)),
    }
    for rank in (1, 2, 3):
        made[f"streams_{rank}d"] = _stream_layers(rank), _image(rank)
        made[f"converted_{rank}d"] = _converted(*_stock_layers(rank)), _image(rank)
        made[f"layers_{rank}d"] = _our_layers(rank), _image(rank)
    return made


def streams():
    """By name, a model, the chunk after which its stream is stored (within a stride), and the next."""
    return {
        f"streams_{rank}d": (_stream_layers(rank), _image(rank)[:, :, :3], _image(rank)) for rank in (1, 2, 3)
    }


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, chunk, states):
        with convops.stream(self.model, states) as s:
            return self.model(chunk), s.states


class EveryOp(torch.nn.Module):
    """Calls each public op. The primitives of the backward are called too, as no export would reach them."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(_our_layers(rank) for rank in (1, 2, 3))
        self.weight, self.bias = torch.nn.Parameter(torch.randn(4, 3)), torch.nn.Parameter(torch.randn(4))

    @staticmethod
    def inputs():
        return _image(1), _image(2), _image(3), torch.randn(2, 4, 2), torch.tensor([0, 2, 5])

    def forward(self, line, plane, volume, state, cu_seqlens):
        w, b, written, geometry = self.weight, self.bias, state.clone(), ([1], [1], [1], 4)
        return (
            *(layers(x) for layers, x in zip(self.layers, (line, plane, volume), strict=True)),
            *convops.causal_conv1d(
                line[:1], w, b, initial_state=state, cu_seqlens=cu_seqlens, return_final_state=True
            ),
            convops.causal_conv1d_update(line, written, w, b, activation="silu"),
            written,
            *(
                result
                for op in (convops.stream_conv, convops.stream_conv_transpose)
                for padding in ("same", 0)
                for result in op(line, w[:, None], b, state, padding=padding, groups=4)
            ),
            convops.fft_conv1d(line, w, pre_gate=line, post_gate=line),
            ops.conv_weight_grad(line, line, [3], *geometry, False, torch.float32),
            *ops.conv_backward(line, line, w[:, None], b, *geometry, "gelu", 0.01, [True] * 3),
            *ops.causal_backward(line, state, line, w, b, state, None, None, 1, "silu"),
            *ops.causal_gated_backward(line, None, line, w, b, None, None, None, 1, None, False, line, line),
            convops.causal_conv1d(line, w, pre_gate=line, post_gate=line, residual=line),
            convops.causal_conv1d_update(
                line[:1],
                state.clone(),
                w,
                pre_gate=line[:1],
                cu_seqlens=cu_seqlens,
                write_indices=cu_seqlens[:2] // 2,
            ),
        )
