"""A detector's draft: our own FCOS, which learns the true boxes, or else the original's confident ones."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tersa.certify.budget import Budget, truth_of
from tersa.data.boxes.views import VISIBLE, turned_corners
from tersa.measure.box_matches import areas, scoring
from tersa.models.draft import Draft
from tersa.models.network_spec import BOX, LABEL, SCORE, USUAL_SCORE
from tersa.models.networks.detectors import Fcos
from tersa.tasks.box_budget import BoxBudget
from tersa.tasks.heads import Head

ALIKE = 0.7  # the mAP50 of one run on the other's boxes
FIRST_SIDES = 320, 512  # at least and at most; between them, it is half of the original's
POWERS = 0.25, 4.0


@dataclass(frozen=True)
class BoxHead(Head):
    size: tuple[int, int] = (0, 0)  # of the original's input
    min_score: float = USUAL_SCORE

    detects = True

    @property
    def longest_side(self) -> int:
        return int(np.clip(max(self.size) // 2, *FIRST_SIDES))

    @property
    def key(self) -> str:
        return f" from {self.min_score}"

    def alike(self, original: np.ndarray, other: np.ndarray, budget: BoxBudget) -> bool:
        return bool(budget.compared(original, other).mean.after.mean() >= ALIKE)

    def taught(self, original: np.ndarray, labels: np.ndarray, budget: Budget) -> np.ndarray:
        return truth_of(original, labels)

    def turned(self, target: np.ndarray, mirrored: bool, turns: int) -> np.ndarray:
        sides = np.array(self.size[::-1])
        corners = target[:, BOX].reshape(-1, 2, 2) / sides
        return _with_boxes(target, turned_corners(corners, mirrored, turns) * sides)

    def cropped(self, target: np.ndarray, start: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Its boxes become shares of the crop. One that is mostly outside is left out."""
        whole = (target[:, BOX].reshape(-1, 2, 2) - start[::-1]) / size[::-1]
        cut = _with_boxes(target, whole.clip(0, 1))
        return cut * (areas(cut) > VISIBLE * areas(whole.reshape(-1, 4)))[:, None]

    def loss(self, draft: Draft, raw: Any, targets: Tensor) -> Tensor:
        """`raw` are the backbone's maps."""
        assert isinstance(draft.trunk, Fcos)
        sides = targets.new_tensor(draft.spec.size[::-1] * 2)
        objects = [rows[rows[:, SCORE] >= self.min_score] for rows in targets]
        return draft.trunk.loss(
            raw, [{"boxes": one[:, BOX] * sides, "labels": one[:, LABEL].long()} for one in objects]
        )

    @torch.no_grad()
    def calibrate(self, draft: Draft, batches: Iterable[np.ndarray], original: np.ndarray) -> None:
        """Its scores are raised to the power at which it shows as many boxes as the original."""
        draft.spec = draft.spec.model_copy(update={"score_power": None})
        scores = np.concatenate([draft(torch.from_numpy(pixels))[0][..., SCORE].numpy().ravel() for pixels in batches])
        shown = sum(len(scoring(rows, self.min_score)) for rows in original)
        threshold = np.sort(scores)[-shown] if shown else 0
        if 0 < threshold < 1:
            power = float(np.clip(math.log(self.min_score) / math.log(threshold), *POWERS))
            draft.spec = draft.spec.model_copy(update={"score_power": round(power, 3)})


def _with_boxes(rows: np.ndarray, corners: np.ndarray) -> np.ndarray:
    return np.concatenate([corners.reshape(-1, 4), rows[:, SCORE:]], 1, dtype=rows.dtype)
