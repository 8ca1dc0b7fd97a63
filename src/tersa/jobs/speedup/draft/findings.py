"""What the report says of a draft: its shape, whom it answers, and what would make it better."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tersa.jobs.speedup.selection import Selection
from tersa.jobs.speedup.verify import Verified
from tersa.measure.intervals import share_estimate

CURVE_POINTS = 60


@dataclass(frozen=True)
class DraftFindings:
    selection: Selection
    verified: Verified

    def figures(self) -> dict[str, Any] | None:
        draft, drafted = self.verified.trial.plan.draft, self.selection.draft
        if draft is None or drafted is None:
            return None
        return drafted.about | {
            "gmacs": draft.gmacs,
            "threshold": -draft.limit,
            "share": asdict(share_estimate(self.verified.drafted)),
            "guarded": float(np.isinf(self.selection.doubts).mean()),
            "curve": self.curve(),
        }

    def notes(self, min_speedup: float | None) -> list[str]:
        if self.verified.trial.plan.draft:
            return []
        if min_speedup:
            return ["There is no draft, as a model without one reached that speed at a smaller drop."]
        trained = self.selection.draft and self.selection.draft.about["guards"]
        cures = "More images, a wider budget or a longer --recover" if trained else "More images or a wider budget"
        return [
            f"There is no draft, as none was sure of enough images to save time. {cures} may change that; --resume "
            "reuses this run's work while the images are the same."
        ]

    def curve(self) -> list[dict[str, float]]:
        """Speed against drop on the calibration set, as the threshold moves."""
        selection, trial, draft = self.selection, self.verified.trial, self.selection.draft
        assert draft is not None
        fallback = next(one for one in draft.fallbacks if one.plan == trial.plan.without_draft)
        drafted, fallen_back = (
            selection.budget.losses(selection.original, logits)
            for logits in (selection.observed.logits, selection.outputs(fallback))
        )
        points = []
        for threshold in np.quantile(selection.doubts[np.isfinite(selection.doubts)], np.linspace(0, 1, CURVE_POINTS)):
            answers = selection.doubts <= threshold
            time = draft.time + (1 - answers.mean()) * fallback.time
            points.append(
                {
                    "share": float(answers.mean()),
                    "speedup": float(self.verified.speedup.value * trial.time / time),
                    "drop": float(np.where(answers, drafted, fallen_back).mean()),
                }
            )
        return points
