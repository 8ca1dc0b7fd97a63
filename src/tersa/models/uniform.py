"""The UniForm backbones (arXiv 2412.02344): EfficientViT's frame around Reuse Attention. They register with timm."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timm.layers import SqueezeExcite
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.attentions import builders, saved_name
from tersa.nn.convolutions import ConvNorm
from tersa.nn.maps import Windows, window_size
from tersa.nn.reuse import OffsetAttention

WINDOW = 7


@dataclass(frozen=True)
class Size:
    widths: tuple[int, int, int]
    depths: tuple[int, int, int]
    heads: tuple[int, int, int]


SIZES = {
    "uniform_t": Size((64, 128, 192), (1, 2, 2), (4, 4, 4)),
    "uniform_s": Size((128, 144, 192), (1, 2, 2), (4, 4, 4)),
    "uniform_m": Size((128, 240, 320), (1, 2, 3), (4, 3, 4)),
    "uniform_l": Size((192, 288, 384), (1, 2, 3), (3, 3, 4)),
}


class UniForm(nn.Module):
    """(B, 3, H, W) pixels of any size in, logits out. Its three stages have strides of 16, 32 and 64."""

    def __init__(
        self, size: Size, num_classes: int = 1000, in_chans: int = 3, attention: str = "reuse", drop_rate: float = 0.0
    ) -> None:
        super().__init__()
        self.attention = saved_name(attention, "uniform")
        build = builders("uniform")[self.attention]
        stem = [in_chans, *(size.widths[0] // part for part in (8, 4, 2, 1))]
        layers = [layer for step in range(4) for layer in (ConvNorm(stem[step], stem[step + 1], 3, 2), nn.ReLU())]
        self.stem, self.stages = nn.Sequential(*layers[:-1]), nn.Sequential()
        for index, (width, depth, heads) in enumerate(zip(size.widths, size.depths, size.heads, strict=True)):
            blocks = [_block(width, build(width, heads, span=WINDOW)) for _ in range(depth)]
            self.stages.append(nn.Sequential(*([_downsample(size.widths[index - 1], width)] if index else []), *blocks))
        self.feature_info = [
            {"num_chs": width, "reduction": 16 << index, "module": f"stages.{index}"}
            for index, width in enumerate(size.widths)
        ]
        self.num_features = self.head_hidden_size = size.widths[-1]
        self.drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        return self.stages(self.stem(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = self.drop(x.mean((2, 3)))
        return pooled if pre_logits else self.head(pooled)

    def get_classifier(self) -> nn.Module:
        return getattr(self.head, "linear", self.head)

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head: nn.Module = _Head(self.num_features, num_classes) if num_classes else nn.Identity()


class _Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(width), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.norm(x))

    @torch.no_grad()
    def fuse(self) -> nn.Linear:
        shift, unit = self.norm.eval()(
            torch.tensor([[0.0], [1.0]]).to(self.linear.weight).expand(2, self.norm.num_features)
        )
        self.linear.bias.add_(self.linear.weight @ shift)
        self.linear.weight.mul_(unit - shift)
        return self.linear


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _ResidualDepthwise(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter = ConvNorm(width, width, 3, groups=width, gain=0)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.filter(x)

    @torch.no_grad()
    def fuse(self) -> nn.Conv2d:
        """The residual becomes the kernel's centre."""
        conv = self.filter.fuse()
        conv.weight[..., 1, 1] += 1
        return conv


class InWindows(nn.Module):
    """Residual attention within windows."""

    def __init__(self, attention: OffsetAttention) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, x: Tensor) -> Tensor:
        windows = _windows(x)
        return x + windows.join(self.attention(windows.split(x)))

    def received(self, x: Tensor) -> Tensor:
        windows = _windows(x)
        return windows.join(self.attention.received(windows.split(x))[:, None])[:, 0]


def _windows(x: Tensor) -> Windows:
    height, width = x.shape[2:]
    return Windows(height, width, window_size(height, width, WINDOW))


def _filter_and_ffn(width: int) -> list[nn.Module]:
    ffn = _Residual(ConvNorm(width, 2 * width), nn.ReLU(), ConvNorm(2 * width, width, gain=0))
    return [_ResidualDepthwise(width), ffn]


def _block(width: int, attention: OffsetAttention) -> nn.Module:
    return nn.Sequential(*_filter_and_ffn(width), InWindows(attention), *_filter_and_ffn(width))


def _downsample(width: int, new_width: int) -> nn.Module:
    wide = 4 * width
    merge = ConvNorm(width, wide), nn.ReLU(), ConvNorm(wide, wide, 3, 2, wide), nn.ReLU(), SqueezeExcite(wide, 1 / 4)
    return nn.Sequential(*_filter_and_ffn(width), *merge, ConvNorm(wide, new_width), *_filter_and_ffn(new_width))


# timm's registry reads this name.
default_cfgs = generate_default_cfgs(
    {name: {"interpolation": "bilinear", "first_conv": "stem.0.conv", "classifier": "head.linear"} for name in SIZES}
)


def _create(name: str, pretrained: bool = False, out_indices: tuple[int, ...] = (0, 1, 2), **options: Any) -> nn.Module:
    if pretrained:
        raise TersaError(f"{name} has no pretrained weights. Train it with `tersa train`.")
    features = {"flatten_sequential": True, "out_indices": out_indices}
    return build_model_with_cfg(partial(UniForm, SIZES[name]), name, False, feature_cfg=features, **options)


for _name in SIZES:
    _entry: Any = partial(_create, _name)
    _entry.__name__, _entry.__module__ = _name, __name__
    globals()[_name] = register_model(_entry)
