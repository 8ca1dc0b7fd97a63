"""What the report says of a draft: its shape, whom it answers, and what would make it better."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tersa.jobs.speedup.draft.guards import rare_classes, wanted_of_a_class
from tersa.jobs.speedup.draft.job import Drafter, describe
from tersa.jobs.speedup.selection import Selection
from tersa.jobs.speedup.verify import Verified
from tersa.measure.fidelity import expected_drop
from tersa.measure.intervals import share_estimate
from tersa.measure.operations import count_gmacs

NAMED_CLASSES = 12
CURVE_POINTS = 60


@dataclass(frozen=True)
class DraftFindings:
    drafter: Drafter
    selection: Selection
    verified: Verified

    def figures(self) -> dict[str, Any] | None:
        draft, distilled = self.verified.trial.plan.draft, self.selection.distilled
        if draft is None or distilled is None:
            return None
        spec = draft.model.spec
        return distilled.about | {
            "description": describe(spec),
            "schedule": list(spec.trunk.reduction.schedule),
            "gmacs": count_gmacs(spec.trunk),
            "threshold": -spec.limits.margin,
            "share": asdict(share_estimate(self.verified.drafted)),
            "guarded": float(np.isinf(self.selection.doubts).mean()),
            "curve": self.curve(),
        }

    def notes(self) -> list[str]:
        notes, prober = [], self.drafter.prober
        if rare := self.rare():
            shown = rare if len(rare) <= NAMED_CLASSES else rare[:3]
            names = "; ".join(f"{name} ({count})" for name, count in shown)
            more = f"; and {len(rare) - len(shown)} more, which report.json lists" if shown != rare else ""
            notes.append(
                f"These classes have too few training images for the fastest model: {names}{more}. It needs "
                f"{wanted_of_a_class(prober.original)} of each, and about half of your images are for training."
            )
        if self.verified.trial.plan.draft is None:
            notes.append(
                "There is no draft, as none was sure of enough images to save time. More images, a wider budget or "
                "a longer --recover may change that; --resume reuses this run's work while the images are the same."
            )
        return notes

    def rare(self) -> list[tuple[str, int]]:
        """The rare classes with their training images, the rarest first."""
        original, labels = self.drafter.prober.original, self.selection.search.backend.vit.labels or ()
        counts = np.bincount(original.argmax(-1), minlength=len(labels))
        return sorted(((labels[index], int(counts[index])) for index in rare_classes(original)), key=lambda row: row[1])

    def curve(self) -> list[dict[str, float]]:
        """Speed against drop on the calibration set, as the threshold moves."""
        selection, trial, distilled = self.selection, self.verified.trial, self.selection.distilled
        assert distilled is not None
        fallback = next(one for one in distilled.fallbacks if one.plan == trial.plan.without_draft)
        original = selection.original / selection.budget.temperature
        drafted, fallen_back = (
            expected_drop(original, logits) for logits in (selection.observed.logits, selection.outputs(fallback))
        )
        points = []
        for threshold in np.quantile(selection.doubts[np.isfinite(selection.doubts)], np.linspace(0, 1, CURVE_POINTS)):
            answers = selection.doubts <= threshold
            time = distilled.time + (1 - answers.mean()) * fallback.time
            points.append(
                {
                    "share": float(answers.mean()),
                    "speedup": float(self.verified.speedup.value * trial.time / time),
                    "drop": float(np.where(answers, drafted, fallen_back).mean()),
                }
            )
        return points
