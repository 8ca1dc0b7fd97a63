"""CSAT in its paper's setting, vision and language: TrOCR's character error with compressed cross-attention."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tersa.adapt.compress.site import Compression
from tersa.errors import TersaError
from tersa.jobs.study.decoder_fit import DecoderFit, seeded
from tersa.jobs.study.lines import EncodedLines
from tersa.measure.edits import character_errors
from tersa.models.checked import checked
from tersa.nn.csat import DECODERS
from tersa.nn.csat.layer import SPARSITY, STEPS
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster
from tersa.training.experiment import Outcome
from tersa.training.loop import Progress
from tersa.training.recipe import CsatRecipe, Options, ReadingRecipe, Recipe

TIMED_TOKENS = 12


class _Decoders(nn.ModuleList):
    """One per layer. Called, it takes the heads of all layers side by side."""

    def forward(self, mixed: Tensor) -> tuple[Tensor]:
        return (torch.cat([own(part)[0] for own, part in zip(self, mixed.chunk(len(self), 1), strict=True)], 1),)


class Reading(DecoderFit):
    """With no budget, attention is exact."""

    metric = "character_error"
    recipe: ReadingRecipe

    def __init__(self, lines: EncodedLines, options: Options, cluster: Cluster) -> None:
        recipe = ReadingRecipe.of(options, "a study of reading")
        if recipe.kv_budget is None:
            recipe.refuse(CsatRecipe.model_fields.keys() - Recipe.model_fields, "there is no kv_budget")
        if recipe.decoder == "basis-pursuit":
            raise TersaError("Basis pursuit is too slow to read lines with. Choose lista, ista or none.")
        super().__init__(recipe.with_defaults(batch=64, epochs=10), cluster)
        self.lines, self.split, budget = lines, lines.split, recipe.kv_budget
        self.settings = None if budget is None else checked(Compression, {"budget": budget} | recipe.given(["phi"]))

    def decoders(self) -> Any:
        build, steps = DECODERS[self.recipe.decoder or "none"], self.recipe.decoder_steps or STEPS
        trocr = self.lines.trocr
        return _Decoders(build(trocr.width, steps, SPARSITY, trocr.heads) for _ in trocr.sites) if build else ()

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[Any, Progress]:
        settings, decoders = self.settings and seeded(self.settings, seed), self.decoders()
        if self.recipe.decoder != "lista":
            return (settings, decoders), Progress()
        both = self.lines.outputs(settings), self.lines.outputs(None)
        return (settings, decoders), self.fit_decoder(decoders, *both, seed, checkpoint)

    def outcome(self, model: Any) -> Outcome:
        settings, decoders = model
        read = self.lines.read(settings, decoders) if decoders else self.lines.undecoded(settings)
        return Outcome(character_errors(read, self.lines.lines[True]))

    def timed_line(self) -> Callable[[], Tensor]:
        trocr, encoded, decoders = self.lines.trocr, self.lines.one_encoded, self.decoders()
        return lambda: trocr.write(list(trocr.compress(encoded, self.settings)), decoders, TIMED_TOKENS)

    def held_out_names(self) -> list[str]:
        return self.lines.lines[True]

    @cached_property
    def sources(self) -> dict[str, Any]:
        return self.lines.digests | {"task": "reading"}
