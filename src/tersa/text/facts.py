"""Whether a language model finds a fact that is planted in a long text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tersa.data.facts import Fact, draw_facts, plant, question
from tersa.data.text import encoder, special_tokens_around
from tersa.errors import TersaError
from tersa.measure.intervals import share_estimate, with_interval
from tersa.progress import track
from tersa.text.generation import generation_options

USUAL_PROMPTS = 40
SPARE_TOKENS = 8  # for an answer that is wordier than the fact, and for a text that is cut anew into more tokens
DEPTHS = "first third", "middle third", "last third"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    fact: Fact
    depth: float
    answer_tokens: int


def fact_prompts(tokens: np.ndarray, tokenizer: Any, context: int, seed: int) -> list[Prompt]:
    """One for each whole window. A prompt and its answer fill `context` tokens, and the depths are spread evenly."""
    if not (count := len(tokens) // context):
        raise TersaError(f"The text has {len(tokens):,} tokens, fewer than one prompt. Choose a shorter --context.")
    random = np.random.default_rng(seed)
    encode = encoder(tokenizer)
    chat = bool(tokenizer.chat_template)
    (opening, closing), prompts = special_tokens_around(tokenizer, chat), []
    for number, depth in enumerate((random.permutation(count) + random.random(count)) / count):
        (fact,) = draw_facts(random)
        asked = (
            f"\n\n{question([fact])}" if chat else f"\n\nQuestion: {question([fact])}\nAnswer: The {fact.subject} is"
        )
        sentence, ending = map(len, encode([fact.sentence, asked]))
        room = context - len(opening + closing) - ending - 2 * (sentence + SPARE_TOKENS)
        if room < sentence:
            raise TersaError(
                f"{context:,} tokens leave no room for a fact and its question. Choose a longer --context."
            )
        text = plant(fact, tokenizer.decode(tokens[number * context :][:room].tolist()), depth)
        ids = opening + encode([text + asked])[0] + closing
        prompts.append(Prompt(ids, fact, depth, min(sentence + SPARE_TOKENS, context - len(ids))))
    return prompts


def found_facts(model: Any, tokenizer: Any, prompts: Sequence[Prompt], title: str = "Asking") -> np.ndarray:
    """For each prompt, whether the greedy answer holds the fact's value."""
    found = []
    for prompt in track(prompts, title):
        inputs = torch.tensor([prompt.ids], device=model.device)
        written = model.generate(inputs, do_sample=False, **generation_options(model, inputs, prompt.answer_tokens))
        found.append(prompt.fact.is_in(tokenizer.decode(written.sequences[0, inputs.shape[1] :])))
    return np.array(found)


def fact_figures(prompts: Sequence[Prompt], found: np.ndarray, original: np.ndarray | None) -> dict[str, Any]:
    """Returns the share of the facts that were found, in all and by their depth."""
    thirds = np.array([int(len(DEPTHS) * prompt.depth) for prompt in prompts])
    figures: dict[str, Any] = with_interval("facts_found", share_estimate(found))
    hits = {"prompts": np.ones_like(found), "found": found}
    if original is not None:
        figures |= with_interval("original_facts_found", share_estimate(original))
        figures |= with_interval("facts_kept", share_estimate(found[original])) if original.any() else {}
        hits["original_found"] = original
    by_depth = {name: {key: int(own[thirds == n].sum()) for key, own in hits.items()} for n, name in enumerate(DEPTHS)}
    return figures | {"prompts": len(prompts), "by_depth": by_depth}
