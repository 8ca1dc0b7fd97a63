"""How far compressed attention is from exact attention, on a pretrained model's own queries, keys and values."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor, nn

from tersa.adapt.compress.model import check_family, head_sizes
from tersa.adapt.compress.site import CompressedSite, Compression, Source
from tersa.adapt.language import fetch_pretrained
from tersa.data.text import Texts, encoder, read_corpus, tokens_digest
from tersa.errors import TersaError
from tersa.jobs.study.captured import Window, capture
from tersa.jobs.study.decoder_fit import DecoderFit, relative_errors, seeded
from tersa.kinds.base import Given
from tersa.kinds.language import Language
from tersa.measure.perplexity import windows_of
from tersa.models.checked import checked
from tersa.models.room import check_room
from tersa.nn.csat import DECODERS
from tersa.nn.csat.decoders import Ista
from tersa.nn.csat.layer import SPARSITY, STEPS
from tersa.nn.state import Groups
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster
from tersa.training.experiment import Outcome
from tersa.training.loop import Progress
from tersa.training.recipe import KvRecipe, Options
from tersa.training.text import weights_digest

USUAL_WINDOWS = 8
SCORED_QUERIES = 8  # per window and head; few, as basis pursuit solves a linear program for each
ENTROPIES = 0, 1, 2, 3, 4, np.inf  # the ranges' edges, in nats


class Activations:
    """A model's queries, keys and values on a text. What the variants share is computed once."""

    def __init__(
        self, name: str, data: Path, tokenizer: str | None, context: int | None, max_tokens: int | None
    ) -> None:
        texts, kind = Texts(data), Language(Given(name))  # it need not be causal
        config = kind.config
        check_family(config)
        self.context, encode = kind.context(context), encoder(kind.tokenizer(tokenizer))
        corpus = read_corpus(texts, encode, self.context, max_tokens or USUAL_WINDOWS * self.context)
        self.split, held_out = corpus.held_out
        self.texts = [
            [one for one in windows_of(part, self.context) if len(one) == self.context]
            for part in (corpus.train, held_out)
        ]
        if len(self.texts[1]) < 2:
            raise TersaError(
                f"The {self.split} text needs two windows of {self.context:,} tokens. Choose a shorter context."
            )
        self.model, self.sizes = fetch_pretrained(name), head_sizes(config)
        needed = 16 * sum(map(len, self.texts)) * self.context * config.hidden_size * config.num_hidden_layers
        check_room(needed, torch.device("cpu"), "Keeping every layer's keys", "Lower max_tokens.")
        self.digests = {"model": weights_digest(self.model), "data": tokens_digest(corpus.train, held_out)}
        self.second_half = torch.arange(self.context // 2, self.context)
        self.windows: Callable[[bool], list[Window]] = lru_cache(2)(lambda held: capture(self.model, self.texts[held]))
        self.mixed: Callable[..., Tensor] = lru_cache(8)(self._mixed)

    def positions(self, held_out: bool) -> Tensor:
        return (
            self.second_half[:: max(len(self.second_half) // SCORED_QUERIES, 1) + 1] if held_out else self.second_half
        )

    def exact(self, held_out: bool) -> list[Tensor]:
        """The outputs and the entropies, with a row per window."""
        both = (window.exact(self.positions(held_out)) for window in self.windows(held_out))
        return [torch.cat(part) for part in zip(*both, strict=True)]

    def _mixed(self, held_out: bool, settings: Compression) -> Tensor:
        return torch.cat(
            [attend(window, settings)[:, :, self.positions(held_out)] for window in self.windows(held_out)]
        )


@torch.no_grad()
def attend(window: Window, settings: Compression) -> Tensor:
    """Attends as `compress_attention` would, before any decoder."""
    site = CompressedSite(settings, window.queries.shape[1], window.keys.shape[1], window.keys.shape[3], 0)
    inputs = window.queries, window.keys, window.values, None
    mixed = (
        site.causal(Groups(site.new_memory), *inputs) if window.causal else site.across(Groups(Source), *inputs, True)
    )
    return mixed.transpose(1, 2)


class _Pursuit(nn.Module):
    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        dictionary = Ista(z.shape[-1], 1, 0).dictionary.detach()
        solved = np.stack([basis_pursuit(dictionary.double().numpy(), row) for row in z.flatten(0, -2).numpy()])
        coefficients = torch.from_numpy(solved).float().view(*z.shape[:-1], -1)
        return coefficients @ dictionary.T, coefficients


class ErrorProbe(DecoderFit):
    metric = "error"
    recipe: KvRecipe

    def __init__(self, activations: Activations, options: Options, cluster: Cluster) -> None:
        recipe = KvRecipe.of(options, "a study of attention's error")
        super().__init__(recipe.with_defaults(batch=128, epochs=4), cluster)
        self.activations, self.split = activations, activations.split
        self.settings = checked(Compression, {"budget": recipe.kv_budget or 128, "phi": recipe.phi or "clusters"})

    def decoder(self, heads: int) -> nn.Module | None:
        if self.recipe.decoder == "basis-pursuit":
            return _Pursuit()
        build = DECODERS[self.recipe.decoder or "none"]
        return build and build(self.activations.sizes[2], self.recipe.decoder_steps or STEPS, SPARSITY, heads)

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[Any, Progress]:
        settings = seeded(self.settings, seed)
        decoder = self.decoder(self.activations.windows(True)[0].queries.shape[1])
        if decoder is None or self.recipe.decoder != "lista":
            return (settings, decoder), Progress()
        both = self.activations.mixed(False, settings), self.activations.exact(False)[0]
        return (settings, decoder), self.fit_decoder(decoder, *both, seed, checkpoint)

    @torch.no_grad()
    def outcome(self, model: Any) -> Outcome:
        (settings, decoder), (exact, entropies) = model, self.activations.exact(True)
        mixed, used = self.activations.mixed(True, settings), None
        if decoder:
            mixed, coefficients = decoder(mixed)
            used = float((coefficients != 0).float().mean())
        errors, parts = relative_errors(mixed, exact).flatten(1), {}
        for low, high in pairwise(ENTROPIES):
            inside = (low <= entropies.flatten(1)) & (entropies.flatten(1) < high)
            if inside.any(1).all():
                name = f"Entropy {low} to {high}" if high < np.inf else f"Entropy over {low}"
                parts[name] = ((errors * inside).sum(1) / inside.sum(1)).numpy()
        return Outcome(errors.mean(1).numpy(), {"atoms_used": used}, parts)

    def held_out_names(self) -> list[str]:
        return [*self.activations.digests.values(), str(self.activations.context)]

    @cached_property
    def sources(self) -> dict[str, Any]:
        return self.activations.digests | {"task": "attention-error"}


def basis_pursuit(dictionary: np.ndarray, row: np.ndarray) -> np.ndarray:
    """argmin ‖α‖₁ where dictionary α = row, as a linear program over α's positive and negative parts."""
    atoms = dictionary.shape[1]
    parts = linprog(np.ones(2 * atoms), A_eq=np.hstack([dictionary, -dictionary]), b_eq=row).x
    return parts[:atoms] - parts[atoms:]
