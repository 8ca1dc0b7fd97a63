"""DATA for training, in whichever form a task asks for. Each form is read once."""

from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

from tersa.data.boxes.examples import read_scenes
from tersa.data.boxes.listing import BoxListing
from tersa.data.examples import read_examples
from tersa.data.text import Texts, encoder, read_corpus


class TrainingData:
    def __init__(self, path: Path) -> None:
        self.path, self.examples = path, cache(partial(read_examples, path))
        self.scenes = cache(lambda *options: read_scenes(self.boxes, *options))
        self.corpus = lru_cache(2)(lambda tokenizer, *sizes: read_corpus(self.texts, encoder(tokenizer), *sizes))

    @cached_property
    def boxes(self) -> BoxListing:
        """False if there are none."""
        return BoxListing(self.path)

    @cached_property
    def texts(self) -> Texts:
        return Texts(self.path)
