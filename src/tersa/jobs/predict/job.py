"""`tersa.predict`: a model's answers for files, folders and pictures in memory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tersa.data.images import Pictures, listed_pictures
from tersa.data.stream import Stream
from tersa.errors import TersaError
from tersa.jobs.predict.answers import Answering, row_options
from tersa.jobs.predict.drawings import plan_drawings, plan_masks, save_drawing, save_mask
from tersa.jobs.predict.formats import find_format
from tersa.jobs.predict.journal import check_output, digest, growing_file
from tersa.kinds import Kind, Model, resolve, takes_model_options
from tersa.kinds.base import Given
from tersa.models.bit_depth import read_pixel_range
from tersa.models.picture import read_image
from tersa.options import check_batch_and_threads, refuse_options
from tersa.progress import notice, takes_progress
from tersa.tasks import introduced
from tersa.tasks.base import Row


@takes_progress
@takes_model_options
def predict(
    model: Model,
    images: Pictures,
    *,
    top: int = 1,
    pixel_range: str | float | Sequence[float] | None = None,
    batch: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    min_score: float | None = None,
    show_path: bool = False,
    draw: str | os.PathLike[str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    ray: str | None = None,
    force: bool = False,
    **described: Any,
) -> Iterator[Row]:
    """Yields `file`, `label` and `score` per readable image; then `label_2`, `score_2`, ... up to `top`.

    A multilabel model adds the `labels` that apply. An embedding model yields an `embedding`, and a regression its
    `values`, with None for the label and the score. A detector yields a row per object, with its box, or one row of
    None where it finds nothing. Drawings are written as the rows are taken.
    With `show_path`, a row's `path` is "draft" or "fallback"; a model with no draft has only the fallback.
    A draft with no fallback marks each row as `unfamiliar` or not.
    `features` are an array in the model's own shape. A segmenter yields each class's `shares` of the picture, and a
    `mask` of the picture's size, which `masks` names a folder for.
    `output` is a .csv or .jsonl file for the rows, or a .npy file for the raw outputs. It gets its name once the last
    row has been taken, and `resume` goes on with one that did not.
    With no `device`, a saved folder runs on the one that it was made for, and any other model on the CPU.
    With `ray`, a cluster's address or "local", `output` is a folder of shards, and there is a row for each shard.
    """
    check_batch_and_threads(batch, threads)
    if output is None and (resume or ray):
        raise TersaError("--resume and --ray need a file to write, as in -o answers.csv.")
    if ray:
        from tersa.jobs.predict.shards import find_ray, predict_in_shards

        find_ray()
    kind = resolve(model, for_inference=True, **described)
    task, levels = kind.given.task, read_pixel_range(pixel_range)
    options = row_options(top, min_score, kind.gives == "boxes")
    listed = listed_pictures(images)
    kind.examples = pictures = [picture for picture, _ in listed]
    kind.shows_paths = show_path
    settings = {"top": top, "task": task, "pixel_range": levels, "min_score": min_score, "show_path": show_path}
    writing = None
    if output is not None:
        output = Path(output)
        form, files = find_format(output, kind.gives == "boxes"), _files(pictures, kind.given)
        check_output(output, resume, force)
        run = {"model": _identity(kind), "images": digest(files), **settings} if files else None
        if (resume or ray) and not run:
            raise TersaError("--resume and --ray need the model and the images as names, and not in memory.")
        if ray and run:
            refuse_options(
                "--ray writes rows, on CPUs", draw=draw, masks=masks, device=None if device == "cpu" else device
            )
            if not kind.given.manifest:
                raise TersaError("--ray needs a folder that `tersa speedup` or `tersa train` saved.")
            refuse_options("--ray runs a saved model as it was saved", **kind.given.changes)
            introduced(kind.given.spec, task)
            arguments = settings | {"batch": batch, "threads": threads, "device": "cpu"}
            yield from predict_in_shards(ray, Path(kind.given.model), files, output, arguments, run, resume, force)
            return
        if output.is_dir():
            raise TersaError(f"{output} is a folder. Choose another name.")
        writing = growing_file(output, form, run, resume, force)
    drawings = None if draw is None else plan_drawings(listed, Path(draw), force or resume)
    mask_files = None if masks is None else plan_masks(listed, Path(masks), force or resume)
    if draw is not None and masks is not None and Path(draw).resolve() == Path(masks).resolve():
        raise TersaError("Drawings and masks would get the same names. Give --draw and --masks a folder each.")

    with writing or nullcontext() as file, kind.running(batch, device, threads) as runner:
        meaning = introduced(runner.spec, task, runner.notes)
        answering = Answering(meaning, options, show_path)
        if drawings and meaning.labels is None:
            raise TersaError("This model gives no labels, so it has no answers to draw. See `tersa explain`.")
        if not meaning.gives_masks:
            refuse_options(f"the task {meaning.name} gives no class to each pixel", masks=masks)
        elif masks is None:
            notice("To save the masks as PNG files, add --masks FOLDER.")
        start = file.entries[-1].position + 1 if file and file.entries else 0
        if file and start:
            notice(f"Resuming after {start:,} of {len(pictures):,} images")
            # Only the rows say which file each raw output is for, so the caller gets them all again.
            for earlier in () if form.holds_rows else file.earlier(runner.spec.output_shape):
                yield from form.beside(answering(pictures[earlier[0]], *earlier).rows)
        stream = Stream(pictures[start:], runner.spec.preprocess.with_range(levels), "Predicting")
        for position, result, drafted in runner.outputs(stream):
            picture = pictures[start + position]
            answer = answering(picture, start + position, result, drafted)
            if drawings:
                image = read_image(picture, None, stream.preprocess.pixel_range)
                meaning.draw(image, result, options)
                save_drawing(image, drawings[answer.position])
            if mask_files:
                save_mask(answer.rows[0]["mask"], mask_files[answer.position])
            if file:
                file.append(answer)
            yield from form.beside(answer.rows) if file else answer.rows
    if stream.skipped:
        notice(f"Skipped {len(stream.skipped)} of {len(stream.pictures)} images.")


def _files(pictures: Sequence[object], given: Given) -> list[Path]:
    """Empty unless the job is all in files, so that another process could do it."""
    files = [picture for picture in pictures if isinstance(picture, Path)]
    return files if given.named and len(files) == len(pictures) else []


def _identity(kind: Kind) -> str:
    if (given := kind.given).manifest:
        return digest([given.manifest.model_dump(), given.image_size])
    named = [Path(one) for one in (given.weights, given.classes) if isinstance(one, str | os.PathLike)]
    own = (file for path in kind.paths for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
    files = sorted([*named, *own])
    times = [file.stat().st_mtime_ns for file in files if file.exists()]
    return digest([given.model, *given.changes.values(), *times])
