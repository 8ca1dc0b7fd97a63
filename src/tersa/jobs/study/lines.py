"""TrOCR on rendered lines. Its encoder is most of the work, so it runs once for all variants."""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, DynamicCache, EncoderDecoderCache

from tersa.adapt.compress.model import SITES, head_sizes, with_sites
from tersa.adapt.compress.site import CompressedSite, Compression, Site, Source
from tersa.adapt.hub import from_pretrained
from tersa.adapt.language import fetch_config, fetch_pretrained, fetch_tokenizer
from tersa.data.lines import read_lines, render
from tersa.data.stream import batched
from tersa.data.text import Texts
from tersa.errors import TersaError
from tersa.jobs.train.text import weights_digest
from tersa.models.language.cache import state_layer
from tersa.nn.causal import attend_to_rows
from tersa.nn.csat.phi import Rows
from tersa.progress import track

USUAL_LINES, MOST_LINES = 200, 2000  # trocr-base keeps 28 MB on disk for each
TRAINING_SHARE = 5  # LISTA learns from a fifth as many
BATCH, MOST_TOKENS = 20, 16  # a line's capitals take about ten

Keys = Sequence[Rows]  # by layer


class _Site(Site):
    """It decodes with one layer's decoder, or keeps the queries that it was asked."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder: nn.Module | None = None
        self.queries: list[Tensor] | None = None

    def across(self, groups: Any, queries: Tensor, *inputs: Any, **more: Any) -> Tensor:
        if self.queries is not None:
            self.queries.append(queries)
        return super().across(groups, queries, *inputs, **more)

    def decoded(self, mixed: Tensor) -> Tensor:
        return self.decoder(mixed)[0] if self.decoder else mixed


class EncodedLines:
    """Wherever a method takes `held_out`, False means the lines to train on."""

    def __init__(self, name: str, data: Path, count: int | None) -> None:
        texts, count = Texts(data), count or USUAL_LINES
        if getattr(getattr(fetch_config(name), "decoder", None), "model_type", None) != "trocr" or count > MOST_LINES:
            raise TersaError(f"A study of reading takes a TrOCR model, and at most {MOST_LINES:,} lines.")
        self.split, files = texts.held_out()
        held_out = read_lines(files, count)
        training = [line for line in read_lines(texts.files["train"], count) if line not in held_out]
        self.lines = [sorted(part, key=len) for part in (training[: max(count // TRAINING_SHARE, 1)], held_out)]
        if len(held_out) < count or not training:
            raise TersaError(f"{data} needs a train.txt, and a val.txt with enough text for {count} lines.")
        self.model, self.tokenizer = fetch_pretrained(name), fetch_tokenizer(name)
        self.model.encoder.pooler = None  # unused and not saved, so its random weights would change the digest
        self.processor = from_pretrained(AutoImageProcessor, name, trust_remote_code=False)
        self.writer: Any = with_sites(self.model.decoder, _Site)
        self.sites: list[Any] = list(getattr(self.writer, SITES))[1::2]  # each layer's self-attention comes first
        self.heads, _, self.width = head_sizes(self.writer.config)
        lines = hashlib.sha256(repr(self.lines).encode()).hexdigest()
        self.digests = {"model": weights_digest(self.model), "data": lines}
        self.encoded, self.exact, self.outputs = cache(self._encoded), cache(self._exact), lru_cache(2)(self._outputs)
        self.compressed, self.undecoded = lru_cache(1)(self._compressed), cache(self.read)

    @torch.no_grad()
    def keys_of(self, line: str) -> Tensor:
        """(layers, 2, heads, patches, D): the keys and values of every cross-attention."""
        seen = self.model.encoder(self.processor(render(line), return_tensors="pt").pixel_values).last_hidden_state[0]
        seen = getattr(self.model, "enc_to_dec_proj", nn.Identity())(seen)
        attentions = [layer.encoder_attn for layer in self.writer.model.decoder.layers]
        both = torch.stack([torch.stack([own.k_proj(seen), own.v_proj(seen)]) for own in attentions])
        return both.unflatten(3, (self.heads, -1)).transpose(2, 3)

    @cached_property
    def one_encoded(self) -> Tensor:
        return self.keys_of(self.lines[False][0])[None].contiguous()

    def compress(self, encoded: Tensor, settings: Compression | None) -> Iterable[Rows]:
        """Of (B, layers, ...), with the very Φ that `compress_attention` gives each cross-attention."""
        for layer, both in enumerate(encoded.unbind(1)):
            number = self.model.config.encoder.num_hidden_layers + 2 * layer + 1
            site = CompressedSite(settings, self.heads, self.heads, self.width, number) if settings else Site()
            yield site.compressed(both[:, 0].float(), both[:, 1].float(), None)

    @torch.no_grad()
    def read(self, settings: Compression | None, decoders: Sequence[nn.Module] = ()) -> list[str]:
        """The held-out lines, as the model reads them."""
        batches = self.compressed(settings) if settings else (self.compress(x, None) for x in self._batches(True))
        numbered = zip(track(range(0, len(self.lines[True]), BATCH), "Reading"), batches, strict=True)
        written = [self.write([_in(torch.float, own) for own in keys], decoders) for _, keys in numbered]
        return [line for ids in written for line in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]

    def write(self, keys: Keys, decoders: Sequence[nn.Module] = (), steps: int | None = None) -> Tensor:
        """(B, tokens), greedily: until every line has ended, or for exactly `steps`."""
        cache, batch, config = (
            EncoderDecoderCache(DynamicCache(), DynamicCache()),
            len(keys[0].keys),
            self.writer.config,
        )
        for layer, (site, rows) in enumerate(zip(self.sites, keys, strict=True)):
            site.decoder = decoders[layer] if decoders else None
            groups: Any = state_layer(cache.cross_attention_cache, layer, Source).groups
            ((_, _, source),) = groups.split(None, batch, 1)
            source.hold(rows)
        ids, ended = torch.full((batch, 1), config.decoder_start_token_id), torch.zeros(batch, 1, dtype=torch.bool)
        unread = torch.empty(batch, 1, 0)  # it only marks the call as cross-attention, whose keys are cached
        for _ in range(steps or MOST_TOKENS):
            logits = self.writer(ids[:, -1:], encoder_hidden_states=unread, cache=cache, use_cache=True).logits
            ids = torch.cat([ids, logits.argmax(-1).masked_fill(ended, config.eos_token_id)], 1)
            if (ended := ids[:, -1:] == config.eos_token_id).all() and not steps:
                break
        return ids

    @torch.no_grad()
    def _outputs(self, settings: Compression | None) -> Tensor:
        """(1, layers · heads, N, D): cross-attention's, for the queries with which the original reads its training."""
        found = []
        for encoded, (queries, real) in zip(self._batches(False), self.exact(), strict=True):
            pairs = zip(queries, self.compress(encoded, settings), strict=True)
            mixed = torch.cat([attend_to_rows(own, rows.keys, rows.values, rows.bias) for own, rows in pairs], 1)
            found.append(mixed.transpose(0, 1)[:, real])
        return torch.cat(found, 1)[None]

    def _exact(self) -> list[tuple[list[Tensor], Tensor]]:
        """By batch: each layer's queries, and which of them come before their line's end."""
        found = []
        for encoded in self._batches(False):
            for site in self.sites:
                site.queries = []
            real = self.write(list(self.compress(encoded, None)))[:, :-1] != self.writer.config.eos_token_id
            real[:, 0] = True  # TrOCR starts with its end token
            found.append(([torch.cat(site.queries, 2) for site in self.sites], real))
        for site in self.sites:
            site.queries = None
        return found

    def _compressed(self, settings: Compression) -> list[Keys]:
        batches = track(self._batches(True), "Compressing")
        return [[_in(torch.half, rows) for rows in self.compress(encoded, settings)] for encoded in batches]

    def _batches(self, held_out: bool) -> list[Tensor]:
        encoded = self.encoded(held_out)
        return [torch.from_numpy(encoded[rows[0] : rows[-1] + 1]) for rows in batched(range(len(encoded)), BATCH)]

    def _encoded(self, held_out: bool) -> np.ndarray:
        """In half precision, mapped from a temporary file."""
        with tempfile.TemporaryFile() as store:
            for line in track(self.lines[held_out], "Encoding"):
                store.write((keys := self.keys_of(line).half().contiguous()).numpy().data)
            store.flush()
            return np.memmap(store, np.float16).reshape(-1, *keys.shape)


def _in(dtype: torch.dtype, rows: Rows) -> Rows:
    return Rows(rows.keys.to(dtype), rows.values.to(dtype), rows.bias, rows.tokens)
