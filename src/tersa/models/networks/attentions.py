"""The attention blocks that can be put at the end of a backbone, by name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from timm.layers import EcaModule, SEModule
from timm.layers.cbam import CbamModule
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.sequence.attentions import ATTENTIONS
from tersa.models.sequence.spec import PIXEL_MODEL
from tersa.models.uniform import MIXERS, SIZES
from tersa.nn.local_global import LocalGlobalAttention
from tersa.nn.multi_head import MultiHeadAttention
from tersa.nn.shuffle import ShuffleAttention

HEADS = 8  # or as many of them as divide the channels


@dataclass(frozen=True)
class Block:
    description: str
    build: Callable[[int, int], nn.Module]  # from the channels and the heads


class _SelfAttention(MultiHeadAttention):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


BLOCKS = {
    "local-global": Block("Local-Global Attention.", LocalGlobalAttention),
    "local": Block("The same, with no global branch.", partial(LocalGlobalAttention, global_kernel=None)),
    "global": Block("The same, with no local branches.", partial(LocalGlobalAttention, local_kernels=())),
    "local-global-fixed": Block("The same, with both α held at 0.5.", partial(LocalGlobalAttention, learn_alpha=False)),
    "mhsa": Block("Residual multi-head self-attention over the whole map.", _SelfAttention),
    "se": Block("Squeeze-and-Excitation.", lambda channels, _: SEModule(channels)),
    "cbam": Block("The Convolutional Block Attention Module.", lambda channels, _: CbamModule(channels)),
    "eca": Block("Efficient Channel Attention.", lambda channels, _: EcaModule(channels)),
    "shuffle": Block("Shuffle Attention.", lambda channels, _: ShuffleAttention(channels, math.gcd(channels // 2, 8))),
}


def check_attention(name: str | None, backbone: str | None = None) -> None:
    every = dict.fromkeys(["none", *MIXERS, *BLOCKS, *ATTENTIONS])
    if name is None or (backbone is None and name in every):
        return
    if name not in every:
        raise TersaError(f"There is no attention named {name!r}. Choose one of: {', '.join(every)}.")
    if backbone == PIXEL_MODEL:
        if name not in ATTENTIONS:
            raise TersaError(f"{backbone} has no attention {name!r}. Choose one of: {', '.join(ATTENTIONS)}.")
        return
    if name in ATTENTIONS and name not in MIXERS:
        raise TersaError(f"{name!r} is for language models and {PIXEL_MODEL}. Choose one of: {', '.join(BLOCKS)}.")
    if name in MIXERS and backbone not in SIZES:
        raise TersaError(f"{name!r} sets UniForm's own attention. For {backbone}, choose one of: {', '.join(BLOCKS)}.")


def build_block(name: str, channels: int) -> nn.Module:
    return BLOCKS[name].build(channels, math.gcd(channels, HEADS))
