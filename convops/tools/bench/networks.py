"""The whole models of `--suite models`, in stock code with random weights.

Those that repeat one block keep their widths and lose depth, which shortens compiling and changes no ratio.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convops.tools.bench.cases import stock_fft


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    input: tuple[int, ...]  # on a CPU; a GPU gets a larger batch
    layouts: tuple[str, ...] = ("last", "first")  # a model that takes (B, L, C) has no choice


def _timm(name: str, **options: Any) -> nn.Module:
    import timm

    return timm.create_model(name, **options)


class _Hidden(nn.Module):
    """A transformers model as a function of one tensor."""

    def __init__(self, name: str, argument: str, part: str = "", **options: Any) -> None:
        import transformers

        super().__init__()
        config = getattr(transformers, f"{name}Config")(**options)
        self.model, self.argument = (
            getattr(transformers, f"{name}Model")(config).get_submodule(part),
            argument,
        )

    def forward(self, x: Tensor) -> Any:
        return self.model(**{self.argument: x}).last_hidden_state


class _Filters(nn.Module):
    """The short filters of LFM2 and of Mamba, and the long one of a Conformer, with nothing between them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gated = nn.Conv1d(channels, channels, 3, padding=2, groups=channels, bias=False)
        self.causal = nn.Conv1d(channels, channels, 4, groups=channels)
        self.long = nn.Conv1d(channels, channels, 31, padding="same", groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        gate = x.sigmoid()
        y = gate * self.gated(gate * x)[..., : x.shape[-1]]
        return x + self.long(F.silu(self.causal(F.pad(y, (3, 0)))))


class Hyena(nn.Module):
    """A block of order 2 on (B, L, C). Nothing converts torch.fft, so its user assigns another `convolve`."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.convolve: Callable[..., Tensor] = stock_fft
        self.norm, self.skip = nn.LayerNorm(width), nn.Parameter(torch.randn(width))
        self.expand, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.short = nn.Conv1d(3 * width, 3 * width, 3, padding=2, groups=3 * width)
        self.phases, self.taps = nn.Linear(1, 64), nn.Linear(64, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.time = nn.Buffer(torch.linspace(0, 1, length)[:, None])
        self.window = nn.Buffer((-self.time * torch.linspace(3, 15, width)).exp() / length**0.5)

    def forward(self, x: Tensor) -> Any:
        post, pre, v = self.short(self.expand(self.norm(x)).mT)[..., : x.shape[1]].chunk(3, 1)
        weight = self.taps((14 * self.phases(self.time)).sin()) * self.window
        x = x + self.project(self.convolve(v, weight.T, pre_gate=pre, post_gate=post, skip=self.skip).mT)
        return x + self.mlp(x)


class _Bottleneck3d(nn.Sequential):
    """The block of X3D: a depthwise 3×3×3 filter between two pointwise ones."""

    def __init__(self, width: int, wide: int) -> None:
        expand, project = nn.Conv3d(width, wide, 1, bias=False), nn.Conv3d(wide, width, 1, bias=False)
        depthwise = nn.Conv3d(wide, wide, 3, padding=1, groups=wide, bias=False)
        norms = [nn.BatchNorm3d(n) for n in (wide, wide, width)]
        super().__init__(expand, norms[0], nn.ReLU(), depthwise, norms[1], nn.SiLU(), project, norms[2])

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return (x + super().forward(x)).relu()


def _video() -> nn.Module:
    layers: list[nn.Module] = []
    for before, width in ((3, 24), (24, 48), (48, 96)):
        layers += [
            nn.Conv3d(before, width, (1, 3, 3), (1, 2, 2), (0, 1, 1)),
            _Bottleneck3d(width, width * 9 // 4),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(96, 400))


def _convmixer() -> nn.Module:
    from timm.models.convmixer import ConvMixer

    return ConvMixer(768, depth=3, kernel_size=7, patch_size=7, act_layer=nn.ReLU)  # type: ignore[no-any-return]


def _vae_decoder() -> nn.Module:
    """Stable Diffusion's, less one block a level."""
    from diffusers.models.autoencoders.vae import Decoder

    levels = ("UpDecoderBlock2D",) * 4
    return Decoder(4, 3, levels, (128, 256, 512, 512), layers_per_block=1)  # type: ignore[no-any-return]


class _UNet3d(nn.Module):
    """As nnU-Net plans one: two 3×3×3 layers a stage, strides on the way down, and transposed layers up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        def layer(before: int, width: int, stride: int = 1) -> list[nn.Module]:
            norm = nn.InstanceNorm3d(width, affine=True)
            return [nn.Conv3d(before, width, 3, stride, 1), norm, nn.LeakyReLU(inplace=True)]

        def stage(before: int, width: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(*layer(before, width, stride), *layer(width, width))

        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([stage(1, widths[0]), *(stage(*step, 2) for step in steps)])
        self.widen = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in steps[::-1])
        self.up = nn.ModuleList(stage(2 * narrow, narrow) for narrow, _ in steps[::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Any:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for widen, stage, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([widen(x), skip], 1))
        return self.head(x)


def _hifigan() -> nn.Module:
    """The generator of HiFi-GAN V1. With transformers' own initialisation its signal would die out."""
    import transformers

    sizes: dict[str, Any] = {"upsample_rates": (8, 8, 2, 2), "upsample_kernel_sizes": (16, 16, 4, 4)}
    model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(normalize_before=False, **sizes))
    for layer in model.modules():
        if isinstance(layer, (nn.Conv1d, nn.ConvTranspose1d)):
            layer.reset_parameters()
    return model  # type: ignore[no-any-return]


_IMAGES = (4, 3, 224, 224)
_NO_DROPOUT: dict[str, Any] = {"conformer_conv_dropout": 0.0, "layerdrop": 0.0, "apply_spec_augment": False}
_LFM2: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 6656, "num_attention_heads": 16}
_LFM2 |= {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]}
_LFM2 |= {"vocab_size": 8, "use_cache": False}

NETWORKS = {
    # By default its residual branches would start as zeros, and no wrong value in them would show.
    "resnet18": Network(functools.partial(_timm, "resnet18", zero_init_last=False), _IMAGES),
    **{
        name: Network(functools.partial(_timm, name), _IMAGES)
        for name in ("mobilenetv3_large_100", "tf_efficientnet_b0", "convnext_tiny")
    },
    "vae_decoder": Network(_vae_decoder, (1, 4, 16, 16)),
    "unet_3d": Network(_UNet3d, (1, 1, 48, 48, 48)),
    "hifigan": Network(_hifigan, (1, 64, 80), ("first",)),
    "whisper_tiny_encoder": Network(lambda: _Hidden("Whisper", "input_features", "encoder"), (1, 80, 3000)),
    "filters_1d": Network(lambda: nn.Sequential(_Filters(512), _Filters(512)), (4, 512, 2048)),
    "w2v_bert": Network(
        lambda: _Hidden("Wav2Vec2Bert", "input_features", num_hidden_layers=2, **_NO_DROPOUT),
        (1, 400, 160),
        ("first",),
    ),
    "lfm2": Network(lambda: _Hidden("Lfm2", "inputs_embeds", **_LFM2), (1, 512, 1024), ("first",)),
    "hyena": Network(lambda: nn.Sequential(Hyena(128, 8192), Hyena(128, 8192)), (1, 8192, 128), ("first",)),
    "convmixer": Network(_convmixer, _IMAGES),
    "large_kernel": Network(
        lambda: _timm("convnext_tiny", depths=(1, 1, 1, 1), kernel_sizes=(31, 29, 27, 13)), (2, 3, 224, 224)
    ),
    "video": Network(_video, (2, 3, 8, 112, 112)),
}
