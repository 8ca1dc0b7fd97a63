"""Each command's arguments. Jobs are imported when they run, so that --help is instant."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.models import OptionInfo

import tersa
from tersa.cli import output
from tersa.cli.model_options import Classes, Weights, describes_a_model
from tersa.options import read_count

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

EXIT_CODES = {"certified": 0, "exact": 0, "broken": 1, "undecided": 3}  # of `verify`; 2 is for a mistake

Model = Annotated[
    str, Argument(help="A Hugging Face id, a timm name, a name from `tersa list`, a folder or an .onnx file.")
]
Data = Annotated[
    Path, Argument(help="Class folders, a table of labels, MNIST files, VOC, COCO or YOLO boxes, masks, or text.")
]
Batch = Annotated[int, Option(help="Images per call.")]
TunedBatch = Annotated[int | None, Option(help="Images per call.", show_default="the batch it was tuned for, or 1")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
OwnDevice = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a saved folder's own, or cpu")]
Threads = Annotated[int | None, Option(help="CPU threads.", show_default="one per core")]
Folder = Annotated[Path, Option("--output", "-o", help="The folder to save.")]
Force = Annotated[bool, Option("--force", help="Replace the files that Tersa wrote in that folder.")]
Labels = Annotated[Path | None, Option(help="A table of labels for any of the images, such as a review.")]
NoFolderLabels = Annotated[bool, Option("--no-folder-labels", help="Use no labels but those of --labels.")]
TrueMasks = Annotated[Path | None, Option(help="The folder of the true masks, if the data has several.")]
Ignore = Annotated[int | None, Option(help="In masks, the value to leave out.", show_default="255")]
ReduceLabels = Annotated[
    bool | None, Option(help="In masks, 0 is left out and the classes count from 1.", show_default="the model's")
]
NearCopies = Annotated[
    str | None,
    Option(
        help="keep if future images will look like these, as from a fixed camera; merge if not, as with video frames.",
        metavar="keep|merge",
        show_default="ask, if there are many",
    ),
]
PixelRange = Annotated[
    str | None, Option(help="In images of more than 8 bits, the value of white, as in 4095.", metavar="[BLACK,]WHITE")
]
BestDevice = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
_tokens = partial(Option, parser=read_count, metavar="TOKENS")
KvBudget = Annotated[int | None, _tokens(help="Compress a pretrained language model's attention to this many keys.")]
Phi = Annotated[
    str | None,
    Option(help="clusters, segments, latest, gaussian, rademacher or hadamard.", show_default="clusters for a budget"),
]
Prefill = Annotated[
    str | None,
    Option(help="Under a budget: exact keeps facts, and streaming compresses as it reads.", show_default="exact"),
]
KeepRate = Annotated[float | None, Option(help="In a vision tower, the share of tokens kept at each of three blocks.")]
Tokenizer = Annotated[str | None, Option(help="bytes, a Hugging Face id or a folder.", show_default="the model's")]


def _given(arguments: dict[str, Any], *skipped: str) -> dict[str, Any]:
    """A command's arguments, as its job's keywords. What the user left out gets the job's own default."""
    arguments, skipped = arguments | arguments.get("described", {}), ("as_json", "described", *skipped)
    return {name: value for name, value in arguments.items() if value is not None and name not in skipped}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tersa {tersa.__version__}")
        raise typer.Exit


@app.callback()
def root(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Makes attention models cheaper to run, and shows by how much."""


@app.command()
@describes_a_model
def speedup(
    model: Model,
    images: Annotated[
        Path | None, Argument(help="A folder of your images; labels are optional. About 1,500 is good.")
    ] = None,
    folder: Annotated[Path | None, Option("--output", "-o", help="The folder to save.")] = None,
    labels: Labels = None,
    no_folder_labels: NoFolderLabels = False,
    masks: TrueMasks = None,
    ignore: Ignore = None,
    reduce_labels: ReduceLabels = None,
    near_copies: NearCopies = None,
    check: Annotated[bool, Option("--check", help="Only say what would be tried, and for how long.")] = False,
    target: Annotated[str, Option(help="Where it will run: onnxruntime, openvino, portable or cuda.")] = "onnxruntime",
    pixel_range: PixelRange = None,
    max_drop: Annotated[
        float | None,
        Option(help="The budget: points of top-1, mAP50, IoU or R², or flips per 100 positives.", show_default="1"),
    ] = None,
    max_distance: Annotated[
        float | None,
        Option(help="For embeddings: the cosine distance within which 95% of the vectors stay.", show_default="0.01"),
    ] = None,
    min_cosine: Annotated[
        float | None,
        Option(help="For features, or in place of that: the mean cosine to the original.", show_default="0.97"),
    ] = None,
    min_neighbours: Annotated[
        float | None, Option(help="And the share of images that keep their nearest neighbour.", show_default="0.9")
    ] = None,
    min_recall: Annotated[
        float | None, Option(help="And the share of their ten nearest that they keep.", show_default="0.1 less")
    ] = None,
    min_speedup: Annotated[
        float | None, Option(help="In place of a budget: the most accurate model this many times as fast.", metavar="X")
    ] = None,
    min_score: Annotated[
        float | None, Option(help="For a detector: the score from which you use a box.", show_default="the model's")
    ] = None,
    batch: Batch = 1,
    reducer: Annotated[str | None, Option(help="Use only this reducer.", show_default="the best of five")] = None,
    draft: Annotated[
        str | None,
        Option(help="The small model that answers easy images.", metavar="MODEL", show_default="a MobileNetV3"),
    ] = None,
    no_draft: Annotated[bool, Option("--no-draft", help="One stage, so all images take the same time.")] = False,
    no_fallback: Annotated[bool, Option("--no-fallback", help="Ship the draft alone, if it is certified.")] = False,
    plain_int8: Annotated[bool, Option("--plain-int8", help="Try only int8: no draft, and all tokens.")] = False,
    recover: Annotated[
        float | None, Option(help="How long to train the draft.", metavar="MINUTES", show_default="up to 2.5")
    ] = None,
    device: Annotated[
        str | None, Option(help="Where the original runs and the draft trains.", show_default="the target's")
    ] = None,
    threads: Threads = None,
    seed: Annotated[int, Option(help="Chooses and splits the images.")] = 0,
    resume: Annotated[
        bool, Option("--resume", help="Keep what still holds of a stopped or finished run to this folder.")
    ] = False,
    force: Force = False,
    as_json: AsJson = False,
    **described: Any,
) -> None:
    """Make an image model faster, and certify that it keeps within an accuracy budget."""
    if folder is None and not check:
        raise tersa.TersaError("Name the folder to save, as in --output fast-model.")
    if draft and no_draft:
        raise tersa.TersaError("Give --draft or --no-draft, and not both.")
    arguments = locals() | {"draft": False if no_draft else draft}
    given = _given(arguments, "model", "folder", "no_draft", "no_fallback", "no_folder_labels")
    result = tersa.speedup(model, output=folder, fallback=not no_fallback, folder_labels=not no_folder_labels, **given)
    output.show(result.report, as_json, output.check if check or not folder else partial(output.speedup, folder=folder))


@app.command()
def export(
    folder: Annotated[Path, Argument(help="A folder that `tersa speedup` or `tersa train` saved.", metavar="DIR")],
    saved: Folder,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write only what a server needs: the model's file, a requirements.txt and a card."""
    output.show(tersa.export(folder, saved, force=force), as_json, partial(output.export, folder=saved))


_limit = partial(Option, show_default="the folder's")


@app.command()
def verify(
    folder: Annotated[Path, Argument(help="A folder that `tersa speedup` saved.", metavar="DIR")],
    images: Annotated[Path, Argument(help="A folder of new images; labels are optional.")],
    original: Annotated[
        str | None, Option(help="The model that it was made from, if that cannot be found.", metavar="MODEL")
    ] = None,
    weights: Weights = None,
    classes: Classes = None,
    labels: Labels = None,
    no_folder_labels: NoFolderLabels = False,
    masks: TrueMasks = None,
    ignore: Ignore = None,
    reduce_labels: ReduceLabels = None,
    near_copies: NearCopies = None,
    max_drop: Annotated[
        float | None, _limit(help="Another budget: points of top-1, mAP50, IoU or R², or flips.")
    ] = None,
    max_distance: Annotated[float | None, _limit(help="Another budget for embeddings: a cosine distance.")] = None,
    min_cosine: Annotated[float | None, _limit(help="Or, as for features, a mean cosine.")] = None,
    min_neighbours: Annotated[float | None, _limit(help="And for an embedding's nearest neighbour.")] = None,
    min_recall: Annotated[float | None, _limit(help="And for its ten nearest.")] = None,
    reports: Annotated[
        Path | None, Option("--output", "-o", help="For the report and the review.", show_default="DIR.verify")
    ] = None,
    device: OwnDevice = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check a saved model on new images. It exits with 0 if certified or exact, 1 if broken and 3 if undecided."""
    given = _given(locals(), "reports", "no_folder_labels")
    from tersa.deploy.atomic import sibling

    reports = reports or sibling(folder, ".verify")
    report = tersa.verify(output=reports, folder_labels=not no_folder_labels, **given)
    output.show(report, as_json, partial(output.verification, folder=reports))
    raise typer.Exit(EXIT_CODES[report["certificate"]["verdict"]])


def _in_panel(panel: str, help: str, default: str | bool = False) -> OptionInfo:
    return Option(help=help, show_default=default, rich_help_panel=panel)


_reduction, _training = partial(_in_panel, "ViTs: token reduction and CLCA"), partial(_in_panel, "Training")
_network = partial(_in_panel, "UniForm and CNNs")
_sequence = partial(_in_panel, "Language models and pixel_transformer")


def _in_tokens(help: str, default: str | bool = False) -> OptionInfo:
    return _tokens(help=help, show_default=default, rich_help_panel="Language models and pixel_transformer")


@app.command()
def train(
    model: Model,
    data: Data,
    folder: Folder,
    reducer: Annotated[str | None, _reduction("See `tersa list`.", "none; ward with --keep-rate")] = None,
    keep_rate: Annotated[float | None, _reduction("The share of tokens kept at each of three blocks.", "0.7")] = None,
    clca: Annotated[bool | None, _reduction("The cross-layer cache, the register and the aggregation head.")] = None,
    clca_cache: Annotated[bool | None, _reduction("The cache.", "as --clca")] = None,
    clca_head: Annotated[bool | None, _reduction("The aggregation head.", "as --clca")] = None,
    clca_register: Annotated[bool | None, _reduction("The register token.", "as the cache")] = None,
    clca_mean: Annotated[bool | None, _reduction("Cache each block's mean patch token.", "on")] = None,
    clca_late_fill: Annotated[bool | None, _reduction("A control: fill the cache after reduction.", "off")] = None,
    attention: Annotated[
        str | None,
        _network("From `tersa list`: a block for a CNN's end, or the attention of a ViT, UniForm or a language model."),
    ] = None,
    gate: Annotated[float | None, _network("How far the block starts in the model, from 0 to 1.", "0")] = None,
    head: Annotated[str | None, _network("linear, fcos or mask-rcnn.", "fcos for boxes, else linear")] = None,
    pretrained: Annotated[bool | None, _network("Start from timm's weights.", "on; UniForm has none")] = None,
    measurements: Annotated[
        int | None, _sequence("Rows of csat or linformer, performer's features, or window's tokens.", "64")
    ] = None,
    phi: Annotated[str | None, _sequence("How keys are mixed into rows.", "gaussian; clusters for a budget")] = None,
    decoder: Annotated[str | None, _sequence("lista, ista or none.", "lista")] = None,
    decoder_steps: Annotated[int | None, _sequence("The decoder's depth.", "2")] = None,
    context: Annotated[int | None, _in_tokens("The length of a training sequence.", "the model's")] = None,
    tokenizer: Annotated[str | None, _sequence("bytes, a Hugging Face id or a folder.", "the model's")] = None,
    max_tokens: Annotated[int | None, _in_tokens("Use at most this many of each split.", "all; 64k to fit")] = None,
    kv_budget: Annotated[int | None, _in_tokens("Compress a pretrained model to this many keys, and fit that.")] = None,
    prefill: Annotated[str | None, _sequence("Under that budget: exact or streaming.", "exact")] = None,
    width: Annotated[int | None, _sequence("Of a new language model.", "the model's")] = None,
    window: Annotated[int | None, _sequence("TLinFormer's generation window.", "the model's")] = None,
    summary: Annotated[int | None, _sequence("The tokens of TLinFormer's summary.", "the model's")] = None,
    dropout: Annotated[float | None, _sequence("Of a new language model.", "0.2; 0 if tiny")] = None,
    recipe: Annotated[Path | None, _training("A TOML file of these options. Flags override it.")] = None,
    teacher: Annotated[str | None, _training("A classifier of the same classes to distil from.")] = None,
    image_size: Annotated[
        int | None, _training("The side of the model's input, in pixels.", "the model's; 320 to detect")
    ] = None,
    epochs: Annotated[int | None, _training("Passes over the data.", "by its size")] = None,
    batch: Annotated[
        int | None, _training("Examples per step, over all processes.", "32; 8 to detect; 2k tokens of text")
    ] = None,
    learning_rate: Annotated[float | None, _training("The peak, for pretrained weights.", "by the model")] = None,
    weight_decay: Annotated[float | None, _training("AdamW's.", "0.05")] = None,
    label_smoothing: Annotated[float | None, _training("The share spread over all classes.", "0.1")] = None,
    randaugment: Annotated[int | None, _training("RandAugment's magnitude, up to 30.", "0")] = None,
    mixup: Annotated[float | None, _training("The share of batches to blend or patch in pairs.", "0")] = None,
    augment: Annotated[str | None, _training("none, crop, flip or rotate; each adds to the last.", "flip")] = None,
    freeze: Annotated[bool | None, _training("Freeze a ViT's early blocks, or a backbone.", "a ViT on a CPU")] = None,
    views: Annotated[int | None, _training("When frozen, the most views kept of each image.", "8")] = None,
    precision: Annotated[str | None, _training("fp32, bf16 or fp16.", "the fastest here")] = None,
    max_images: Annotated[int | None, _training("Use at most this many of each split.", "all")] = None,
    pixel_range: PixelRange = None,
    seed: Annotated[int | None, _training("Sets the new weights and the order of the data.", "0")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint, if there is one.")] = False,
    device: BestDevice = None,
    threads: Threads = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Train a classifier or a detector on your images, or a language model on your text."""
    result = tersa.train(model, output=folder, **_given(locals(), "model", "folder"))
    output.show(result.report, as_json, lambda report: output.training(report, folder))


@app.command()
def study(
    file: Annotated[Path, Argument(help="A TOML file with a base run, its variants and the seeds.")],
    folder: Folder,
    data_root: Annotated[Path | None, Option(help="The folder that holds the data sets, if not the file's.")] = None,
    device: BestDevice = None,
    threads: Threads = None,
    force: Annotated[bool, Option("--force", help="Replace the reports of another study in that folder.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train variants over several seeds, and compare them. Run it again to resume."""
    report = tersa.study(file, folder, data_root=data_root, force=force, device=device, threads=threads)
    output.show(report, as_json, lambda report: output.study(report, folder))


@app.command()
@describes_a_model
def predict(
    model: Model,
    images: Annotated[list[Path], Argument(help="Image files or folders.")],
    top: Annotated[int, Option(help="How many classes to list per image.")] = 1,
    pixel_range: PixelRange = None,
    batch: TunedBatch = None,
    device: OwnDevice = None,
    threads: Threads = None,
    min_score: Annotated[
        float | None, Option(help="A detector's lowest score to list.", show_default="the model's")
    ] = None,
    show_path: Annotated[
        bool, Option("--show-path", help="Add a column: did the draft or the fallback answer?")
    ] = False,
    draw: Annotated[Path | None, Option(help="Also draw the answers on copies of the images, in this folder.")] = None,
    masks: Annotated[Path | None, Option(help="Save a segmenter's masks as PNG files, in this folder.")] = None,
    file: Annotated[
        Path | None, Option("--output", "-o", help="Save the rows as .csv or .jsonl, or the raw outputs as .npy.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with that file, after a job that was stopped.")] = False,
    ray: Annotated[
        str | None,
        Option(help="Run on this Ray cluster, or on a new `local` one. -o names a folder.", metavar="ADDRESS"),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace that file, and earlier drawings and masks.")] = False,
    as_json: AsJson = False,
    **described: Any,
) -> None:
    """Print a model's answers as CSV: file, label, score and, from a detector, the box."""
    rows = tersa.predict(output=file, **_given(locals(), "file"))
    if as_json:
        output.json_rows(rows)
    elif file and (ray or file.suffix.lower() != ".npy"):
        output.saved_rows(rows, file)
    else:
        output.csv_rows(rows)


@app.command()
@describes_a_model
def explain(
    model: Model,
    image: Annotated[Path, Argument(help="One image file or, for a language model, one text file.")],
    file: Annotated[Path, Option("--output", "-o", help="The picture to save: .png, .jpg, .svg or .pdf.")],
    label: Annotated[str | None, Option(help="The class to explain.", show_default="the model's answer")] = None,
    pixel_range: PixelRange = None,
    threads: Threads = None,
    force: Annotated[bool, Option("--force", help="Replace that file.")] = False,
    as_json: AsJson = False,
    **described: Any,
) -> None:
    """Draw Grad-CAM, attention maps, kept or merged tokens, and sparse coefficients."""
    result = tersa.explain(output=file, **_given(locals(), "file"))
    output.show(result, as_json, output.explanation)


@app.command("eval")
@describes_a_model
def evaluate(
    model: Model,
    data: Data,
    pixel_range: PixelRange = None,
    batch: TunedBatch = None,
    device: OwnDevice = None,
    threads: Threads = None,
    ignore: Ignore = None,
    reduce_labels: ReduceLabels = None,
    masks: TrueMasks = None,
    context: Annotated[int | None, _tokens(help="The length of a window of text.", show_default="the model's")] = None,
    kv_budget: KvBudget = None,
    phi: Phi = None,
    prefill: Prefill = None,
    facts: Annotated[bool, Option("--facts", help="Plant facts in the text, and count those that it finds.")] = False,
    seed: Annotated[int | None, Option(help="Chooses the facts and their places.", show_default="0")] = None,
    max_tokens: Annotated[
        int | None, _tokens(help="Score only this much of the text.", show_default="all; 40 windows for facts")
    ] = None,
    tokenizer: Tokenizer = None,
    as_json: AsJson = False,
    **described: Any,
) -> None:
    """Measure an image model's accuracy, mean IoU or mAP, or a language model's perplexity or recall of facts."""
    output.show(tersa.evaluate(**_given(locals())), as_json, output.evaluation)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="The text to continue.")] = None,
    file: Annotated[Path | None, Option(help="Read the prompt from this file instead.")] = None,
    image: Annotated[
        list[Path] | None, Option(help="A picture that the prompt asks about. It may be repeated.")
    ] = None,
    max_new_tokens: Annotated[int | None, _tokens(help="How much to write.", show_default="200")] = None,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens, up to this share.")] = 0.95,
    seed: Annotated[int, Option(help="Another seed gives another text.")] = 0,
    chat: Annotated[bool, Option("--chat", help="Put the prompt into the model's chat template.")] = False,
    kv_budget: KvBudget = None,
    phi: Phi = None,
    prefill: Prefill = None,
    keep_rate: KeepRate = None,
    tokenizer: Tokenizer = None,
    device: Device = "cpu",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Continue a text, or answer a question about a picture, and print it as it is written."""
    given = _given(locals())
    if not as_json:
        given["on_text"] = output.text_stream("" if chat or image else prompt or "")
    output.show(tersa.generate(**given), as_json, output.generation)


@app.command()
def bench(
    models: Annotated[list[str], Argument(help="Models, or layers from `tersa list`. Speed-ups are over the first.")],
    batch: Batch = 1,
    rounds: Annotated[int, Option(help="How often each model is timed, within a minute.")] = 20,
    device: Device = "cpu",
    threads: Threads = None,
    images: Annotated[
        Path | None, Option(help="A draft is timed over these, and a vision-language model on the first.")
    ] = None,
    lengths: Annotated[
        str | None,
        Option(help="For layers: token counts or maps, as in 1k,4k or 40x40,80x80.", show_default="256,1k,4k"),
    ] = None,
    width: Annotated[int | None, Option(help="For layers: the channels.", show_default="512")] = None,
    heads: Annotated[int | None, Option(help="For layers.", show_default="8")] = None,
    measurements: Annotated[int | None, Option(help="For the layer csat: its rows.", show_default="64")] = None,
    phi: Phi = None,
    context: Annotated[
        str | None, Option(help="For language models: prompt lengths, as in 1k,8k,32k.", show_default="256,1k,4k")
    ] = None,
    kv_budget: KvBudget = None,
    prefill: Prefill = None,
    keep_rate: KeepRate = None,
    plot: Annotated[
        Path | None, Option("--output", "-o", help="For language models: plot by length, to this file.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace that file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare the latency, memory and operations of models or layers, side by side."""
    output.show(tersa.bench(**_given(locals(), "plot"), output=plot), as_json, output.bench)


@app.command("list")
def list_parts(as_json: AsJson = False) -> None:
    """List the supported models, the layers and the reducers."""
    from tersa.jobs.catalogue import catalogue

    output.show(catalogue(), as_json, output.catalogue)
