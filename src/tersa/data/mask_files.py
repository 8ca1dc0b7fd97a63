"""Which of a folder's pictures are a segmenter's true masks, and which image each belongs to."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path, PurePosixPath

from PIL import Image

from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import Listing
from tersa.data.rows import read_text
from tersa.data.splits import places, split_named
from tersa.errors import TersaError
from tersa.models.picture import FORMATS, Picture

OF_MASKS = (
    r"masks?|labels?|label(train)?ids|annotations?|ann|ground.?truth|gt(fine|coarse)?|seg(mentations?|mentationclass)?"
)
OF_OBJECTS = r"segmentationobject|(?<=gtfine_)(instance(train)?ids|color)"  # they are not for the classes
OF_IMAGES = r"(jpeg)?images?|imgs?|leftimg8bit|photos?|dir|trimaps"
ENDING = re.compile(r"(?:[\s._-][^\W\d_]+\d?)?\.\w+$|$")  # of a name, as in _lesion.bmp, _manual1.gif or .png
MASK_COLOURS = 64  # at most, in a picture that is known for a mask by its looks

Folder = PurePosixPath


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"[\s._-]*(?<![a-z])({pattern})(?![a-z])[\s._-]*")


MASK_WORDS, ROLE_WORDS = _words(f"{OF_MASKS}|{OF_OBJECTS}"), _words(f"{OF_MASKS}|{OF_OBJECTS}|{OF_IMAGES}")


def find_masks(listing: Listing) -> tuple[Dataset, list[list[int]]]:
    """The images without the masks among them. Each comes with the listing's places of all that may be its mask."""
    names, folders = listing.names, [Folder(name).parent for name in listing.names]
    masks = _by_name(names)
    for image, mask in _by_looks(names, listing.pictures, masks):
        masks[image].append(mask)
    of_masks = _places(masks)
    only_masks = {folders[index] for index in of_masks} - {folders[index] for index in masks.keys() - of_masks}
    kept = [index for index in range(len(names)) if index not in of_masks and folders[index] not in only_masks]
    own_names, stated = [names[index] for index in kept], _voc_splits(listing.path)
    splits = places([list(_without_roles(name)[:-1]) for name in own_names], may_be_classes=False)[0]
    splits = [stated.get(Folder(name).stem, split) for name, split in zip(own_names, splits, strict=True)]
    notes = [f"Files that are masks, and so no images: {len(names) - len(kept):,}."] * (len(kept) < len(names))
    images = Dataset(own_names, [listing.pictures[index] for index in kept], splits, [UNLABELLED] * len(kept), notes)
    return images, [_of_classes(masks.get(index, []), names) for index in kept]


def with_masks(listing: Listing, chosen: str | os.PathLike[str] | None = None) -> Dataset:
    """The images, each labelled with its mask's place in the listing. `chosen` is the folder of the true masks."""
    images, candidates = find_masks(listing)
    if chosen:
        candidates = [[one for one in own if _is_in(listing, one, Path(chosen))] for own in candidates]
    pairs = list[tuple[str, str]]()
    for name, own in zip(images.names, candidates, strict=True):
        if len(own) > 1:
            raise TersaError(
                f"{' or '.join(listing.names[index] for index in own[:3])} could be the mask of {name}. Name the "
                "folder of the true masks with --masks."
            )
        pairs += [(name, listing.names[index]) for index in own]
    source = f"Masks: {len(pairs):,} of {len(images):,} images have one."
    if pairs:
        source += " The images are in {}, and their masks in {}.".format(*map(_homes, zip(*pairs, strict=True)))
    labels = [own[0] if own else UNLABELLED for own in candidates]
    return Dataset(images.names, images.pictures, images.splits, labels, [], source)


def _places(masks: dict[int, list[int]]) -> set[int]:
    return {index for own in masks.values() for index in own}


def _is_in(listing: Listing, index: int, folder: Path) -> bool:
    """The folder is given by its path, or by its name."""
    name = listing.names[index]
    return f"/{folder.as_posix()}/" in f"/{name}" or (listing.path / name).absolute().is_relative_to(folder.absolute())


def _homes(names: Sequence[str]) -> str:
    folders = [f"{folder}/" for folder, _ in Counter(Folder(name).parent for name in names).most_common()]
    return ", ".join(folders[:3]) + f" and {len(folders) - 3:,} more folders" * (len(folders) > 3)


def _by_name(names: list[str]) -> dict[int, list[int]]:
    """An image and its masks have the same path, but for words such as `images` and `masks`."""
    groups, masks = defaultdict[tuple[str, ...], list[int]](list), defaultdict[int, list[int]](list)
    for index, name in enumerate(names):
        groups[_without_roles(name)].append(index)
    for group in groups.values():
        marks = {index: len(MASK_WORDS.findall(names[index].casefold())) for index in group}
        images = [index for index in group if marks[index] == min(marks.values())]
        if others := [index for index in group if index not in images]:
            if len(images) > 1:
                listed = " or ".join(names[index] for index in images[:3])
                raise TersaError(f"{names[others[0]]} could be the mask of {listed}. Move all but one of those.")
            masks[images[0]] = others
    return masks


def _by_looks(names: list[str], pictures: Sequence[Picture], known: dict[int, list[int]]) -> list[tuple[int, int]]:
    """Pairs images with pictures of any folder or ending, if those have few colours and like names."""
    of_masks, families = _places(known), defaultdict[object, list[int]](list)
    mask_folders = {Folder(names[index]).parent for index in of_masks}
    for index, path in enumerate(map(Folder, names)):
        if index not in of_masks and index not in known and path.parent not in mask_folders:
            families[path.parent, ENDING.findall(path.name)[0]].append(index)
    flat = [own for own in families.values() if _looks_like_masks(own, names, pictures)]
    folders = defaultdict[Folder, list[int]](list)
    for index in sorted(set(range(len(names))).difference(of_masks, *flat)) if flat else ():
        folders[Folder(names[index]).parent].append(index)
    pairs = list[tuple[int, int]]()
    for of_image, of_mask in (_stem, _stem), (_stem, _stem_before_its_ending), (_number, _number):
        tables = {folder: _keyed(own, names, of_image) for folder, own in folders.items()}
        for own in [*flat]:
            masks, home = _keyed(own, names, of_mask), Folder(names[own[0]]).parent
            fitting = [one for one, images in tables.items() if 2 * len(masks.keys() & images.keys()) > len(own)]
            if fitting := [one for one in fitting if _splits(home) <= _splits(one)]:
                images = tables[max(fitting, key=lambda one: _nearness(one, home))]
                pairs += [(images[name], mask) for name, mask in masks.items() if name in images]
                flat.remove(own)
    return pairs


def _looks_like_masks(own: list[int], names: list[str], pictures: Sequence[Picture]) -> bool:
    def has_few_colours(picture: Picture) -> bool:
        with suppress(Exception), Image.open(picture, formats=FORMATS) as image:  # type: ignore[arg-type]
            return image.format != "JPEG" and image.convert("RGB").getcolors(MASK_COLOURS) is not None
        return False

    named_images = _words(OF_IMAGES).fullmatch(Folder(names[own[0]]).parent.name.casefold())
    return not named_images and all(has_few_colours(pictures[index]) for index in own[:: len(own) // 3 or 1])


def _keyed(own: Iterable[int], names: list[str], key: Callable[[str], str]) -> dict[str, int]:
    """Leaves out those that share a key."""
    keys = {index: key(names[index]) for index in own}
    counts = Counter(keys.values())
    return {one: index for index, one in keys.items() if one and counts[one] == 1}


def _stem(name: str) -> str:
    return _without_roles(name)[-1]


def _stem_before_its_ending(name: str) -> str:
    return _stem(ENDING.sub(".png", name, count=1))


def _number(name: str) -> str:
    """Its first, as in 01_test.tif and 01_manual1.gif."""
    return next(iter(re.findall(r"\d+", Folder(name).stem)), "")


def _splits(folder: Folder) -> set[str]:
    return set(filter(None, map(split_named, folder.parts)))


def _nearness(one: Folder, other: Folder) -> float:
    return SequenceMatcher(None, str(one), str(other)).ratio()


def _of_classes(masks: list[int], names: list[str]) -> list[int]:
    """Cityscapes has the same mask in two numberings."""
    masks = [index for index in masks if not re.search(OF_OBJECTS, names[index].casefold())]
    return [index for index in masks if "labeltrainids" in names[index].casefold()] or masks


def _without_roles(name: str) -> tuple[str, ...]:
    parts = Folder(name.casefold()).with_suffix("").parts
    *folders, stem = (ROLE_WORDS.sub("", re.sub(OF_OBJECTS, "mask", part)) for part in parts)
    return *filter(None, folders), stem


def _voc_splits(root: Path) -> dict[str, str]:
    """By the image's stem."""
    lists = sorted(file for above in ("", "*/", "*/*/") for file in root.glob(f"{above}ImageSets/Segmentation/*.txt"))
    splits = {file: split for file in lists if (split := split_named(file.stem))}
    return {Folder(line.strip()).name: split for file, split in splits.items() for line in read_text(file).split("\n")}
