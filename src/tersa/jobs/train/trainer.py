"""One recipe on one set of images, for any seed. What the seeds share is computed once."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, Generic

import torch

from tersa.data.augment import Augment
from tersa.data.examples import Examples, Part
from tersa.data.stream import batched
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.experiment import Experiment
from tersa.jobs.train.inputs import Batch, Frozen, Inputs, Pixels, Views
from tersa.jobs.train.loop import Loop, Plan, Progress, Task
from tersa.jobs.train.student import Student
from tersa.models.build import AnyModel
from tersa.progress import notice, track

MAX_FROZEN_BYTES = 1_500_000_000
SCORING_BATCH = 16


class Trainer(Experiment, Generic[Part]):
    """A subclass supplies the task: its views of the data, its loss and its metric."""

    inapplicable: tuple[str, ...] = ()  # options, which it refuses

    def __init__(self, student: Student[Any], examples: Examples[Part], cluster: Cluster, augment: Augment) -> None:
        super().__init__(student.recipe, cluster)
        self.student, self.examples, self.split = student, examples, examples.held_out[0]
        self.spec, self.epochs = student.spec, student.epochs
        self.augment = self.recipe.augment or augment

    def views_of(self, part: Part) -> Views:
        raise NotImplementedError

    def task(self, model: Any, fresh: set[str]) -> "Training":
        raise NotImplementedError

    def final_report(self, model: Any) -> dict[str, Any]:
        """Scores the model from the pixels, in float32, as it will be saved."""
        raise NotImplementedError

    def summary(self) -> str:
        task, examples = "Detecting" if self.spec.detects else "Classifying into", self.examples
        sizes = f"{len(examples.train)} images to train on and {len(examples.validation)} to validate with"
        return f"{task} {len(examples.classes)} classes, with {sizes}"

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[Any, Progress]:
        with self.cluster.own_generators():
            model, fresh = self.student.model(seed)
            task = self.task(model.to(self.cluster.device), fresh)
            every = math.ceil(self.epochs / self.student.most_validations)
            plan = Plan(self.epochs, self.recipe.batch, self.precision, seed, select, every)
            return model, Loop(task, plan, self.cluster, checkpoint).run()

    def sources(self) -> dict[str, Any]:
        return {"freeze": self.student.freeze, "model": self._digest, "data": self.examples.digest}

    @cached_property
    def _digest(self) -> str:
        return self.student.digest()

    def pixels(self, part: Part) -> Pixels:
        return Pixels(self.views_of(part), self.cluster)

    @cached_property
    def _frozen_part(self) -> partial:
        """The same for every seed."""
        return partial(self.student.frozen_part, self.student.model(0)[0].to(self.cluster.device))

    @cached_property
    def views(self) -> int:
        """For how many views of each image the frozen part is computed once. 0 if there is none, or no room."""
        if not self.student.freeze or self.recipe.teacher or self.recipe.mixup:  # these two need the pixels
            return 0
        with torch.no_grad():
            fields = self._frozen_part(torch.zeros(1, 3, *self.spec.preprocess.crop, device=self.cluster.device))
        pictures = MAX_FROZEN_BYTES // sum(4 * field.numel() for field in fields if field is not None)
        room = (pictures - max(len(self.examples.validation), len(self.examples.test))) // len(self.examples.train)
        if room < 1:
            notice("The frozen blocks' outputs do not fit in memory, so they are computed in every epoch")
            return 0
        return min(
            1 if self.augment == "none" and not self.recipe.randaugment else self.recipe.views, self.epochs, room
        )

    def view(self, epoch: int) -> int:
        """Views that were computed once take turns."""
        return epoch % self.views if self.views else epoch

    def inputs(self, part: Part, views: int, title: str) -> Inputs:
        if not self.views:
            return self.pixels(part)
        return Frozen(self.pixels(part), self._frozen_part, views, self.precision, title)

    @cached_property
    def train_inputs(self) -> Inputs:
        return self.inputs(self.examples.train, self.views, "Computing the frozen blocks")

    @cached_property
    def validation_inputs(self) -> Inputs:
        return self.inputs(self.examples.validation, 1, "The same, for validation")

    @cached_property
    def held_out_inputs(self) -> Inputs:
        return self.inputs(self.examples.held_out[1], 1, "The same, for the held-out images")

    def own_batches(self, count: int, inputs: Inputs) -> Iterator[tuple[list[int], Batch]]:
        """Each process scores its own share, so no image is padded in or counted twice."""
        indices = list(batched(self.cluster.share(range(count)), SCORING_BATCH))
        return zip(track(indices, "Scoring"), inputs.batches(indices, 0), strict=True)


class Training(Task):
    """What the tasks share."""

    def __init__(self, trainer: Trainer[Any], model: AnyModel, fresh: set[str]) -> None:
        super().__init__()
        self.student, self.cluster, self.fresh = trainer.student, trainer.cluster, fresh
        self.size, self.trainer = len(trainer.examples.train), trainer
        self.vit = model  # checkpoints hold its weights under this name, whatever the model

    def parameter_groups(self) -> list[dict[str, Any]]:
        recipe, groups = self.student.recipe, list[dict[str, Any]]()
        for name, weight in self.vit.named_parameters():
            if weight.requires_grad:
                rate = recipe.learning_rate * self.student.boost(self.vit, name, name in self.fresh)
                decay = recipe.weight_decay if weight.ndim > 1 and name.endswith("weight") else 0.0
                groups.append({"params": [weight], "lr": rate, "weight_decay": decay})
        return groups

    @torch.no_grad()
    def settle(self) -> None:
        sample = partial(self.trainer.train_inputs.batches, view=0)
        self.student.settle(self.vit, sample, self.size, self.cluster, self.trainer.precision)

    def figures(self) -> dict[str, float]:
        return self.student.figures(self.vit)
