"""A cheap draft that answers the images it is sure of, and the full model for the rest."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.models.spec import DraftSpec, Spec
from tersa.models.vit import ViT
from tersa.nn.clca import patch_mean
from tersa.nn.precision import full_precision, widened

FLAT = 1e-5  # keeps logarithms and quotients finite, as for a blank image
STATISTICS = 12  # numbers that `image_statistics` gives
DEGRADATIONS = 4  # that the detector scores: blur, darkness, compression and noise


class Draft(nn.Module):
    """Takes the full model's input. B images, C classes, F features."""

    centre: Tensor
    scale: Tensor
    basis: Tensor

    def __init__(self, spec: DraftSpec) -> None:
        super().__init__()
        self.spec, self.trunk = spec, ViT(spec.trunk)
        self.head = nn.Linear(spec.features, spec.classes) if spec.new_head else None
        self.detector = nn.Linear(STATISTICS + spec.features, DEGRADATIONS)
        # How the training images' features are standardised, and their principal directions.
        self.register_buffer("centre", torch.zeros(spec.features))
        self.register_buffer("scale", torch.ones(spec.features))
        self.register_buffer("basis", torch.zeros(spec.features, spec.directions))

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """(B, C) logits, and (B, F) features: each tapped block's class token, if there is one, and patch mean."""
        trunk, arch = self.trunk, self.spec.trunk.architecture
        state, taps = trunk.start(self.resized(pixel_values)), []
        for block in range(arch.depth):
            state = trunk.advance(state, block, block + 1)
            if block in self.spec.taps:
                taps += [state.x[:, : int(arch.class_token)], patch_mean(state.x, state.sizes, arch.prefix)]
        features = torch.cat(taps, 1).flatten(1)
        if self.head is None:
            return trunk.finish(state), features
        with full_precision(features):
            return self.head(features.to(self.head.weight.dtype)), features

    def resized(self, pixel_values: Tensor) -> Tensor:
        """What the trunk starts from."""
        return F.interpolate(
            self.trunk.unwrapped(pixel_values), self.spec.trunk.architecture.image_size, mode="bilinear"
        )

    def doubts(self, pixel_values: Tensor, logits: Tensor, features: Tensor) -> Tensor:
        """(B, 4), in the order of `Limits`. The draft answers an image only if none is above its limit."""
        logits = widened(logits)
        first, second = as_choices(logits, self.spec.multilabel).topk(2).values.unbind(-1)
        rare = torch.zeros_like(logits[:, 0])
        if self.spec.rare:
            rare = logits[:, list(self.spec.rare)].amax(1) - (0 if self.spec.multilabel else first[:, 0])
        standard, basis = (widened(features) - self.centre) * self.scale, widened(self.basis)
        unfamiliar = (standard - standard @ basis @ basis.T).norm(dim=1)
        degraded = self.detector(torch.cat([image_statistics(pixel_values).to(features.dtype), features], 1)).amax(1)
        # The logits' error grows with the features' residual, so a gap between them counts for less there.
        margin = (second - first).amax(1) / (unfamiliar.square() / self.spec.features + FLAT)
        return torch.stack([margin, unfamiliar, degraded, rare], 1)


def as_choices(logits: Tensor, multilabel: bool) -> Tensor:
    """(B, decisions, options): one decision among the classes or, for each label, one between no and yes."""
    return torch.stack([torch.zeros_like(logits), logits], -1) if multilabel else logits[:, None]


def image_statistics(pixel_values: Tensor) -> Tensor:
    """(B, 12): per channel, the mean; and the logarithm of the mean difference between rows 1, 2 and 4 apart.

    They see the blur, noise and compression that the draft's smaller input hides from it.
    """
    first, *others = (
        widened(pixel_values[:, :, rows].expand(-1, 3, -1, -1)) for rows in sampled_rows(pixel_values.shape[2])
    )
    contrasts = torch.cat([(other - first).abs().mean((2, 3)) for other in others], 1)
    return torch.cat([first.mean((2, 3)), (contrasts + FLAT).log()], 1)


def sampled_rows(height: int) -> list[list[int]]:
    """Every fifth row, which keeps out of step with JPEG's blocks; and those 1, 2 and 4 below them."""
    return [[min(row + gap, height - 1) for row in range(0, height, 5)] for gap in (0, 1, 2, 4)]


class Cascade(nn.Module):
    """(B, 3, H, W) pixels in, logits out. Only the rows that the draft doubts go through the fallback."""

    def __init__(self, draft: Draft, fallback: ViT) -> None:
        super().__init__()
        self.draft, self.fallback = draft, fallback
        self.spec = fallback.spec.model_copy(update={"draft": draft.spec})
        self.preprocess, self.labels = fallback.preprocess, fallback.labels
        self.eval()

    @classmethod
    def from_weights(cls, spec: Spec, weights: dict[str, Tensor]) -> Self:
        assert spec.draft is not None
        with torch.device("meta"):
            model = cls(Draft(spec.draft), ViT(spec.model_copy(update={"draft": None})))
        model.load_state_dict(weights, assign=True)
        return model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.route(pixel_values)[0]

    def route(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and whether the draft gave each row."""
        self.preprocess.check_batch(pixel_values.shape)
        logits, features = self.draft(pixel_values)
        doubts = self.draft.doubts(pixel_values, logits, features)
        drafted = (doubts <= doubts.new_tensor(self.draft.spec.limits.values)).all(1)
        if not drafted.all():
            logits = logits.index_put((~drafted,), self.fallback(pixel_values[~drafted]).to(logits.dtype))
        return logits, drafted
