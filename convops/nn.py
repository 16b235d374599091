"""The layers: torch.nn's own, with their initialisation and state_dict, running on our ops.

Pickles name these classes and their attributes, so neither is ever renamed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convops import functional, streaming
from convops.core import activations, geometry
from convops.core.activations import DEFAULT_SLOPE
from convops.functional import Padding, Sizes
from convops.interop import tuners
from convops.interop.torch_tools import refuse_torchscript_onnx
from convops.meta.stream import FORWARD, STARTS, TRANSPOSED

__all__ = [
    "CausalConv1d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "StreamConv1d",
    "StreamConv2d",
    "StreamConv3d",
    "StreamConvTranspose1d",
    "StreamConvTranspose2d",
    "StreamConvTranspose3d",
]


def _check_name(layer: Any, argument: str, name: str | None, known: Sequence[str]) -> None:
    if name is not None and name not in known:
        raise ValueError(f"{type(layer).__name__}: {argument} {name!r} is not one of {', '.join(known)}")


def _is_pair(item: Any) -> bool:
    return isinstance(item, Sequence)


def _stock_takes(padding: Padding) -> bool:
    return not isinstance(padding, str) and not (
        isinstance(padding, Sequence) and any(map(_is_pair, padding))
    )


class _Layer(torch.nn.Module):
    """What the six convolutions share. It has no class attribute that could hide a converted layer's own."""

    _convops_function: Callable[..., Tensor]
    weight: Tensor
    bias: Tensor | None
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Any
    activation: str | None
    negative_slope: float
    channels_last: bool | None

    def _set_convops_options(
        self, padding: Any, activation: str | None, negative_slope: float, channels_last: bool | None
    ) -> None:
        _check_name(self, "activation", activations.canonical(activation), list(activations.ACTIVATIONS))
        if isinstance(padding, str):
            _check_name(self, "padding", padding, geometry.PADDING_NAMES)
            self.padding = padding
        elif not _stock_takes(padding):
            self.padding = tuple(tuple(item) if _is_pair(item) else item for item in padding)
        self.activation, self.negative_slope, self.channels_last = activation, negative_slope, channels_last

    def _convops_options(self) -> dict[str, Any]:
        return {
            "padding": self.padding,
            "activation": self.activation,
            "negative_slope": self.negative_slope,
            "channels_last": self.channels_last,
        }

    def _convops_run(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        refuse_torchscript_onnx()
        options = {"dilation": self.dilation, "groups": self.groups, **self._convops_options(), **options}
        return self._convops_function(input, weight, bias, self.stride, **options)

    def _convops_is_plain(self) -> bool:
        """Whether it is what other tools take it for."""
        return self._convops_options().get("activation") is None and not isinstance(self, CausalConv1d)

    def __setattr__(self, name: str, value: Any) -> None:
        is_fusion = name == "weight" and tuners.is_called_from("torch.nn.utils.fusion")
        if is_fusion and (activation := self._convops_options().get("activation")) is not None:
            raise RuntimeError(
                f"{type(self).__name__}: a batch norm cannot be folded into a layer with activation="
                f"{activation!r}, which comes between the two; fold it first, and then set the activation"
            )
        if name == "activation" and (isinstance(value, str) or isinstance(self, CausalConv1d)):
            tuners.watch()
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self._convops_is_plain():
            tuners.watch()

    def extra_repr(self) -> str:
        options = self._convops_options()
        names = ["activation", "channels_last"]
        if options.get("activation") == "leaky_relu":
            names.insert(1, "negative_slope")
        shown = [f"{name}={options[name]}" for name in names if options.get(name) is not None]
        return ", ".join([super().extra_repr(), *shown])


class _Conv(_Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        channels_last: bool | None = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding if _stock_takes(padding) else 0)
        super().__init__(*sizes, dilation, groups, bias, padding_mode, device, dtype)
        self._set_convops_options(padding, activation, negative_slope, channels_last)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convops_run(input, weight, bias, padding_mode=self.padding_mode)

    def forward(self, input: Tensor, *, activate: bool = True) -> Tensor:
        if activate is False:
            return self._convops_run(
                input, self.weight, self.bias, padding_mode=self.padding_mode, activation=None
            )
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTranspose(_Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        channels_last: bool | None = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding if _stock_takes(padding) else 0)
        super().__init__(*sizes, output_padding, groups, bias, dilation, padding_mode, device, dtype)
        self._set_convops_options(padding, activation, negative_slope, channels_last)

    def _output_padding_for(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        rank, name = len(self.kernel_size), type(self).__name__
        if len(output_size) not in (rank, input.dim()):
            raise ValueError(
                f"{name}: output_size is {output_size}, but must have {rank} or {input.dim()} values"
            )
        extras = []
        for dim, (length, size) in enumerate(zip(input.shape[-rank:], output_size[-rank:], strict=True)):
            span, stride = geometry.span(self.kernel_size[dim], self.dilation[dim]), self.stride[dim]
            if isinstance(self.padding, str):
                cropped, choices = geometry.named_cropping(self.padding, dim, span, stride), 1
            else:
                item = self.padding[dim % len(self.padding)]
                cropped, choices = item if _is_pair(item) else (item, item), stride
            least = geometry.transposed_size(length, span, stride, *cropped)
            if not least <= size < least + choices:
                raise ValueError(
                    f"{name}: requested an output size of {size} in spatial dimension {dim}, but a length "
                    f"of {length} gives {least} to {least + choices - 1}"
                )
            extras.append(size - least)
        return extras

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._output_padding_for(input, output_size)
        return self._convops_run(input, self.weight, self.bias, output_padding=extra)


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` with more paddings, a fused activation and a choice of layout.

    It has torch's arguments, initialisation and `state_dict`. A call with `activate=False` omits
    the activation.

    Args:
        padding: also one `(before, after)` pair per dimension, where negative crops, or "valid", "same",
            "same_lower" or "causal", with any stride.
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh",
            "hardswish" or "elu".
        negative_slope: that of "leaky_relu".
        channels_last: the output's layout; by default channels-last if the input or the weight is.

    Shape:
        (N, in_channels, L) to (N, out_channels, L'), where N is optional. L' is as in torch, and with "same",
        "same_lower" or "causal" it is ceil(L / stride).

    Example:
        >>> layer = convops.nn.Conv1d(4, 8, 3, stride=2, padding="causal", activation="silu")
        >>> layer(torch.randn(2, 4, 9)).shape
        torch.Size([2, 8, 5])
    """

    _convops_function = staticmethod(functional.conv1d)


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d` with the further arguments that `Conv1d` describes.

    "causal" padding is causal in the first spatial dimension, and "same" in the rest.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H', W'), where N is optional.

    Example:
        >>> layer = convops.nn.Conv2d(4, 4, 3, padding=((2, 0), (1, 1)), groups=4, activation="relu")
        >>> layer(torch.randn(2, 4, 8, 8)).shape
        torch.Size([2, 4, 8, 8])
    """

    _convops_function = staticmethod(functional.conv2d)


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` with the further arguments that `Conv1d` describes.

    "causal" padding is causal in the first spatial dimension, and "same" in the rest.

    Shape:
        (N, in_channels, D, H, W) to (N, out_channels, D', H', W'), where N is optional.

    Example:
        >>> layer = convops.nn.Conv3d(4, 8, 3, padding="causal")
        >>> layer(torch.randn(1, 4, 5, 8, 8)).shape
        torch.Size([1, 8, 5, 8, 8])
    """

    _convops_function = staticmethod(functional.conv3d)


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` with more paddings, a fused activation and a choice of layout.

    It has torch's arguments, initialisation and `state_dict`, and its forward takes `output_size`.

    Args:
        padding: crops the output. Also one `(before, after)` pair per dimension, where negative extends it,
            or "valid", "same", "same_lower" or "causal".
        activation, negative_slope, channels_last: as for `Conv1d`.

    Shape:
        (N, in_channels, L) to (N, out_channels, L'), where N is optional. L' is as in torch, and with "same",
        "same_lower" or "causal" it is L × stride.

    Example:
        >>> layer = convops.nn.ConvTranspose1d(8, 4, 4, stride=2, padding="same")
        >>> layer(torch.randn(2, 8, 5)).shape
        torch.Size([2, 4, 10])
    """

    _convops_function = staticmethod(functional.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` with the further arguments that `ConvTranspose1d` describes.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H', W'), where N is optional.

    Example:
        >>> layer = convops.nn.ConvTranspose2d(8, 4, 3, stride=2, padding="same", activation="relu")
        >>> layer(torch.randn(2, 8, 5, 6)).shape
        torch.Size([2, 4, 10, 12])
    """

    _convops_function = staticmethod(functional.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` with the further arguments that `ConvTranspose1d` describes.

    Shape:
        (N, in_channels, D, H, W) to (N, out_channels, D', H', W'), where N is optional.

    Example:
        >>> layer = convops.nn.ConvTranspose3d(8, 4, 3, stride=(1, 2, 2), padding="causal")
        >>> layer(torch.randn(1, 8, 3, 4, 4)).shape
        torch.Size([1, 4, 3, 8, 8])
    """

    _convops_function = staticmethod(functional.conv_transpose3d)


class CausalConv1d(Conv1d, streaming.Stateful):
    """A depthwise convolution in which each token sees itself and those before it: `causal_conv1d`.

    It has the `state_dict` of `torch.nn.Conv1d(channels, channels, kernel_size, groups=channels)`. In a
    `convops.stream` it continues from its last chunk.

    Args:
        channels: each has a filter of its own.
        kernel_size: the number of taps, of which the last meets the current token.
        dilation: the distance between taps. A state holds span = dilation × (kernel_size − 1) tokens.
        bias: whether to add a learned one.
        activation: as for `Conv1d`; "leaky_relu" has a slope of 0.01.

    Shape:
        (B, channels, L), with any strides, to the same. A state is (B, channels, span).

    Example:
        >>> layer, x = convops.nn.CausalConv1d(16, 4, activation="silu"), torch.randn(2, 16, 10)
        >>> with torch.no_grad():
        ...     _, state = layer(x[..., :9], return_final_state=True)  # prefill
        ...     torch.testing.assert_close(layer.step(x[..., 9], state), layer(x)[..., 9])  # decode
    """

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        *,
        dilation: Sizes = 1,
        bias: bool = True,
        activation: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = (channels, channels, kernel_size, 1, "causal", dilation, channels)
        super().__init__(*sizes, bias, device=device, dtype=dtype, activation=activation)

    @functools.wraps(__init__)  # type: ignore[misc]  # the class keeps its signature
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """peft makes an adapter's two layers, one causal and one pointwise, by calling the layer's type."""
        is_adapter = args[4:5] == ("causal",) or args[2:4] == ((1,), (1,))
        return Conv1d(*args, **kwargs) if is_adapter else super().__new__(cls)

    def forward(
        self,
        input: Tensor,
        *,
        initial_state: Tensor | None = None,
        return_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
        residual: Tensor | None = None,
        activate: bool = True,
    ) -> Any:
        """The output, or `(output, final_state)`. The keywords are those of `causal_conv1d`.

        A call that gives any of the first four looks after its own state, and so takes no part in a stream.
        `activate=False` omits the activation.
        """
        refuse_torchscript_onnx()
        is_own = return_final_state or not (initial_state is None and cu_seqlens is None and seq_idx is None)
        memory = None if is_own else streaming.memory_of(self)
        if memory is not None:
            initial_state = memory.state_before(input)
        result = functional.causal_conv1d(
            input,
            self.weight,
            self.bias,
            dilation=self.dilation[0],
            activation=None if activate is False else self.activation,
            initial_state=initial_state,
            return_final_state=return_final_state or memory is not None,
            cu_seqlens=cu_seqlens,
            seq_idx=seq_idx,
            pre_gate=pre_gate,
            post_gate=post_gate,
            residual=residual,
        )
        if memory is None:
            return result
        memory.keep(initial_state, input, result[1], rank=1, gate=pre_gate)
        return result[0]

    def step(
        self,
        input: Tensor,
        state: Tensor,
        *,
        state_indices: Tensor | None = None,
        cache_seqlens: Tensor | None = None,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
        residual: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        write_indices: Tensor | None = None,
        rewind: Tensor | None = None,
        parents: Tensor | None = None,
    ) -> Tensor:
        """Decode a (B, C) token or (B, C, T) tokens, writing `state` in place: `causal_conv1d_update`."""
        return functional.causal_conv1d_update(
            input,
            state,
            self.weight,
            self.bias,
            dilation=self.dilation[0],
            activation=self.activation,
            state_indices=state_indices,
            cache_seqlens=cache_seqlens,
            pre_gate=pre_gate,
            post_gate=post_gate,
            residual=residual,
            cu_seqlens=cu_seqlens,
            has_initial_state=has_initial_state,
            write_indices=write_indices,
            rewind=rewind,
            parents=parents,
        )


class _Streamed(_Layer, streaming.Stateful):
    """What the six stream layers share."""

    groups: int
    padding_mode: Any

    def _set_stream_options(self, padding: Padding, start: str) -> None:
        _check_name(self, "start", start, STARTS)
        if not isinstance(padding, str):  # torch.nn would add an amount for time
            items: Any = padding if isinstance(padding, Sequence) else [padding] * (len(self.kernel_size) - 1)
            self.padding = tuple(tuple(item) if _is_pair(item) else item for item in items)
        self.start = start
        tuners.watch()

    def _convops_is_plain(self) -> bool:
        return False

    def _convops_run(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        refuse_torchscript_onnx()
        memory, op = streaming.memory_of(self), TRANSPOSED if self.transposed else FORWARD
        before = None if memory is None else memory.state_before(input)
        output, state = functional.stream_step(
            op,
            (input, weight, bias, before),
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.start,
            self.padding_mode,
            options.get("activation", self.activation),
            self.negative_slope,
        )
        if memory is not None:
            memory.keep(before, input, state, len(self.stride))
        return output

    _conv_forward = _convops_run

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", start={self.start}" if self.start != "zeros" else "")


class _StreamConv(_Streamed, _Conv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = "same",
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        start: str = "zeros",
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding if isinstance(padding, str) else 0)
        rest: Any = (dilation, groups, bias, padding_mode, device, dtype)
        super().__init__(*sizes, *rest, activation=activation, negative_slope=negative_slope)
        self._set_stream_options(padding, start)


class _StreamConvTranspose(_Streamed, _ConvTranspose):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = "same",
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding if isinstance(padding, str) else 0)
        rest: Any = (output_padding, groups, bias, dilation, padding_mode, device, dtype)
        super().__init__(*sizes, *rest, activation=activation, negative_slope=negative_slope)
        if any(self.output_padding):  # type: ignore[arg-type]
            raise ValueError(
                f"{type(self).__name__}: output_padding is {output_padding}, but must be 0; after time, "
                "a negative amount in a pair of `padding` extends the output"
            )
        self._set_stream_options(padding, "zeros")

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if output_size is not None:
            raise ValueError(f"{type(self).__name__}: output_size was given, but a stream cannot choose it")
        return self._convops_run(input, self.weight, self.bias)


class StreamConv1d(_StreamConv, Conv1d):
    """A causal convolution that a `convops.stream` feeds in chunks of any length: `stream_conv` as a layer.

    Outside a stream, each call is a whole signal. It has the arguments and `state_dict` of `torch.nn.Conv1d`.

    Args:
        padding, padding_mode: for the dimensions after time alone, of which 1d has none.
        start: the max(span + 1 − stride, 0) frames before a signal, which are "zeros" or, with "replicate",
            copies of its first. The span is dilation × (kernel_size − 1).
        activation, negative_slope: as for `Conv1d`.

    Shape:
        (N, in_channels, T) to (N, out_channels, T // stride), where N is optional. In a stream, the frames of
        an unfinished stride wait for the next chunk.

    Example:
        >>> layer, x = convops.nn.StreamConv1d(1, 8, 4, stride=2), torch.randn(1, 1, 10)
        >>> s = convops.stream(layer)
        >>> parts = [s(chunk) for chunk in x.split([3, 7], dim=2)]
        >>> torch.testing.assert_close(torch.cat(parts, 2), layer(x))
    """


class StreamConv2d(_StreamConv, Conv2d):
    """`StreamConv1d` over time and one more dimension, such as frequency.

    Args:
        padding: an amount or a `(before, after)` pair for each dimension after time, or a name as for
            `Conv1d`.

    Shape:
        (N, in_channels, T, W) to (N, out_channels, T // stride[0], W'), where N is optional.

    Example:
        >>> s = convops.stream(convops.nn.StreamConv2d(2, 8, 3, stride=(1, 2)))
        >>> s(torch.randn(1, 2, 1, 64)).shape
        torch.Size([1, 8, 1, 32])
    """


class StreamConv3d(_StreamConv, Conv3d):
    """`StreamConv1d` over time and the two dimensions of a picture.

    Args:
        padding: an amount or a `(before, after)` pair for each dimension after time, or a name as for
            `Conv1d`.

    Shape:
        (N, in_channels, T, H, W) to (N, out_channels, T // stride[0], H', W'), where N is optional.

    Example:
        >>> s = convops.stream(convops.nn.StreamConv3d(3, 8, 3, padding=1, start="replicate"))
        >>> s(torch.randn(1, 3, 4, 16, 16)).shape
        torch.Size([1, 8, 4, 16, 16])
    """


class StreamConvTranspose1d(_StreamConvTranspose, ConvTranspose1d):
    """A causal transposed convolution for a `convops.stream`: `stream_conv_transpose` as a layer.

    Outside a stream, each call is a whole signal. It has the arguments and `state_dict` of
    `torch.nn.ConvTranspose1d`.

    Args:
        padding: crops the dimensions after time alone, of which 1d has none.
        output_padding: 0 alone is taken.
        activation, negative_slope: as for `Conv1d`.

    Shape:
        (N, in_channels, T) to (N, out_channels, T × stride), where N is optional.

    Example:
        >>> layer, x = convops.nn.StreamConvTranspose1d(8, 1, 4, stride=2), torch.randn(1, 8, 5)
        >>> s = convops.stream(layer)
        >>> parts = [s(chunk) for chunk in x.split([1, 4], dim=2)]
        >>> torch.testing.assert_close(torch.cat(parts, 2), layer(x))
    """


class StreamConvTranspose2d(_StreamConvTranspose, ConvTranspose2d):
    """`StreamConvTranspose1d` over time and one more dimension, such as frequency.

    Args:
        padding: an amount or a `(before, after)` pair for each dimension after time, or a name as for
            `ConvTranspose1d`.

    Shape:
        (N, in_channels, T, W) to (N, out_channels, T × stride[0], W'), where N is optional.

    Example:
        >>> s = convops.stream(convops.nn.StreamConvTranspose2d(8, 2, 3, stride=(1, 2)))
        >>> s(torch.randn(1, 8, 1, 32)).shape
        torch.Size([1, 2, 1, 64])
    """


class StreamConvTranspose3d(_StreamConvTranspose, ConvTranspose3d):
    """`StreamConvTranspose1d` over time and the two dimensions of a picture.

    Args:
        padding: an amount or a `(before, after)` pair for each dimension after time, or a name as for
            `ConvTranspose1d`.

    Shape:
        (N, in_channels, T, H, W) to (N, out_channels, T × stride[0], H', W'), where N is optional.

    Example:
        >>> s = convops.stream(convops.nn.StreamConvTranspose3d(8, 3, 4, stride=2))
        >>> s(torch.randn(1, 8, 2, 8, 8)).shape
        torch.Size([1, 3, 4, 16, 16])
    """
