"""Text files, their splits, and their tokens. No file is ever held whole."""

import hashlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.images import find_files
from tersa.data.splits import split_named
from tersa.data.stream import batched
from tersa.errors import TersaError
from tersa.progress import track

SUFFIXES = {".txt", ".text", ".md", ".tokens", ".raw"}
PIECE, PIECES_AT_ONCE = 2**15, 16  # characters
MAX_BYTES = 100_000_000_000
VALIDATION_SHARE, MAX_VALIDATION = 0.05, 1_000_000
# Tokenizers start a token at a single space between two words, so a cut there changes none.
LAST_GAP = re.compile(r".*\S(?= \w)", re.DOTALL)

Encode = Callable[[list[str]], list[list[int]]]


class Texts:
    """The files of each split. One in no split is under None."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise TersaError(f"{path} does not exist. Pass a text file, or a folder of them.")
        files = [path] if path.is_file() else find_files(path, SUFFIXES)
        if not files:
            raise TersaError(f"{path} holds no text. Tersa reads {', '.join(sorted(SUFFIXES))} files, at any depth.")
        if sum(file.stat().st_size for file in files) > MAX_BYTES:
            raise TersaError(f"{path} holds more than {MAX_BYTES // 10**9} GB of text. Pass a part of it.")
        self.path, self.files = path, defaultdict[str | None, list[Path]](list)
        for file in files:
            words = [word for part in file.relative_to(path).parts for word in part.split(".")]
            self.files[next(filter(None, map(split_named, words)), None)].append(file)

    def held_out(self) -> tuple[str, list[Path]]:
        """The test split, else the validation split, else all."""
        name = next((name for name in ("test", "validation") if self.files[name]), None)
        return name or "all", self.files[name] if name else self.files["train"] + self.files[None]


@dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray  # may be empty
    notes: list[str]

    @property
    def held_out(self) -> tuple[str, np.ndarray]:
        return ("test", self.test) if len(self.test) else ("validation", self.validation)


def read_corpus(texts: Texts, encode: Encode, context: int, max_tokens: int | None) -> Corpus:
    """Tokenises the splits. Without a validation split, it sets the end of the training text aside."""
    files, notes = texts.files, []
    if not (files["train"] or files[None]):
        raise TersaError(f"{texts.path} holds only validation or test files. Add a train.txt, or pass one file.")
    if files["train"] and files[None]:
        notes.append(f"Files left out as they are in no split: {len(files[None])}.")
    train, validation, test = (
        read_tokens(part, encode, max_tokens) if part else np.empty(0, np.int32)
        for part in (files["train"] or files[None], files["validation"], files["test"])
    )
    needed = context * (1 if len(validation) else 2)
    if len(train) < needed:
        raise TersaError(
            f"{texts.path} gives {len(train):,} tokens to train on, and a context of {context:,} needs {needed:,}. "
            "Add text, or choose a shorter --context."
        )
    if not len(validation):
        count = max(min(round(VALIDATION_SHARE * len(train)), MAX_VALIDATION), context)
        train, validation = train[:-count], train[-count:]
        notes.append(f"There is no validation split, so the last {count:,} tokens were set aside as one.")
    return Corpus(train, validation, test, notes)


def read_tokens(files: Sequence[Path], encode: Encode, limit: int | None = None) -> np.ndarray:
    """The first `limit` tokens, mapped from a temporary file. Every file counts as ending in a line break."""
    count, blank = 0, True
    pieces = (piece for file in track(files, "Reading") for piece in read_pieces(file, end="\n"))
    with tempfile.TemporaryFile() as store:
        for group in batched(pieces, PIECES_AT_ONCE):
            blank = blank and all(piece.isspace() for piece in group)
            for ids in encode(group):
                count += store.write(np.array(ids, np.int32).tobytes()) // 4
            if limit and count >= limit and not blank:
                break
        if blank or count < 2:
            raise TersaError(f"{files[0]} holds no text, or just one token. Pass a file with some.")
        store.flush()
        return np.memmap(store, np.int32, "r")[:limit]


def read_pieces(file: Path, end: str = "") -> Iterator[str]:
    """The text, cut between words where there are any. It gets `end` if it lacks that."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(PIECE)
            while text:
                if "\0" in text:
                    raise TersaError(f"{file} holds NUL bytes, so it is UTF-16 or no text. Save it as UTF-8.")
                if not (more := stream.read(PIECE)):
                    yield text if text.endswith(end) else text + end
                    return
                gap = LAST_GAP.match(text)
                cut = gap.end() if gap else len(text)
                yield text[:cut]
                text = text[cut:] + more
    except UnicodeDecodeError as error:
        raise TersaError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error


def tokens_digest(*parts: np.ndarray) -> str:
    """Hashes the tokens of these splits."""
    digest = hashlib.sha256(repr([len(part) for part in parts]).encode())
    for part in parts:
        digest.update(part.data)
    return digest.hexdigest()


def encoder(tokenizer: Any) -> Encode:
    """Text that spells a special token stays text."""
    return lambda pieces: (
        tokenizer(pieces, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
    )


def special_tokens_around(tokenizer: Any, chat: bool) -> tuple[list[int], list[int]]:
    """The special tokens before the user's text and after it."""
    if not chat:
        first = tokenizer("a").input_ids[:1]
        return (first if first == [tokenizer.bos_token_id] else []), []
    if not tokenizer.chat_template:
        raise TersaError("This model has no chat template. Leave --chat out.")
    marked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "\0"}], tokenize=False, add_generation_prompt=True
    )
    opening, closing = tokenizer(marked.split("\0"), add_special_tokens=False).input_ids
    return opening, closing
