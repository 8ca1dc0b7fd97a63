"""`predict --draw` and `--masks`: where each picture goes, and how it is told from one of the user's."""

import io
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tersa.deploy.atomic import check_writable, write_file
from tersa.errors import TersaError
from tersa.models.picture import Picture, picture_name
from tersa.report.drawing import class_colours

DRAWN_AS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
DRAWN_BY = "Drawn by Tersa"  # in each drawing's comment, so that --force can tell it from a photo


def plan_drawings(listed: list[tuple[Picture, Path]], folder: Path, force: bool) -> list[Path]:
    """Returns where each image's drawing goes."""
    names = (name if name.suffix.lower() in DRAWN_AS else f"{name}.png" for _, name in listed)
    return _checked(listed, [folder / name for name in names], folder, force)


def plan_masks(listed: list[tuple[Picture, Path]], folder: Path, force: bool) -> list[Path]:
    """Returns where each image's mask goes. Two images that differ only in their ending keep it."""
    stems = Counter(name.with_suffix("") for _, name in listed)
    names = (name.with_suffix(".png") if stems[name.with_suffix("")] == 1 else f"{name}.png" for _, name in listed)
    return _checked(listed, [folder / name for name in names], folder, force)


def save_mask(mask: np.ndarray, target: Path) -> None:
    """Saves a PNG file whose values are the classes' numbers. In 8 bits, a palette makes them visible."""
    image = Image.fromarray(mask)
    if image.mode == "L":
        image.putpalette(class_colours(256).tobytes())
    save_drawing(image, target)


def _checked(listed: list[tuple[Picture, Path]], targets: list[Path], folder: Path, force: bool) -> list[Path]:
    """All of them, before the first is written."""
    sources = [picture_name(picture, str(name)) for picture, name in listed]
    originals, owners = {Path(source).resolve() for source in sources}, dict[Path, str]()
    for source, target in zip(sources, targets, strict=True):
        if target.resolve() in originals:
            raise TersaError(f"A drawing would replace the image {target}. Draw into a folder outside the images.")
        if owners.setdefault(target, source) != source:
            raise TersaError(
                f"{owners[target]} and {source} would both be drawn to {target}. Pass the folder above both."
            )
        if target.exists() and not force:
            raise TersaError(f"{target} already exists. Draw into another folder, or replace it with --force.")
        if target.exists() and not _is_drawing(target):
            raise TersaError(f"{target} is not marked as Tersa's drawing, so it is kept. Draw into another folder.")
    check_writable(folder / "drawing")
    return targets


def save_drawing(image: Image.Image, target: Path) -> None:
    """Saves a picture, marked as Tersa's own."""
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", DRAWN_BY)
    content = io.BytesIO()
    image.save(content, DRAWN_AS[target.suffix.lower()], quality=92, comment=DRAWN_BY, pnginfo=text)
    write_file(target, content.getvalue())


def _is_drawing(file: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["JPEG", "PNG"]) as image:
        return image.info.get("comment") in (DRAWN_BY, DRAWN_BY.encode())
    return False
