"""Makes the drafts: a small model that has the outputs or learns them, or else the original's first blocks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from torch import nn

from tersa.adapt.running import original_run
from tersa.certify.budget import LabelledBudget
from tersa.certify.images import ImageSet
from tersa.errors import TersaError
from tersa.graph.from_draft import draft_graph
from tersa.jobs.speedup.cascade import shapes
from tersa.jobs.speedup.cascade.distil import Imitation, distil, frozen_layers
from tersa.jobs.speedup.cascade.fresh_views import FreshViews
from tersa.jobs.speedup.cascade.stages import Trained, observed, observer
from tersa.jobs.speedup.cascade.teacher import Teacher
from tersa.jobs.speedup.cascade.views import Orientation, mixed_views, orientations
from tersa.kinds import Kind, resolve
from tersa.measure.ridge import fit_ridge
from tersa.models.devices import as_run
from tersa.models.draft import Draft
from tersa.models.networks.base import Network
from tersa.models.outputs import as_logits
from tersa.models.vit import ViT
from tersa.progress import notice, showing_progress
from tersa.search.builder import digest
from tersa.search.scorer import Scorer
from tersa.search.work import Arrays, as_arrays, as_tensors
from tersa.targets.design import Variant
from tersa.tasks.base import InferenceTask
from tersa.tasks.heads import Head
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster

DEFAULT_DRAFT = "timm/mobilenetv3_large_100.ra_in1k"
SMALLEST_GMACS = 0.3  # of an original that the default draft could be much faster than
DEFAULT_MINUTES = 2.5  # of training
SHARES = 0.8, 0.2  # of those, for each size from the largest down
LABELLED_SHARES = 0.4, 0.2, 0.2  # labels are learnt sooner than logits, and may certify a still smaller draft
LEAST_MORE = 0.25  # of those minutes, for a draft that goes on to learn added images
IMAGENET_CLASSES = 1000
LABELLING_SHARE = 1 / 3  # of the minutes, which the teacher gets on top of them for mixed views


@dataclass(frozen=True)
class Student:
    name: str
    model: Network | ViT

    @classmethod
    def of(cls, kind: Kind, task: InferenceTask) -> "Student":
        if kind.gives == "boxes" and not task.spec.detects:
            raise TersaError(f"{kind.name} is a detector, which cannot be this model's draft. Choose a backbone.")
        if task.spec.detects and not kind.can_detect:
            raise kind.cannot_serve("a CNN")
        return cls(kind.name, kind.student())

    @property
    def key(self) -> str:
        weights = (weight.contiguous().numpy() for weight in self.model.state_dict().values())
        return digest([repr(self.model.spec.model_dump(exclude_defaults=True)).encode(), *weights])


class Phase(NamedTuple):
    """A draft's training at one size."""

    key: str  # in the work folder
    name: str
    training: ImageSet
    certifying: np.ndarray
    minutes: float
    labelled: bool


@dataclass(frozen=True)
class Drafter:
    scorer: Scorer
    teacher: Teacher
    minutes: float | None
    seed: int
    notes: list[str]

    @property
    def task(self) -> InferenceTask:
        return self.scorer.builder.task

    @property
    def budget(self) -> LabelledBudget:
        return cast(LabelledBudget, self.scorer.budget)

    @property
    def head(self) -> Head:
        return self.task.draft_head()

    @property
    def first_blocks_of(self) -> ViT | None:
        """The original, if its first blocks can be a draft."""
        vit = self.scorer.builder.vit
        return vit if vit and not (vit.spec.fitted or vit.spec.clca or self.head.map) else None

    def can_train(self, student: Student | None) -> bool:
        return bool(student and self.minutes != 0) or self.first_blocks_of is not None

    def trained(
        self, student: Student | None, training: ImageSet, certifying: np.ndarray, labelled: bool
    ) -> list[Trained]:
        """`certifying` identifies the images that no draft may have learnt in an earlier run."""
        drafts = self.distilled(student, training, certifying, labelled) if student and self.minutes != 0 else []
        if not drafts and (vit := self.first_blocks_of) is not None:
            return [self.first_blocks(vit, training)]
        return drafts

    def default_student(self, trains: bool) -> Student | None:
        """The default, if it could be of use. Untrained, it has only ImageNet's classes."""
        useful = (trains and self.minutes != 0) or self.task.spec.outputs == IMAGENET_CLASSES
        if not useful or self.scorer.builder.root.gmacs < SMALLEST_GMACS:
            return None
        notice(f"The draft starts from {DEFAULT_DRAFT}. Tersa downloads it once (22 MB); --draft names another.")
        try:
            return Student.of(resolve(DEFAULT_DRAFT), self.task)
        except TersaError:
            self.notes.append(
                f"{DEFAULT_DRAFT} could not be downloaded, so it is not the draft. For a faster model, connect and "
                "add --resume, or pass a folder that holds a small model with --draft."
            )
            return None

    def has_the_classes(self, student: Student) -> bool:
        """Whether, untrained, it gives about the original's answers."""
        if (draft := shapes.as_it_is(student.model, self.task)) is None:
            return False
        images = self.scorer.images
        with showing_progress(False):
            outputs = images.outputs(as_run(lambda pixels: draft(pixels)[0]), 8, "")
        return self.head.knows(images.original, outputs, self.budget)

    def as_it_is(self, student: Student) -> list[Trained]:
        notice(f"{student.name} has the model's outputs already, so it needs no training")
        draft = shapes.as_it_is(student.model, self.task)
        return [Trained(self.calibrated(draft), student.name)] if draft else []

    def calibrated(self, draft: Draft) -> Draft:
        images = self.scorer.images
        self.head.calibrate(draft.eval(), images.batches(8, "Running a draft"), images.original)
        return draft

    def distilled(self, student: Student, training: ImageSet, certifying: np.ndarray, labelled: bool) -> list[Trained]:
        """The draft, and copies that go on to learn smaller pictures. Those are faster, but change more answers."""
        minutes, drafts = float(self.minutes or DEFAULT_MINUTES), list[Trained]()
        key = f"{student.key} for {self.task.name} in {minutes}{' with labels' * labelled}{self.head.key}"
        try:
            draft, learnt = shapes.with_new_head(student.model, self.task), training.groups[:0]
            for size, share in enumerate(LABELLED_SHARES if labelled else SHARES):
                phase = Phase(f"{key}, size {size}", student.name, training, certifying, share * minutes, labelled)
                learnt, facts = self.train(draft, learnt, phase)
                drafts.append(Trained(self.calibrated(draft), f"{student.name}, distilled", facts))
                if not (smaller := shapes.smaller(draft, self.task)):
                    break
                draft = smaller
        except TersaError as error:
            notice(str(error), always=True)
            self.notes.append(f"A draft from {student.name} is left out, as its training stopped.")
        return drafts

    def train(self, draft: Draft, learnt: np.ndarray, phase: Phase) -> tuple[np.ndarray, dict[str, Any]]:
        """Trains the draft in place, from an earlier run's weights if those learnt no image that now certifies.

        It takes and returns the groups of all images that the weights have learnt. The facts are for the report.
        """
        key, name, training, certifying, minutes, labelled = phase
        work, side = self.scorer.work, max(draft.spec.size)
        draft.rescale(self.head.scale(self.scorer.images.original))
        kept, views, spent = work.read(key), 0, 0.0
        if kept and not np.isin(kept["(learnt)"], certifying).any():
            learnt = kept.pop("(learnt)")
            views = int(kept.pop("(views)"))
            spent = float(kept.pop("(minutes)"))
            draft.learner.load_state_dict(as_tensors(kept))
            work.keeping(f"the draft at {side} px")
            if not (added := ~np.isin(training.groups, learnt)).any():
                return learnt, {"views": views, "minutes": spent}
            minutes *= max(added.mean(), LEAST_MORE)
        cluster = Cluster(str(self.teacher.device), self.scorer.builder.threads)
        further = " further" if views else ""
        notice(f"Training {name}{further} at {side} px on {len(training):,} images, for up to {minutes:.2g} min")
        task = self.imitation(draft, training, labelled, minutes, cluster)
        checkpoint = Checkpoint(work.path(f"{key} {training.key} after {views}"), {})
        more = distil(draft, task, minutes, cluster, checkpoint)
        learnt, facts = np.union1d(learnt, training.groups), {"views": views + more[0], "minutes": spent + more[1]}
        about = {f"({fact})": np.array(value) for fact, value in (facts | {"learnt": learnt}).items()}
        work.write(key, as_arrays(draft.learner.state_dict()) | about)
        checkpoint.remove()
        return learnt, facts

    def imitation(self, draft: Draft, images: ImageSet, labelled: bool, minutes: float, cluster: Cluster) -> Imitation:
        mixes, device = self.head.mixes(labelled), self.teacher.device
        if mixes and self.teacher.is_fast:
            original = original_run(self.scorer.builder.original, device)
            given = self.head, images, images[:0], self.orientations, list[nn.Module](), self.seed, device
            return FreshViews(*given, original=original, minutes=minutes, cluster=cluster)
        mixed = self.mixed(images) if mixes else images[:0]
        return Imitation(self.head, images, mixed, self.orientations, frozen_layers(draft), self.seed, device)

    @cached_property
    def orientations(self) -> list[Orientation]:
        with showing_progress(False):
            return orientations(self.teacher, self.scorer.images, self.head, self.budget)

    def mixed(self, training: ImageSet) -> ImageSet:
        """As many mixed views as the teacher can label in its time. All of a run's drafts learn the same."""

        def labelled() -> ImageSet:
            seconds = 60 * LABELLING_SHARE * float(self.minutes or DEFAULT_MINUTES)
            return mixed_views(training, self.orientations, self.teacher, seconds, self.seed)

        return self.scorer.builder.remembered("mixed views", labelled)

    def first_blocks(self, vit: ViT, training: ImageSet) -> Trained:
        def head() -> Arrays:
            notice("Fitting a draft from the model's own first blocks")
            built = observer(self.scorer.builder, Variant(draft, lambda: draft_graph(draft, None)))
            targets = as_logits(training.original, self.head.activation)
            weight, bias = fit_ridge(observed(built, training, draft).features, targets)
            return as_arrays({"head.weight": weight, "head.bias": bias})

        draft = shapes.first_blocks(vit, self.task)
        fitted = self.scorer.work.once(f"first blocks for {digest([training.original])} on {training.key}", head)
        draft.load_state_dict(as_tensors(fitted), strict=False)
        return Trained(draft, "the model's first blocks")
