"""Makes the drafts: a small model that has the classes or learns them, or else the original's first blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from tersa.certify.budget import DecisionBudget
from tersa.certify.images import ImageSet
from tersa.deploy.export_draft import UNCERTAINTIES, ExportedDraft, Observed, trace_trunk
from tersa.deploy.int8 import quantize
from tersa.errors import TersaError
from tersa.jobs.speedup.backends.base import INT8_IMAGES, digest
from tersa.jobs.speedup.backends.vit import ViTBackend
from tersa.jobs.speedup.candidates import Stage
from tersa.jobs.speedup.cascade import shapes
from tersa.jobs.speedup.cascade.distil import Imitation, Orientation, distil, early_layers, orientations
from tersa.jobs.speedup.cascade.guards import fit_guards, guard_limits, guarded_margins
from tersa.jobs.speedup.cascade.ridge import fit_ridge
from tersa.jobs.speedup.search.scorer import Scorer
from tersa.jobs.speedup.work import Arrays
from tersa.kinds import Kind, resolve
from tersa.measure.operations import count_gmacs
from tersa.models.draft import Draft
from tersa.models.networks.base import Network
from tersa.models.spec import Run
from tersa.models.vit import ViT
from tersa.progress import notice, showing_progress
from tersa.tasks.base import InferenceTask
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster

DEFAULT_DRAFT = "timm/mobilenetv3_large_100.ra_in1k"
SMALLEST_GMACS = 0.3  # of an original that the default draft could be much faster than
DEFAULT_MINUTES, SMALLER_SHARE = 5.0, 0.2  # of training, and the share of them for the smaller copy
LEAST_MORE = 0.25  # of those minutes, for a draft that goes on to learn added images
IMAGENET_CLASSES = 1000
TIMED_ROUNDS = 48  # a draft's rounds are so short that one busy second would spoil the usual dozen


@dataclass(frozen=True)
class Student:
    name: str
    model: Network | ViT

    @classmethod
    def of(cls, kind: Kind) -> "Student":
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


@dataclass(frozen=True)
class Drafter:
    scorer: Scorer
    task: InferenceTask
    minutes: float | None
    seed: int
    notes: list[str]
    device: torch.device

    @property
    def budget(self) -> DecisionBudget:
        return cast(DecisionBudget, self.scorer.budget)

    @property
    def first_blocks_of(self) -> ViT | None:
        """The original, if its first blocks can be a draft."""
        backend = self.scorer.backend
        if isinstance(backend, ViTBackend) and not (backend.vit.spec.fitted or backend.vit.spec.clca):
            return backend.vit
        return None

    def can_train(self, student: Student | None) -> bool:
        return bool(student and self.minutes != 0) or self.first_blocks_of is not None

    def trained(self, student: Student | None, training: ImageSet, certifying: np.ndarray) -> list[Stage]:
        """`certifying` identifies the images that no draft may have learnt in an earlier run."""
        drafts = self.distilled(student, training, certifying) if student and self.minutes != 0 else []
        if not drafts and (vit := self.first_blocks_of) is not None:
            return [self.first_blocks(vit, training)]
        return drafts

    def default_student(self, trains: bool) -> Student | None:
        """The default, if it could be of use. Untrained, it has only ImageNet's classes."""
        backend = self.scorer.backend
        useful = (trains and self.minutes != 0) or self.task.spec.outputs == IMAGENET_CLASSES
        if not useful or backend.described(backend.exact)["gmacs"] < SMALLEST_GMACS:
            return None
        notice(f"The draft starts from {DEFAULT_DRAFT}. Tersa downloads it once (22 MB); --draft names another.")
        try:
            return Student.of(resolve(DEFAULT_DRAFT))
        except TersaError:
            self.notes.append(
                f"{DEFAULT_DRAFT} could not be downloaded, so it is not the draft. For a faster model, connect and "
                "add --resume, or pass a folder that holds a small model with --draft."
            )
            return None

    def ready_made(self, student: Student) -> Stage | None:
        """Takes the student untrained, if it gives the original's answers far more often than a guess would."""
        if (draft := shapes.as_it_is(student.model, self.task)) is None:
            return None
        images = self.scorer.images
        with torch.no_grad(), showing_progress(False):
            logits = images.outputs(lambda pixels: draft(torch.from_numpy(pixels))[0].numpy(), 8, "")
        commonest = max(
            (self.budget.gaps(images.original, np.broadcast_to(row, logits.shape)) > 0).mean()
            for row in images.original
        )
        if (self.budget.gaps(images.original, logits) > 0).mean() <= (1 + commonest) / 2:
            return None
        notice(f"{student.name} has the model's classes already, so it needs no training")
        half = len(images) // 2
        return self.stage(self.exported(draft), f"{student.key} as it is", student.name, images[:half], images[half:])

    def distilled(self, student: Student, training: ImageSet, certifying: np.ndarray) -> list[Stage]:
        """The draft, and a copy that goes on to learn a smaller picture. That is faster, but changes more answers."""
        minutes, stages = float(self.minutes or DEFAULT_MINUTES), list[Stage]()
        key = f"{student.key} for {self.task.name} in {minutes}"
        try:
            draft, learnt = shapes.with_new_head(student.model, self.task), training.groups[:0]
            for share in 1 - SMALLER_SHARE, SMALLER_SHARE:
                phase = Phase(f"{key} at {share}", student.name, training, certifying, share * minutes)
                learnt, facts = self.train(draft, learnt, phase)
                trained = digest(_arrays(draft.trunk.state_dict()).values())
                name, exported = f"{student.name}, distilled", self.exported(draft)
                stages.append(self.stage(exported, trained, name, training, self.scorer.images, facts))
                if not (smaller := shapes.smaller(draft, self.task)):
                    break
                draft = smaller
        except TersaError as error:
            notice(str(error), always=True)
            self.notes.append(f"A draft from {student.name} is left out, as its training stopped.")
        return stages

    def train(self, draft: Draft, learnt: np.ndarray, phase: Phase) -> tuple[np.ndarray, dict[str, Any]]:
        """Trains the draft in place, from an earlier run's weights if those learnt no image that now certifies.

        It takes and returns the groups of all images that the weights have learnt. The facts are for the report.
        """
        key, name, training, certifying, minutes = phase
        work, side = self.scorer.work, max(draft.spec.size)
        kept, views, spent = work.read(key), 0, 0.0
        if kept and not np.isin(kept["(learnt)"], certifying).any():
            learnt = kept.pop("(learnt)")
            views = int(kept.pop("(views)"))
            spent = float(kept.pop("(minutes)"))
            draft.trunk.load_state_dict(_tensors(kept))
            work.keeping(f"the draft at {side} px")
            if not (added := ~np.isin(training.groups, learnt)).any():
                return learnt, {"views": views, "minutes": spent}
            minutes *= max(added.mean(), LEAST_MORE)
        further = " further" if views else ""
        notice(f"Training {name}{further} at {side} px on {len(training):,} images, for up to {minutes:.2g} min")
        task = Imitation(training, self.views, early_layers(draft), self.seed, self.device)
        checkpoint = Checkpoint(work.path(f"{key} {training.key} after {views}"), {})
        more = distil(draft, task, minutes, Cluster(str(self.device), self.scorer.backend.threads), checkpoint)
        learnt, facts = np.union1d(learnt, training.groups), {"views": views + more[0], "minutes": spent + more[1]}
        about = {f"({fact})": np.array(value) for fact, value in (facts | {"learnt": learnt}).items()}
        work.write(key, _arrays(draft.trunk.state_dict()) | about)
        checkpoint.remove()
        return learnt, facts

    @cached_property
    def views(self) -> list[Orientation]:
        with showing_progress(False):
            return orientations(self.scorer.baseline, self.scorer.images, self.budget)

    def first_blocks(self, vit: ViT, training: ImageSet) -> Stage:
        def head() -> Arrays:
            notice("Fitting a draft from the model's own first blocks")
            weight, bias = fit_ridge(self.observer(exported)(training).features, training.original)
            return _arrays({"head.weight": weight, "head.bias": bias})

        draft = shapes.first_blocks(vit, self.task)
        exported = self.exported(draft)
        key = f"first blocks for {self.task.name}"
        draft.load_state_dict(_tensors(self.scorer.local.within(training.key).once(key, head)), strict=False)
        return self.stage(exported, key, "the model's first blocks", training, self.scorer.images)

    def exported(self, draft: Draft) -> ExportedDraft:
        if not isinstance(draft.trunk, ViT):
            return ExportedDraft(draft, trace_trunk(draft))
        batches = map(torch.from_numpy, self.scorer.images[:INT8_IMAGES].batches(4, "Preparing int8"))
        static = self.scorer.backend.target.static_int8
        return ExportedDraft(draft, quantize(draft.trunk, map(draft.resized, batches), static))

    def observer(self, exported: ExportedDraft) -> Callable[[ImageSet], Observed]:
        """Returns a function that runs the draft as it is now."""
        run, classes = self.scorer.backend.run(exported.observed()), exported.model.spec.classes
        return lambda images: Observed.of(images.outputs(run, 8, "Running a draft"), classes)

    def stage(
        self, exported: ExportedDraft, key: str, name: str, known: ImageSet, unseen: ImageSet, facts: dict | None = None
    ) -> Stage:
        """Fits a draft's guards to the `known` images, sets their limits on the `unseen` ones, and times it."""

        def rows(images: ImageSet) -> list[np.ndarray]:
            def model() -> Run:
                return lambda pixels: run()(pixels)[:, : classes + UNCERTAINTIES]

            return np.split(work.outputs(f"{key} answers", images, model, 8, "Running a draft"), [classes], axis=1)

        draft, work, classes = exported.model, self.scorer.local.within(known.key), exported.model.spec.classes
        guards = _tensors(work.once(f"{key} guards", lambda: _arrays(fit_guards(self.observer(exported), known))))
        draft.basis = guards["basis"]
        draft.load_state_dict(guards, strict=False)
        run = cache(partial(self.scorer.backend.run, exported.observed()))
        limits = guard_limits(rows(unseen)[1])
        draft.spec = draft.spec.model_copy(update={"directions": draft.basis.shape[1], "limits": limits})

        description = f"{name} at {'×'.join(map(str, draft.spec.size))}"
        time = self.scorer.time(key, run, TIMED_ROUNDS, batch=1)
        self.scorer.announce(f"a draft, {description}", time)
        facts = {"views": 0, "minutes": 0.0, "gmacs": count_gmacs(draft.spec.trunk)} | (facts or {})
        return Stage(
            exported, description, time, lambda x: rows(x)[0], lambda x: guarded_margins(rows(x)[1], limits), facts
        )


def _arrays(weights: dict[str, Tensor]) -> Arrays:
    return {name: weight.detach().contiguous().numpy() for name, weight in weights.items()}


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
