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

from tersa.adapt.compress.model import SETTINGS
from tersa.data.text import tokens_digest
from tersa.data.training import TrainingData
from tersa.deploy.language import SavedText
from tersa.kinds.language import Language
from tersa.measure.perplexity import group_means, token_losses, windows_of
from tersa.models.language.base import LanguageModel
from tersa.models.language.sizes import new_language_model
from tersa.models.language.tlinformer import TLinFormer, TLinFormerConfig
from tersa.models.room import check_room
from tersa.models.sequence.spec import Mixing
from tersa.text.evaluate import figures, scoring_batch
from tersa.training.checkpoint import BYTES_PER_PARAMETER
from tersa.training.cluster import Cluster, Precision
from tersa.training.experiment import Experiment, Finished, Outcome
from tersa.training.loop import Progress, decays
from tersa.training.recipe import CorpusRecipe, ShapeRecipe

TOKENS_PER_STEP, TOKENS_PER_RUN, MOST_EPOCHS = 2048, 3_000_000, 20
NARROW = 128  # up to this width a model counts as tiny
BETAS, IGNORED = (0.9, 0.95), -100


class TokenTask(Experiment):
    """It starts from one of our names, in the recipe's shape, or from a copy of a trained model."""

    bytes_per_weight = 20  # with its gradient and Adam's moments

    def __init__(
        self, kind: Language, recipe: Any, vocabulary: int, context: int, cluster: Cluster, **defaults: Any
    ) -> None:
        self.kind, self.context = kind, context
        if kind.untrained:
            self.shape = _shape(kind.config, recipe) | {"vocab_size": vocabulary, "context": context}
            with torch.device("meta"):
                self.base: Any = new_language_model(kind.given.hub_name, **self.shape)
        else:
            self.base = kind.on(torch.device("cpu"))
        batch = math.ceil(max(TOKENS_PER_STEP // context, 1) / cluster.size) * cluster.size
        rate = (4e-3 if self.base.config.hidden_size <= NARROW else 3e-4) / (1 if kind.untrained else 6)
        usual = {"batch": batch, "learning_rate": rate, "weight_decay": 0.06, "context": context}
        super().__init__(recipe.with_defaults(**usual | defaults), cluster)
        check_room(self.step_bytes(), cluster.device, "A training step", "Choose a smaller --batch or --context.")

    def step_bytes(self) -> float:
        """Roughly: logits, activations and weights."""
        config, tokens = self.base.config, self.recipe.batch // self.cluster.size * self.context
        layers = config.num_hidden_layers
        if isinstance(self.base, TLinFormer):  # every window restores all the history before it
            layers += (config.blocks - 0.5) * self.context / config.window / 2 + layers * config.summary / config.window
        per_token = 12 * config.vocab_size + 100 * layers * config.hidden_size
        return tokens * per_token + self.bytes_per_weight * self.base.num_parameters()

    def model(self, seed: int) -> Any:
        torch.manual_seed(seed)
        if self.kind.untrained:
            return new_language_model(self.kind.given.hub_name, **self.shape)
        model = copy.deepcopy(self.base).float().requires_grad_()
        if isinstance(model, LanguageModel):
            model.config.context = self.context
        return model

    def sequences(self, indices: list[int], epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The inputs, and the token that should follow each, or IGNORED."""
        raise NotImplementedError

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[list[Tensor]]:
        for rows in indices:
            yield [torch.from_numpy(part).to(self.cluster.device, torch.long) for part in self.sequences(rows, epoch)]

    def loss(self, model: Any, batch: list[Tensor]) -> Tensor:
        logits = model(batch[0], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), ignore_index=IGNORED)

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        recipe, groups = self.recipe, {True: list[Tensor](), False: list[Tensor]()}
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                groups[decays(name, weight)].append(weight)
        return [
            {"params": weights, "lr": recipe.learning_rate, "weight_decay": recipe.weight_decay * on, "betas": BETAS}
            for on, weights in groups.items()
            if weights
        ]


class LanguageModelling(TokenTask):
    metric, validated_tokens = "perplexity", 2**16
    recipe: CorpusRecipe

    def __init__(
        self, kind: Language, data: TrainingData, recipe: CorpusRecipe, cluster: Cluster, **defaults: Any
    ) -> None:
        if isinstance(recipe, ShapeRecipe) and not kind.untrained:
            recipe.refuse(
                ShapeRecipe.model_fields.keys() - CorpusRecipe.model_fields, "a trained model keeps its shape"
            )
        context, _ = kind.context(recipe.context), data.texts  # before a download
        self.tokenizer = kind.tokenizer(recipe.tokenizer)
        self.corpus = corpus = data.corpus(self.tokenizer, context, recipe.max_tokens or self.usual_tokens(context))
        epochs = min(max(round(TOKENS_PER_RUN / len(corpus.train)), 1), MOST_EPOCHS) if kind.untrained else 1
        super().__init__(kind, recipe, len(self.tokenizer), context, cluster, epochs=epochs, **defaults)
        self.size = len(corpus.train) // context
        self.notes = [*corpus.notes]
        self.split, self.held_out = corpus.held_out

    def usual_tokens(self, context: int) -> int | None:
        """Returns how many tokens to read of each split, or None for all."""
        return None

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

    def scores(self, model: Any) -> dict[str, Any]:
        return figures(self.losses(model, self.held_out))

    def finish(self, model: Any, run: Progress) -> Finished:
        if self.split == "validation" and run.best_epoch < len(run.history):
            self.notes.append(
                f"Epoch {run.best_epoch} was chosen by this same text, which flatters it a little. A test.txt would "
                "give an unbiased figure."
            )
        report = {
            "task": "text",
            **self.scores(model),
            "tokens": {"train": len(self.corpus.train), "scored": len(self.held_out)},
            "options": self.reported_options(),
            "compression": getattr(model.config, SETTINGS, None),
            "parameters": model.num_parameters(),
        }
        model.tokenizer = self.tokenizer
        return report, model.eval(), SavedText(model, self.tokenizer, {})

    def disk_bytes(self) -> int:
        return BYTES_PER_PARAMETER * self.base.num_parameters()

    def summary(self) -> str:
        return (
            f"{self.size:,} windows of {self.context:,} tokens to train on, and {len(self.held_out):,} tokens to score"
        )

    def held_out_names(self) -> list[str]:
        return [tokens_digest(self.held_out), str(self.context)]

    @cached_property
    def sources(self) -> dict[str, Any]:
        model, corpus = self.kind.given.hub_name if self.kind.untrained else weights_digest(self.base), self.corpus
        return {"model": model, "data": tokens_digest(corpus.train, corpus.validation, corpus.test)}


def weights_digest(model: nn.Module) -> str:
    """Hashes a model's weights."""
    digest = hashlib.sha256()
    for _, weight in sorted(model.state_dict().items()):
        digest.update(weight.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _shape(usual: Any, recipe: ShapeRecipe) -> dict[str, Any]:
    """The changes to a new model's usual config."""
    if isinstance(usual, TLinFormerConfig):
        options = recipe.given([*Mixing.model_fields, "window", "summary"])
    else:
        recipe.refuse(["window", "summary"], "only TLinFormer has those")
        options = recipe.mixing(Mixing()).model_dump()
    if recipe.width:
        inner = round(recipe.width * usual.intermediate_size / usual.hidden_size)
        options |= {"hidden_size": recipe.width, "intermediate_size": inner}
    narrow = (recipe.width or usual.hidden_size) <= NARROW
    return options | {"dropout": (0.0 if narrow else 0.2) if recipe.dropout is None else recipe.dropout}
