"""TrOCR in two halves: a line becomes its cross-attention's keys, and keys become text."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, DynamicCache, EncoderDecoderCache

from tersa.adapt.compress.model import SITES, head_sizes, with_sites
from tersa.adapt.compress.site import CompressedSite, Compression, Site, Source
from tersa.adapt.hub import from_pretrained
from tersa.adapt.language import fetch_pretrained, fetch_tokenizer
from tersa.data.lines import render
from tersa.models.language.cache import state_layer
from tersa.nn.csat.phi import Rows

MOST_TOKENS = 16  # a line's capitals take about ten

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


class TrOcr:
    def __init__(self, name: str) -> None:
        self.model, self.tokenizer = fetch_pretrained(name), fetch_tokenizer(name)
        self.processor = from_pretrained(AutoImageProcessor, name, trust_remote_code=False)
        self.writer: Any = with_sites(self.model.decoder, _Site)
        self.sites: list[Any] = list(getattr(self.writer, SITES))[1::2]  # each layer's self-attention comes first
        self.heads, _, self.width = head_sizes(self.writer.config)

    @torch.no_grad()
    def keys_of(self, line: str) -> Tensor:
        """(layers, 2, heads, patches, D): the keys and values of every cross-attention."""
        seen = self.model.encoder(self.processor(render(line), return_tensors="pt").pixel_values).last_hidden_state[0]
        seen = getattr(self.model, "enc_to_dec_proj", nn.Identity())(seen)
        attentions = [layer.encoder_attn for layer in self.writer.model.decoder.layers]
        both = torch.stack([torch.stack([own.k_proj(seen), own.v_proj(seen)]) for own in attentions])
        return both.unflatten(3, (self.heads, -1)).transpose(2, 3)

    def compress(self, encoded: Tensor, settings: Compression | None) -> Iterable[Rows]:
        """Compresses (B, layers, ...), with the very Φ that `compress_attention` gives each cross-attention."""
        for layer, both in enumerate(encoded.unbind(1)):
            number = self.model.config.encoder.num_hidden_layers + 2 * layer + 1
            site = CompressedSite(settings, self.heads, self.heads, self.width, number) if settings else Site()
            yield site.compressed(both[:, 0].float(), both[:, 1].float(), None)

    def write(self, keys: Keys, decoders: Sequence[nn.Module] = (), steps: int | None = None) -> Tensor:
        """(B, tokens), greedily: until every line has ended, or for exactly `steps`."""
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        batch, config = len(keys[0].keys), self.writer.config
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

    def exact_queries(self, encoded: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each layer's queries as the original reads these lines, and which of them come before their line's end."""
        for site in self.sites:
            site.queries = []
        real = self.write(list(self.compress(encoded, None)))[:, :-1] != self.writer.config.eos_token_id
        real[:, 0] = True  # TrOCR starts with its end token
        queries = [torch.cat(site.queries, 2) for site in self.sites]
        for site in self.sites:
            site.queries = None
        return queries, real
