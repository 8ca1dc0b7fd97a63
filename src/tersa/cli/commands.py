"""Each command's arguments. Jobs are imported when they run, so that --help is instant."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tersa
from tersa.cli import output

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[str, Argument(help="A Hugging Face id, a timm name or a folder, Tersa's own included.")]
Batch = Annotated[int, Option(help="Images per call.")]
TunedBatch = Annotated[int | None, Option(help="Images per call.", show_default="the batch it was tuned for, or 1")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, Option(help="CPU threads.", show_default="one per core")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tersa {version('tersa')}")
        raise typer.Exit


@app.callback()
def root(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Makes attention models cheaper to run, and shows by how much."""


@app.command()
def speedup(
    model: Model,
    folder: Annotated[Path, Option("--output", "-o", help="The folder to save.")],
    images: Annotated[
        Path | None, Argument(help="A folder of your images; labels are optional. About 500 is good.")
    ] = None,
    max_drop: Annotated[float, Option(help="A classifier's budget, in points of top-1.")] = 1.0,
    min_cosine: Annotated[float, Option(help="An embedding model's budget: mean cosine to the original.")] = 0.97,
    min_neighbours: Annotated[float, Option(help="And the share of images that keep their nearest neighbour.")] = 0.9,
    batch: Batch = 1,
    reducer: Annotated[str | None, Option(help="Use only this reducer.", show_default="the best of all")] = None,
    device: Device = "cpu",
    threads: Threads = None,
    seed: Annotated[int, Option(help="Chooses and splits the images.")] = 0,
    force: Annotated[bool, Option("--force", help="Replace an existing Tersa folder.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make a vision transformer faster, within an accuracy budget."""
    result = tersa.speedup(
        model,
        images,
        max_drop,
        min_cosine=min_cosine,
        min_neighbours=min_neighbours,
        batch=batch,
        reducer=reducer,
        device=device,
        threads=threads,
        seed=seed,
        output=folder,
        force=force,
    )
    output.show(result.report, as_json, lambda report: output.speedup(report, folder))


@app.command()
def predict(
    model: Model,
    images: Annotated[list[Path], Argument(help="Image files or folders.")],
    top: Annotated[int, Option(help="How many classes to list per image.")] = 1,
    batch: TunedBatch = None,
    device: Device = "cpu",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's answers as CSV: file, label, score."""
    rows = tersa.predict(model, images, top=top, batch=batch, device=device, threads=threads)
    (output.json_rows if as_json else output.csv_rows)(rows)


@app.command("eval")
def evaluate(
    model: Model,
    data: Annotated[Path, Argument(help="Class folders, or images with a labels.csv.")],
    batch: TunedBatch = None,
    device: Device = "cpu",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure a classifier's accuracy."""
    output.show(tersa.evaluate(model, data, batch=batch, device=device, threads=threads), as_json, output.evaluation)


@app.command()
def bench(
    models: Annotated[list[str], Argument(help="The models. Speed-ups are over the first.")],
    batch: Batch = 1,
    rounds: Annotated[int, Option(help="Turns that each model gets, within a minute.")] = 20,
    device: Device = "cpu",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Compare models' latency, memory and operations, side by side."""
    output.show(tersa.bench(models, batch=batch, rounds=rounds, device=device, threads=threads), as_json, output.bench)


@app.command("list")
def list_parts(as_json: AsJson = False) -> None:
    """List the supported models and the reducers."""
    from tersa.jobs.catalogue import catalogue

    output.show(catalogue(), as_json, output.catalogue)
