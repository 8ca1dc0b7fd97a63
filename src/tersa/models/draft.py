"""A draft: a small model, and the uncertainties that say when it must not answer."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.models.decoder import Decoder
from tersa.models.network_spec import DETECTIONS
from tersa.models.networks.base import Classifier, Network
from tersa.models.networks.detectors import Fcos
from tersa.models.outputs import OutputActivation
from tersa.models.preprocess import LUMA, Preprocess
from tersa.models.spec import DraftSpec, Scale, Spec
from tersa.models.vit import ViT
from tersa.nn.clca import patch_mean
from tersa.nn.precision import full_precision, widened

FLAT = 1e-5  # keeps logarithms and quotients finite, as for a blank image
STATISTICS = 12  # numbers that `image_statistics` gives
UNCERTAINTIES = 3  # that a new draft has: the margin, and the two guards'
DEGRADATIONS = 4  # that the detector scores: blur, darkness, compression and noise
DECODED_MAPS, COARSEST_STRIDE = (
    3,
    16,
)  # a decoder reads so many of a network's maps, and the layers after them never run
ACTIVATIONS: dict[OutputActivation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "sigmoid": torch.sigmoid,
    "log_sigmoid": F.logsigmoid,
}


class Observed(NamedTuple):
    """All that a draft computes. Each has a row per image."""

    raw: np.ndarray  # the logits, or what `finished` takes
    uncertainties: np.ndarray
    statistics: np.ndarray
    features: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, raw_width: int) -> Self:
        return cls(*np.split(rows, np.cumsum([raw_width, UNCERTAINTIES, STATISTICS]), axis=1))


class Draft(nn.Module):
    """Takes the full model's input, which `preprocess` describes. B images, C classes, F features."""

    centre: Tensor
    scale: Tensor
    basis: Tensor
    units: Tensor | None
    colour_weight: Tensor | None
    colour_bias: Tensor | None

    in_float32 = "centre", "scale", "basis", "units", "head", "detector"  # where the rest is in half precision

    def __init__(self, spec: DraftSpec, preprocess: Preprocess) -> None:
        super().__init__()
        self.spec, self.preprocess = spec, preprocess
        self.trunk: ViT | Network
        shapes: list[tuple[int, ...]]  # of the trunk's maps
        if isinstance(spec.trunk, Spec):
            with torch.device("meta"):
                self.trunk = ViT(spec.trunk)
            arch = spec.trunk.architecture
            self.width = len(spec.taps) * (1 + arch.class_token) * arch.width
            shapes = [(arch.width, *arch.grid)]
        else:
            self.trunk = Fcos(spec.trunk) if spec.trunk.detects else Classifier(spec.trunk)
            self.trunk.taps = [str(name) for name in spec.taps]
            shapes = [one.shape[1:] for one in self._used(self.trunk.blank_maps())]
            self.width = 2 * sum(shape[0] for shape in shapes)
        shapes = shapes[-DECODED_MAPS:]
        self.decoder = Decoder([shape[0] for shape in shapes], spec.classes) if spec.map else None
        self.raw_shape = (spec.classes, *shapes[0][1:]) if spec.map else (spec.classes,)
        self.raw_shape = (DETECTIONS, 6) if spec.trunk.detects else self.raw_shape
        self.raw_width = math.prod(self.raw_shape)
        self.head = nn.Linear(self.width, spec.classes) if spec.new_head else None
        self.detector = nn.Linear(STATISTICS + self.width, DEGRADATIONS)
        for weight in self.detector.parameters():  # or the same draft would not give the same file
            nn.init.zeros_(weight)
        # How the training images' features are standardised, and their principal directions.
        self.register_buffer("centre", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width))
        self.register_buffer("basis", torch.zeros(self.width, spec.directions))
        # These follow from the spec. As buffers they are on the device already, which a CUDA graph needs.
        self.rescale(spec.scale)
        change = colour_change(preprocess, spec.trunk.preprocess)
        for name, values in zip(("colour_weight", "colour_bias"), change or (None, None), strict=True):
            self.register_buffer(name, None if values is None else torch.from_numpy(values), persistent=False)

    def rescale(self, scale: Scale | None) -> None:
        self.spec = self.spec.model_copy(update={"scale": scale})
        self.register_buffer("units", torch.tensor([scale.mean, scale.std]) if scale else None, persistent=False)

    @classmethod
    def blank(cls, spec: DraftSpec, preprocess: Preprocess) -> Self:
        """Builds one to load weights into. The caller's random numbers stay as they were."""
        with torch.random.fork_rng([]):
            return cls(spec, preprocess).eval()

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The original's outputs, and (B, F) features."""
        raw, features = self.read(self.resized(pixel_values))
        return self.finished(raw), features

    @property
    def learner(self) -> nn.Module:
        """The parts that distillation trains."""
        return self.trunk if self.decoder is None else nn.Sequential(self.trunk, self.decoder)

    @property
    def new_layers(self) -> nn.Module:
        """Those of them that turn a backbone's maps into a map, or into boxes."""
        parts = (self.trunk.pyramid, self.trunk.heads) if isinstance(self.trunk, Fcos) else (self.decoder,)
        return nn.ModuleList(filter(None, parts))

    def observed(self, pixel_values: Tensor) -> Tensor:
        """Each row holds the fields of `Observed`."""
        raw, features = self.read(self.resized(pixel_values))
        uncertainties = self.uncertainties(pixel_values, raw, features)[:, :UNCERTAINTIES]
        return torch.cat([raw.flatten(1), uncertainties, image_statistics(pixel_values), features], 1)

    @property
    def observed_width(self) -> int:
        return self.raw_width + UNCERTAINTIES + STATISTICS + self.width

    def with_guards(self, weights: dict[str, Tensor]) -> Self:
        """A copy with these weights for its guards."""
        spec = self.spec.model_copy(update={"directions": weights["basis"].shape[1]})
        draft = self.blank(spec, self.preprocess)
        draft.load_state_dict(self.state_dict() | weights, assign=True)
        return draft.requires_grad_(False)

    def answering_from(self, margin: float) -> Self:
        """The same weights, with this threshold."""
        draft, limits = copy.copy(self), self.spec.limits.model_copy(update={"margin": -margin})
        draft.spec = self.spec.model_copy(update={"limits": limits})
        return draft

    def resized(self, pixel_values: Tensor) -> Tensor:
        """What the trunk starts from."""
        x = self.trunk.unwrapped(pixel_values) if isinstance(self.trunk, ViT) else pixel_values
        x = F.interpolate(x, self.spec.size, mode="bilinear")
        return x if self.colour_weight is None else F.conv2d(x, self.colour_weight, self.colour_bias)

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The raw output, and features: each tapped map's means and deviations, or a ViT's class and mean tokens."""
        if isinstance(self.trunk, Network):
            every = self.trunk.features(x)
            maps = self._used(every)
            raw = self.trunk.finish(every) if self.decoder is None else self.decoder(maps[-DECODED_MAPS:])
            return raw, torch.cat([moment for one in maps for moment in moments(one)], 1)
        arch, state, taps = self.trunk.spec.architecture, self.trunk.start(x), []
        for block in range(arch.depth):
            state = self.trunk.advance(state, block, block + 1)
            if block in self.spec.taps:
                taps += [state.x[:, : int(arch.class_token)], patch_mean(state.x, state.sizes, arch.prefix)]
        features = torch.cat(taps, 1).flatten(1)
        if self.decoder is not None:
            return self.decoder([state.x[:, arch.prefix :].mT.unflatten(2, arch.grid)]), features
        if self.head is None:
            return self.trunk.finish(state), features
        with full_precision(features):
            return self.head(features.to(self.head.weight.dtype)), features

    def raw_output(self, x: Tensor) -> Any:
        """It spares training the features, where it can. A detector's loss starts from its backbone's maps."""
        if isinstance(self.trunk, Fcos):
            return self.trunk.features(x)
        return (self.trunk(x) if self.decoder is None else self.read(x)[0]).float()

    def _used(self, maps: list[Tensor]) -> list[Tensor]:
        fine = [one for one in maps if COARSEST_STRIDE * (one.shape[2] + 1) > self.spec.size[0]]
        return fine if fine and (self.spec.map or self.spec.trunk.detects) else maps

    @property
    def box_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The power to which each column of a detector's rows is raised, and then the factor for it."""
        down, across = np.divide(self.preprocess.crop, self.spec.size)
        powers, factors = [1, 1, 1, 1, self.spec.score_power or 1, 1], [across, down, across, down, 1, 1]
        return np.array(powers, np.float32), np.array(factors, np.float32)

    def scaled(self, raw: Tensor) -> Tensor:
        """In the original's unit, before any final activation."""
        if self.units is None:
            return raw
        mean, std = self.units
        return (raw.movedim(1, -1) * std + mean).movedim(-1, 1)

    def finished(self, raw: Tensor) -> Tensor:
        """The original's output, from a raw one that may be flat."""
        if self.spec.trunk.detects:
            powers, factors = map(raw.new_tensor, self.box_units)
            return raw.reshape(-1, *self.raw_shape) ** powers * factors
        x, wanted = self.scaled(raw.reshape(-1, *self.raw_shape)), self.spec.map
        x = ACTIVATIONS[self.spec.activation](F.interpolate(x, wanted.grid, mode="bilinear") if wanted else x)
        if wanted is None:
            return x
        return x.movedim(1, 3) if wanted.layout == "channels_last" else x.reshape(-1, *wanted.shape)

    def uncertainties(self, pixel_values: Tensor, logits: Tensor, features: Tensor) -> Tensor:
        """(B, 4), in the order of `Limits`. The draft answers an image only if none is above its limit."""
        logits = widened(logits).flatten(1)
        rare = torch.zeros_like(logits[:, 0])
        if self.spec.rare:
            rare = torch.stack([logits[:, index] for index in self.spec.rare]).amax(0)
            rare = rare if self.spec.multilabel else rare - logits.amax(1)
        standard, basis = (widened(features) - self.centre) * self.scale, widened(self.basis)
        unfamiliar = (standard - standard @ basis @ basis.T).norm(dim=1)
        seen = torch.cat([image_statistics(pixel_values), widened(features)], 1)
        degraded = F.linear(seen, widened(self.detector.weight), widened(self.detector.bias)).amax(1)
        margin = -gaps(logits, self.spec.multilabel) if self.spec.decides else torch.zeros_like(unfamiliar)
        if isinstance(self.trunk, ViT):  # its logits' error grows with the residual, so a gap counts for less there
            margin = margin / (unfamiliar.square() / self.width + FLAT)
        return torch.stack([margin, unfamiliar, degraded, rare], 1)


class Observer(nn.Module):
    """A draft as a model whose rows hold the fields of `Observed`."""

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self.draft = draft

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.draft.observed(pixel_values)


def moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation."""
    maps = widened(maps)
    mean, square = (x.mean((2, 3), keepdim=True).flatten(1) for x in (maps, maps * maps))
    return mean, (F.relu(square - mean * mean) + FLAT).sqrt()


def colour_change(source: Preprocess, target: Preprocess) -> tuple[np.ndarray, np.ndarray] | None:
    """The weight and bias of a 1×1 convolution from one model's normalised pixels to another's, if they differ."""
    if (source.mean, source.std, source.bgr) == (target.mean, target.std, target.bgr):
        return None
    to_rgb = np.ones((3, 1)) if len(source.mean) == 1 else np.eye(3)[:: -1 if source.bgr else 1]
    from_rgb = LUMA[None] if len(target.mean) == 1 else np.eye(3)[:: -1 if target.bgr else 1]
    mixing, deviations = from_rgb @ to_rgb, np.array(target.std)
    weight, bias = mixing * source.std / deviations[:, None], (mixing @ source.mean - target.mean) / deviations
    return weight[:, :, None, None].astype(np.float32), bias.astype(np.float32)


def as_choices(logits: Tensor, multilabel: bool) -> Tensor:
    """Views logits as (B, decisions, options): one choice among the classes, or no and yes for each label."""
    return torch.stack([torch.zeros_like(logits), logits], -1) if multilabel else logits[:, None]


def gaps(logits: Tensor, multilabel: bool) -> Tensor:
    """Returns the first logit minus the second, in each image's closest decision."""
    first, second = as_choices(logits, multilabel).topk(2).values.unbind(-1)
    return (first - second).amin(1)


def image_statistics(pixel_values: Tensor) -> Tensor:
    """Returns (B, 12): each channel's mean, and the log of its mean difference between rows 1, 2 and 4 apart.

    They see the blur, noise and compression that the draft's smaller input hides from it.
    """
    sampled = sampled_rows(pixel_values.shape[2], pixel_values.device)
    first, *others = (widened(pixel_values.index_select(2, rows).expand(-1, 3, -1, -1)) for rows in sampled)
    contrasts = torch.cat([(other - first).abs().mean((2, 3)) for other in others], 1)
    return torch.cat([first.mean((2, 3)), (contrasts + FLAT).log()], 1)


def sampled_rows(height: int, device: torch.device | None = None) -> list[Tensor]:
    """Every fifth row, which keeps out of step with JPEG's blocks; and those 1, 2 and 4 below them."""
    return [torch.arange(gap, height + gap, 5, device=device).clamp_max(height - 1) for gap in (0, 1, 2, 4)]
