"""`tersa.predict`: a model's answers for files, folders and pictures in memory."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, PngImagePlugin

from tersa.data.images import Pictures, find_images, given_pictures
from tersa.data.stream import Stream
from tersa.deploy.atomic import array_file, check_writable, write_file
from tersa.errors import TersaError
from tersa.jobs.kinds import Model, resolve
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.tasks import check_task, introduced
from tersa.jobs.tasks.base import Row, RowOptions
from tersa.models.bit_depth import read_pixel_range
from tersa.models.picture import Picture, picture_name, read_image
from tersa.progress import notice

if TYPE_CHECKING:
    from tersa.adapt.classes import Classes

DRAWN_AS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
DRAWN_BY = "Drawn by Tersa"  # in each drawing's comment, so that --force can tell it from a photo


def predict(
    model: Model,
    images: Pictures,
    *,
    top: int = 1,
    task: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    classes: "Classes | None" = None,
    image_size: int | None = None,
    pixel_range: str | float | Sequence[float] | None = None,
    batch: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    min_score: float | None = None,
    show_path: bool = False,
    draw: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Iterator[Row]:
    """Yields `file`, `label` and `score` per readable image; then `label_2`, `score_2`, ... up to `top`.

    A multilabel model adds the `labels` that apply. An embedding model yields an `embedding`, and a regression its
    `values`, with None for the label and the score. A detector yields a row per object, with its box, or one row of
    None where it finds nothing. Drawings are written as the rows are taken.
    With `show_path`, a row's `path` is "draft" or "fallback"; a model with no draft has only the fallback.
    `features` are an array in the model's own shape. With `output`, a .npy file gets the raw outputs, one for each row.
    It appears once the last row has been taken.
    """
    if top < 1:
        raise TersaError(f"top must be at least 1, not {top}.")
    if min_score is not None and not 0 <= min_score <= 1:
        raise TersaError(f"min_score must be from 0 to 1, not {min_score}.")
    check_batch_and_threads(batch, threads)
    check_task(task)
    kind, options, levels = (
        resolve(model, for_inference=True, weights=weights, classes=classes, image_size=image_size, task=task),
        RowOptions(top, min_score),
        read_pixel_range(pixel_range),
    )
    if top > 1 if kind.gives == "boxes" else min_score is not None:
        raise TersaError("top is for classifiers, and min_score for detectors.")
    listed = _listed(images)
    pictures = [picture for picture, _ in listed]
    drawings = None if draw is None else _drawings(listed, Path(draw), force)
    if output is not None:
        _check_array_file(Path(output), kind.gives, force)
    with (
        kind.running(batch, device, threads) as runner,
        array_file(Path(output)) if output else nullcontext() as append,
    ):
        meaning, preprocess = introduced(runner.spec, task, runner.notes), runner.spec.preprocess.with_range(levels)
        if drawings and meaning.labels is None:
            raise TersaError("This model gives no labels, so it has no answers to draw. See `tersa explain`.")
        stream = Stream(pictures, preprocess, "Predicting")
        for position, answer, drafted in runner.outputs(stream):
            picture = pictures[position]
            if append:
                append(answer)
            if drawings:
                meaning.draw(image := read_image(picture, None, preprocess.pixel_range), answer, options)
                _save(image, drawings[position])
            name, path = picture_name(picture, f"image {position}"), "draft" if drafted else "fallback"
            for row in meaning.rows(answer, options, picture):
                row = {key: value for key, value in row.items() if not (append and key in ("embedding", "features"))}
                yield {"file": name} | row | ({"path": path} if show_path else {})
    if stream.skipped:
        notice(f"Skipped {len(stream.skipped)} of {len(pictures)} images.")


def _check_array_file(file: Path, gives: str, force: bool) -> None:
    if file.suffix.lower() != ".npy" or gives == "boxes":
        raise TersaError("The output must be a .npy file, of a model that is no detector. For CSV, use `> FILE`.")
    if file.is_dir() or (file.exists() and not force):
        raise TersaError(f"{file} already exists. Choose another name, or replace it with --force.")
    check_writable(file)


def _listed(images: Pictures) -> list[tuple[Picture, Path]]:
    """Each picture, with the name that its drawing would have."""
    listed = list[tuple[Picture, Path]]()
    for given in given_pictures(images):
        if isinstance(given, Path):
            root = given if given.is_dir() else given.parent
            listed += [(file, file.relative_to(root)) for file in find_images(given)]
        else:
            listed.append((given, Path(f"image {len(listed)}.png")))
    return listed


def _drawings(listed: list[tuple[Picture, Path]], folder: Path, force: bool) -> list[Path]:
    """Where each image's drawing goes. All are checked before the first is written."""
    targets = [folder / (name if name.suffix.lower() in DRAWN_AS else f"{name}.png") for _, name in listed]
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


def _save(image: Image.Image, target: Path) -> None:
    (text := PngImagePlugin.PngInfo()).add_text("comment", DRAWN_BY)
    image.save(content := io.BytesIO(), DRAWN_AS[target.suffix.lower()], quality=92, comment=DRAWN_BY, pnginfo=text)
    write_file(target, content.getvalue())


def _is_drawing(file: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["JPEG", "PNG"]) as image:
        return image.info.get("comment") in (DRAWN_BY, DRAWN_BY.encode())
    return False
