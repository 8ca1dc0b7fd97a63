"""The strong augmentation that long runs on large data need."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandAugment

from tersa.data.augment import PictureViews


@dataclass(frozen=True)
class RandAugmented(PictureViews):
    """Two random operations on each view (arXiv 1909.13719)."""

    magnitude: int

    def picture(self, index: int, view: int) -> np.ndarray:
        picture = super().picture(index, view)
        if not (view and self.magnitude):
            return picture
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(np.random.default_rng([view, index, 1]).integers(2**62)))
            change = RandAugment(magnitude=self.magnitude, interpolation=InterpolationMode.BILINEAR, fill=128)
            return np.asarray(change(Image.fromarray(picture)))


def mixed(pixels: Tensor, labels: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Each image with some of its neighbour: blended (mixup, arXiv 1710.09412) or as a patch (CutMix, 1905.04899)."""
    share = torch.full_like(pixels[0, 0], part := random.random())
    if random.integers(2):
        sides = [round(side * part**0.5) for side in share.shape]
        top, left = (random.integers(whole - side + 1) for whole, side in zip(share.shape, sides, strict=True))
        share.zero_()[top : top + sides[0], left : left + sides[1]] = 1
    return pixels.lerp(pixels.roll(1, 0), share), labels.lerp(labels.roll(1, 0), share.mean())
