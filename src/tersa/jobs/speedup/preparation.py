"""All that comes before the search. Whatever would make a certificate worthless, or impossible, shows here."""

from dataclasses import dataclass, replace

from tersa.certify.budget import Budget, Tolerance
from tersa.certify.history import History
from tersa.certify.labels import GivenLabels
from tersa.certify.sample import Sample
from tersa.certify.shortfall import expected_shortfall, shortfall_of
from tersa.certify.splits import Splits, split
from tersa.jobs.speedup.backends.base import Backend
from tersa.jobs.speedup.reference import OriginalOutputs
from tersa.progress import notice
from tersa.report.verdict import Report, shortfall_lines
from tersa.tasks.base import InferenceTask


@dataclass(frozen=True)
class Prepared:
    splits: Splits
    backend: Backend
    reference: OriginalOutputs
    budget: Budget
    hopeless: bool  # whether the images could not certify even a model that changes nothing


@dataclass(frozen=True)
class Preparation:
    task: InferenceTask
    tolerance: Tolerance
    near_copies: str | None
    seed: int
    has_budget: bool  # and not a speed in its place
    notes: list[str]

    def run(self, sample: Sample, table: GivenLabels | None, reference: OriginalOutputs) -> Prepared:
        work, told = reference.work, len(sample.notes)
        history = History.read(work.folder)
        reference.check_kept(sample.images, self.task)
        splits, history = split(sample, reference, history, self.seed, self.near_copies)
        history.write(work.folder)

        backend = reference.backend_for(splits.held_back)
        reference = replace(reference, backend_for=lambda _: backend)
        held_back = splits.held_back.answered_by(reference)
        budget = self.task.budget(self.tolerance, held_back.original, self.notes)
        if not budget.can_fail(held_back.original):
            self.notes.append("This budget is so wide that no model could fail it, so it protects nothing.")
            notice(self.notes[-1], always=True)
        # The held-back images tell at once, but only the calibration set can tell for sure.
        expected = None if splits.sample_photos else expected_shortfall(held_back, splits.calibration, budget)
        self._announce(expected)

        calibration = splits.calibration.checked(reference, table, budget, sample.notes)
        reference.check_varied()
        for note in sample.notes[told:]:
            notice(note)
        found = shortfall_of(calibration, budget)
        self._announce(None if expected else found)
        splits = replace(splits, held_back=held_back, calibration=calibration)
        return Prepared(splits, backend, reference, budget, hopeless=self.has_budget and bool(found))

    def _announce(self, shortfall: Report | None) -> None:
        if shortfall and self.has_budget:
            notice(" ".join(shortfall_lines(shortfall)), always=True)
