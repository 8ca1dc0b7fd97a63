"""What a draft gives for each task, and how it learns that. Of the tasks' modules, only this one imports torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.certify.budget import Budget, DecisionBudget, is_known, presumed
from tersa.data.augment import turned
from tersa.measure.overlap import Overlap
from tersa.models.draft import ACTIVATIONS, Draft, as_choices
from tersa.models.outputs import OutputActivation, as_logits
from tersa.models.spec import MapShape, Scale

TEMPERATURE = 2.0
LOGIT_WEIGHT = 0.25  # of the logits' squared error, which keeps them on the original's scale
SAME_ANSWER = 0.85  # the share of the images on which two runs that are alike give the same answer
ALIKE = 0.5  # their R², or their classes' IoU
BALANCED_WEIGHT = 0.1  # of each class's own cross-entropy. Once a small class is never given, its IoU has no gradient.
RAREST, LOGIT_SPREAD = 1e-3, 2.0  # of a new draft's classes
LABEL_WEIGHT = 0.8  # of a true mask or value in what is learnt, beside the original's


@dataclass(frozen=True)
class Head:
    """Its targets are the original's outputs as the budget sees them, with a row for each image."""

    outputs: int  # for an image, or for each position of a map
    map: MapShape | None = None
    cell: int = 1  # the pixels from one position of a target map to the next
    activation: OutputActivation | None = None  # that the draft must end in itself

    smallest_crop: ClassVar[float] = 0.8  # of each side of a view
    detects: ClassVar[bool] = False

    @property
    def dense(self) -> bool:
        """Whether it says what is where in a picture."""
        return bool(self.map) or self.detects

    @property
    def key(self) -> str:
        """Whatever else a draft's training depends on."""
        return ""

    @property
    def longest_side(self) -> int:
        """Of the largest draft's picture."""
        return 256 if self.map else 160

    @property
    def batch(self) -> int:
        """Each map holds many examples."""
        return 8 if self.dense else 32

    @property
    def fields(self) -> dict[str, Any]:
        """Those of a draft's spec."""
        return {"classes": self.outputs, "map": self.map, "activation": self.activation}

    def mixes(self, labelled: bool) -> bool:
        """Whether the original labels mixed views. Beside true labels, they would teach its errors."""
        return not (labelled or self.dense)

    def scale(self, original: np.ndarray) -> Scale | None:
        """What a new draft's outputs get, so that it learns numbers near zero."""
        return None

    def alike(self, original: np.ndarray, other: np.ndarray, budget: Any) -> bool:
        """Whether two runs give about the same answers."""
        raise NotImplementedError

    def knows(self, original: np.ndarray, other: np.ndarray, budget: Any) -> bool:
        """Whether another model has the original's outputs already."""
        return self.alike(original, other, budget)

    def taught(self, original: np.ndarray, labels: np.ndarray, budget: Any) -> np.ndarray:
        """The targets for images of which some have labels."""
        raise NotImplementedError

    def loss(self, draft: Draft, raw: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def turned(self, target: np.ndarray, mirrored: bool, turns: int) -> np.ndarray:
        """The target of a picture that is mirrored and turned."""
        return turned(target, mirrored, turns) if self.map else target

    def cropped(self, target: np.ndarray, start: np.ndarray, size: np.ndarray) -> np.ndarray:
        """The target of a part of a picture. Both are in cells, down and across."""
        return target[tuple(map(slice, start, start + size))] if self.map else target

    def calibrate(self, draft: Draft, batches: Iterable[np.ndarray], original: np.ndarray) -> None:
        """Brings a finished draft's outputs for these pixels to the original's scale, if training has not."""

    def _on_grid(self, maps: Tensor, targets: Tensor) -> Tensor:
        """Resizes a draft's maps to the targets' positions, through the output's own if those are coarser."""
        assert self.map is not None
        coarser = np.minimum(maps.shape[2:], self.map.grid).tolist()
        return F.interpolate(F.interpolate(maps, coarser, mode="bilinear"), targets.shape[1:3], mode="bilinear")


@dataclass(frozen=True)
class LogitHead(Head):
    multilabel: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        return super().fields | {"multilabel": self.multilabel}

    def alike(self, original: np.ndarray, other: np.ndarray, budget: DecisionBudget) -> bool:
        return bool((budget.gaps(original, other) > 0).mean() >= SAME_ANSWER)

    def knows(self, original: np.ndarray, other: np.ndarray, budget: DecisionBudget) -> bool:
        """It does if it gives the original's answers far more often than a guess would."""
        commonest = max((budget.gaps(original, np.broadcast_to(row, other.shape)) > 0).mean() for row in original)
        return bool((budget.gaps(original, other) > 0).mean() > (1 + commonest) / 2)

    def taught(self, original: np.ndarray, labels: np.ndarray, budget: DecisionBudget) -> np.ndarray:
        """Moves the logits, where they need it, until they give each label with their usual margin."""
        margin = np.median(budget.gaps(original, original))
        if self.multilabel:
            moved = [original.clip(min=margin), original.clip(max=-margin)]
            return np.select([labels == 1, labels == 0], moved, original)
        own = labels[:, None] == np.arange(original.shape[1])
        rivals = np.where(own, -np.inf, original).max(1, keepdims=True)
        return np.where(own, np.maximum(original, rivals + margin), original).astype(original.dtype)

    def loss(self, draft: Draft, raw: Tensor, targets: Tensor) -> Tensor:
        return distillation_loss(raw, targets, self.multilabel)


class ValueHead(Head):
    @property
    def smallest_crop(self) -> float:  # type: ignore[override]
        """A crop would change a count or an area."""
        return Head.smallest_crop if self.map else 1.0

    @property
    def fields(self) -> dict[str, Any]:
        return super().fields | {"scale": Scale(mean=(0.0,) * self.outputs, std=(1.0,) * self.outputs)}

    def scale(self, original: np.ndarray) -> Scale:
        values = as_logits(original, self.activation).reshape(-1, self.outputs).astype(np.float64)
        return Scale(mean=values.mean(0).tolist(), std=values.std(0).tolist())

    def alike(self, original: np.ndarray, other: np.ndarray, budget: Budget) -> bool:
        before, after = original.reshape(-1, self.outputs), other.reshape(-1, self.outputs)
        return bool((((after - before) ** 2).mean(0) <= (1 - ALIKE) * before.var(0)).all())

    def taught(self, original: np.ndarray, labels: np.ndarray, budget: Budget) -> np.ndarray:
        return original + LABEL_WEIGHT * (presumed(original, labels) - original)

    def loss(self, draft: Draft, raw: Tensor, targets: Tensor) -> Tensor:
        """Huber's, in deviations of each output."""
        assert draft.spec.scale is not None
        values = ACTIVATIONS[self.activation](draft.scaled(raw))
        values = self._on_grid(values, targets).movedim(1, 3) if self.map else values
        spread = 1.0 if self.activation else raw.new_tensor(draft.spec.scale.std).clamp_min(1e-12)
        return F.huber_loss((values - targets) / spread, torch.zeros_like(targets))


class MaskHead(Head):
    def scale(self, original: np.ndarray) -> Scale:
        """It starts at each class's share. From even odds, it would learn that no feature speaks for a small class."""
        pixels = np.bincount(original.astype(np.intp).ravel(), minlength=max(self.outputs, 2))
        logits = np.log(pixels / pixels.sum() + RAREST)
        return Scale(mean=(logits - logits[0])[-self.outputs :].tolist(), std=(LOGIT_SPREAD,) * self.outputs)

    def alike(self, original: np.ndarray, other: np.ndarray, budget: Budget) -> bool:
        """By the harmonic mean, which one class can spoil, as a left eye does in a mirror."""
        overlap = Overlap.of(original, other, max(self.outputs, 2))
        overlap = overlap.only(overlap.expected[0] > original[0].size / 100)
        return bool((overlap.union / np.maximum(overlap.shared, 1)).mean() <= 1 / ALIKE)

    def taught(self, original: np.ndarray, labels: np.ndarray, budget: Budget) -> np.ndarray:
        """Each position gets two classes: the true one where that is known, and the original's."""
        return np.stack([np.where(is_known(labels), labels, original), original], -1)

    def loss(self, draft: Draft, raw: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy, plus one minus a soft mean IoU, in which a small class counts as much as a large one."""

        def by_class(values: Tensor) -> Tensor:
            return raw.new_zeros(len(pixels)).index_add(0, true.flatten(), values.flatten())[pixels > 0]

        logits = self._on_grid(draft.scaled(raw), targets)
        logits = torch.cat([torch.zeros_like(logits), logits], 1) if self.outputs == 1 else logits
        log_chances = logits.log_softmax(1)
        true, original = targets.long().reshape(len(raw), 1, *logits.shape[2:], -1)[..., [0, -1]].unbind(-1)
        of_true, of_original = log_chances.gather(1, true), log_chances.gather(1, original)
        entropy = -torch.lerp(of_original, of_true, LABEL_WEIGHT).mean()
        pixels = true.flatten().bincount(minlength=logits.shape[1])
        expected, found, shared = (
            pixels[pixels > 0],
            log_chances.exp().sum((0, 2, 3))[pixels > 0],
            by_class(of_true.exp()),
        )
        balanced = -(by_class(of_true) / expected).mean()
        return entropy + BALANCED_WEIGHT * balanced + 1 - (shared / (expected + found - shared)).mean()


def distillation_loss(logits: Tensor, targets: Tensor, multilabel: bool = False) -> Tensor:
    """Returns the KL divergence from the original, plus a share of the logits' squared error."""
    ours, theirs = (as_choices(values / TEMPERATURE, multilabel).log_softmax(-1) for values in (logits, targets))
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    errors = logits - targets
    if not multilabel:  # adding one number to all classes changes no answer
        errors = errors - errors.mean(-1, keepdim=True)
    return TEMPERATURE**2 * divergence + LOGIT_WEIGHT * errors.square().mean()
