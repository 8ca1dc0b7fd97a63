"""Which names of folders and files mean the training, validation and test splits."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Hugging Face's imagefolder takes these too.
KEYWORDS = SPLITS | {"dev": "validation", "eval": "test", "evaluation": "test"}
FILLER = r"(?:data|set|images?|imgs?|photos?|split|dir|folder|[\d\s._-])"


def split_named(name: str) -> str | None:
    """Returns the split that a name such as "train", "val2017" or "test_set" stands for."""
    match = re.fullmatch(rf"(?:{FILLER}*[\s._-])?({'|'.join(SPLITS)}){FILLER}*", name.casefold())
    return SPLITS[match[1]] if match else None


def words_of(name: str) -> list[str]:
    """Cuts a name into its words, in lower case."""
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def split_within(name: str) -> str | None:
    """Returns the one split among a name's words, as in "seg_train" or "trainLabels"."""
    found = {KEYWORDS[word] for word in words_of(name) if word in KEYWORDS}
    return split_named(name) or (found.pop() if len(found) == 1 else None)


def folder_splits(folders: Collection[str]) -> dict[str, str]:
    """Picks the splits among folders that lie side by side.

    "bullet_train" and "test1" may well be classes, so such a name counts only beside its like for another split.
    """
    families = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in folders:
        if split := split_within(name):
            families[() if split_named(name) else tuple(w for w in words_of(name) if w not in KEYWORDS)][name] = split
    splits = {name: SPLITS[name.casefold()] for name in folders if name.casefold() in SPLITS}
    for family in families.values():
        splits |= family if len(set(family.values())) > 1 else {}
    return splits


def places(paths: Sequence[list[str]], may_be_classes: bool) -> tuple[list[str | None], list[list[str]]]:
    """Returns each picture's split, and its folders below that."""
    depth = 0  # an unpacked archive wraps the splits in a folder or two
    while len(tops := {tuple(path[depth : depth + 1]) for path in paths}) == 1 and any(tops):
        if paths[0][depth].casefold() in SPLITS:
            break
        depth += 1
    named = folder_splits([top[0] for top in tops if top])
    splits = [named.get(path[depth]) if path[depth:] else None for path in paths]
    # Beside `car` and `plane`, a `train` with no folders in it is a class.
    flat = all(len(path) == depth + 1 for path, split in zip(paths, splits, strict=True) if split)
    if may_be_classes and flat and any(top and top[0] not in named for top in tops):
        return [None] * len(paths), list(paths)
    inside = defaultdict[str, set[tuple[str, ...]]](set)
    for path, split in zip(paths, splits, strict=True):
        if split:
            inside[path[depth]].add(tuple(path[depth + 1 : depth + 2]))
    # Unpacking `train.zip` often gives `train/train`.
    below = {top: depth + 1 + (own == {(top,)}) for top, own in inside.items()}
    return splits, [path[below[path[depth]] :] if split else path for path, split in zip(paths, splits, strict=True)]
