"""Fits Φ and the decoder of a compressed model to the original's predictions. The original's weights never change."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.adapt.compress.model import SITES, as_written, compress, usual_prefill
from tersa.data.training import TrainingData
from tersa.errors import TersaError
from tersa.kinds.language import Language
from tersa.measure.perplexity import perplexity_ratio, second_halves
from tersa.text.evaluate import figures
from tersa.training.cluster import Cluster
from tersa.training.recipe import KvRecipe
from tersa.training.text import LanguageModelling

FITTED_TOKENS, SCORED_TOKENS = 2**16, 2**14
COMPARED_POSITIONS = 256  # per window, as the logits of a large vocabulary cost more than the layers do
LEARNING_RATES = {"streaming": 1e-3, "exact": 1e-4}  # the second has less to mend, and fewer positions to learn from
COMPARED_BLOCKS = 8  # after an exact prefill, as each is a call of its own


class KvFit(LanguageModelling):
    validated_tokens, bytes_per_weight = SCORED_TOKENS // 4, 0

    def __init__(self, kind: Language, data: TrainingData, recipe: KvRecipe, cluster: Cluster) -> None:
        decoding = {"learned": True, "decoder": "lista"} | recipe.given(["decoder", "decoder_steps"])
        recipe, context = recipe.with_defaults(prefill=usual_prefill(kind.config)), kind.context(recipe.context)
        settings = kind.compression(recipe.kv_budget, recipe.phi, recipe.prefill, **decoding)
        assert settings is not None
        if context - 1 <= settings.budget:
            raise TersaError(
                f"A context of {context:,} fits a budget of {settings.budget:,}, so there is nothing to fit. "
                "Choose a longer --context or a smaller --kv-budget."
            )
        if settings.phi == "latest" and settings.decoder == "none":
            raise TersaError("With the phi latest and no decoder, there is nothing to fit.")
        super().__init__(
            kind, data, recipe, cluster, batch=cluster.size, learning_rate=LEARNING_RATES[settings.prefill]
        )
        self.settings, self.original = settings, self.base.to(cluster.device)
        self.held_out = self.held_out[: recipe.max_tokens or max(SCORED_TOKENS, 4 * context)]

    def usual_tokens(self, context: int) -> int:
        return max(FITTED_TOKENS, 16 * context)

    def disk_bytes(self) -> int:
        return 5 * self.base.num_parameters()  # only a few weights have a checkpoint

    def model(self, seed: int) -> Any:
        model = compress(self.original, self.settings.model_copy(update={"seed": seed}))
        for name, weight in model.named_parameters():
            weight.requires_grad &= name.startswith(SITES)
        return model

    def loss(self, model: Any, batch: list[Tensor]) -> Tensor:
        """The divergence from the original, at positions past the budget."""
        exact, positions = self.settings.prefill == "exact", self._compared_positions(batch[0])
        inputs = batch[0][:, : int(positions.max()) + 1]
        options = {"use_cache": False, "logits_to_keep": positions.to(inputs.device)}
        with torch.no_grad():
            expected = self.original(inputs, **options).logits
        model.eval()  # with no dropout
        actual = self._after_prompt(model, inputs, int(positions[0])) if exact else model(inputs, **options).logits
        actual, expected = (logits.float().log_softmax(-1).flatten(0, 1) for logits in (actual, expected))
        return F.kl_div(actual, expected, reduction="batchmean", log_target=True)

    def _compared_positions(self, inputs: Tensor) -> Tensor:
        """A fit to prompts of one length harms others, so the tokens themselves draw where a prompt ends."""
        budget, length = self.settings.budget, inputs.shape[1]
        if self.settings.prefill == "streaming":
            return torch.arange(length - 1, budget - 1, -math.ceil((length - budget) / COMPARED_POSITIONS))
        count = min(COMPARED_BLOCKS * self.settings.layout.block, length - budget)
        prompt = budget + int(inputs.sum()) % (length - budget - count + 1)
        return torch.arange(prompt, prompt + count)

    def _after_prompt(self, model: Any, inputs: Tensor, prompt: int) -> Tensor:
        """The logits of the other tokens, as if the model were writing them."""
        cache = model(inputs[:, :prompt], use_cache=True, logits_to_keep=1).cache
        blocks = inputs[:, prompt:].split(self.settings.layout.block, 1)
        return torch.cat([model(block, cache=cache, **as_written(model)).logits for block in blocks], 1)

    def scores(self, model: Any) -> dict[str, Any]:
        original, fitted = self.losses(self.original, self.held_out), self.losses(model, self.held_out)
        unfitted = self.losses(self.model(self.recipe.seed), self.held_out)
        before, gain = (
            perplexity_ratio(*map(second_halves, pair)) for pair in [(unfitted, original), (fitted, unfitted)]
        )
        return figures(fitted, original) | {
            "kv_budget": self.settings.budget,
            "unfitted_ratio_second_half": before.value,
            "fit_ratio_second_half": gain.value,
            "fit_ratio_second_half_interval": [gain.low, gain.high],
        }
