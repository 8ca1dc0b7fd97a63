"""`tersa.generate`."""

import math
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from tersa.adapt.compress.model import compress
from tersa.adapt.source import inference
from tersa.adapt.towers import with_keep_rate
from tersa.adapt.vision_language import on_model, question_inputs
from tersa.data.images import Pictures, given_pictures
from tersa.data.text import encoder, read_pieces, special_tokens_around
from tersa.errors import TersaError
from tersa.kinds import Model
from tersa.kinds.language import resolve_language
from tersa.measure.cache import check_cache
from tersa.models.devices import find_device, torch_threads
from tersa.models.language.cache import cache_bytes
from tersa.models.language.limits import check_length, length_limit
from tersa.models.picture import read_image
from tersa.options import check_batch_and_threads, check_seed, refuse_options
from tersa.progress import notice, takes_progress
from tersa.text.generation import PROMPT_CHUNK, generation_options

USUAL_NEW_TOKENS, MAX_PICTURES = 200, 64


class _Stream(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.on_text, self.pieces, self.times = on_text, list[str](), list[float]()

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())  # the first call brings the prompt
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.pieces.append(text)
        self.on_text(text)


@takes_progress
def generate(
    model: Model,
    prompt: str | None = None,
    *,
    file: str | os.PathLike[str] | None = None,
    image: Pictures | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    chat: bool = False,
    kv_budget: int | None = None,
    phi: str | None = None,
    prefill: str | None = None,
    keep_rate: float | None = None,
    tokenizer: Any = None,
    device: str = "cpu",
    threads: int | None = None,
    on_text: Callable[[str], object] = lambda _: None,
) -> dict[str, Any]:
    """Continues the prompt, or the text in `file`. `on_text` gets the new text as it is written.

    A vision-language model answers it as a question about `image`, which may be several. `keep_rate` merges tokens in
    its tower, as `reduce_tokens` does.
    """
    check_batch_and_threads(None, threads)
    _check(prompt, file, max_new_tokens, temperature, top_p, seed)
    kind = resolve_language(model)
    kind.check_trained()
    config, target = kind.config, find_device(device)
    settings, tokenizer = kind.compression(kv_budget, phi, prefill), kind.tokenizer(tokenizer)
    pieces = [prompt] if prompt is not None else read_pieces(Path(file or ""))
    text, ids = _read_prompt(pieces, tokenizer, length_limit(config))
    if image is None:
        refuse_options("it merges the tokens of an --image", keep_rate=keep_rate)
        opening, closing = special_tokens_around(tokenizer, chat)
        ids, of_pictures = opening + ids + closing, {}
    else:
        of_pictures = _picture_inputs(kind.processor(), image, text)
        ids = of_pictures.pop("input_ids")[0].tolist()
    wanted = max_new_tokens or max(min(USUAL_NEW_TOKENS, length_limit(config) - len(ids)), 1)
    check_length(config, len(ids) + wanted, "Shorten the prompt, or lower --max-new-tokens.")
    opened: Any = kind.on(target) if keep_rate is None else with_keep_rate(kind.on(target), None, keep_rate)
    opened = compress(opened, settings) if settings else opened
    stream = _Stream(tokenizer, on_text)
    check_cache(opened, len(ids) + wanted)
    options: dict[str, Any] = {"do_sample": True, "temperature": float(temperature), "top_p": top_p, "top_k": 0}
    options = options if temperature else {"do_sample": False}
    if len(ids) > PROMPT_CHUNK:
        notice(f"Reading {len(ids):,} tokens")
    inputs, devices = torch.tensor([ids], device=opened.device), [opened.device] if opened.device.type == "cuda" else []
    with torch_threads(threads), inference(opened), torch.random.fork_rng(devices):
        torch.manual_seed(seed)
        options |= generation_options(opened, inputs, wanted) | on_model(of_pictures, opened)
        start, output = time.perf_counter(), opened.generate(inputs, streamer=stream, **options)
    _, first, *later = stream.times
    return {
        "text": "".join(stream.pieces),
        "prompt_tokens": len(ids),
        "new_tokens": 1 + len(later),
        "first_token_ms": 1000 * (first - start),
        "token_ms": 1000 * (later[-1] - first) / len(later) if later else None,
        "cache_mb": cache_bytes(output.cache) / 1e6,
    }


def _check(prompt: str | None, file: object, new: int | None, temperature: float, top_p: float, seed: int) -> None:
    if (prompt is None) == (file is None):
        raise TersaError("Give a prompt, or a --file that holds one, but not both.")
    if prompt is not None and any("\ud800" <= character <= "\udfff" for character in prompt):
        raise TersaError("The prompt is not UTF-8 text. Check your terminal's encoding.")
    if file is not None and not Path(file).is_file():  # type: ignore[arg-type]
        raise TersaError(f"{file} is not a file. Pass one that holds the prompt.")
    if not ((new is None or new >= 1) and (temperature == 0 or 1e-3 <= temperature < math.inf) and 0 < top_p <= 1):
        raise TersaError(
            "max-new-tokens must be 1 or more, temperature 0 or from 0.001, and top-p above 0 and at most 1."
        )
    check_seed(seed)


def _picture_inputs(processor: Any, images: Pictures, question: str) -> dict[str, Any]:
    if not 1 <= len(given := given_pictures(images)) <= MAX_PICTURES:
        raise TersaError(f"Give 1 to {MAX_PICTURES} images, not {len(given):,}.")
    return question_inputs(processor, [read_image(picture) for picture in given], question)


def _read_prompt(pieces: Iterable[str], tokenizer: Any, limit: int) -> tuple[str, list[int]]:
    """Returns its text and its tokens. It stops reading once they pass the limit."""
    text, ids = "", list[int]()
    for piece in pieces:
        text += piece
        ids += encoder(tokenizer)([piece])[0]
        if len(ids) > limit:
            raise TersaError(f"The prompt is longer than the {limit:,} tokens that this model reads. Shorten it.")
    if not ids:
        raise TersaError("The prompt is empty. Give a few words to continue.")
    return text, ids
