"""Results on stdout: text, CSV or JSON."""

import json
import os
import re
import shlex
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from tersa.progress import notice, printable
from tersa.report.choices import choice_table, plan_lines
from tersa.report.rows import csv_lines, json_line
from tersa.report.tables import interval_text, parts_table, precision_table, share_text, study_table
from tersa.report.verdict import accuracy_text, advice, speed_text

Result = dict[str, Any]

METRICS = "map50", "miou", "pixel_accuracy", "top1", "top5", "knn", "f1", "macro_f1", "auroc", "accuracy", "mae", "rmse"
SPEEDUP = "Speed-up (95% interval)"


def show(result: Result, as_json: bool, as_text: Callable[[Result], None]) -> None:
    """Prints a result as JSON or as text."""
    if os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ:  # one of several that train together
        return
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        as_text(result)


def speedup(report: Result, folder: Path) -> None:
    """Prints the verdict, the stages, the levers and the other choices."""
    _say(accuracy_text(report), speed_text(report), *report["notes"])
    if len(report["stages"]) > 1:
        stages = (
            [row["description"], f"{row['share']['value']:.1%}", f"{time['value']:.1f}" if time else ""]
            for row in report["stages"]
            for time in [row["milliseconds"]]
        )
        _table([["Stage", "Answers", "ms"], *stages])
    rows = (
        [row["name"], f"{row['gmacs']:.2f}", f"{row['milliseconds']['value']:.1f}", _ratio(row["speedup"])]
        for row in report["levers"]
    )
    _table([["Lever", "GMAC", "ms", SPEEDUP], *rows])
    if report["reduced_decoding"]:
        _say("Large JPEGs are decoded at a reduced size. These figures leave out decoding.")
    if report["device_decoding"]:
        _say("`predict` will decode JPEGs on the GPU. The certificate holds with that, and without.")
    _say(*(f"Not used: {lever['name']}. {lever['why']}" for lever in report["unused_levers"]))
    if report["choices"]:
        _say("")
        _table(choice_table(report))
        _say(*(f"{row['name']}: {row['command']}" for row in report["choices"]["rows"] if row["options"]), "")
    _say(f"Saved to {folder}. The report, with your pictures, is {folder}.work/report.html.")
    _say(*advice(report, str(folder)))
    _say(f"For a server: {shlex.join(['tersa', 'export', str(folder), '-o', f'{folder}-server'])}")


def export(result: Result, folder: Path) -> None:
    """Says what was written."""
    size = sum(result["files"].values()) / 1e6
    _say(f"Saved {', '.join(result['files'])} to {folder}: {size:,.1f} MB. Its README.md says what to install.")


def verification(report: Result, folder: Path) -> None:
    """Prints the verdict, any drift, and what to do."""
    from tersa.report import verify  # it imports matplotlib

    _say(report["verdict"], *verify.drift_lines(report), verify.latency_text(report), *report["notes"])
    _say(f"The report is {folder / 'report.html'}.", *verify.advice(report, str(folder)))


def check(report: Result) -> None:
    """Prints the tier and the task that a model would get, and the plan."""
    takes, gives = ("×".join(map(str, report[key])) for key in ("input_shape", "output_shape"))
    _say(
        report["verdict"],
        report["tier_explanation"],
        f"It takes {takes} values per image, and gives {gives}.",
        *report["notes"],
        *plan_lines(report["plan"]),
    )


def training(report: Result, folder: Path) -> None:
    """Prints the trained model's score."""
    _say(report["verdict"], *report["notes"])
    if report["task"] == "detection":
        _table(precision_table(report))
    _say_saved(folder)


def study(report: Result, folder: Path) -> None:
    """Prints a study's tables."""
    _say(report["title"], *report["notes"])
    for table in filter(None, [study_table(report), parts_table(report)]):
        _table(table)
    _say_saved(folder)


def evaluation(result: Result) -> None:
    """Prints the scores of `eval`."""
    if "perplexity" in result:
        return _perplexities(result)
    if "facts_found" in result:
        return _facts(result)
    for metric in filter(result.__contains__, METRICS):
        if f"{metric}_interval" in result:
            _say(f"{metric} {interval_text(result, metric, '.4f')}")
        elif result[metric] is not None:
            _say(f"{metric} {result[metric]:.4f}")
    if "map50" in result:
        _table(precision_table(result))
        _table([["Class", "AP50"], *([name, share_text(value)] for name, value in result["ap50_by_class"].items())])
    if "miou" in result:
        _table([["Class", "IoU"], *([name, share_text(value)] for name, value in result["iou_by_class"].items())])
    counts = ", ".join(f"{result[key]} {key}" for key in ("boxes", "unlabelled", "skipped") if key in result)
    return _say(f"On {_where(result)}: {result['images']} images ({counts}).", *result["notes"])


def _perplexities(result: Result) -> None:
    names = {"perplexity": "perplexity", "original_perplexity": "the original's", "ratio": "ratio"}
    for suffix, part in ("", ""), ("_second_half", ", second halves"):
        for key in filter(result.__contains__, names):
            _say(f"{names[key]}{part} {interval_text(result, key + suffix, '.3f' if key == 'ratio' else '.2f')}")
    _say(f"On {_where(result)}: {result['tokens']:,} tokens, in windows of {result['context']:,}.", *result["notes"])


def _facts(result: Result) -> None:
    names = {"facts_found": "facts found", "original_facts_found": "the original's", "facts_kept": "kept of those"}
    _say(*(f"{name} {interval_text(result, key, '.0%')}" for key, name in names.items() if key in result))
    rows = [[depth, *map(str, counts.values())] for depth, counts in result["by_depth"].items()]
    _table([["Planted in the", "Prompts", "Found", "By the original"][: len(rows[0])], *rows])
    _say(f"On {_where(result)}: {result['prompts']} prompts of up to {result['context']:,} tokens.", *result["notes"])


def _where(result: Result) -> str:
    return "all of the data" if result["split"] == "all" else f"the {result['split']} split"


def text_stream(opening: str) -> Callable[[str], None]:
    """Prints the opening with the first piece, so that a refusal prints nothing. A terminal gets no control codes."""
    waiting = [opening]

    def write(text: str) -> None:
        text = "".join([*waiting, text])
        waiting.clear()
        if sys.stdout.isatty():
            text = re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)
        print(text, end="", flush=True)

    return write


def generation(result: Result) -> None:
    """Ends the text, and says how long it took."""
    print(flush=True)
    each = f", then {result['token_ms']:.1f} ms each" if result["token_ms"] else ""
    notice(
        f"{result['new_tokens']:,} tokens after {result['prompt_tokens']:,}: {result['first_token_ms']:,.0f} ms to the "
        f"first{each}, with a cache of {result['cache_mb']:,.1f} MB."
    )


def explanation(result: Result) -> None:
    """Prints the label and the panels that were drawn."""
    about = f"{result['label']} ({result['score']:.3f}): " if result["label"] is not None else ""
    _say(f"{about}{'; '.join(result['panels'])}.", *result["notes"], f"Saved to {result['file']}.")


def bench(result: Result) -> None:
    """Prints the table for layers, language models or image models."""
    (_bench_layers if "layers" in result else _bench_text if "language_models" in result else _bench_models)(result)


def _bench_text(result: Result) -> None:
    rows = (
        [
            f"{row['prompt_tokens']:,}",
            row["model"],
            f"{row['first_token_ms']['value']:,.0f}",
            _ratio(row["first_token_speedup"]),
            f"{row['token_ms']['value']:.1f}",
            _ratio(row["token_speedup"]),
            f"{row['cache_mb']:,.1f}",
            f"{row['cache_share']:.3f}",
        ]
        for row in result["language_models"]
    )
    _table([["Prompt", "Model", "First token, ms", SPEEDUP, "Per token, ms", SPEEDUP, "Cache, MB", "Share"], *rows])
    longest = max(row["context"] for row in result["language_models"])
    first, *others = (row for row in result["language_models"] if row["context"] == longest)
    for row in others:
        if row["token_speedup"]["value"] < 1:  # then the table's fractions hide the gain
            _say(
                f"At {longest:,} tokens, {first['model']} has {_inverse(row['token_speedup'])} the speed of "
                f"{row['model']} per token, {_inverse(row['first_token_speedup'])} to the first token, and "
                f"{1 / row['cache_share']:.3f} of its cache."
            )
    _say(f"Batch {result['batch']}, misses included, PyTorch fp32, {_hardware(result['machine'])}.")


def _bench_models(result: Result) -> None:
    rows = (
        [
            row["model"],
            row["runtime"],
            f"{row['milliseconds']['value']:.1f}",
            _ratio(row["speedup"]),
            "" if row["gmacs"] is None else f"{2 * row['gmacs']:.2f}",
            f"{row['parameters'] / 1e6:.1f}M",
            f"{row['memory_mb']:.0f} MB",
        ]
        for row in result["models"]
    )
    _table([["Model", "Runtime", "ms", SPEEDUP, "GFLOPs", "Parameters", "Memory"], *rows])
    _say(f"Batch {result['batch']}, {result['rounds']} rounds, {_hardware(result['machine'])}.")


def _bench_layers(result: Result) -> None:
    rows = (
        [
            row["length"],
            row["layer"],
            f"{row['milliseconds']['value']:.2f}",
            _ratio(row["speedup"]),
            _ratio(row["growth"]) if row["growth"] else "",
            f"{2 * row['gmacs']:#.3g}".rstrip("."),
            f"{row['parameters']:,}",
            f"{row['peak_mb']:.1f}",
            "" if row["traffic_mb"] is None else f"{row['traffic_mb']:.1f}",
        ]
        for row in result["layers"]
    )
    headers = ["Length", "Layer", "ms", SPEEDUP, "Time over the length before", "GFLOPs", "Parameters"]
    _table([[*headers, "Peak MB, measured", "Traffic MB, by formula"], *rows])
    sizes = f"Width {result['width']}, {result['heads']} heads, batch {result['batch']}, {result['rounds']} rounds"
    _say(f"{sizes}, PyTorch fp32, {_hardware(result['machine'])}.")


def catalogue(parts: Result) -> None:
    """Prints a table for each kind of part."""
    for kind, descriptions in parts.items():
        _table([[kind.capitalize(), ""], *descriptions.items()])


def csv_rows(rows: Iterable[Result]) -> None:
    """Prints rows as CSV, as they come."""
    for number, row in enumerate(rows):
        print(csv_lines([row], with_header=number == 0), end="")


def json_rows(rows: Iterable[Result]) -> None:
    """Prints rows as one JSON list, as they come."""
    opening = "["
    for row in rows:
        print(opening, json_line(row), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def saved_rows(rows: Iterable[Result], file: Path) -> None:
    """Runs a job that saves its own rows."""
    deque(rows, maxlen=0)
    notice(f"Saved to {file}.")


def _hardware(machine: Result) -> str:
    return f"{machine['gpu'] or machine['cpu']}, {machine['threads']} threads"


def _ratio(ratio: Result) -> str:
    return f"{ratio['value']:.2f}x ({ratio['low']:.2f} to {ratio['high']:.2f})"


def _inverse(ratio: Result) -> str:
    return _ratio({"value": 1 / ratio["value"], "low": 1 / ratio["high"], "high": 1 / ratio["low"]})


def _say_saved(folder: Path) -> None:
    _say(f"Saved to {folder}. The report is {folder / 'report.html'}.")


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def _table(rows: Iterable[Sequence[str]]) -> None:
    """The first row holds the headers."""
    headers, *rows = rows
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table, "")
