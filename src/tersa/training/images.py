"""What the tasks on images share: views of the pictures, the frozen part's outputs, and the saved model."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, Generic

import torch

from tersa.data.augment import Augment
from tersa.data.examples import Examples, Part
from tersa.data.stream import batched
from tersa.deploy.folder import WEIGHTS
from tersa.deploy.modules import RuntimeModule
from tersa.deploy.result import Saved, checked_size
from tersa.graph.checks import CHECKED_BATCH, check_export
from tersa.graph.files import ONNX, onnx_files
from tersa.graph.session import Session
from tersa.kinds import resolve
from tersa.measure.operations import count_gmacs
from tersa.progress import notice, track
from tersa.report.tables import METRICS
from tersa.resources import total_memory
from tersa.targets.cuda.runtime import TorchRuntime
from tersa.training.checkpoint import BYTES_PER_PARAMETER
from tersa.training.cluster import Cluster
from tersa.training.experiment import Experiment, Finished
from tersa.training.inputs import Batch, Frozen, Inputs, Pixels, Views
from tersa.training.loop import Progress, decays
from tersa.training.recipe import ImageRecipe
from tersa.training.trainable import Trainable

MAX_FROZEN_BYTES = 1_500_000_000
SCORING_BATCH = 16


class ImageTask(Experiment, Generic[Part]):
    checkpoint_prefix = "vit"  # in saved checkpoints, whatever the model
    saves = WEIGHTS, ONNX
    recipe: ImageRecipe

    def __init__(self, trainable: Trainable[Any], examples: Examples[Part], cluster: Cluster, augment: Augment) -> None:
        super().__init__(trainable.recipe, cluster)
        self.trainable, self.spec, self.parameters = trainable, trainable.spec, checked_size(trainable.spec)
        self.examples, self.size, self.split = examples, len(examples.train), examples.held_out[0]
        self.epochs, self.most_validations = trainable.epochs, trainable.most_validations
        self.augment, self.notes = self.recipe.augment or augment, [*trainable.notes, *examples.notes]

    def views_of(self, part: Part) -> Views:
        raise NotImplementedError

    def scores(self, model: Any) -> dict[str, Any]:
        """Scores the model for the report: from the pixels, in float32, as it will be saved."""
        raise NotImplementedError

    def model(self, seed: int) -> Any:
        return self.trainable.model(seed)[0]

    def prepare(self, model: Any, seed: int) -> None:
        self.trainable.prepare(model, self.pixels(self.examples.train), seed, self.precision)

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        fresh = self.trainable.model(0)[1]
        return [
            {
                "params": [weight],
                "lr": self.recipe.learning_rate * self.trainable.rate_multiple(model, name, name in fresh),
                "weight_decay": self.recipe.weight_decay * decays(name, weight),
            }
            for name, weight in model.named_parameters()
            if weight.requires_grad
        ]

    @torch.no_grad()
    def update_batch_norm(self, model: Any) -> None:
        sample = partial(self.train_inputs.batches, view=0)
        self.trainable.update_batch_norm(model, sample, self.size, self.cluster, self.precision)

    def figures(self, model: Any) -> dict[str, float]:
        return self.trainable.figures(model)

    def check(self) -> None:
        if self.trainable.may_not_export:
            resolve(self.model(0)).export()

    def disk_bytes(self) -> int:
        return BYTES_PER_PARAMETER * self.parameters

    def summary(self) -> str:
        task, examples = "Detecting" if self.spec.detects else "Classifying into", self.examples
        sizes = f"{len(examples.train)} images to train on and {len(examples.validation)} to validate with"
        return f"{examples.source} {task} {len(examples.classes)} classes, with {sizes}"

    @cached_property
    def sources(self) -> dict[str, Any]:
        return {"freeze": self.trainable.freeze, "model": self.trainable.digest(), "data": self.examples.digest}

    def finish(self, model: Any, run: Progress) -> Finished:
        examples, cluster = self.examples, self.cluster
        if self.split == "validation" and run.best_epoch < len(run.history):
            last = f"{run.history[-1][f'validation_{self.metric}']:.1%} {METRICS[self.metric].name}"
            self.notes.append(
                f"Epoch {run.best_epoch} was chosen by these same images, which flatters it a little; the last epoch "
                f"scored {last}. A `test` split would give an unbiased figure."
            )
        chosen = {"epochs": self.epochs, "augment": self.augment, "freeze": self.trainable.freeze}
        sizes = {name: len(getattr(examples, name)) for name in ("train", "validation", "test")}
        report = {
            **self.scores(model),
            "classes": list(examples.classes),
            "label_source": examples.source,
            "images": sizes | {"skipped": examples.skipped},
            "options": self.reported_options() | chosen | {"views": self.views or None},
            **self.trainable.described(),
            "gmacs": count_gmacs(self.spec),
            "parameters": self.parameters,
        }
        if (onnx := resolve(model.cpu().requires_grad_()).export()) is None:
            runtime = TorchRuntime.of_model(model, cluster.device)
            return report, RuntimeModule(model.spec, runtime), Saved(model, {}, "fp32", 1, {})
        pixels = next(self.pixels(examples.train).batches([range(self.size)[:CHECKED_BATCH]], 0))
        session = Session(onnx, cluster.threads)
        check_export(model, session, pixels.cpu().numpy())
        return report, RuntimeModule(model.spec, session), Saved(model, onnx_files(onnx), "fp32", 1, {})

    def wanted_views(self) -> int:
        """Returns how many views of an image the frozen part computes once, or 0 if steps need pixels."""
        return 1 if self.augment == "none" else self.recipe.views

    @cached_property
    def views(self) -> int:
        """As many of the wanted views as there is room for."""
        if not (self.trainable.freeze and self.wanted_views()):
            return 0
        with torch.no_grad():
            fields = self._frozen_part(torch.zeros(1, 3, *self.spec.preprocess.crop, device=self.cluster.device))
        pictures = min(MAX_FROZEN_BYTES, total_memory() // 4) // sum(
            4 * field.numel() for field in fields if field is not None
        )
        room = (pictures - max(len(self.examples.validation), len(self.examples.test))) // self.size
        if room < 1:
            notice("The frozen blocks' outputs do not fit in memory, so they are computed in every epoch")
            return 0
        return min(self.wanted_views(), self.epochs, room)

    def view(self, epoch: int) -> int:
        """The epochs cycle through the views that were computed once."""
        return epoch % self.views if self.views else epoch

    @cached_property
    def _frozen_part(self) -> partial:
        """The same for every seed."""
        return partial(self.trainable.frozen_part, self.model(0).to(self.cluster.device))

    def pixels(self, part: Part) -> Pixels:
        return Pixels(self.views_of(part), self.cluster)

    def inputs(self, part: Part, views: int, title: str) -> Inputs:
        pixels = self.pixels(part)
        return Frozen(pixels, self._frozen_part, views, self.precision, title) if self.views else pixels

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
