"""Decides whether a draft can be made, and sets its training set aside before anything reads that."""

from tersa.certify.classes import NO_CONDITION, NO_TRAINING, ONLY_MILD, Coverage, even_share_by_chance
from tersa.certify.evidence import Evidence
from tersa.certify.images import Reference
from tersa.certify.splits import Splits, images_to_train
from tersa.jobs.speedup.candidates import Stage
from tersa.jobs.speedup.cascade.drafts import Drafter, Student


def make_drafts(
    drafter: Drafter, student: Student | None, splits: Splits, reference: Reference
) -> tuple[list[Stage], Splits]:
    """Returns the drafts, and the splits that they leave."""
    budget = drafter.budget
    if splits.sample_photos or splits.overlooks_a_class(budget):
        return [], splits
    allowed = budget.allowed_changes(splits.held_back.original)
    count = splits.training_size(allowed)
    obstacle = _obstacle(splits.coverage(budget, without=count), count, allowed)
    student = student or drafter.default_student(trains=not obstacle)
    if student and (ready := drafter.ready_made(student)):
        return [ready], splits
    if obstacle or not drafter.can_train(student):
        drafter.notes.extend(filter(None, [obstacle]))
        return [], splits
    splits = splits.with_training(count, reference)
    if (coverage := splits.coverage(budget)).lacking:
        drafter.notes.extend([] if coverage.overlooked else [coverage.note(NO_TRAINING)])
        return [], splits
    return drafter.trained(student, splits.training, splits.calibration.identities), splits


def class_notes(splits: Splits, evidence: Evidence, has_budget: bool) -> list[str]:
    """Names the small classes that lack images, and says what that has ruled out."""
    if splits.overlooks_a_class(evidence.budget):
        return [splits.coverage(evidence.budget).note(ONLY_MILD)]
    if not (splits.calibration.own and (coverage := evidence.coverage).lacking):
        return []
    return [coverage.note(ONLY_MILD if coverage.overlooked and has_budget else NO_CONDITION)]


def _obstacle(held_back: Coverage, count: int, allowed: float) -> str:
    """Why no images are spent on training, where the held-back ones show that already."""
    if not count:
        return (
            f"No draft is trained, as that needs about {images_to_train(allowed):,} different images at this budget. "
            "With 1,500, which need no labels, a draft can make a model of few classes several times faster still."
        )
    examples = round(held_back.counts.sum() * (1 + count / held_back.images))
    if not even_share_by_chance(examples, len(held_back.counts)):
        return "No draft is trained, as the images are too few for it to see every class."
    return held_back.note(NO_TRAINING) if held_back.overlooked else ""
