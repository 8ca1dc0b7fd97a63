"""How far a transcription is from the truth."""

from collections.abc import Sequence

import numpy as np


def edit_distance(first: str, second: str) -> int:
    """Levenshtein's: the fewest characters to insert, delete or replace."""
    row = list(range(len(second) + 1))
    for number, own in enumerate(first, 1):
        above, row = row, [number]
        for place, other in enumerate(second):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (own != other)))
    return row[-1]


def character_errors(read: Sequence[str], truths: Sequence[str]) -> np.ndarray:
    """Returns each line's edits, scaled so that their mean is the character error rate. Case is ignored."""
    edits = [edit_distance(own.strip().lower(), truth.lower()) for own, truth in zip(read, truths, strict=True)]
    return np.array(edits) / np.mean([len(truth) for truth in truths])
