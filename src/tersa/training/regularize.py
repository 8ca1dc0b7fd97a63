"""What a classifier can learn from beside its labels: RandAugment, mixup and CutMix, and a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandAugment

from tersa.data.augment import PictureViews
from tersa.data.classes import ClassNames
from tersa.errors import TersaError
from tersa.kinds import resolve
from tersa.models.outputs import as_logits, check_finite
from tersa.models.preprocess import Preprocess
from tersa.tasks import find_task
from tersa.training.cluster import Cluster

TEACHER_SHARE = 0.5  # of the target; the label is the rest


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
    """Blends each image with its neighbour (mixup, arXiv 1710.09412), or pastes in a patch (CutMix, 1905.04899)."""
    part = random.random()
    share = torch.full_like(pixels[0, 0], part)
    if random.integers(2):
        sides = [round(side * part**0.5) for side in share.shape]
        top, left = (random.integers(whole - side + 1) for whole, side in zip(share.shape, sides, strict=True))
        share.zero_()[top : top + sides[0], left : left + sides[1]] = 1
    return pixels.lerp(pixels.roll(1, 0), share), labels.lerp(labels.roll(1, 0), share.mean())


class Teacher:
    """Knowledge distillation from a trained classifier."""

    def __init__(self, name: str, classes: Sequence[str], cluster: Cluster) -> None:
        kind = resolve(name, for_inference=True)
        self.runner = kind.runner(1, str(cluster.device), cluster.threads)
        self.identity = kind.given.manifest.sha256 if kind.given.manifest else kind.name
        known = ClassNames(find_task(self.runner.spec).classes or ())
        if unknown := [label for label in classes if known.index(label) is None]:
            raise TersaError(
                f"The teacher {name} does not classify {unknown[0]!r}. Train it on this data first, with "
                f"`tersa train {name} DATA -o teacher`, and pass that folder."
            )
        self.outputs = np.array([known.index(label) for label in classes], np.int64)

    def targets(self, pixels: Tensor, preprocess: Preprocess, labels: Tensor) -> Tensor:
        """Mixes its probabilities for the student's own view into `labels`, which are (B, classes)."""
        own = self.runner.spec.preprocess
        mean, std, own_mean, own_std = (
            pixels.new_tensor(values)[:, None, None] for values in (preprocess.mean, preprocess.std, own.mean, own.std)
        )
        pixels = F.interpolate((pixels * std + mean - own_mean) / own_std, own.crop, mode="bilinear", antialias=True)
        outputs = self.runner.run(pixels.contiguous().cpu().numpy())
        logits = torch.from_numpy(as_logits(outputs, self.runner.spec.activation)[:, self.outputs])
        check_finite(logits, "The teacher's output")
        return torch.lerp(labels, logits.to(labels).softmax(-1), TEACHER_SHARE)
