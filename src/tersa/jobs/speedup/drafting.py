"""Decides whether a draft can be made, and sets its training set aside before anything reads that."""

from dataclasses import dataclass, replace

from tersa.certify.budget import labelled
from tersa.certify.classes import NO_CONDITION, NO_TRAINING, ONLY_MILD, Coverage
from tersa.certify.evidence import Evidence
from tersa.certify.splits import Splits, images_to_train
from tersa.jobs.speedup.candidates import Stage
from tersa.jobs.speedup.cascade.drafts import Drafter, Student
from tersa.jobs.speedup.cascade.stages import draft_stages
from tersa.progress import notice


@dataclass(frozen=True)
class Drafting:
    """How the drafts are to be made."""

    drafter: Drafter
    student: Student | None  # or else the original's first blocks
    trains: bool  # or else the student has the classes already


def plan_drafts(drafter: Drafter, student: Student | None, splits: Splits) -> tuple[Drafting | None, Splits]:
    """It reads only the held-back images, so that the original need not run on those that it sets aside."""
    budget = drafter.budget
    if splits.sample_photos or splits.overlooks_a_class(budget):
        return None, splits
    allowed = budget.allowed_changes(splits.held_back.original)
    count = splits.training_size(allowed)
    obstacle = _obstacle(splits.coverage(budget, without=count), count, allowed, drafter.task.decides)
    student = student or drafter.default_student(trains=not obstacle)
    if student and drafter.has_the_classes(student):
        return Drafting(drafter, student, trains=False), splits
    if obstacle or not drafter.can_train(student):
        drafter.notes.extend(filter(None, [obstacle]))
        return None, splits
    return Drafting(drafter, student, trains=True), splits.with_training(count)


def with_answered_training(drafting: Drafting | None, splits: Splits) -> tuple[Drafting | None, Splits]:
    """The teacher labels the training set. If that shows a small class with too few images, no draft is trained."""
    if not (drafting and drafting.trains):
        return drafting, replace(splits, training=splits.training[:0])
    splits = replace(splits, training=splits.training.answered_by(drafting.drafter.teacher))
    if (coverage := splits.coverage(drafting.drafter.budget)).lacking:
        drafting.drafter.notes.extend([] if coverage.overlooked else [coverage.note(NO_TRAINING)])
        return None, splits
    return drafting, splits


def make_drafts(drafting: Drafting | None, splits: Splits) -> list[Stage]:
    """Trains the drafts, if they need that, and fits their guards."""
    if drafting is None:
        return []
    drafter, held_back = drafting.drafter, splits.held_back
    if drafting.student and not drafting.trains:
        half = len(held_back) // 2
        return draft_stages(drafter.scorer, drafter.as_it_is(drafting.student), held_back[:half], held_back[half:])
    training, labels = splits.training, splits.labels_of(splits.training, drafter.budget)
    if count := int(labelled(labels).sum()):
        training = replace(training, original=drafter.head.taught(training.original, labels, drafter.budget))
        drafter.notes.append(f"The draft learns from the labels of {count:,} training images, too.")
        notice(drafter.notes[-1])
    drafts = drafter.trained(drafting.student, training, splits.calibration.identities, count > 0)
    return draft_stages(drafter.scorer, drafts, training, held_back)


def class_notes(splits: Splits, evidence: Evidence, has_budget: bool) -> list[str]:
    """Names the small classes that lack images, and says what that has ruled out."""
    if splits.overlooks_a_class(evidence.budget):
        return [splits.coverage(evidence.budget).note(ONLY_MILD)]
    if not (splits.calibration.own and (coverage := evidence.coverage).lacking):
        return []
    return [coverage.note(ONLY_MILD if coverage.overlooked and has_budget else NO_CONDITION)]


def _obstacle(held_back: Coverage, count: int, allowed: float, decides: bool) -> str:
    """Why no images are spent on training, where the held-back ones show that already."""
    if not count:
        cure = "With 1,500, which need no labels, a draft can make a model of few classes several times faster still."
        cure = cure if decides else "With so many, and their true labels, one can make the model many times faster."
        needed = images_to_train(allowed)
        return f"No draft is trained, as that needs about {needed:,} different images at this budget. {cure}"
    if not held_back.is_learnable(count):
        return "No draft is trained, as the images are too few for it to see every class."
    return held_back.note(NO_TRAINING) if held_back.overlooked else ""
