"""TrOCR on rendered lines. Its encoder is most of the work, so it runs once for all variants."""

import hashlib
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tersa.adapt.compress.site import Compression
from tersa.adapt.language import fetch_config
from tersa.data.lines import read_lines
from tersa.data.stream import batched
from tersa.data.text import Texts
from tersa.errors import TersaError
from tersa.jobs.study.trocr import Keys, TrOcr
from tersa.nn.causal import attend_to_rows
from tersa.nn.csat.phi import Rows
from tersa.progress import track
from tersa.training.text import weights_digest

USUAL_LINES, MOST_LINES = 200, 2000  # trocr-base keeps 28 MB on disk for each
TRAINING_SHARE = 5  # LISTA learns from a fifth as many
BATCH = 20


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
        self.trocr = TrOcr(name)
        lines = hashlib.sha256(repr(self.lines).encode()).hexdigest()
        self.digests = {"model": weights_digest(self.trocr.model), "data": lines}
        self.encoded = cache(self._encoded)
        self.exact = cache(self._exact)
        self.outputs = lru_cache(2)(self._outputs)
        self.compressed, self.undecoded = lru_cache(1)(self._compressed), cache(self.read)

    @cached_property
    def one_encoded(self) -> Tensor:
        return self.trocr.keys_of(self.lines[False][0])[None].contiguous()

    @torch.no_grad()
    def read(self, settings: Compression | None, decoders: Sequence[nn.Module] = ()) -> list[str]:
        """The held-out lines, as the model reads them."""
        batches = self.compressed(settings) if settings else (self.trocr.compress(x, None) for x in self._batches(True))
        numbered = zip(track(range(0, len(self.lines[True]), BATCH), "Reading"), batches, strict=True)
        written = [self.trocr.write([_in(torch.float, own) for own in keys], decoders) for _, keys in numbered]
        return [line for ids in written for line in self.trocr.tokenizer.batch_decode(ids, skip_special_tokens=True)]

    @torch.no_grad()
    def _outputs(self, settings: Compression | None) -> Tensor:
        """(1, layers · heads, N, D): cross-attention's, for the queries with which the original reads its training."""
        found = []
        for encoded, (queries, real) in zip(self._batches(False), self.exact(), strict=True):
            pairs = zip(queries, self.trocr.compress(encoded, settings), strict=True)
            mixed = torch.cat([attend_to_rows(own, rows.keys, rows.values, rows.bias) for own, rows in pairs], 1)
            found.append(mixed.transpose(0, 1)[:, real])
        return torch.cat(found, 1)[None]

    def _exact(self) -> list[tuple[list[Tensor], Tensor]]:
        return [self.trocr.exact_queries(encoded) for encoded in self._batches(False)]

    def _compressed(self, settings: Compression) -> list[Keys]:
        batches = track(self._batches(True), "Compressing")
        return [[_in(torch.half, rows) for rows in self.trocr.compress(encoded, settings)] for encoded in batches]

    def _batches(self, held_out: bool) -> list[Tensor]:
        encoded = self.encoded(held_out)
        return [torch.from_numpy(encoded[rows[0] : rows[-1] + 1]) for rows in batched(range(len(encoded)), BATCH)]

    def _encoded(self, held_out: bool) -> np.ndarray:
        """In half precision, mapped from a temporary file."""
        with tempfile.TemporaryFile() as store:
            for line in track(self.lines[held_out], "Encoding"):
                keys = self.trocr.keys_of(line).half().contiguous()
                store.write(keys.numpy().data)
            store.flush()
            return np.memmap(store, np.float16).reshape(-1, *keys.shape)


def _in(dtype: torch.dtype, rows: Rows) -> Rows:
    return Rows(rows.keys.to(dtype), rows.values.to(dtype), rows.bias, rows.tokens)
