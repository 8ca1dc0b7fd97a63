"""The task of predicting tokens, for one of our language models or a pretrained one."""

import copy
import hashlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.data.text import Corpus, tokens_digest
from tersa.jobs.text.evaluate import figures, scoring_batch
from tersa.jobs.train.checkpoint import BYTES_PER_PARAMETER, Checkpoint
from tersa.jobs.train.cluster import Cluster, Precision
from tersa.jobs.train.experiment import Experiment, Outcome
from tersa.jobs.train.loop import Loop, Plan, Progress, Task
from tersa.jobs.train.recipe import MIXING_OPTIONS, Recipe
from tersa.measure.perplexity import group_means, token_losses, windows_of
from tersa.models.language.base import LanguageModel
from tersa.models.language.sizes import LANGUAGE_MODELS, new_language_model
from tersa.models.language.tlinformer import TLinFormer
from tersa.models.room import check_room
from tersa.models.sequence.spec import Mixing

SCHEDULE_OPTIONS = "context", "epochs", "batch", "learning_rate", "weight_decay", "precision"
DATA_OPTIONS = "tokenizer", "max_tokens"
SHAPE_OPTIONS = "attention", *MIXING_OPTIONS, "width", "window", "summary", "dropout"

TOKENS_PER_STEP, TOKENS_PER_RUN, MOST_EPOCHS = 2048, 3_000_000, 20
MOST_VALIDATIONS = 10
NARROW = 128  # up to this width a model counts as tiny
BETAS, IGNORED = (0.9, 0.95), -100


class Pupil:
    """The model that a run starts from: one of our names, with the recipe's shape, or a copy of a trained one."""

    def __init__(self, base: Any, recipe: Recipe, vocabulary: int, context: int) -> None:
        self.base, self.named, self.options = base, isinstance(base, str), dict[str, Any]()
        if self.named:
            self.options = _shape(base, recipe) | {"vocab_size": vocabulary, "context": context}
            with torch.device("meta"):
                base = new_language_model(base, **self.options)
        else:
            recipe.refuse(SHAPE_OPTIONS, "a trained model keeps its shape")
        self.blank, self.context, self.tiny = base, context, base.config.hidden_size <= NARROW

    def model(self, seed: int) -> Any:
        torch.manual_seed(seed)
        if self.named:
            return new_language_model(self.base, **self.options)
        model = copy.deepcopy(self.base).float().requires_grad_()
        if isinstance(model, LanguageModel):
            model.config.context = self.context
        return model

    def digest(self) -> str:
        return self.base if self.named else weights_digest(self.base)

    def step_bytes(self, tokens: int, trained: bool = True) -> float:
        """Roughly: logits, activations, and the weights with their gradients and moments."""
        config = self.blank.config
        per_layer = 100 * config.hidden_size
        layers = config.num_hidden_layers
        if isinstance(self.blank, TLinFormer):  # every window restores all the history before it
            layers += (config.blocks - 0.5) * self.context / config.window / 2 + layers * config.summary / config.window
        return tokens * (12 * config.vocab_size + layers * per_layer) + 20 * trained * self.blank.num_parameters()


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, weight in sorted(model.state_dict().items()):
        digest.update(weight.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _shape(name: str, recipe: Recipe) -> dict[str, Any]:
    size = LANGUAGE_MODELS[name]
    usual = size.model.config_class(**size.sizes)
    if size.model is TLinFormer:
        options = recipe.given(["attention", *MIXING_OPTIONS, "window", "summary"])
    else:
        recipe.refuse(["window", "summary"], "only TLinFormer has those")
        options = recipe.mixing(Mixing()).model_dump()
    if recipe.width:
        inner = round(recipe.width * usual.intermediate_size / usual.hidden_size)
        options |= {"hidden_size": recipe.width, "intermediate_size": inner}
    narrow = (recipe.width or usual.hidden_size) <= NARROW
    return options | {"dropout": (0.0 if narrow else 0.2) if recipe.dropout is None else recipe.dropout}


class TokenTrainer(Experiment):
    """A subclass supplies the sequences and the score."""

    size: int  # sequences per epoch

    def __init__(self, pupil: Pupil, recipe: Recipe, cluster: Cluster, **defaults: Any) -> None:
        batch = math.ceil(max(TOKENS_PER_STEP // pupil.context, 1) / cluster.size) * cluster.size
        rate = (4e-3 if pupil.tiny else 3e-4) / (1 if pupil.named else 6)
        usual = {"batch": batch, "learning_rate": rate, "weight_decay": 0.06, "context": pupil.context}
        super().__init__(recipe.with_defaults(**usual | defaults), cluster)
        self.pupil, self.context = pupil, pupil.context
        needed = pupil.step_bytes(self.recipe.batch // cluster.size * self.context, not recipe.kv_budget)
        check_room(needed, cluster.device, "A training step", "Choose a smaller --batch or --context.")

    def sequences(self, indices: list[int], epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The inputs, and the token that should follow each, or IGNORED."""
        raise NotImplementedError

    def validate(self, model: Any) -> dict[str, float]:
        raise NotImplementedError

    def model(self, seed: int) -> Any:
        return self.pupil.model(seed)

    def loss(self, model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(
            model(inputs, use_cache=False).logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED
        )

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[Any, Progress]:
        epochs = self.recipe.epochs or 1
        with self.cluster.own_generators():
            model = self.model(seed).to(self.cluster.device)
            plan = Plan(epochs, self.recipe.batch, self.precision, seed, select, math.ceil(epochs / MOST_VALIDATIONS))
            return model, Loop(_Prediction(self, model), plan, self.cluster, checkpoint).run()


class _Prediction(Task):
    def __init__(self, trainer: TokenTrainer, model: nn.Module) -> None:
        super().__init__()
        self.trainer, self.model, self.size = trainer, model, trainer.size

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[list[Tensor]]:
        for rows in indices:
            yield [
                torch.from_numpy(part).to(self.trainer.cluster.device, torch.long)
                for part in self.trainer.sequences(rows, epoch)
            ]

    def forward(self, batch: list[Tensor]) -> Tensor:
        return self.trainer.loss(self.model, *batch)

    def parameter_groups(self) -> list[dict[str, Any]]:
        recipe, groups = self.trainer.recipe, {True: list[Tensor](), False: list[Tensor]()}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                groups[weight.ndim > 1 and name.endswith("weight")].append(weight)
        return [
            {
                "params": weights,
                "lr": recipe.learning_rate,
                "weight_decay": recipe.weight_decay * decays,
                "betas": BETAS,
            }
            for decays, weights in groups.items()
            if weights
        ]

    def validate(self) -> dict[str, float]:
        return self.trainer.validate(self.model)


class TextTrainer(TokenTrainer):
    metric, validated_tokens = "perplexity", 2**16
    options: tuple[str, ...] = (*SCHEDULE_OPTIONS, *DATA_OPTIONS, *SHAPE_OPTIONS)

    def __init__(
        self, pupil: Pupil, corpus: Corpus, tokenizer: Any, recipe: Recipe, cluster: Cluster, **defaults: Any
    ) -> None:
        epochs = min(max(round(TOKENS_PER_RUN / len(corpus.train)), 1), MOST_EPOCHS) if pupil.named else 1
        super().__init__(pupil, recipe, cluster, **{"epochs": epochs} | defaults)
        self.corpus, self.tokenizer, self.size = corpus, tokenizer, len(corpus.train) // self.context
        self.split, self.held_out = corpus.held_out

    def sequences(self, indices: list[int], epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Each epoch after the first cuts the text at other places."""
        shift = epoch and int(np.random.default_rng(epoch).integers(self.context))
        starts = np.minimum(np.array(indices) * self.context + shift, len(self.corpus.train) - self.context)
        windows = np.asarray(self.corpus.train[starts[:, None] + np.arange(self.context)])
        return windows[:, :-1], windows[:, 1:]

    def losses(self, model: Any, tokens: np.ndarray, precision: Precision = "fp32") -> list[np.ndarray]:
        share = self.cluster.share(windows_of(tokens, self.context))
        with self.cluster.autocast(precision):
            return self.cluster.joined(token_losses(model.eval(), share, 2 * scoring_batch(self.context)))

    def validate(self, model: Any) -> dict[str, float]:
        losses = self.losses(model, self.corpus.validation[: max(self.validated_tokens, self.context)], self.precision)
        return {"validation_loss": float(np.concatenate(losses).mean())}

    def outcome(self, model: Any) -> Outcome:
        return Outcome(group_means(self.losses(model, self.held_out, self.precision)))

    def final_report(self, model: Any) -> dict[str, Any]:
        return figures(self.losses(model, self.held_out))

    def disk_bytes(self) -> int:
        return (5 if self.recipe.kv_budget else BYTES_PER_PARAMETER) * self.pupil.blank.num_parameters()

    def summary(self) -> str:
        return (
            f"{self.size:,} windows of {self.context:,} tokens to train on, and {len(self.held_out):,} tokens to score"
        )

    def held_out_names(self) -> list[str]:
        return [tokens_digest(self.held_out), str(self.context)]

    def sources(self) -> dict[str, Any]:
        return self._digests

    @cached_property
    def _digests(self) -> dict[str, str]:
        corpus = self.corpus
        return {"model": self.pupil.digest(), "data": tokens_digest(corpus.train, corpus.validation, corpus.test)}
