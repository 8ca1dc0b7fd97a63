"""Matches the names that people give classes to a model's outputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from tersa.adapt.imagenet import imagenet_classes

WHOLE_NUMBER = re.compile(r"(\d{1,9})([.,]0+)?")  # a spreadsheet may save 2 as 2.0
POSITION = re.compile(r"#(\d{1,9})( .*)?", re.DOTALL)  # as in "#3 007", for a name that a spreadsheet would change


class ClassNames:
    """A class answers to its label, to any one of its synonyms, to its WordNet id and to its index."""

    def __init__(self, labels: Sequence[str]) -> None:
        synonyms = [(part, index) for index, label in enumerate(labels) for part in label.split(",")]
        self.labels = labels
        # Most exact first. A name that two classes share, such as ImageNet's "crane", matches neither.
        self.exact = _unique([(label, index) for index, label in enumerate(labels)])
        self.loose = (
            _unique([(_plain(name), index) for name, index in synonyms])
            | _unique([(_plain(label.partition(",")[0]), index) for index, label in enumerate(labels)])
            | _unique([(_plain(label), index) for index, label in enumerate(labels)])
        )
        if _is_imagenet(labels):
            self.loose |= {wordnet_id: index for index, wordnet_id in enumerate(imagenet_classes())}
        # If the labels are numbers themselves, a number is a name and never a position.
        numbered = any(label.isdecimal() and int(label) != index for index, label in enumerate(labels))
        self.indices = 0 if numbered else len(labels)

    def index(self, name: str) -> int | None:
        if name in self.exact:
            return self.exact[name]
        if (stated := POSITION.fullmatch(name.strip())) and (position := int(stated[1])) < len(self.labels):
            return position if _plain(stated[2] or "") in ("", _plain(self.labels[position])) else None
        if number := WHOLE_NUMBER.fullmatch(name.strip()):
            return int(number[1]) if int(number[1]) < self.indices else self.exact.get(str(int(number[1])))
        wordnet_id = re.match(r"n\d{8}\b", _plain(name))
        return self.loose.get(_plain(name), self.loose.get(wordnet_id[0]) if wordnet_id else None)


def _plain(name: str) -> str:
    return re.sub(r"[\s_,-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _unique(pairs: list[tuple[str, int]]) -> dict[str, int]:
    owners = defaultdict(set)
    for name, index in pairs:
        owners[name].add(index)
    return {name: indices.pop() for name, indices in owners.items() if len(indices) == 1}


def _is_imagenet(labels: Sequence[str]) -> bool:
    if len(labels) != 1000:
        return False
    pairs = zip(labels, imagenet_classes().values(), strict=True)
    return sum(_plain(ours.partition(",")[0]) == _plain(known.partition(",")[0]) for ours, known in pairs) > 500


def class_key(name: str) -> str:
    """Returns a key that two spellings of one class share. Single letters keep their case, and "A-" its sign."""
    name = unicodedata.normalize("NFKC", name).strip()
    if number := WHOLE_NUMBER.fullmatch(name):
        return str(int(number[1]))
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.casefold()) if len(name) > 1 else name
