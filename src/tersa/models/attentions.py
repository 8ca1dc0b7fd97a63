"""Every attention by name, and how it is built in each place where it can go."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from tersa.errors import TersaError, first_line
from tersa.models.checked import checked
from tersa.models.sequence import attentions as in_sequence
from tersa.models.sequence.spec import PIXEL_MODEL, Mixing
from tersa.nn.csat.layer import CompressedSensingAttention
from tersa.nn.local_global import LocalGlobalAttention
from tersa.nn.maps import OnMap
from tersa.nn.multi_head import MultiHeadAttention
from tersa.nn.reuse import OwnMapsAttention, ReuseAblation, ReuseAttention
from tersa.nn.shuffle import ShuffleAttention

Build = Callable[..., Any]
Use = Literal["layer", "block", "uniform", "vit", "sequence"]

NO_ATTENTION = "none"

USES = {
    "layer": "a layer to bench",
    "block": "a block at a CNN's end",
    "uniform": "UniForm's own attention",
    "vit": "a ViT's attention",
    "sequence": f"the attention of a language model or {PIXEL_MODEL}",
}


@dataclass(frozen=True)
class Attention:
    description: str
    layer: Build | None = None  # from the width and the heads; takes a sequence
    block: Build | None = None  # from the channels and the heads; takes a map
    uniform: Build | None = None  # from the width, the heads and a window's `span`
    sequence: Build | None = None  # from a `Place`
    vit: Build | None = None  # from a `VitPlace`


class VitPlace(NamedTuple):
    """A block of a ViT, whose tokens are a prefix and then a grid of patches."""

    width: int
    heads: int
    prefix: int
    grid: tuple[int, int]
    mixing: Mixing
    number: int


def _reuse_in_vit(place: VitPlace, layer: Build = ReuseAttention, **options: bool) -> nn.Module:
    return layer(place.width, place.heads, prefix=place.prefix, grid=place.grid, **options)


def _csat_in_vit(place: VitPlace) -> nn.Module:
    mixing = place.mixing
    options: dict[str, Any] = {"phi": mixing.phi, "decoder": mixing.decoder, "steps": mixing.decoder_steps}
    return CompressedSensingAttention(place.width, place.heads, mixing.measurements, seed=place.number, **options)


def _ablation(description: str, **options: Any) -> Attention:
    return Attention(
        description,
        uniform=partial(ReuseAblation, **options),
        vit=partial(_reuse_in_vit, layer=ReuseAblation, **options),
    )


class _Residual(MultiHeadAttention):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _from_timm(name: str, channels: int, _: int) -> nn.Module | None:
    from timm.layers import create_attn  # importing timm imports UniForm, and so this file

    return create_attn(name, channels)


def _shuffle(channels: int, _: int) -> nn.Module:
    return ShuffleAttention(channels, math.gcd(channels // 2, 8))


ATTENTIONS = {
    "reuse": Attention(
        "Reuse Attention; UniForm's own.",
        ReuseAttention,
        uniform=ReuseAttention,
        sequence=in_sequence.Reuse,
        vit=_reuse_in_vit,
    ),
    "reuse-unshared": _ablation("The same, with a map per head.", shared=False),
    "reuse-unfiltered": _ablation("The same, with no value filters.", filtered=False),
    "reuse-unshared-unfiltered": _ablation("Both of those changes.", shared=False, filtered=False),
    "reuse-no-map": Attention("Only its filters and projection.", uniform=partial(ReuseAblation, attending=False)),
    "mha": Attention("Plain multi-head attention.", MultiHeadAttention, _Residual, OwnMapsAttention, in_sequence.Full),
    "csat": Attention(
        "Compressed-sensing attention.", CompressedSensingAttention, sequence=in_sequence.Csat, vit=_csat_in_vit
    ),
    "linformer": Attention("Linformer's learned mixtures of all positions.", sequence=in_sequence.Linformer),
    "performer": Attention("Performer's positive random features.", sequence=in_sequence.Kernelised),
    "window": Attention("A sliding window of the latest tokens.", sequence=in_sequence.Sliding),
    "local-global": Attention("Local-Global Attention.", block=LocalGlobalAttention),
    "local": Attention("The same, with no global branch.", block=partial(LocalGlobalAttention, global_kernel=None)),
    "global": Attention("The same, with no local branches.", block=partial(LocalGlobalAttention, local_kernels=())),
    "local-global-fixed": Attention("The same, with α fixed.", block=partial(LocalGlobalAttention, learn_alpha=False)),
    "se": Attention("Squeeze-and-Excitation.", block=partial(_from_timm, "se")),
    "cbam": Attention("The Convolutional Block Attention Module.", block=partial(_from_timm, "cbam")),
    "eca": Attention("Efficient Channel Attention.", block=partial(_from_timm, "eca")),
    "shuffle": Attention("Shuffle Attention.", block=_shuffle),
}
# Saved files, and study files, have these names for mha.
SAVED_NAMES = {("mha", "block"): "mhsa", ("mha", "sequence"): "full"}
BUILT_IN = frozenset({*ATTENTIONS, *SAVED_NAMES.values(), NO_ATTENTION})


def register_attention(name: str, layer: Build, *, takes: Literal["sequences", "maps"] = "sequences") -> None:
    """Makes your own layer known to `train`, `study`, `bench` and `create_model`, under `name`.

    `layer(dim, num_heads)` must give a module whose output has its input's shape. On sequences (B, N, dim), that is
    added to the input. On maps (B, dim, H, W), it takes the input's place, at a CNN's end.
    """
    if isinstance(layer, nn.Module) or not callable(layer):
        raise TersaError(f"The attention {name!r} must be a class or a function of (dim, num_heads), not an instance.")
    if name in BUILT_IN:
        raise TersaError(
            f"{name!r} is one of Tersa's own attentions, and saved models rely on it. Choose another name."
        )
    description = (layer.__doc__ or "").partition("\n")[0]
    if takes == "maps":
        ATTENTIONS[name] = Attention(description, block=layer)
    elif takes == "sequences":
        ATTENTIONS[name] = Attention(
            description,
            layer,
            block=lambda channels, heads: OnMap(layer(channels, heads), residual=True),
            uniform=lambda width, heads, span: OnMap(layer(width, heads)),
            vit=lambda place: layer(place.width, place.heads),
        )
    else:
        raise TersaError(f"A layer takes 'sequences' or 'maps', not {takes!r}.")


@cache
def _register_installed() -> None:
    for entry in entry_points(group="tersa.attentions"):
        try:
            layer = entry.load()
        except (ImportError, AttributeError) as error:
            raise TersaError(f"The layer {entry.value} does not load: {first_line(error)}. Reinstall it.") from error
        register_attention(entry.name, layer, takes="maps" if "maps" in entry.extras else "sequences")


def all_attentions() -> dict[str, Attention]:
    """Returns every attention by name, those of installed packages too."""
    _register_installed()
    return ATTENTIONS


def builders(use: Use) -> dict[str, Build]:
    """Returns how to build each attention for this use, by the names that saved files have."""
    found = {
        SAVED_NAMES.get((name, use), name): getattr(attention, use) for name, attention in all_attentions().items()
    }
    return {name: build for name, build in found.items() if build}


def saved_name(name: str, *uses: Use) -> str:
    """What saved files call this attention, in the first of the uses that it has."""
    if any(name in builders(use) for use in uses):
        return name
    for use in uses:
        if getattr(ATTENTIONS.get(name), use, None):
            return SAVED_NAMES.get((name, use), name)
    choices = ", ".join(known for known, one in ATTENTIONS.items() if any(getattr(one, use) for use in uses))
    if name not in ATTENTIONS:
        raise TersaError(f"There is no attention named {name!r}. Choose one of: {choices}; or register your own first.")
    own = " or ".join(text for use, text in USES.items() if getattr(ATTENTIONS[name], use))
    raise TersaError(f"{name!r} can be {own}. For this model, choose one of: {choices}.")


def checked_mixing(options: Mapping[str, Any]) -> Mixing:
    """Checks the options of a sequence model's attention."""
    mixing = checked(Mixing, options)
    return mixing.model_copy(update={"attention": saved_name(mixing.attention, "sequence")})


def sequence_attention(place: in_sequence.Place) -> in_sequence.Attention:
    """Builds a sequence model's attention for this place."""
    return builders("sequence")[saved_name(place.mixing.attention, "sequence")](place)


def vit_attention(place: VitPlace) -> nn.Module:
    """Builds what takes the place of a ViT's own attention."""
    return builders("vit")[saved_name(place.mixing.attention, "vit")](place)
