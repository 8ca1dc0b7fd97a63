"""A vision-language model's right answers, with merged tokens, a compressed cache, or smaller pictures."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tersa.adapt.compress.model import compress
from tersa.adapt.towers import with_keep_rate
from tersa.adapt.vision_language import on_model, question_inputs
from tersa.data.images import SUFFIXES, find_files
from tersa.data.questions import LETTERS, Question, about_pages, about_photos
from tersa.jobs.study.decoder_fit import seeded
from tersa.kinds.language import Language
from tersa.progress import track
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster
from tersa.training.experiment import Experiment, Outcome
from tersa.training.loop import Progress
from tersa.training.recipe import Options, QuestionRecipe
from tersa.training.text import weights_digest

USUAL_QUESTIONS, ANSWER_TOKENS = 100, 14

Seen = dict[tuple[Any, ...], Any]  # the tower's outputs, which variants of the cache share


class Questions(Experiment):
    metric, split = "answers", "all"
    recipe: QuestionRecipe

    def __init__(self, kind: Language, data: Path, options: Options, cluster: Cluster, seen: Seen) -> None:
        recipe = QuestionRecipe.of(options, "a study of questions")
        super().__init__(recipe, cluster)
        self.kind, self.processor, self.seen = kind, kind.processor(), seen
        self.settings = kind.compression(recipe.kv_budget, recipe.phi, recipe.prefill)
        ask = about_photos if data.is_dir() and find_files(data, SUFFIXES) else about_pages
        self.questions = ask(data, recipe.max_images or USUAL_QUESTIONS)
        self.right_answers = cache(self._right_answers)

    def model(self, seed: int) -> Any:
        model, recipe = self.kind.on(self.cluster.device), self.recipe
        model = with_keep_rate(model, recipe.reducer, recipe.keep_rate) if recipe.reducer or recipe.keep_rate else model
        return compress(model, seeded(self.settings, seed)) if self.settings else model

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[Any, Progress]:
        """Returns only a seed for the model, as most variants answer alike under any."""
        return (seeded(self.settings, seed).seed if self.settings else 0), Progress()

    @cached_property
    def processor_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {} if self.recipe.tiles else {"do_image_splitting": False}
        if side := self.recipe.image_size:
            options["size"] = self.kind.picture_size(side)
        return options

    def inputs(self, question: Question) -> dict[str, Any]:
        inputs = question_inputs(self.processor, [question.picture()], question.text, **self.processor_options)
        return on_model(inputs, self.kind.on(self.cluster.device))

    def outcome(self, model: int) -> Outcome:
        return Outcome(self.right_answers(model))

    def first_token(self) -> Callable[[], object]:
        """Returns a call that goes from the processor's output to the first token."""
        model, inputs = self.model(0), self.inputs(self.questions[0])
        return lambda: model.generate(**inputs, max_new_tokens=1, do_sample=False).cpu()

    def held_out_names(self) -> list[str]:
        return [question.name for question in self.questions]

    @cached_property
    def sources(self) -> dict[str, Any]:
        data = hashlib.sha256(repr([(one.name, one.text) for one in self.questions]).encode()).hexdigest()
        return {"model": weights_digest(self.kind.on(torch.device("cpu"))), "data": data, "task": "questions"}

    @torch.no_grad()
    def _right_answers(self, seed: int) -> np.ndarray:
        model = self.model(seed)
        return np.array([self._is_right(model, question) for question in track(self.questions, "Asking")], float)

    def _is_right(self, model: Any, question: Question) -> bool:
        inputs, recipe = self.inputs(question), self.recipe
        of_pictures = {name: inputs.pop(name) for name in [*inputs] if name.startswith("pixel_")}
        key = self.kind.name, question.name, recipe.reducer, recipe.keep_rate, recipe.image_size, recipe.tiles
        if key not in self.seen:
            grid = {name: x for name, x in inputs.items() if name == "image_grid_thw"}
            features = model.get_image_features(**of_pictures, **grid, return_dict=True)
            self.seen[key] = type(features)(pooler_output=features.pooler_output)
        options = {"mm_encoder_outputs": {"image": self.seen[key]}, "max_new_tokens": ANSWER_TOKENS, "do_sample": False}
        reply = self.processor.decode(model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :])
        if not question.by_letter:
            return question.answer in reply
        return re.findall(rf"\b[{LETTERS}]\b", reply)[:1] == [question.answer]
