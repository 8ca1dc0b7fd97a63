"""`tersa.Predictor`: a saved folder, opened once, for a service. On a CPU, it does not import torch."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.images import Pictures, listed_pictures
from tersa.data.stream import CHUNK, MOST_DECODERS, batched
from tersa.deploy.folder import read_manifest
from tersa.deploy.opening import open_runner, own_device
from tersa.errors import TersaError
from tersa.models.any_spec import exports
from tersa.models.bit_depth import read_pixel_range
from tersa.models.picture import Picture, picture_name
from tersa.options import check_batch_and_threads
from tersa.progress import notice
from tersa.resources import default_threads


class Predictor:
    """Call it with paths, bytes, PIL images or arrays, from any thread. It returns the rows that `predict` gives.

    A picture that cannot be read raises a `TersaError`. It pickles as its folder's name and its options.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        top: int = 1,
        task: str | None = None,
        pixel_range: str | float | Sequence[float] | None = None,
        batch: int | None = None,
        device: str | None = None,
        threads: int | None = None,
        min_score: float | None = None,
        show_path: bool = False,
    ) -> None:
        self._options = {name: value for name, value in locals().items() if name not in ("self", "folder")}
        self._folder = Path(folder).absolute()
        check_batch_and_threads(batch, threads)
        manifest = read_manifest(Path(folder))
        if not exports(spec := manifest.spec):
            raise TersaError(f"{folder} holds a model that runs only in PyTorch. Use tersa.predict or tersa.load.")
        if not (own := own_device(Path(folder), manifest, device)):
            raise TersaError(f"{folder} was not made for the device {device}. Leave that out, or use tersa.load.")
        with ThreadPoolExecutor(1) as pool:  # these imports take a fifth as long as the runtime does to start
            opening = pool.submit(open_runner, Path(folder), manifest, batch, threads, 1, show_path, own)
            from tersa.jobs.predict.answers import Answering, row_options
            from tersa.tasks import check_task, introduced

            check_task(task)
            options, runner = row_options(top, min_score, spec.detects), opening.result()
        self._runner = replace(runner, decoders=max(runner.decoders, min(threads or default_threads(), MOST_DECODERS)))
        self._answering = Answering(introduced(spec, task, self._runner.notes), options, show_path)
        self._preprocess = spec.preprocess.with_range(read_pixel_range(pixel_range))

    def __call__(self, images: Pictures) -> list[dict[str, Any]]:
        pictures = [picture for picture, _ in listed_pictures(images)]
        outputs = (one for group in batched(self._read(pictures), self._runner.batch) for one in self._runner.on(group))
        return [row for one in outputs for row in self._answering(pictures[one[0]], *one).rows]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Predictor, **self._options), (os.fspath(self._folder),)

    def _read(self, pictures: list[Picture]) -> Iterator[tuple[int, str, np.ndarray]]:
        """Several pictures are decoded side by side."""
        read, warn = self._preprocess.read, partial(notice, always=True)
        for chunk in batched(range(len(pictures)), max(CHUNK, self._runner.batch)):
            resized = self._runner.read([pictures[position] for position in chunk], lambda one: (read(one, warn), []))
            for position, (picture, _) in zip(chunk, resized, strict=True):
                yield position, picture_name(pictures[position], f"image {position}"), picture
