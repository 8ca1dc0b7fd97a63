"""Language models side by side: time to the first token, time per token and the cache, by length."""

import copy
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tersa.adapt.compress.model import compress, compression_of
from tersa.adapt.source import inference
from tersa.adapt.towers import with_keep_rate
from tersa.adapt.vision_language import on_model, question_inputs, reads_pictures, text_config
from tersa.data.images import find_images
from tersa.data.samples import sample_crops
from tersa.errors import TersaError
from tersa.kinds import Model
from tersa.kinds.language import resolve_language
from tersa.measure.cache import cache_size
from tersa.measure.machine import describe_machine
from tersa.measure.timer import Timings, time_interleaved
from tersa.models.devices import torch_threads
from tersa.models.language.base import LanguageModel
from tersa.models.language.cache import cache_bytes
from tersa.models.language.limits import check_length, length_limit
from tersa.models.picture import read_image
from tersa.models.room import check_room
from tersa.options import read_lengths, refuse_options
from tersa.progress import notice
from tersa.report.frame import check_picture_path, save_picture
from tersa.report.lengths import plot_by_length

FEWEST_STEPS, WARM_UP_TOKENS = 64, 1100
TIME_LIMIT = 30
QUESTION = "What is in this picture?"


def bench_text(
    models: Sequence[Model],
    batch: int,
    rounds: int,
    device: torch.device,
    threads: int,
    context: str | int | Sequence[int | str] | None = None,
    kv_budget: int | None = None,
    phi: str | None = None,
    prefill: str | None = None,
    keep_rate: float | None = None,
    images: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Times each model, and its copy for a budget or a keep rate. A vision-language model is asked about a picture."""
    kinds = [resolve_language(model) for model in models]
    configs = [kind.config for kind in kinds]
    if all(map(reads_pictures, configs)) and context is None:
        refuse_options("a question about a picture has one length", output=output)
        picture = read_image(find_images(Path(images))[0]) if images else next(iter(sample_crops(1).values()))
        prompts = [question_inputs(kind.processor(), [picture], QUESTION) for kind in kinds]
        context = max(prompt["input_ids"].shape[1] for prompt in prompts)
    else:
        refuse_options("it is for pictures, and the prompts here are text", keep_rate=keep_rate, images=images)
        prompts = [{} for _ in kinds]
    limit = min(map(length_limit, configs))
    sizes = read_lengths(sorted({min(length, limit) for length in (256, 1024, 4096)}) if context is None else context)
    if any(len(size) > 1 for size in sizes):
        raise TersaError("context takes token counts, as in 1k,8k,32k.")
    for config in configs:
        check_length(config, max(sizes)[0], "Choose a shorter --context.")
    settings = [kind.compression(kv_budget, phi, prefill) for kind in kinds]
    if output is not None:
        check_picture_path(Path(output), force)
    named, asked = list[tuple[str, Any]](), list[dict[str, Any]]()
    for kind, own, prompt in zip(kinds, settings, prompts, strict=True):
        name = str(kind.given.model) if kind.given.named else kind.name
        opened = kind.on(device)
        named.append((name, opened))
        named += [(f"{name}, budget {own.budget}", compress(opened, own))] if own else []
        if keep_rate is not None:
            named.append((f"{name}, keep rate {keep_rate:g}", with_keep_rate(opened, None, keep_rate)))
        asked += [prompt] * (len(named) - len(asked))
    # Each holds the prompt's cache, and one writes on a copy of its own.
    caches = [batch * cache_size(model, max(sizes)[0]) for _, model in named]
    check_room(sum(caches) + max(caches), device, "Holding the caches", "Choose a shorter --context.")
    with torch_threads(threads):
        rows = [row for (length,) in sizes for row in time_models(named, length, batch, rounds, asked)]
    if output is not None:
        save_picture(plot_by_length(rows, len(named)), Path(output))
    return {"batch": batch, "machine": describe_machine(device, threads), "language_models": rows}


class _Writer:
    """Reads a question, or else random tokens, and writes on from it. No model's time depends on which they are."""

    def __init__(self, model: Any, length: int, batch: int, question: dict[str, Any]) -> None:
        self.model, cycle = model, _cycle(model)
        self.steps = min(cycle * math.ceil(FEWEST_STEPS / cycle), length_limit(model.config) // 2)
        length = min(length, length_limit(model.config) - self.steps)
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(text_config(model.config).vocab_size, (batch, length), generator=generator)
        self.of_pictures = on_model({name: torch.cat([x] * batch) for name, x in question.items()}, model)
        self.prompt = self.of_pictures.pop("input_ids", ids).to(model.device)
        self.after_prompt = self.cache = None

    def read(self, tokens: int | None = None) -> None:
        self.after_prompt, prompt = None, self.prompt if self.of_pictures else self.prompt[:, :tokens]
        cache = self.model.new_cache(prompt.shape[1] + self.steps) if isinstance(self.model, LanguageModel) else None
        self.token, self.after_prompt = self._step(prompt, cache, **self.of_pictures)

    def rewind(self) -> None:
        self.cache = copy.deepcopy(self.after_prompt)

    def write(self) -> None:
        token, cache, self.cache = self.token, self.cache, None
        for _ in range(self.steps):
            token, cache = self._step(token, cache)

    def _step(self, ids: torch.Tensor, cache: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        output = self.model(ids, cache=cache, use_cache=True, logits_to_keep=1, **inputs)
        return output.logits.argmax(-1).cpu().to(ids.device), output.cache  # the copy waits for a GPU


def _cycle(model: Any) -> int:
    """The steps from one slow one to the next. Timing whole cycles counts the slow ones in."""
    if isinstance(model, LanguageModel):
        return model.cycle()
    settings = compression_of(model)
    return settings.layout.block if settings else 1


def time_models(
    named: Sequence[tuple[str, Any]], length: int, batch: int, rounds: int, questions: Sequence[dict[str, Any]] = ()
) -> list[dict[str, Any]]:
    """Times the first token and the later ones, after a prompt of this length."""
    notice(f"At {length:,} tokens")
    asked = zip(named, questions or [{}] * len(named), strict=True)
    writers = {str(n): _Writer(model, length, batch, question) for n, ((_, model), question) in enumerate(asked)}
    with ExitStack() as stack:
        for writer in writers.values():  # on a short prompt, as a long one may take minutes
            stack.enter_context(inference(writer.model))
            writer.read(WARM_UP_TOKENS)
            writer.rewind()
            writer.write()
        first = time_interleaved({key: one.read for key, one in writers.items()}, rounds, TIME_LIMIT, warm_ups=0)
        writes = {key: one.write for key, one in writers.items()}
        whole = time_interleaved(writes, rounds, 2 * TIME_LIMIT, warm_ups=0, prepare=lambda key: writers[key].rewind())
    each = Timings({key: seconds / writers[key].steps for key, seconds in whole.seconds.items()})
    sizes = {key: cache_bytes(one.after_prompt) for key, one in writers.items()}  # type: ignore[arg-type]
    return [
        {
            "context": length,
            "model": name,
            "prompt_tokens": writers[key].prompt.shape[1],
            "first_token_ms": asdict(first.milliseconds(key)),
            "first_token_speedup": asdict(first.speedup(key, over="0")),
            "token_ms": asdict(each.milliseconds(key)),
            "token_speedup": asdict(each.speedup(key, over="0")),
            "cache_mb": sizes[key] / 1e6,
            "cache_share": sizes[key] / sizes["0"],
            "parameters": model.num_parameters(),
            "rounds": [first.rounds, each.rounds],
        }
        for key, (name, model) in zip(writers, named, strict=True)
    ]
