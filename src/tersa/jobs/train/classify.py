"""The task of classifying images with a ViT."""

import hashlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.data.augment import Augment
from tersa.data.dataset import Dataset
from tersa.data.examples import Examples
from tersa.data.stream import batched
from tersa.deploy.export import export
from tersa.errors import TersaError
from tersa.jobs.reduce import stages
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import Cluster, Precision
from tersa.jobs.train.inputs import Frozen, Inputs, Pixels
from tersa.jobs.train.loop import Loop, Plan, Progress, Task
from tersa.jobs.train.recipe import Recipe
from tersa.models.rebuild import rebuilt
from tersa.models.vit import State, ViT
from tersa.nn.reducers import BUILT_IN
from tersa.progress import notice, track

FRESH_BOOST = 10  # new weights learn this much faster than pretrained ones
TYPICAL_WEIGHT = 0.03  # as a standard deviation
MAX_FROZEN_BYTES = 1_500_000_000
BEFORE_BLOCKS = ("embed.", "positions", "prefix", "register", "input_norm.")
SCORING_BATCH = 16
SETTLING_IMAGES = 256


@dataclass(frozen=True)
class Scores:
    """Per image."""

    answers: np.ndarray
    losses: np.ndarray
    hits: np.ndarray


class Trainer:
    """One recipe on one data set, for any seed. What the seeds share is computed once."""

    def __init__(self, base: ViT, examples: Examples, recipe: Recipe, cluster: Cluster) -> None:
        if recipe.batch % cluster.size:
            raise TersaError(
                f"The batch, {recipe.batch}, is shared by {cluster.size} processes. Choose a multiple of that."
            )
        self.base, self.examples, self.recipe, self.cluster = base, examples, recipe, cluster
        self.spec = recipe.spec(base.spec, examples.classes)
        self.precision: Precision = recipe.precision or cluster.best_precision()
        self.freeze = cluster.device.type == "cpu" if recipe.freeze is None else recipe.freeze
        # A large data set gives more steps in all, but in fewer passes.
        self.epochs = recipe.epochs or min(max(round(400 / len(examples.train) ** 0.5), 3), 50)
        digits = isinstance(examples.train.pictures[0], np.ndarray)  # MNIST's format; a mirrored 2 is no 2
        self.augment: Augment = recipe.augment or ("crop" if digits else "flip")

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[ViT, Progress]:
        with self.cluster.own_generators():
            task = _Classification(self, *self.model(seed))
            plan = Plan(self.epochs, self.recipe.batch, self.precision, seed, select)
            return task.vit, Loop(task, plan, self.cluster, checkpoint).run()

    def model(self, seed: int) -> tuple[ViT, set[str]]:
        """Frozen, it trains only what follows the first reducing block, and that block's reducer."""
        with self.cluster.own_generators():
            torch.manual_seed(seed)
            vit, fresh = rebuilt(self.base, self.spec)
        if self.freeze:
            blocks = range(min(stages(len(vit.blocks)), default=0))
            early = (*BEFORE_BLOCKS, *(f"blocks.{index}." for index in blocks))
            for name, weight in vit.named_parameters():
                weight.requires_grad = not name.startswith(early) or ".reducer." in name
        vit.prefix.requires_grad &= vit.prefix.numel() > 0  # processes would wait for its gradient
        return vit.to(self.cluster.device), fresh

    def check_reducer(self) -> None:
        """A user's reducer that does not export should fail now, not after training."""
        if self.spec.reduction.reducer not in {None, *BUILT_IN}:
            export(self.model(0)[0].cpu())

    def identity(self, seed: int, ignored: Container[str] = ()) -> dict[str, Any]:
        """All that decides a run. Defaults are left out, so that a later release's new options change nothing."""
        options = self.recipe.model_dump(exclude_defaults=True)
        chosen = {"seed": seed, "freeze": self.freeze, "model": self._base_digest, "data": self.examples.digest}
        return {name: value for name, value in options.items() if name not in ignored} | chosen

    @cached_property
    def _base_digest(self) -> str:
        digest = hashlib.sha256(repr((self.base.preprocess.crop, self.base.preprocess.mean)).encode())
        for name, weight in sorted(self.base.state_dict().items()):
            if name != "positions":  # an import may resample them, and CPUs round that differently
                digest.update(weight.contiguous().numpy().tobytes())
        return digest.hexdigest()

    def pixels(self, data: Dataset) -> Pixels:
        return Pixels(data.pictures, self.spec.preprocess, self.augment, self.cluster)

    @cached_property
    def _frozen(self) -> ViT:
        """Its frozen blocks are those of every seed."""
        return self.model(0)[0]

    @cached_property
    def first_block(self) -> int:
        """The first with weights to train, where a `State` from `inputs` goes on."""
        return next(
            n for n, block in enumerate(self._frozen.blocks) if any(p.requires_grad for p in block.parameters())
        )

    @cached_property
    def views(self) -> int:
        """For how many views of each image the frozen blocks are computed once. 0 if there are none, or no room."""
        if not self.freeze:
            return 0
        pictures = MAX_FROZEN_BYTES // Frozen.bytes_per_view(self._frozen, self.first_block)
        room = (pictures - max(len(self.examples.validation), len(self.examples.test))) // len(self.examples.train)
        if room < 1:
            notice("The frozen blocks' outputs do not fit in memory, so they are computed in every epoch")
            return 0
        return min(1 if self.augment == "none" else self.recipe.views, self.epochs, room)

    def inputs(self, data: Dataset, views: int, title: str) -> Inputs:
        if not self.views:
            return self.pixels(data)
        return Frozen(self.pixels(data), self._frozen, self.first_block, views, self.precision, title)

    @cached_property
    def train_inputs(self) -> Inputs:
        return self.inputs(self.examples.train, self.views, "Computing the frozen blocks")

    @cached_property
    def validation_inputs(self) -> Inputs:
        return self.inputs(self.examples.validation, 1, "The same, for validation")

    @cached_property
    def held_out_inputs(self) -> Inputs:
        return self.inputs(self.examples.held_out[1], 1, "The same, for the held-out images")

    def state(self, vit: ViT, batch: Tensor | State) -> State:
        """After the last block."""
        return vit.advance(batch, self.first_block) if isinstance(batch, State) else vit.advance(vit.start(batch))

    def score(self, vit: ViT, data: Dataset, inputs: Inputs, precision: Precision) -> Scores:
        """Each process scores its own share, so no image is padded in or counted twice."""
        labels, found = torch.tensor(data.labels), torch.zeros(2, len(data))
        indices = list(batched(self.cluster.share(range(len(data))), SCORING_BATCH))
        for rows, batch in zip(track(indices, "Scoring"), inputs.batches(indices, 0), strict=True):
            with torch.no_grad(), self.cluster.autocast(precision):
                logits = vit.finish(self.state(vit, batch)).float().cpu()
            found[:, rows] = torch.stack([logits.argmax(-1), F.cross_entropy(logits, labels[rows], reduction="none")])
        answers, losses = self.cluster.total(found).cpu().numpy()
        return Scores(answers.astype(int), losses, answers == labels.numpy())


class _Classification(Task):
    def __init__(self, trainer: Trainer, vit: ViT, fresh: set[str]) -> None:
        super().__init__()
        self.trainer, self.vit, self.fresh = trainer, vit, fresh
        self.size, self.labels = len(trainer.examples.train), torch.tensor(trainer.examples.train.labels)

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Tensor | State, Tensor]]:
        labels = (self.labels[rows].to(self.trainer.cluster.device) for rows in indices)
        return zip(self.trainer.train_inputs.batches(indices, epoch), labels, strict=True)

    def forward(self, batch: tuple[Tensor | State, Tensor]) -> Tensor:
        (inputs, labels), cluster = batch, self.trainer.cluster
        state = self.trainer.state(self.vit, inputs)
        if self.vit.aggregation is not None:
            state, labels = state._replace(summaries=cluster.whole_batch(state.summaries)), cluster.whole_batch(labels)
        smoothing = self.trainer.recipe.label_smoothing
        return F.cross_entropy(self.vit.finish(state), labels, label_smoothing=smoothing) + state.loss.mean()

    def parameter_groups(self) -> list[dict[str, Any]]:
        recipe, groups = self.trainer.recipe, []
        for name, weight in self.vit.named_parameters():
            matrix, boost = weight.ndim > 1 and name.endswith("weight"), FRESH_BOOST if name in self.fresh else 1.0
            layer = name.rpartition(".")[0]
            if layer.endswith(("mlp.down", "attention.out")):
                # A layer scale was folded into these, and Adam's steps would swamp weights that it made small.
                boost *= min(float(self.vit.get_parameter(f"{layer}.weight").detach().std()) / TYPICAL_WEIGHT, 1)
            if weight.requires_grad:
                decay = recipe.weight_decay if matrix else 0.0
                groups.append({"params": [weight], "lr": recipe.learning_rate * boost, "weight_decay": decay})
        return groups

    @torch.no_grad()
    def settle(self) -> None:
        """Measures BatchNorm's statistics anew. Running means lag behind the weights, by enough to ruin an epoch."""
        trainer, cluster, head = self.trainer, self.trainer.cluster, self.vit.aggregation
        if head is None:
            return
        summaries = torch.zeros(min(self.size, SETTLING_IMAGES), len(self.vit.summarized), head.norm1.num_features)
        indices = list(batched(cluster.share(range(len(summaries))), SCORING_BATCH))
        for rows, batch in zip(indices, trainer.train_inputs.batches(indices, 0), strict=True):
            with cluster.autocast(trainer.precision):
                summaries[rows] = trainer.state(self.vit, batch).summaries.float().cpu()
        torch.optim.swa_utils.update_bn([cluster.total(summaries).to(cluster.device)], head)

    def validate(self) -> dict[str, float]:
        trainer = self.trainer
        scores = trainer.score(self.vit, trainer.examples.validation, trainer.validation_inputs, trainer.precision)
        return {"validation_loss": float(scores.losses.mean()), "validation_top1": float(scores.hits.mean())}
